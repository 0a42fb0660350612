//! The hyperparameters in a GGUF header, read as llama.cpp reads them.

use serde_json::Value;
use tensorkiln_ir::{Result, bail, ensure};

use super::config::{Keys, check_architecture, windows};
use super::gguf::Gguf;
use super::names::LONGROPE_FACTORS;
use super::rope::yarn_magnitude;
use super::{Additions, Hyperparameters, LocalRope, RopeScaling, Storage};

/// Keys that describe another computation, unless they have this value or 0.
const UNSUPPORTED: [(&str, f64); 10] = [
    ("attention.clamp_kqv", 0.0),
    ("attention.max_alibi_bias", 0.0),
    ("attn_logit_softcapping", 0.0),
    ("embedding_scale", 1.0),
    ("logit_scale", 1.0),
    ("nextn_predict_layers", 0.0),
    ("residual_scale", 1.0),
    ("rope.scaling.alpha", 1.0),
    ("rope.scaling.yarn_ext_factor", 1.0),
    ("rope.scaling.yarn_log_multiplier", 0.0),
];

impl Hyperparameters {
    /// From a GGUF file's header.
    pub fn from_gguf(file: &Gguf) -> Result<Self> {
        let architecture = file.get("general.architecture").as_str();
        let Some(architecture) = architecture else { bail!("general.architecture is missing") };
        check_architecture(architecture)?;
        let lookup = |key: &str| {
            let name = format!("{architecture}.{key}");
            // A size may be listed for each layer.
            let value = match file.get(&name) {
                Value::Array(all) if !all.is_empty() && all.iter().all(|it| *it == all[0]) => {
                    &all[0]
                }
                value => value,
            };
            (name, Some(value))
        };
        let keys = Keys(&lookup);
        let experts: usize = keys.optional("expert_count")?.unwrap_or(0);
        ensure!(experts == 0, Unsupported, "a mixture of {experts} experts is not supported");

        let hidden: usize = keys.required("embedding_length")?;
        let heads: usize = keys.required("attention.head_count")?;
        let head_dim = keys.optional("attention.key_length")?.unwrap_or(hidden / heads.max(1));
        let (is_gemma, is_phi3) = (architecture == "gemma3", architecture == "phi3");
        let layers = keys.required("block_count")?;
        let rotated = keys.optional("rope.dimension_count")?.filter(|&size| size != head_dim);
        for key in ["attention.value_length", "rope.dimension_count"].into_iter().take(if is_phi3 {
            1
        } else {
            2
        }) {
            let size = keys.optional(key)?.unwrap_or(head_dim);
            ensure!(
                size == head_dim,
                Unsupported,
                "{key} is {size}; only a head's size, {head_dim}, is supported"
            );
        }
        let context: usize = keys.required("context_length")?;
        let causal = keys.optional("attention.causal")?.unwrap_or(true);
        ensure!(
            causal,
            Unsupported,
            "attention.causal is false; only causal attention is supported"
        );
        let usual_scale = ("attention.scale", (head_dim as f64).sqrt().recip());
        let cap = (!is_gemma).then_some(("final_logit_softcapping", 0.0));
        for (key, usual) in UNSUPPORTED.into_iter().chain([usual_scale]).chain(cap) {
            let value: f64 = keys.optional(key)?.unwrap_or(0.0);
            let is_usual = value == 0.0 || (value - usual).abs() <= 1e-6 * usual;
            ensure!(is_usual, Unsupported, "{key} is {value}; only {usual} is supported");
        }
        let rope_scaling = with_longrope(file, &keys, context, rope_scaling(&keys, context)?)?;
        let mut additions = Additions { rotary_dim: rotated, ..Additions::default() };
        if is_gemma {
            let theta = keys.optional("rope.freq_base_swa")?.unwrap_or(10000.0);
            additions.local_rope = Some(LocalRope { theta, scaling: None });
            additions.embedding_scale = Some((hidden as f64).sqrt());
            // No key tells of the scale of the largest model, only its number of layers.
            let size = if layers == 62 { hidden / heads.max(1) } else { head_dim };
            additions.attention_scale = Some((size as f64).sqrt().recip());
            additions.logit_softcap =
                keys.optional("final_logit_softcapping")?.filter(|&cap| cap != 0.0);
        }
        let Some(table) = file.tensors.get("token_embd.weight") else {
            bail!("the tensor \"token_embd.weight\" is missing");
        };
        let read = Self {
            layers,
            hidden,
            intermediate: keys.required("feed_forward_length")?,
            heads,
            kv_heads: keys.optional("attention.head_count_kv")?.unwrap_or(heads),
            head_dim,
            vocabulary: table.shape.first().copied().unwrap_or(0),
            context,
            epsilon: keys.required("attention.layer_norm_rms_epsilon")?,
            rope_theta: keys.optional("rope.freq_base")?.unwrap_or(10000.0),
            rope_scaling,
            tied: !file.tensors.contains_key("output.weight"),
            qk_norm: architecture == "qwen3" || is_gemma,
            post_norms: is_gemma,
            gelu: is_gemma,
            windows: layer_windows(&keys, layers, if is_gemma { 6 } else { 0 })?,
            additions,
        };
        read.check().map(|()| read)
    }
}

/// Unless the file says which layers slide, all do but the last of each `period`.
fn layer_windows(keys: &Keys, layers: usize, period: usize) -> Result<Vec<Option<usize>>> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    let window = keys.optional("attention.sliding_window")?.filter(|&window| window > 0);
    Ok(match keys.0(PATTERN).1 {
        Some(Value::Bool(all)) => windows(layers, window, |_| *all),
        Some(Value::Array(each)) => {
            let fits = each.len() == layers && each.iter().all(Value::is_boolean);
            ensure!(fits, "{PATTERN} must say true or false for each of the {layers} layers");
            windows(layers, window, |layer| each[layer] == true)
        }
        _ => {
            let period = keys.optional(PATTERN)?.unwrap_or(period);
            windows(layers, window, |layer| !(layer + 1).is_multiple_of(period))
        }
    })
}

/// The scaling that the keys state, with the file's short and long factors if it has them.
fn with_longrope(
    file: &Gguf,
    keys: &Keys,
    context: usize,
    stated: Option<RopeScaling>,
) -> Result<Option<RopeScaling>> {
    if !LONGROPE_FACTORS.iter().any(|&name| file.tensors.contains_key(name)) {
        return Ok(stated);
    }
    let [short, long]: [Result<Vec<f64>>; 2] =
        LONGROPE_FACTORS.map(|name| match file.tensors.get(name) {
            Some(tensor) if matches!(tensor.storage, Storage::Plain(_)) => {
                Ok(tensor.array()?.iter().map(|factor| factor.to_f64()).collect())
            }
            _ => bail!("the tensor {name:?} is missing, or does not hold floats"),
        });
    let gain = match stated {
        None => None,
        Some(RopeScaling::Linear { factor: 1.0, attention_factor }) => attention_factor,
        Some(_) => bail!("longrope's factors do not go with other rope scaling"),
    };
    let original = keys.optional("rope.scaling.original_context_length")?.filter(|&it| it > 0);
    Ok(Some(RopeScaling::Longrope {
        short_factor: short?,
        long_factor: long?,
        original_max_position_embeddings: original.unwrap_or(context),
        attention_factor: gain.unwrap_or(1.0),
    }))
}

fn rope_scaling(keys: &Keys, context: usize) -> Result<Option<RopeScaling>> {
    let factor = keys.optional("rope.scaling.factor")?.or(keys.optional("rope.scale_linear")?);
    let factor: f64 = factor.filter(|&factor| factor != 0.0).unwrap_or(1.0);
    // It multiplies the rotation whatever the type is.
    let gain: Option<f64> = keys.optional("rope.scaling.attn_factor")?.filter(|&gain| gain != 1.0);
    let kind = keys.optional("rope.scaling.type")?.unwrap_or_else(|| "linear".to_owned());
    let factor = match &*kind {
        "none" => 1.0,
        "linear" | "longrope" => factor,
        "yarn" => {
            let trained = keys.optional("rope.scaling.original_context_length")?;
            let own = keys.optional("rope.scaling.yarn_attn_factor")?;
            let usual = yarn_magnitude(factor, 1.0);
            return Ok(Some(RopeScaling::Yarn {
                factor,
                original_max_position_embeddings: trained.filter(|&it| it > 0).unwrap_or(context),
                beta_fast: keys.optional("rope.scaling.yarn_beta_fast")?,
                beta_slow: keys.optional("rope.scaling.yarn_beta_slow")?,
                attention_factor: gain.map(|gain| gain * own.unwrap_or(usual)).or(own),
                truncate: None,
            }));
        }
        _ => bail!(
            Unsupported,
            "rope scaling of type {kind:?} is not supported: linear, yarn and longrope are"
        ),
    };
    let is_scaled = factor != 1.0 || gain.is_some();
    Ok(is_scaled.then_some(RopeScaling::Linear { factor, attention_factor: gain }))
}
