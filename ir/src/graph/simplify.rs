//! The simplifications of one node that the graph builder and the compiler's passes share.

use super::{Graph, Op, TensorType, Value, evaluate};
use crate::{Array, Dim};

impl TensorType {
    /// Whether it is known to have at most `limit` elements.
    pub fn has_at_most(&self, limit: usize) -> bool {
        let count = |count: usize, size: &Dim| count.checked_mul(size.as_usize()?);
        self.shape.iter().try_fold(1, count).is_some_and(|count| count <= limit)
    }
}

impl Graph {
    /// Whether `op`, which is well typed for `operands`, yields the first of them unchanged.
    pub fn is_identity(&self, op: &Op, operands: &[Value]) -> bool {
        let Some(ty) = operands.first().map(|&x| &self[x].ty) else { return false };
        match op {
            Op::Reshape(shape) | Op::Broadcast(shape) => *shape == ty.shape,
            Op::Cast(dtype) | Op::Bitcast(dtype) => *dtype == ty.dtype,
            Op::Permute(order) => order.is_sorted(),
            Op::Slice { axis, start, step: 1, size } => *start == 0 && *size == ty.shape[*axis],
            Op::Pad { before, after, between: 0, .. } => *before == 0 && *after == 0,
            Op::Concat(_) => operands.len() == 1,
            Op::Reduce(_, axes) => axes.is_empty(),
            _ => false,
        }
    }

    /// The value that `value` is a reshape of, or itself. The two have the same bytes.
    pub fn before_reshapes(&self, mut value: Value) -> Value {
        while let Op::Reshape(_) = self[value].op {
            value = self[value].operands[0];
        }
        value
    }

    /// The operand of `value` if it is a broadcast, else `value`.
    pub fn before_broadcast(&self, value: Value) -> Value {
        if let Op::Broadcast(_) = self[value].op { self[value].operands[0] } else { value }
    }

    /// The contents of `x`, if they are known and have at most `limit` elements.
    pub fn small_constant(&self, x: Value, limit: usize) -> Option<Array> {
        let node = &self[x];
        match &node.op {
            Op::Constant(array) if array.len() <= limit => Some(array.clone()),
            Op::Iota(_) | Op::Broadcast(_) => self.fold(&node.op, &node.operands, &node.ty, limit),
            _ => None,
        }
    }

    /// The result, of type `ty`, of `op` on small constants. A node that cannot be evaluated has
    /// none, and so is a fault only if it runs.
    pub fn fold(
        &self,
        op: &Op,
        operands: &[Value],
        ty: &TensorType,
        limit: usize,
    ) -> Option<Array> {
        if !ty.has_at_most(limit) {
            return None;
        }
        let constants = operands.iter().map(|&x| self.small_constant(x, limit));
        let constants: Vec<Array> = constants.collect::<Option<_>>()?;
        evaluate(op, &constants.iter().collect::<Vec<_>>(), ty).ok()
    }
}
