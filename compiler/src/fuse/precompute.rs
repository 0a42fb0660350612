//! Chooses the work on constants that is done once, and read from params.

use tensorkiln_ir::{Graph, Op};

use crate::rewrite::constants;

/// A precomputed value may have this many times the elements of the constants that it comes from.
/// One that grows more, such as a mask made from two ranges, is cheaper to compute in place.
const GROWTH: usize = 4;

/// No step of a recipe that a model asks for has more elements than this, which bounds the work
/// that loading does. Anything larger is left to the call.
const MAX_RECIPE_ELEMENTS: usize = 1 << 31;

/// For each node, whether kernels read it from params rather than compute it.
pub fn precomputed(graph: &Graph, recipes: bool) -> Vec<bool> {
    let constant = constants(graph);
    // The elements of the constants under each node, counting a shared one at each use.
    let mut sources = vec![0usize; constant.len()];
    let mut largest = vec![0usize; constant.len()];
    let mut stored = vec![false; constant.len()];
    for value in graph.values() {
        let (node, at) = (&graph[value], value.position());
        let count = node.ty.count().as_usize().unwrap_or(0);
        let under = node.operands.iter().map(|operand| sources[operand.position()]);
        sources[at] = under.fold(0, usize::saturating_add);
        largest[at] =
            node.operands.iter().map(|operand| largest[operand.position()]).fold(count, usize::max);
        match node.op {
            Op::Constant(_) => (sources[at], stored[at]) = (count, true),
            // The second operand of a kernel's own operator is its weights.
            Op::Extension(..) if recipes && node.operands.len() > 1 => {
                let packed = graph.before_reshapes(node.operands[1]).position();
                stored[packed] |= constant[packed];
            }
            _ if recipes && constant[at] && !node.op.is_view() => {
                let modest = count <= sources[at].saturating_mul(GROWTH);
                stored[at] = count > 0 && modest && largest[at] <= MAX_RECIPE_ELEMENTS;
            }
            _ => {}
        }
    }
    stored
}
