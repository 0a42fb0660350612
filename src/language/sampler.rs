//! Drawing a token from its logits.

use tensorkiln_ir::ensure;

use super::Sampling;
use crate::{Error, Result};

pub(super) struct Sampler {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    state: u64,
    /// Each candidate's logit, with its token.
    candidates: Vec<(f32, u32)>,
}

impl Sampler {
    pub(super) fn new(settings: &Sampling) -> Result<Self> {
        let temperature = settings.temperature.unwrap_or(0.7);
        let (top_p, min_p) = (settings.top_p.unwrap_or(0.95), settings.min_p.unwrap_or(0.0));
        let usable = temperature >= 0.0 && temperature.is_finite();
        ensure!(usable, "the temperature must be finite and at least 0, not {temperature}");
        for (name, share) in [("top p", top_p), ("min p", min_p)] {
            ensure!((0.0..=1.0).contains(&share), "{name} must be between 0 and 1, not {share}");
        }
        let state = settings.seed.map_or_else(getrandom::u64, Ok);
        let state = state.map_err(|cause| Error::new(cause).at("cannot get a random seed"))?;
        let top_k = settings.top_k.unwrap_or(40);
        Ok(Self { temperature, top_k, top_p, min_p, state, candidates: Vec::new() })
    }

    /// SplitMix64, as a number in `0..1`. It is spelled out so that a seed keeps its meaning.
    fn uniform(&mut self) -> f64 {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ self.state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) >> 11) as f64 / (1u64 << 53) as f64
    }

    pub(super) fn choose(&mut self, logits: &[f32]) -> Result<u32> {
        let Self { temperature, top_k, top_p, min_p, .. } = *self;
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
        let floor = peak + temperature * min_p.ln();
        let last = last.min(self.candidates.partition_point(|&(logit, _)| logit >= floor) - 1);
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
        ensure!(!candidates.is_empty(), "every token is forbidden, or has no finite logit");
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
            (all.clone().min_p(0.6), [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]),
            (all.clone().min_p(1.0), [0.0, 1.0, 0.0, 0.0]),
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
