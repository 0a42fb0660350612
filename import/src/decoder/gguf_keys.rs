//! The hyperparameters in a GGUF header, read as llama.cpp reads them.

use serde_json::Value;
use tensorkiln_ir::{Result, bail, ensure};

use super::config::{Keys, check_architecture};
use super::gguf::Gguf;
use super::rope::yarn_magnitude;
use super::{Hyperparameters, RopeScaling};

/// Keys that describe another computation, unless they have this value or 0.
const UNSUPPORTED: [(&str, f64); 11] = [
    ("attention.clamp_kqv", 0.0),
    ("attention.max_alibi_bias", 0.0),
    ("attn_logit_softcapping", 0.0),
    ("embedding_scale", 1.0),
    ("final_logit_softcapping", 0.0),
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
        let causal = keys.optional("attention.causal")?.unwrap_or(true);
        ensure!(causal, "attention.causal is false; only causal attention is supported");
        let usual_scale = ("attention.scale", (head_dim as f64).sqrt().recip());
        for (key, usual) in UNSUPPORTED.into_iter().chain([usual_scale]) {
            let value: f64 = keys.optional(key)?.unwrap_or(0.0);
            let is_usual = value == 0.0 || (value - usual).abs() <= 1e-6 * usual;
            ensure!(is_usual, "{key} is {value}; only {usual} is supported");
        }
        let rope_scaling = rope_scaling(&keys, context)?;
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
}

fn rope_scaling(keys: &Keys, context: usize) -> Result<Option<RopeScaling>> {
    let factor = keys.optional("rope.scaling.factor")?.or(keys.optional("rope.scale_linear")?);
    let factor: f64 = factor.filter(|&factor| factor != 0.0).unwrap_or(1.0);
    // It multiplies the rotation whatever the type is.
    let gain: Option<f64> = keys.optional("rope.scaling.attn_factor")?.filter(|&gain| gain != 1.0);
    let kind = keys.optional("rope.scaling.type")?.unwrap_or_else(|| "linear".to_owned());
    let factor = match &*kind {
        "none" => 1.0,
        "linear" => factor,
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
        _ => bail!("rope scaling of type {kind:?} is not supported: linear and yarn are"),
    };
    let is_scaled = factor != 1.0 || gain.is_some();
    Ok(is_scaled.then_some(RopeScaling::Linear { factor, attention_factor: gain }))
}
