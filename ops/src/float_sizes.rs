//! Sizes that take a detour through floats, as in `int(floor(float(n) * 0.5))`.
//!
//! They stay symbolic as fractions. That is the floats' own result while each numerator has no more
//! digits than a float holds, which a guard requires. If everyday sizes would break that, the floats
//! are left to the call.

use tensorkiln_ir::graph::{Binary, Condition, Unary};
use tensorkiln_ir::{DType, Dim, Op, Result, Value};

use crate::Builder;
use crate::fold::{binary, is_below, is_simple, is_small};

/// A size over a small positive number.
type Fraction = (Dim, i64);

/// An `f32` holds each whole number up to this.
const EXACT: i64 = 1 << 24;

/// The most that an `f32` numerator may multiply a size by, which leaves room for sizes of a million.
const GREATEST_FACTOR: u64 = 16;

impl Builder {
    /// The elements of the float tensor `x`, rounded towards 0, if they follow from sizes alone.
    pub(crate) fn truncated_sizes(&mut self, x: Value) -> Result<Option<Vec<Dim>>> {
        let mut numerators = Vec::new();
        let Some(fractions) = self.fractions(x, 6, &mut numerators) else { return Ok(None) };
        let terms = || numerators.iter().flat_map(Dim::terms);
        if terms().any(|term| term.coefficient.unsigned_abs() > GREATEST_FACTOR) {
            return Ok(None);
        }
        for size in numerators.iter().flat_map(|size| [size.clone(), -size]) {
            let message =
                "a size this large must be fixed when loading, since it is rounded to f32";
            self.require(Condition::AtMost(size, EXACT.into()), message)?;
        }
        let whole =
            |(size, divisor): Fraction| binary(Binary::Div, &size, &divisor.into(), DType::I64);
        Ok(fractions.into_iter().map(whole).collect())
    }

    /// The elements of a float tensor. What an `f32` must hold exactly is added to `numerators`.
    fn fractions(
        &self,
        x: Value,
        depth: usize,
        numerators: &mut Vec<Dim>,
    ) -> Option<Vec<Fraction>> {
        let node = &self.graph[x];
        if !is_small(&node.ty) || node.ty.dtype.is_half() {
            return None;
        }
        if let Some(array) = self.as_small_constant(x) {
            return array.iter().map(|number| dyadic(number.to_f64())).collect();
        }
        let mut operand =
            |at: usize| self.fractions(node.operands[at], depth.checked_sub(1)?, numerators);
        let all: Vec<Fraction> = match node.op {
            Op::Cast(_) if !self.dtype(node.operands[0]).is_float() => {
                self.as_sizes(node.operands[0])?.into_iter().map(|size| (size, 1)).collect()
            }
            Op::Cast(_) | Op::Reshape(_) => operand(0)?,
            Op::Unary(Unary::Floor) => {
                operand(0)?.iter().map(|(a, b)| (a.floor_div(*b), 1)).collect()
            }
            Op::Unary(Unary::Ceil) => {
                operand(0)?.iter().map(|(a, b)| (a.ceil_div(*b), 1)).collect()
            }
            Op::Binary(function) => {
                let pairs = operand(0)?.into_iter().zip(operand(1)?);
                pairs.map(|(a, b)| combine(function, a, b)).collect::<Option<_>>()?
            }
            _ => return None,
        };
        if node.ty.dtype == DType::F32 {
            numerators
                .extend(all.iter().filter(|(size, _)| size.as_const().is_none()).map(significand));
        }
        Some(all)
    }
}

/// The numerator, less the factors of 2 that only move the point.
fn significand((size, divisor): &Fraction) -> Dim {
    let numbers = size.terms().iter().map(|term| term.coefficient).chain([size.constant()]);
    // A quotient that is rounded must stay on its side of a whole number, which takes all digits.
    let most = if divisor.count_ones() == 1 { 62 } else { divisor.trailing_zeros() };
    size.floor_div(1_i64 << numbers.map(i64::trailing_zeros).fold(most, u32::min))
}

/// `number` as a fraction, if that has few digits.
fn dyadic(number: f64) -> Option<Fraction> {
    let divisor = (0..8).map(|bits| 1 << bits).find(|&d| (number * f64::from(d)).fract() == 0.0)?;
    (number.abs() < 65536.0)
        .then(|| (((number * f64::from(divisor)) as i64).into(), divisor.into()))
}

fn combine(function: Binary, a: Fraction, b: Fraction) -> Option<Fraction> {
    // Any other quotient has been rounded, and further arithmetic on it may show that.
    let is_exact = |(size, divisor): &Fraction| {
        divisor.count_ones() == 1
            && *divisor < 1 << 16
            && is_below(size, 1 << 20)
            && is_simple(size)
    };
    if !is_exact(&a) || !is_exact(&b) {
        return None;
    }
    match function {
        Binary::Add => Some((a.0 * b.1 + b.0 * a.1, a.1 * b.1)),
        Binary::Sub => Some((a.0 * b.1 - b.0 * a.1, a.1 * b.1)),
        Binary::Mul => Some((a.0 * b.0, a.1 * b.1)),
        Binary::Div => Some((a.0 * b.1, a.1 * b.0.as_const().filter(|&divisor| divisor > 0)?)),
        _ => None,
    }
}
