//! Moves a permutation past the node that reads it.
//!
//! Convolutions work channels last and permute their result back. Sinking that permutation through
//! activations, pools and joins brings it to the next convolution's own, and the two cancel.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{Op, Result, Value};

use super::Rewriter;

pub(super) fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    order.iter().enumerate().for_each(|(axis, &source)| inverse[source] = axis);
    inverse
}

impl Rewriter {
    fn order_of(&self, value: Value) -> Option<&Vec<usize>> {
        match &self.graph[value].op {
            Op::Permute(order) if !self.is_constant(value) => Some(order),
            _ => None,
        }
    }

    /// Whether `value` permutes a convolution's result, or what was made from one in its layout.
    pub(super) fn is_convolved(&self, value: Value) -> bool {
        self.order_of(value).is_some() && self.convolved.contains(&self.graph[value].operands[0])
    }

    /// Whether `value` is that, and only moves the channels from last to second.
    fn is_from_channels_last(&self, value: Value) -> bool {
        let moves = |order: &Vec<usize>| {
            order.len() > 2 && order[..2] == [0, order.len() - 1] && order[2..].is_sorted()
        };
        self.is_convolved(value) && self.order_of(value).is_some_and(moves)
    }

    pub(super) fn sink(&mut self, op: &Op, operands: &[Value]) -> Result<Option<Value>> {
        match self.postpone_merge(op, operands)? {
            None => self.sink_permutation(op, operands),
            moved => Ok(moved),
        }
    }

    pub(super) fn sink_permutation(
        &mut self,
        op: &Op,
        operands: &[Value],
    ) -> Result<Option<Value>> {
        let permuted = operands.iter().copied().filter(|&x| self.order_of(x).is_some());
        let lead = permuted.min_by_key(|&x| !self.is_from_channels_last(x));
        let Some((lead, mut order)) = lead.and_then(|x| Some((x, self.order_of(x)?.clone())))
        else {
            return Ok(None);
        };
        if let Op::Reshape(shape) = op {
            return self.sink_below_reshape(operands[0], &order, shape);
        }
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
            Op::Concat(axis) if self.agree(lead, operands) => {
                (*axis, tensors) = (order[*axis], operands.len());
            }
            Op::Gather if lead == operands[0] && self.is_convolved(lead) => {
                return self.sink_below_gather(&order, operands);
            }
            op if op.is_elementwise() && self.agree(lead, operands) => tensors = operands.len(),
            _ => return Ok(None),
        }
        let mut operands = operands.to_vec();
        for operand in &mut operands[..tensors] {
            *operand = self.permute(*operand, inverse(&before))?;
        }
        let convolved = self.is_convolved(lead);
        self.below(lead, order, |new| match op {
            Op::Reduce(reduction, axes) if convolved => {
                new.reduce_pixels_first(reduction, axes, operands[0])
            }
            op => new.emit(op, &operands),
        })
    }

    /// What `build` makes in the layout that `lead` permutes, permuted by `order`.
    pub(super) fn below(
        &mut self,
        lead: Value,
        order: Vec<usize>,
        build: impl FnOnce(&mut Self) -> Result<Value>,
    ) -> Result<Option<Value>> {
        // Other operands are now permutations themselves, which must not sink back.
        self.sinks_permutations = false;
        let result = build(self)?;
        self.sinks_permutations = true;
        if self.is_convolved(lead) {
            self.convolved.insert(result);
        }
        self.permute(result, order).map(Some)
    }

    /// The axes that are not indexed keep the order that they have in memory.
    fn sink_below_gather(&mut self, order: &[usize], operands: &[Value]) -> Result<Option<Value>> {
        let (data, indexed) = (operands[0], operands.len() - 1);
        let mut rest: Vec<usize> = (0..order.len() - indexed).collect();
        rest.sort_by_key(|&axis| order[indexed + axis]);
        let after = |first: usize, rest: &[usize]| -> Vec<usize> {
            (0..first).chain(rest.iter().map(|axis| first + axis)).collect()
        };
        let back = after(self.graph.shape(operands[1]).len(), &inverse(&rest));
        self.below(data, back, |new| {
            let data = new.permute(data, after(indexed, &rest))?;
            new.emit(Op::Gather, &[&[data], &operands[1..]].concat())
        })
    }

    /// A group of channels is too short for a vector. So a reduction over pixels and such a group
    /// first gives a result for each channel, with all channels across the lanes.
    fn reduce_pixels_first(
        &mut self,
        reduction: Reduction,
        mut axes: Vec<usize>,
        mut x: Value,
    ) -> Result<Value> {
        let shape = self.shape(x);
        if let [.., before, last] = axes[..]
            && last + 1 == shape.len()
            && shape[before + 1..last].iter().any(|size| *size != 1)
        {
            axes.pop();
            let channels = self.emit(Op::Reduce(reduction, axes), &[x])?;
            x = self.materialize(channels)?;
            axes = vec![self.graph.shape(x).len() - 1];
        }
        self.emit(Op::Reduce(reduction, axes), &[x])
    }

    /// Whether it pays to bring all operands to the layout that `lead` permutes.
    fn agree(&self, lead: Value, operands: &[Value]) -> bool {
        let indifferent = |&x: &Value| self.is_constant(x) || self.graph.before_broadcast(x) != x;
        let same = |&x: &Value| self.order_of(x) == self.order_of(lead);
        self.is_from_channels_last(lead) || operands.iter().all(|x| same(x) || indifferent(x))
    }
}
