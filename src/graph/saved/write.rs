//! A graph as the description of a saved file. `read` has the same cases in the same order.

use rustc_hash::FxHashMap;
use serde_json::{Value as Json, json};
use tensorkiln_ir::graph::{Condition, Port, Window};
use tensorkiln_ir::{self as ir, Array, Atom, Bytes, Dim, Op, Symbol, TensorType, bail};

use super::ALIGNMENT;
use super::names::Spelled;
use crate::{Error, Graph, Result};

/// The description, and the elements of its tensors in the order of their offsets.
pub(super) fn whole(graph: &Graph) -> Result<(Json, Vec<Bytes>)> {
    let mut writer = Writer::default();
    let state = graph.state.iter().map(|value| Ok(writer.array(&value.to_array()?)));
    let state = state.collect::<Result<Json>>()?;
    let description =
        json!({ "metadata": graph.metadata(), "state": state, "graph": writer.graph(graph.ir())? });
    Ok((description, writer.tensors))
}

#[derive(Default)]
struct Writer {
    tensors: Vec<Bytes>,
    /// Memory that several nodes share is written once.
    offsets: FxHashMap<(usize, usize), usize>,
    end: usize,
}

impl Writer {
    fn array(&mut self, array: &Array) -> Json {
        let bytes = array.bytes();
        let offset = *self.offsets.entry(bytes.identity()).or_insert_with(|| {
            self.tensors.push(bytes.clone());
            let end = self.end + bytes.len().next_multiple_of(ALIGNMENT);
            std::mem::replace(&mut self.end, end)
        });
        json!([array.dtype().spelling(), array.shape(), offset])
    }

    fn graph(&mut self, graph: &ir::Graph) -> Result<Json> {
        let ports = |ports: &[Port]| {
            Json::from_iter(ports.iter().map(|port| json!([port.name, port.value.position()])))
        };
        let nodes = graph.nodes().iter().map(|node| {
            let operands = Json::from_iter(node.operands.iter().map(|value| value.position()));
            Ok(json!([self.op(&node.op)?, operands, *node.origin]))
        });
        let guards = graph.guards.iter().map(|guard| {
            let kind = match guard.condition {
                Condition::Equal(..) => "equal",
                Condition::AtMost(..) => "at_most",
                Condition::BroadcastsTo(..) => "broadcasts_to",
            };
            let [a, b] = guard.condition.dims().map(dim);
            json!([kind, a, b, *guard.message])
        });
        let (nodes, guards) = (nodes.collect::<Result<Json>>()?, Json::from_iter(guards));
        Ok(
            json!({ "nodes": nodes, "inputs": ports(&graph.inputs), "outputs": ports(&graph.outputs), "guards": guards }),
        )
    }

    fn op(&mut self, op: &Op) -> Result<Json> {
        Ok(match op {
            Op::Input(position, own) => json!(["input", position, ty(own)]),
            Op::Constant(array) => json!(["constant", self.array(array)]),
            Op::Sizes(sizes) => json!(["sizes", dims(sizes)]),
            Op::Iota(size) => json!(["iota", dim(size)]),
            Op::DefineSize(size) => json!(["define_size", symbol(size)]),
            Op::RandomKey { stream } => json!(["random_key", stream]),
            Op::Unary(function) => json!(["unary", function.spelling()]),
            Op::Binary(function) => json!(["binary", function.spelling()]),
            Op::Compare(comparison) => json!(["compare", comparison.spelling()]),
            Op::Select => json!(["select"]),
            Op::Cast(dtype) => json!(["cast", dtype.spelling()]),
            Op::Demote(dtype) => json!(["demote", dtype.spelling()]),
            Op::Bitcast(dtype) => json!(["bitcast", dtype.spelling()]),
            Op::Reshape(shape) => json!(["reshape", dims(shape)]),
            Op::Permute(order) => json!(["permute", order]),
            Op::Broadcast(shape) => json!(["broadcast", dims(shape)]),
            Op::Slice { axis, start, step, size } => {
                json!(["slice", axis, dim(start), step, dim(size)])
            }
            Op::Pad { axis, before, after, between } => {
                json!(["pad", axis, dim(before), dim(after), between])
            }
            Op::Windows { axis, window: own } => json!(["windows", axis, window(own)]),
            Op::Concat(axis) => json!(["concat", axis]),
            Op::UpdateSlice(starts) => json!(["update_slice", dims(starts)]),
            Op::Reduce(reduction, axes) => json!(["reduce", reduction.spelling(), axes]),
            Op::Scan(reduction) => json!(["scan", reduction.spelling()]),
            Op::ArgSort { descending } => json!(["argsort", descending]),
            Op::MatMul { accumulator } => json!(["matmul", accumulator.spelling()]),
            Op::Conv(conv) => {
                let windows = Json::from_iter(conv.windows.iter().map(window));
                let padding = Json::from_iter(
                    conv.padding.iter().map(|(before, after)| json!([dim(before), dim(after)])),
                );
                json!(["conv", windows, padding, conv.groups, conv.accumulator.spelling()])
            }
            Op::Gather => json!(["gather"]),
            Op::Scatter(None) => json!(["scatter"]),
            Op::Scatter(Some(reduction)) => json!(["scatter", reduction.spelling()]),
            Op::Dequantize(encoding) => json!(["dequantize", encoding.spelling()]),
            Op::Quantize => json!(["quantize"]),
            Op::If { bodies, results } => {
                json!(["if", self.graph(&bodies[0])?, self.graph(&bodies[1])?, types(results)])
            }
            Op::While(body) => json!(["while", self.graph(body)?]),
            Op::Call(call) => {
                let attributes = str::from_utf8(&call.attributes).map_err(Error::new)?;
                json!(["call", call.name, attributes, types(&call.results), call.pure])
            }
            Op::Result(position) => json!(["result", position]),
            Op::Contiguous | Op::Tiled(_) => {
                bail!("{op} is the compiler's own, and cannot be saved")
            }
        })
    }
}

fn window(window: &Window) -> Json {
    json!([dim(&window.taps), window.stride, window.dilation])
}

fn ty(ty: &TensorType) -> Json {
    json!([ty.dtype.spelling(), dims(&ty.shape)])
}

fn types(types: &[TensorType]) -> Json {
    types.iter().map(ty).collect()
}

fn dims(sizes: &[Dim]) -> Json {
    sizes.iter().map(dim).collect()
}

/// A number, an atom, or a sum of a number and products of a number and atoms.
fn dim(size: &Dim) -> Json {
    let product =
        |term: &ir::Term| json!([term.coefficient, Json::from_iter(term.factors.iter().map(atom))]);
    match (size.as_const(), size.as_atom()) {
        (Some(number), _) => json!(number),
        (_, Some(only)) => atom(only),
        _ => json!(["sum", size.constant(), Json::from_iter(size.terms().iter().map(product))]),
    }
}

fn atom(atom: &Atom) -> Json {
    match atom {
        Atom::Symbol(size) => symbol(size),
        Atom::Div(a, b) => json!(["div", dim(a), dim(b)]),
        Atom::Min(a, b) => json!(["min", dim(a), dim(b)]),
        Atom::Max(a, b) => json!(["max", dim(a), dim(b)]),
        Atom::Broadcast(a, b) => json!(["broadcast", dim(a), dim(b)]),
        // A valid graph has no loop variable.
        Atom::Index(_) => Json::Null,
    }
}

fn symbol(size: &Symbol) -> Json {
    if size.is_late() {
        json!(["late", size.name(), size.bound().map(dim)])
    } else {
        json!(size.name())
    }
}
