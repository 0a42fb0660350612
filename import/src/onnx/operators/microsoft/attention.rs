//! ONNX Runtime's `Attention`, `QAttention` and `MultiHeadAttention`.

use tensorkiln_ir::graph::Condition;
use tensorkiln_ir::{Dim, Result, Value, bail, ensure};
use tensorkiln_ops::{Builder, Formula, known, of};

use super::fused::plus;
use super::require_off;
use crate::onnx::convert::node::{Node, shape_of};
use crate::onnx::convert::operator::{Operator, many};
use crate::onnx::operators::attention::{
    join_heads, per_entry, positions, scores, split_heads, weighted,
};
use crate::onnx::operators::quantize::{Quantized, scaled_matmul};
use crate::onnx::operators::slicing::pieces;

pub const OPERATORS: &[Operator] = &[
    many("Attention", attention).note("No rotary embedding, shared cache buffer or 4-axis mask"),
    many("MultiHeadAttention", multi_head).note("No shared cache buffer or beam indirection"),
    many("QAttention", quantized).note("As `Attention`"),
];

/// Which keys a padding mask lets each query see, in any of the forms that it comes in.
fn unpadded(b: &mut Builder, mask: Value, keys: &Formula, batch: &Dim) -> Result<Formula> {
    Ok(match b.rank(mask) {
        1 if b.size(mask, 0)? == *batch => keys.lt(per_entry(b, mask)?),
        1 => {
            // The end of each entry, and then, if the mask is twice as long, each start. A third
            // form goes on with running totals, which say nothing more.
            let length = b.size(mask, 0)?;
            let is = |size: Dim| of(&length).eq(size);
            let fits = (is(batch.clone()) | is(batch * 2) | is(batch * 3 + 2)).build(b)?;
            let fits = Condition::Equal(known::truth(b, fits)?, Dim::ONE);
            b.require(fits, "a mask of lengths must have one or two for each batch entry")?;
            let both = b.pad(mask, 0, &Dim::ZERO, batch, 0)?;
            let (ends, starts) = (b.narrow(both, 0, 0, batch)?, b.narrow(both, 0, batch, batch)?);
            let starts = is(batch * 2).select(per_entry(b, starts)?, 0);
            keys.lt(per_entry(b, ends)?) & keys.ge(starts)
        }
        2 => of(b.unsqueeze(mask, 1).and_then(|mask| b.unsqueeze(mask, 1))?).gt(0),
        3 => of(b.unsqueeze(mask, 1)?).gt(0),
        _ => bail!(Unsupported, "the mask {} is not supported", b.ty(mask)),
    })
}

/// Attention of heads, with a padding mask and a bias, as `[batch, position, feature]`.
fn attend(
    b: &mut Builder,
    node: &Node,
    [query, key, value]: [Value; 3],
    [mask, bias]: [Option<Value>; 2],
    past: &Dim,
) -> Result<Value> {
    let mut all = scores(b, node, query, key)?;
    let ([queries, keys], shape) = (positions(b, all)?, b.shape(all));
    let penalty = node.float("mask_filter_value", -1e4)?;
    if let Some(mask) = mask {
        let penalty = unpadded(b, mask, &keys, &shape[0])?.select(0.0, penalty);
        all = (of(all) + penalty.cast(b.dtype(all))).build(b)?;
    }
    all = plus(b, all, bias)?;
    if node.flag("unidirectional", false)? {
        // The last query sees every key, even where there are more of those than of queries.
        let last_seen = match shape[3].is_at_most(past + &shape[2]) {
            true => queries + past,
            false => queries.eq(&shape[2] - 1).select(&shape[3], &queries + past),
        };
        all = keys.le(last_seen).select(all, f64::from(f32::MIN)).build(b)?;
    }
    let weights = b.coerce(all, &shape).and_then(|all| b.softmax(all, 3))?;
    let result = weighted(b, weights, value).and_then(|result| join_heads(b, result))?;
    b.cast(result, b.dtype(query))
}

fn attention(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    // Nothing is turned.
    node.ignore(&["rotary_embedding_dim"]);
    let projected = b.matmul(node.input(0)?, node.input(1)?)?;
    self_attention(b, node, projected, [node.optional(3)?, node.optional(5)?], node.optional(4)?)
}

fn quantized(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    let (x, weights) = (Quantized::new(b, node, [0, 3, 6])?, Quantized::new(b, node, [1, 4, 7])?);
    let projected = scaled_matmul(b, &x, &weights)?.cast(b.dtype(x.scale)).build(b)?;
    self_attention(b, node, projected, [node.optional(5)?, None], node.optional(8)?)
}

/// From queries, keys and values side by side, to which input 2 is yet to be added.
fn self_attention(
    b: &mut Builder,
    node: &Node,
    projected: Value,
    mask_and_bias: [Option<Value>; 2],
    past: Option<Value>,
) -> Result<Vec<Value>> {
    require_off(node, &["do_rotary", "past_present_share_buffer"])?;
    let heads = node.count("num_heads", None)?;
    let widths = match node.ints("qkv_hidden_sizes")? {
        Some(widths) => widths.iter().map(|&width| Dim::from(width)).collect(),
        None => vec![shape_of::<2>(b, node.input(1)?)?[1].floor_div(3); 3],
    };
    ensure!(widths.len() == 3, "qkv_hidden_sizes must have 3 values");
    let all = plus(b, projected, node.optional(2)?)?;
    let mut parts = [all; 3];
    for (part, piece) in parts.iter_mut().zip(pieces(b, all, 2, &widths)?) {
        *part = split_heads(b, piece, heads)?;
    }
    let mut before = Dim::ZERO;
    if let Some(past) = past {
        before = b.size(past, 3)?;
        for (which, part) in parts[1..].iter_mut().enumerate() {
            *part = b.index_axis(past, 0, which).and_then(|past| b.concat(&[past, *part], 2))?;
        }
    }
    let mut outputs = vec![attend(b, node, parts, mask_and_bias, &before)?];
    outputs.extend(node.wants(1).then(|| b.stack(&parts[1..], 0)).transpose()?);
    Ok(outputs)
}

fn multi_head(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    let (heads, query) = (node.count("num_heads", None)?, node.input(0)?);
    let (mut parts, mut start) = ([query; 3], Dim::ZERO);
    for (which, part) in parts.iter_mut().enumerate() {
        // Five axes pack this part together with those after it.
        let packed = (0..=which).find(|&at| node.input(at).is_ok_and(|x| b.rank(x) == 5));
        let source = node.input(packed.unwrap_or(which))?;
        *part = match packed {
            Some(at) => b.index_axis(source, 3, which - at).and_then(|x| b.transpose(x, 1, 2))?,
            None if b.rank(source) == 4 => source,
            None => split_heads(b, source, heads)?,
        };
        let [_, _, _, width] = shape_of(b, *part)?;
        // Keys and values that come as heads are a cache, and already hold their bias.
        if let Some(bias) = node.optional(3)?.filter(|_| b.rank(source) != 4) {
            let own = b.narrow(bias, 0, &start, &width * heads)?;
            *part = b
                .reshape(own, &[heads.into(), Dim::ONE, width.clone()])
                .and_then(|own| b.add(*part, own))?;
        }
        start = start + width * heads;
    }
    let mut before = Dim::ZERO;
    if let Some(past) = node.optional(6)? {
        before = b.size(past, 2)?;
        (parts[1], parts[2]) =
            (b.concat(&[past, parts[1]], 2)?, b.concat(&[node.input(7)?, parts[2]], 2)?);
    }
    Ok(vec![
        attend(b, node, parts, [node.optional(4)?, node.optional(5)?], &before)?,
        parts[1],
        parts[2],
    ])
}
