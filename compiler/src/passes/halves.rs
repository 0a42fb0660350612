//! Makes arithmetic on 16-bit floats happen in `f32`.
//!
//! Afterwards such a type is only moved, selected and cast. A chain of arithmetic rounds once, where
//! it leaves for an output, a `Cast` or a node that only moves data; under `strict`, each node does.

use std::borrow::Cow;

use rustc_hash::FxHashMap;
use tensorkiln_ir::graph::Conv;
use tensorkiln_ir::{DType, Graph, Op, Result, Value};

use super::rewriter::{has_node, rewrite};

pub fn widen_halves(graph: &Graph, strict: bool) -> Result<Cow<'_, Graph>> {
    match has_node(graph, &|_, node| node.ty.dtype.is_half()) {
        true => widen(graph, strict).map(Cow::Owned),
        false => Ok(Cow::Borrowed(graph)),
    }
}

fn widen(graph: &Graph, strict: bool) -> Result<Graph> {
    // For a rounded result, the same value before it was rounded.
    let mut unrounded: FxHashMap<Value, Value> = FxHashMap::default();
    rewrite(graph, &|body| widen(body, strict), &mut |new, old, operands| {
        let node = &graph[old];
        let is_half = |&x: &Value| new.graph.dtype(x).is_half();
        if !node.ty.dtype.is_half() && !operands.iter().any(is_half) {
            return Ok(None);
        }
        let wider = |dtype: DType| if dtype.is_half() { DType::F32 } else { dtype };
        let op = match &node.op {
            Op::MatMul { accumulator } => Op::MatMul { accumulator: wider(*accumulator) },
            Op::Conv(conv) => {
                Op::Conv(Conv { accumulator: wider(conv.accumulator), ..conv.clone() })
            }
            Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::ArgSort { .. } => node.op.clone(),
            Op::Reduce(..) | Op::Scan(_) | Op::Scatter(Some(_)) => node.op.clone(),
            op if op.is_view() && unrounded.contains_key(&operands[0]) => op.clone(),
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
        let result = new.emit(op, &wide)?;
        // Appended, not emitted: a `Cast` of the graph's own must not merge with it and be skipped.
        let rounded = match node.ty.dtype {
            dtype if dtype.is_half() => new.append(Op::Cast(dtype), &[result])?,
            _ => return Ok(Some(result)),
        };
        if !strict {
            unrounded.insert(rounded, result);
        }
        Ok(Some(rounded))
    })
}
