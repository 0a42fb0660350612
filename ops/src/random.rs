//! Random numbers that follow from a key, which is one 64-bit integer.
//!
//! Word `i` of a key's stream is SplitMix64's, from a state that is the key mixed. Logarithms and sines
//! are polynomials written out here, of operations that IEEE 754 defines exactly. So a key gives the
//! same bits on every back end and processor, and when the numbers are folded as constants.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, PI};

use tensorkiln_ir::graph::Condition;
use tensorkiln_ir::{Array, DType, Dim, Result, Scalar, Value};

use crate::{Builder, Formula, of};

/// The distance between neighbouring states: 2^64 over the golden ratio.
const GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;
/// The shift and the factor of each round of the mixing function.
const ROUNDS: [(i32, u64); 2] = [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb)];

/// What a key is used for. Each use has a stream of its own.
#[derive(Clone, Copy)]
enum Stream {
    Keys = 1,
    Uniform,
    Normal,
    Integers,
    /// More bits for integers of a large range.
    Fractions,
    Categories,
}

fn word(b: &mut Builder, bits: u64) -> Result<Value> {
    b.constant(Array::scalar(Scalar::from_bits(DType::U64, bits)))
}

fn mix(b: &mut Builder, mut x: Value) -> Result<Value> {
    for (shift, factor) in ROUNDS {
        x = ((of(x) ^ (of(x) >> shift)) * word(b, factor)?).build(b)?;
    }
    (of(x) ^ (of(x) >> 31)).build(b)
}

/// The words at some `u64` positions of a stream.
fn words_at(b: &mut Builder, key: Value, stream: Stream, positions: Value) -> Result<Value> {
    if !b.dtype(key).is_integer() || b.rank(key) != 0 {
        return Err(b.error(format!("a key is an integer tensor of no axes, not {}", b.ty(key))));
    }
    let (key, gamma) = (b.cast(key, DType::U64)?, word(b, GAMMA)?);
    let seed = (of(key) + word(b, GAMMA.wrapping_mul(stream as u64))?).build(b)?;
    let states = (of(mix(b, seed)?) + of(positions) * gamma).build(b)?;
    mix(b, states)
}

/// The first words of a stream, in row-major order.
fn words(b: &mut Builder, key: Value, stream: Stream, shape: &[Dim]) -> Result<Value> {
    let mut positions = of(b.zeros(DType::I64, shape)?);
    for axis in 0..shape.len() {
        positions = positions + of(b.iota_along(shape, axis)?) * Dim::product(&shape[axis + 1..]);
    }
    let positions = positions.cast(DType::U64).build(b)?;
    words_at(b, key, stream, positions)
}

/// The leading bits of `words` as a fraction in `[0, 1)`: 52 as `f64`, or else `bits` as `f32`.
fn fraction(b: &mut Builder, words: Value, dtype: DType, bits: i32) -> Result<Value> {
    if dtype != DType::F64 {
        let whole = (of(words) >> (64 - bits)).cast(DType::I32).cast(DType::F32);
        return (whole * 0.5f64.powi(bits)).build(b);
    }
    let from_one = ((of(words) >> 12) | word(b, 1f64.to_bits())?).build(b)?;
    b.bitcast(from_one, dtype).and_then(|x| b.sub(x, 1.0))
}

/// `x` times the polynomial in `x * x` that has these coefficients, lowest first.
fn odd_polynomial(b: &mut Builder, x: Value, coefficients: Vec<f64>) -> Result<Value> {
    let square = b.square(x)?;
    let terms = coefficients.into_iter().rev().map(of);
    let sum = terms.reduce(|sum: Formula, coefficient| sum * square + coefficient);
    (sum.unwrap_or(of(0.0)) * x).build(b)
}

/// The logarithm of a positive normal number: that of a power of two, and `2 atanh((m - 1) / (m + 1))`
/// of the `m` near 1 that is left.
fn logarithm(b: &mut Builder, x: Value) -> Result<Value> {
    let dtype = b.dtype(x);
    let (integer, bits, bias, terms) = match dtype {
        DType::F64 => (DType::U64, 52, 1023, 10),
        _ => (DType::U32, 23, 127, 5),
    };
    let [one, least] = [1.0, FRAC_1_SQRT_2].map(|it| Scalar::from_f64(dtype, it).bits());
    let mut number = |bits| b.constant(Array::scalar(Scalar::from_bits(integer, bits)));
    let (offset, least, mask) = (number(one - least)?, number(least)?, number((1 << bits) - 1)?);
    let shifted = b.bitcast(x, integer).and_then(|x| b.add(x, offset))?;
    let exponent = ((of(shifted) >> bits).cast(DType::I32) - bias).cast(dtype);
    let rest = ((of(shifted) & mask) + least).build(b).and_then(|x| b.bitcast(x, dtype))?;
    let ratio = ((of(rest) - 1.0) / (of(rest) + 1.0)).build(b)?;
    let series =
        odd_polynomial(b, ratio, (0..terms).map(|k| 2.0 / f64::from(2 * k + 1)).collect())?;
    (exponent * LN_2 + series).build(b)
}

/// `sin(pi x)` from -1/2 to 1/2, by its Taylor series.
fn sine(b: &mut Builder, x: Value) -> Result<Value> {
    let terms = if b.dtype(x) == DType::F64 { 10 } else { 6 };
    let coefficients = (1..=terms).scan(PI, |next, k| {
        Some(std::mem::replace(next, -*next * PI * PI / f64::from(2 * k * (2 * k + 1))))
    });
    odd_polynomial(b, x, coefficients.collect())
}

/// The upper half of the 128-bit product.
fn high_product(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    let half = word(b, u32::MAX.into())?;
    let [[x_low, x_high], [y_low, y_high]] = [x, y].map(|it| [of(it) & half, of(it) >> 32]);
    let first = (&x_high * &y_low + ((&x_low * y_low) >> 32)).build(b)?;
    let second = x_low * &y_high + (of(first) & half);
    (x_high * y_high + (of(first) >> 32) + (second >> 32)).build(b)
}

impl Builder {
    fn require_floats(&self, dtype: DType) -> Result<()> {
        if dtype.is_float() { Ok(()) } else { Err(self.error(format!("{dtype} is no float type"))) }
    }

    /// A new `u64` key for each of the integers `numbers`.
    pub fn derive_keys(&mut self, key: Value, numbers: Value) -> Result<Value> {
        if !self.dtype(numbers).is_integer() {
            return Err(self.error(format!("integers are needed, not {}", self.ty(numbers))));
        }
        self.cast(numbers, DType::U64).and_then(|at| words_at(self, key, Stream::Keys, at))
    }

    /// Floats in `[0, 1)`, all equally likely.
    pub fn random_uniform(&mut self, key: Value, dtype: DType, shape: &[Dim]) -> Result<Value> {
        self.require_floats(dtype)?;
        // No more bits than the type has, so that none is rounded up to 1.
        let bits = match dtype {
            DType::BF16 => 8,
            DType::F16 => 11,
            _ => 24,
        };
        let words = words(self, key, Stream::Uniform, shape)?;
        fraction(self, words, dtype, bits).and_then(|x| self.convert(x, dtype))
    }

    /// Floats from the standard normal distribution, by the method of Box and Muller. The upper half
    /// of a word leads the radius, and the lower half the angle.
    pub fn random_normal(&mut self, key: Value, dtype: DType, shape: &[Dim]) -> Result<Value> {
        self.require_floats(dtype)?;
        let first = words(self, key, Stream::Normal, shape)?;
        let second = ((of(first) << 32) | (of(first) >> 32)).build(self)?;
        let least = 0.5f64.powi(if dtype == DType::F64 { 52 } else { 31 });
        let area = fraction(self, first, dtype, 31).and_then(|x| self.add(x, least))?;
        let angle = fraction(self, second, dtype, 24).and_then(|x| self.sub(x, 0.5))?;
        let radius = (of(logarithm(self, area)?) * -2.0).sqrt();
        (radius * sine(self, angle)?).build(self).and_then(|x| self.convert(x, dtype))
    }

    /// The `i64`s in `low..high`, all equally likely to within a part in 2^32.
    pub fn random_integers(
        &mut self,
        key: Value,
        [low, high]: [&Dim; 2],
        shape: &[Dim],
    ) -> Result<Value> {
        let is_filled = Condition::AtMost(low + 1, high.clone());
        self.require(is_filled, format_args!("the range {low}..{high} is empty"))?;
        let (start, end) = (self.size_value(low, DType::I64)?, self.size_value(high, DType::I64)?);
        let count = (of(end) - start).cast(DType::U64).build(self)?;
        let first = words(self, key, Stream::Integers, shape)?;
        let whole = of(high_product(self, first, count)?);
        let is_small = high.is_at_most(low + (1i64 << 32));
        let offset = if is_small {
            whole
        } else {
            let second = words(self, key, Stream::Fractions, shape)?;
            let (rest, more) = (of(first) * count, high_product(self, second, count)?);
            whole
                + (rest + more)
                    .lt(more)
                    .build(self)
                    .and_then(|carry| self.cast(carry, DType::U64))?
        };
        (offset.cast(DType::I64) + start).build(self)
    }

    /// For each row of `logits`, a position drawn by their softmax: the greatest after Gumbel noise.
    pub fn random_categorical(&mut self, key: Value, logits: Value) -> Result<Value> {
        self.require_floats(self.dtype(logits))?;
        let (last, shape) = (self.axis(logits, -1)?, self.shape(logits));
        let words = words(self, key, Stream::Categories, &shape)?;
        let open =
            fraction(self, words, DType::F64, 0).and_then(|x| self.add(x, 0.5f64.powi(53)))?;
        let waiting = logarithm(self, open).and_then(|x| self.neg(x))?;
        let noisy = (of(logits).cast(DType::F64) - logarithm(self, waiting)?).build(self)?;
        self.argmax(noisy, last, false)
    }
}
