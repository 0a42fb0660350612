//! The gradients of elementwise functions and of products.

use std::f64::consts::FRAC_2_SQRT_PI;

use tensorkiln_ir::graph::{Binary, Conv, Unary};
use tensorkiln_ir::{Dim, Result, Value};

use crate::{Builder, Sliding};

impl Builder {
    pub(super) fn unary_gradient(
        &mut self,
        function: Unary,
        x: Value,
        y: Value,
        g: Value,
    ) -> Result<Value> {
        let (slope, divides) = match function {
            Unary::Neg => return self.neg(g),
            Unary::Not | Unary::Floor | Unary::Ceil | Unary::Round => {
                return self.full_like(x, 0.0);
            }
            Unary::Abs => (self.sign(x)?, false),
            Unary::Sqrt => (self.add(y, y)?, true),
            Unary::Exp => (y, false),
            Unary::Expm1 => (self.exp(x)?, false),
            Unary::Log => (x, true),
            Unary::Log1p => (self.add(x, 1.0)?, true),
            Unary::Tanh => (self.one_less_square(y)?, false),
            Unary::Sigmoid => {
                let rest = self.sub(1.0, y)?;
                (self.mul(y, rest)?, false)
            }
            Unary::Erf => {
                let square = self.square(x)?;
                let exponent = self.neg(square)?;
                let bell = self.exp(exponent)?;
                (self.mul(bell, FRAC_2_SQRT_PI)?, false)
            }
            Unary::Sin => (self.cos(x)?, false),
            Unary::Cos => {
                let sine = self.sin(x)?;
                (self.neg(sine)?, false)
            }
            Unary::Tan => (self.one_plus_square(y)?, false),
            Unary::Asin | Unary::Acos => {
                let rest = self.one_less_square(x)?;
                let root = self.sqrt(rest)?;
                (if function == Unary::Acos { self.neg(root)? } else { root }, true)
            }
            Unary::Atan => (self.one_plus_square(x)?, true),
            Unary::Sinh => (self.unary(Unary::Cosh, x)?, false),
            Unary::Cosh => (self.unary(Unary::Sinh, x)?, false),
            Unary::Asinh => (self.unary(Unary::Cosh, y)?, true),
            Unary::Acosh => (self.unary(Unary::Sinh, y)?, true),
            Unary::Atanh => (self.one_less_square(x)?, true),
        };
        if divides { self.div(g, slope) } else { self.mul(g, slope) }
    }

    /// As a product, which stays accurate where `x` is near 1.
    fn one_less_square(&mut self, x: Value) -> Result<Value> {
        let (below, above) = (self.sub(1.0, x)?, self.add(1.0, x)?);
        self.mul(below, above)
    }

    fn one_plus_square(&mut self, x: Value) -> Result<Value> {
        let square = self.square(x)?;
        self.add(square, 1.0)
    }

    pub(super) fn binary_gradient(
        &mut self,
        function: Binary,
        operands: &[Value],
        y: Value,
        g: Value,
        at: usize,
    ) -> Result<Value> {
        let (a, b) = (operands[0], operands[1]);
        let slope = match (function, at) {
            (Binary::Add, _) | (Binary::Sub | Binary::Rem, 0) => return Ok(g),
            (Binary::Sub, _) => return self.neg(g),
            (Binary::Div, 0) => return self.div(g, b),
            (Binary::Mul, _) => operands[1 - at],
            (Binary::Div, _) => {
                let ratio = self.div(y, b)?;
                self.neg(ratio)?
            }
            (Binary::Rem, _) => {
                let removed = self.sub(y, a)?;
                self.div(removed, b)?
            }
            // A tie goes to the second operand, so that `relu` has slope 0 at 0.
            (Binary::Min | Binary::Max, _) => {
                let first = if function == Binary::Min { self.lt(a, b)? } else { self.gt(a, b)? };
                return if at == 0 {
                    self.select(first, g, 0.0)
                } else {
                    self.select(first, 0.0, g)
                };
            }
            (Binary::Pow, 0) => {
                // At an exponent of 0, `a^-1` may be infinite. There the slope is `b * a^b / a`.
                let (lower, flat) = (self.sub(b, 1.0)?, self.eq(b, 0.0)?);
                let exponent = self.select(flat, b, lower)?;
                let (power, magnitude) = (self.pow(a, exponent)?, self.abs(a)?);
                let (slope, invertible) = (self.mul(b, power)?, self.gt(magnitude, 0.0)?);
                let divides = self.and(flat, invertible)?;
                let divisor = self.select(divides, a, 1.0)?;
                self.div(slope, divisor)?
            }
            (Binary::Pow, _) => {
                let flat = self.eq(a, 0.0)?;
                let base = self.select(flat, 1.0, a)?;
                let log = self.log(base)?;
                self.mul(y, log)?
            }
            _ => return Err(self.error(format!("{function:?} has no gradient"))),
        };
        self.mul(g, slope)
    }

    pub(super) fn matmul_gradient(
        &mut self,
        operands: &[Value],
        g: Value,
        at: usize,
    ) -> Result<Value> {
        let (last, dtype) = (self.rank(g) - 1, self.dtype(g));
        let other = self.transpose(operands[1 - at], last - 1, last)?;
        if at == 0 { self.matmul_as(g, other, dtype) } else { self.matmul_as(other, g, dtype) }
    }

    pub(super) fn conv_gradient(
        &mut self,
        conv: &Conv,
        operands: &[Value],
        g: Value,
        at: usize,
    ) -> Result<Value> {
        let (x, filter) =
            (self.cast(operands[0], conv.accumulator)?, self.cast(operands[1], conv.accumulator)?);
        let (image, positions) = (self.shape(x), self.shape(g));
        let mut axes = Vec::new();
        for (axis, (window, (before, _))) in (2..).zip(conv.windows.iter().zip(&conv.padding)) {
            // The padding after that the last window really reaches; negative if it stops short.
            let after =
                (&positions[axis] - 1) * window.stride + window.span() - before - &image[axis];
            let (stride, dilation) = (window.stride, window.dilation);
            let (stride, dilation) = if at == 0 { (stride, dilation) } else { (dilation, stride) };
            axes.push(Sliding { stride, dilation, padding: (before.clone(), after) });
        }
        if at == 0 {
            return self.conv_transpose(g, filter, &axes, conv.groups);
        }
        // The filter's gradient is a convolution too, in which the batch is summed over.
        let (batch, each, groups) = (&image[0], self.size(filter, 1)?, Dim::from(conv.groups));
        let x = self
            .reshape(x, &[&[batch.clone(), groups.clone(), each.clone()], &image[2..]].concat())?;
        let x = self.transpose(x, 0, 2)?;
        let x = self.reshape(x, &[&[each, groups * batch], &image[2..]].concat())?;
        let g = self.transpose(g, 0, 1)?;
        let swapped = self.conv(x, g, &axes, conv.groups)?;
        self.transpose(swapped, 0, 1)
    }
}
