//! Activation functions, in forms that do not overflow for large inputs.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use tensorkiln_ir::{Result, Value};

use crate::{Builder, Operand};

impl Builder {
    /// `max(x, 0)`.
    pub fn relu(&mut self, x: Value) -> Result<Value> {
        self.max(x, 0.0)
    }

    /// `x`, times `slope` where it is negative.
    pub fn leaky_relu(&mut self, x: Value, slope: impl Into<Operand>) -> Result<Value> {
        let (negative, scaled) = (self.lt(x, 0.0)?, self.mul(x, slope)?);
        self.select(negative, scaled, x)
    }

    /// `alpha * (exp(x) - 1)` where `x` is negative, else `x`.
    pub fn elu(&mut self, x: Value, alpha: f64) -> Result<Value> {
        self.widened(x, |b, x| {
            let negative = b.lt(x, 0.0)?;
            // An infinity in the arm that is not chosen would make the gradient NaN.
            let safe = b.select(negative, x, 0.0)?;
            let curve = b.expm1(safe)?;
            let curve = b.mul(curve, alpha)?;
            b.select(negative, curve, x)
        })
    }

    /// The exact GELU: `x` times the normal distribution function.
    pub fn gelu(&mut self, x: Value) -> Result<Value> {
        self.widened(x, |b, x| {
            let scaled = b.mul(x, FRAC_1_SQRT_2)?;
            let curve = b.erf(scaled)?;
            b.gate_by_half(x, curve)
        })
    }

    /// GELU's approximation by `tanh`.
    pub fn gelu_tanh(&mut self, x: Value) -> Result<Value> {
        self.widened(x, |b, x| {
            let square = b.square(x)?;
            let factor = b.mul(square, 0.044715 * FRAC_2_PI.sqrt())?;
            let factor = b.add(factor, FRAC_2_PI.sqrt())?;
            let inner = b.mul(x, factor)?;
            let curve = b.tanh(inner)?;
            b.gate_by_half(x, curve)
        })
    }

    /// `x / 2 * (curve + 1)`.
    fn gate_by_half(&mut self, x: Value, curve: Value) -> Result<Value> {
        let (half, gate) = (self.mul(x, 0.5)?, self.add(curve, 1.0)?);
        self.mul(half, gate)
    }

    /// `x * sigmoid(x)`.
    pub fn silu(&mut self, x: Value) -> Result<Value> {
        self.widened(x, |b, x| {
            let gate = b.sigmoid(x)?;
            b.mul(x, gate)
        })
    }

    /// `log(1 + exp(x))`.
    pub fn softplus(&mut self, x: Value) -> Result<Value> {
        self.widened(x, |b, x| {
            // One test picks both parts, so that their gradients add up to 1/2 at 0.
            let (positive, negated) = (b.gt(x, 0.0)?, b.neg(x)?);
            let (line, exponent) = (b.select(positive, x, 0.0)?, b.select(positive, negated, x)?);
            let tail = b.exp(exponent)?;
            let tail = b.log1p(tail)?;
            b.add(line, tail)
        })
    }

    /// `x * tanh(softplus(x))`.
    pub fn mish(&mut self, x: Value) -> Result<Value> {
        self.widened(x, |b, x| {
            // The gate is `n / (n + 2)` for `n = e^x (e^x + 2)`, and is 1 from 20 on.
            let held = b.min(x, 20.0)?;
            let grown = b.exp(held)?;
            let factor = b.add(grown, 2.0)?;
            let numerator = b.mul(grown, factor)?;
            let denominator = b.add(numerator, 2.0)?;
            let gate = b.div(numerator, denominator)?;
            b.mul(x, gate)
        })
    }

    /// `alpha * x + beta`, held between 0 and 1.
    pub fn hard_sigmoid(&mut self, x: Value, alpha: f64, beta: f64) -> Result<Value> {
        self.widened(x, |b, x| {
            let line = b.mul(x, alpha)?;
            let line = b.add(line, beta)?;
            b.clamp(line, 0.0, 1.0)
        })
    }

    /// `x * hard_sigmoid(x, 1/6, 1/2)`.
    pub fn hard_swish(&mut self, x: Value) -> Result<Value> {
        self.widened(x, |b, x| {
            let gate = b.hard_sigmoid(x, 1.0 / 6.0, 0.5)?;
            b.mul(x, gate)
        })
    }
}
