//! Finds the masks that are computed anew wherever they are read.
//!
//! A comparison of a column with a row, such as a causal mask, is as large as their product, and
//! takes a few instructions for each element. Stored, it would be all that is quadratic in the
//! memory of attention.

use tensorkiln_ir::graph::{Binary, Unary};
use tensorkiln_ir::{Graph, Node, Op};

/// The most operations of a mask, counting a shared one at each use.
const MAX_STEPS: usize = 32;

/// A mask with up to this many elements stays in cache, and is quicker to load than to compute.
const STORED_ELEMENTS: usize = 1 << 18;

/// What a symbolic size is taken to be. It is the long ones that must fit in memory.
const LONG_AXIS: usize = 1024;

fn is_cheap(op: &Op) -> bool {
    match op {
        Op::Unary(function) => matches!(function, Unary::Neg | Unary::Abs | Unary::Not),
        Op::Binary(function) => !matches!(function, Binary::Div | Binary::Rem | Binary::Pow),
        Op::Concat(_) | Op::Pad { .. } => true,
        _ => op.is_elementwise(),
    }
}

fn is_large(node: &Node) -> bool {
    let sizes = node.ty.shape.iter().map(|size| size.as_usize().unwrap_or(LONG_AXIS));
    sizes.fold(1, usize::saturating_mul) > STORED_ELEMENTS
}

/// For each node, whether it is a large mask or a step on the way to one.
pub fn masks(graph: &Graph) -> Vec<bool> {
    // How many cheap operations each node is away from broadcasts, and whether one compares.
    let mut steps: Vec<(usize, bool)> = Vec::with_capacity(graph.nodes().len());
    for node in graph.nodes() {
        let operands = node.operands.iter().map(|operand| steps[operand.position()]);
        let (count, compares) =
            operands.fold((0, false), |(sum, any), (own, compares)| (own + sum, any || compares));
        steps.push(match &node.op {
            Op::Broadcast(_) if count > MAX_STEPS || !compares => (0, false),
            Op::Constant(array) if array.len() == 1 => (0, false),
            op if op.is_view() => (count, compares),
            op if is_cheap(op) && count < MAX_STEPS => {
                (count + 1, compares || matches!(op, Op::Compare(_)))
            }
            _ => (MAX_STEPS + 1, false),
        });
    }
    let (mut is_mask, mut is_step) = (vec![false; steps.len()], vec![false; steps.len()]);
    for value in graph.values().rev() {
        let (node, at) = (&graph[value], value.position());
        let (count, compares) = steps[at];
        if (1..=MAX_STEPS).contains(&count) && (compares || is_step[at]) && is_large(node) {
            is_mask[at] = true;
            node.operands.iter().for_each(|operand| is_step[operand.position()] = true);
        }
    }
    is_mask
}
