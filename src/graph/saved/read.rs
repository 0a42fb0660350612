//! The description of a saved file as a graph. Nothing in it is trusted.
//!
//! The JSON parser limits nesting, which bounds the recursion here.

use std::sync::Arc;

use tensorkiln_ir::graph::{Condition, Guard, HostCall, Port, Recurrence, State, Window};
use tensorkiln_ir::{
    self as ir, Array, Atom, Bytes, Dim, Op, Symbol, TensorType, Term, Value, bail, ensure,
};

use super::schema::{self, Description, Formula, Size};
use crate::tensor::byte_count;
use crate::{Error, Result, Tensor};

/// The most factors of one product of sizes.
const MAX_FACTORS: usize = 64;

/// The graph and its state.
pub(super) fn whole(
    description: Description,
    elements: &Bytes,
) -> Result<(ir::Graph, Vec<Tensor>)> {
    let mut graph = graph(description.graph, elements)?;
    (graph.metadata, graph.legend) = (description.metadata, description.legend);
    let state = each(description.state, |value| Tensor::from_array(&array(value, elements)?))?;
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

fn graph(stored: schema::Graph, elements: &Bytes) -> Result<ir::Graph> {
    let mut graph = ir::Graph::default();
    let value = |position: usize, graph: &ir::Graph| {
        ensure!(position < graph.nodes().len(), "expected an earlier node");
        Ok(Value::from_u32(position as u32))
    };
    for schema::Node(operator, operands, origin) in stored.nodes {
        let operands = each(operands, |position| value(position, &graph))?;
        graph.push(op(operator, elements)?, &operands, &origin.into())?;
    }
    let port = |schema::Port(name, position)| Ok(Port { name, value: value(position, &graph)? });
    (graph.inputs, graph.outputs) = (each(stored.inputs, port)?, each(stored.outputs, port)?);
    graph.guards = each(stored.guards, |guard| {
        use schema::Guard::{AtMost, BroadcastsTo, Equal};
        let (condition, message) = match guard {
            Equal { a, b, message } => (Condition::Equal(dim(a)?, dim(b)?), message),
            AtMost { a, b, message } => (Condition::AtMost(dim(a)?, dim(b)?), message),
            BroadcastsTo { a, b, message } => (Condition::BroadcastsTo(dim(a)?, dim(b)?), message),
        };
        Ok(Guard { condition, message: message.into() })
    })?;
    // Anyone can write a file with a good checksum, and generated code relies on guards to stay
    // inside its buffers. So those that the nodes need are worked out here, whatever it lists.
    tensorkiln_ops::add_missing_guards(&mut graph);
    Ok(graph)
}

fn op(stored: schema::Op, elements: &Bytes) -> Result<Op> {
    use schema::Op as Stored;
    let body = |stored| graph(stored, elements).map(Arc::new);
    Ok(match stored {
        Stored::Input { position, ty: own } => Op::Input(position, ty(own)?),
        Stored::Constant { array: own } => Op::Constant(array(own, elements)?),
        Stored::Sizes { sizes } => Op::Sizes(each(sizes, dim)?),
        Stored::Iota { size } => Op::Iota(dim(size)?),
        Stored::DefineSize { size } => match atom(size)? {
            Atom::Symbol(size) => Op::DefineSize(size),
            _ => bail!("expected a late size"),
        },
        Stored::RandomKey { stream } => Op::RandomKey { stream },
        Stored::Unary { function } => Op::Unary(function.0),
        Stored::Binary { function } => Op::Binary(function.0),
        Stored::Compare { comparison } => Op::Compare(comparison.0),
        Stored::Select {} => Op::Select,
        Stored::Cast { dtype } => Op::Cast(dtype.0),
        Stored::Demote { dtype } => Op::Demote(dtype.0),
        Stored::Bitcast { dtype } => Op::Bitcast(dtype.0),
        Stored::Reshape { shape } => Op::Reshape(each(shape, dim)?),
        Stored::Permute { order } => Op::Permute(order),
        Stored::Broadcast { shape } => Op::Broadcast(each(shape, dim)?),
        Stored::Slice { axis, start, step, size } => {
            Op::Slice { axis, start: dim(start)?, step, size: dim(size)? }
        }
        Stored::Pad { axis, before, after, between } => {
            Op::Pad { axis, before: dim(before)?, after: dim(after)?, between: count(between)? }
        }
        Stored::Windows { axis, window: own } => Op::Windows { axis, window: window(own)? },
        Stored::Concat { axis } => Op::Concat(axis),
        Stored::UpdateSlice { starts } => Op::UpdateSlice(each(starts, dim)?),
        Stored::Reduce { reduction, axes } => Op::Reduce(reduction.0, axes),
        Stored::Scan { reduction } => Op::Scan(reduction.0),
        Stored::Forest { forest } => {
            Op::Forest(super::forest::read(*forest, |own| Ok(array(own, elements)?))?.into())
        }
        Stored::Suppress {} => Op::Suppress,
        Stored::ArgSort { descending } => Op::ArgSort { descending },
        Stored::MatMul { accumulator } => Op::MatMul { accumulator: accumulator.0 },
        Stored::Conv { windows, padding, groups, accumulator } => Op::Conv(ir::graph::Conv {
            windows: each(windows, window)?,
            padding: each(padding, |(before, after)| Ok((dim(before)?, dim(after)?)))?,
            groups: count(groups)?,
            accumulator: accumulator.0,
        }),
        Stored::Gather {} => Op::Gather,
        Stored::Scatter { reduction } => Op::Scatter(reduction.map(|name| name.0)),
        Stored::Dequantize { encoding } => Op::Dequantize(encoding.0),
        Stored::Quantize {} => Op::Quantize,
        Stored::If { if_true, if_false, results } => {
            Op::If { bodies: [body(if_true)?, body(if_false)?], results: each(results, ty)? }
        }
        Stored::While { body: own } => Op::While(body(own)?),
        Stored::Recur { body: own, steps, carried, scanned, reverse } => {
            Op::Recur(body(own)?, Recurrence { steps: dim(steps)?, carried, scanned, reverse })
        }
        Stored::Call { name, attributes, results, pure } => {
            let (attributes, results) = (attributes.into(), each(results, ty)?);
            Op::Call(Arc::new(HostCall { name, attributes, results, pure }))
        }
        Stored::Result { position } => Op::Result(position),
    })
}

fn array(schema::Array(dtype, shape, offset): schema::Array, elements: &Bytes) -> Result<Array> {
    let shape = each(shape, count)?;
    let bytes = elements.slice(offset..offset.saturating_add(byte_count(dtype.0, &shape)));
    let bytes = bytes.ok_or_else(|| Error::new("expected a tensor inside the file"))?;
    Ok(Array::new(dtype.0, shape, bytes)?)
}

fn window(schema::Window(taps, stride, dilation): schema::Window) -> Result<Window> {
    Ok(Window { taps: dim(taps)?, stride: count(stride)?, dilation: count(dilation)? })
}

fn ty(schema::Type(dtype, shape): schema::Type) -> Result<TensorType> {
    Ok(TensorType { dtype: dtype.0, shape: each(shape, dim)? })
}

/// Atoms are taken as they are written. Simplifying them again might change their form, and sizes
/// that must agree have to keep the same form.
fn dim(size: Size) -> Result<Dim> {
    let (constant, terms) = match size {
        Size::Number(number) => return Ok(number.into()),
        Size::Named(_) => return atom(size).map(Dim::from),
        Size::Formula(formula) => match *formula {
            Formula::Sum { constant, terms } => (constant, terms),
            _ => return atom(Size::Formula(formula)).map(Dim::from),
        },
    };
    let terms = each(terms, |(coefficient, factors)| {
        ensure!(factors.len() <= MAX_FACTORS, "a size has more than {MAX_FACTORS} factors");
        let mut factors = each(factors, atom)?;
        factors.sort_unstable();
        Ok(Dim::from(Term { factors, coefficient }))
    })?;
    Ok(terms.into_iter().sum::<Dim>() + constant)
}

fn atom(size: Size) -> Result<Atom> {
    let formula = match size {
        Size::Named(name) => return Ok(Atom::Symbol(Symbol::new(&name))),
        Size::Number(_) => bail!("a number cannot be a factor of a size"),
        Size::Formula(formula) => *formula,
    };
    Ok(match formula {
        Formula::Late { name, bound } => {
            Atom::Symbol(Symbol::late(&name, bound.map(dim).transpose()?))
        }
        Formula::Div { a, b } => Atom::Div(dim(a)?, dim(b)?),
        Formula::Min { a, b } => Atom::Min(dim(a)?, dim(b)?),
        Formula::Max { a, b } => Atom::Max(dim(a)?, dim(b)?),
        Formula::Broadcast { a, b } => Atom::Broadcast(dim(a)?, dim(b)?),
        Formula::Sum { .. } => bail!("a sum cannot be a factor of a size"),
    })
}

fn each<T, R>(stored: Vec<T>, read: impl FnMut(T) -> Result<R>) -> Result<Vec<R>> {
    stored.into_iter().map(read).collect()
}

/// A number that takes part in sizes, which are signed.
fn count(number: usize) -> Result<usize> {
    ensure!(i64::try_from(number).is_ok(), "{number} is too large");
    Ok(number)
}
