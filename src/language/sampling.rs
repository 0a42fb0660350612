//! The settings that say how tokens are chosen, and when they end.

use std::fmt;
use std::sync::Arc;

/// How tokens are chosen, and when they end.
///
/// Logits go through the bias, the penalties, the hook and the JSON schema. They are then divided
/// by the temperature, cut to the top k, the top p and the min p, and drawn from. The draws differ
/// each time, unless there is a [seed](Sampling::seed).
///
/// What is not set here comes from the model's `generation_config.json`, or its GGUF keys. Failing
/// that, the temperature is 0.7, top k is 40, top p is 0.95, and all else is off.
///
/// ```
/// use tensorkiln::language::Sampling;
///
/// let greedy = Sampling::new().temperature(0.0).max_tokens(32).stop_text("\n\n");
/// let varied = Sampling::new().temperature(1.0).top_k(0).min_p(0.05).seed(7);
/// assert_ne!(greedy, varied);
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Sampling {
    pub(super) temperature: Option<f32>,
    pub(super) top_k: Option<usize>,
    pub(super) top_p: Option<f32>,
    pub(super) min_p: Option<f32>,
    pub(super) seed: Option<u64>,
    pub(super) repetition_penalty: Option<f32>,
    pub(super) presence_penalty: Option<f32>,
    pub(super) frequency_penalty: Option<f32>,
    pub(super) biases: Vec<(u32, f32)>,
    pub(super) hook: Option<Hook>,
    #[cfg(feature = "json-schema")]
    pub(super) schema: Option<super::schema::Schema>,
    pub(super) max_tokens: Option<usize>,
    pub(super) stop_tokens: Vec<u32>,
    pub(super) stop_texts: Vec<String>,
}

type HookFunction = dyn Fn(&[u32], &mut [f32]) + Send + Sync;

#[derive(Clone)]
pub(super) struct Hook(pub(super) Arc<HookFunction>);

impl PartialEq for Hook {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Hook")
    }
}

impl Sampling {
    /// The model's own settings, with no seed.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the temperature. At 0 the likeliest token is always taken.
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature: Some(temperature), ..self }
    }

    /// Draws from this many of the likeliest tokens, or for 0 from all.
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k: Some(top_k), ..self }
    }

    /// Draws from the fewest of the likeliest tokens whose probabilities add up to `top_p`.
    pub fn top_p(self, top_p: f32) -> Self {
        Self { top_p: Some(top_p), ..self }
    }

    /// Draws from the tokens that are at least `min_p` times as likely as the likeliest.
    pub fn min_p(self, min_p: f32) -> Self {
        Self { min_p: Some(min_p), ..self }
    }

    /// Seeds the draws, so that equal settings give equal tokens.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Makes tokens that are in the context less likely: their logits are divided by this, or
    /// multiplied if negative. 1 does nothing.
    pub fn repetition_penalty(self, penalty: f32) -> Self {
        Self { repetition_penalty: Some(penalty), ..self }
    }

    /// Subtracts this from the logit of each token that the answer has so far.
    pub fn presence_penalty(self, penalty: f32) -> Self {
        Self { presence_penalty: Some(penalty), ..self }
    }

    /// Subtracts this from a token's logit for each time that the answer has it so far.
    pub fn frequency_penalty(self, penalty: f32) -> Self {
        Self { frequency_penalty: Some(penalty), ..self }
    }

    /// Adds `bias` to a token's logit. Negative infinity forbids the token.
    pub fn logit_bias(mut self, id: u32, bias: f32) -> Self {
        self.biases.push((id, bias));
        self
    }

    /// Calls `hook` before each draw, with the prompt and the answer so far, and with the logits,
    /// which it may change.
    ///
    /// ```
    /// let never_twice = tensorkiln::language::Sampling::new().logits_hook(|tokens, logits| {
    ///     logits[tokens[tokens.len() - 1] as usize] = f32::NEG_INFINITY;
    /// });
    /// ```
    pub fn logits_hook(self, hook: impl Fn(&[u32], &mut [f32]) + Send + Sync + 'static) -> Self {
        Self { hook: Some(Hook(Arc::new(hook))), ..self }
    }

    /// Allows only JSON that fits this JSON schema, and ends when it is complete. A schema that
    /// cannot be enforced is an error. It needs the feature `json-schema`.
    ///
    /// ```
    /// let number = tensorkiln::language::Sampling::new().json_schema(r#"{"type": "integer"}"#)?;
    /// # Ok::<(), tensorkiln::Error>(())
    /// ```
    #[cfg(feature = "json-schema")]
    pub fn json_schema(self, schema: &str) -> crate::Result<Self> {
        Ok(Self { schema: Some(super::schema::Schema::parse(schema)?), ..self })
    }

    /// Ends after this many tokens.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens: Some(max_tokens), ..self }
    }

    /// Ends at this token, as well as at the model's own stop tokens.
    pub fn stop_token(mut self, id: u32) -> Self {
        self.stop_tokens.push(id);
        self
    }

    /// Ends where the answer first has this text, which may span tokens and is no part of it.
    pub fn stop_text(mut self, text: impl Into<String>) -> Self {
        self.stop_texts.push(text.into());
        self
    }

    /// These settings, with `defaults` for those that are not set. Stop strings add up.
    pub(super) fn or(&self, defaults: &Self) -> Self {
        Self {
            temperature: self.temperature.or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            min_p: self.min_p.or(defaults.min_p),
            repetition_penalty: self.repetition_penalty.or(defaults.repetition_penalty),
            presence_penalty: self.presence_penalty.or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(defaults.frequency_penalty),
            max_tokens: self.max_tokens.or(defaults.max_tokens),
            stop_texts: [&self.stop_texts[..], &defaults.stop_texts].concat(),
            ..self.clone()
        }
    }
}
