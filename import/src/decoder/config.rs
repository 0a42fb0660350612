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
    /// Each frequency has a divisor: the long one if the context is longer than the original.
    Longrope {
        short_factor: Vec<f64>,
        long_factor: Vec<f64>,
        original_max_position_embeddings: usize,
        attention_factor: f64,
    },
}

/// The rotation of the layers that have a sliding window, where it is not that of the others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct LocalRope {
    pub theta: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scaling: Option<RopeScaling>,
}

/// Constants that Llama does without. They are our additions to a node list's config.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Additions {
    /// How many of a head's first values are rotated, if not all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rotary_dim: Option<usize>,
    /// It fills the buffers `local_rope_cos_cache` and `local_rope_sin_cache`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub local_rope: Option<LocalRope>,
    /// Multiplies the embeddings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub embedding_scale: Option<f64>,
    /// Multiplies attention's scores, in place of one over the root of a head's size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attention_scale: Option<f64>,
    /// Logits become `cap * tanh(logit / cap)`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub logit_softcap: Option<f64>,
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
    /// Whether the results of attention and of the MLP are normalized before they are added.
    pub post_norms: bool,
    /// Whether the MLP's gate is GELU, in its tanh form, rather than SiLU.
    pub gelu: bool,
    /// For each layer, how many of the last tokens it attends to, if not all.
    pub windows: Vec<Option<usize>>,
    pub additions: Additions,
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
        matches!(name, "llama" | "mistral" | "qwen2" | "qwen3" | "gemma3" | "phi3"),
        Unsupported,
        "the architecture {name:?} is not supported: llama, mistral, qwen2, qwen3, gemma3 and \
         phi3 are"
    );
    Ok(())
}

/// `window` for each of the `layers` that `slides`.
pub(super) fn windows(
    layers: usize,
    window: Option<usize>,
    slides: impl Fn(usize) -> bool,
) -> Vec<Option<usize>> {
    (0..layers.min(MAX_LAYERS)).map(|layer| window.filter(|_| slides(layer))).collect()
}

impl RopeScaling {
    fn check(&self, pairs: usize) -> Result<()> {
        let factors = match self {
            Self::Linear { factor, .. }
            | Self::Llama3 { factor, .. }
            | Self::Yarn { factor, .. } => {
                vec![*factor]
            }
            Self::Longrope { short_factor, long_factor, .. } => {
                let fits = short_factor.len() == pairs && long_factor.len() == pairs;
                ensure!(fits, "longrope needs {pairs} short factors and as many long ones");
                [&short_factor[..], long_factor].concat()
            }
        };
        for factor in factors {
            ensure!(factor > 0.0, "the rope scaling factor, {factor}, is not positive");
        }
        Ok(())
    }
}

impl Hyperparameters {
    /// How many of a head's first values are rotated.
    pub(super) fn rotary_dim(&self) -> usize {
        self.additions.rotary_dim.unwrap_or(self.head_dim)
    }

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
        let rotated = self.rotary_dim();
        ensure!(
            rotated.is_multiple_of(2) && (2..=head_dim).contains(&rotated),
            "{rotated} of a head's {head_dim} values cannot be rotated in pairs"
        );
        ensure!(epsilon >= 0.0, "the norm's epsilon, {epsilon}, is negative");
        ensure!(rope_theta >= 0.0, "rope_theta, {rope_theta}, is negative");
        for window in self.windows.iter().flatten() {
            ensure!(*window > 0, "a sliding window of 0 tokens sees nothing");
        }
        let Additions { local_rope, embedding_scale, attention_scale, logit_softcap, .. } =
            &self.additions;
        for (name, value) in [
            ("local rope's theta", local_rope.as_ref().map(|rope| rope.theta)),
            ("scale of the embeddings", *embedding_scale),
            ("scale of attention", *attention_scale),
            ("cap on the logits", *logit_softcap),
        ] {
            let value = value.unwrap_or(1.0);
            ensure!(
                value > 0.0 && value.is_finite(),
                "the {name}, {value}, is not above 0 and finite"
            );
        }
        let local = local_rope.iter().flat_map(|rope| &rope.scaling);
        self.rope_scaling.iter().chain(local).try_for_each(|scaling| scaling.check(rotated / 2))
    }
}

impl NodeList {
    /// What the list says of the model.
    pub fn hyperparameters(&self) -> Result<Hyperparameters> {
        let config = &self.config;
        let mut windows = windows(config.num_layers, None, |_| false);
        for node in self.nodes.iter().filter(|node| node.window.is_some()) {
            windows.get_mut(usize::from(node.layer)).into_iter().for_each(|it| *it = node.window);
        }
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
            post_norms: self.buffer("post_attn_gamma").is_ok(),
            gelu: self.nodes.iter().any(|node| node.op == "geglu"),
            windows,
            additions: config.additions.clone(),
        })
    }
}
