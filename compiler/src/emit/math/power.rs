//! `pow` of `f32` values, as `2^(y log2 |x|)` in `f64`. It errs by under 1e-9 before it is rounded, so a
//! power that an `f32` can hold is exact.

use tensorkiln_ir::kernel::Var;

use super::logarithm::{split, with_special_values};
use crate::emit::Lanes;

/// `log2(1 + f) / s` in `s^2`, where `s = f / (2 + f)`.
#[rustfmt::skip]
const LOG2: [f64; 5] = [
    2.885390081790146, 0.9617966732770381, 0.577083595939342, 0.41167212381081497, 0.3407401949905567,
];
/// `2^r` for `|r| <= 1/2`.
#[rustfmt::skip]
const EXP2: [f64; 8] = [
    1.0, 0.693147180704663, 0.24022651066674144, 0.05550410365672771, 0.009618038119024985,
    0.0013333935268072085, 0.0001546675981365221, 1.5196114030307733e-5,
];
/// Two to this power is past the range of `f32`, as is its inverse.
const FURTHEST: f64 = 200.0;
/// An even number, from which on every `f32` is even.
const EVEN: f64 = 16777216.0;

/// The operands and the result are `f64` lanes.
pub fn power(l: &Lanes, x: Var, y: Var) -> Var {
    let (magnitude, zero, rounder) = (l.abs(x), l.real(0.0), l.rounder(0.0));
    let (n, f) = split(l, magnitude);
    let s = l.div(f, l.add(f, l.real(2.0)));
    let log = with_special_values(l, magnitude, l.mul_add(l.polynomial(l.mul(s, s), &LOG2), s, n));
    // Either factor of 0 gives 1, whatever the other is.
    let product =
        l.select(l.equal(y, zero), zero, l.select(l.equal(log, zero), zero, l.mul(y, log)));
    let exponent = l.clamp(product, [-FURTHEST, FURTHEST]);
    let biased = l.add(exponent, l.rounder(l.format().bias));
    let r = l.sub(exponent, l.sub(biased, l.rounder(l.format().bias)));
    let positive = l.mul(l.polynomial(r, &EXP2), l.power_of_two(biased));

    let held = l.min(l.abs(y), l.real(EVEN));
    let rounded = l.add(held, rounder);
    let is_whole = l.equal(l.sub(rounded, rounder), held);
    let signed = l.or(positive, l.and(x, l.parity(rounded)));
    // A negative base has no other powers, unless it is infinite.
    let finite = l.select(l.less(magnitude, l.real(f64::INFINITY)), x, zero);
    let fractional = l.select(l.less(finite, zero), l.real(f64::NAN), positive);
    l.select(is_whole, signed, fractional)
}
