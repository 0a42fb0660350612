//! The logarithm, and the functions that are made from it.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2};

use tensorkiln_ir::kernel::{Lane, Var};

use crate::emit::Lanes;

/// In `f32`, `(ln(1 + f) - f) / f^2` for `1 + f` between the square roots of 1/2 and 2.
#[rustfmt::skip]
const SINGLE_TAIL: [f64; 8] = [
    -0.4999999, 0.33333948, -0.25001785, 0.19962156, -0.16570027, 0.1491678, -0.1430991, 0.08740541,
];
/// In `f64`, `(ln(1 + f) - 2s) / s^3` in `s^2`, for the same `f` and `s = f / (2 + f)`.
#[rustfmt::skip]
const DOUBLE_TAIL: [f64; 7] = [
    0.6666666666666734, 0.39999999999416647, 0.2857142874203323, 0.2222219860370451,
    0.18183562966157088, 0.15314080786592535, 0.14795684615456495,
];
/// Beside its square 1 is lost, and that square is finite, in either format.
const LARGE: f64 = 1e18;

/// Splits a positive normal `x` as `2^n (1 + f)`, between the square roots of 1/2 and 2.
pub fn split(l: &Lanes, x: Var) -> (Var, Var) {
    let (format, root, one) = (l.format(), l.real(FRAC_1_SQRT_2), l.real(1.0));
    let shifted = l.add_integers(x, l.sub_integers(one, root));
    let biased = l.or(l.shift_right_unsigned(shifted, format.fraction_bits), l.real(format.unit()));
    let fraction = l.and(shifted, l.pattern((1 << format.fraction_bits) - 1));
    (l.sub(biased, l.real(format.unit() + format.bias)), l.sub(l.add_integers(fraction, root), one))
}

/// `finite` where `x` is positive and finite, and elsewhere what its logarithm is to any base.
pub fn with_special_values(l: &Lanes, x: Var, finite: Var) -> Var {
    let (positive, zero) = (l.select(l.less(x, l.real(f64::INFINITY)), finite, x), l.real(0.0));
    let other = l.select(l.equal(x, zero), l.real(f64::NEG_INFINITY), l.real(f64::NAN));
    l.select(l.less(zero, x), positive, other)
}

pub fn log(l: &Lanes, x: Var) -> Var {
    // Scaling every x below 1 makes denormals normal without a mask of their own.
    let (format, below_one) = (l.format(), l.less(x, l.real(1.0)));
    let (n, f) = split(l, l.mul(x, l.select(below_one, l.real(format.unit()), l.real(1.0))));
    let n = l.sub(n, l.select(below_one, l.real(format.fraction_bits.into()), l.real(0.0)));
    let (square, low) = (l.mul(f, f), l.mul(n, l.real(format.ln_2[1])));
    let low = if l.lane() == Lane::F32 {
        l.mul_add(l.polynomial(f, &SINGLE_TAIL), square, low)
    } else {
        // 2s is f - f^2/2 + s f^2/2, in which the division's error is a small part.
        let (s, half) = (l.div(f, l.add(f, l.real(2.0))), l.mul(square, l.real(0.5)));
        let z = l.mul(s, s);
        l.sub(l.mul_add(l.mul_add(l.polynomial(z, &DOUBLE_TAIL), z, half), s, low), half)
    };
    with_special_values(l, x, l.mul_add(n, l.real(format.ln_2[0]), l.add(low, f)))
}

pub fn log1p(l: &Lanes, x: Var) -> Var {
    let sum = l.add(x, l.real(1.0));
    // What rounding the sum lost. It is NaN just where the logarithm is not finite.
    let lost = l.div(l.sub(x, l.sub(sum, l.real(1.0))), sum);
    let correction = l.select(l.equal(lost, lost), lost, l.real(0.0));
    l.with_sign_of(l.add(log(l, sum), correction), x)
}

/// `ln(1 + excess)`, or `ln(2x)` where `x` is large.
fn log1p_or_of_twice(l: &Lanes, x: Var, excess: Var) -> Var {
    let is_large = l.less(l.real(LARGE), x);
    l.add(log1p(l, l.select(is_large, x, excess)), l.select(is_large, l.real(LN_2), l.real(0.0)))
}

pub fn asinh(l: &Lanes, x: Var) -> Var {
    let (magnitude, one) = (l.abs(x), l.real(1.0));
    let root = l.sqrt(l.mul_add(x, x, one));
    let excess = l.add(magnitude, l.div(l.mul(x, x), l.add(root, one)));
    l.with_sign_of(log1p_or_of_twice(l, magnitude, excess), x)
}

pub fn acosh(l: &Lanes, x: Var) -> Var {
    let past = l.sub(x, l.real(1.0));
    let excess = l.add(past, l.sqrt(l.mul_add(past, past, l.add(past, past))));
    l.select(l.less(x, l.real(1.0)), l.real(f64::NAN), log1p_or_of_twice(l, x, excess))
}

pub fn atanh(l: &Lanes, x: Var) -> Var {
    let magnitude = l.abs(x);
    let excess = l.div(l.add(magnitude, magnitude), l.sub(l.real(1.0), magnitude));
    l.with_sign_of(l.mul(log1p(l, excess), l.real(0.5)), x)
}
