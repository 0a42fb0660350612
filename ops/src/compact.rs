//! The positions of a mask's true elements, in no more memory than the mask and the result.

use tensorkiln_ir::{DType, Dim, Op, Result, Value};

use crate::Builder;

impl Builder {
    /// The row-major `i64` positions of the elements that are not 0. Their count is a late size.
    pub fn compact(&mut self, mask: Value) -> Result<Value> {
        let size = self.ty(mask).count();
        let mask = self.reshape(mask, std::slice::from_ref(&size))?;
        let mask = self.cast(mask, DType::Bool)?;
        let is_short = size.is_at_most(i64::from(i32::MAX));
        let ones = self.cast(mask, if is_short { DType::I32 } else { DType::I64 })?;
        let count = self.sum(ones, &[0], false).and_then(|count| self.cast(count, DType::I64))?;
        let size = self.define_size(count, Some(size))?;
        // The compiler sorts only as far as the slice reads, and bools in one pass.
        let order = self.argsort(mask, 0, true)?;
        self.push(Op::Slice { axis: 0, start: Dim::ZERO, step: 1, size }, &[order])
    }
}
