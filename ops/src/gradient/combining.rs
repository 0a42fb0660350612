//! The gradients of reductions, scans and scatters.
//!
//! Equal extremes share a gradient evenly, and products are right also where factors are 0.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{DType, Dim, Result, Scalar, Value};

use crate::Builder;

impl Builder {
    pub(super) fn reduce_gradient(
        &mut self,
        reduction: Reduction,
        axes: &[usize],
        x: Value,
        y: Value,
        g: Value,
    ) -> Result<Value> {
        let mut kept = self.shape(x);
        axes.iter().for_each(|&axis| kept[axis] = Dim::ONE);
        let g = self.reshape(g, &kept)?;
        match reduction {
            Reduction::Sum => self.broadcast_to(g, &self.shape(x)),
            Reduction::Product => {
                let (zeros, factors) = self.split_zeros(x)?;
                let all_zeros = self.sum(zeros, axes, true)?;
                let product = self.reduce(reduction, factors, axes, true)?;
                self.times_other_factors(g, [zeros, factors], [all_zeros, product])
            }
            Reduction::Min | Reduction::Max => {
                let y = self.reshape(y, &kept)?;
                let hits = self.hits(x, y)?;
                let count = self.sum(hits, axes, true)?;
                self.share(g, hits, count)
            }
        }
    }

    /// 1 where `x` equals `y`, else 0.
    fn hits(&mut self, x: Value, y: Value) -> Result<Value> {
        let equal = self.eq(x, y)?;
        self.cast(equal, self.dtype(x))
    }

    fn share(&mut self, g: Value, hits: Value, count: Value) -> Result<Value> {
        let each = self.div(g, count)?;
        self.mul(hits, each)
    }

    /// 1 where `x` is 0, and `x` with 1 in those places.
    fn split_zeros(&mut self, x: Value) -> Result<(Value, Value)> {
        let zero = self.eq(x, 0.0)?;
        Ok((self.cast(zero, self.dtype(x))?, self.select(zero, 1.0, x)?))
    }

    /// `g` times all factors but one. Each pair counts zeros, and multiplies the other factors.
    fn times_other_factors(&mut self, g: Value, own: [Value; 2], all: [Value; 2]) -> Result<Value> {
        let (no_other_zero, others) = (self.eq(all[0], own[0])?, self.div(all[1], own[1])?);
        let others = self.select(no_other_zero, others, 0.0)?;
        self.mul(g, others)
    }

    pub(super) fn scan_gradient(
        &mut self,
        reduction: Reduction,
        x: Value,
        y: Value,
        g: Value,
    ) -> Result<Value> {
        let last = self.rank(x) - 1;
        let later_sum = |b: &mut Self, x| b.scan(Reduction::Sum, x, last, false, true);
        match reduction {
            Reduction::Sum => later_sum(self, g),
            Reduction::Product => {
                // Only a row's first zero has a gradient that dividing by the element misses.
                let (zeros, factors) = self.split_zeros(x)?;
                let so_far = self.cumsum(zeros, last)?;
                let ranks = self.mul(so_far, zeros)?;
                let first_zero = self.eq(ranks, 1.0)?;
                let without = self.select(first_zero, 1.0, x)?;
                let without = self.scan(reduction, without, last, false, false)?;
                let (plain, special) = (self.mul(g, y)?, self.mul(g, without)?);
                let (plain, special) = (later_sum(self, plain)?, later_sum(self, special)?);
                let plain = self.div(plain, factors)?;
                self.select(first_zero, special, plain)
            }
            Reduction::Min | Reduction::Max => {
                let (records, positions) = (self.eq(x, y)?, self.iota_along(&self.shape(x), last)?);
                let records = self.select(records, positions, 0.0)?;
                let sources = self.scan(Reduction::Max, records, last, false, false)?;
                let zeros = self.full_like(x, 0.0)?;
                self.scatter_along(zeros, sources, g, last, Some(Reduction::Sum))
            }
        }
    }

    pub(super) fn scatter_gradient(
        &mut self,
        reduction: Option<Reduction>,
        operands: &[Value],
        y: Value,
        g: Value,
        at: usize,
    ) -> Result<Value> {
        let (data, updates, indices) = (operands[0], operands[1], &operands[2..]);
        // A tensor shaped like the data, as the operand in question sees it.
        let seen = |b: &mut Self, x| if at == 0 { Ok(x) } else { b.gather(x, indices) };
        let g = seen(self, g)?;
        match reduction {
            Some(Reduction::Sum) => Ok(g),
            Some(Reduction::Product) => {
                let parts = [self.split_zeros(data)?, self.split_zeros(updates)?];
                let zeros = self.scatter(parts[0].0, indices, parts[1].0, Some(Reduction::Sum))?;
                let product = self.scatter(parts[0].1, indices, parts[1].1, reduction)?;
                let all = [seen(self, zeros)?, seen(self, product)?];
                self.times_other_factors(g, parts[at].into(), all)
            }
            Some(Reduction::Min | Reduction::Max) => {
                let at_updates = self.gather(y, indices)?;
                let hits = [self.hits(data, y)?, self.hits(updates, at_updates)?];
                let count = self.scatter(hits[0], indices, hits[1], Some(Reduction::Sum))?;
                let count = seen(self, count)?;
                self.share(g, hits[at], count)
            }
            None => {
                // Numbering the updates shows which was the last to write each element.
                let shape = self.shape(updates);
                let numbers = self.iota(&Dim::product(&shape))?;
                let numbers = self.reshape(numbers, &shape)?;
                let nobody = self.full(Scalar::from_i64(DType::I64, -1), &self.shape(data))?;
                let writers = self.scatter(nobody, indices, numbers, None)?;
                let writers = seen(self, writers)?;
                let survives = self.eq(writers, [nobody, numbers][at])?;
                self.select(survives, g, 0.0)
            }
        }
    }
}
