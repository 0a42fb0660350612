//! `e^x`, and the functions that are made from it.

use std::f64::consts::{LN_2, LOG2_E};

use tensorkiln_ir::kernel::{Lane, Var};

use crate::emit::Lanes;

/// In `f32`, `(2^r - 1) / r` for `|r| <= 1/2`.
const EXP2_TAIL: [f64; 6] = [LN_2, 0.2402265, 0.05550367, 0.009618065, 0.0013387563, 0.00015461798];
/// In `f32`, `log2(erfc x) / x` for `x` in `0..4`.
#[rustfmt::skip]
const ERFC_EXPONENT: [f64; 8] = [
    -1.627907, -0.9184447, -0.14832157, 0.02785221, -0.0002651112, -0.0018281672, 0.00055735384,
    -0.000059753846,
];
/// In `f64`, `erf x / x - 1` in `x^2`, up to 1.
#[rustfmt::skip]
const ERF_NEAR: [f64; 12] = [
    0.12837916709551256, -0.3761263890318346, 0.11283791670942667, -0.02686617064293289,
    0.005223977604946867, -0.0008548325882230932, 0.00012055292359422221, -1.4924691635799522e-5,
    1.6446902585803234e-6, -1.6204719112032598e-7, 1.3704645324618288e-8, -7.768518579574337e-10,
];
/// In `f64`, `ln(erfc x)` in `x - 1`, for `x` in `1..6`, as closely as `1 - erfc x` needs.
#[rustfmt::skip]
const ERF_FAR: [f64; 17] = [
    -1.8496055099332485, -2.6389675142347233, -0.8431072563622353, -0.04156109796610782,
    0.010033824546653422, -0.0019778972050297165, 0.00023730008302881694, 2.6341541707121272e-5,
    -2.7286807869617844e-5, 9.794007461864002e-6, -2.256613666013819e-6, 2.9754862133643195e-7,
    7.736771081008618e-9, -1.3807261931927577e-8, 3.1939888284585866e-9, -3.621004861728781e-10,
    1.7377397124735504e-11,
];

/// Splits `x` as `n ln 2 + r`. Gives a float whose low bits are `n + bias`, and `r`.
fn reduce(l: &Lanes, x: Var, bias: f64) -> (Var, Var) {
    let (rounder, [high, low]) = (l.rounder(bias), l.format().ln_2);
    let biased = l.mul_add(x, l.real(LOG2_E), rounder);
    let n = l.sub(biased, rounder);
    (biased, l.mul_add(n, l.real(-low), l.mul_add(n, l.real(-high), x)))
}

/// `e^x`, between the format's floor and ceiling.
fn exp_within(l: &Lanes, x: Var) -> Var {
    let ((biased, r), one) = (reduce(l, x, 2.0 * l.format().bias), l.real(1.0));
    let fraction = l.mul_add(l.mul_add(l.polynomial(r, l.format().exp_tail), r, one), r, one);
    // 2^n as two factors, so that overflow and denormals come from the multiplications.
    let first = l.power_of_two(l.shift_right_unsigned(biased, 1));
    let second = l.sub_integers(l.power_of_two(biased), first);
    l.mul(l.mul(fraction, first), second)
}

pub fn exp(l: &Lanes, x: Var) -> Var {
    exp_within(l, l.clamp(x, [l.format().exp_floor, l.format().exp_ceiling]))
}

/// `(e^x - 1) / 2^halvings`, for an `x` whose exponent fits.
fn scaled_expm1(l: &Lanes, x: Var, halvings: i32) -> Var {
    let (biased, r) = reduce(l, x, l.format().bias - f64::from(halvings));
    let fraction = l.mul_add(l.polynomial(r, l.format().exp_tail), l.mul(r, r), r);
    let scale = l.power_of_two(biased);
    l.mul_add(scale, fraction, l.sub(scale, l.real(0.5_f64.powi(halvings))))
}

pub fn expm1(l: &Lanes, x: Var) -> Var {
    let half = scaled_expm1(l, l.clamp(x, [-l.format().exp_negligible, l.format().exp_ceiling]), 1);
    l.with_sign_of(l.add(half, half), x)
}

/// `(e^|x| - 1) / 4`, which is finite until twice it overflows.
fn quarter_expm1(l: &Lanes, x: Var) -> Var {
    scaled_expm1(l, l.min(l.abs(x), l.real(l.format().exp_ceiling + LN_2)), 2)
}

pub fn sinh(l: &Lanes, x: Var) -> Var {
    let grown = quarter_expm1(l, x);
    let ratio = l.div(grown, l.add(grown, l.real(0.25)));
    let sinh = l.mul_add(ratio, l.real(0.5), l.add(grown, grown));
    // A quarter of a denormal would lose its last bits.
    l.select(l.less(l.abs(x), l.real(1e-20)), x, l.with_sign_of(sinh, x))
}

pub fn cosh(l: &Lanes, x: Var) -> Var {
    let quarter = l.add(quarter_expm1(l, x), l.real(0.25));
    // Rounding must not take it under 1, of which a caller may take the inverse.
    l.max(l.mul_add(quarter, l.real(2.0), l.div(l.real(0.125), quarter)), l.real(1.0))
}

pub fn tanh(l: &Lanes, x: Var) -> Var {
    let magnitude = l.min(l.abs(x), l.real(l.format().exp_negligible / 2.0));
    let grown = scaled_expm1(l, l.add(magnitude, magnitude), 0);
    l.with_sign_of(l.div(grown, l.add(grown, l.real(2.0))), x)
}

pub fn sigmoid(l: &Lanes, x: Var) -> Var {
    let small = exp_within(l, l.max(l.or(x, l.real(-0.0)), l.real(l.format().exp_floor)));
    let one = l.real(1.0);
    l.div(l.select(l.less(x, l.real(0.0)), small, one), l.add(one, small))
}

pub fn erf(l: &Lanes, x: Var) -> Var {
    let of_magnitude = if l.lane() == Lane::F32 { single_erf } else { double_erf };
    l.with_sign_of(of_magnitude(l, l.abs(x)), x)
}

/// `1 - 2^u`, where `u` is a polynomial: one formula that is accurate both near 0 and 1.
fn single_erf(l: &Lanes, x: Var) -> Var {
    let x = l.min(x, l.real(4.0));
    let slope = l.polynomial(x, &ERFC_EXPONENT);
    // The bias also sets the sign bit of the scale.
    let rounder = l.rounder(127.0 + 256.0);
    let biased = l.mul_add(slope, x, rounder);
    let r = l.mul_add(slope, x, l.sub(rounder, biased));
    let fraction = l.mul(l.polynomial(r, &EXP2_TAIL), r);
    let negated_scale = l.power_of_two(biased);
    l.mul_add(negated_scale, fraction, l.add(negated_scale, l.real(1.0)))
}

fn double_erf(l: &Lanes, x: Var) -> Var {
    let (x, one) = (l.min(x, l.real(6.0)), l.real(1.0));
    let near = l.mul_add(l.polynomial(l.mul(x, x), &ERF_NEAR), x, x);
    let far = l.sub(one, exp_within(l, l.polynomial(l.sub(x, one), &ERF_FAR)));
    l.select(l.less(x, one), near, far)
}
