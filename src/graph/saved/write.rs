//! A graph as the description of a saved file. `read` has the same cases in the same order.

use rustc_hash::FxHashMap;
use tensorkiln_ir::graph::{Condition, Port, Recurrence, Window};
use tensorkiln_ir::{self as ir, Array, Atom, Bytes, Dim, Op, Symbol, TensorType, bail};

use super::ALIGNMENT;
use super::names::Name;
use super::schema::{self, Description, Formula, Size};
use crate::{Error, Result, Tensor};

/// The description, and the elements of its tensors in the order of their offsets.
pub(super) fn whole(graph: &ir::Graph, state: &[Tensor]) -> Result<(Description, Vec<Bytes>)> {
    let mut writer = Writer::default();
    let state = state.iter().map(|value| Ok(writer.array(&value.to_array()?)));
    let (state, metadata) = (state.collect::<Result<_>>()?, graph.metadata.clone());
    Ok((
        Description { graph: writer.graph(graph)?, metadata, state, legend: graph.legend.clone() },
        writer.tensors,
    ))
}

#[derive(Default)]
struct Writer {
    tensors: Vec<Bytes>,
    /// Memory that several nodes share is written once.
    offsets: FxHashMap<(usize, usize), usize>,
    end: usize,
}

impl Writer {
    fn array(&mut self, array: &Array) -> schema::Array {
        let bytes = array.bytes();
        let offset = *self.offsets.entry(bytes.identity()).or_insert_with(|| {
            self.tensors.push(bytes.clone());
            let end = self.end + bytes.len().next_multiple_of(ALIGNMENT);
            std::mem::replace(&mut self.end, end)
        });
        schema::Array(Name(array.dtype()), array.shape().to_vec(), offset)
    }

    fn graph(&mut self, graph: &ir::Graph) -> Result<schema::Graph> {
        let port = |port: &Port| schema::Port(port.name.clone(), port.value.position());
        let nodes = graph.nodes().iter().map(|node| {
            let operands = node.operands.iter().map(|value| value.position()).collect();
            Ok(schema::Node(self.op(&node.op)?, operands, node.origin.to_string()))
        });
        let guards = graph.guards.iter().map(|guard| {
            let ([a, b], message) = (guard.condition.dims().map(dim), guard.message.to_string());
            match guard.condition {
                Condition::Equal(..) => schema::Guard::Equal { a, b, message },
                Condition::AtMost(..) => schema::Guard::AtMost { a, b, message },
                Condition::BroadcastsTo(..) => schema::Guard::BroadcastsTo { a, b, message },
            }
        });
        Ok(schema::Graph {
            guards: guards.collect(),
            inputs: graph.inputs.iter().map(port).collect(),
            nodes: nodes.collect::<Result<_>>()?,
            outputs: graph.outputs.iter().map(port).collect(),
        })
    }

    fn op(&mut self, op: &Op) -> Result<schema::Op> {
        use schema::Op as Stored;
        Ok(match *op {
            Op::Input(position, ref own) => Stored::Input { position, ty: ty(own) },
            Op::Constant(ref array) => Stored::Constant { array: self.array(array) },
            Op::Sizes(ref sizes) => Stored::Sizes { sizes: dims(sizes) },
            Op::Iota(ref size) => Stored::Iota { size: dim(size) },
            Op::DefineSize(ref size) => Stored::DefineSize { size: symbol(size) },
            Op::RandomKey { stream } => Stored::RandomKey { stream },
            Op::Unary(function) => Stored::Unary { function: Name(function) },
            Op::Binary(function) => Stored::Binary { function: Name(function) },
            Op::Compare(comparison) => Stored::Compare { comparison: Name(comparison) },
            Op::Select => Stored::Select {},
            Op::Cast(dtype) => Stored::Cast { dtype: Name(dtype) },
            Op::Demote(dtype) => Stored::Demote { dtype: Name(dtype) },
            Op::Bitcast(dtype) => Stored::Bitcast { dtype: Name(dtype) },
            Op::Reshape(ref shape) => Stored::Reshape { shape: dims(shape) },
            Op::Permute(ref order) => Stored::Permute { order: order.clone() },
            Op::Broadcast(ref shape) => Stored::Broadcast { shape: dims(shape) },
            Op::Slice { axis, ref start, step, ref size } => {
                Stored::Slice { axis, start: dim(start), step, size: dim(size) }
            }
            Op::Pad { axis, ref before, ref after, between } => {
                Stored::Pad { axis, before: dim(before), after: dim(after), between }
            }
            Op::Windows { axis, window: ref own } => Stored::Windows { axis, window: window(own) },
            Op::Concat(axis) => Stored::Concat { axis },
            Op::UpdateSlice(ref starts) => Stored::UpdateSlice { starts: dims(starts) },
            Op::Reduce(reduction, ref axes) => {
                Stored::Reduce { reduction: Name(reduction), axes: axes.clone() }
            }
            Op::Scan(reduction) => Stored::Scan { reduction: Name(reduction) },
            Op::Forest(ref own) => Stored::Forest {
                forest: super::forest::write(own, |array| self.array(array)).into(),
            },
            Op::Suppress => Stored::Suppress {},
            Op::ArgSort { descending } => Stored::ArgSort { descending },
            Op::MatMul { accumulator } => Stored::MatMul { accumulator: Name(accumulator) },
            Op::Conv(ref conv) => Stored::Conv {
                windows: conv.windows.iter().map(window).collect(),
                padding: conv
                    .padding
                    .iter()
                    .map(|(before, after)| (dim(before), dim(after)))
                    .collect(),
                groups: conv.groups,
                accumulator: Name(conv.accumulator),
            },
            Op::Gather => Stored::Gather {},
            Op::Scatter(reduction) => Stored::Scatter { reduction: reduction.map(Name) },
            Op::Dequantize(encoding) => Stored::Dequantize { encoding: Name(encoding) },
            Op::Quantize => Stored::Quantize {},
            Op::If { ref bodies, ref results } => Stored::If {
                if_true: self.graph(&bodies[0])?,
                if_false: self.graph(&bodies[1])?,
                results: results.iter().map(ty).collect(),
            },
            Op::While(ref body) => Stored::While { body: self.graph(body)? },
            Op::Recur(ref body, Recurrence { ref steps, carried, scanned, reverse }) => {
                Stored::Recur {
                    body: self.graph(body)?,
                    steps: dim(steps),
                    carried,
                    scanned,
                    reverse,
                }
            }
            Op::Call(ref call) => Stored::Call {
                name: call.name.clone(),
                attributes: String::from_utf8(call.attributes.clone()).map_err(Error::new)?,
                results: call.results.iter().map(ty).collect(),
                pure: call.pure,
            },
            Op::Result(position) => Stored::Result { position },
            Op::Extension(..) | Op::Compound(..) => {
                bail!("{op} is the compiler's own, and cannot be saved")
            }
        })
    }
}

fn window(window: &Window) -> schema::Window {
    schema::Window(dim(&window.taps), window.stride, window.dilation)
}

fn ty(ty: &TensorType) -> schema::Type {
    schema::Type(Name(ty.dtype), dims(&ty.shape))
}

fn dims(sizes: &[Dim]) -> Vec<Size> {
    sizes.iter().map(dim).collect()
}

fn formula(formula: Formula) -> Size {
    Size::Formula(Box::new(formula))
}

fn dim(size: &Dim) -> Size {
    let product = |term: &ir::Term| (term.coefficient, term.factors.iter().map(atom).collect());
    match (size.as_const(), size.as_atom()) {
        (Some(number), _) => Size::Number(number),
        (_, Some(only)) => atom(only),
        _ => formula(Formula::Sum {
            constant: size.constant(),
            terms: size.terms().iter().map(product).collect(),
        }),
    }
}

fn atom(atom: &Atom) -> Size {
    match atom {
        Atom::Symbol(size) => symbol(size),
        Atom::Div(a, b) => formula(Formula::Div { a: dim(a), b: dim(b) }),
        Atom::Min(a, b) => formula(Formula::Min { a: dim(a), b: dim(b) }),
        Atom::Max(a, b) => formula(Formula::Max { a: dim(a), b: dim(b) }),
        Atom::Broadcast(a, b) => formula(Formula::Broadcast { a: dim(a), b: dim(b) }),
        Atom::Index(_) => unreachable!("a verified graph has no loop variable"),
    }
}

fn symbol(size: &Symbol) -> Size {
    let name = size.name().to_owned();
    match size.is_late() {
        true => formula(Formula::Late { name, bound: size.bound().map(dim) }),
        false => Size::Named(name),
    }
}
