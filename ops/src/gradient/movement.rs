//! The gradients of views and of other operations that only move elements.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{Dim, Op, Result, Value};

use crate::Builder;

impl Builder {
    pub(super) fn movement_gradient(
        &mut self,
        op: &Op,
        operands: &[Value],
        g: Value,
        at: usize,
    ) -> Result<Value> {
        let x = operands[at];
        let shape = self.shape(x);
        match op {
            Op::Reshape(_) => self.push(Op::Reshape(shape), &[g]),
            Op::Permute(order) => {
                let mut inverse = order.clone();
                order.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
                self.permute(g, &inverse)
            }
            Op::Broadcast(_) => self.sum_repeats(g, &shape),
            Op::Slice { axis, start, step, .. } => {
                self.unslice(g, *axis, start, *step, &shape[*axis])
            }
            Op::Pad { axis, before, between, .. } if at == 0 => {
                let (start, step, size) =
                    (before.clone(), *between as i64 + 1, shape[*axis].clone());
                self.push(Op::Slice { axis: *axis, start, step, size }, &[g])
            }
            Op::Pad { .. } => {
                let (inside, outside) =
                    (self.full_like(operands[0], 0.0)?, self.full_like(x, 1.0)?);
                let filled = self.push(op.clone(), &[inside, outside])?;
                let filled = self.ne(filled, 0.0)?;
                let g = self.select(filled, g, 0.0)?;
                self.sum(g, &(0..self.rank(g)).collect::<Vec<_>>(), false)
            }
            Op::Windows { axis, window } => {
                let all = self.iota(&shape[*axis])?;
                let read = self.push(Op::Windows { axis: 0, window: window.clone() }, &[all])?;
                let zeros = self.full_like(x, 0.0)?;
                self.put(zeros, read, g, *axis, Some(Reduction::Sum))
            }
            &Op::Concat(axis) => {
                let earlier = operands[..at].iter().map(|&part| self.size(part, axis));
                let start: Dim = earlier.sum::<Result<_>>()?;
                self.narrow(g, axis, start, &shape[axis])
            }
            Op::UpdateSlice(_) if at == 0 => {
                let zeros = self.full_like(operands[1], 0.0)?;
                self.push(op.clone(), &[g, zeros])
            }
            Op::UpdateSlice(starts) => (starts.iter().zip(&shape).enumerate())
                .try_fold(g, |g, (axis, (start, size))| self.narrow(g, axis, start, size)),
            Op::Gather => {
                let zeros = self.full_like(x, 0.0)?;
                self.scatter(zeros, &operands[1..], g, Some(Reduction::Sum))
            }
            _ => Err(self.error(format!("{op} has no gradient"))),
        }
    }

    /// Sums `g` down to the `shape` that was broadcast.
    fn sum_repeats(&mut self, g: Value, shape: &[Dim]) -> Result<Value> {
        let (mut split, mut repeats) = (Vec::new(), Vec::new());
        for (size, whole) in shape.iter().zip(self.shape(g)) {
            // Right also for a size that may be either 1 or the whole.
            if *size != whole {
                repeats.push(split.len());
                split.push(whole.floor_div(size));
            }
            if *size != 1 {
                split.push(size.clone());
            }
        }
        let g = self.push(Op::Reshape(split), &[g])?;
        let sums = self.sum(g, &repeats, false)?;
        self.reshape(sums, shape)
    }

    /// Puts the elements of a slice back in their places, among zeros.
    fn unslice(
        &mut self,
        g: Value,
        axis: usize,
        start: &Dim,
        step: i64,
        extent: &Dim,
    ) -> Result<Value> {
        let (g, start) = match step {
            0 => (self.sum(g, &[axis], true)?, start.clone()),
            1.. => (g, start.clone()),
            _ => (self.flip(g, axis)?, start + (self.size(g, axis)? - 1) * step),
        };
        let spread = self.dilate(g, axis, step.unsigned_abs().saturating_sub(1) as usize)?;
        // An empty slice may start anywhere, hence the clamps and the cut to the extent.
        let before = start.maximum(0);
        let after = (extent - &before - self.size(spread, axis)?).maximum(0);
        let padded = self.pad(spread, axis, &before, &after, 0.0)?;
        self.push(Op::Slice { axis, start: Dim::ZERO, step: 1, size: extent.clone() }, &[padded])
    }
}
