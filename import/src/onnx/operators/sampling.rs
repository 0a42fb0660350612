//! Reading an image between its pixels: grids and deformable convolution.

use tensorkiln_ir::{DType, Dim, Result, Value, ensure};
use tensorkiln_ops::{Builder, Formula, known, of};

use super::conv::{require_kernel_shape, span, stated_sliding, with_bias};
use super::shape::spatial_shape;
use super::{as_float, widen};
use crate::onnx::convert::node::{Node, shape_of};
use crate::onnx::convert::operator::{Operator, one};

const FEW_AXES: &str = "Up to 4 spatial axes";

pub(super) const OPERATORS: &[Operator] = &[
    one("AffineGrid", |b, n| as_float(b, n, |b, theta| affine_grid(b, n, theta))),
    one("DeformConv", |b, n| as_float(b, n, |b, x| deform_conv(b, n, x))).note(FEW_AXES),
    one("GridSample", |b, n| as_float(b, n, |b, x| grid_sample(b, n, x))).note(FEW_AXES),
];

/// One neighbour along one axis of each point that is read.
#[derive(Clone)]
pub(super) struct Tap {
    /// Its `i64` position.
    pub index: Formula,
    pub weight: Formula,
    /// Where it counts; elsewhere it reads as 0.
    pub inside: Option<Formula>,
}

/// The cubic convolution kernel of Keys, at a distance that is not negative.
pub(super) fn cubic_weight(distance: &Formula, a: f64) -> Formula {
    let near = (distance * (a + 2.0) - (a + 3.0)) * distance.square() + 1.0;
    let far = ((distance * a - 5.0 * a) * distance + 8.0 * a) * distance - 4.0 * a;
    distance.le(1.0).select(near, distance.lt(2.0).select(far, 0.0))
}

/// The taps of the points `at`, for a filter that reaches `radius` pixels: 0 for the nearest
/// pixel, 1 for linear and 2 for cubic.
pub(super) fn taps(b: &mut Builder, at: &Formula, radius: i64) -> Result<Vec<Tap>> {
    let at = of(at.build(b)?);
    // Far outside any axis, and far inside the range of an integer.
    let whole = if radius == 0 { at.round() } else { at.floor() };
    let (first, fraction) = (whole.clamp(-1e15, 1e15).cast(DType::I64), at - whole);
    let tap = |step: i64| {
        let weight = match (radius, step) {
            (0, _) => of(1.0),
            (1, 0) => of(1.0) - &fraction,
            (1, _) => fraction.clone(),
            _ => cubic_weight(&(&fraction - step).abs(), -0.75),
        };
        Tap { index: &first + step, weight, inside: None }
    };
    Ok(((1 - radius).min(0)..=radius).map(tap).collect())
}

impl Tap {
    fn zero_outside(self, size: &Dim) -> Self {
        let inside = Some(self.index.ge(0) & self.index.lt(size));
        Self { index: self.index.clamp(0, size - 1), inside, ..self }
    }
}

/// The weighted pixel for each choice of one tap along every axis. `image` is `[leading..,
/// spatial.., channel]`, and each result is `[points.., channel]`.
pub(super) fn corners(
    b: &mut Builder,
    image: Value,
    leading: &[Value],
    axes: &[Vec<Tap>],
) -> Result<Vec<Value>> {
    ensure!(
        (1..=4).contains(&axes.len()),
        Unsupported,
        "{} spatial axes are not supported",
        axes.len()
    );
    // With the pixels along one axis, each read has one position to check.
    let mut shape = b.shape(image);
    let spatial = leading.len()..leading.len() + axes.len();
    let sizes = shape[spatial.clone()].to_vec();
    shape.splice(spatial, [Dim::product(&sizes)]);
    let image = b.reshape(image, &shape)?;
    let corner = |mut choice: usize| {
        let (mut pixel, mut weight, mut inside) = (None::<Formula>, of(1.0), None::<Formula>);
        for (taps, size) in axes.iter().zip(&sizes) {
            let tap = &taps[choice % taps.len()];
            choice /= taps.len();
            pixel = Some(pixel.map_or(tap.index.clone(), |outer| outer * size + &tap.index));
            weight = weight * &tap.weight;
            inside = inside.into_iter().chain(tap.inside.clone()).reduce(|a, b| a & b);
        }
        let pixel = pixel.unwrap_or(of(0)).build(b)?;
        let pixels = b.gather(image, &[leading, &[pixel]].concat())?;
        let dtype = b.dtype(pixels);
        let mut column = |x: Formula| x.build(b).and_then(|x| b.unsqueeze(x, b.rank(x)));
        let term = of(pixels) * column(weight.cast(dtype))?;
        inside
            .map(column)
            .transpose()?
            .map_or(term.clone(), |inside| of(inside).select(term, 0.0))
            .build(b)
    };
    (0..axes.iter().map(Vec::len).product()).map(corner).collect()
}

pub(super) fn total(b: &mut Builder, terms: &[Value]) -> Result<Value> {
    terms[1..].iter().try_fold(terms[0], |sum, &term| b.add(sum, term))
}

fn grid_sample(b: &mut Builder, node: &Node, x: Value) -> Result<Value> {
    let (sizes, last) = (spatial_shape(b, x)?, b.rank(x) - 1);
    let grid = b.cast(node.input(1)?, b.dtype(x))?;
    ensure!(b.rank(grid) == b.rank(x), "the grid {} does not fit {}", b.ty(grid), b.ty(x));
    let grid = b.coerce_axis(grid, last, &sizes.len().into())?;
    let grid = b.coerce_axis(grid, 0, &b.size(x, 0)?)?;
    let radius =
        match node.choice("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"])? {
            "nearest" => 0,
            "linear" | "bilinear" => 1,
            _ => 2,
        };
    let padding = node.choice("padding_mode", &["zeros", "border", "reflection"])?;
    let (aligned, mut axes) = (node.flag("align_corners", false)?, Vec::new());
    for (axis, size) in sizes.iter().enumerate() {
        let unit = of(b.index_axis(grid, last, sizes.len() - 1 - axis)?) + 1.0;
        let at = if aligned { unit / 2.0 * (size - 1) } else { (unit * size - 1.0) / 2.0 };
        let confined = |tap: Tap| match padding {
            "zeros" => tap.zero_outside(size),
            "border" => Tap { index: tap.index.clamp(0, size - 1), ..tap },
            _ => {
                // The mirror stands on the outermost pixel's centre, or on its edge.
                let (period, seam) = if aligned { ((size - 1) * 2, 0) } else { (size * 2, 1) };
                let phase = (&tap.index % &period + &period) % &period;
                Tap { index: phase.min(of(period - seam) - &phase).max(0), ..tap }
            }
        };
        axes.push(taps(b, &at, radius)?.into_iter().map(confined).collect());
    }
    let (image, batch) = (b.move_axis(x, 1, last)?, b.iota_along(&b.shape(grid)[..last], 0)?);
    let samples = corners(b, image, &[batch], &axes).and_then(|terms| total(b, &terms))?;
    b.move_axis(samples, last, 1)
}

fn affine_grid(b: &mut Builder, node: &Node, theta: Value) -> Result<Value> {
    let shape = known::sizes(b, node.input(1)?)?;
    ensure!(shape.len() > 2, "the size must have a batch, channels and spatial axes");
    let (sizes, rank) = (&shape[2..], shape.len() - 2);
    let batch = shape_of::<3>(b, theta)?[0].clone();
    let theta = b.coerce(theta, &[batch.clone(), rank.into(), (rank + 1).into()])?;
    let theta = b.reshape(
        theta,
        &[vec![batch], vec![Dim::ONE; rank], vec![rank.into(), (rank + 1).into()]].concat(),
    )?;
    let mut grid = b.index_axis(theta, rank + 2, rank)?;
    for (axis, size) in sizes.iter().enumerate() {
        let steps = b.iota(size).and_then(|steps| b.along_axis(steps, axis, rank + 1))?;
        let steps = of(steps).cast(DType::F64) * 2.0;
        let unit = match node.flag("align_corners", false)? {
            true => steps / (size - 1).maximum(1) - 1.0,
            false => (steps + 1.0) / size - 1.0,
        };
        let column = b.index_axis(theta, rank + 2, rank - 1 - axis)?;
        grid = (of(grid) + unit.cast(b.dtype(theta)) * column).build(b)?;
    }
    Ok(grid)
}

/// Gathers what each tap sees, and multiplies that by the filter.
fn deform_conv(b: &mut Builder, node: &Node, x: Value) -> Result<Value> {
    let (filter, dtype) = (widen(b, node.input(1)?)?, b.dtype(x));
    let (sizes, window) = (spatial_shape(b, x)?, spatial_shape(b, filter)?);
    ensure!(sizes.len() == window.len(), "{} cannot be convolved with {}", b.ty(x), b.ty(filter));
    require_kernel_shape(b, node, &window)?;
    let (rank, sliding) = (sizes.len(), stated_sliding(node, sizes.len())?);
    let (groups, offset_groups) =
        (node.count("group", Some(1))?, node.count("offset_group", Some(1))?);
    let (batch, channels, outputs) = (b.size(x, 0)?, b.size(x, 1)?, b.size(filter, 0)?);
    let steps = |at: usize| {
        let (axis, (before, after)) = (&sliding[at], &sliding[at].padding);
        (&sizes[at] + before + after - span(&window[at], axis)).floor_div(axis.stride) + 1
    };
    let (leading, steps) =
        ([batch.clone(), offset_groups.into()], (0..rank).map(steps).collect::<Vec<_>>());
    let points = [&leading[..], &window, &steps].concat();
    let offsets = b.cast(node.input(2)?, dtype)?;
    let offsets = b.reshape(offsets, &[&leading[..], &window, &[rank.into()], &steps].concat())?;
    let mut axes = Vec::new();
    for (at, axis) in sliding.iter().enumerate() {
        let (tap, step) = (b.iota_along(&points, 2 + at)?, b.iota_along(&points, 2 + rank + at)?);
        let plain = of(tap) * axis.dilation + of(step) * axis.stride - &axis.padding.0;
        let moved = plain.cast(dtype) + b.index_axis(offsets, 2 + rank, at)?;
        axes.push(
            taps(b, &moved, 1)?.into_iter().map(|tap| tap.zero_outside(&sizes[at])).collect(),
        );
    }
    let image =
        b.reshape(x, &[&leading[..], &[channels.floor_div(offset_groups)], &sizes].concat())?;
    let (image, places) =
        (b.move_axis(image, 2, rank + 2)?, [b.iota_along(&points, 0)?, b.iota_along(&points, 1)?]);
    let mut samples = corners(b, image, &places, &axes).and_then(|terms| total(b, &terms))?;
    if let Some(mask) = node.optional(4)? {
        let mask = b
            .cast(mask, dtype)
            .and_then(|mask| b.reshape(mask, &[&points[..], &[Dim::ONE]].concat()))?;
        samples = b.mul(samples, mask)?;
    }
    let (taps, area) = (Dim::product(&window), Dim::product(&steps));
    let parts =
        [&leading[..], &[taps.clone(), area.clone(), channels.floor_div(offset_groups)]].concat();
    let depth = channels.floor_div(groups) * taps;
    let columns = b.rearrange(
        samples,
        &parts,
        &[0, 1, 4, 2, 3],
        &[batch.clone(), groups.into(), depth.clone(), area],
    )?;
    let rows = b.reshape(filter, &[groups.into(), outputs.floor_div(groups), depth])?;
    let sums = b
        .matmul(rows, columns)
        .and_then(|sums| b.reshape(sums, &[vec![batch, outputs], steps].concat()))?;
    with_bias(b, sums, node.optional(3)?)
}
