//! The hyperparameters in a Hugging Face `config.json`, read as transformers reads them.

use serde_json::{Map, Value, json};
use tensorkiln_ir::{Error, Result, bail, ensure};

use super::config::{Keys, check_architecture, windows};
use super::rope::yarn_magnitude;
use super::{Additions, Hyperparameters, LocalRope, RopeScaling};

const ORIGINAL: &str = "original_max_position_embeddings";

/// The values of keys that a config leaves out. A key that is null does not get one.
fn defaults(architecture: &str) -> Value {
    let mut defaults = json!({
        "vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32,
        "num_attention_heads": 32, "rope_theta": 10000,
    });
    let own = match architecture {
        "llama" => json!({ "intermediate_size": 11008, "max_position_embeddings": 2048 }),
        "mistral" => json!({
            "intermediate_size": 14336, "max_position_embeddings": 131072,
            "num_key_value_heads": 8, "sliding_window": 4096,
        }),
        "gemma3" => json!({
            "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
            "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
            "head_dim": 256, "max_position_embeddings": 131072, "tie_word_embeddings": true,
            "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
            "rope_theta": 1000000, "rope_local_base_freq": 10000,
        }),
        "phi3" => json!({
            "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192,
            "max_position_embeddings": 4096, ORIGINAL: 4096, "rms_norm_eps": 1e-5,
        }),
        _ => json!({
            "vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768,
            "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28,
        }),
    };
    own.as_object().into_iter().flatten().for_each(|(key, value)| defaults[key] = value.clone());
    defaults
}

/// The part of a config that describes the decoder.
fn text_config(config: &Value) -> &Value {
    if config["model_type"] == "gemma3" { &config["text_config"] } else { config }
}

impl Hyperparameters {
    /// From the contents of a `config.json`.
    pub fn from_config(whole: &Value) -> Result<Self> {
        let outer = |key: &str| (key.to_owned(), whole.get(key));
        let name: String = Keys(&outer).required("model_type")?;
        let architecture = if name == "gemma3_text" { "gemma3" } else { &name };
        check_architecture(architecture)?;
        let (config, defaults) = (text_config(whole), defaults(architecture));
        let lookup = |key: &str| (key.to_owned(), config.get(key).or(defaults.get(key)));
        let (keys, is_gemma) = (Keys(&lookup), architecture == "gemma3");
        check_supported(&Keys(&outer), &name)?;
        check_supported(&keys, &name)?;

        let layers = keys.required("num_hidden_layers")?;
        let hidden: usize = keys.required("hidden_size")?;
        let heads: usize = keys.required("num_attention_heads")?;
        let usual_head: usize = if architecture == "qwen3" { 128 } else { hidden / heads.max(1) };
        let head_dim: usize = keys.optional("head_dim")?.unwrap_or(usual_head);
        let trained: usize = keys.required("max_position_embeddings")?;
        let rope = Rope::read(architecture, &keys, "full_attention", "rope_theta")?;
        let context: usize = match rope.scaling {
            Some(RopeScaling::Yarn { factor, original_max_position_embeddings: base, .. }) => {
                trained.max((base as f64 * factor) as usize)
            }
            _ => trained,
        };
        let rotated = (head_dim as f64 * rope.share) as usize;
        let mut additions = Additions {
            rotary_dim: (rotated != head_dim).then_some(rotated),
            ..Default::default()
        };
        if is_gemma {
            let Rope { theta, scaling, .. } =
                Rope::read(architecture, &keys, "sliding_attention", "rope_local_base_freq")?;
            additions.local_rope = Some(LocalRope { theta, scaling });
            additions.embedding_scale = Some((hidden as f64).sqrt());
            additions.attention_scale =
                Some(keys.required::<f64>("query_pre_attn_scalar")?.sqrt().recip());
            additions.logit_softcap = keys.optional("final_logit_softcapping")?;
        }
        let read = Self {
            layers,
            hidden,
            intermediate: keys.required("intermediate_size")?,
            heads,
            kv_heads: keys.optional("num_key_value_heads")?.unwrap_or(heads),
            head_dim,
            vocabulary: keys.required("vocab_size")?,
            context,
            epsilon: keys.optional("rms_norm_eps")?.unwrap_or(1e-6),
            rope_theta: rope.theta,
            rope_scaling: rope.scaling,
            tied: keys.optional("tie_word_embeddings")?.unwrap_or(false),
            qk_norm: architecture == "qwen3" || is_gemma,
            post_norms: is_gemma,
            gelu: is_gelu(&keys, is_gemma)?,
            windows: layer_windows(architecture, &keys, layers)?,
            additions,
        };
        read.check().map(|()| read)
    }
}

/// A config's rotation for one type of layer.
struct Rope {
    theta: f64,
    scaling: Option<RopeScaling>,
    /// Of a head's values, the share that turns.
    share: f64,
}

impl Rope {
    /// `theta_key` is where an older config has the base of this `layer_type`.
    fn read(architecture: &str, config: &Keys, layer_type: &str, theta_key: &str) -> Result<Self> {
        let object = |key| match config.0(key).1 {
            Some(Value::Bool(false)) => Ok(Map::new()),
            _ => config.optional::<Map<String, Value>>(key).map(Option::unwrap_or_default),
        };
        let (older, newer) = (object("rope_scaling")?, object("rope_parameters")?);
        let place = if older.is_empty() { "rope_parameters" } else { "rope_scaling" };
        let rope = if architecture == "gemma3" {
            let own = newer.get(layer_type).and_then(Value::as_object).cloned();
            let older = older.into_iter().filter(|_| layer_type == "full_attention");
            own.into_iter().flatten().chain(older).collect()
        } else if older.is_empty() {
            newer
        } else {
            older
        };
        let own = |key: &str| (key.to_owned(), rope.get(key));
        let number =
            |key, outer| Ok::<_, Error>(Keys(&own).optional(key)?.or(config.optional(outer)?));
        let share = number("partial_rotary_factor", "partial_rotary_factor")?.unwrap_or(1.0);
        let is_phi3 = architecture == "phi3";
        ensure!(
            share == 1.0 || is_phi3,
            Unsupported,
            "a partial_rotary_factor of {share} is not supported"
        );
        Ok(Self {
            theta: number("rope_theta", theta_key)?.unwrap_or(10000.0),
            scaling: rope_scaling(&rope, config, is_phi3).map_err(|error| error.at(place))?,
            share,
        })
    }
}

/// Whether the model that `config` describes has the bias tensor called `name`.
pub(super) fn has_bias(config: &Value, name: &str) -> bool {
    let is_on = |key: &str| text_config(config)[key] == true || text_config(config)[key] == 1;
    let (in_attention, in_mlp) = (name.contains(".self_attn."), name.contains(".mlp."));
    match config["model_type"].as_str() {
        Some("llama") => (in_attention && is_on("attention_bias")) || (in_mlp && is_on("mlp_bias")),
        Some("qwen2") => in_attention && !name.contains(".o_proj."),
        Some("qwen3" | "gemma3" | "gemma3_text") => in_attention && is_on("attention_bias"),
        _ => false,
    }
}

fn check_supported(keys: &Keys, model_type: &str) -> Result<()> {
    for class in keys.optional::<Vec<String>>("architectures")?.unwrap_or_default() {
        let generates = class.ends_with("ForCausalLM")
            || (model_type == "gemma3" && class.ends_with("ForConditionalGeneration"));
        ensure!(generates, "the architecture {class:?} is not a causal language model");
    }
    if let Some(quantization) = keys.optional::<Value>("quantization_config")? {
        let method = &quantization["quant_method"];
        bail!(Unsupported, "weights quantized by {method} are not supported: use a GGUF file");
    }
    let both_ways = keys.optional("use_bidirectional_attention")?.unwrap_or(false);
    ensure!(
        !both_ways,
        Unsupported,
        "use_bidirectional_attention is set; only causal attention is supported"
    );
    let causal = keys.optional("is_causal")?.unwrap_or(true);
    ensure!(causal, Unsupported, "is_causal is false; only causal attention is supported");
    let per_layer: Map<String, Value> = keys.optional("per_layer_config")?.unwrap_or_default();
    ensure!(
        per_layer.is_empty(),
        Unsupported,
        "per_layer_config is not supported: all layers must be alike"
    );
    let file = keys.optional("transformers_weights")?.unwrap_or_else(String::new);
    let is_usual = matches!(&*file, "" | "model.safetensors");
    ensure!(
        is_usual,
        Unsupported,
        "transformers_weights is {file:?}; only model.safetensors is supported"
    );
    Ok(())
}

fn is_gelu(keys: &Keys, is_gemma: bool) -> Result<bool> {
    let key = if is_gemma { "hidden_activation" } else { "hidden_act" };
    match keys.optional::<String>(key)?.as_deref() {
        None => Ok(is_gemma),
        Some("silu" | "swish") => Ok(false),
        Some("gelu_pytorch_tanh" | "gelu_new") => Ok(true),
        Some(other) => {
            bail!(
                Unsupported,
                "the activation {other:?} is not supported: silu and gelu_pytorch_tanh are"
            )
        }
    }
}

fn layer_windows(architecture: &str, keys: &Keys, layers: usize) -> Result<Vec<Option<usize>>> {
    let kinds: Option<Vec<String>> = keys.optional("layer_types")?;
    for kind in kinds.iter().flatten() {
        let is_known = matches!(&**kind, "full_attention" | "sliding_attention");
        ensure!(is_known, Unsupported, "layer_types holds {kind:?}, which is not supported");
    }
    let is_qwen = architecture.starts_with("qwen");
    if architecture == "llama" || (is_qwen && keys.optional("use_sliding_window")? != Some(true)) {
        return Ok(windows(layers, None, |_| false));
    }
    let window = keys.optional("sliding_window")?;
    if let Some(kinds) = kinds.filter(|_| architecture != "phi3") {
        ensure!(kinds.len() == layers, "layer_types lists {} of {layers} layers", kinds.len());
        return Ok(windows(layers, window, |layer| kinds[layer] == "sliding_attention"));
    }
    let first = if is_qwen { keys.optional("max_window_layers")?.unwrap_or(0) } else { 0 };
    let period =
        if architecture == "gemma3" { keys.required("sliding_window_pattern")? } else { 0 };
    Ok(windows(layers, window, |layer| layer >= first && !(layer + 1).is_multiple_of(period)))
}

fn rope_scaling(
    rope: &Map<String, Value>,
    config: &Keys,
    is_phi3: bool,
) -> Result<Option<RopeScaling>> {
    let trained: usize = config.required("max_position_embeddings")?;
    if let Some((name, _)) = rope.iter().find(|(_, value)| value.is_object()) {
        bail!(Unsupported, "settings for one type of layer, {name:?}, are not supported");
    }
    let lookup = |key: &str| (key.to_owned(), rope.get(key));
    let keys = Keys(&lookup);
    let original = || {
        Ok::<_, Error>(config.optional(ORIGINAL)?.or(keys.optional(ORIGINAL)?).unwrap_or(trained))
    };
    let nonzero = |key| keys.optional(key).map(|value| value.filter(|&it: &f64| it != 0.0));
    // Older files call the key "type".
    let kind: Option<String> = keys.optional("rope_type")?.or(keys.optional("type")?);
    // Phi-3's first configs had other names for longrope.
    let kind = kind
        .as_deref()
        .map(|it| if is_phi3 && matches!(it, "su" | "yarn") { "longrope" } else { it });
    Ok(Some(match kind.unwrap_or("default") {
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
        "longrope" => {
            let original = original()?;
            let factor: f64 = keys.optional("factor")?.unwrap_or(trained as f64 / original as f64);
            let usual = (1.0 + factor.max(1.0).ln() / (original.max(2) as f64).ln()).sqrt();
            RopeScaling::Longrope {
                short_factor: keys.required("short_factor")?,
                long_factor: keys.required("long_factor")?,
                original_max_position_embeddings: original,
                attention_factor: keys.optional("attention_factor")?.unwrap_or(usual),
            }
        }
        kind => bail!(
            Unsupported,
            "the type {kind:?} is not supported: linear, dynamic, llama3, yarn and longrope are"
        ),
    }))
}
