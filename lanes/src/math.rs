//! Math functions of `f32` lanes, without branches or tables.
//!
//! The polynomials are weighted minimax fits, with coefficients rounded one at a time. NaN,
//! infinities, denormals and the sign of zero come out as they do from libm.

use std::f32::consts::{FRAC_1_PI, FRAC_1_SQRT_2, LN_2, LOG2_E, PI};

use tensorkiln_ir::graph::Unary;

use crate::Lanes;

/// A function that has a vector form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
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
    /// Every function.
    pub const ALL: [Self; 9] = [
        Self::Exp,
        Self::Expm1,
        Self::Log,
        Self::Log1p,
        Self::Tanh,
        Self::Sigmoid,
        Self::Erf,
        Self::Sin,
        Self::Cos,
    ];

    /// The primitive that it computes.
    pub const fn primitive(self) -> Unary {
        use Unary::*;
        [Exp, Expm1, Log, Log1p, Tanh, Sigmoid, Erf, Sin, Cos][self as usize]
    }

    /// The vector form of a primitive, if it has one.
    pub fn of(primitive: Unary) -> Option<Self> {
        Self::ALL.into_iter().find(|math| math.primitive() == primitive)
    }

    /// The bound on its error in units in the last place, with or without fused multiply-add.
    pub const fn max_ulps(self) -> f64 {
        match self {
            Self::Exp | Self::Log => 2.0,
            Self::Expm1 | Self::Log1p | Self::Sin | Self::Cos => 3.0,
            Self::Tanh | Self::Sigmoid | Self::Erf => 4.0,
        }
    }

    /// For a periodic function, the magnitude up to which [`Math::apply`] holds, and then only with
    /// fused multiply-add. Its caller turns to libm for the rest, so it has no wide routine.
    pub const fn limit(self) -> Option<f32> {
        if let Self::Sin | Self::Cos = self { Some(65536.0) } else { None }
    }

    /// The name of its wide routine, `void (float *to, const float *from, int64_t count, float
    /// offset)`. That subtracts the offset first, as a softmax does, and may work in place.
    pub fn routine(self) -> String {
        format!("tk_{self:?}").to_lowercase()
    }

    /// The function of each lane.
    #[inline(always)]
    pub fn apply<L: Lanes>(self, l: &L, x: L::Vector) -> L::Vector {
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

#[inline(always)]
fn polynomial<L: Lanes, const N: usize>(l: &L, x: L::Vector, coefficients: [f32; N]) -> L::Vector {
    let mut sum = l.float(coefficients[N - 1]);
    for power in (0..N - 1).rev() {
        sum = l.mul_add(sum, x, l.float(coefficients[power]));
    }
    sum
}

#[inline(always)]
fn with_sign_of<L: Lanes>(l: &L, magnitude: L::Vector, x: L::Vector) -> L::Vector {
    l.or(magnitude, l.and(x, l.bits(SIGN)))
}

/// Splits `x` as `n ln 2 + r`. Gives a float whose low bits are `n + bias`, and `r`.
#[inline(always)]
fn reduce<L: Lanes>(l: &L, x: L::Vector, bias: f32) -> (L::Vector, L::Vector) {
    let rounder = l.float(ROUNDER + bias);
    let biased = l.mul_add(x, l.float(LOG2_E), rounder);
    let n = l.sub(biased, rounder);
    (biased, l.mul_add(n, l.float(-LN_2_LOW), l.mul_add(n, l.float(-LN_2_HIGH), x)))
}

#[inline(always)]
fn exp_reduced<L: Lanes>(l: &L, x: L::Vector) -> L::Vector {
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

#[inline(always)]
fn exp<L: Lanes>(l: &L, x: L::Vector) -> L::Vector {
    exp_reduced(l, l.max(l.min(x, l.float(89.0)), l.float(EXP_FLOOR)))
}

/// `(e^x - 1) * 2^(bias - 127)`, for an `x` whose exponent fits.
#[inline(always)]
fn scaled_expm1<L: Lanes>(l: &L, x: L::Vector, bias: f32, unit: f32) -> L::Vector {
    let (biased, r) = reduce(l, x, bias);
    let fraction = l.mul_add(polynomial(l, r, EXP_TAIL), l.mul(r, r), r);
    let scale = l.shift_left(biased, 23);
    l.mul_add(scale, fraction, l.sub(scale, l.float(unit)))
}

#[inline(always)]
fn expm1<L: Lanes>(l: &L, x: L::Vector) -> L::Vector {
    let half = scaled_expm1(l, l.max(l.min(x, l.float(88.8)), l.float(-20.0)), 126.0, 0.5);
    with_sign_of(l, l.add(half, half), x)
}

#[inline(always)]
fn tanh<L: Lanes>(l: &L, x: L::Vector) -> L::Vector {
    let magnitude = l.min(l.and(x, l.bits(!SIGN)), l.float(10.0));
    let grown = scaled_expm1(l, l.add(magnitude, magnitude), 127.0, 1.0);
    with_sign_of(l, l.div(grown, l.add(grown, l.float(2.0))), x)
}

#[inline(always)]
fn sigmoid<L: Lanes>(l: &L, x: L::Vector) -> L::Vector {
    let small = exp_reduced(l, l.max(l.or(x, l.bits(SIGN)), l.float(EXP_FLOOR)));
    let one = l.float(1.0);
    l.div(l.select(l.less(x, l.float(0.0)), small, one), l.add(one, small))
}

/// `1 - 2^u`, where `u` is a polynomial in `|x|`: one formula that is accurate both near 0 and 1.
#[inline(always)]
fn erf<L: Lanes>(l: &L, x: L::Vector) -> L::Vector {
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

#[inline(always)]
fn log<L: Lanes>(l: &L, x: L::Vector) -> L::Vector {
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

#[inline(always)]
fn log1p<L: Lanes>(l: &L, x: L::Vector) -> L::Vector {
    let sum = l.add(x, l.float(1.0));
    // What rounding the sum lost. It is NaN just where the logarithm is not finite.
    let lost = l.div(l.sub(x, l.sub(sum, l.float(1.0))), sum);
    let correction = l.select(l.equal(lost, lost), lost, l.float(0.0));
    with_sign_of(l, l.add(log(l, sum), correction), x)
}

/// `sin(x - turns * pi)`, negated where the lowest bit of `parity` is set.
#[inline(always)]
fn reduced_sin<L: Lanes>(l: &L, x: L::Vector, turns: L::Vector, parity: L::Vector) -> L::Vector {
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

#[inline(always)]
fn sin<L: Lanes>(l: &L, x: L::Vector) -> L::Vector {
    let (magnitude, rounder) = (l.and(x, l.bits(!SIGN)), l.float(ROUNDER));
    let biased = l.mul_add(magnitude, l.float(FRAC_1_PI), rounder);
    let sine = reduced_sin(l, magnitude, l.sub(biased, rounder), biased);
    l.add_integers(sine, l.and(x, l.bits(SIGN)))
}

#[inline(always)]
fn cos<L: Lanes>(l: &L, x: L::Vector) -> L::Vector {
    let (magnitude, rounder, half) = (l.and(x, l.bits(!SIGN)), l.float(ROUNDER), l.float(0.5));
    let biased = l.add(l.mul_add(magnitude, l.float(FRAC_1_PI), half), rounder);
    reduced_sin(l, magnitude, l.sub(l.sub(biased, rounder), half), biased)
}
