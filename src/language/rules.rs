//! What changes the logits before a draw: a model's own files, and the settings of an answer.

use std::borrow::Cow;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde_json::{Value, from_value};
use tensorkiln_ir::ensure;

use super::Sampling;
use crate::{Error, Result};

/// Keys of a generation config that would change the tokens, and are not followed.
const UNSUPPORTED: [&str; 4] = [
    "exponential_decay_length_penalty",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "watermarking_config",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Rules {
    pub(super) sampling: Sampling,
    /// What is added to the logit of a token that would complete each run.
    biases: Vec<(Vec<u32>, f32)>,
    /// No run of this many tokens comes twice, unless it is 0.
    no_repeat: usize,
    /// Runs of tokens that are never completed.
    bad_words: Vec<Vec<u32>>,
    suppressed: Vec<u32>,
    suppressed_at_start: Vec<u32>,
    /// Before a stop token: the fewest tokens in all, and the fewest generated.
    min_length: usize,
    min_new_tokens: Option<usize>,
}

impl Rules {
    /// From a GGUF header, which may repeat its model's `generation_config.json`.
    pub(super) fn from_gguf(keys: &BTreeMap<String, Value>, suppressed: Vec<u32>) -> Self {
        let key = |name| keys.get(&format!("general.sampling.{name}"));
        let number = |name| key(name)?.as_f64().map(|it| it as f32);
        let sampling = Sampling {
            temperature: number("temp"),
            top_k: key("top_k").and_then(Value::as_i64).map(|it| it.max(0) as usize),
            top_p: number("top_p"),
            min_p: number("min_p"),
            repetition_penalty: number("penalty_repeat"),
            ..Sampling::new()
        };
        Self { sampling, suppressed, ..Self::default() }
    }

    /// From the contents of a `generation_config.json`.
    pub(super) fn from_config(config: &Value) -> Result<Self> {
        macro_rules! optional {
            ($key:literal) => {
                from_value::<Option<_>>(config[$key].clone())
                    .map_err(|it| Error::new(it).at($key))?
            };
        }
        for key in UNSUPPORTED {
            let is_unset =
                config[key].is_null() || config[key].as_array().is_some_and(Vec::is_empty);
            ensure!(is_unset, Unsupported, "{key} is not supported");
        }
        for key in ["guidance_scale", "encoder_repetition_penalty"] {
            ensure!(
                config[key].as_f64().is_none_or(|it| it == 1.0),
                Unsupported,
                "{key} is not supported"
            );
        }
        let is_greedy = optional!("do_sample") == Some(false);
        let sampling = Sampling {
            temperature: if is_greedy { Some(0.0) } else { optional!("temperature") },
            top_k: optional!("top_k").map(|count: i64| count.max(0) as usize),
            top_p: optional!("top_p"),
            min_p: optional!("min_p"),
            repetition_penalty: optional!("repetition_penalty"),
            presence_penalty: optional!("presence_penalty"),
            frequency_penalty: optional!("frequency_penalty"),
            max_tokens: optional!("max_new_tokens"),
            stop_texts: match config["stop_strings"].as_str() {
                Some(only) => vec![only.to_owned()],
                None => optional!("stop_strings").unwrap_or_default(),
            },
            ..Sampling::new()
        };
        Ok(Self {
            sampling,
            biases: optional!("sequence_bias").unwrap_or_default(),
            no_repeat: optional!("no_repeat_ngram_size").unwrap_or(0),
            bad_words: optional!("bad_words_ids").unwrap_or_default(),
            suppressed: optional!("suppress_tokens").unwrap_or_default(),
            suppressed_at_start: optional!("begin_suppress_tokens").unwrap_or_default(),
            min_length: optional!("min_length").unwrap_or(0),
            min_new_tokens: optional!("min_new_tokens"),
        })
    }

    /// The rules of one answer, whose `sampling` goes before the model's own.
    pub(super) fn with(&self, sampling: &Sampling) -> Result<Self> {
        let (sampling, mut biases) = (sampling.or(&self.sampling), self.biases.clone());
        let penalty = sampling.repetition_penalty.unwrap_or(1.0);
        let usable = penalty > 0.0 && penalty.is_finite();
        ensure!(usable, "the repetition penalty must be finite and above 0, not {penalty}");
        for (name, penalty) in
            [("presence", sampling.presence_penalty), ("frequency", sampling.frequency_penalty)]
        {
            let penalty = penalty.unwrap_or(0.0);
            ensure!(penalty.is_finite(), "the {name} penalty must be finite, not {penalty}");
        }
        for &(id, bias) in &sampling.biases {
            ensure!(bias < f32::INFINITY, "the bias of token {id} cannot be {bias}");
            biases.push((vec![id], bias));
        }
        Ok(Self { sampling, biases, ..self.clone() })
    }

    /// The `logits` that follow `ids`, of which the last `generated` are not the prompt's. They
    /// are copied only if they change.
    pub(super) fn apply<'a>(
        &self,
        logits: &'a [f32],
        ids: &[u32],
        generated: usize,
        stops: &[u32],
    ) -> Cow<'a, [f32]> {
        let (mut logits, sampling) = (Cow::Borrowed(logits), &self.sampling);
        let mut change = |id: u32, rule: &dyn Fn(f32) -> f32| {
            logits.to_mut().get_mut(id as usize).into_iter().for_each(|it| *it = rule(*it));
        };
        // The last token of a run, if it would complete the run.
        let completing = |run: &[u32]| {
            run.split_last().filter(|(_, start)| ids.ends_with(start)).map(|(&last, _)| last)
        };
        for (run, bias) in &self.biases {
            completing(run).into_iter().for_each(|id| change(id, &|logit| logit + bias));
        }
        if let Some(penalty) = sampling.repetition_penalty.filter(|&penalty| penalty != 1.0) {
            for (id, _) in counts(ids) {
                change(id, &|logit| if logit < 0.0 { logit * penalty } else { logit / penalty });
            }
        }
        let penalties = [sampling.presence_penalty, sampling.frequency_penalty];
        let [once, each] = penalties.map(Option::unwrap_or_default);
        if once != 0.0 || each != 0.0 {
            for (id, count) in counts(&ids[ids.len() - generated..]) {
                change(id, &|logit| logit - once - each * count as f32);
            }
        }
        let runs = (self.no_repeat > 0).then(|| ids.windows(self.no_repeat)).into_iter().flatten();
        let words =
            self.bad_words.iter().filter(|word| !matches!(word[..], [id] if stops.contains(&id)));
        let is_short =
            self.min_new_tokens.map_or(ids.len() < self.min_length, |min| generated < min);
        let suppressed = (self.suppressed.iter())
            .chain(self.suppressed_at_start.iter().filter(|_| generated == 0))
            .chain(stops.iter().filter(|_| is_short));
        let repeats = runs.chain(words.map(Vec::as_slice)).filter_map(completing);
        repeats.chain(suppressed.copied()).for_each(|id| change(id, &|_| f32::NEG_INFINITY));
        if let Some(hook) = &sampling.hook {
            hook.0(ids, logits.to_mut());
        }
        logits
    }
}

/// How often each token occurs.
fn counts(ids: &[u32]) -> FxHashMap<u32, usize> {
    let mut counts = FxHashMap::default();
    ids.iter().for_each(|&id| *counts.entry(id).or_default() += 1);
    counts
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_key_changes_the_logits_as_transformers_does() {
        const NO: f32 = f32::NEG_INFINITY;
        for (config, wanted) in [
            (json!({ "repetition_penalty": 2 }), [2.0, -8.0, 4.0, 4.0]),
            (json!({ "no_repeat_ngram_size": 2 }), [4.0, NO, 4.0, 4.0]),
            (json!({ "bad_words_ids": [[0, 2], [1, 0], [3], []] }), [4.0, -4.0, NO, 4.0]),
            (
                json!({ "suppress_tokens": [2, 9], "begin_suppress_tokens": [0] }),
                [4.0, -4.0, NO, 4.0],
            ),
            (json!({ "sequence_bias": [[[0, 2], 1.5], [[1, 3], 9]] }), [4.0, -4.0, 5.5, 4.0]),
            (json!({ "presence_penalty": 1, "frequency_penalty": 0.5 }), [2.5, -4.0, 4.0, 4.0]),
            (json!({ "min_new_tokens": 2 }), [4.0, -4.0, 4.0, NO]),
            (json!({ "min_length": 3, "stop_strings": null }), [4.0, -4.0, 4.0, 4.0]),
        ] {
            let rules = Rules::from_config(&config).unwrap();
            assert_eq!(
                *rules.apply(&[4.0, -4.0, 4.0, 4.0], &[0, 1, 0], 1, &[3]),
                wanted,
                "{config}"
            );
        }
        assert!(Rules::from_config(&json!({ "forced_eos_token_id": 2 })).is_err());
    }
}
