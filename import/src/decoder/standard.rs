//! The node list of a Llama-like decoder, built from its hyperparameters.

use serde_json::{Map, Number, json};
use tensorkiln_ir::{Error, Result};

use super::list::Role::{Activation, Grad, Input, Output, Scratch, Weight};
use super::list::{Axis, Config, Dimension, Meta, Role, Scope, VERSION};
use super::lower::ALIGNMENT;
use super::{Binding, Buffer, Checkpoint, Hyperparameters, Node, NodeList, WeightType};

/// A dimension's name, multiplier and divisor.
type Size = (&'static str, usize, usize);

const TOKENS: Size = ("tokens", 1, 1);
const EMBED: Size = ("aligned_embed", 1, 1);
const HEAD: Size = ("aligned_head", 1, 1);
const HALF_HEAD: Size = ("head_dim", 1, 2);
const HALF_ROTARY: Size = ("rotary_dim", 1, 2);
const HEADS: Size = ("num_heads", 1, 1);
const KV_HEADS: Size = ("num_kv_heads", 1, 1);
const CONTEXT: Size = ("aligned_ctx", 1, 1);
const INNER: Size = ("aligned_intermediate", 1, 1);
const GATE_AND_UP: Size = ("aligned_intermediate", 2, 1);
const VOCABULARY: Size = ("vocab", 1, 1);

type BufferRow = (&'static str, Role, &'static [Size]);

const GLOBAL_BUFFERS: &[BufferRow] = &[
    ("token_emb", Weight, &[VOCABULARY, EMBED]),
    ("pos_emb", Weight, &[TOKENS, EMBED]),
    ("embedded_input", Activation, &[TOKENS, EMBED]),
    ("rope_cos_cache", Activation, &[TOKENS, HALF_HEAD]),
    ("rope_sin_cache", Activation, &[TOKENS, HALF_HEAD]),
    ("final_ln_weight", Weight, &[EMBED]),
    ("final_ln_bias", Weight, &[EMBED]),
    ("final_ln_mean", Activation, &[TOKENS]),
    ("final_ln_rstd", Activation, &[TOKENS]),
    ("final_output", Activation, &[TOKENS, EMBED]),
    ("lm_head_weight", Weight, &[VOCABULARY, EMBED]),
    ("logits", Activation, &[TOKENS, VOCABULARY]),
    ("d_token_emb", Grad, &[VOCABULARY, EMBED]),
    ("d_pos_emb", Grad, &[TOKENS, EMBED]),
    ("d_final_output", Grad, &[TOKENS, EMBED]),
    ("d_final_input", Grad, &[TOKENS, EMBED]),
    ("d_final_ln_weight", Grad, &[EMBED]),
    ("d_logits", Grad, &[TOKENS, VOCABULARY]),
];

const LAYER_BUFFERS: &[BufferRow] = &[
    ("input", Input, &[TOKENS, EMBED]),
    ("ln1_gamma", Weight, &[EMBED]),
    ("ln1_out", Output, &[TOKENS, EMBED]),
    ("ln1_rstd", Activation, &[TOKENS]),
    ("wq", Weight, &[HEADS, HEAD, EMBED]),
    ("bq", Weight, &[HEADS, HEAD]),
    ("wk", Weight, &[KV_HEADS, HEAD, EMBED]),
    ("bk", Weight, &[KV_HEADS, HEAD]),
    ("wv", Weight, &[KV_HEADS, HEAD, EMBED]),
    ("bv", Weight, &[KV_HEADS, HEAD]),
    ("q", Output, &[HEADS, TOKENS, HEAD]),
    ("k", Output, &[KV_HEADS, TOKENS, HEAD]),
    ("v", Output, &[KV_HEADS, TOKENS, HEAD]),
    ("scores", Activation, &[HEADS, CONTEXT, CONTEXT]),
    ("attn_out", Output, &[HEADS, TOKENS, HEAD]),
    ("wo", Weight, &[HEADS, EMBED, HEAD]),
    ("bo", Weight, &[EMBED]),
    ("proj_tmp", Output, &[TOKENS, EMBED]),
    ("proj_scratch", Scratch, &[TOKENS, EMBED]),
    ("residual1", Output, &[TOKENS, EMBED]),
    ("ln2_gamma", Weight, &[EMBED]),
    ("ln2_out", Output, &[TOKENS, EMBED]),
    ("ln2_rstd", Activation, &[TOKENS]),
    ("w1", Weight, &[GATE_AND_UP, EMBED]),
    ("b1", Weight, &[GATE_AND_UP]),
    ("fc1_out", Output, &[TOKENS, GATE_AND_UP]),
    ("swiglu_out", Output, &[TOKENS, INNER]),
    ("w2", Weight, &[EMBED, INNER]),
    ("b2", Weight, &[EMBED]),
    ("mlp_out", Output, &[TOKENS, EMBED]),
    ("output", Output, &[TOKENS, EMBED]),
];

const QK_NORM_BUFFERS: &[BufferRow] = &[("q_gamma", Weight, &[HEAD]), ("k_gamma", Weight, &[HEAD])];

const POST_NORM_BUFFERS: &[BufferRow] =
    &[("post_attn_gamma", Weight, &[EMBED]), ("post_mlp_gamma", Weight, &[EMBED])];

const LOCAL_ROPE_BUFFERS: &[BufferRow] = &[
    ("local_rope_cos_cache", Activation, &[TOKENS, HALF_HEAD]),
    ("local_rope_sin_cache", Activation, &[TOKENS, HALF_HEAD]),
];

/// The layer's buffers that have a gradient, in the order in which the format lists those.
const WITH_GRADIENT: &str = "output residual1 mlp_out swiglu_out w2 b2 fc1_out ln2_out w1 b1 \
    ln2_gamma input proj_tmp attn_out wo bo q k v scores ln1_out wq bq wk bk wv bv ln1_gamma \
    q_gamma k_gamma post_attn_gamma post_mlp_gamma";

/// Whether a model has a node in a layer.
type Presence = fn(&Hyperparameters, usize) -> bool;

const ALWAYS: Presence = |_, _| true;
const LOCAL: Presence = |model, layer| {
    model.additions.local_rope.is_some() && matches!(model.windows.get(layer), Some(Some(_)))
};
const POST_NORMS: Presence = |model, _| model.post_norms;

/// Each node's op, kernel and bindings. A lone word is an argument and a buffer of one name.
#[rustfmt::skip]
const LAYER_NODES: &[(&str, &str, &str, Presence)] = &[
    ("rmsnorm", "rmsnorm_forward", "input gamma=ln1_gamma out=ln1_out rstd=ln1_rstd", ALWAYS),
    ("qkv_project", "ck_qkv_project_head_major", "input=ln1_out wq bq wk bk wv bv q k v", ALWAYS),
    ("qk_norm", "qk_norm_forward", "q k q_gamma k_gamma", |model, _| model.qk_norm),
    ("rope", "rope_forward_qk", "q k cos_cache=rope_cos_cache sin_cache=rope_sin_cache",
        |model, layer| !LOCAL(model, layer)),
    ("rope", "rope_forward_qk", "q k cos_cache=local_rope_cos_cache sin_cache=local_rope_sin_cache",
        LOCAL),
    ("attention", "attention_forward_causal_head_major_gqa", "q k v scores attn_out", ALWAYS),
    ("attn_proj", "ck_attention_project_head_major", "attn_out wo bo proj_tmp proj_scratch",
        ALWAYS),
    ("rmsnorm", "rmsnorm_forward", "input=proj_tmp gamma=post_attn_gamma out=proj_tmp", POST_NORMS),
    ("residual_add", "ck_residual_add_token_major", "a=input b=proj_tmp out=residual1", ALWAYS),
    ("rmsnorm", "rmsnorm_forward", "input=residual1 gamma=ln2_gamma out=ln2_out rstd=ln2_rstd",
        ALWAYS),
    ("mlp_up", "gemm_blocked_serial", "input=ln2_out w1 b1 fc1_out", ALWAYS),
    ("swiglu", "swiglu_forward", "fc1_out swiglu_out", |model, _| !model.gelu),
    ("geglu", "geglu_forward", "fc1_out swiglu_out", |model, _| model.gelu),
    ("mlp_down", "gemm_blocked_serial", "swiglu_out w2 b2 mlp_out", ALWAYS),
    ("rmsnorm", "rmsnorm_forward", "input=mlp_out gamma=post_mlp_gamma out=mlp_out", POST_NORMS),
    ("residual_add", "ck_residual_add_token_major", "a=residual1 b=mlp_out out=output", ALWAYS),
];

/// The pairs of a table row's bindings.
pub(super) fn pairs(bindings: &str) -> impl Iterator<Item = (&str, &str)> {
    bindings.split_whitespace().map(|word| word.split_once('=').unwrap_or((word, word)))
}

/// A node with no flags, in `f32`.
pub(super) fn node(layer: u16, op: &str, kernel: &str, bindings: Vec<Binding>) -> Node {
    Node {
        layer,
        op: op.to_owned(),
        kernel: kernel.to_owned(),
        other: Map::from_iter([("kernel_variant".to_owned(), kernel.into())]),
        kernel_dtype: WeightType::Fp32,
        flags: 0,
        condition: (op == "rope").then(|| "rope_theta>0".to_owned()),
        bindings,
        window: None,
        inputs: None,
        outputs: None,
    }
}

impl NodeList {
    /// The forward list of a model, with every type `fp32`.
    pub fn standard(model: &Hyperparameters) -> Result<Self> {
        model.check()?;
        let dimensions = dimensions(model);
        let notes = json!(["A shape names dimensions; resolved_shape gives its padded sizes."]);
        let mut list = Self {
            version: VERSION,
            other: Map::from_iter([("notes".to_owned(), notes)]),
            config: Config {
                num_layers: model.layers,
                hidden_size: model.hidden,
                intermediate_size: model.intermediate,
                num_attention_heads: model.heads,
                num_kv_heads: model.kv_heads,
                vocab_size: model.vocabulary,
                context_window: model.context,
                rms_norm_eps: number(model.epsilon)?,
                rope_theta: number(model.rope_theta)?,
                rope_scaling: model.rope_scaling.clone(),
                additions: model.additions.clone(),
                other: Map::new(),
            },
            meta: Meta {
                has_pos_emb: Some(false),
                tie_word_embeddings: Some(model.tied),
                fused_qkv: Some(false),
                gated_mlp: Some(true),
                other: Map::new(),
            },
            lowering: None,
            memory_plan: None,
            buffers: buffers(model, &dimensions),
            dimensions,
            nodes: Vec::new(),
        };
        for layer in 0..model.layers {
            let window = model.windows.get(layer).copied().flatten();
            for &(op, kernel, bindings, _) in LAYER_NODES.iter().filter(|row| row.3(model, layer)) {
                let bindings = pairs(bindings).map(|(arg, buffer)| Binding::new(arg, buffer));
                let node = node(layer as u16, op, kernel, bindings.collect());
                list.nodes.push(Node { window: window.filter(|_| op == "attention"), ..node });
            }
        }
        list.resolve_shapes()?;
        Ok(list)
    }

    /// The forward list of a checkpoint, with the types of its weights.
    pub fn of_checkpoint(checkpoint: &Checkpoint) -> Result<Self> {
        let mut list = Self::standard(&checkpoint.hyperparameters)?;
        let type_of = |buffer: &str, layer: u16| {
            let tensor = checkpoint.tensor_names(buffer, layer.into()).into_iter().next()?;
            Some(checkpoint.tensor(&tensor)?.storage.weight_type())
        };
        for buffer in &mut list.buffers {
            let source = buffer.alias_of.as_ref().unwrap_or(&buffer.name);
            buffer.dtype = type_of(source, 0).unwrap_or(buffer.dtype);
        }
        for node in &mut list.nodes {
            let first = node.bindings.iter().find_map(|bound| type_of(&bound.buffer, node.layer));
            node.kernel_dtype = first.unwrap_or(node.kernel_dtype);
        }
        Ok(list)
    }
}

fn number(value: f64) -> Result<Number> {
    if value == f64::from(value as u32) {
        return Ok((value as u32).into());
    }
    Number::from_f64(value).ok_or_else(|| Error::new(format!("{value} is not a finite number")))
}

fn dimensions(model: &Hyperparameters) -> Vec<Dimension> {
    let aligned = |size: usize| size.next_multiple_of(ALIGNMENT / size_of::<f32>());
    let sizes = [
        ("tokens", model.context),
        ("embed", model.hidden),
        ("aligned_embed", aligned(model.hidden)),
        ("head_dim", model.head_dim),
        ("aligned_head", aligned(model.head_dim)),
        ("num_heads", model.heads),
        ("num_kv_heads", model.kv_heads),
        ("aligned_ctx", aligned(model.context)),
        ("intermediate", model.intermediate),
        ("aligned_intermediate", aligned(model.intermediate)),
        ("vocab", model.vocabulary),
    ];
    let dimension = |(id, (name, value)): (usize, (&str, usize))| Dimension {
        id,
        name: name.to_owned(),
        value,
        other: Map::new(),
    };
    let rotary = model.additions.rotary_dim.map(|size| ("rotary_dim", size));
    sizes.into_iter().chain(rotary).enumerate().map(dimension).collect()
}

fn buffers(model: &Hyperparameters, dimensions: &[Dimension]) -> Vec<Buffer> {
    let is_partial = model.additions.rotary_dim.is_some();
    let rotated = |&size: &Size| if size == HALF_HEAD && is_partial { HALF_ROTARY } else { size };
    let axis = |(dim, mult, div): Size| Axis {
        dim: dim.to_owned(),
        dim_id: dimensions.iter().position(|dimension| dimension.name == dim),
        mult,
        div,
        other: Map::new(),
    };
    let buffer = |scope, name: &str, role, shape: &[Size]| Buffer {
        name: name.to_owned(),
        scope,
        role,
        dtype: WeightType::Fp32,
        optional: matches!(name, "ln1_rstd" | "ln2_rstd").into(),
        shape: shape.iter().map(rotated).map(axis).collect(),
        resolved_shape: None,
        alias_of: (name == "lm_head_weight" && model.tied).then(|| "token_emb".to_owned()),
        condition: match name {
            "pos_emb" => Some("has_pos_emb".to_owned()),
            _ if name.contains("rope_") => Some("rope_theta".to_owned()),
            "scores" => Some("training_enabled".to_owned()),
            _ => None,
        },
        other: Map::new(),
    };
    let only = |has: bool, rows: &'static [BufferRow]| if has { rows } else { &[] };
    let global =
        [GLOBAL_BUFFERS, only(model.additions.local_rope.is_some(), LOCAL_ROPE_BUFFERS)].concat();
    let layer = [
        LAYER_BUFFERS,
        only(model.qk_norm, QK_NORM_BUFFERS),
        only(model.post_norms, POST_NORM_BUFFERS),
    ]
    .concat();
    let gradients = WITH_GRADIENT.split_whitespace().filter_map(|name| {
        let (_, _, shape) = layer.iter().find(|row| row.0 == name)?;
        Some(buffer(Scope::Layer, &format!("d_{name}"), Grad, shape))
    });
    (global.iter().map(|&(name, role, shape)| buffer(Scope::Global, name, role, shape)))
        .chain(layer.iter().map(|&(name, role, shape)| buffer(Scope::Layer, name, role, shape)))
        .chain(gradients)
        .collect()
}
