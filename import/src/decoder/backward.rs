//! The format's backward nodes, one for each forward node.
//!
//! They do not say where gradients add up, so they are only written: the graph of backward mode
//! is the derivative of the forward graph.

use tensorkiln_ir::{Result, bail};

use super::standard::{node, pairs};
use super::{Binding, Mode, Node, NodeList};

/// Each op's backward kernel and bindings. The right side of a binding is an argument of the
/// forward node, and stands for its buffer; `d_` before it stands for that buffer's gradient.
const RULES: &[(&str, &str, &str)] = &[
    ("rmsnorm", "rmsnorm_backward", "d_out input gamma rstd d_input d_gamma"),
    (
        "qkv_project",
        "ck_qkv_project_head_major_backward",
        "d_q d_k d_v input wq wk wv d_input d_wq d_bq d_wk d_bk d_wv d_bv",
    ),
    ("qk_norm", "qk_norm_backward", "q k q_gamma k_gamma d_q d_k d_q_gamma d_k_gamma"),
    ("rope", "rope_backward_qk", "d_q_out=d_q d_k_out=d_k d_q d_k cos_cache sin_cache"),
    (
        "attention",
        "attention_backward_causal_head_major_gqa",
        "d_out=d_attn_out q k v scores d_q d_k d_v d_scores",
    ),
    (
        "attn_proj",
        "ck_attention_project_head_major_backward",
        "d_out=d_proj_tmp attn_out wo d_attn_out d_wo d_bo",
    ),
    ("residual_add", "ck_residual_add_backward", "d_out d_a d_b"),
    ("mlp_up", "fc1_backward_kernel", "d_out=d_fc1_out input w1 d_input d_w1 d_b1"),
    ("swiglu", "swiglu_backward", "fc1_out d_out=d_swiglu_out d_input=d_fc1_out"),
    ("geglu", "geglu_backward", "fc1_out d_out=d_swiglu_out d_input=d_fc1_out"),
    (
        "mlp_down",
        "fc2_backward_kernel",
        "d_out=d_mlp_out swiglu_out w2 d_input=d_swiglu_out d_w2 d_b2",
    ),
];

/// The format lists layers first to last, and the nodes of each last to first.
pub(super) fn nodes(list: &NodeList) -> Result<Vec<Node>> {
    let forward = list.enabled_nodes(Mode::Backward)?;
    let layers = forward.chunk_by(|(_, a), (_, b)| a.layer == b.layer);
    let reversed = layers.flat_map(|layer| layer.iter().rev());
    reversed
        .map(|&(position, node)| mirror(list, node).map_err(|e| e.at(node.describe(position))))
        .collect()
}

fn mirror(list: &NodeList, forward: &Node) -> Result<Node> {
    let Some(&(op, kernel, rule)) = RULES.iter().find(|rule| rule.0 == forward.op) else {
        bail!("the op {:?} has no backward node", forward.op);
    };
    let bindings = pairs(rule).filter_map(|(arg, source)| {
        let buffer = match source.strip_prefix("d_") {
            Some(source) => format!("d_{}", forward.bound(source)?),
            None => forward.bound(source)?.to_owned(),
        };
        list.buffer(&buffer).is_ok().then(|| Binding::new(arg, &buffer))
    });
    let mirrored = node(forward.layer, op, kernel, bindings.collect());
    Ok(Node {
        condition: forward.condition.clone(),
        kernel_dtype: forward.kernel_dtype,
        window: forward.window,
        ..mirrored
    })
}
