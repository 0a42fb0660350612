//! Attention and rotary embedding. Heads are `[batch, head, position, feature]` throughout.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{DType, Dim, Result, Value, ensure};
use tensorkiln_ops::iterate::Pass;
use tensorkiln_ops::{Builder, Formula, iterate, of};

use super::quantize::repeat_each;
use super::slicing::equal_pieces;
use super::{as_float, widen, working_type};
use crate::onnx::convert::Converter;
use crate::onnx::convert::node::{Item, Node, shape_of};
use crate::onnx::convert::operator::{Operator, many, nested, one};

pub(super) const OPERATORS: &[Operator] = &[
    many("Attention", attention),
    // The size of a chunk is a hint for speed.
    many("LinearAttention", linear).ignoring(&["chunk_size"]),
    one("RotaryEmbedding", |b, n| as_float(b, n, |b, x| rotary(b, n, x))),
];

pub(super) const PREVIEW_OPERATORS: &[Operator] = &[nested("FlexAttention", flex)];

/// `[batch, position, heads * feature]` as heads.
pub(super) fn split_heads(b: &mut Builder, x: Value, heads: usize) -> Result<Value> {
    let [batch, length, width] = shape_of(b, x)?;
    let x = b.reshape(x, &[batch, length, heads.into(), width.floor_div(heads)])?;
    b.transpose(x, 1, 2)
}

/// `x`, which already is heads. Its shape says how many, whatever the attribute `count` does.
pub(super) fn stating_heads(node: &Node, count: &str, x: Value) -> Value {
    node.ignore(&[count]);
    x
}

pub(super) fn join_heads(b: &mut Builder, x: Value) -> Result<Value> {
    let parts @ [batch, heads, length, width] = &shape_of(b, x)?;
    b.rearrange(x, parts, &[0, 2, 1, 3], &[batch.clone(), length.clone(), heads * width])
}

/// Keys or values with each head repeated for the query heads that share it.
fn shared(b: &mut Builder, x: Value, [batch, heads]: [&Dim; 2]) -> Result<Value> {
    let [_, own, _, _] = shape_of(b, x)?;
    let x = widen(b, x).and_then(|x| b.coerce_axis(x, 0, batch))?;
    let x = if own == *heads { x } else { repeat_each(b, x, 1, &heads.floor_div(own))? };
    b.coerce_axis(x, 1, heads)
}

/// The scaled product of each query with each key, in the working type. A scale of 0 is none.
pub(super) fn scores(b: &mut Builder, node: &Node, query: Value, key: Value) -> Result<Value> {
    let [batch, heads, _, width] = shape_of(b, query)?;
    let key = shared(b, key, [&batch, &heads]).and_then(|key| b.transpose(key, 2, 3))?;
    let products = widen(b, query).and_then(|query| b.matmul(query, key))?;
    (of(products) * scale(node, &width)?.cast(b.dtype(products))).build(b)
}

fn scale(node: &Node, width: &Dim) -> Result<Formula> {
    let stated = node.optional_float("scale")?.filter(|&scale| scale != 0.0);
    Ok(stated.map_or_else(|| of(1.0) / of(width).cast(DType::F64).sqrt(), of))
}

pub(super) fn soft_capped(b: &mut Builder, node: &Node, scores: Value) -> Result<Value> {
    match node.float("softcap", 0.0)? {
        ..=0.0 => Ok(scores),
        cap => ((of(scores) / cap).tanh() * cap).build(b),
    }
}

pub(super) fn weighted(b: &mut Builder, weights: Value, value: Value) -> Result<Value> {
    let [batch, heads, _, _] = shape_of(b, weights)?;
    let value = shared(b, value, [&batch, &heads])?;
    let weights = b.cast(weights, b.dtype(value))?;
    b.matmul(weights, value)
}

/// The positions of the queries and of the keys, shaped to broadcast against the scores.
pub(super) fn positions(b: &mut Builder, scores: Value) -> Result<[Formula; 2]> {
    let [_, _, queries, keys] = shape_of(b, scores)?;
    let queries = b.iota(&queries).and_then(|queries| b.unsqueeze(queries, 1))?;
    Ok([of(queries), of(b.iota(&keys)?)])
}

/// A vector with one integer for each batch entry, shaped to broadcast against the scores.
pub(super) fn per_entry(b: &mut Builder, x: Value) -> Result<Formula> {
    Ok(of(b.along_axis(x, 0, 4)?).cast(DType::I64))
}

fn attention(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    let (dtype, is_flat) = (b.dtype(node.input(0)?), b.rank(node.input(0)?) == 3);
    let mut heads = |at, count| match node.input(at)? {
        x if b.rank(x) == 3 => split_heads(b, x, node.count(count, None)?),
        x => Ok(stating_heads(node, count, x)),
    };
    let (query, mut key, mut value) =
        (heads(0, "q_num_heads")?, heads(1, "kv_num_heads")?, heads(2, "kv_num_heads")?);
    let mut offset = of(0);
    if let Some(past) = node.optional(4)? {
        offset = of(b.size(past, 2)?);
        (key, value) = (b.concat(&[past, key], 2)?, b.concat(&[node.input(5)?, value], 2)?);
    }
    let raw = scores(b, node, query, key)?;
    let (capped, shape) = (soft_capped(b, node, raw)?, b.shape(raw));
    let ([queries, keys], mut allowed) = (positions(b, raw)?, Vec::new());
    if let Some(lengths) = node.optional(6)? {
        let lengths = per_entry(b, lengths)?;
        allowed.push(keys.lt(&lengths));
        offset = if node.optional(4)?.is_none() { lengths - &shape[2] } else { offset };
    }
    let place = queries + offset;
    let (left, right) = (node.int("left_window_size", -1)?, node.int("right_window_size", -1)?);
    allowed.extend(node.flag("is_causal", false)?.then(|| keys.le(&place)));
    allowed.extend((left >= 0).then(|| (&place - &keys).le(left)));
    allowed.extend((right >= 0).then(|| (&keys - &place).le(right)));
    let mut bias = None;
    if let Some(mask) = node.optional(3)? {
        let (last, is_flag) = (b.axis(mask, -1)?, b.dtype(mask) == DType::Bool);
        let missing = (&shape[3] - b.size(mask, last)?).maximum(0);
        let mask =
            b.pad(mask, last, &Dim::ZERO, &missing, if is_flag { 0.0 } else { f64::NEG_INFINITY })?;
        let mask = of(b.coerce_axis(mask, last, &shape[3])?);
        if is_flag { allowed.push(mask) } else { bias = Some(mask.cast(b.dtype(raw))) }
    }
    if let Some(allowed) = allowed.into_iter().reduce(|a, b| a & b) {
        bias = Some(allowed.select(bias.unwrap_or(of(0.0)), f64::NEG_INFINITY).cast(b.dtype(raw)));
    }
    let bias = bias.map(|bias| bias.build(b)).transpose()?;
    let biased = bias.map_or(Ok(capped), |bias| {
        b.broadcast_to(bias, &shape).and_then(|bias| b.add(capped, bias))
    })?;
    let precision = node.dtype("softmax_precision")?.map_or(b.dtype(raw), working_type);
    let mut weights = b.cast(biased, precision).and_then(|biased| b.softmax(biased, 3))?;
    let mut result = weighted(b, weights, value)?;
    // A query that may see no key gives zeros. Under a causal mask alone there is none.
    if let Some(bias) = bias
        .filter(|_| left >= 0 || [3, 6].iter().any(|&at| !matches!(node.item(at), Item::Absent)))
    {
        let blind =
            of(b.reduce(Reduction::Max, bias, &[b.rank(bias) - 1], true)?).eq(f64::NEG_INFINITY);
        (weights, result) =
            (blind.select(0.0, weights).build(b)?, blind.select(0.0, result).build(b)?);
    }
    let result = if is_flat { join_heads(b, result)? } else { result };
    let stage = node.int("qk_matmul_output_mode", 0)?;
    ensure!((0..4).contains(&stage), "qk_matmul_output_mode cannot be {stage}");
    Ok(vec![
        b.cast(result, dtype)?,
        key,
        value,
        b.cast([raw, capped, biased, weights][stage as usize], dtype)?,
    ])
}

fn flex<'m>(converter: &mut Converter<'m>, b: &mut Builder, node: &Node<'m>) -> Result<Vec<Item>> {
    let mut modified = |b: &mut Builder, name, x| {
        if node.attribute(name).is_none() {
            return Ok(x);
        }
        let outputs = converter.graph(b, node.graph(name)?, vec![Item::Tensor(x)])?;
        ensure!(outputs.len() == 1, "{name} must yield one tensor");
        b.coerce(outputs[0].tensor()?, &b.shape(x))
    };
    let scores = scores(b, node, node.input(0)?, node.input(1)?)?;
    let scores = b.cast(scores, node.dtype("softmax_precision")?.unwrap_or(b.dtype(scores)))?;
    let weights = modified(b, "score_mod", scores).and_then(|scores| b.softmax(scores, 3))?;
    let result = modified(b, "prob_mod", weights)
        .and_then(|weights| weighted(b, weights, node.input(2)?))?;
    Ok(vec![Item::Tensor(b.cast(result, b.dtype(node.input(0)?))?)])
}

/// Turns pairs of the first features of each head. `angles` are (cos, sin), `[batch, position,
/// pair]`, and say how many features turn.
pub(super) fn rotate(
    b: &mut Builder,
    x: Value,
    angles: [Value; 2],
    interleaved: bool,
) -> Result<Value> {
    let (mut shape, pairs) =
        (shape_of::<4>(b, x)?.to_vec(), shape_of::<3>(b, angles[0])?[2].clone());
    let rest = &shape[3] - &pairs * 2;
    let (turning, still) = (b.narrow(x, 3, 0, &pairs * 2)?, b.narrow(x, 3, &pairs * 2, &rest)?);
    shape[3] = pairs.clone();
    let mut spread =
        |x| b.unsqueeze(x, 1).and_then(|x| widen(b, x)).and_then(|x| b.broadcast_to(x, &shape));
    let (cos, sin) = (spread(angles[0])?, spread(angles[1])?);
    let [first, second] = match interleaved {
        true => [
            b.slice(turning, 3, &Dim::ZERO, 2, &pairs)?,
            b.slice(turning, 3, &Dim::ONE, 2, &pairs)?,
        ],
        false => equal_pieces(b, turning, 3)?,
    };
    let parts = [
        (of(first) * cos - of(second) * sin).build(b)?,
        (of(first) * sin + of(second) * cos).build(b)?,
    ];
    let turned = match interleaved {
        true => b.stack(&parts, 4).and_then(|both| b.reshape(both, &b.shape(turning)))?,
        false => b.concat(&parts, 3)?,
    };
    if rest == 0 { Ok(turned) } else { b.concat(&[turned, still], 3) }
}

/// The rows of a table at `positions`, of which a negative one is out of range.
pub(super) fn rows_at(b: &mut Builder, table: Value, positions: Value) -> Result<Value> {
    let (positions, rows) = (of(b.as_indices(positions)?), b.size(table, 0)?);
    let positions = positions.lt(0).select(&positions - rows, &positions).build(b)?;
    b.gather(table, &[positions])
}

fn rotary(b: &mut Builder, node: &Node, x: Value) -> Result<Value> {
    let heads = if b.rank(x) == 3 {
        split_heads(b, x, node.count("num_heads", None)?)?
    } else {
        stating_heads(node, "num_heads", x)
    };
    let turning = match node.int("rotary_embedding_dim", 0)? {
        0 => b.size(heads, 3)?,
        stated => stated.into(),
    };
    let mut angles = |at| {
        let table = node.input(at)?;
        let chosen =
            node.optional(3)?.map_or(Ok(table), |positions| rows_at(b, table, positions))?;
        b.coerce_axis(chosen, 2, &turning.floor_div(2))
    };
    let angles = [angles(1)?, angles(2)?];
    let turned = rotate(b, heads, angles, node.flag("interleaved", false)?)?;
    if b.rank(x) == 3 { join_heads(b, turned) } else { Ok(turned) }
}

fn linear(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    let (query_heads, key_heads) =
        (node.count("q_num_heads", None)?, node.count("kv_num_heads", None)?);
    let heads =
        if node.int("v_num_heads", 0)? == 0 { key_heads } else { node.count("v_num_heads", None)? };
    let rule = node.choice("update_rule", &["gated_delta", "linear", "gated", "delta"])?;
    let [batch, length, _] = shape_of(b, node.input(0)?)?;
    let mut split = |at, own: usize, wanted: usize| {
        let x = b.cast(node.input(at)?, DType::F32).and_then(|x| split_heads(b, x, own))?;
        let x = b.coerce_axis(x, 2, &length)?;
        shared(b, x, [&batch, &wanted.into()])
    };
    let readers = query_heads.max(heads);
    let (query, key, value) =
        (split(0, query_heads, readers)?, split(1, key_heads, heads)?, split(2, heads, heads)?);
    let decay = rule.starts_with("gated").then(|| split(4, heads, heads)).transpose()?;
    let rate = rule.ends_with("delta").then(|| split(5, 1, 1)).transpose()?;
    let rate = rate.map(|rate| b.transpose(rate, 1, 3)).transpose()?;
    let shape = [batch.clone(), heads.into(), b.size(key, 3)?, b.size(value, 3)?];
    let (initial, state_type) = match node.optional(3)? {
        Some(past) => {
            (b.cast(past, DType::F32).and_then(|past| b.coerce(past, &shape))?, b.dtype(past))
        }
        None => (b.zeros(DType::F32, &shape)?, b.dtype(node.input(0)?)),
    };
    let stacks = 1 + usize::from(node.wants(2));
    let results = iterate::counted(b, &length, &[initial], &mut |b, at, carried| {
        let token = |b: &mut Builder, x, axis| {
            iterate::element(b, x, 2, at).and_then(|x| b.unsqueeze(x, axis))
        };
        let (mut state, mut update, column) = (carried[0], token(b, value, 2)?, token(b, key, 3)?);
        if let Some(decay) = decay {
            state = (of(token(b, decay, 3)?).exp() * state).build(b)?;
        }
        if let Some(rate) = rate {
            let recalled = b.mul(column, state).and_then(|terms| b.sum(terms, &[2], true))?;
            update = (of(token(b, rate, 3)?) * (of(update) - recalled)).build(b)?;
        }
        let state =
            (of(state) + of(column) * update).build(b).and_then(|state| b.coerce(state, &shape))?;
        let (row, read) = (token(b, query, 2)?, shared(b, state, [&batch, &readers.into()])?);
        let output = b.matmul(row, read).and_then(|output| b.index_axis(output, 2, 0))?;
        Ok(Pass { again: None, carried: vec![state], stacked: [output, state][..stacks].to_vec() })
    })?;
    let output = b.move_axis(results[1], 0, 2).and_then(|output| join_heads(b, output))?;
    let output =
        (of(output) * scale(node, &shape[2])?.cast(DType::F32)).cast(b.dtype(node.input(0)?));
    let mut outputs = vec![output.build(b)?, b.cast(results[0], state_type)?];
    if let Some(&states) = results.get(2) {
        outputs.push(b.transpose(states, 0, 1).and_then(|states| b.cast(states, state_type))?);
    }
    Ok(outputs)
}
