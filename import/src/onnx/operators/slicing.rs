//! Operators that cut pieces from a tensor, or pad it.

use tensorkiln_ir::graph::Condition;
use tensorkiln_ir::limits::MAX_TENSOR_BYTES;
use tensorkiln_ir::{Atom, DType, Dim, Op, Result, Symbol, Value, ensure};
use tensorkiln_ops::{Builder, Formula, known, of};

use crate::onnx::convert::node::{Node, distinct_axes, missing};
use crate::onnx::convert::operator::{Operator, many, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("CenterCropPad", center_crop_pad),
    one("Pad", pad).note("`axes` must be known at load"),
    one("Slice", slice).note("`axes` must be known at load"),
    many("Split", split),
    one("Trilu", trilu),
];

/// No axis is this long, and clamping to it keeps the arithmetic of a slice exact.
const FAR: i64 = MAX_TENSOR_BYTES;

fn slice(b: &mut Builder, node: &Node) -> Result<Value> {
    let mut x = node.input(0)?;
    let mut bounds = |name, position| {
        let list = node.list(b, name, position)?.ok_or_else(|| missing(name))?;
        known::elements(b, list)
    };
    let (starts, ends) = (bounds("starts", 1)?, bounds("ends", 2)?);
    let count = starts.len();
    let axes = node.known_list(b, "axes", 3)?.unwrap_or_else(|| (0..count as i64).collect());
    let steps = match node.optional(4)? {
        Some(steps) => known::elements(b, steps)?,
        None => vec![b.scalar(DType::I64, 1.0)?; count],
    };
    let alike = [ends.len(), axes.len(), steps.len()] == [count; 3];
    ensure!(alike, "starts, ends, axes and steps must have one length");
    for (at, axis) in distinct_axes(&axes, b.rank(x))?.into_iter().enumerate() {
        let ends = [starts[at], ends[at]];
        x = match known::int(b, steps[at]) {
            Ok(step) => slice_axis(b, x, axis, ends, step)?,
            Err(_) => slice_by_gather(b, x, axis, ends, steps[at])?,
        };
    }
    Ok(x)
}

/// A slice whose step is known only while the model runs.
fn slice_by_gather(
    b: &mut Builder,
    x: Value,
    axis: usize,
    ends: [Value; 2],
    step: Value,
) -> Result<Value> {
    let (extent, step) = (b.size(x, axis)?, of(b.as_indices(step)?).clamp(-FAR, FAR));
    let moves = step.ne(0).build(b).and_then(|moves| known::truth(b, moves))?;
    b.require(Condition::Equal(moves, Dim::ONE), "a slice's step cannot be 0")?;
    let back = step.lt(0).cast(DType::I64);
    let [start, end] = [0, 1].map(|which| {
        let (at, high) = (of(ends[which]), of(&extent) - &back);
        at.lt(0).select(at.min(0) + &extent, &at).clamp(-back.clone() * which, high)
    });
    let distance = step.lt(0).select(&start - &end, &end - &start).max(0);
    let size = ((distance + step.abs() - 1) / step.abs()).build(b)?;
    let size = known::size(b, size, Some(extent))?;
    let positions = (of(b.iota(&size)?) * step + start).build(b)?;
    b.take(x, positions, axis)
}

fn slice_axis(
    b: &mut Builder,
    x: Value,
    axis: usize,
    ends: [Value; 2],
    step: i64,
) -> Result<Value> {
    ensure!(step != 0, "a slice's step cannot be 0");
    let (extent, step) = (b.size(x, axis)?, step.clamp(-FAR, FAR));
    let mut known = ends.map(|at| known::as_size(b, at));
    // Some exporters write the greatest 32-bit integer for "to the end".
    for at in known.iter_mut().flatten().filter(|at| **at == i64::from(i32::MAX)) {
        let fits = Condition::AtMost(extent.clone(), at.clone());
        b.require(fits, "the axis is too long for a 32-bit position")?;
        *at = FAR.into();
    }
    let (start, size) = match &known {
        [Some(start), Some(end)] => simplest_range(&extent, [start, end], step),
        [known_start, _] => {
            let [start, end] = [0, 1].map(|which| {
                let (at, (low, high)) = (of(ends[which]), limits(&extent, which, step));
                at.lt(0).select(at.min(0) + &extent, &at).clamp(low, high)
            });
            let size = ((((end - &start) * step.signum()).max(0) + (step.abs() - 1)) / step.abs())
                .build(b)?;
            let start = match known_start {
                Some(start) => place(&extent, start, 0, step),
                None => {
                    start.max(0).build(b).and_then(|x| b.define_size(x, Some(extent.clone())))?
                }
            };
            (start, b.define_size(size, Some(extent))?)
        }
    };
    b.push(Op::Slice { axis, start, step, size }, &[x])
}

/// What a slice's start (0) or end (1) is clamped to.
fn limits(extent: &Dim, which: usize, step: i64) -> (i64, Dim) {
    if step > 0 { (0, extent.clone()) } else { (-(which as i64), extent - 1) }
}

fn place(extent: &Dim, at: &Dim, which: usize, step: i64) -> Dim {
    let (low, high) = limits(extent, which, step);
    match at.as_const() {
        Some(at) if at >= FAR => high,
        Some(at) if at <= -FAR => high.minimum(low),
        _ => (at + extent * (-at).maximum(0).minimum(1)).maximum(low).minimum(high),
    }
}

/// The first position and the size of a slice.
fn range(extent: &Dim, [start, end]: [&Dim; 2], step: i64) -> (Dim, Dim) {
    let (start, end) = (place(extent, start, 0, step), place(extent, end, 1, step));
    let size = ((end - &start) * step.signum()).maximum(0).ceil_div(step.abs());
    (start, size)
}

/// As [`range`], without the clamping that matters only if the axis is empty.
///
/// In `x[n - 1:]` of `2n - 1` elements the start is negative when `n` is 0, and saying so would
/// bury the size, `n`, under minima that every later size inherits.
fn simplest_range(extent: &Dim, ends: [&Dim; 2], step: i64) -> (Dim, Dim) {
    let with = |dim: &Dim, symbols: &[Symbol], new: &dyn Fn(Dim) -> Dim| {
        dim.substitute(&mut |atom| match atom {
            Atom::Symbol(own) if symbols.contains(own) => Some(new(own.clone().into())),
            _ => None,
        })
    };
    let at_zero =
        |dim: &Dim, symbol: &Symbol| with(dim, std::slice::from_ref(symbol), &|_| Dim::ZERO);
    let mut needed = extent.symbols();
    needed.retain(|symbol| symbol.bound().is_none() && at_zero(extent, symbol).is_at_most(0));
    let [raised, start, end] = [extent, ends[0], ends[1]].map(|dim| with(dim, &needed, &|n| n + 1));
    let (start, size) = range(&raised, [&start, &end], step);
    let [start, size] = [start, size].map(|dim| with(&dim, &needed, &|n| n - 1));
    let holds_at_zero =
        |symbol| at_zero(&size, symbol) == 0 || at_zero(extent, symbol).is_at_most(-1);
    if needed.iter().all(holds_at_zero) { (start, size) } else { range(extent, ends, step) }
}

/// Cuts an axis into pieces of `sizes`, which must add up to it.
pub(super) fn pieces(b: &mut Builder, x: Value, axis: usize, sizes: &[Dim]) -> Result<Vec<Value>> {
    let (extent, total) = (b.size(x, axis)?, sizes.iter().cloned().sum());
    let message = format!("pieces of {sizes:?} do not make up an axis of {extent}");
    b.require(Condition::Equal(extent, total), message)?;
    let mut end = Dim::ZERO;
    let piece = |size: &Dim| {
        end = &end + size;
        b.narrow(x, axis, &end - size, size)
    };
    sizes.iter().map(piece).collect()
}

/// Cuts an axis into `COUNT` equal pieces.
pub(super) fn equal_pieces<const COUNT: usize>(
    b: &mut Builder,
    x: Value,
    axis: usize,
) -> Result<[Value; COUNT]> {
    let pieces = pieces(b, x, axis, &vec![b.size(x, axis)?.floor_div(COUNT); COUNT])?;
    Ok(std::array::from_fn(|at| pieces[at]))
}

fn split(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    let (x, count) = (node.input(0)?, node.stored.outputs.len());
    let axis = node.axis(b, x, 0)?;
    let stated = node.count("num_outputs", Some(count))?;
    ensure!(stated == count, "num_outputs is {stated}, but there are {count} outputs");
    let sizes = match node.list(b, "split", 1)?.filter(|&sizes| b.ty(sizes).count() != 0) {
        Some(sizes) => known::sizes(b, sizes)?,
        None if node.opset < 18 => vec![b.size(x, axis)?.floor_div(count); count],
        None => {
            let extent = b.size(x, axis)?;
            let each = extent.ceil_div(count);
            (0..count).map(|at| (&extent - &each * at).maximum(0).minimum(&each)).collect()
        }
    };
    ensure!(sizes.len() == count, "there are {} pieces for {count} outputs", sizes.len());
    pieces(b, x, axis, &sizes)
}

fn pad(b: &mut Builder, node: &Node) -> Result<Value> {
    let mut x = node.input(0)?;
    let mode = node.choice("mode", &["constant", "reflect", "edge", "wrap"])?;
    let pads = node.list(b, "pads", 1)?.ok_or_else(|| missing("pads"))?;
    let pads = known::elements(b, pads)?;
    let axes = match node.known_list(b, "axes", 3)? {
        Some(axes) => distinct_axes(&axes, b.rank(x))?,
        None => (0..b.rank(x)).collect(),
    };
    ensure!(pads.len() == 2 * axes.len(), "{} pads are given for {} axes", pads.len(), axes.len());
    let fill = match node.filled(b, 2)? {
        Some(fill) => fill,
        None => b.scalar(b.dtype(x), node.float("value", 0.0)?)?,
    };
    for (at, &axis) in axes.iter().enumerate() {
        let (ends, size) = ([pads[at], pads[at + axes.len()]], b.size(x, axis)?);
        let is_inside = |pad: &Dim| pad.is_within(&size);
        x = match ends.map(|end| known::as_size(b, end)) {
            [Some(before), Some(after)] if mode == "constant" || before == 0 && after == 0 => {
                b.pad(x, axis, &before, &after, fill)?
            }
            [Some(before), Some(after)]
                if mode == "reflect" && is_inside(&before) && is_inside(&after) =>
            {
                let head = b.slice(x, axis, &before, -1, &before)?;
                let tail = b.slice(x, axis, &(&size - 2), -1, &after)?;
                b.concat(&[head, x, tail], axis)?
            }
            // Only the margins need a gather.
            [Some(before), Some(after)] if before.is_non_negative() && after.is_non_negative() => {
                let mut margin = |start: Dim, count: Dim| {
                    let at = of(b.iota(&count)?) + start;
                    let positions = source(mode, &at, &of(&size)).build(b)?;
                    b.take(x, positions, axis)
                };
                let parts = [margin(-&before, before)?, x, margin(size.clone(), after)?];
                b.concat(&parts, axis)?
            }
            _ => pad_by_gather(b, x, axis, ends, mode, fill)?,
        };
    }
    Ok(x)
}

/// The element that padding copies to position `at`, which may lie outside an axis of `size`.
fn source(mode: &str, at: &Formula, size: &Formula) -> Formula {
    let (wrapped, last) = (|period: &Formula| (at % period + period) % period, size - 1);
    match mode {
        "wrap" => wrapped(size),
        "reflect" => &last - (wrapped(&(&last * 2)) - &last).abs(),
        _ => at.clamp(0, last),
    }
}

/// Pads an axis in any mode, by counts that only the data may tell. Negative ones crop it first.
fn pad_by_gather(
    b: &mut Builder,
    mut x: Value,
    axis: usize,
    ends: [Value; 2],
    mode: &str,
    fill: Value,
) -> Result<Value> {
    let (size, [before, after]) = (b.size(x, axis)?, ends.map(of));
    let total =
        (&before + &after + &size).build(b).and_then(|total| known::size(b, total, None))?;
    let kept = of((before.min(0) + after.min(0) + &size).build(b)?);
    let at = of(b.iota(&total)?) - before.max(0);
    let mut positions = source(mode, &at, &kept) - before.min(0);
    if mode == "constant" {
        x = b.pad(x, axis, &Dim::ZERO, &Dim::ONE, fill)?;
        positions = (at.ge(0) & at.lt(kept)).select(positions, size);
    }
    let positions = positions.build(b)?;
    b.take(x, positions, axis)
}

fn center_crop_pad(b: &mut Builder, node: &Node) -> Result<Value> {
    let (mut x, sizes) = (node.input(0)?, known::sizes(b, node.input(1)?)?);
    let axes = match node.ints("axes")? {
        Some(axes) => distinct_axes(axes, b.rank(x))?,
        None => (0..b.rank(x)).collect(),
    };
    ensure!(sizes.len() == axes.len(), "{} sizes are given for {} axes", sizes.len(), axes.len());
    for (axis, size) in axes.into_iter().zip(sizes) {
        let growth = &size - b.size(x, axis)?;
        let (added, removed) = (growth.maximum(0), (-&growth).maximum(0));
        let before = added.floor_div(2);
        x = b.pad(x, axis, &before, &(added - &before), 0.0)?;
        x = b.narrow(x, axis, removed.floor_div(2), size)?;
    }
    Ok(x)
}

fn trilu(b: &mut Builder, node: &Node) -> Result<Value> {
    let x = node.input(0)?;
    let square = &b.shape(x)[b.axis(x, -2)?..];
    let diagonal = of(b.iota_along(square, 1)?) - b.iota_along(square, 0)?;
    let k = match node.optional(1)? {
        Some(k) => of(b.reshape(k, &[])?).cast(DType::I64),
        None => of(0),
    };
    let kept = if node.flag("upper", true)? { diagonal.ge(k) } else { diagonal.le(k) };
    kept.select(x, 0).build(b)
}
