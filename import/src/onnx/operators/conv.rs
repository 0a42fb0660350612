//! Convolutions, and the attributes of a sliding window that pools share with them.

use tensorkiln_ir::graph::{Condition, Reduction};
use tensorkiln_ir::{DType, Dim, Result, Value, ensure};
use tensorkiln_ops::{Builder, Sliding, known, of};

use super::shape::{per_channel, spatial_shape};
use crate::onnx::convert::node::{Node, shape_of};
use crate::onnx::convert::operator::{Operator, many, one};

pub(super) const OPERATORS: &[Operator] = &[
    many("CausalConvWithState", causal),
    one("Col2Im", col_to_im).note("`block_shape` must be known at load"),
    one("Conv", conv),
    one("ConvTranspose", conv_transpose),
];

pub(super) fn auto_pad(node: &Node) -> Result<&'static str> {
    node.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
}

/// `total` shared between the two ends of an axis, with any odd element at the end or the start.
fn halves(total: Dim, odd_at_end: bool) -> (Dim, Dim) {
    let half = total.floor_div(2);
    if odd_at_end { (half.clone(), total - half) } else { (total - &half, half) }
}

pub(super) fn span(taps: &Dim, sliding: &Sliding) -> Dim {
    (taps - 1) * sliding.dilation + 1
}

/// The strides, dilations and pads as the attributes give them.
pub(super) fn stated_sliding(node: &Node, rank: usize) -> Result<Vec<Sliding>> {
    let (strides, dilations) = (node.counts("strides", rank)?, node.counts("dilations", rank)?);
    let pads = node.ints_for("pads", 2 * rank, 0)?;
    ensure!(pads.iter().all(|pad| i32::try_from(*pad).is_ok()), "the pads {pads:?} are too large");
    let axis = |at: usize| Sliding {
        stride: strides[at],
        dilation: dilations[at],
        padding: (pads[at].into(), pads[rank + at].into()),
    };
    Ok((0..rank).map(axis).collect())
}

/// As [`stated_sliding`], for a node whose `auto_pad` may overrule its pads.
fn overruled_sliding(b: &mut Builder, node: &Node, taps: &[Dim]) -> Result<Vec<Sliding>> {
    require_kernel_shape(b, node, taps)?;
    let mut axes = stated_sliding(node, taps.len())?;
    if auto_pad(node)? != "NOTSET" {
        axes.iter_mut().for_each(|axis| axis.padding = Default::default());
    }
    Ok(axes)
}

pub(super) fn require_kernel_shape(b: &mut Builder, node: &Node, taps: &[Dim]) -> Result<()> {
    let Some(stated) = node.ints("kernel_shape")?.filter(|stated| !stated.is_empty()) else {
        return Ok(());
    };
    let message = format!("kernel_shape is {stated:?}, but the filter has {taps:?}");
    ensure!(stated.len() == taps.len(), "{message}");
    let mut pairs = stated.iter().zip(taps);
    pairs.try_for_each(|(&size, own)| {
        b.require(Condition::Equal(size.into(), own.clone()), &message)
    })
}

/// How windows of `taps` slide over `x`, with `auto_pad` worked out.
pub(super) fn sliding(
    b: &mut Builder,
    node: &Node,
    x: Value,
    taps: &[Dim],
) -> Result<Vec<Sliding>> {
    let (sizes, mode) = (spatial_shape(b, x)?, auto_pad(node)?);
    ensure!(sizes.len() == taps.len(), "a window of {taps:?} does not fit {}", b.ty(x));
    let mut axes = overruled_sliding(b, node, taps)?;
    for ((axis, size), taps) in
        axes.iter_mut().zip(sizes).zip(taps).filter(|_| mode.starts_with("SAME"))
    {
        let covered = (size.ceil_div(axis.stride) - 1) * axis.stride + span(taps, axis);
        axis.padding = halves((covered - size).maximum(0), mode == "SAME_UPPER");
    }
    Ok(axes)
}

pub(super) fn with_bias(b: &mut Builder, x: Value, bias: Option<Value>) -> Result<Value> {
    let Some(bias) = bias else { return Ok(x) };
    let bias = b.cast(bias, b.dtype(x)).and_then(|bias| per_channel(b, bias, x))?;
    b.add(x, bias)
}

fn accumulator(dtype: DType) -> DType {
    if dtype.is_half() { DType::F32 } else { dtype }
}

pub(super) fn conv(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, filter) = (node.input(0)?, node.input(1)?);
    let taps = spatial_shape(b, filter)?;
    let (axes, groups) = (sliding(b, node, x, &taps)?, node.count("group", Some(1))?);
    let sums = b.conv_as(x, filter, &axes, groups, accumulator(b.dtype(x)))?;
    let result = with_bias(b, sums, node.optional(2)?)?;
    b.cast(result, b.dtype(x))
}

fn conv_transpose(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, filter) = (node.input(0)?, node.input(1)?);
    let (sizes, taps, mode) = (spatial_shape(b, x)?, spatial_shape(b, filter)?, auto_pad(node)?);
    let rank = sizes.len();
    ensure!(rank == taps.len(), "{} cannot be convolved with {}", b.ty(x), b.ty(filter));
    let (mut axes, extra) =
        (overruled_sliding(b, node, &taps)?, node.ints_for("output_padding", rank, 0)?);
    let stated = node.ints("output_shape")?.filter(|shape| !shape.is_empty());
    ensure!(stated.is_none_or(|shape| shape.len() >= rank), "output_shape has too few axes");
    for (at, axis) in axes.iter_mut().enumerate() {
        let whole = (&sizes[at] - 1) * axis.stride + span(&taps[at], axis) + extra[at];
        let wanted = match stated {
            Some(shape) => Some(shape[shape.len() - rank + at].into()),
            None => mode.starts_with("SAME").then(|| &sizes[at] * axis.stride),
        };
        if let Some(wanted) = wanted {
            let excess = whole - wanted;
            axis.padding = halves(excess.maximum(0), mode == "SAME_UPPER");
            axis.padding.1 = &axis.padding.1 + excess.minimum(0);
        }
        axis.padding.1 = &axis.padding.1 - extra[at];
    }
    let sums = b.conv_transpose_as(
        x,
        filter,
        &axes,
        node.count("group", Some(1))?,
        accumulator(b.dtype(x)),
    )?;
    let result = with_bias(b, sums, node.optional(2)?)?;
    b.cast(result, b.dtype(x))
}

fn causal(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    let (x, filter) = (node.input(0)?, node.input(1)?);
    let ([_, channels, length], [_, _, taps]) = (shape_of(b, x)?, shape_of(b, filter)?);
    let axis = Sliding { dilation: node.count("dilation", Some(1))?, ..Sliding::default() };
    let history = span(&taps, &axis) - 1;
    let whole = match node.optional(3)? {
        Some(past) => b.coerce_axis(past, 2, &history).and_then(|past| b.concat(&[past, x], 2))?,
        None => b.pad(x, 2, &history, &Dim::ZERO, 0.0)?,
    };
    let groups = channels
        .as_usize()
        .ok_or_else(|| known::needs_size(b, "the number of groups", &channels))?;
    let sums = b.conv_as(whole, filter, &[axis], groups.max(1), accumulator(b.dtype(x)))?;
    let mut result = with_bias(b, sums, node.optional(2)?)?;
    if node.choice("activation", &["none", "silu", "swish"])? != "none" {
        result = b.silu(result)?;
    }
    Ok(vec![b.cast(result, b.dtype(x))?, b.narrow(whole, 2, length, history)?])
}

/// Adds each element of each block to its place in the padded image.
/// Blocks that overlap more than this along an axis are scattered instead of added in layers.
const MOST_OVERLAPS: usize = 16;

/// Joins the axes (tap, step) at `axis` into one of `size`, adding up what meets at `step * stride + tap`.
fn overlap_add(b: &mut Builder, x: Value, axis: usize, stride: usize, size: &Dim) -> Result<Value> {
    let (taps, layers) = (b.size(x, axis)?, b.size(x, axis)?.ceil_div(stride));
    let (steps, total) = (b.size(x, axis + 1)?, size.ceil_div(stride));
    let x = b.pad(x, axis, &Dim::ZERO, &(&layers * stride - taps), 0.0)?;
    let mut sum = b.scalar(b.dtype(x), 0.0)?;
    for layer in 0..known::fixed(b, "a block's size", &layers)? {
        let own = b.narrow(x, axis, layer * stride, stride)?;
        let moved = b.pad(own, axis + 1, &layer.into(), &(&total - &steps - layer), 0.0)?;
        sum = b.add(sum, moved)?;
    }
    let (sum, mut shape) = (b.transpose(sum, axis, axis + 1)?, b.shape(x));
    shape.splice(axis..axis + 2, [total * stride]);
    b.reshape(sum, &shape).and_then(|whole| b.narrow(whole, axis, 0, size))
}

fn col_to_im(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, image) = (node.input(0)?, known::sizes(b, node.input(1)?)?);
    let taps: Vec<Dim> = known::ints(b, node.input(2)?)?.into_iter().map(Dim::from).collect();
    ensure!(taps.len() == image.len(), "the image and the block differ in rank");
    let ([batch, rows, _], axes) = (shape_of(b, x)?, stated_sliding(node, image.len())?);
    let channels = rows.floor_div(Dim::product(&taps));
    let padded: Vec<Dim> =
        image.iter().zip(&axes).map(|(size, a)| size + &a.padding.0 + &a.padding.1).collect();
    let steps =
        |at: usize| (&padded[at] - span(&taps[at], &axes[at])).floor_div(axes[at].stride) + 1;
    let blocks: Vec<Dim> = taps.iter().cloned().chain((0..taps.len()).map(steps)).collect();
    let x = b.coerce_axis(x, 1, &(&channels * Dim::product(&taps)))?;
    let shape = [&[batch, channels], &blocks[..]].concat();
    let x = b.reshape(x, &shape)?;
    let overlaps_little = |(taps, axis): (&Dim, &Sliding)| {
        axis.dilation == 1
            && Dim::ONE.is_at_most(taps)
            && taps.is_at_most(MOST_OVERLAPS * axis.stride)
    };
    let sums = if taps.iter().zip(&axes).all(overlaps_little) {
        let mut all = axes.iter().zip(&padded).enumerate();
        all.try_fold(x, |x, (at, (axis, size))| {
            let beside = b.move_axis(x, 2 + at, 1 + taps.len())?;
            overlap_add(b, beside, 1 + taps.len(), axis.stride, size)
                .and_then(|sums| b.move_axis(sums, 1 + taps.len(), 2 + at))
        })?
    } else {
        let mut places = vec![b.iota_along(&shape, 0)?, b.iota_along(&shape, 1)?];
        for (at, axis) in axes.iter().enumerate() {
            let (tap, step) =
                (b.iota_along(&shape, 2 + at)?, b.iota_along(&shape, 2 + taps.len() + at)?);
            places.push((of(tap) * axis.dilation + of(step) * axis.stride).build(b)?);
        }
        let empty = b.zeros(b.dtype(x), &[&shape[..2], &padded].concat())?;
        b.scatter(empty, &places, x, Some(Reduction::Sum))?
    };
    let mut crops = (2..).zip(axes.iter().zip(image));
    crops.try_fold(sums, |x, (at, (axis, size))| b.narrow(x, at, &axis.padding.0, size))
}
