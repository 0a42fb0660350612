//! The hyperparameters in a Hugging Face `config.json`, read as transformers reads them.

use serde_json::{Map, Value, json};
use tensorkiln_ir::{Error, Result, bail, ensure};

use super::config::{Keys, check_architecture};
use super::rope::yarn_magnitude;
use super::{Hyperparameters, RopeScaling};

/// The values of keys that a config leaves out. A key that is null does not get one.
fn defaults(architecture: &str) -> Value {
    let mut defaults = match architecture {
        "llama" => json!({ "intermediate_size": 11008, "max_position_embeddings": 2048 }),
        "mistral" => json!({
            "intermediate_size": 14336, "max_position_embeddings": 131072,
            "num_key_value_heads": 8, "sliding_window": 4096,
        }),
        _ => json!({
            "intermediate_size": 22016, "max_position_embeddings": 32768,
            "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28,
        }),
    };
    defaults["vocab_size"] = if architecture.starts_with("qwen") { 151936 } else { 32000 }.into();
    defaults["hidden_size"] = 4096.into();
    defaults["num_hidden_layers"] = 32.into();
    defaults["num_attention_heads"] = 32.into();
    defaults
}

impl Hyperparameters {
    /// From the contents of a `config.json`.
    pub fn from_config(config: &Value) -> Result<Self> {
        let architecture: String =
            Keys(&|key| (key.to_owned(), config.get(key))).required("model_type")?;
        check_architecture(&architecture)?;
        let defaults = defaults(&architecture);
        let lookup = |key: &str| (key.to_owned(), config.get(key).or(defaults.get(key)));
        let keys = Keys(&lookup);
        check_supported(&keys)?;

        let rope_key = match &config["rope_scaling"] {
            Value::Null | Value::Bool(false) => "rope_parameters",
            Value::Object(fields) if fields.is_empty() => "rope_parameters",
            _ => "rope_scaling",
        };
        let rope: Map<String, Value> = keys.optional(rope_key)?.unwrap_or_default();
        let nested = |key: &str| (key.to_owned(), rope.get(key).or(config.get(key)));
        let rope_keys = Keys(&nested);
        let rotated = rope_keys.optional("partial_rotary_factor")?.unwrap_or(1.0);
        ensure!(rotated == 1.0, "a partial_rotary_factor of {rotated} is not supported");

        let layers = keys.required("num_hidden_layers")?;
        let hidden: usize = keys.required("hidden_size")?;
        let heads: usize = keys.required("num_attention_heads")?;
        let trained = keys.required("max_position_embeddings")?;
        let rope_scaling =
            rope_scaling(&rope, &keys, trained).map_err(|error| error.at(rope_key))?;
        let context: usize = match rope_scaling {
            Some(RopeScaling::Yarn { factor, original_max_position_embeddings: base, .. }) => {
                trained.max((base as f64 * factor) as usize)
            }
            _ => trained,
        };
        let usual_head = if architecture == "qwen3" { 128 } else { hidden / heads.max(1) };
        let read = Self {
            layers,
            hidden,
            intermediate: keys.required("intermediate_size")?,
            heads,
            kv_heads: keys.optional("num_key_value_heads")?.unwrap_or(heads),
            head_dim: keys.optional("head_dim")?.unwrap_or(usual_head),
            vocabulary: keys.required("vocab_size")?,
            // Inside its window, sliding attention is plain causal attention.
            context: context.min(window(&architecture, &keys, layers)?.unwrap_or(context)),
            epsilon: keys.optional("rms_norm_eps")?.unwrap_or(1e-6),
            rope_theta: rope_keys.optional("rope_theta")?.unwrap_or(10000.0),
            rope_scaling,
            tied: keys.optional("tie_word_embeddings")?.unwrap_or(false),
            qk_norm: architecture == "qwen3",
        };
        read.check().map(|()| read)
    }
}

/// Whether the model that `config` describes has the bias tensor called `name`.
pub(super) fn has_bias(config: &Value, name: &str) -> bool {
    let is_on = |key: &str| config[key] == true || config[key] == 1;
    let (in_attention, in_mlp) = (name.contains(".self_attn."), name.contains(".mlp."));
    match config["model_type"].as_str() {
        Some("llama") => (in_attention && is_on("attention_bias")) || (in_mlp && is_on("mlp_bias")),
        Some("qwen2") => in_attention && !name.contains(".o_proj."),
        Some("qwen3") => in_attention && is_on("attention_bias"),
        _ => false,
    }
}

fn check_supported(keys: &Keys) -> Result<()> {
    for class in keys.optional::<Vec<String>>("architectures")?.unwrap_or_default() {
        let generates = class.ends_with("ForCausalLM");
        ensure!(generates, "the architecture {class:?} is not a causal language model");
    }
    if let Some(quantization) = keys.optional::<Value>("quantization_config")? {
        let method = &quantization["quant_method"];
        bail!("weights quantized by {method} are not supported: use a GGUF file");
    }
    let activation = keys.optional("hidden_act")?.unwrap_or_else(|| "silu".to_owned());
    let is_silu = matches!(&*activation, "silu" | "swish");
    ensure!(is_silu, "the activation {activation:?} is not supported: silu is");
    let causal = keys.optional("is_causal")?.unwrap_or(true);
    ensure!(causal, "is_causal is false; only causal attention is supported");
    let per_layer: Map<String, Value> = keys.optional("per_layer_config")?.unwrap_or_default();
    ensure!(per_layer.is_empty(), "per_layer_config is not supported: all layers must be alike");
    let file = keys.optional("transformers_weights")?.unwrap_or_else(String::new);
    let is_usual = matches!(&*file, "" | "model.safetensors");
    ensure!(is_usual, "transformers_weights is {file:?}; only model.safetensors is supported");
    Ok(())
}

/// The sliding window, if any layer has one.
fn window(architecture: &str, keys: &Keys, layers: usize) -> Result<Option<usize>> {
    let kinds: Option<Vec<String>> = keys.optional("layer_types")?;
    for kind in kinds.iter().flatten() {
        let is_known = matches!(&**kind, "full_attention" | "sliding_attention");
        ensure!(is_known, "layer_types holds {kind:?}, which is not supported");
    }
    let listed = kinds.map(|kinds| kinds.iter().any(|kind| kind == "sliding_attention"));
    let slides = match architecture {
        "llama" => false,
        "mistral" => listed.unwrap_or(true),
        _ if keys.optional("use_sliding_window")? != Some(true) => false,
        _ => listed.unwrap_or(keys.optional("max_window_layers")?.unwrap_or(0usize) < layers),
    };
    if slides { keys.optional("sliding_window") } else { Ok(None) }
}

fn rope_scaling(
    rope: &Map<String, Value>,
    config: &Keys,
    trained: usize,
) -> Result<Option<RopeScaling>> {
    const ORIGINAL: &str = "original_max_position_embeddings";
    if let Some((name, _)) = rope.iter().find(|(_, value)| value.is_object()) {
        bail!("settings for one type of layer, {name:?}, are not supported");
    }
    let lookup = |key: &str| (key.to_owned(), rope.get(key));
    let keys = Keys(&lookup);
    let original = || {
        Ok::<_, Error>(config.optional(ORIGINAL)?.or(keys.optional(ORIGINAL)?).unwrap_or(trained))
    };
    let nonzero = |key| keys.optional(key).map(|value| value.filter(|&it: &f64| it != 0.0));
    // Older files call the key "type".
    let kind: Option<String> = keys.optional("rope_type")?.or(keys.optional("type")?);
    Ok(Some(match kind.as_deref().unwrap_or("default") {
        // Dynamic scaling starts only past the trained length, where the context ends.
        "default" | "dynamic" => return Ok(None),
        "linear" => {
            RopeScaling::Linear { factor: keys.required("factor")?, attention_factor: None }
        }
        "llama3" => RopeScaling::Llama3 {
            factor: keys.required("factor")?,
            low_freq_factor: keys.required("low_freq_factor")?,
            high_freq_factor: keys.required("high_freq_factor")?,
            original_max_position_embeddings: original()?,
        },
        "yarn" => {
            let factor = match rope.get("factor") {
                Some(Value::Null) => trained as f64 / original()?.max(1) as f64,
                _ => keys.required("factor")?,
            };
            let scales = nonzero("mscale")?.zip(nonzero("mscale_all_dim")?);
            let ratio = scales.map(|(a, b)| yarn_magnitude(factor, a) / yarn_magnitude(factor, b));
            RopeScaling::Yarn {
                factor,
                original_max_position_embeddings: original()?,
                beta_fast: nonzero("beta_fast")?,
                beta_slow: nonzero("beta_slow")?,
                attention_factor: keys.optional("attention_factor")?.or(ratio),
                truncate: keys.optional("truncate")?.or(rope.get("truncate").map(|_| false)),
            }
        }
        kind => bail!("the type {kind:?} is not supported: linear, dynamic, llama3 and yarn are"),
    }))
}
