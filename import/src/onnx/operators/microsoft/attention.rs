//! ONNX Runtime's attention operators, and its rotary embedding.

use tensorkiln_ir::graph::Condition;
use tensorkiln_ir::{DType, Dim, Result, Value, bail, ensure};
use tensorkiln_ops::Builder;

use super::fused::plus;
use super::only;
use crate::onnx::formula::{Formula, of};
use crate::onnx::known;
use crate::onnx::node::{Node, shape_of};
use crate::onnx::operators::attention::{
    join_heads, per_entry, positions, rotate, scores, soft_capped, split_heads, weighted,
};
use crate::onnx::operators::indexing::{select, zeros};
use crate::onnx::operators::slicing::pieces;
use crate::onnx::operators::{Operator, as_float, many, one, widen};

pub const OPERATORS: &[Operator] = &[
    many("Attention", attention).note("No rotary embedding, shared cache buffer or 4-axis mask"),
    many("GroupQueryAttention", grouped)
        .note("No quantized or windowed cache, head sinks or norms"),
    many("MultiHeadAttention", multi_head).note("No shared cache buffer or beam indirection"),
    one("RotaryEmbedding", |b, n| as_float(b, n, |b, x| rotary(b, n, x))),
];

const SETTINGS: [&str; 5] =
    ["num_heads", "scale", "mask_filter_value", "unidirectional", "qkv_hidden_sizes"];

/// Which keys a padding mask lets each query see, in any of the forms that it comes in.
fn unpadded(b: &mut Builder, mask: Value, keys: &Formula, batch: &Dim) -> Result<Formula> {
    Ok(match b.rank(mask) {
        1 if b.size(mask, 0)? == *batch => keys.lt(per_entry(b, mask)?),
        1 => {
            // The end of each entry, and then, if the mask is twice as long, each start.
            let length = b.size(mask, 0)?;
            let parts = length.floor_div(batch).maximum(1).minimum(2);
            let fits = Condition::Equal(length.clone(), batch * parts);
            b.require(fits, "a mask of lengths must have one or two for each batch entry")?;
            let both = b.pad(mask, 0, &Dim::ZERO, &(batch * 2 - length), 0)?;
            let (ends, starts) = (b.narrow(both, 0, 0, batch)?, b.narrow(both, 0, batch, batch)?);
            keys.lt(per_entry(b, ends)?) & keys.ge(per_entry(b, starts)?)
        }
        2 => of(b.unsqueeze(mask, 1).and_then(|mask| b.unsqueeze(mask, 1))?).gt(0),
        3 => of(b.unsqueeze(mask, 1)?).gt(0),
        _ => bail!("the mask {} is not supported", b.ty(mask)),
    })
}

/// Attention of heads, with a padding mask and a bias, as `[batch, position, feature]`.
fn attend(
    b: &mut Builder,
    node: &Node,
    [query, key, value]: [Value; 3],
    mask: usize,
    past: &Dim,
) -> Result<Value> {
    let mut all = scores(b, node, query, key)?;
    let ([queries, keys], shape) = (positions(b, all)?, b.shape(all));
    if let Some(mask) = node.optional(mask)? {
        let penalty = unpadded(b, mask, &keys, &shape[0])?
            .select(0.0, node.float("mask_filter_value", -1e4)?);
        all = (of(all) + penalty.cast(b.dtype(all))).build(b)?;
    }
    all = plus(b, all, node.optional(5)?)?;
    if node.flag("unidirectional", false)? {
        all = keys.le(queries + past).select(all, f64::from(f32::MIN)).build(b)?;
    }
    let weights = b.coerce(all, &shape).and_then(|all| b.softmax(all, 3))?;
    let result = weighted(b, weights, value).and_then(|result| join_heads(b, result))?;
    b.cast(result, b.dtype(node.input(0)?))
}

fn attention(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    only(node, 6, &SETTINGS)?;
    let (x, weights, heads) = (node.input(0)?, node.input(1)?, node.count("num_heads", None)?);
    let widths = match node.ints("qkv_hidden_sizes")? {
        Some(widths) => widths.iter().map(|&width| Dim::from(width)).collect(),
        None => vec![shape_of::<2>(b, weights)?[1].floor_div(3); 3],
    };
    ensure!(widths.len() == 3, "qkv_hidden_sizes must have 3 values");
    let all = b.matmul(x, weights).and_then(|all| plus(b, all, node.optional(2)?))?;
    let mut parts = [all; 3];
    for (part, piece) in parts.iter_mut().zip(pieces(b, all, 2, &widths)?) {
        *part = split_heads(b, piece, heads)?;
    }
    let mut before = Dim::ZERO;
    if let Some(past) = node.optional(4)? {
        before = b.size(past, 3)?;
        for (which, part) in parts[1..].iter_mut().enumerate() {
            *part = select(b, past, 0, which).and_then(|past| b.concat(&[past, *part], 2))?;
        }
    }
    let mut outputs = vec![attend(b, node, parts, 3, &before)?];
    outputs.extend(node.wants(1).then(|| b.stack(&parts[1..], 0)).transpose()?);
    Ok(outputs)
}

fn multi_head(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    only(node, 8, &SETTINGS)?;
    let (heads, query) = (node.count("num_heads", None)?, node.input(0)?);
    let (mut parts, mut start) = ([query; 3], Dim::ZERO);
    for (which, part) in parts.iter_mut().enumerate() {
        // Five axes pack this part together with those after it.
        let packed = (0..=which).find(|&at| node.input(at).is_ok_and(|x| b.rank(x) == 5));
        let source = node.input(packed.unwrap_or(which))?;
        *part = match packed {
            Some(at) => select(b, source, 3, which - at).and_then(|x| b.transpose(x, 1, 2))?,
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
    Ok(vec![attend(b, node, parts, 4, &before)?, parts[1], parts[2]])
}

/// The rows of the tables of cosines and sines at `table` and after it.
fn angles(b: &mut Builder, node: &Node, table: usize, places: Value) -> Result<[Value; 2]> {
    Ok([b.gather(node.input(table)?, &[places])?, b.gather(node.input(table + 1)?, &[places])?])
}

fn rotary(b: &mut Builder, node: &Node, x: Value) -> Result<Value> {
    only(node, 4, &["interleaved", "num_heads", "rotary_embedding_dim", "scale"])?;
    ensure!(node.float("scale", 1.0)? == 1.0, "a scale other than 1 is not supported");
    let (mut places, [_, pairs]) = (b.as_indices(node.input(1)?)?, shape_of(b, node.input(2)?)?);
    let heads = match node.int("num_heads", 0)? {
        _ if b.rank(x) == 4 => x,
        0 => {
            let count =
                known::fixed(b, "the number of heads", &b.size(x, 2)?.floor_div(pairs * 2))?;
            split_heads(b, x, count)?
        }
        _ => split_heads(b, x, node.count("num_heads", None)?)?,
    };
    if b.rank(places) < 2 {
        let steps = b.iota_along(&[Dim::ONE, b.size(heads, 2)?], 1)?;
        places = b.reshape(places, &[]).and_then(|start| b.add(steps, start))?;
    }
    let angles = angles(b, node, 2, places)?;
    let turned = rotate(b, heads, angles, node.flag("interleaved", false)?)?;
    if b.rank(x) == 3 { join_heads(b, turned) } else { Ok(turned) }
}

fn grouped(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    let known = ["num_heads", "kv_num_heads", "scale", "softcap", "local_window_size", "causal"];
    only(
        node,
        11,
        &[&known[..], &["do_rotary", "rotary_interleaved", "smooth_softmax", "qk_norm_epsilon"]]
            .concat(),
    )?;
    ensure!(node.int("smooth_softmax", -1)? != 1, "smooth_softmax is not supported");
    let (heads, shared) = (node.count("num_heads", None)?, node.count("kv_num_heads", None)?);
    let (x, dtype) = (node.input(0)?, b.dtype(node.input(0)?));
    let mut parts = match node.optional(1)? {
        Some(key) => vec![
            split_heads(b, x, heads)?,
            split_heads(b, key, shared)?,
            split_heads(b, node.input(2)?, shared)?,
        ],
        None => split_heads(b, x, heads + 2 * shared)
            .and_then(|all| pieces(b, all, 1, &[heads, shared, shared].map(Dim::from)))?,
    };
    let ([batch, _, length, width], total) =
        (shape_of(b, parts[1])?, known::size(b, node.input(6)?, None)?);
    // Each entry has its own count of earlier tokens, and none in a first, right-padded prompt.
    let lengths = of(b.reshape(node.input(5)?, &[batch.clone(), Dim::ONE])?).cast(DType::I64) + 1;
    let before = of(&total).eq(&length).select(0, &lengths - &length);
    let places = (before + b.iota(&length)?).build(b)?;
    if node.flag("do_rotary", false)? {
        let stated =
            node.optional(9)?.map(|stated| b.coerce(stated, &b.shape(places))).transpose()?;
        let angles = angles(b, node, 7, stated.unwrap_or(places))?;
        for part in &mut parts[..2] {
            let turned = widen(b, *part)
                .and_then(|x| rotate(b, x, angles, node.flag("rotary_interleaved", false)?))?;
            *part = b.cast(turned, dtype)?;
        }
    }
    let grid = [batch.clone(), shared.into(), length];
    let slots = [b.iota_along(&grid, 0)?, b.iota_along(&grid, 1)?, b.unsqueeze(places, 1)?];
    for (part, past) in parts[1..].iter_mut().zip([node.optional(3)?, node.optional(4)?]) {
        let past = past.map_or_else(
            || zeros(b, dtype, &[batch.clone(), shared.into(), Dim::ZERO, width.clone()]),
            Ok,
        )?;
        let cache = b.pad(past, 2, &Dim::ZERO, &(&total - b.size(past, 2)?).maximum(0), 0.0)?;
        *part = b.scatter(cache, &slots, *part, None)?;
    }
    let (key, value) = (b.narrow(parts[1], 2, 0, &total)?, b.narrow(parts[2], 2, 0, &total)?);
    let all = scores(b, node, parts[0], key).and_then(|all| soft_capped(b, node, all))?;
    let (all, keys, place) =
        (plus(b, all, node.optional(10)?)?, of(b.iota(&total)?), of(b.unsqueeze(slots[2], 3)?));
    let mut seen = match node.flag("causal", true)? {
        true => keys.le(&place),
        false => keys.lt(lengths.build(b).and_then(|lengths| per_entry(b, lengths))?),
    };
    if let window @ 0.. = node.int("local_window_size", -1)? {
        seen = seen & (place - keys).lt(window);
    }
    let weights = seen.select(all, f64::NEG_INFINITY).build(b).and_then(|all| b.softmax(all, 3))?;
    let result = weighted(b, weights, value).and_then(|result| join_heads(b, result))?;
    Ok(vec![b.cast(result, dtype)?, parts[1], parts[2]])
}
