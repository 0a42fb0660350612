//! A decoder's hyperparameters, and what their readers share.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tensorkiln_ir::{Error, Result, ensure};

use super::NodeList;

/// Far above any real model's, and low enough that no product of two overflows.
const MAX_SIZE: usize = 1 << 28;
/// As many as a node's 16-bit `layer` can tell apart.
const MAX_LAYERS: usize = 1 << 16;
/// The table of rotary frequencies is made before any weight has been checked against this size.
const MAX_HEAD: usize = 1 << 16;

/// How rotary frequencies are stretched for a longer context. The fields are Hugging Face's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum RopeScaling {
    Linear {
        factor: f64,
        /// Only a GGUF file has one here.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        attention_factor: Option<f64>,
    },
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        original_max_position_embeddings: usize,
    },
    Yarn {
        factor: f64,
        original_max_position_embeddings: usize,
        beta_fast: Option<f64>,
        beta_slow: Option<f64>,
        attention_factor: Option<f64>,
        truncate: Option<bool>,
    },
}

/// The sizes and constants of a Llama-like decoder.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Hyperparameters {
    pub layers: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocabulary: usize,
    pub context: usize,
    pub epsilon: f64,
    pub rope_theta: f64,
    pub rope_scaling: Option<RopeScaling>,
    /// Whether the head is the embedding table.
    pub tied: bool,
    /// Whether each head of queries and keys is normalized.
    pub qk_norm: bool,
}

/// Typed reads of keys, where null is the same as absent.
pub(super) struct Keys<'a>(pub(super) &'a dyn Fn(&str) -> (String, Option<&'a Value>));

impl Keys<'_> {
    pub(super) fn optional<T: serde::de::DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let (name, value) = self.0(key);
        let value = value.filter(|value| !value.is_null());
        value.map(T::deserialize).transpose().map_err(|cause| Error::new(cause).at(name))
    }

    pub(super) fn required<T: serde::de::DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| Error::new(format!("{} is missing", self.0(key).0)))
    }
}

pub(super) fn check_architecture(name: &str) -> Result<()> {
    ensure!(
        matches!(name, "llama" | "mistral" | "qwen2" | "qwen3"),
        "the architecture {name:?} is not supported: llama, mistral, qwen2 and qwen3 are"
    );
    Ok(())
}

impl Hyperparameters {
    pub(super) fn check(&self) -> Result<()> {
        for (name, size, limit) in [
            ("number of layers", self.layers, MAX_LAYERS),
            ("hidden size", self.hidden, MAX_SIZE),
            ("intermediate size", self.intermediate, MAX_SIZE),
            ("number of heads", self.heads, MAX_SIZE),
            ("number of key-value heads", self.kv_heads, MAX_SIZE),
            ("size of a head", self.head_dim, MAX_HEAD),
            ("size of the vocabulary", self.vocabulary, MAX_SIZE),
            ("length of the context", self.context, MAX_SIZE),
        ] {
            ensure!((1..=limit).contains(&size), "the {name} is {size}; it must be 1 to {limit}");
        }
        let Self { heads, kv_heads, head_dim, epsilon, rope_theta, .. } = *self;
        ensure!(heads % kv_heads == 0, "{heads} heads cannot share {kv_heads} key-value heads");
        ensure!(head_dim % 2 == 0, "a head of {head_dim} values cannot be rotated in pairs");
        ensure!(epsilon >= 0.0, "the norm's epsilon, {epsilon}, is negative");
        ensure!(rope_theta >= 0.0, "rope_theta, {rope_theta}, is negative");
        if let Some(
            RopeScaling::Linear { factor, .. }
            | RopeScaling::Llama3 { factor, .. }
            | RopeScaling::Yarn { factor, .. },
        ) = self.rope_scaling
        {
            ensure!(factor > 0.0, "the rope scaling factor, {factor}, is not positive");
        }
        Ok(())
    }
}

impl NodeList {
    /// What the list says of the model.
    pub fn hyperparameters(&self) -> Result<Hyperparameters> {
        let config = &self.config;
        Ok(Hyperparameters {
            layers: config.num_layers,
            hidden: config.hidden_size,
            intermediate: config.intermediate_size,
            heads: config.num_attention_heads,
            kv_heads: config.num_kv_heads,
            head_dim: self.dimension("head_dim")?,
            vocabulary: config.vocab_size,
            context: config.context_window,
            epsilon: config.rms_norm_eps.as_f64().unwrap_or(f64::NAN),
            rope_theta: config.rope_theta.as_f64().unwrap_or(f64::NAN),
            rope_scaling: config.rope_scaling.clone(),
            tied: self.buffer("lm_head_weight").is_ok_and(|head| head.alias_of.is_some()),
            qk_norm: self.nodes.iter().any(|node| node.op == "qk_norm"),
        })
    }
}
