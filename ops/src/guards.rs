//! The guards that a graph's nodes need, for a graph that no builder has made.

use rustc_hash::FxHashSet;
use tensorkiln_ir::graph::{Condition, Guard, Window};
use tensorkiln_ir::{Atom, Dim, Graph, Node, Op};

/// Adds to `graph`, but not to its bodies, each guard that keeps a node inside its operands.
pub fn add_missing_guards(graph: &mut Graph) {
    let mut known: FxHashSet<Condition> =
        graph.guards.iter().map(|guard| guard.condition.clone()).collect();
    let mut missing = Vec::new();
    for node in graph.nodes() {
        for condition in requirements(graph, node) {
            if condition.decide() != Some(true) && known.insert(condition.clone()) {
                let message =
                    format!("{}: the sizes do not fit, since {condition} is needed", node.origin);
                missing.push(Guard { condition, message: message.into() });
            }
        }
    }
    graph.guards.extend(missing);
}

fn requirements(graph: &Graph, node: &Node) -> Vec<Condition> {
    let operand = |position: usize| &graph[node.operands[position]].ty;
    let natural = |size: &Dim| Condition::AtMost(Dim::ZERO, size.clone());
    let filled = |window: &Window| Condition::AtMost(Dim::ONE, window.taps.clone());
    let mut all: Vec<Condition> = match &node.op {
        Op::Reshape(_) => vec![Condition::Equal(operand(0).count(), node.ty.count())],
        Op::Broadcast(shape) => (operand(0).shape.iter().zip(shape))
            .map(|(a, b)| Condition::BroadcastsTo(a.clone(), b.clone()))
            .collect(),
        Op::Slice { axis, start, step, size } => {
            // An empty slice reads nothing, wherever it starts.
            let (reads, extent) = (size.minimum(1), &operand(0).shape[*axis]);
            let ends = [start.clone(), start + (size - 1) * *step].into_iter();
            let room = ends.flat_map(|end| [extent - &end - 1, end]);
            room.filter(|room| !room.is_non_negative())
                .map(|room| natural(&(room * &reads)))
                .collect()
        }
        Op::Recur(_, recurrence) => vec![natural(&recurrence.steps)],
        Op::Pad { before, after, .. } => vec![natural(before), natural(after)],
        Op::Windows { window, .. } => vec![filled(window)],
        Op::Conv(conv) => {
            let padding =
                conv.padding.iter().flat_map(|(before, after)| [natural(before), natural(after)]);
            conv.windows.iter().map(filled).chain(padding).collect()
        }
        Op::UpdateSlice(starts) => (starts.iter().zip(&operand(1).shape).zip(&node.ty.shape))
            .flat_map(|((start, size), extent)| {
                [natural(start), Condition::AtMost(start + size, extent.clone())]
            })
            .collect(),
        _ => Vec::new(),
    };
    if !node.op.is_elementwise() {
        all.extend(node.ty.shape.iter().map(natural));
    }
    let results = node.op.results().unwrap_or_default();
    all.extend(results.iter().flat_map(|ty| &ty.shape).map(natural));
    // Proofs take it for granted that what is broadcast is a size.
    node.op.map_dims(&mut |size| {
        size.for_each_atom(|atom| {
            if let Atom::Broadcast(a, b) = atom {
                all.extend([a, b].map(natural));
            }
        });
        size.clone()
    });
    all
}
