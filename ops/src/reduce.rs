//! Reductions, scans and sorting along any axes.

use tensorkiln_ir::graph::{Condition, Reduction};
use tensorkiln_ir::{Array, DType, Dim, Op, Result, Value};

use crate::Builder;

impl Builder {
    /// Combines along `axes`, given in any order. With `keep` they stay, with size 1.
    pub fn reduce(
        &mut self,
        reduction: Reduction,
        x: Value,
        axes: &[usize],
        keep: bool,
    ) -> Result<Value> {
        let mut axes = axes.to_vec();
        axes.sort_unstable();
        let reduced = self.push(Op::Reduce(reduction, axes.clone()), &[x])?;
        if !keep {
            return Ok(reduced);
        }
        let mut shape = self.shape(x);
        axes.iter().for_each(|&axis| shape[axis] = Dim::ONE);
        self.reshape(reduced, &shape)
    }

    /// The sum along `axes`.
    pub fn sum(&mut self, x: Value, axes: &[usize], keep: bool) -> Result<Value> {
        self.reduce(Reduction::Sum, x, axes, keep)
    }

    /// The mean along `axes`. That of integers is rounded towards 0.
    pub fn mean(&mut self, x: Value, axes: &[usize], keep: bool) -> Result<Value> {
        let dtype = self.dtype(x);
        let wide = match dtype {
            _ if dtype.is_half() => DType::F32,
            _ if dtype.is_signed() => DType::I64,
            _ if dtype.is_integer() => DType::U64,
            _ => dtype,
        };
        let terms = self.cast(x, wide)?;
        let sum = self.sum(terms, axes, keep)?;
        let count = Dim::product(axes.iter().map(|&axis| &self.graph.shape(x)[axis]));
        let count = self.size_value(&count, wide)?;
        let mean = self.div(sum, count)?;
        self.cast(mean, dtype)
    }

    /// The mean squared distance from the mean, along `axes`.
    pub fn variance(&mut self, x: Value, axes: &[usize], keep: bool) -> Result<Value> {
        self.widened(x, |b, x| {
            let mean = b.mean(x, axes, true)?;
            let centred = b.sub(x, mean)?;
            let squares = b.square(centred)?;
            b.mean(squares, axes, keep)
        })
    }

    /// The `i64` position of the `Min` or the `Max` along an axis: the first of equals, or else
    /// the `last`. A NaN wins.
    pub fn arg_extreme(
        &mut self,
        extreme: Reduction,
        x: Value,
        axis: usize,
        keep: bool,
        last: bool,
    ) -> Result<Value> {
        let (size, mut others) = (self.size(x, axis)?, self.shape(x));
        others.remove(axis);
        let filled = Condition::AtMost(Dim::product(&others).minimum(1), size);
        self.require(filled, "an empty axis has no least or greatest element")?;
        self.unchecked_arg_extreme(extreme, x, axis, keep, last)
    }

    /// As [`Builder::arg_extreme`], with any number for an empty axis.
    pub fn unchecked_arg_extreme(
        &mut self,
        extreme: Reduction,
        x: Value,
        axis: usize,
        keep: bool,
        last: bool,
    ) -> Result<Value> {
        let best = self.reduce(extreme, x, &[axis], true)?;
        let mut found = self.eq(x, best)?;
        if self.dtype(x).is_float() {
            let nan = self.is_nan(x)?;
            found = self.or(found, nan)?;
        }
        let (choice, missing) = if last { (Reduction::Max, 0) } else { (Reduction::Min, i64::MAX) };
        let positions = self.iota_along(&self.shape(x), axis)?;
        let candidates = self.select(found, positions, missing)?;
        self.reduce(choice, candidates, &[axis], keep)
    }

    /// The position of the first greatest element along an axis.
    pub fn argmax(&mut self, x: Value, axis: usize, keep: bool) -> Result<Value> {
        self.arg_extreme(Reduction::Max, x, axis, keep, false)
    }

    /// The position of the first least element along an axis.
    pub fn argmin(&mut self, x: Value, axis: usize, keep: bool) -> Result<Value> {
        self.arg_extreme(Reduction::Min, x, axis, keep, false)
    }

    /// Applies a primitive that works on the last axis to any axis.
    fn along(&mut self, op: Op, x: Value, axis: usize) -> Result<Value> {
        let last = self.rank(x).saturating_sub(1);
        let moved = self.move_axis(x, axis, last)?;
        let result = self.push(op, &[moved])?;
        self.move_axis(result, last, axis)
    }

    /// Combines each element with all before it along an axis, or with `reverse` all after it.
    /// With `exclusive` the element itself is left out.
    pub fn scan(
        &mut self,
        reduction: Reduction,
        x: Value,
        axis: usize,
        exclusive: bool,
        reverse: bool,
    ) -> Result<Value> {
        let mut x = if reverse { self.flip(x, axis)? } else { x };
        if exclusive {
            let identity = self.constant(Array::scalar(reduction.identity(self.dtype(x))))?;
            x = self.pad(x, axis, &Dim::ONE, &-Dim::ONE, identity)?;
        }
        let scanned = self.along(Op::Scan(reduction), x, axis)?;
        if reverse { self.flip(scanned, axis) } else { Ok(scanned) }
    }

    /// The running sum along an axis.
    pub fn cumsum(&mut self, x: Value, axis: usize) -> Result<Value> {
        self.scan(Reduction::Sum, x, axis, false, false)
    }

    /// The `i64` positions that sort an axis. Stable; NaN is the greatest value.
    pub fn argsort(&mut self, x: Value, axis: usize, descending: bool) -> Result<Value> {
        self.along(Op::ArgSort { descending }, x, axis)
    }

    /// `x` sorted along an axis.
    pub fn sort(&mut self, x: Value, axis: usize, descending: bool) -> Result<Value> {
        let order = self.argsort(x, axis, descending)?;
        self.gather_along(x, order, axis)
    }

    /// The `k` largest or least elements along an axis, best first, and their positions.
    pub fn top_k(
        &mut self,
        x: Value,
        axis: usize,
        k: &Dim,
        largest: bool,
    ) -> Result<(Value, Value)> {
        let order = self.argsort(x, axis, largest)?;
        let positions = self.narrow(order, axis, 0, k)?;
        Ok((self.gather_along(x, positions, axis)?, positions))
    }
}
