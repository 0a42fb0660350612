//! Rotary position embeddings: each head's two halves turn by an angle that grows with position.

use std::f64::consts::TAU;

use tensorkiln_ir::{Array, DType, Dim, Result, Scalar, Value, ensure};
use tensorkiln_ops::Builder;

use super::checkpoint::ROPE_DIVISORS;
use super::{Checkpoint, Hyperparameters, RopeScaling, Storage};

/// The cosines and the sines of the angles at `positions`, each `[tokens, head_dim / 2]`.
pub(super) fn tables(
    b: &mut Builder,
    model: &Hyperparameters,
    checkpoint: Option<&Checkpoint>,
    positions: Value,
    dtype: DType,
) -> Result<[Value; 2]> {
    let (mut frequencies, magnitude) = frequencies(model);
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
fn frequencies(model: &Hyperparameters) -> (Vec<f64>, f64) {
    let (size, theta) = (model.head_dim as f64, model.rope_theta);
    let frequency = |pair: usize| {
        let plain = theta.powf(-2.0 * pair as f64 / size);
        // Slow pairs are slowed by the whole factor, fast ones not at all, and others in part.
        let (factor, slowed) = match model.rope_scaling {
            None => (1.0, 0.0),
            Some(RopeScaling::Linear { factor, .. }) => (factor, 1.0),
            Some(RopeScaling::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                original_max_position_embeddings: context,
            }) => {
                let turns = context as f64 * plain / TAU;
                (factor, (high - turns) / (high - low).max(f64::MIN_POSITIVE))
            }
            Some(RopeScaling::Yarn {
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
    let magnitude = match model.rope_scaling {
        Some(RopeScaling::Yarn { factor, attention_factor, .. }) => {
            attention_factor.unwrap_or(yarn_magnitude(factor, 1.0))
        }
        Some(RopeScaling::Linear { attention_factor: Some(magnitude), .. }) => magnitude,
        _ => 1.0,
    };
    ((0..model.head_dim / 2).map(frequency).collect(), magnitude)
}

/// YaRN's factor on the rotated values, for a context that is `factor` times as long.
pub(super) fn yarn_magnitude(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

/// Turns each head of `x`, `[tokens, heads * head_dim]`.
pub(super) fn rotate(b: &mut Builder, x: Value, [cos, sin]: [Value; 2]) -> Result<Value> {
    let (shape, half) = (b.shape(x), b.size(cos, 1)?);
    let heads = shape[1].floor_div(&half * 2);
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
