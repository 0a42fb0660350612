//! Operators that cut pieces from a tensor, or pad it.

use tensorkiln_ir::graph::Condition;
use tensorkiln_ir::limits::MAX_TENSOR_BYTES;
use tensorkiln_ir::{DType, Dim, Op, Result, Value, ensure};
use tensorkiln_ops::Builder;

use super::{Operator, many, one};
use crate::onnx::formula::of;
use crate::onnx::known;
use crate::onnx::node::{Node, distinct_axes, missing};

pub(super) const OPERATORS: &[Operator] = &[
    one("CenterCropPad", center_crop_pad),
    one("Pad", pad).note("`axes` must be known at load"),
    one("Slice", slice).note("`axes` and `steps` must be known at load"),
    many("Split", split),
    one("Trilu", trilu),
];

fn slice(b: &mut Builder, node: &Node) -> Result<Value> {
    let mut x = node.input(0)?;
    let mut bounds = |name, position| {
        let list = node.list(b, name, position)?.ok_or_else(|| missing(name))?;
        known::elements(b, list)
    };
    let (starts, ends) = (bounds("starts", 1)?, bounds("ends", 2)?);
    let count = starts.len();
    let axes = node.known_list(b, "axes", 3)?.unwrap_or_else(|| (0..count as i64).collect());
    let steps = node.known_list(b, "steps", 4)?.unwrap_or_else(|| vec![1; count]);
    let alike = [ends.len(), axes.len(), steps.len()] == [count; 3];
    ensure!(alike, "starts, ends, axes and steps must have one length");
    for (at, axis) in distinct_axes(&axes, b.rank(x))?.into_iter().enumerate() {
        x = slice_axis(b, x, axis, [starts[at], ends[at]], steps[at])?;
    }
    Ok(x)
}

fn slice_axis(
    b: &mut Builder,
    x: Value,
    axis: usize,
    ends: [Value; 2],
    step: i64,
) -> Result<Value> {
    ensure!(step != 0, "a slice's step cannot be 0");
    // No axis is this long, and clamping to it keeps the arithmetic exact.
    let far = MAX_TENSOR_BYTES;
    let (extent, step) = (b.size(x, axis)?, step.clamp(-far, far));
    let (lows, high) = if step > 0 { ([0, 0], extent.clone()) } else { ([0, -1], &extent - 1) };
    let mut place = |at: Value, low: i64| match known::as_size(b, at) {
        Some(known) => {
            let place = match known.as_const() {
                Some(at) if at >= far => high.clone(),
                // Some exporters write the greatest 32-bit integer for "to the end".
                Some(at) if at == i64::from(i32::MAX) && extent.as_const().is_none() => {
                    let fits = Condition::AtMost(extent.clone(), at.into());
                    b.require(fits, "the axis is too long for a 32-bit position")?;
                    high.clone()
                }
                Some(at) if at <= -far => high.minimum(low),
                _ => {
                    (&known + &extent * (-&known).maximum(0).minimum(1)).maximum(low).minimum(&high)
                }
            };
            Ok((of(&place), Some(place)))
        }
        None => {
            let place = of(at).lt(0).select(of(at) + &extent, at).clamp(low, &high);
            place.build(b).map(|place| (of(place), None))
        }
    };
    let (start, size) = match [place(ends[0], lows[0])?, place(ends[1], lows[1])?] {
        [(_, Some(start)), (_, Some(end))] => {
            let size = ((end - &start) * step.signum()).maximum(0).ceil_div(step.abs());
            (start, size)
        }
        [(start, known_start), (end, _)] => {
            let size = ((((end - &start) * step.signum()).max(0) + (step.abs() - 1)) / step.abs())
                .build(b)?;
            let size = b.define_size(size, Some(extent.clone()))?;
            let first = start.max(0).build(b)?;
            (known_start.map_or_else(|| b.define_size(first, Some(extent)), Ok)?, size)
        }
    };
    b.push(Op::Slice { axis, start, step, size }, &[x])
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
        let (before, after) =
            (known::offset(b, pads[at])?, known::offset(b, pads[at + axes.len()])?);
        if mode == "constant" {
            x = b.pad(x, axis, &before, &after, fill)?;
        } else if before != 0 || after != 0 {
            let cropped = b.pad(x, axis, &before.minimum(0), &after.minimum(0), fill)?;
            x = extend(b, cropped, axis, [before.maximum(0), after.maximum(0)], mode)?;
        }
    }
    Ok(x)
}

/// Pads an axis with its own elements.
fn extend(b: &mut Builder, x: Value, axis: usize, pads: [Dim; 2], mode: &str) -> Result<Value> {
    let (size, [before, after]) = (b.size(x, axis)?, &pads);
    if mode == "reflect" && pads.iter().all(|pad| (pad + 1).is_at_most(&size)) {
        let ends =
            [b.slice(x, axis, before, -1, before)?, b.slice(x, axis, &(&size - 2), -1, after)?];
        return b.concat(&[ends[0], x, ends[1]], axis);
    }
    let at = of(b.iota(&(&size + before + after))?) - before;
    let wrapped = |period: Dim| (&at % &period + &period) % &period;
    let positions = match mode {
        "edge" => at.clamp(0, &size - 1),
        "wrap" => wrapped(size.clone()),
        _ => of(&size - 1) - (wrapped((&size - 1) * 2) - (&size - 1)).abs(),
    };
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
