//! The rule of each primitive that has one result.

use tensorkiln_ir::{DType, Dim, Op, Result, Value};

use super::{Mapped, Mapper};
use crate::Sizes;
use crate::inline::renamed;

impl Mapper<'_> {
    /// `op` for all examples, if it has such a form. Some operand is batched.
    pub(super) fn primitive(
        &mut self,
        op: &Op,
        operands: &[Mapped],
        sizes: &Sizes,
    ) -> Result<Option<Value>> {
        let mut op = op.map_dims(&mut |size| renamed(size, sizes));
        match &mut op {
            Op::Reshape(shape) | Op::Broadcast(shape) => *shape = self.shape(shape),
            Op::Permute(order) => {
                *order = [0].into_iter().chain(order.iter().map(|at| at + 1)).collect()
            }
            Op::Slice { axis, .. } | Op::Windows { axis, .. } | Op::Concat(axis) => *axis += 1,
            Op::Pad { axis, .. } => {
                *axis += 1;
                return self.pad(op, operands[0], operands[1]).map(Some);
            }
            Op::UpdateSlice(starts) => starts.insert(0, Dim::ZERO),
            Op::Reduce(_, axes) => axes.iter_mut().for_each(|axis| *axis += 1),
            Op::Scan(_) | Op::ArgSort { .. } | Op::Dequantize(_) | Op::Quantize => {}
            Op::MatMul { .. } => return self.matmul(op, operands[0], operands[1]).map(Some),
            Op::Conv(_) | Op::Forest(_) if operands[1..].iter().all(|x| !x.is_batched) => {
                let others: Vec<Value> = operands[1..].iter().map(|x| x.value).collect();
                return self.as_rows(op, operands[0].value, &others).map(Some);
            }
            Op::Gather => return self.indexed(op, &operands[..1], &operands[1..]).map(Some),
            Op::Scatter(_) => return self.indexed(op, &operands[..2], &operands[2..]).map(Some),
            op if op.is_elementwise() => {}
            _ => return Ok(None),
        }
        let operands = self.all_batched(operands)?;
        self.b.push(op, &operands).map(Some)
    }

    fn pad(&mut self, op: Op, x: Mapped, fill: Mapped) -> Result<Value> {
        let x = self.batch(x)?;
        if !fill.is_batched {
            return self.b.push(op, &[x, fill.value]);
        }
        let fill = self.leading(fill.value, self.b.rank(x))?;
        let b = &mut *self.b;
        let (inside, outside) = (b.zeros(DType::Bool, &b.shape(x))?, b.scalar(DType::Bool, 1.0)?);
        let (is_added, zero) =
            (b.push(op.clone(), &[inside, outside])?, b.scalar(b.dtype(x), 0.0)?);
        let padded = b.push(op, &[x, zero])?;
        b.select(is_added, fill, padded)
    }

    /// `op`, which treats each row of its first operand alone, on the rows of all examples.
    fn as_rows(&mut self, op: Op, x: Value, others: &[Value]) -> Result<Value> {
        let shape = self.b.shape(x);
        let rows = self.b.reshape(x, &[&[&shape[0] * &shape[1]], &shape[2..]].concat())?;
        let result = self.b.push(op, &[&[rows], others].concat())?;
        self.b.reshape(result, &[&shape[..2], &self.b.shape(result)[1..]].concat())
    }

    /// A matrix that all examples share is multiplied once, from the right.
    fn matmul(&mut self, op: Op, left: Mapped, right: Mapped) -> Result<Value> {
        let is_shared = |x: Mapped| !x.is_batched && self.b.rank(x.value) == 2;
        if is_shared(right) {
            self.as_rows(op, left.value, &[right.value])
        } else if is_shared(left) {
            let rows = self.b.transpose_matrices(right.value)?;
            let matrix = self.b.transpose_matrices(left.value)?;
            self.as_rows(op, rows, &[matrix]).and_then(|x| self.b.transpose_matrices(x))
        } else {
            let operands = self.all_batched(&[left, right])?;
            self.b.push(op, &operands)
        }
    }

    /// A gather or a scatter, of the data and any updates.
    fn indexed(&mut self, op: Op, tensors: &[Mapped], indices: &[Mapped]) -> Result<Value> {
        if indices.iter().all(|x| !x.is_batched) {
            // The examples become the first axis of the slices that are moved.
            let places = [indices.len(), self.b.rank(indices[0].value)];
            let mut operands = self.all_batched(tensors)?;
            for (x, place) in operands.iter_mut().zip(places) {
                *x = self.b.move_axis(*x, 0, place)?;
            }
            operands.extend(indices.iter().map(|x| x.value));
            let place = places[usize::from(op == Op::Gather)];
            return self.b.push(op, &operands).and_then(|x| self.b.move_axis(x, place, 0));
        }
        let indices = self.all_batched(indices)?;
        let operands = match tensors {
            [table] if !table.is_batched => vec![table.value],
            _ => {
                let examples = self.b.iota_along(&self.b.shape(indices[0]), 0)?;
                [self.all_batched(tensors)?, vec![examples]].concat()
            }
        };
        self.b.push(op, &[operands, indices].concat())
    }
}
