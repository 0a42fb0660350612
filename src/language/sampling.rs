//! Choosing the next token from its logits.

use tensorkiln_ir::ensure;

use crate::{Error, Result};

/// How tokens are chosen, and when they end.
///
/// Logits are divided by the temperature, cut to the top k and then to the top p, and drawn from.
/// The draws differ each time, unless there is a [seed](Sampling::seed).
///
/// ```
/// use tensorkiln::language::Sampling;
///
/// let greedy = Sampling::new().temperature(0.0).max_tokens(32);
/// let varied = Sampling::new().temperature(1.0).top_k(0).top_p(0.9).seed(7);
/// assert_ne!(greedy, varied);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Sampling {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    seed: Option<u64>,
    pub(super) repetition_penalty: Option<f32>,
    pub(super) max_tokens: usize,
    pub(super) stops: Vec<u32>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.7,
            top_k: 40,
            top_p: 0.95,
            seed: None,
            repetition_penalty: None,
            max_tokens: usize::MAX,
            stops: Vec::new(),
        }
    }
}

impl Sampling {
    /// Temperature 0.7, top k 40, top p 0.95 and no seed, until a stop token or the context's end.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the temperature. At 0 the likeliest token is always taken.
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Draws from this many of the likeliest tokens, or for 0 from all.
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Draws from the fewest of the likeliest tokens whose probabilities add up to `top_p`.
    pub fn top_p(self, top_p: f32) -> Self {
        Self { top_p, ..self }
    }

    /// Seeds the draws, so that equal settings give equal tokens.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Makes tokens that are in the context less likely: their logits are divided by this, or
    /// multiplied if negative. The default is the model's own, or else 1, which does nothing.
    pub fn repetition_penalty(self, penalty: f32) -> Self {
        Self { repetition_penalty: Some(penalty), ..self }
    }

    /// Ends after this many tokens.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Ends at this token, as well as at the model's own stop tokens.
    pub fn stop_token(mut self, id: u32) -> Self {
        self.stops.push(id);
        self
    }
}

pub(super) struct Sampler {
    settings: Sampling,
    state: u64,
    /// Each candidate's logit, and later its weight, with its token.
    candidates: Vec<(f32, u32)>,
}

impl Sampler {
    pub(super) fn new(settings: &Sampling) -> Result<Self> {
        let &Sampling { temperature, top_p, seed, .. } = settings;
        let usable = temperature >= 0.0 && temperature.is_finite();
        ensure!(usable, "the temperature must be finite and at least 0, not {temperature}");
        ensure!((0.0..=1.0).contains(&top_p), "top p must be between 0 and 1, not {top_p}");
        let state = seed.map_or_else(getrandom::u64, Ok);
        let state = state.map_err(|cause| Error::new(cause).at("cannot get a random seed"))?;
        Ok(Self { settings: settings.clone(), state, candidates: Vec::new() })
    }

    /// SplitMix64, as a number in `0..1`. It is spelled out so that a seed keeps its meaning.
    fn uniform(&mut self) -> f64 {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ self.state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) >> 11) as f64 / (1u64 << 53) as f64
    }

    pub(super) fn choose(&mut self, logits: &[f32]) -> Result<u32> {
        let Sampling { temperature, top_k, top_p, .. } = self.settings;
        let count = match top_k {
            _ if temperature == 0.0 => 1,
            0 => logits.len(),
            _ => top_k.min(logits.len()),
        };
        self.find_likeliest(logits, count)?;
        let (draw, peak) = (self.uniform(), self.candidates[0].0);
        if count == 1 {
            return Ok(self.candidates[0].1);
        }
        let running = self.candidates.iter().scan(0.0, |sum, (logit, _)| {
            *sum += f64::from((logit - peak) / temperature).exp();
            Some(*sum)
        });
        let sums: Vec<f64> = running.collect();
        let last = sums.partition_point(|&sum| sum < f64::from(top_p) * sums[sums.len() - 1]);
        Ok(self.candidates[sums[..last].partition_point(|&sum| sum <= draw * sums[last])].1)
    }

    /// Leaves the `count` greatest logits as the candidates, in falling order.
    fn find_likeliest(&mut self, logits: &[f32], count: usize) -> Result<()> {
        let falling = |a: &(f32, u32), b: &(f32, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        let (candidates, mut floor) = (&mut self.candidates, f32::NEG_INFINITY);
        candidates.clear();
        for (&logit, id) in logits.iter().zip(0..) {
            // Nearly all logits fall below those kept so far, and cost this one comparison.
            if logit <= floor {
                continue;
            }
            ensure!(logit.is_finite(), "the model gave token {id} a logit of {logit}");
            candidates.push((logit, id));
            if candidates.len() == 2 * count {
                floor = candidates.select_nth_unstable_by(count - 1, falling).1.0;
                candidates.truncate(count);
            }
        }
        ensure!(!candidates.is_empty(), "the model gave no token a finite logit");
        candidates.sort_unstable_by(falling);
        candidates.truncate(count);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often each of four tokens, with probabilities 0.1 to 0.4, is drawn.
    fn shares(settings: Sampling) -> [f32; 4] {
        let (mut sampler, mut shares) = (Sampler::new(&settings).unwrap(), [0.0; 4]);
        for _ in 0..4000 {
            shares[sampler.choose(&[0.1f32, 0.4, 0.2, 0.3].map(f32::ln)).unwrap() as usize] +=
                0.00025;
        }
        shares
    }

    #[test]
    fn draws_follow_the_cut_distribution() {
        let all = Sampling::new().temperature(1.0).top_k(0).top_p(1.0).seed(0);
        for (settings, want) in [
            (all.clone(), [0.1, 0.4, 0.2, 0.3]),
            (all.clone().temperature(0.5), [1.0, 16.0, 4.0, 9.0].map(|x| x / 30.0)),
            (all.clone().temperature(0.0), [0.0, 1.0, 0.0, 0.0]),
            (all.clone().top_k(2), [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]),
            (all.clone().top_p(0.8), [0.0, 4.0 / 9.0, 2.0 / 9.0, 3.0 / 9.0]),
            (all.top_p(0.0), [0.0, 1.0, 0.0, 0.0]),
        ] {
            let got = shares(settings);
            let close = |(got, want): (&f32, f32)| (got - want).abs() <= 0.03f32.min(want);
            assert!(got.iter().zip(want).all(close), "{got:?} is not {want:?}");
        }
    }

    #[test]
    fn bad_settings_and_logits_are_refused() {
        assert!(Sampler::new(&Sampling::new().temperature(f32::NAN)).is_err());
        assert!(Sampler::new(&Sampling::new().top_p(1.5)).is_err());
        let error = Sampler::new(&Sampling::new()).unwrap().choose(&[0.0, f32::NAN]).unwrap_err();
        assert_eq!(error.to_string(), "the model gave token 1 a logit of NaN");
    }
}
