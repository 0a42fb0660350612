//! Which values of a closed graph follow from some of its inputs.

use tensorkiln_ir::graph::Port;
use tensorkiln_ir::{Graph, Node, Op};

/// Whether a node is marked, given whether an operand is.
pub(crate) type Spread<'a> = &'a dyn Fn(&Node, bool) -> bool;

/// For each node, whether it is marked if these `inputs` are.
pub(crate) fn marked_nodes(graph: &Graph, inputs: &[bool], spread: Spread) -> Vec<bool> {
    let mut marked: Vec<bool> = Vec::with_capacity(graph.nodes().len());
    for node in graph.nodes() {
        marked.push(match node.op {
            Op::Input(position, _) => inputs[position],
            _ => spread(node, node.operands.iter().any(|x| marked[x.position()])),
        });
    }
    marked
}

/// Whether each output is marked. In a loop's body, the first inputs take the `carried` outputs of
/// the pass before, so those that become marked in any pass are added to `inputs`.
pub(crate) fn marked_outputs(
    graph: &Graph,
    inputs: &mut [bool],
    carried: &[Port],
    spread: Spread,
) -> Vec<bool> {
    loop {
        let (marked, mut is_settled) = (marked_nodes(graph, inputs, spread), true);
        for (input, port) in inputs.iter_mut().zip(carried) {
            if marked[port.value.position()] && !*input {
                (*input, is_settled) = (true, false);
            }
        }
        if is_settled {
            return graph.outputs.iter().map(|port| marked[port.value.position()]).collect();
        }
    }
}
