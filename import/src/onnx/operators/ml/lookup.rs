//! Looking up each element of a tensor in a table that the file holds.

use std::collections::BTreeMap;

use tensorkiln_ir::{Array, DType, Result, Scalar, Value};
use tensorkiln_ops::{Builder, of};

/// Up to this many keys are compared one by one, which needs no gather.
const COMPARED_KEYS: usize = 4;

/// A table with an entry for every number between its keys may be this many times as long.
const SPREAD: u64 = 8;

/// An `i64` that equal numbers share, as do all NaNs.
fn key(number: Scalar) -> i64 {
    match number.to_f64() {
        _ if !number.dtype().is_float() => number.to_i128() as i64,
        number if number.is_nan() => -1,
        number => (number + 0.0).to_bits() as i64,
    }
}

/// The [`key`] of each element.
fn keys_of(b: &mut Builder, x: Value) -> Result<Value> {
    if !b.dtype(x).is_float() {
        return b.cast(x, DType::I64);
    }
    let bits = b.cast(x, DType::F64).and_then(|x| b.bitcast(x, DType::I64))?;
    of(x).ne(x).select(-1, of(x).eq(0.0).select(0, bits)).build(b)
}

/// For each element of `x`, the value of the last key that equals it, or else `default`. The keys
/// are floats if `x` is.
pub fn look_up(
    b: &mut Builder,
    x: Value,
    keys: &Array,
    values: &Array,
    default: Scalar,
) -> Result<Value> {
    let entries = keys.iter().zip(values.iter());
    let rounded =
        |number: Scalar| if b.dtype(x).is_float() { number.cast(b.dtype(x)) } else { number };
    let mut table = BTreeMap::new();
    table.extend(entries.map(|(own, value)| (key(rounded(own)), value)));
    let (sought, sorted) = (keys_of(b, x)?, Vec::from_iter(table.keys().copied()));
    if sorted.len() <= COMPARED_KEYS {
        return table.iter().try_fold(b.full(default, &b.shape(x))?, |other, (&own, &value)| {
            let (own, value) = (
                b.constant(Array::scalar(Scalar::from_i64(DType::I64, own)))?,
                b.constant(Array::scalar(value))?,
            );
            of(sought).eq(own).select(value, other).build(b)
        });
    }
    let (first, last) = (sorted[0], sorted[sorted.len() - 1]);
    let is_dense = last.abs_diff(first) < SPREAD * sorted.len() as u64;
    // The entry after the last is the default.
    let (mut entries, places) = if is_dense {
        let [low, high] =
            [first, last].map(|it| b.constant(Array::scalar(Scalar::from_i64(DType::I64, it))));
        let (low, high, entries) =
            (low?, high?, (first..=last).map(|own| table.get(&own).copied().unwrap_or(default)));
        (
            Vec::from_iter(entries),
            (of(sought).ge(low) & of(sought).le(high)).select(of(sought) - low, -1),
        )
    } else {
        let (row, sought) = (b.constant(Array::vector(sorted))?, b.unsqueeze(sought, 0)?);
        let rows = b.unsqueeze(row, 0)?;
        let at = (of(b.search_sorted(rows, sought)?) - 1).max(0).build(b)?;
        let at = of(b.gather(row, &[at])?).eq(sought).select(at, -1).build(b)?;
        (table.into_values().collect(), of(b.squeeze(at, 0)?))
    };
    entries.push(default);
    let entries =
        b.constant(Array::from_fn(default.dtype(), vec![entries.len()], |at| entries[at]))?;
    places.build(b).and_then(|places| b.gather(entries, &[places]))
}
