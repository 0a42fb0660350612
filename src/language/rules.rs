//! What a model's own files say about its next token: which are forbidden, and which are less likely.

use serde_json::{Value, from_value};
use tensorkiln_ir::ensure;

use crate::{Error, Result};

/// Keys of a generation config that would change the tokens, and are not followed.
const UNSUPPORTED: [&str; 6] = [
    "exponential_decay_length_penalty",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "sequence_bias",
    "stop_strings",
    "watermarking_config",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Rules {
    pub(super) repetition_penalty: Option<f32>,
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
    pub(super) fn suppressing(suppressed: Vec<u32>) -> Self {
        Self { suppressed, ..Self::default() }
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
            ensure!(is_unset, "{key} is not supported");
        }
        for key in ["guidance_scale", "encoder_repetition_penalty"] {
            ensure!(config[key].as_f64().is_none_or(|it| it == 1.0), "{key} is not supported");
        }
        Ok(Self {
            repetition_penalty: optional!("repetition_penalty"),
            no_repeat: optional!("no_repeat_ngram_size").unwrap_or(0),
            bad_words: optional!("bad_words_ids").unwrap_or_default(),
            suppressed: optional!("suppress_tokens").unwrap_or_default(),
            suppressed_at_start: optional!("begin_suppress_tokens").unwrap_or_default(),
            min_length: optional!("min_length").unwrap_or(0),
            min_new_tokens: optional!("min_new_tokens"),
        })
    }

    /// The `logits` that follow `ids`, of which the last `generated` are not the prompt's.
    pub(super) fn apply(
        &self,
        logits: &[f32],
        ids: &[u32],
        generated: usize,
        stops: &[u32],
    ) -> Vec<f32> {
        let mut changed = logits.to_vec();
        if let Some(penalty) = self.repetition_penalty {
            for id in ids.iter().map(|&id| id as usize) {
                changed[id] =
                    if logits[id] < 0.0 { logits[id] * penalty } else { logits[id] / penalty };
            }
        }
        let runs = (self.no_repeat > 0).then(|| ids.windows(self.no_repeat)).into_iter().flatten();
        let words =
            self.bad_words.iter().filter(|word| !matches!(word[..], [id] if stops.contains(&id)));
        let completing = runs.chain(words.map(Vec::as_slice)).filter_map(|run| {
            run.split_last().filter(|(_, start)| ids.ends_with(start)).map(|(last, _)| last)
        });
        let is_short =
            self.min_new_tokens.map_or(ids.len() < self.min_length, |min| generated < min);
        let forbidden = completing
            .chain(&self.suppressed)
            .chain(self.suppressed_at_start.iter().filter(|_| generated == 0))
            .chain(stops.iter().filter(|_| is_short));
        for &id in forbidden {
            if let Some(logit) = changed.get_mut(id as usize) {
                *logit = f32::NEG_INFINITY;
            }
        }
        changed
    }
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
            (json!({ "min_new_tokens": 2 }), [4.0, -4.0, 4.0, NO]),
            (json!({ "min_length": 3, "stop_strings": null }), [4.0, -4.0, 4.0, 4.0]),
        ] {
            let rules = Rules::from_config(&config).unwrap();
            assert_eq!(
                rules.apply(&[4.0, -4.0, 4.0, 4.0], &[0, 1, 0], 1, &[3]),
                wanted,
                "{config}"
            );
        }
        assert!(Rules::from_config(&json!({ "stop_strings": ["x"] })).is_err());
    }
}
