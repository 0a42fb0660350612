//! Gathers and scatters, and the operators that find positions.

use tensorkiln_ir::graph::{Condition, Reduction};
use tensorkiln_ir::{DType, Dim, Result, Value, ensure};
use tensorkiln_ops::iterate::Pass;
use tensorkiln_ops::{Builder, iterate, known, of};

use super::working_type;
use crate::onnx::convert::node::{Node, missing};
use crate::onnx::convert::operator::{Operator, many, one};

const DATA_SIZED: &str = "The result's size depends on the data";

pub(super) const OPERATORS: &[Operator] = &[
    one("Compress", compress).note(DATA_SIZED),
    one("Gather", gather),
    one("GatherElements", gather_elements),
    one("GatherND", gather_nd),
    one("NonZero", non_zero).note(DATA_SIZED),
    one("OneHot", one_hot),
    one("ReverseSequence", reverse_sequence),
    one("Scatter", scatter_elements),
    one("ScatterElements", scatter_elements),
    one("ScatterND", scatter_nd),
    one("TensorScatter", tensor_scatter),
    // The result is always sorted, which is also an order for one that need not be.
    many("TopK", top_k).ignoring(&["sorted"]),
    many("Unique", unique).note(DATA_SIZED),
];

fn gather(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, indices) = (node.input(0)?, node.input(1)?);
    let axis = node.axis(b, x, 0)?;
    let (extent, mut shape) = (b.size(x, axis)?, b.shape(x));
    shape.splice(axis..=axis, b.shape(indices));
    let start = match known::as_size(b, indices).filter(|_| b.dtype(indices).is_integer()) {
        Some(index) if index.is_non_negative() => index,
        Some(index) if index.is_at_most(-1) => index + &extent,
        _ => return b.take(x, indices, axis),
    };
    let one = b.narrow(x, axis, start, 1)?;
    b.reshape(one, &shape)
}

fn gather_elements(b: &mut Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    b.gather_along(x, node.input(1)?, node.axis(b, x, 0)?)
}

/// The tuples along the last axis of `indices`, as one tensor for each of their places.
fn coordinates(b: &mut Builder, indices: Value) -> Result<Vec<Value>> {
    let last = b.axis(indices, -1)?;
    let count = known::fixed(b, "the length of an index", &b.size(indices, last)?)?;
    (0..count).map(|place| b.index_axis(indices, last, place)).collect()
}

fn gather_nd(b: &mut Builder, node: &Node) -> Result<Value> {
    let (mut x, indices) = (node.input(0)?, node.input(1)?);
    let batch = node.int("batch_dims", 0)?;
    let fits = (0..b.rank(x).min(b.rank(indices)) as i64).contains(&batch);
    ensure!(fits, "batch_dims cannot be {batch} for {} and {}", b.ty(x), b.ty(indices));
    let (shape, mut all) = (b.shape(indices), Vec::new());
    for axis in 0..batch as usize {
        x = b.coerce_axis(x, axis, &shape[axis])?;
        all.push(b.iota_along(&shape[..shape.len() - 1], axis)?);
    }
    all.extend(coordinates(b, indices)?);
    b.gather(x, &all)
}

type Scatter<'a> = &'a dyn Fn(&mut Builder, Value, Value, Option<Reduction>) -> Result<Value>;

/// Applies `scatter` to (data, updates) with the node's `reduction`.
fn combine(b: &mut Builder, node: &Node, x: Value, scatter: Scatter) -> Result<Value> {
    let (updates, dtype) = (node.input(2)?, b.dtype(x));
    let reduction = match node.choice("reduction", &["none", "add", "mul", "max", "min", "mean"])? {
        "none" => None,
        "max" => Some(Reduction::Max),
        "min" => Some(Reduction::Min),
        "add" => Some(if dtype == DType::Bool { Reduction::Max } else { Reduction::Sum }),
        "mul" => Some(if dtype == DType::Bool { Reduction::Min } else { Reduction::Product }),
        _ => return mean(b, x, updates, scatter),
    };
    scatter(b, x, updates, reduction)
}

fn mean(b: &mut Builder, x: Value, updates: Value, scatter: Scatter) -> Result<Value> {
    let dtype = b.dtype(x);
    let wide = match dtype {
        _ if dtype.is_float() => DType::F64,
        _ if dtype.is_signed() => DType::I64,
        _ => DType::U64,
    };
    let (x, updates) = (b.cast(x, wide)?, b.cast(updates, wide)?);
    let (ones, more) = (b.full_like(x, 1.0)?, b.full_like(updates, 1.0)?);
    let counts = scatter(b, ones, more, Some(Reduction::Sum))?;
    let sums = of(scatter(b, x, updates, Some(Reduction::Sum))?);
    let quotient = &sums / counts;
    match dtype.is_signed() {
        true => (quotient - (sums % counts).lt(0).cast(wide)).cast(dtype).build(b),
        false => quotient.cast(dtype).build(b),
    }
}

fn scatter_elements(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, indices) = (node.input(0)?, node.input(1)?);
    let axis = node.axis(b, x, 0)?;
    combine(b, node, x, &|b, x, updates, reduction| {
        let updates = b.coerce(updates, &b.shape(indices))?;
        b.scatter_along(x, indices, updates, axis, reduction)
    })
}

fn scatter_nd(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, indices) = (node.input(0)?, node.input(1)?);
    let (mut all, shape) = (coordinates(b, indices)?, b.shape(x));
    let mut target = x;
    if all.is_empty() {
        // An empty tuple addresses the whole tensor.
        all.push(b.zeros(DType::I64, &b.shape(indices)[..b.rank(indices) - 1])?);
        target = b.unsqueeze(x, 0)?;
    }
    let written = combine(b, node, target, &|b, x, updates, reduction| {
        let rest = b.shape(x).into_iter().skip(all.len());
        let updates =
            b.coerce(updates, &b.shape(all[0]).into_iter().chain(rest).collect::<Vec<_>>())?;
        b.scatter(x, &all, updates, reduction)
    })?;
    b.reshape(written, &shape)
}

fn tensor_scatter(b: &mut Builder, node: &Node) -> Result<Value> {
    let (cache, update) = (node.input(0)?, node.input(1)?);
    let axis = node.axis(b, cache, -2)?;
    ensure!(axis > 0, "the sequence cannot lie along the batch axis");
    let mut shape = b.shape(cache);
    shape[axis] = b.size(update, axis)?;
    let (update, leading) = (b.coerce(update, &shape)?, &shape[..=axis]);
    let mut all = (0..=axis).map(|at| b.iota_along(leading, at)).collect::<Result<Vec<_>>>()?;
    if let Some(starts) = node.optional(2)? {
        let starts = b.along_axis(starts, 0, leading.len())?;
        all[axis] = b.add(all[axis], starts)?;
    }
    if node.choice("mode", &["linear", "circular"])? == "circular" {
        let length = b.size_value(&b.size(cache, axis)?, DType::I64)?;
        all[axis] = b.modulo(all[axis], length)?;
    }
    b.scatter(cache, &all, update, None)
}

/// The first input and the node's `axis`; with none, the input is flattened.
fn axis_or_flat(b: &mut Builder, node: &Node) -> Result<(Value, usize)> {
    let x = node.input(0)?;
    match node.optional_int("axis")? {
        Some(axis) => Ok((x, b.axis(x, axis)?)),
        None => Ok((b.reshape(x, &[b.ty(x).count()])?, 0)),
    }
}

fn compress(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, axis) = axis_or_flat(b, node)?;
    // As in ONNX Runtime, what the condition has beyond the axis does not count.
    let count = b.ty(node.input(1)?).count();
    let mask = b.reshape(node.input(1)?, std::slice::from_ref(&count))?;
    let mask = b.narrow(mask, 0, 0, count.minimum(b.size(x, axis)?))?;
    b.compress(x, mask, axis)
}

fn non_zero(b: &mut Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    // Old exporters spell `arange(n)` as the positions of n ones.
    if b.rank(x) == 1 && b.as_uniform(x).is_some_and(|value| value.to_f64() != 0.0) {
        return b.iota_along(&[Dim::ONE, b.size(x, 0)?], 1);
    }
    b.nonzero(x)
}

fn one_hot(b: &mut Builder, node: &Node) -> Result<Value> {
    let (indices, depth) =
        (b.cast(node.input(0)?, DType::I64)?, b.cast(node.input(1)?, DType::I64)?);
    let (depth, rank) = (known::size(b, depth, None)?, b.rank(indices) + 1);
    let axis = crate::onnx::convert::node::distinct_axes(&[node.int("axis", -1)?], rank)?[0];
    let [off, on] = super::slicing::equal_pieces(b, node.input(2)?, 0)?;
    let (off, on) = (b.reshape(off, &[])?, b.reshape(on, &[])?);
    let (indices, classes) = (of(b.unsqueeze(indices, axis)?), b.iota(&depth)?);
    let wrapped = indices.lt(0).select(&indices + &depth, &indices);
    wrapped.eq(b.along_axis(classes, axis, rank)?).select(on, off).build(b)
}

/// `[time, batch, ..]` with the first `lengths[batch]` steps of each sequence reversed.
pub(super) fn reverse_prefixes(b: &mut Builder, x: Value, lengths: Value) -> Result<Value> {
    let leading = [b.size(x, 0)?, b.size(x, 1)?];
    let lengths = b.coerce(lengths, &leading[1..])?;
    let (lengths, time) = (of(b.as_indices(lengths)?), of(b.iota_along(&leading, 0)?));
    let source = time.lt(&lengths).select(&lengths - 1 - &time, &time).build(b)?;
    let batch = b.iota_along(&leading, 1)?;
    b.gather(x, &[source, batch])
}

fn reverse_sequence(b: &mut Builder, node: &Node) -> Result<Value> {
    let axes = (node.int("time_axis", 0)?, node.int("batch_axis", 1)?);
    ensure!(matches!(axes, (0, 1) | (1, 0)), "time and batch must be the first two axes");
    let x = b.transpose(node.input(0)?, 0, axes.0 as usize)?;
    let reversed = reverse_prefixes(b, x, node.input(1)?)?;
    b.transpose(reversed, 0, axes.0 as usize)
}

fn top_k(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    let x = node.input(0)?;
    let axis = node.axis(b, x, -1)?;
    let k = match node.optional(1)? {
        Some(k) => known::size(b, k, Some(b.size(x, axis)?))?,
        None => node.optional_int("k")?.ok_or_else(|| missing("k"))?.into(),
    };
    b.require(Condition::AtMost(k.clone(), b.size(x, axis)?), "k is more than the axis holds")?;
    let (values, positions) = b.top_k(x, axis, &k, node.flag("largest", true)?)?;
    Ok(vec![values, positions])
}

/// The positions that sort the rows of a matrix: one stable sort a column, the last one first.
fn sort_rows(b: &mut Builder, rows: Value) -> Result<Value> {
    let (count, width) = (b.size(rows, 0)?, b.size(rows, 1)?);
    let (order, reversed) = (b.iota(&count)?, b.flip(rows, 1)?);
    let sorted = iterate::counted(b, &width, &[order], &mut |b, at, carried| {
        let column = iterate::element(b, reversed, 1, at)?;
        let keys = b.gather(column, carried)?;
        let step = b.argsort(keys, 0, false)?;
        Ok(Pass::carrying(vec![b.gather(carried[0], &[step])?]))
    })?;
    Ok(sorted[0])
}

fn unique(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    let (x, axis) = axis_or_flat(b, node)?;
    let (count, leading) = (b.size(x, axis)?, b.move_axis(x, axis, 0)?);
    let rows = b.reshape(leading, &[count.clone(), Dim::product(&b.shape(leading)[1..])])?;
    let rows = if b.dtype(x).is_half() { b.cast(rows, working_type(b.dtype(x)))? } else { rows };
    let (order, ranks) = (sort_rows(b, rows)?, b.iota(&count)?);
    let (sorted, previous) = (b.gather(rows, &[order])?, (of(ranks) - 1).build(b)?);
    let (own, other) = (of(sorted), of(b.gather(sorted, &[previous])?));
    let differs = (own.ne(&other) & (own.eq(&own) | other.eq(&other))).build(b)?;
    let is_new =
        (of(b.reduce(Reduction::Max, differs, &[1], false)?) | of(ranks).eq(0)).build(b)?;
    let (starts, ones) = (b.compact(is_new)?, b.cast(is_new, DType::I64)?);
    let groups = (of(b.cumsum(ones, 0)?) - 1).build(b)?;
    let mut firsts = b.gather(order, &[starts])?;
    let mut inverse = b.scatter(ranks, &[order], groups, None)?;
    if !node.flag("sorted", true)? {
        let by_appearance = b.argsort(firsts, 0, false)?;
        let places = b.argsort(by_appearance, 0, false)?;
        (firsts, inverse) = (b.gather(firsts, &[by_appearance])?, b.gather(places, &[inverse])?);
    }
    let (empty, one) = (b.full_like(firsts, 0.0)?, b.scalar(DType::I64, 1.0)?);
    let counts = b.scatter(empty, &[inverse], one, Some(Reduction::Sum))?;
    Ok(vec![b.take(x, firsts, axis)?, firsts, inverse, counts])
}
