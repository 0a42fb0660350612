//! Rotary position embeddings: each head's two halves turn by an angle that grows with position.

use std::f64::consts::TAU;

use tensorkiln_ir::{Array, DType, Dim, Result, Scalar, Value, ensure};
use tensorkiln_ops::Builder;

use super::names::ROPE_DIVISORS;
use super::{Checkpoint, RopeScaling, Storage};

/// How one set of rotary tables is made.
pub(super) struct Rotation<'a> {
    /// The values of a head that turn.
    pub(super) size: usize,
    pub(super) theta: f64,
    pub(super) scaling: Option<&'a RopeScaling>,
    /// The most tokens that it will be used for.
    pub(super) context: usize,
}

/// The cosines and the sines of the angles at `positions`, each `[tokens, size / 2]`.
pub(super) fn tables(
    b: &mut Builder,
    rotation: &Rotation<'_>,
    checkpoint: Option<&Checkpoint>,
    positions: Value,
    dtype: DType,
) -> Result<[Value; 2]> {
    let (mut frequencies, magnitude) = frequencies(rotation);
    if let Some(divisors) = checkpoint.and_then(|checkpoint| checkpoint.tensor(ROPE_DIVISORS)) {
        let count = frequencies.len();
        let fits = divisors.shape == [count] && matches!(divisors.storage, Storage::Plain(_));
        ensure!(fits, "tensor {ROPE_DIVISORS:?} is not a vector of {count} floats");
        for (frequency, divisor) in frequencies.iter_mut().zip(divisors.array()?.iter()) {
            *frequency /= divisor.to_f64();
        }
    }
    let frequency = |pair: usize| Scalar::from_f64(dtype, frequencies[pair]);
    let frequencies = b.constant(Array::from_fn(dtype, vec![frequencies.len()], frequency))?;
    let positions = b.cast(positions, dtype)?;
    let positions = b.unsqueeze(positions, 1)?;
    let angles = b.mul(positions, frequencies)?;
    let (cos, sin) = (b.cos(angles)?, b.sin(angles)?);
    if magnitude == 1.0 {
        Ok([cos, sin])
    } else {
        Ok([b.mul(cos, magnitude)?, b.mul(sin, magnitude)?])
    }
}

/// Each pair's angle for one position, and the factor on the result.
fn frequencies(rotation: &Rotation<'_>) -> (Vec<f64>, f64) {
    let (size, theta) = (rotation.size as f64, rotation.theta);
    let frequency = |pair: usize| {
        let plain = theta.powf(-2.0 * pair as f64 / size);
        // Slow pairs are slowed by the whole factor, fast ones not at all, and others in part.
        let (factor, slowed) = match rotation.scaling {
            None => (1.0, 0.0),
            Some(RopeScaling::Longrope {
                short_factor: short,
                long_factor: long,
                original_max_position_embeddings: original,
                ..
            }) => (if rotation.context > *original { long[pair] } else { short[pair] }, 1.0),
            Some(&RopeScaling::Linear { factor, .. }) => (factor, 1.0),
            Some(&RopeScaling::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                original_max_position_embeddings: context,
            }) => {
                let turns = context as f64 * plain / TAU;
                (factor, (high - turns) / (high - low).max(f64::MIN_POSITIVE))
            }
            Some(&RopeScaling::Yarn {
                factor,
                original_max_position_embeddings: context,
                beta_fast,
                beta_slow,
                truncate,
                ..
            }) => {
                let pair_with = |turns: f64| size / 2.0 * (context as f64 / TAU / turns).log(theta);
                let mut first = pair_with(beta_fast.unwrap_or(32.0));
                let mut last = pair_with(beta_slow.unwrap_or(1.0));
                if truncate != Some(false) {
                    (first, last) = (first.floor(), last.ceil());
                }
                let (first, last) = (first.max(0.0), last.min(size - 1.0));
                (factor, (pair as f64 - first) / if last == first { 1e-3 } else { last - first })
            }
        };
        let slowed = slowed.clamp(0.0, 1.0);
        plain * (1.0 - slowed + slowed / factor)
    };
    let magnitude = match rotation.scaling {
        Some(&RopeScaling::Yarn { factor, attention_factor, .. }) => {
            attention_factor.unwrap_or(yarn_magnitude(factor, 1.0))
        }
        Some(
            &RopeScaling::Linear { attention_factor: Some(magnitude), .. }
            | &RopeScaling::Longrope { attention_factor: magnitude, .. },
        ) => magnitude,
        _ => 1.0,
    };
    ((0..rotation.size / 2).map(frequency).collect(), magnitude)
}

/// YaRN's factor on the rotated values, for a context that is `factor` times as long.
pub(super) fn yarn_magnitude(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

/// Turns the start of each head of `x`, `[tokens, heads * head_dim]`, as far as the tables reach.
pub(super) fn rotate(
    b: &mut Builder,
    x: Value,
    head_dim: usize,
    tables: [Value; 2],
) -> Result<Value> {
    let (shape, size) = (b.shape(x), b.size(tables[0], 1)? * 2);
    if size == head_dim as i64 {
        return rotate_whole(b, x, tables);
    }
    let heads = b.reshape(x, &[shape[0].clone(), shape[1].floor_div(head_dim), head_dim.into()])?;
    let start = b.narrow(heads, 2, 0, &size)?;
    let rest = b.narrow(heads, 2, &size, Dim::from(head_dim) - &size)?;
    let start = rotate_whole(b, start, tables)?;
    b.concat(&[start, rest], 2).and_then(|heads| b.reshape(heads, &shape))
}

fn rotate_whole(b: &mut Builder, x: Value, [cos, sin]: [Value; 2]) -> Result<Value> {
    let (shape, half) = (b.shape(x), b.size(cos, 1)?);
    let heads = Dim::product(&shape[1..]).floor_div(&half * 2);
    let halves = b.reshape(x, &[shape[0].clone(), heads, 2.into(), half.clone()])?;
    let for_each_head = [shape[0].clone(), Dim::ONE, Dim::ONE, half];
    let (cos, sin) = (b.reshape(cos, &for_each_head)?, b.reshape(sin, &for_each_head)?);
    let sign = |half: usize| Scalar::from_f64(b.dtype(x), [-1.0, 1.0][half]);
    let signs = b.constant(Array::from_fn(b.dtype(x), vec![2, 1], sign))?;
    let (swapped, sin) = (b.flip(halves, 2)?, b.mul(sin, signs)?);
    let (kept, crossed) = (b.mul(halves, cos)?, b.mul(swapped, sin)?);
    let turned = b.add(kept, crossed)?;
    b.reshape(turned, &shape)
}
