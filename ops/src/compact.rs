//! The positions of a mask's true elements, in little more memory than the mask and the result.

use tensorkiln_ir::{DType, Dim, Op, Result, Scalar, Value};

use crate::Builder;

/// Within a block of this many elements, a running count fits a byte.
const BLOCK: usize = 128;

/// A mask up to this size is counted in one piece, which takes fewer kernels.
const SHORT: usize = 4096;

impl Builder {
    /// The row-major `i64` positions of the elements that are not 0. Their count is a late size.
    pub fn compact(&mut self, mask: Value) -> Result<Value> {
        let size = self.ty(mask).count();
        let mask = self.reshape(mask, std::slice::from_ref(&size))?;
        let mask = self.cast(mask, DType::Bool)?;
        let (ranks, count) = self.running_count(mask, &size)?;
        let (positions, size) = (self.iota(&size)?, self.define_size(count, Some(size))?);
        // Ranks start at 1, which leaves slot 0 to take every element that is dropped.
        let slots = self.select(mask, ranks, 0)?;
        let empty = self.full(Scalar::from_i64(DType::I64, 0), &[&size + 1])?;
        let packed = self.scatter(empty, &[slots], positions, None)?;
        self.push(Op::Slice { axis: 0, start: Dim::ONE, step: 1, size }, &[packed])
    }

    /// The `i64` number of true elements up to each one, and in all.
    fn running_count(&mut self, mask: Value, size: &Dim) -> Result<(Value, Value)> {
        if size.is_at_most(SHORT) {
            let ones = self.cast(mask, DType::I64)?;
            return Ok((self.cumsum(ones, 0)?, self.sum(ones, &[0], false)?));
        }
        let blocks = size.ceil_div(BLOCK);
        let whole = &blocks * BLOCK;
        let (ones, zero) = (self.cast(mask, DType::U8)?, self.scalar(DType::U8, 0.0)?);
        let pad = Op::Pad { axis: 0, before: Dim::ZERO, after: &whole - size, between: 0 };
        let ones = self.push(pad, &[ones, zero])?;
        let ones = self.reshape(ones, &[blocks, BLOCK.into()])?;
        let within = self.cumsum(ones, 1)?;
        let counts = self.narrow(within, 1, BLOCK - 1, 1)?;
        let counts = self.cast(counts, DType::I64)?;
        let totals = self.cumsum(counts, 0)?;
        let (before, within) = (self.sub(totals, counts)?, self.cast(within, DType::I64)?);
        let ranks = self.add(before, within)?;
        let ranks = self.reshape(ranks, &[whole])?;
        let first = Op::Slice { axis: 0, start: Dim::ZERO, step: 1, size: size.clone() };
        Ok((self.push(first, &[ranks])?, self.sum(counts, &[0, 1], false)?))
    }
}
