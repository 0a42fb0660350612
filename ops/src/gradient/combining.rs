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
                let others = self.product_of_others(x, axes)?;
                self.mul(g, others)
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

    /// For each element, the product of those before it and those after it along `axes`.
    fn product_of_others(&mut self, x: Value, axes: &[usize]) -> Result<Value> {
        let kept = (0..self.rank(x)).filter(|axis| !axes.contains(axis));
        let order: Vec<usize> = kept.chain(axes.iter().copied()).collect();
        let (moved, last) = (self.permute(x, &order)?, order.len() - axes.len());
        let shape = self.shape(moved);
        let rows =
            self.reshape(moved, &[&shape[..last], &[Dim::product(&shape[last..])]].concat())?;
        let before = self.scan(Reduction::Product, rows, last, true, false)?;
        let after = self.scan(Reduction::Product, rows, last, true, true)?;
        let (others, mut back) = (self.mul(before, after)?, order.clone());
        order.iter().enumerate().for_each(|(to, &from)| back[from] = to);
        let others = self.reshape(others, &shape)?;
        self.permute(others, &back)
    }

    /// 1 where `x` is 0; `x` with 1 in those places; and `x` with 0 in all others.
    fn split_zeros(&mut self, x: Value) -> Result<[Value; 3]> {
        let zero = self.eq(x, 0.0)?;
        Ok([
            self.cast(zero, self.dtype(x))?,
            self.select(zero, 1.0, x)?,
            self.select(zero, x, 0.0)?,
        ])
    }

    /// The product of all factors but one, from the parts of [`Builder::split_zeros`] of that one,
    /// and the sum, the product and the sum of those of all.
    fn other_factors(&mut self, own: [Value; 3], all: [Value; 3]) -> Result<Value> {
        let (zeros, rest) = (self.sub(all[0], own[0])?, self.div(all[1], own[1])?);
        // A single other zero stays a factor, since the result has a slope along it.
        let (none, one, single) =
            (self.eq(zeros, 0.0)?, self.eq(zeros, 1.0)?, self.sub(all[2], own[2])?);
        let factor = self.select(one, single, 0.0)?;
        let with_zeros = self.mul(rest, factor)?;
        self.select(none, rest, with_zeros)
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
                // Dividing by the element misses a row's first zero, which has a gradient, and its
                // second, whose gradient has a slope. Each is left out of a scan of its own.
                let [zeros, factors, _] = self.split_zeros(x)?;
                let (so_far, weighted) = (self.cumsum(zeros, last)?, self.mul(g, y)?);
                let (ranks, sums) = (self.mul(so_far, zeros)?, later_sum(self, weighted)?);
                let mut gradient = self.div(sums, factors)?;
                for rank in [1.0, 2.0] {
                    let is_this = self.eq(ranks, rank)?;
                    let without = self.select(is_this, 1.0, x)?;
                    let without = self.scan(reduction, without, last, false, false)?;
                    let weighted = self.mul(g, without)?;
                    let sums = later_sum(self, weighted)?;
                    gradient = self.select(is_this, sums, gradient)?;
                }
                Ok(gradient)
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
                let mut all = parts[0];
                for (part, how) in
                    [Reduction::Sum, Reduction::Product, Reduction::Sum].into_iter().enumerate()
                {
                    let combined =
                        self.scatter(parts[0][part], indices, parts[1][part], Some(how))?;
                    all[part] = seen(self, combined)?;
                }
                let others = self.other_factors(parts[at], all)?;
                self.mul(g, others)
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
