//! Splits nodes that would make one kernel too large, or leave it with too little to share out.

use std::borrow::Cow;

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{Dim, Graph, Node, Op, Result, Value};

use crate::rewrite::{Rewriter, if_any_node, rewrite};

/// The most operands of a concatenation. A longer one becomes a tree.
const CONCAT_OPERANDS: usize = 24;

/// The values that each part of a split reduction covers: well over the cost of a task.
const REDUCTION_BLOCK: usize = 16384;

/// A row of fewer values is not worth a result of its own.
const SHORTEST_ROW: usize = 128;

/// A reduction with this many results already has rows enough for the threads.
const ENOUGH_ROWS: usize = 8;

/// `graph` with its long concatenations and reductions as trees.
pub fn split_long_nodes(graph: &Graph) -> Result<Cow<'_, Graph>> {
    if_any_node(graph, may_be_long, split)
}

fn may_be_long(graph: &Graph, node: &Node) -> bool {
    match &node.op {
        Op::Concat(_) => node.operands.len() > CONCAT_OPERANDS,
        Op::Reduce(_, axes) => {
            let operand = &graph[node.operands[0]].ty;
            let trailing = axes.first().is_some_and(|first| first + axes.len() == operand.rank());
            let few = node.ty.count().as_usize().is_some_and(|rows| rows < ENOUGH_ROWS);
            trailing && few && !operand.count().is_at_most(REDUCTION_BLOCK)
        }
        _ => false,
    }
}

fn split(graph: &Graph) -> Result<Graph> {
    rewrite(graph, &split, &mut |new, old, operands| match &graph[old].op {
        _ if !may_be_long(graph, &graph[old]) => Ok(None),
        op @ Op::Concat(_) => {
            let mut parts = operands.to_vec();
            while parts.len() > 1 {
                let joined = parts.chunks(CONCAT_OPERANDS).map(|chunk| new.emit(op.clone(), chunk));
                parts = joined.collect::<Result<_>>()?;
            }
            Ok(parts.pop())
        }
        Op::Reduce(reduction, axes) => in_blocks(new, *reduction, operands[0], axes[0]),
        _ => Ok(None),
    })
}

/// Reduces the axes of `x` from `first` on in blocks fixed by the shape, and then the blocks.
fn in_blocks(
    new: &mut Rewriter,
    reduction: Reduction,
    x: Value,
    first: usize,
) -> Result<Option<Value>> {
    let shape = new.shape(x);
    let length = Dim::product(&shape[first..]).as_usize().unwrap_or(0);
    // Where the operand has rows of its own, they are the blocks, and it can be made row by row.
    let last = shape.len() - 1;
    let in_rows =
        Dim::product(&shape[first..last]) != 1 && Dim::from(SHORTEST_ROW).is_at_most(&shape[last]);
    if in_rows
        && shape[last].is_at_most(REDUCTION_BLOCK)
        && !Dim::product(&shape[first..]).is_at_most(REDUCTION_BLOCK)
    {
        let rows = new.emit(Op::Reduce(reduction, vec![last]), &[x])?;
        let rows = new.materialize(rows)?;
        return new.emit(Op::Reduce(reduction, (first..last).collect()), &[rows]).map(Some);
    }
    if length < 4 * REDUCTION_BLOCK {
        return Ok(None);
    }
    // Equal blocks keep the whole operand one view, which fuses. Failing those, there is a rest.
    let block =
        (REDUCTION_BLOCK / 8..=REDUCTION_BLOCK).rev().find(|&size| length.is_multiple_of(size));
    let block = block.unwrap_or(REDUCTION_BLOCK);
    let with = |last: &[usize]| -> Vec<Dim> {
        shape[..first].iter().cloned().chain(last.iter().map(|&size| size.into())).collect()
    };
    let (flat, whole) = (new.reshape(x, with(&[length]))?, length / block * block);
    let blocks = new.slice(flat, first, Dim::ZERO, whole.into())?;
    let blocks = new.reshape(blocks, with(&[length / block, block]))?;
    let partial = new.emit(Op::Reduce(reduction, vec![first + 1]), &[blocks])?;
    let partial = new.materialize(partial)?;
    let mut total = new.emit(Op::Reduce(reduction, vec![first]), &[partial])?;
    if whole < length {
        let rest = new.slice(flat, first, whole.into(), (length - whole).into())?;
        let rest = new.emit(Op::Reduce(reduction, vec![first]), &[rest])?;
        total = new.binary(reduction.binary(), total, rest)?;
    }
    Ok(Some(total))
}
