//! Finding values in sorted rows, by bisection.

use tensorkiln_ir::{DType, Dim, Result, Scalar, Value};

use crate::Builder;

impl Builder {
    /// For each of the `queries`, the `i64` number of elements of its row of `sorted` that are no
    /// greater. Both are `[rows, ..]`, and a row of `sorted` is a vector with an element or more.
    pub fn search_sorted(&mut self, sorted: Value, queries: Value) -> Result<Value> {
        let (shape, length) = (self.shape(queries), self.size(sorted, 1)?);
        let rows = self.iota_along(&shape, 0)?;
        let last = self.size_value(&(&length - 1), DType::I64)?;
        // Adds `step` to each count that can take it.
        let advance = |b: &mut Self, counts: Value, step: Value| {
            let before = b.sub(step, 1)?;
            let probe = b.add(counts, before)?;
            let probe = b.clamp(probe, 0, last)?;
            let (found, more) = (b.gather(sorted, &[rows, probe])?, b.add(probe, 1)?);
            let passes = b.le(found, queries)?;
            b.select(passes, more, counts)
        };
        let none = self.full(Scalar::from_i64(DType::I64, 0), &shape)?;
        if let Some(length) = length.as_usize() {
            return (0..usize::BITS - length.leading_zeros()).rev().try_fold(
                none,
                |counts, bit| {
                    let step = self.size_value(&Dim::from(1_usize << bit), DType::I64)?;
                    advance(self, counts, step)
                },
            );
        }
        let (always, whole) = (self.scalar(DType::Bool, 1.0)?, self.add(last, 1)?);
        let results = self.while_loop(always, &[none, whole], |b, carried| {
            // A count is short by no more than this carried number, of which half then remains.
            let left = b.div(carried[1], 2)?;
            let step = b.sub(carried[1], left)?;
            Ok((b.gt(left, 0)?, vec![advance(b, carried[0], step)?, left]))
        })?;
        Ok(results[0])
    }
}
