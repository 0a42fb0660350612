//! Math functions of `f32` lanes, without branches or tables.
//!
//! The polynomials are weighted minimax fits, with coefficients rounded one at a time. NaN,
//! infinities, denormals and the sign of zero come out as they do from libm.

use std::f32::consts::{FRAC_1_PI, FRAC_1_SQRT_2, LN_2, LOG2_E, PI};

use tensorkiln_ir::graph::Unary;
use tensorkiln_ir::kernel::Var;

use super::Lanes;

/// A function that has a vector form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Math {
    Exp,
    Expm1,
    Log,
    Log1p,
    Tanh,
    Sigmoid,
    Erf,
    Sin,
    Cos,
}

impl Math {
    /// The vector form of a primitive, if it has one.
    pub fn of(primitive: Unary) -> Option<Self> {
        Some(match primitive {
            Unary::Exp => Self::Exp,
            Unary::Expm1 => Self::Expm1,
            Unary::Log => Self::Log,
            Unary::Log1p => Self::Log1p,
            Unary::Tanh => Self::Tanh,
            Unary::Sigmoid => Self::Sigmoid,
            Unary::Erf => Self::Erf,
            Unary::Sin => Self::Sin,
            Unary::Cos => Self::Cos,
            _ => return None,
        })
    }

    /// For a periodic function, the magnitude up to which [`Math::apply`] holds, and then only with
    /// fused multiply-add. Its caller turns to libm for the rest.
    pub const fn limit(self) -> Option<f32> {
        if let Self::Sin | Self::Cos = self { Some(65536.0) } else { None }
    }

    /// The function of each lane.
    pub fn apply(self, l: &Lanes, x: Var) -> Var {
        match self {
            Self::Exp => exp(l, x),
            Self::Expm1 => expm1(l, x),
            Self::Log => log(l, x),
            Self::Log1p => log1p(l, x),
            Self::Tanh => tanh(l, x),
            Self::Sigmoid => sigmoid(l, x),
            Self::Erf => erf(l, x),
            Self::Sin => sin(l, x),
            Self::Cos => cos(l, x),
        }
    }
}

const SIGN: u32 = 1 << 31;
/// Adding this rounds a small float to a whole number, which the sum's low bits then hold.
const ROUNDER: f32 = 12_582_912.0;
/// ln 2 in two parts. The first has few bits, so its product with an exponent is exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;

/// `(e^r - 1 - r) / r^2` for `|r| <= ln 2 / 2`.
const EXP_TAIL: [f32; 5] =
    [0.499_999_97, 0.166_665_46, 0.041_667_435, 0.008_366_26, 0.001_387_065_4];
/// `(2^r - 1) / r` for `|r| <= 1/2`.
const EXP2_TAIL: [f32; 6] =
    [LN_2, 0.240_226_5, 0.055_503_67, 0.009_618_065, 0.001_338_756_3, 0.000_154_617_98];
/// `(ln(1 + f) - f) / f^2` for `1 + f` between the square roots of 1/2 and 2.
const LOG_TAIL: [f32; 8] = [
    -0.499_999_9,
    0.333_339_48,
    -0.250_017_85,
    0.199_621_56,
    -0.165_700_27,
    0.149_167_8,
    -0.143_099_1,
    0.087_405_41,
];
/// `log2(erfc x) / x` for `x` in `0..4`.
const ERFC_EXPONENT: [f32; 8] = [
    -1.627_907,
    -0.918_444_7,
    -0.148_321_57,
    0.027_852_21,
    -0.000_265_111_2,
    -0.001_828_167_2,
    0.000_557_353_84,
    -0.000_059_753_846,
];
/// `(sin r - r) / r^3` as a polynomial in `r^2`, for `|r|` a little past `pi / 2`.
const SIN_TAIL: [f32; 4] = [-0.166_666_6, 0.008_333_065, -0.000_198_092_22, 2.604_533_6e-6];
/// Pi as a sum, to 72 bits.
const PI_PARTS: [f32; 3] = [PI, -8.742_278e-8, -3.430_249e-15];

fn polynomial<const N: usize>(l: &Lanes, x: Var, coefficients: [f32; N]) -> Var {
    let mut sum = l.float(coefficients[N - 1]);
    for power in (0..N - 1).rev() {
        sum = l.mul_add(sum, x, l.float(coefficients[power]));
    }
    sum
}

fn with_sign_of(l: &Lanes, magnitude: Var, x: Var) -> Var {
    l.or(magnitude, l.and(x, l.bits(SIGN)))
}

/// Splits `x` as `n ln 2 + r`. Gives a float whose low bits are `n + bias`, and `r`.
fn reduce(l: &Lanes, x: Var, bias: f32) -> (Var, Var) {
    let rounder = l.float(ROUNDER + bias);
    let biased = l.mul_add(x, l.float(LOG2_E), rounder);
    let n = l.sub(biased, rounder);
    (biased, l.mul_add(n, l.float(-LN_2_LOW), l.mul_add(n, l.float(-LN_2_HIGH), x)))
}

fn exp_reduced(l: &Lanes, x: Var) -> Var {
    let (biased, r) = reduce(l, x, 254.0);
    let one = l.float(1.0);
    let fraction = l.mul_add(l.mul_add(polynomial(l, r, EXP_TAIL), r, one), r, one);
    // 2^n as two factors, so that overflow and denormals come from the multiplications.
    let first = l.shift_left(l.shift_right(biased, 1), 23);
    let second = l.sub_integers(l.shift_left(biased, 23), first);
    l.mul(l.mul(fraction, first), second)
}

/// At this argument both factors of 2^n are 0. The result is then exact, where an underflow would
/// cost some processors a hundred cycles for each masked score of a softmax.
const EXP_FLOOR: f32 = -176.0;

fn exp(l: &Lanes, x: Var) -> Var {
    exp_reduced(l, l.max(l.min(x, l.float(89.0)), l.float(EXP_FLOOR)))
}

/// `(e^x - 1) * 2^(bias - 127)`, for an `x` whose exponent fits.
fn scaled_expm1(l: &Lanes, x: Var, bias: f32, unit: f32) -> Var {
    let (biased, r) = reduce(l, x, bias);
    let fraction = l.mul_add(polynomial(l, r, EXP_TAIL), l.mul(r, r), r);
    let scale = l.shift_left(biased, 23);
    l.mul_add(scale, fraction, l.sub(scale, l.float(unit)))
}

fn expm1(l: &Lanes, x: Var) -> Var {
    let half = scaled_expm1(l, l.max(l.min(x, l.float(88.8)), l.float(-20.0)), 126.0, 0.5);
    with_sign_of(l, l.add(half, half), x)
}

fn tanh(l: &Lanes, x: Var) -> Var {
    let magnitude = l.min(l.and(x, l.bits(!SIGN)), l.float(10.0));
    let grown = scaled_expm1(l, l.add(magnitude, magnitude), 127.0, 1.0);
    with_sign_of(l, l.div(grown, l.add(grown, l.float(2.0))), x)
}

fn sigmoid(l: &Lanes, x: Var) -> Var {
    let small = exp_reduced(l, l.max(l.or(x, l.bits(SIGN)), l.float(EXP_FLOOR)));
    let one = l.float(1.0);
    l.div(l.select(l.less(x, l.float(0.0)), small, one), l.add(one, small))
}

/// `1 - 2^u`, where `u` is a polynomial in `|x|`: one formula that is accurate both near 0 and 1.
fn erf(l: &Lanes, x: Var) -> Var {
    let magnitude = l.min(l.and(x, l.bits(!SIGN)), l.float(4.0));
    let slope = polynomial(l, magnitude, ERFC_EXPONENT);
    // The bias also sets the sign bit of the scale.
    let rounder = l.float(ROUNDER + 127.0 + 256.0);
    let biased = l.mul_add(slope, magnitude, rounder);
    let r = l.mul_add(slope, magnitude, l.sub(rounder, biased));
    let fraction = l.mul(polynomial(l, r, EXP2_TAIL), r);
    let negated_scale = l.shift_left(biased, 23);
    with_sign_of(l, l.mul_add(negated_scale, fraction, l.add(negated_scale, l.float(1.0))), x)
}

fn log(l: &Lanes, x: Var) -> Var {
    // Scaling every x below 1 makes denormals normal without a mask of their own.
    let below_one = l.less(x, l.float(1.0));
    let normal = l.mul(x, l.select(below_one, l.float(8_388_608.0), l.float(1.0)));
    let shifted = l.sub_integers(normal, l.float(FRAC_1_SQRT_2));
    let exponent = l.to_float(l.shift_right(shifted, 23));
    let n = l.sub(exponent, l.select(below_one, l.float(23.0), l.float(0.0)));
    let mantissa = l.add_integers(l.and(shifted, l.bits(0x007f_ffff)), l.float(FRAC_1_SQRT_2));
    let f = l.sub(mantissa, l.float(1.0));
    let low = l.mul_add(polynomial(l, f, LOG_TAIL), l.mul(f, f), l.mul(n, l.float(LN_2_LOW)));
    let finite = l.mul_add(n, l.float(LN_2_HIGH), l.add(low, f));
    let positive = l.select(l.less(x, l.float(f32::INFINITY)), finite, x);
    let zero = l.float(0.0);
    let other = l.select(l.equal(x, zero), l.float(f32::NEG_INFINITY), l.float(f32::NAN));
    l.select(l.less(zero, x), positive, other)
}

fn log1p(l: &Lanes, x: Var) -> Var {
    let sum = l.add(x, l.float(1.0));
    // What rounding the sum lost. It is NaN just where the logarithm is not finite.
    let lost = l.div(l.sub(x, l.sub(sum, l.float(1.0))), sum);
    let correction = l.select(l.equal(lost, lost), lost, l.float(0.0));
    with_sign_of(l, l.add(log(l, sum), correction), x)
}

/// `sin(x - turns * pi)`, negated where the lowest bit of `parity` is set.
fn reduced_sin(l: &Lanes, x: Var, turns: Var, parity: Var) -> Var {
    let mut r = x;
    for part in PI_PARTS {
        r = l.mul_add(turns, l.float(-part), r);
    }
    let square = l.mul(r, r);
    let sine = l.mul_add(l.mul(polynomial(l, square, SIN_TAIL), square), r, r);
    // Rounding must not take it past 1, of which a caller may take an inverse or a root.
    let sine = l.max(l.min(sine, l.float(1.0)), l.float(-1.0));
    // Adding the sign bit flips it.
    l.add_integers(sine, l.shift_left(parity, 31))
}

fn sin(l: &Lanes, x: Var) -> Var {
    let (magnitude, rounder) = (l.and(x, l.bits(!SIGN)), l.float(ROUNDER));
    let biased = l.mul_add(magnitude, l.float(FRAC_1_PI), rounder);
    let sine = reduced_sin(l, magnitude, l.sub(biased, rounder), biased);
    l.add_integers(sine, l.and(x, l.bits(SIGN)))
}

fn cos(l: &Lanes, x: Var) -> Var {
    let (magnitude, rounder, half) = (l.and(x, l.bits(!SIGN)), l.float(ROUNDER), l.float(0.5));
    let biased = l.add(l.mul_add(magnitude, l.float(FRAC_1_PI), half), rounder);
    reduced_sin(l, magnitude, l.sub(l.sub(biased, rounder), half), biased)
}
