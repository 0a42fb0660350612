//! Which tensors of a checkpoint each weight buffer stands for.

use std::collections::{BTreeMap, BTreeSet};

use tensorkiln_ir::{Result, bail, ensure};

use super::{Checkpoint, Hyperparameters, Stored};

/// For each weight buffer, its tensors in a Hugging Face checkpoint and in a GGUF file. Several
/// tensors are stacked.
type NameRow = (&'static str, &'static str, &'static str);

const GLOBAL_NAMES: &[NameRow] = &[
    ("token_emb", "model.embed_tokens.weight", "token_embd.weight"),
    ("pos_emb", "model.embed_positions.weight", "position_embd.weight"),
    ("final_ln_weight", "model.norm.weight", "output_norm.weight"),
    ("final_ln_bias", "model.norm.bias", "output_norm.bias"),
    ("lm_head_weight", "lm_head.weight", "output.weight"),
];

const LAYER_NAMES: &[NameRow] = &[
    ("ln1_gamma", "input_layernorm.weight", "attn_norm.weight"),
    ("wq", "self_attn.q_proj.weight", "attn_q.weight"),
    ("bq", "self_attn.q_proj.bias", "attn_q.bias"),
    ("wk", "self_attn.k_proj.weight", "attn_k.weight"),
    ("bk", "self_attn.k_proj.bias", "attn_k.bias"),
    ("wv", "self_attn.v_proj.weight", "attn_v.weight"),
    ("bv", "self_attn.v_proj.bias", "attn_v.bias"),
    ("q_gamma", "self_attn.q_norm.weight", "attn_q_norm.weight"),
    ("k_gamma", "self_attn.k_norm.weight", "attn_k_norm.weight"),
    ("wo", "self_attn.o_proj.weight", "attn_output.weight"),
    ("bo", "self_attn.o_proj.bias", "attn_output.bias"),
    ("ln2_gamma", "post_attention_layernorm.weight", "ffn_norm.weight"),
    ("w1", "mlp.gate_proj.weight mlp.up_proj.weight", "ffn_gate.weight ffn_up.weight"),
    ("b1", "mlp.gate_proj.bias mlp.up_proj.bias", "ffn_gate.bias ffn_up.bias"),
    ("w2", "mlp.down_proj.weight", "ffn_down.weight"),
    ("b2", "mlp.down_proj.bias", "ffn_down.bias"),
];

/// For a model with norms after attention and the MLP. These rows go before the others.
const POST_NORM_NAMES: &[NameRow] = &[
    ("post_attn_gamma", "post_attention_layernorm.weight", "post_attention_norm.weight"),
    ("ln2_gamma", "pre_feedforward_layernorm.weight", "ffn_norm.weight"),
    ("post_mlp_gamma", "post_feedforward_layernorm.weight", "post_ffw_norm.weight"),
];

/// GGUF stores longrope's short and long factors as tensors.
pub(super) const LONGROPE_FACTORS: [&str; 2] =
    ["rope_factors_short.weight", "rope_factors_long.weight"];

/// GGUF stores Llama 3's rope scaling as a divisor for each frequency.
pub(super) const ROPE_DIVISORS: &str = "rope_freqs.weight";

impl Checkpoint {
    fn layer_names(&self) -> impl Iterator<Item = &'static NameRow> {
        let has_post_norms = self.hyperparameters.post_norms;
        POST_NORM_NAMES.iter().filter(move |_| has_post_norms).chain(LAYER_NAMES)
    }

    /// The tensors that a weight buffer stands for in this kind of checkpoint.
    pub(super) fn tensor_names(&self, buffer: &str, layer: usize) -> Vec<String> {
        let is_gguf = self.gguf_metadata.is_some();
        let names = |row: Option<&NameRow>| {
            row.map_or("", |row| if is_gguf { row.2 } else { row.1 }).split_whitespace()
        };
        let prefix = if is_gguf { "blk" } else { "model.layers" };
        let global = names(GLOBAL_NAMES.iter().find(|row| row.0 == buffer));
        let own = names(self.layer_names().find(|row| row.0 == buffer));
        global
            .map(str::to_owned)
            .chain(own.map(|name| format!("{prefix}.{layer}.{name}")))
            .collect()
    }

    /// A tensor that no buffer stands for means that the model is not what its config says.
    pub(super) fn check_all_used(&self) -> Result<()> {
        let model = &self.hyperparameters;
        let rope = LONGROPE_FACTORS.into_iter().chain([ROPE_DIVISORS]);
        let mut known = BTreeSet::from_iter(rope.map(str::to_owned));
        known.extend(GLOBAL_NAMES.iter().flat_map(|row| self.tensor_names(row.0, 0)));
        for (buffer, ..) in self.layer_names() {
            if model.qk_norm || !matches!(*buffer, "q_gamma" | "k_gamma") {
                known.extend((0..model.layers).flat_map(|layer| self.tensor_names(buffer, layer)));
            }
        }
        // Older checkpoints carry the rotary frequencies, which follow from the config.
        let unknown = |name: &&String| !known.contains(*name) && !name.ends_with(".inv_freq");
        match self.tensors().keys().find(unknown) {
            Some(name) => {
                bail!("tensor {name:?} is no part of a decoder of {} layers", model.layers)
            }
            None => Ok(()),
        }
    }
}

/// What a tensor of a model that also sees pictures is called in its text model, if it is of that.
pub(super) fn in_text_model(name: &str) -> Option<String> {
    let inner = name.strip_prefix("model.").unwrap_or(name);
    if inner.starts_with("vision_tower.") || inner.starts_with("multi_modal_projector.") {
        return None;
    }
    Some(match inner.strip_prefix("language_model.") {
        Some(rest) if inner != name => format!("model.{rest}"),
        Some(rest) => rest.to_owned(),
        None => name.to_owned(),
    })
}

/// Replaces each tensor that stacks several by those. With `gate_in_up`, GGUF's `ffn_up` is one.
pub(super) fn split_fused(
    tensors: &mut BTreeMap<String, Stored>,
    model: &Hyperparameters,
    gate_in_up: bool,
) -> Result<()> {
    let [queries, keys] = [model.heads, model.kv_heads].map(|heads| heads * model.head_dim);
    let (attention, mlp) = ([queries, keys, keys], [model.intermediate; 2]);
    split(tensors, ".attn_qkv.", &[".attn_q.", ".attn_k.", ".attn_v."], &attention)?;
    split(tensors, ".qkv_proj.", &[".q_proj.", ".k_proj.", ".v_proj."], &attention)?;
    split(tensors, ".gate_up_proj.", &[".gate_proj.", ".up_proj."], &mlp)?;
    if gate_in_up {
        split(tensors, ".ffn_up.", &[".ffn_gate.", ".ffn_up."], &mlp)?;
    }
    Ok(())
}

fn split(
    tensors: &mut BTreeMap<String, Stored>,
    whole: &str,
    parts: &[&str],
    rows: &[usize],
) -> Result<()> {
    let fused = Vec::from_iter(tensors.extract_if(.., |name, _| name.contains(whole)));
    for (name, Stored { storage, shape, bytes }) in fused {
        let (all, mut start) = (rows.iter().sum::<usize>(), 0);
        ensure!(shape.first() == Some(&all), "tensor {name:?} is {shape:?}, but needs {all} rows");
        for (part, &rows) in parts.iter().zip(rows) {
            let (part, shape) = (name.replace(whole, part), [&[rows], &shape[1..]].concat());
            let end = start + storage.bytes(&shape)?;
            let Some(bytes) = bytes.slice(start..end) else {
                bail!("tensor {name:?} is too short")
            };
            ensure!(!tensors.contains_key(&part), "there is both a tensor {name:?} and {part:?}");
            tensors.insert(part, Stored { storage, shape, bytes });
            start = end;
        }
    }
    Ok(())
}
