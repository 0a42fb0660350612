//! The trigonometric functions and their inverses.

use std::f64::consts::{FRAC_1_PI, FRAC_2_PI};

use tensorkiln_ir::kernel::Var;

use crate::emit::Lanes;

/// `r + r^3 tail(r^2)`, given `r` and its square.
fn odd_series(l: &Lanes, r: Var, square: Var, tail: &[f64]) -> Var {
    l.mul_add(l.mul(l.polynomial(square, tail), square), r, r)
}

/// `x - count * turn * pi`, where `turn` is a power of two.
fn reduce(l: &Lanes, x: Var, count: Var, turn: f64) -> Var {
    l.format().pi.iter().fold(x, |r, part| l.mul_add(count, l.real(-part * turn), r))
}

/// `turn * pi - x`, where `turn` is a power of two.
fn complement(l: &Lanes, turn: f64, x: Var) -> Var {
    let [high, low, _] = l.format().pi.map(|part| l.real(part * turn));
    l.sub(high, l.sub(x, low))
}

/// `sin(x - turns * pi)`, negated where the lowest bit of `parity` is set.
fn reduced_sin(l: &Lanes, x: Var, turns: Var, parity: Var) -> Var {
    let r = reduce(l, x, turns, 1.0);
    // Rounding must not take it past 1, of which a caller may take an inverse or a root.
    let sine = l.clamp(odd_series(l, r, l.mul(r, r), l.format().sin_tail), [-1.0, 1.0]);
    // Adding the sign bit flips it.
    l.add_integers(sine, l.parity(parity))
}

pub fn sin(l: &Lanes, x: Var) -> Var {
    let (magnitude, rounder) = (l.abs(x), l.rounder(0.0));
    let biased = l.mul_add(magnitude, l.real(FRAC_1_PI), rounder);
    l.add_integers(reduced_sin(l, magnitude, l.sub(biased, rounder), biased), l.sign_of(x))
}

pub fn cos(l: &Lanes, x: Var) -> Var {
    let (magnitude, rounder, half) = (l.abs(x), l.rounder(0.0), l.real(0.5));
    let biased = l.add(l.mul_add(magnitude, l.real(FRAC_1_PI), half), rounder);
    reduced_sin(l, magnitude, l.sub(l.sub(biased, rounder), half), biased)
}

pub fn tan(l: &Lanes, x: Var) -> Var {
    let (magnitude, rounder) = (l.abs(x), l.rounder(0.0));
    let biased = l.mul_add(magnitude, l.real(FRAC_2_PI), rounder);
    let r = reduce(l, magnitude, l.sub(biased, rounder), 0.5);
    let near = odd_series(l, r, l.mul(r, r), l.format().tan_tail);
    let is_odd = l.less(l.or(l.real(1.0), l.parity(biased)), l.real(0.0));
    l.add_integers(l.select(is_odd, l.div(l.real(-1.0), near), near), l.sign_of(x))
}

/// Where `|x|` is over 1/2, and the arcsine there of `sqrt((1 - |x|) / 2)`, and elsewhere of `|x|`.
fn reduced_asin(l: &Lanes, x: Var) -> (Var, Var) {
    let (magnitude, half) = (l.abs(x), l.real(0.5));
    let is_far = l.less(half, magnitude);
    let square = l.select(is_far, l.mul_add(magnitude, l.real(-0.5), half), l.mul(x, x));
    let r = l.select(is_far, l.sqrt(square), magnitude);
    (is_far, odd_series(l, r, square, l.format().asin_tail))
}

pub fn asin(l: &Lanes, x: Var) -> Var {
    let (is_far, angle) = reduced_asin(l, x);
    l.with_sign_of(l.select(is_far, complement(l, 0.5, l.add(angle, angle)), angle), x)
}

pub fn acos(l: &Lanes, x: Var) -> Var {
    let (is_far, angle) = reduced_asin(l, x);
    let twice = l.add(angle, angle);
    let far = l.select(l.less(x, l.real(0.0)), complement(l, 1.0, twice), twice);
    l.select(is_far, far, complement(l, 0.5, l.with_sign_of(angle, x)))
}

pub fn atan(l: &Lanes, x: Var) -> Var {
    let (magnitude, one) = (l.abs(x), l.real(1.0));
    let r = l.div(l.min(magnitude, one), l.max(magnitude, one));
    let angle = odd_series(l, r, l.mul(r, r), l.format().atan_tail);
    l.with_sign_of(l.select(l.less(one, magnitude), complement(l, 0.5, angle), angle), x)
}
