//! When an output counts as equal to a recorded one.

use std::path::Path;

use crate::{Error, Result};
use tensorkiln_import::decoder::read_json;
use tensorkiln_ir::{Array, DType, ensure};

/// How close floats must be. A case's `data.json` may give each number.
#[derive(Default)]
pub struct Tolerance {
    relative: Option<f64>,
    absolute: Option<f64>,
    /// If given, outputs are compared as whole vectors.
    cosine: Option<f64>,
}

impl Tolerance {
    pub fn of(case: &Path) -> Result<Self> {
        let path = case.join("data.json");
        if !path.exists() {
            return Ok(Self::default());
        }
        let json = read_json(&path)?;
        let read = || -> Result<Self> {
            ensure!(json.is_object(), "it is not a JSON object");
            let number = |key: &str| -> Result<_> {
                let (value, number) = (&json[key], json[key].as_f64().filter(|&it| it >= 0.0));
                ensure!(
                    value.is_null() || number.is_some(),
                    "{key} is {value}, not a number of at least 0"
                );
                Ok(number)
            };
            Ok(Self {
                relative: number("rtol")?,
                absolute: number("atol")?,
                cosine: number("cosine")?,
            })
        };
        read().map_err(|error| Error::new(format!("{}: {error}", path.display())))
    }

    /// How `got` differs from `wanted`, if it does.
    pub fn difference(&self, got: &Array, wanted: &Array) -> Option<String> {
        if got.ty() != wanted.ty() {
            return Some(format!("is {}, not {}", got.ty(), wanted.ty()));
        }
        let (dtype, pairs) = (wanted.dtype(), || got.iter().zip(wanted.iter()));
        let typical = if dtype.is_float() { typical_size(wanted) } else { 0.0 };
        if let Some(least) = self.cosine.filter(|_| dtype.is_float()) {
            // Masked places that agree would outweigh all others.
            let is_masked = |&(x, y): &(f64, f64)| {
                (x == y && y.abs() > 100.0 * typical.max(1.0)) || (x.is_nan() && y.is_nan())
            };
            let rest =
                || pairs().map(|(a, b)| (a.to_f64(), b.to_f64())).filter(|it| !is_masked(it));
            let sum = |term: fn((f64, f64)) -> f64| rest().map(term).sum::<f64>();
            let (own, other) = (sum(|(x, _)| x * x).sqrt(), sum(|(_, y)| y * y).sqrt());
            let (cosine, ratio) = (sum(|(x, y)| x * y) / (own * other), own / other);
            let is_near = cosine >= least && (ratio - 1.0).abs() <= 0.05;
            return (!is_near && rest().any(|(x, y)| x != y)).then(|| {
                format!("has cosine similarity {cosine:.4}, and {ratio:.2} times the length")
            });
        }
        let two_steps = match dtype {
            DType::F16 => 2f64.powi(-9),
            DType::BF16 => 2f64.powi(-6),
            _ => 0.0,
        };
        let (relative, absolute) =
            (self.relative.unwrap_or(1e-3).max(two_steps), self.absolute.unwrap_or(1e-4 * typical));
        let mut wrong = pairs().enumerate().filter(|&(_, (a, b))| {
            let (x, y) = (a.to_f64(), b.to_f64());
            let is_close = y.is_finite() && (x - y).abs() <= absolute + relative * y.abs();
            !(a == b || (dtype.is_float() && (is_close || (x.is_nan() && y.is_nan()))))
        });
        let (position, (a, b)) = wrong.next()?;
        Some(format!(
            "at {position} is {a}, not {b} ({} of {} differ)",
            1 + wrong.count(),
            wanted.len()
        ))
    }
}

/// The size of the values, as the measure of their rounding errors: their root mean square.
///
/// But a few huge values, such as masked logits, must not excuse errors in the others. So above 1
/// it is at most ten times the lowest tenth of the distinct magnitudes, which for normally
/// distributed values is no limit.
fn typical_size(values: &Array) -> f64 {
    let sizes = values.iter().map(|value| value.to_f64().abs()).filter(|size| size.is_finite());
    let mut sizes = Vec::from_iter(sizes);
    let mean = sizes.iter().copied().fold(0.0, f64::hypot) / (sizes.len().max(1) as f64).sqrt();
    if mean <= 1.0 {
        return mean;
    }
    sizes.sort_unstable_by(f64::total_cmp);
    sizes.dedup();
    mean.min(10.0 * sizes[sizes.len() / 10]).max(1.0)
}
