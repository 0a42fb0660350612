//! Loops of a known length, which map a state and one element of each sequence to the next state.

use super::{Graph, Node, Op, TensorType, Value};
use crate::Dim;

/// How an [`Op::Recur`] runs its body.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Recurrence {
    /// The size of the first axis of what is scanned and stacked.
    pub steps: Dim,
    /// The number of operands that are the state.
    pub carried: usize,
    /// The number of operands after those, of which a step takes one element.
    pub scanned: usize,
    /// Whether the steps go from the last element to the first.
    pub reverse: bool,
}

impl Recurrence {
    /// The type that holds a `ty` for each step.
    pub fn stacked(&self, ty: &TensorType) -> TensorType {
        TensorType::new(ty.dtype, [&self.steps].into_iter().chain(&ty.shape))
    }

    /// The operands, or the body's inputs, as (carried, scanned, fixed).
    pub fn split<'a, T>(&self, operands: &'a [T]) -> (&'a [T], &'a [T], &'a [T]) {
        let (carried, rest) = operands.split_at(self.carried);
        let (scanned, fixed) = rest.split_at(self.scanned);
        (carried, scanned, fixed)
    }

    /// The types of the results.
    pub fn results(&self, body: &Graph) -> Vec<TensorType> {
        let types = || body.outputs.iter().map(|port| &body[port.value].ty);
        let stacks = types().skip(self.carried).chain(types().take(self.carried));
        types().take(self.carried).cloned().chain(stacks.map(|ty| self.stacked(ty))).collect()
    }

    /// The value of `body` that a result is made of.
    pub fn source(&self, body: &Graph, result: usize) -> Value {
        match result.checked_sub(body.outputs.len()) {
            Some(state) => body.inputs[state].value,
            None if result < self.carried => body.inputs[result].value,
            None => body.outputs[result].value,
        }
    }
}

impl Graph {
    /// For each node, whether `roots` follow from it through nodes that `passes` holds of. This is
    /// a loop's body whose first inputs follow from its `carried` outputs, if there are any.
    pub fn sources(
        &self,
        roots: impl IntoIterator<Item = Value>,
        carried: &[super::Port],
        passes: impl Fn(&Node) -> bool,
    ) -> Vec<bool> {
        let (mut found, mut pending) = (vec![false; self.nodes().len()], Vec::from_iter(roots));
        while let Some(value) = pending.pop() {
            if std::mem::replace(&mut found[value.position()], true) {
                continue;
            }
            match &self[value] {
                Node { op: Op::Input(at, _), .. } => {
                    pending.extend(carried.get(*at).map(|port| port.value))
                }
                node if passes(node) => pending.extend(&node.operands),
                _ => {}
            }
        }
        found
    }
}
