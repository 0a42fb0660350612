//! Moves a permutation past the node that reads it.
//!
//! Convolutions work channels last and permute their result back. Sinking that permutation through
//! activations, pools and joins brings it to the next convolution's own, and the two cancel.

use tensorkiln_ir::{Dim, Op, Result, Value};

use super::rewriter::Rewriter;

fn inverse(order: &[usize]) -> Vec<usize> {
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

    pub(super) fn sink(&mut self, op: &Op, operands: &[Value]) -> Result<Option<Value>> {
        let Some(mut order) = operands.iter().find_map(|&x| self.order_of(x)).cloned() else {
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
            Op::Concat(axis) if self.agree(&order, operands) => {
                (*axis, tensors) = (order[*axis], operands.len());
            }
            op if op.is_elementwise() && self.agree(&order, operands) => tensors = operands.len(),
            _ => return Ok(None),
        }
        let mut operands = operands.to_vec();
        for operand in &mut operands[..tensors] {
            *operand = self.permute(*operand, inverse(&before))?;
        }
        // The other operands are now permutations themselves, which must not sink back.
        self.sinks_permutations = false;
        let result = self.emit(op, &operands);
        self.sinks_permutations = true;
        self.permute(result?, order).map(Some)
    }

    /// A reshape can come first if each run of axes that it merges is a run in the source too.
    fn sink_below_reshape(
        &mut self,
        x: Value,
        order: &[usize],
        to: &[Dim],
    ) -> Result<Option<Value>> {
        let (source, from) = (self.graph[x].operands[0], self.shape(x));
        let mut sources: Vec<usize> = (0..from.len()).filter(|&a| from[a] != 1).collect();
        sources.sort_unstable_by_key(|&axis| order[axis]);
        // For each axis of the result, where in the source its run starts.
        let (mut starts, mut run) = (Vec::new(), Vec::new());
        for axis in (0..from.len()).filter(|&axis| from[axis] != 1) {
            let place = sources.iter().position(|&own| own == axis).unwrap_or(0);
            if run.last().is_some_and(|&last| place != last + 1) {
                return Ok(None);
            }
            run.push(place);
            let count = Dim::product(run.iter().map(|&place| &from[sources[place]]));
            let rest = &to[starts.len()..];
            if let Some(taken) = (1..=rest.len()).find(|&n| Dim::product(&rest[..n]) == count) {
                starts.extend(std::iter::repeat_n(run[0], taken));
                run.clear();
            }
        }
        if !run.is_empty() || from.contains(&Dim::ZERO) {
            return Ok(None);
        }
        starts.resize(to.len(), starts.last().copied().unwrap_or(0));
        // A batch of 1 stays in front, as any other batch would.
        starts.iter_mut().zip(to).take_while(|(_, size)| **size == 1).for_each(|(at, _)| *at = 0);
        let mut axes: Vec<usize> = (0..to.len()).collect();
        axes.sort_by_key(|&axis| starts[axis]);
        self.sinks_permutations = false;
        let result = self.reshape(source, Vec::from_iter(axes.iter().map(|&a| to[a].clone())));
        self.sinks_permutations = true;
        self.permute(result?, inverse(&axes)).map(Some)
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
