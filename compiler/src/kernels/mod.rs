//! The kinds of kernel, one a folder: which nodes each takes, what it costs, and its loops.

pub mod blocks;
pub mod convolution;
mod depthwise;
mod few_rows;
pub mod forest;
pub mod loops;
pub mod product;
pub mod recurrence;
mod row_block;
mod separable;
mod siblings;
pub mod sort;
mod suppress;
mod winograd;

use tensorkiln_ir::graph::Extension;
use tensorkiln_ir::{Graph, Op, Result, Value};

use self::convolution::Convolution;
use crate::fused::{FusedKernel, Operator};
use crate::layout::Layout;
use crate::rewrite::Rewriter;

/// The convolution by the first method that takes it. The result is channels last, but for its shape.
pub fn convolve(new: &mut Rewriter, convolution: Convolution) -> Result<Value> {
    let methods = [
        product::convolve_in_planes,
        depthwise::convolve,
        winograd::convolve,
        winograd::convolve_bytes,
        product::convolve_to_few,
    ];
    for method in methods {
        if let Some(result) = method(new, convolution)? {
            return Ok(result);
        }
    }
    product::convolve(new, convolution)
}

/// What computes `value`, unless it is an expression in [`loops`].
pub fn operator(graph: &Graph, value: Value, layout: &Layout) -> Option<Box<dyn Operator>> {
    fn private<T: Extension + Operator + Clone>(op: &Op) -> Option<Box<dyn Operator>> {
        Some(Box::new(op.extension::<T>()?.clone()))
    }
    let privates = [
        private::<product::TiledMatMul>,
        private::<depthwise::DepthwiseConv>,
        private::<winograd::WinogradConv>,
        private::<blocks::QuantizeRows>,
        private::<blocks::BlockMatMul>,
        private::<sort::TopPositions>,
        private::<forest::PackedForest>,
    ];
    match &graph[value].op {
        Op::MatMul { .. } if few_rows::takes(graph, value) => {
            Some(Box::new(few_rows::FewRowsMatMul))
        }
        Op::MatMul { .. } => Some(Box::new(product::packed_at_each_call(graph, value, layout)?)),
        &Op::ArgSort { descending } => {
            Some(Box::new(sort::TopPositions::all(&graph[graph[value].operands[0]].ty, descending)))
        }
        Op::Suppress => Some(Box::new(suppress::Suppress)),
        op @ Op::Compound(..) => Some(Box::new(op.compound::<recurrence::Program>()?.clone())),
        op @ Op::Extension(..) => privates.iter().find_map(|private| private(op)),
        _ => None,
    }
}

/// `kernels`, with those that do better together as one.
pub fn join(graph: &Graph, kernels: Vec<FusedKernel>) -> Vec<FusedKernel> {
    let joins = [row_block::join_row_blocks, separable::join_separable, siblings::join_siblings];
    joins.into_iter().fold(kernels, |kernels, join| join(graph, kernels))
}
