//! Removes [`Op::Quantize`] and [`Op::Dequantize`].
//!
//! A product with dequantized weights becomes the block tile, and they are repacked into panels of
//! about their own size: [`format`](super::format) has the layout. Anywhere else each is spelled out in
//! primitives, which is how the rows that an embedding gathers are decoded.

use std::borrow::Cow;

use rustc_hash::FxHashMap;
use tensorkiln_ir::encoding::ACTIVATION_BLOCK;
use tensorkiln_ir::graph::{Binary, Reduction, Unary};
use tensorkiln_ir::{DType, Dim, Encoding, Graph, Op, Result, Scalar, Value};

use super::format::Format;
use super::unpack::{combine, dequantize, pack};
use super::{BlockMatMul, QuantizeRows};
use crate::layout::Layout;
use crate::rewrite::{Rewriter, if_any_node, rewrite};

/// `graph` without quantized blocks as primitives.
pub fn expand_blocks<'a>(graph: &'a Graph, layout: &Layout) -> Result<Cow<'a, Graph>> {
    let is_block = |op: &Op| matches!(op, Op::Quantize | Op::Dequantize(_));
    if_any_node(graph, |_, node| is_block(&node.op), |graph| expand(graph, layout))
}

fn expand(graph: &Graph, layout: &Layout) -> Result<Graph> {
    // For each old node of the two kinds, its new operand.
    let mut sources: FxHashMap<Value, Value> = FxHashMap::default();
    rewrite(graph, &|body| expand(body, layout), &mut |new, old, operands| match graph[old].op {
        Op::Quantize => {
            sources.insert(old, operands[0]);
            quantize(new, operands[0]).map(Some)
        }
        Op::Dequantize(encoding) => {
            sources.insert(old, operands[0]);
            dequantize(new, encoding.fields(), operands[0]).map(Some)
        }
        _ => match block_product(graph, old) {
            Some((right, encoding)) if new.is_constant(sources[&right]) => {
                let left = graph[old].operands[0];
                let dot = (graph[left].op == Op::Quantize).then_some(layout.block_dot);
                let format = Format { encoding, dot, width: layout.lanes };
                let rows = match dot {
                    Some(_) => {
                        let ty = QuantizeRows::ty(graph.shape(left));
                        new.private(QuantizeRows, &[sources[&left]], ty)?
                    }
                    None => new.cast(operands[0], DType::F32)?,
                };
                let operands = [rows, pack(new, format, sources[&right])?, sources[&right]];
                new.private(BlockMatMul(format), &operands, graph[old].ty.clone()).map(Some)
            }
            _ => Ok(None),
        },
    })
}

/// The dequantized matrix, if `value` is rows times the transpose of one.
fn block_product(graph: &Graph, value: Value) -> Option<(Value, Encoding)> {
    let (Op::MatMul { accumulator: DType::F32 }, &[_, right]) =
        (&graph[value].op, &graph[value].operands[..])
    else {
        return None;
    };
    let matrix = *graph[right].operands.first()?;
    match (&graph[right].op, &graph[matrix].op) {
        (Op::Permute(order), &Op::Dequantize(encoding)) if order == &[1, 0] => {
            (graph[matrix].ty.count().as_usize()? > 0).then_some((matrix, encoding))
        }
        _ => None,
    }
}

fn quantize(new: &mut Rewriter, x: Value) -> Result<Value> {
    let shape = new.shape(x);
    let count = Dim::product(&shape).floor_div(ACTIVATION_BLOCK);
    let blocks = new.reshape(x, [count, ACTIVATION_BLOCK.into()])?;
    let magnitudes = new.emit(Op::Unary(Unary::Abs), &[blocks])?;
    let peaks = new.emit(Op::Reduce(Reduction::Max, vec![1]), &[magnitudes])?;
    let scales = new.with_number(Binary::Div, peaks, 127)?;
    let least =
        new.filled(Scalar::from_f64(DType::F32, f32::MIN_POSITIVE.into()), &new.shape(scales))?;
    let scales = new.binary(Binary::Max, scales, least)?;
    let steps = combine(new, Binary::Div, blocks, scales)?;
    let steps = new.emit(Op::Unary(Unary::Round), &[steps])?;
    let rounded = combine(new, Binary::Mul, steps, scales)?;
    new.reshape(rounded, shape)
}
