//! Makes arithmetic on 16-bit floats happen in `f32`.
//!
//! Afterwards such a type is only moved, selected and cast. Each value is either rounded for all of
//! its readers or for none, so that it always equals itself. It is rounded if something needs its 16
//! bits, directly or through nodes that only pass numbers on. Under `strict`, every value is.

use std::borrow::Cow;

use rustc_hash::FxHashMap;
use tensorkiln_ir::graph::{Binary, Conv, Reduction, Unary};
use tensorkiln_ir::{DType, Graph, Node, Op, Result, Value};

use crate::rewrite::{if_any_node, rewrite};

/// `graph` with its 16-bit arithmetic in `f32`.
pub fn widen_halves(graph: &Graph, strict: bool) -> Result<Cow<'_, Graph>> {
    if_any_node(graph, |_, node| node.ty.dtype.is_half(), |graph| widen(graph, strict))
}

/// Whether each element of the result is a copy of one of an operand.
fn only_moves(op: &Op) -> bool {
    use Op::{Concat, Gather, Pad, Scatter, Select, UpdateSlice};
    op.is_view()
        || matches!(op, Concat(_) | Pad { .. } | Select | Gather | Scatter(None) | UpdateSlice(_))
}

/// Whether each element of the result is a number of an operand, but for its sign or its type.
fn passes_numbers_on(node: &Node) -> bool {
    let chooses = |reduction: &Reduction| matches!(reduction, Reduction::Min | Reduction::Max);
    node.ty.dtype.is_float()
        && match &node.op {
            Op::Reduce(how, _) | Op::Scan(how) | Op::Scatter(Some(how)) => chooses(how),
            Op::Unary(Unary::Neg | Unary::Abs) | Op::Binary(Binary::Min | Binary::Max) => true,
            Op::Cast(_) | Op::Demote(_) => true,
            op => only_moves(op),
        }
}

/// For each value, whether its numbers reach a place where they must fit their type: an output, a
/// cast to 16 bits, a bitcast, a branch, a loop or the host.
fn must_round(graph: &Graph) -> Vec<bool> {
    let mut rounded = vec![false; graph.nodes().len()];
    graph.outputs.iter().for_each(|output| rounded[output.value.position()] = true);
    for value in graph.values().rev() {
        let node = &graph[value];
        let needs_bits = match node.op {
            Op::Cast(to) if to.is_half() && to != graph.dtype(node.operands[0]) => true,
            Op::Bitcast(_) => true,
            _ if node.op.has_results() => true,
            _ => rounded[value.position()] && passes_numbers_on(node),
        };
        node.operands.iter().for_each(|operand| rounded[operand.position()] |= needs_bits);
    }
    rounded
}

fn widen(graph: &Graph, strict: bool) -> Result<Graph> {
    let must_round = must_round(graph);
    // For a value that is not rounded, the `f32` that its readers take in its place.
    let mut unrounded: FxHashMap<Value, Value> = FxHashMap::default();
    rewrite(graph, &|body| widen(body, strict), &mut |new, old, operands| {
        let node = &graph[old];
        let is_half = |&x: &Value| new.graph.dtype(x).is_half();
        if !node.ty.dtype.is_half() && !operands.iter().any(is_half) {
            return Ok(None);
        }
        let wider = |dtype: DType| if dtype.is_half() { DType::F32 } else { dtype };
        let reads_unrounded = operands.iter().any(|operand| unrounded.contains_key(operand));
        let op = match &node.op {
            // Weights stay as small as they were asked to be.
            &Op::Demote(dtype) if new.is_constant(operands[0]) => {
                return new.cast(operands[0], dtype).map(Some);
            }
            Op::Demote(_) => Op::Cast(DType::F32),
            Op::MatMul { accumulator } => Op::MatMul { accumulator: wider(*accumulator) },
            Op::Conv(conv) => {
                Op::Conv(Conv { accumulator: wider(conv.accumulator), ..conv.clone() })
            }
            Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::ArgSort { .. } => node.op.clone(),
            Op::Reduce(..) | Op::Scan(_) | Op::Scatter(Some(_)) => node.op.clone(),
            &Op::Cast(dtype) if reads_unrounded => Op::Cast(wider(dtype)),
            op if reads_unrounded && only_moves(op) => op.clone(),
            _ => return Ok(None),
        };
        let mut wide = operands.to_vec();
        for (position, operand) in wide.iter_mut().enumerate() {
            // A product's weights keep their size: packing decides what becomes of them.
            let weights =
                matches!(op, Op::MatMul { .. }) && position == 1 && new.is_constant(*operand);
            *operand = match unrounded.get(operand) {
                Some(&exact) => exact,
                None if weights => *operand,
                None => new.cast(*operand, wider(new.graph.dtype(*operand)))?,
            };
        }
        let (result, dtype) = (new.emit(op, &wide)?, node.ty.dtype);
        if strict || must_round[old.position()] || !dtype.is_half() {
            return new.cast(result, dtype).map(Some);
        }
        // It stands for the value, and nothing reads it. So no real cast may be merged with it.
        let stand_in = new.append(Op::Cast(dtype), &[result])?;
        unrounded.insert(stand_in, result);
        Ok(Some(stand_in))
    })
}
