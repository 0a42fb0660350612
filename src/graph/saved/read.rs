//! The description of a saved file as a graph. Nothing in it is trusted.
//!
//! The JSON parser limits nesting, which bounds the recursion here.

use std::sync::Arc;

use serde_json::Value as Json;
use tensorkiln_ir::graph::{Condition, Conv, Guard, HostCall, Port, State, Window};
use tensorkiln_ir::{
    self as ir, Array, Atom, Bytes, Dim, Op, Symbol, TensorType, Term, Value, ensure,
};

use super::names::Spelled;
use crate::tensor::byte_count;
use crate::{Error, Result, Tensor};

/// The most factors of one product of sizes.
const MAX_FACTORS: usize = 64;

/// The graph and its state.
pub(super) fn whole(json: &Json, elements: &Bytes) -> Result<(ir::Graph, Vec<Tensor>)> {
    let mut graph = graph(&json["graph"], elements)?;
    graph.metadata =
        each(&json["metadata"], |entry| Ok((text(&entry[0])?.into(), text(&entry[1])?.into())))?;
    let state = each(&json["state"], |value| Tensor::from_array(&array(value, elements)?))?;
    let (inputs, outputs) = (graph.inputs.len(), graph.outputs.len());
    ensure!(state.len() <= inputs.min(outputs), "it has more state than ports");
    for (from_end, value) in (1..=state.len()).rev().zip(&state) {
        let (input, output) = (inputs - from_end, outputs - from_end);
        ensure!(
            graph[graph.inputs[input].value].ty == value.ir_type()?,
            "a state has the wrong type"
        );
        graph.states.push(State { input, output, append_only: false });
    }
    Ok((graph, state))
}

fn graph(json: &Json, elements: &Bytes) -> Result<ir::Graph> {
    let mut graph = ir::Graph::default();
    let value = |position: &Json, graph: &ir::Graph| {
        let position = count(position).ok().filter(|&position| position < graph.nodes().len());
        expect(position.map(|position| Value::from_u32(position as u32)), "an earlier node")
    };
    for node in list(&json["nodes"])? {
        let operands = each(&node[1], |position| value(position, &graph))?;
        graph.push(op(&node[0], elements)?, &operands, &text(&node[2])?.into())?;
    }
    let port = |port: &Json| {
        Ok(Port { name: text(&port[0])?.to_owned(), value: value(&port[1], &graph)? })
    };
    (graph.inputs, graph.outputs) = (each(&json["inputs"], port)?, each(&json["outputs"], port)?);
    graph.guards = each(&json["guards"], |guard| {
        let (a, b) = (dim(&guard[1])?, dim(&guard[2])?);
        let condition = match text(&guard[0])? {
            "equal" => Condition::Equal(a, b),
            "at_most" => Condition::AtMost(a, b),
            "broadcasts_to" => Condition::BroadcastsTo(a, b),
            other => return Err(unknown(other)),
        };
        Ok(Guard { condition, message: text(&guard[3])?.into() })
    })?;
    // Anyone can write a file with a good checksum, and generated code relies on guards to stay
    // inside its buffers. So those that the nodes need are worked out here, whatever it lists.
    tensorkiln_ops::add_missing_guards(&mut graph);
    Ok(graph)
}

fn op(json: &Json, elements: &Bytes) -> Result<Op> {
    let [a, b, c, d] = [1, 2, 3, 4].map(|position| &json[position]);
    let body = |json| graph(json, elements).map(Arc::new);
    Ok(match text(&json[0])? {
        "input" => Op::Input(count(a)?, ty(b)?),
        "constant" => Op::Constant(array(a, elements)?),
        "sizes" => Op::Sizes(each(a, dim)?),
        "iota" => Op::Iota(dim(a)?),
        "define_size" => Op::DefineSize(expect(dim(a)?.as_symbol().cloned(), "a late size")?),
        "random_key" => Op::RandomKey { stream: count(a)? as u64 },
        "unary" => Op::Unary(spelled(a)?),
        "binary" => Op::Binary(spelled(a)?),
        "compare" => Op::Compare(spelled(a)?),
        "select" => Op::Select,
        "cast" => Op::Cast(spelled(a)?),
        "demote" => Op::Demote(spelled(a)?),
        "bitcast" => Op::Bitcast(spelled(a)?),
        "reshape" => Op::Reshape(each(a, dim)?),
        "permute" => Op::Permute(each(a, count)?),
        "broadcast" => Op::Broadcast(each(a, dim)?),
        "slice" => Op::Slice { axis: count(a)?, start: dim(b)?, step: integer(c)?, size: dim(d)? },
        "pad" => Op::Pad { axis: count(a)?, before: dim(b)?, after: dim(c)?, between: count(d)? },
        "windows" => Op::Windows { axis: count(a)?, window: window(b)? },
        "concat" => Op::Concat(count(a)?),
        "update_slice" => Op::UpdateSlice(each(a, dim)?),
        "reduce" => Op::Reduce(spelled(a)?, each(b, count)?),
        "scan" => Op::Scan(spelled(a)?),
        "argsort" => Op::ArgSort { descending: expect(a.as_bool(), "a bool")? },
        "matmul" => Op::MatMul { accumulator: spelled(a)? },
        "conv" => {
            let padding = each(b, |ends| Ok((dim(&ends[0])?, dim(&ends[1])?)))?;
            Op::Conv(Conv {
                windows: each(a, window)?,
                padding,
                groups: count(c)?,
                accumulator: spelled(d)?,
            })
        }
        "gather" => Op::Gather,
        "scatter" => Op::Scatter((!a.is_null()).then(|| spelled(a)).transpose()?),
        "dequantize" => Op::Dequantize(spelled(a)?),
        "quantize" => Op::Quantize,
        "if" => Op::If { bodies: [body(a)?, body(b)?], results: each(c, ty)? },
        "while" => Op::While(body(a)?),
        "call" => {
            let (name, attributes) = (text(a)?.to_owned(), text(b)?.into());
            Op::Call(Arc::new(HostCall {
                name,
                attributes,
                results: each(c, ty)?,
                pure: expect(d.as_bool(), "a bool")?,
            }))
        }
        "result" => Op::Result(count(a)?),
        other => return Err(unknown(other)),
    })
}

fn array(json: &Json, elements: &Bytes) -> Result<Array> {
    let (dtype, shape, offset) = (spelled(&json[0])?, each(&json[1], count)?, count(&json[2])?);
    let bytes = elements.slice(offset..offset.saturating_add(byte_count(dtype, &shape)));
    Ok(Array::new(dtype, shape, expect(bytes, "a tensor inside the file")?)?)
}

fn window(json: &Json) -> Result<Window> {
    Ok(Window { taps: dim(&json[0])?, stride: count(&json[1])?, dilation: count(&json[2])? })
}

fn ty(json: &Json) -> Result<TensorType> {
    Ok(TensorType { dtype: spelled(&json[0])?, shape: each(&json[1], dim)? })
}

/// Atoms are taken as they are written. Simplifying them again might change their form, and sizes
/// that must agree have to keep the same form.
fn dim(json: &Json) -> Result<Dim> {
    if json.is_number() {
        return Ok(integer(json)?.into());
    }
    if json[0] != "sum" {
        return Ok(atom(json)?.into());
    }
    let terms = each(&json[2], |term| {
        let mut factors = each(&term[1], atom)?;
        ensure!(factors.len() <= MAX_FACTORS, "a size has more than {MAX_FACTORS} factors");
        factors.sort_unstable();
        Ok(Dim::from(Term { factors, coefficient: integer(&term[0])? }))
    })?;
    Ok(terms.into_iter().sum::<Dim>() + integer(&json[1])?)
}

fn atom(json: &Json) -> Result<Atom> {
    if let Some(name) = json.as_str() {
        return Ok(Atom::Symbol(Symbol::new(name)));
    }
    let (a, b) = (&json[1], &json[2]);
    Ok(match text(&json[0])? {
        "late" => Atom::Symbol(Symbol::late(text(a)?, (!b.is_null()).then(|| dim(b)).transpose()?)),
        "div" => Atom::Div(dim(a)?, dim(b)?),
        "min" => Atom::Min(dim(a)?, dim(b)?),
        "max" => Atom::Max(dim(a)?, dim(b)?),
        "broadcast" => Atom::Broadcast(dim(a)?, dim(b)?),
        other => return Err(unknown(other)),
    })
}

fn spelled<T: Spelled>(json: &Json) -> Result<T> {
    text(json).and_then(|spelling| T::from_spelling(spelling).ok_or_else(|| unknown(spelling)))
}

fn each<T>(json: &Json, read: impl FnMut(&Json) -> Result<T>) -> Result<Vec<T>> {
    list(json)?.iter().map(read).collect()
}

fn list(json: &Json) -> Result<&Vec<Json>> {
    expect(json.as_array(), "a list")
}

fn text(json: &Json) -> Result<&str> {
    expect(json.as_str(), "text")
}

fn integer(json: &Json) -> Result<i64> {
    expect(json.as_i64(), "an integer")
}

fn count(json: &Json) -> Result<usize> {
    expect(integer(json)?.try_into().ok(), "a number that is not negative")
}

fn expect<T>(found: Option<T>, what: &str) -> Result<T> {
    found.ok_or_else(|| Error::new(format!("expected {what}")))
}

fn unknown(spelling: &str) -> Error {
    Error::new(format!("this release does not know {spelling:?}"))
}
