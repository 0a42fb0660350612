//! A decoder's hyperparameters, from a Hugging Face `config.json`, a GGUF header or a node list.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tensorkiln_ir::{Error, Result, bail, ensure};

use super::NodeList;
use super::gguf::Gguf;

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
struct Keys<'a>(&'a dyn Fn(&str) -> (String, Option<&'a Value>));

impl Keys<'_> {
    fn optional<T: serde::de::DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let (name, value) = self.0(key);
        let value = value.filter(|value| !value.is_null());
        value.map(T::deserialize).transpose().map_err(|cause| Error::new(cause).at(name))
    }

    fn required<T: serde::de::DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| Error::new(format!("{} is missing", self.0(key).0)))
    }
}

fn check_architecture(name: &str) -> Result<()> {
    ensure!(
        matches!(name, "llama" | "mistral" | "qwen2" | "qwen3"),
        "the architecture {name:?} is not supported: llama, mistral, qwen2 and qwen3 are"
    );
    Ok(())
}

impl Hyperparameters {
    /// From the contents of a `config.json`.
    pub fn from_config(config: &Value) -> Result<Self> {
        let lookup = |key: &str| (key.to_owned(), config.get(key));
        let keys = Keys(&lookup);
        let architecture: String = keys.required("model_type")?;
        check_architecture(&architecture)?;
        for class in keys.optional::<Vec<String>>("architectures")?.unwrap_or_default() {
            let generates = class.ends_with("ForCausalLM");
            ensure!(generates, "the architecture {class:?} is not a causal language model");
        }
        if let Some(quantization) = keys.optional::<Value>("quantization_config")? {
            let method = &quantization["quant_method"];
            bail!("weights quantized by {method} are not supported: use a GGUF file");
        }
        let activation = keys.optional("hidden_act")?.unwrap_or_else(|| "silu".to_owned());
        ensure!(activation == "silu", "the activation {activation:?} is not supported: silu is");

        let rope = keys.optional::<Value>("rope_scaling")?.or(keys.optional("rope_parameters")?);
        let rope = rope.unwrap_or_default();
        let nested = |key: &str| (key.to_owned(), rope.get(key).or(config.get(key)));
        let rope_keys = Keys(&nested);
        let rotated = rope_keys.optional("partial_rotary_factor")?.unwrap_or(1.0);
        ensure!(rotated == 1.0, "a partial_rotary_factor of {rotated} is not supported");

        let hidden: usize = keys.required("hidden_size")?;
        let heads: usize = keys.required("num_attention_heads")?;
        let trained = keys.required("max_position_embeddings")?;
        let rope_scaling =
            rope_scaling(&rope, trained).map_err(|error| error.at("rope_scaling"))?;
        let mut context: usize = match rope_scaling {
            Some(RopeScaling::Yarn { factor, original_max_position_embeddings: base, .. }) => {
                trained.max((base as f64 * factor) as usize)
            }
            _ => trained,
        };
        // Inside its window, sliding attention is plain causal attention.
        if architecture == "mistral" || keys.optional("use_sliding_window")? == Some(true) {
            context = context.min(keys.optional("sliding_window")?.unwrap_or(context));
        }
        let usual_head = if architecture == "qwen3" { 128 } else { hidden / heads.max(1) };
        let read = Self {
            layers: keys.required("num_hidden_layers")?,
            hidden,
            intermediate: keys.required("intermediate_size")?,
            heads,
            kv_heads: keys.optional("num_key_value_heads")?.unwrap_or(heads),
            head_dim: keys.optional("head_dim")?.unwrap_or(usual_head),
            vocabulary: keys.required("vocab_size")?,
            context,
            epsilon: keys.optional("rms_norm_eps")?.unwrap_or(1e-6),
            rope_theta: rope_keys.optional("rope_theta")?.unwrap_or(10000.0),
            rope_scaling,
            tied: keys.optional("tie_word_embeddings")?.unwrap_or(false),
            qk_norm: architecture == "qwen3",
        };
        read.check().map(|()| read)
    }

    /// From a GGUF file's header.
    pub fn from_gguf(file: &Gguf) -> Result<Self> {
        let architecture = file.get("general.architecture").as_str();
        let Some(architecture) = architecture else { bail!("general.architecture is missing") };
        check_architecture(architecture)?;
        let lookup = |key: &str| {
            let name = format!("{architecture}.{key}");
            let value = file.get(&name);
            (name, Some(value))
        };
        let keys = Keys(&lookup);
        let experts: usize = keys.optional("expert_count")?.unwrap_or(0);
        ensure!(experts == 0, "a mixture of {experts} experts is not supported");

        let hidden: usize = keys.required("embedding_length")?;
        let heads: usize = keys.required("attention.head_count")?;
        let head_dim = keys.optional("attention.key_length")?.unwrap_or(hidden / heads.max(1));
        for key in ["attention.value_length", "rope.dimension_count"] {
            let size = keys.optional(key)?.unwrap_or(head_dim);
            ensure!(
                size == head_dim,
                "{key} is {size}; only a head's size, {head_dim}, is supported"
            );
        }
        let context: usize = keys.required("context_length")?;
        let factor = keys.optional("rope.scaling.factor")?.or(keys.optional("rope.scale_linear")?);
        let kind = keys.optional("rope.scaling.type")?.unwrap_or_else(|| "linear".to_owned());
        let rope_scaling = match (&*kind, factor.filter(|&factor: &f64| factor != 0.0)) {
            ("none", _) | ("linear" | "yarn", None) => None,
            ("linear", Some(factor)) => Some(RopeScaling::Linear { factor }),
            ("yarn", Some(factor)) => Some(RopeScaling::Yarn {
                factor,
                original_max_position_embeddings: keys
                    .optional("rope.scaling.original_context_length")?
                    .unwrap_or(context),
                beta_fast: keys.optional("rope.scaling.yarn_beta_fast")?,
                beta_slow: keys.optional("rope.scaling.yarn_beta_slow")?,
                attention_factor: None,
                truncate: None,
            }),
            _ => bail!("rope scaling of type {kind:?} is not supported: linear and yarn are"),
        };
        let window = keys.optional("attention.sliding_window")?.filter(|&window| window > 0);
        let Some(table) = file.tensors.get("token_embd.weight") else {
            bail!("the tensor \"token_embd.weight\" is missing");
        };
        let read = Self {
            layers: keys.required("block_count")?,
            hidden,
            intermediate: keys.required("feed_forward_length")?,
            heads,
            kv_heads: keys.optional("attention.head_count_kv")?.unwrap_or(heads),
            head_dim,
            vocabulary: table.shape.first().copied().unwrap_or(0),
            context: context.min(window.unwrap_or(context)),
            epsilon: keys.required("attention.layer_norm_rms_epsilon")?,
            rope_theta: keys.optional("rope.freq_base")?.unwrap_or(10000.0),
            rope_scaling,
            tied: !file.tensors.contains_key("output.weight"),
            qk_norm: architecture == "qwen3",
        };
        read.check().map(|()| read)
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
        ensure!(head_dim % 2 == 0, "a head of {head_dim} values cannot be rotated in pairs");
        ensure!(epsilon >= 0.0, "the norm's epsilon, {epsilon}, is negative");
        ensure!(rope_theta >= 0.0, "rope_theta, {rope_theta}, is negative");
        if let Some(
            RopeScaling::Linear { factor }
            | RopeScaling::Llama3 { factor, .. }
            | RopeScaling::Yarn { factor, .. },
        ) = self.rope_scaling
        {
            ensure!(factor > 0.0, "the rope scaling factor, {factor}, is not positive");
        }
        Ok(())
    }
}

fn rope_scaling(rope: &Value, trained: usize) -> Result<Option<RopeScaling>> {
    let Some(mut fields) = rope.as_object().cloned() else {
        ensure!(rope.is_null(), "{rope} is no object");
        return Ok(None);
    };
    // Older files call the key "type".
    let kind = fields.get("rope_type").or(fields.get("type")).cloned();
    match kind.as_ref().map_or(Some("default"), Value::as_str) {
        // Dynamic scaling starts only past the trained length, where the context ends.
        Some("default" | "dynamic") => return Ok(None),
        Some("linear" | "llama3" | "yarn") => {}
        _ => {
            let kind = kind.unwrap_or_default();
            bail!("the type {kind} is not supported: linear, dynamic, llama3 and yarn are")
        }
    }
    ensure!(!fields.contains_key("mscale_all_dim"), "mscale_all_dim is not supported");
    fields.insert("rope_type".to_owned(), kind.unwrap_or_default());
    fields.entry("original_max_position_embeddings").or_insert(trained.into());
    serde_json::from_value(fields.into()).map(Some).map_err(Error::new)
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
