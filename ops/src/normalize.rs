//! Softmax and the norms.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{DType, Result, Value};

use crate::Builder;

impl Builder {
    /// `exp(x)` over its sum along an axis.
    pub fn softmax(&mut self, x: Value, axis: usize) -> Result<Value> {
        self.widened(x, |b, x| {
            let peak = b.reduce(Reduction::Max, x, &[axis], true)?;
            let shifted = b.sub(x, peak)?;
            let weights = b.exp(shifted)?;
            let total = b.sum(weights, &[axis], true)?;
            b.divide_rows(weights, total)
        })
    }

    /// The logarithm of the softmax, accurate also where one element takes nearly all.
    pub fn log_softmax(&mut self, x: Value, axis: usize) -> Result<Value> {
        self.widened(x, |b, x| {
            let peak = b.reduce(Reduction::Max, x, &[axis], true)?;
            let shifted = b.sub(x, peak)?;
            let weights = b.exp(shifted)?;
            // The sum is 1 for a peak plus the rest, and adding that 1 would round a small rest
            // away. So the peaks' ones are counted apart. Each weight is read once, and not stored.
            let ones = b.eq(shifted, 0.0).and_then(|at_peak| b.cast(at_peak, b.dtype(x)))?;
            let others = b.sub(weights, ones)?;
            let (peaks, others) = (b.sum(ones, &[axis], true)?, b.sum(others, &[axis], true)?);
            let ties = b.sub(peaks, 1.0)?;
            let rest = b.add(ties, others)?;
            let log_total = b.log1p(rest)?;
            b.sub(shifted, log_total)
        })
    }

    /// `log(sum(exp(x)))` along `axes`, without overflow.
    pub fn log_sum_exp(&mut self, x: Value, axes: &[usize], keep: bool) -> Result<Value> {
        self.widened(x, |b, x| {
            let peak = b.reduce(Reduction::Max, x, axes, true)?;
            let magnitude = b.abs(peak)?;
            let finite = b.lt(magnitude, f64::INFINITY)?;
            let shift = b.select(finite, peak, 0.0)?;
            let shifted = b.sub(x, shift)?;
            let weights = b.exp(shifted)?;
            let total = b.sum(weights, axes, keep)?;
            let (log_total, shift) = (b.log(total)?, b.reshape(shift, &b.shape(total))?);
            b.add(log_total, shift)
        })
    }

    /// `x` less its mean, over its standard deviation, along `axes`. No scale, no bias.
    pub fn layer_norm(&mut self, x: Value, axes: &[usize], epsilon: f64) -> Result<Value> {
        self.widened(x, |b, x| {
            let mean = b.mean(x, axes, true)?;
            let centred = b.sub(x, mean)?;
            b.rms_norm(centred, axes, epsilon)
        })
    }

    /// `x` over its root mean square along `axes`. No scale.
    pub fn rms_norm(&mut self, x: Value, axes: &[usize], epsilon: f64) -> Result<Value> {
        self.widened(x, |b, x| {
            let squares = b.square(x)?;
            let power = b.mean(squares, axes, true)?;
            let power = b.add(power, epsilon)?;
            let root = b.sqrt(power)?;
            b.divide_rows(x, root)
        })
    }

    /// `x / divisor` by one reciprocal for each row. That must neither overflow nor be denormal,
    /// which holds of a square root, and of a softmax's sum, which is at least 1.
    fn divide_rows(&mut self, x: Value, divisor: Value) -> Result<Value> {
        if self.dtype(x) != DType::F32 {
            return self.div(x, divisor);
        }
        let reciprocal = self.div(1.0, divisor)?;
        self.mul(x, reciprocal)
    }
}
