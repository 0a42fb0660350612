//! Moves a permutation past the node that reads it.
//!
//! Convolutions work channels last and permute their result back. Sinking that permutation through
//! activations, pools and joins brings it to the next convolution's own, and the two cancel.

use tensorkiln_ir::{Op, Result, Value};

use super::rewriter::Rewriter;

impl Rewriter {
    fn order_of(&self, value: Value) -> Option<&Vec<usize>> {
        match &self.graph[value].op {
            Op::Permute(order) if !self.is_constant(value) => Some(order),
            _ => None,
        }
    }

    pub(super) fn sink(&mut self, op: &Op, operands: &[Value]) -> Result<Option<Value>> {
        let Some(mut order) = operands.iter().find_map(|&x| self.order_of(x)).cloned() else {
            return Ok(None);
        };
        let mut op = op.clone();
        let mut tensors = 1;
        let before = order.clone();
        match &mut op {
            Op::Slice { axis, .. } | Op::Pad { axis, .. } => *axis = order[*axis],
            Op::Windows { axis, .. } => {
                let (logical, split) = (*axis, order[*axis]);
                order.iter_mut().for_each(|source| *source += usize::from(*source > split));
                order.insert(logical + 1, split + 1);
                *axis = split;
            }
            Op::Reduce(_, axes) => {
                *axes = axes.iter().map(|&axis| order[axis]).collect();
                axes.sort_unstable();
                order.retain(|source| !axes.contains(source));
                order.iter_mut().for_each(|a| *a -= axes.iter().filter(|&gone| gone < a).count());
            }
            Op::Concat(axis) if self.agree(&order, operands) => {
                (*axis, tensors) = (order[*axis], operands.len());
            }
            op if op.is_elementwise() && self.agree(&order, operands) => tensors = operands.len(),
            _ => return Ok(None),
        }
        let mut inverse = vec![0; before.len()];
        before.iter().enumerate().for_each(|(axis, &source)| inverse[source] = axis);
        let mut operands = operands.to_vec();
        for operand in &mut operands[..tensors] {
            *operand = self.permute(*operand, inverse.clone())?;
        }
        // The other operands are now permutations themselves, which must not sink back.
        self.sinks_permutations = false;
        let result = self.emit(op, &operands);
        self.sinks_permutations = true;
        self.permute(result?, order).map(Some)
    }

    /// Whether it pays to bring all operands to the layout that `order` permutes.
    fn agree(&self, order: &[usize], operands: &[Value]) -> bool {
        let from_channels_last =
            order.len() > 2 && order[..2] == [0, order.len() - 1] && order[2..].is_sorted();
        let indifferent = |&x: &Value| self.is_constant(x) || self.before_broadcast(x) != x;
        let same = |&x: &Value| self.order_of(x).is_some_and(|own| own == order);
        from_channels_last || operands.iter().all(|x| same(x) || indifferent(x))
    }
}
