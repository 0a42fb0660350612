//! Math functions of `f32` and `f64` lanes, without branches or tables.
//!
//! Each is written once, over the constants of a [`Format`]. NaN, infinities, denormals and the
//! sign of zero come out as they do from libm.

mod circular;
mod exponential;
mod format;
mod logarithm;
mod power;

use tensorkiln_ir::graph::Unary;
use tensorkiln_ir::kernel::{Lane, Var};

use self::format::Format;
pub use self::power::power;
use super::Lanes;

/// A function that has a vector form.
#[derive(Clone, Copy)]
pub struct Math {
    function: fn(&Lanes, Var) -> Var,
    is_periodic: bool,
}

impl Math {
    /// The vector form of a primitive, if it is a math function.
    pub fn of(primitive: Unary) -> Option<Self> {
        let function = match primitive {
            Unary::Exp => exponential::exp,
            Unary::Expm1 => exponential::expm1,
            Unary::Sinh => exponential::sinh,
            Unary::Cosh => exponential::cosh,
            Unary::Tanh => exponential::tanh,
            Unary::Sigmoid => exponential::sigmoid,
            Unary::Erf => exponential::erf,
            Unary::Log => logarithm::log,
            Unary::Log1p => logarithm::log1p,
            Unary::Asinh => logarithm::asinh,
            Unary::Acosh => logarithm::acosh,
            Unary::Atanh => logarithm::atanh,
            Unary::Sin => circular::sin,
            Unary::Cos => circular::cos,
            Unary::Tan => circular::tan,
            Unary::Asin => circular::asin,
            Unary::Acos => circular::acos,
            Unary::Atan => circular::atan,
            _ => return None,
        };
        Some(Self {
            function,
            is_periodic: matches!(primitive, Unary::Sin | Unary::Cos | Unary::Tan),
        })
    }

    /// For a periodic function, the magnitude up to which [`Math::apply`] holds, and then only with
    /// fused multiply-add. Its caller turns to libm for the rest.
    pub fn limit(self, lane: Lane) -> Option<f64> {
        self.is_periodic.then(|| Format::of(lane).periodic_limit)
    }

    /// The function of each lane.
    pub fn apply(self, l: &Lanes, x: Var) -> Var {
        l.cast((self.function)(l, x), l.lane())
    }
}

/// The steps that the functions share.
impl Lanes<'_> {
    fn format(&self) -> &'static Format {
        Format::of(self.lane())
    }

    /// The coefficients start with the constant term.
    fn polynomial(&self, x: Var, coefficients: &[f64]) -> Var {
        let terms = coefficients.iter().rev().map(|&coefficient| self.real(coefficient));
        terms.reduce(|sum, term| self.mul_add(sum, x, term)).unwrap_or(x)
    }

    fn sign_of(&self, x: Var) -> Var {
        self.and(x, self.real(-0.0))
    }

    fn abs(&self, x: Var) -> Var {
        self.and(x, self.pattern(u64::MAX >> (65 - self.lane().bits())))
    }

    fn with_sign_of(&self, magnitude: Var, x: Var) -> Var {
        self.or(magnitude, self.sign_of(x))
    }

    /// A NaN survives.
    fn clamp(&self, x: Var, [low, high]: [f64; 2]) -> Var {
        self.max(self.min(x, self.real(high)), self.real(low))
    }

    /// Adding this rounds a small float to a whole number. The sum's low bits hold that plus `bias`.
    fn rounder(&self, bias: f64) -> Var {
        self.real(1.5 * self.format().unit() + bias)
    }

    /// The power of two whose biased exponent is in the low bits of `biased`.
    fn power_of_two(&self, biased: Var) -> Var {
        self.shift_left(biased, self.format().fraction_bits)
    }

    /// The lowest bit of `whole` as a sign bit.
    fn parity(&self, whole: Var) -> Var {
        self.shift_left(whole, self.lane().bits() - 1)
    }
}
