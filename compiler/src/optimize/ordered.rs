//! Prepares the nodes whose work goes in order: sorts, scans and scatters.

use std::borrow::Cow;

use tensorkiln_ir::{Graph, Op, Result, Value};

use crate::kernels::loops::scan::scan_in_place;
use crate::kernels::sort::sort_partly;
use crate::rewrite::{Rewriter, if_any_node, rewrite};

/// `graph` with no sort past the positions that are read, and no transposition for a scan's sake.
pub fn prepare_ordered(graph: &Graph) -> Result<Cow<'_, Graph>> {
    let is_ordered = |op: &Op| matches!(op, Op::ArgSort { .. } | Op::Scan(_) | Op::Scatter(_));
    if_any_node(graph, |_, node| is_ordered(&node.op), prepare)
}

fn prepare(graph: &Graph) -> Result<Graph> {
    let mut readers = vec![0; graph.nodes().len()];
    let operands = graph.nodes().iter().flat_map(|node| node.operands.iter().copied());
    operands
        .chain(graph.outputs.iter().map(|it| it.value))
        .for_each(|it| readers[it.position()] += 1);
    rewrite(graph, &prepare, &mut |new, old, operands| match &graph[old].op {
        Op::Slice { .. } => sort_partly(new, (graph, &readers), old, operands),
        Op::Scan(reduction) => scan_in_place(new, *reduction, operands[0]),
        op @ Op::Scatter(_) => gather_first(new, op, operands),
        _ => Ok(None),
    })
}

/// A scatter of single elements cannot use vectors, so gathered positions are stored by a kernel that can.
fn gather_first(new: &mut Rewriter, scatter: &Op, operands: &[Value]) -> Result<Option<Value>> {
    if operands.len() - 2 < new.graph[operands[0]].ty.rank() {
        return Ok(None);
    }
    let mut operands = operands.to_vec();
    for positions in &mut operands[2..] {
        if new.graph[*positions].op == Op::Gather && !new.is_constant(*positions) {
            *positions = new.materialize(*positions)?;
        }
    }
    new.emit(scatter.clone(), &operands).map(Some)
}
