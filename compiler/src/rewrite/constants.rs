//! Which nodes can be computed before the first call.

use tensorkiln_ir::{Graph, Node, Op, Value};

/// Whether `node` depends on nothing but constants, given which of its operands do.
pub fn is_constant(node: &Node, operand_is_constant: impl Fn(Value) -> bool) -> bool {
    let at_run_time = match &node.op {
        Op::Input(..) | Op::DefineSize(_) | Op::Sizes(_) => true,
        Op::RandomKey { .. } => true,
        // A fault must come from the call that meets it.
        Op::Gather | Op::Scatter(_) => true,
        Op::Extension(..) => true,
        op if op.has_results() => true,
        op => {
            let mut symbolic = false;
            if !matches!(op, Op::Constant(_)) && !op.is_elementwise() {
                op.map_dims(&mut |dim| {
                    symbolic |= dim.as_const().is_none();
                    dim.clone()
                });
            }
            symbolic
        }
    };
    !at_run_time && node.operands.iter().all(|&operand| operand_is_constant(operand))
}

/// [`is_constant`] of each node.
pub fn constants(graph: &Graph) -> Vec<bool> {
    let mut constant = Vec::with_capacity(graph.nodes().len());
    for node in graph.nodes() {
        constant.push(is_constant(node, |operand| constant[operand.position()]));
    }
    constant
}
