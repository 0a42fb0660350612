//! ONNX Runtime's `GroupQueryAttention`, in which each batch entry has a length of its own.

use tensorkiln_ir::graph::Condition;
use tensorkiln_ir::{DType, Dim, Result, Value, ensure};
use tensorkiln_ops::{Builder, Formula, known, of};

use super::fused::plus;
use super::require_off;
use super::rotary::angles;
use crate::onnx::convert::node::{Node, shape_of};
use crate::onnx::convert::operator::{Operator, many};
use crate::onnx::operators::attention::{
    join_heads, per_entry, rotate, scores, soft_capped, split_heads, weighted,
};
use crate::onnx::operators::slicing::pieces;
use crate::onnx::operators::widen;

pub const OPERATORS: &[Operator] = &[
    // These concern only the norms' weights and the output of scores, which are refused.
    many("GroupQueryAttention", grouped)
        .ignoring(&["qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon", "qk_output"])
        .note("No quantized or windowed cache, head sinks or norms"),
];

/// Where a call's tokens lie.
struct Layout {
    /// The most tokens of any entry, the new ones included.
    total: Dim,
    /// Whether there are no earlier tokens. The entries are then padded at their ends.
    is_prompt: Formula,
    /// Each entry's count of tokens, as `[batch, 1]`.
    lengths: Formula,
    /// Each entry's count of earlier tokens, as `[batch, 1]`.
    before: Formula,
    /// The place of each query, as `[batch, position]`.
    places: Value,
}

impl Layout {
    fn of(b: &mut Builder, node: &Node, query: Value) -> Result<Self> {
        let ([batch, _, length, _], total) =
            (shape_of(b, query)?, known::size(b, node.input(6)?, None)?);
        let lengths = of(b.reshape(node.input(5)?, &[batch, Dim::ONE])?).cast(DType::I64) + 1;
        let is_prompt = of(&total).eq(&length);
        let before = is_prompt.select(0, &lengths - &length);
        let misfits =
            (lengths.lt(1) | lengths.gt(&total) | before.lt(0)).cast(DType::I64).build(b)?;
        let misfits = b.sum(misfits, &[0, 1], false).and_then(|all| known::size(b, all, None))?;
        let message = "seqlens_k does not fit the query's length and total_sequence_length";
        b.require(Condition::Equal(misfits, Dim::ZERO), message)?;
        let places = (&before + b.iota(&length)?).build(b)?;
        Ok(Self { total, is_prompt, lengths, before, places })
    }

    /// The positions that turn the queries and the keys. In a prompt, ONNX Runtime counts on from
    /// the first of all stated ones.
    fn positions(&self, b: &mut Builder, stated: Option<Value>) -> Result<Value> {
        let Some(stated) = stated else { return Ok(self.places) };
        let shape = b.shape(self.places);
        let flat = b.reshape(stated, &[b.ty(stated).count()]).and_then(|x| b.as_indices(x))?;
        let own = b.iota(&Dim::product(&shape)).and_then(|own| b.reshape(own, &shape))?;
        let sources = self.is_prompt.select(0, own).build(b)?;
        (of(b.gather(flat, &[sources])?) + self.is_prompt.select(self.places, 0)).build(b)
    }

    /// The cache with the `new` keys or values after each entry's earlier ones, and then zeros.
    /// There are none where a layer shares the cache that another has filled.
    fn extend(&self, b: &mut Builder, past: Option<Value>, new: Value) -> Result<Value> {
        let ([batch, heads, count, width], length) = (shape_of(b, new)?, b.size(self.places, 1)?);
        let fits = Condition::Equal(&count * &count, &count * length);
        b.require(fits, "there must be a key and a value for each query, or none")?;
        let empty = [batch.clone(), heads.clone(), Dim::ZERO, width];
        let past = past.map_or_else(|| b.zeros(b.dtype(new), &empty), Ok)?;
        let cache =
            b.pad(past, 2, &Dim::ZERO, &(&self.total - b.size(past, 2)?).maximum(0), 0.0)?;
        let kept = of(&count).eq(0).select(&self.lengths, &self.before).build(b)?;
        let slots = b.iota(&b.size(cache, 2)?).and_then(|slots| b.unsqueeze(slots, 1))?;
        let cache = of(slots).lt(per_entry(b, kept)?).select(cache, 0.0).build(b)?;
        let places = b.narrow(self.places, 1, 0, &count).and_then(|own| b.unsqueeze(own, 1))?;
        let grid = [batch, heads, count];
        let slots = [b.iota_along(&grid, 0)?, b.iota_along(&grid, 1)?, places];
        b.scatter(cache, &slots, new, None)
    }
}

fn grouped(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    require_off(
        node,
        &["sliding_window_cache", "kv_cache_bit_width", "k_quant_type", "v_quant_type"],
    )?;
    ensure!(node.int("smooth_softmax", -1)? != 1, Unsupported, "smooth_softmax is not supported");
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
    let (layout, interleaved) =
        (Layout::of(b, node, parts[0])?, node.flag("rotary_interleaved", false)?);
    if node.flag("do_rotary", false)? {
        let (positions, pairs) =
            (layout.positions(b, node.optional(9)?)?, b.size(node.input(7)?, 1)?);
        for part in &mut parts[..2] {
            let own = b.narrow(positions, 1, 0, b.size(*part, 2)?)?;
            let angles = angles(b, node, 7, &pairs, own)?;
            let turned = widen(b, *part).and_then(|x| rotate(b, x, angles, interleaved))?;
            *part = b.cast(turned, dtype)?;
        }
    } else {
        // The tables and the positions serve only to turn.
        node.ignore_inputs(&[7, 8, 9]);
    }
    let caches = [
        layout.extend(b, node.optional(3)?, parts[1])?,
        layout.extend(b, node.optional(4)?, parts[2])?,
    ];
    let total = &layout.total;
    let (key, value) = (b.narrow(caches[0], 2, 0, total)?, b.narrow(caches[1], 2, 0, total)?);
    let all = scores(b, node, parts[0], key).and_then(|all| soft_capped(b, node, all))?;
    let bias = node.optional(10)?.map(|bias| b.narrow(bias, 3, 0, total)).transpose()?;
    let (all, keys) = (plus(b, all, bias)?, of(b.iota(total)?));
    let place = of(b.unsqueeze(layout.places, 1).and_then(|places| b.unsqueeze(places, 3))?);
    let mut end = layout.lengths.build(b).and_then(|lengths| per_entry(b, lengths))?;
    let (is_causal, window) = (node.flag("causal", true)?, node.int("local_window_size", -1)?);
    ensure!(is_causal || window < 0, "local_window_size needs causal attention");
    if is_causal {
        end = end.min(&place + 1);
    }
    let start = (window >= 0).then(|| place + 1 - window);
    let seen = start.iter().fold(keys.lt(&end), |seen, start| seen & keys.ge(start));
    let weights = seen.select(all, f64::NEG_INFINITY).build(b).and_then(|all| b.softmax(all, 3))?;
    let mut result = weighted(b, weights, value)?;
    // The window of a query in the padding may hold no key.
    if let Some(start) = start {
        result = start.lt(end).select(result, 0.0).build(b)?;
    }
    let result = join_heads(b, result)?;
    Ok(vec![b.cast(result, dtype)?, caches[0], caches[1]])
}
