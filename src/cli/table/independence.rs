//! Whether a model may be given a table's rows in batches: only if no row's results read another row.

use tensorkiln_ir::{Dim, Graph, Node, Op, Symbol, Value};

pub fn rows_are_independent(graph: &Graph) -> bool {
    let first_axes = graph.inputs.iter().filter_map(|port| graph.shape(port.value).first());
    let rows = Vec::from_iter(first_axes.flat_map(Dim::symbols));
    !mixes(graph, graph.outputs.iter().map(|port| port.value).collect(), &rows)
}

/// Whether any node that the `pending` values need works along the rows.
fn mixes(graph: &Graph, mut pending: Vec<Value>, rows: &[Symbol]) -> bool {
    let mut seen = vec![false; graph.nodes().len()];
    while let Some(value) = pending.pop() {
        if !std::mem::replace(&mut seen[value.position()], true) {
            if node_mixes(graph, &graph[value], rows) {
                return true;
            }
            pending.extend(&graph[value].operands);
        }
    }
    false
}

fn node_mixes(graph: &Graph, node: &Node, rows: &[Symbol]) -> bool {
    let counts_rows = |size: &Dim| size.symbols().iter().any(|symbol| rows.contains(symbol));
    let shape = node.operands.first().map_or(&[][..], |&first| graph.shape(first));
    let along = |axis: usize| counts_rows(&shape[axis]);
    match &node.op {
        Op::Reduce(_, axes) => axes.iter().copied().any(along),
        Op::Scan(_) | Op::ArgSort { .. } | Op::MatMul { .. } => along(shape.len() - 1),
        Op::Slice { axis, .. } | Op::Pad { axis, .. } | Op::Windows { axis, .. } => along(*axis),
        Op::Concat(axis) => counts_rows(&node.ty.shape[*axis]),
        Op::Conv(_) => (1..shape.len()).any(along),
        Op::Sizes(sizes) => sizes.iter().any(counts_rows),
        Op::UpdateSlice(_) => graph
            .shape(node.operands[1])
            .iter()
            .zip(shape)
            .any(|(part, all)| part != all && counts_rows(all)),
        Op::Suppress | Op::Call(_) => true,
        Op::Recur(_, recurrence) if counts_rows(&recurrence.steps) && recurrence.carried > 0 => {
            true
        }
        // Each row may read or write its own position.
        Op::Gather | Op::Scatter(_) => {
            let positions = &node.operands[if node.op == Op::Gather { 1 } else { 2 }..];
            let is_own = |at: Value| {
                let sources = std::iter::successors(Some(at), |&at| {
                    graph[at].op.is_view().then(|| graph[at].operands[0])
                });
                sources.last().is_some_and(|source| matches!(graph[source].op, Op::Iota(_)))
            };
            positions.iter().enumerate().any(|(axis, &at)| along(axis) && !is_own(at))
        }
        // A loop that goes on until every row is done leaves the finished ones as they are.
        op => op.bodies().iter().any(|body| {
            let results = body.outputs.iter().skip(usize::from(matches!(op, Op::While(_))));
            mixes(body, results.map(|port| port.value).collect(), rows)
        }),
    }
}
