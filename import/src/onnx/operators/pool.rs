//! Pools, and the inverse of the max pool.

use tensorkiln_ir::graph::{Reduction, Window};
use tensorkiln_ir::{Array, DType, Dim, Result, Scalar, Value, ensure};
use tensorkiln_ops::{Builder, Operand, Sliding, known, of};

use super::as_float;
use super::conv::{auto_pad, sliding, span, stated_sliding};
use super::shape::spatial_shape;
use crate::onnx::convert::node::{Node, count};
use crate::onnx::convert::operator::{Operator, many, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("AveragePool", |b, n| as_float(b, n, |b, x| average(b, n, x))),
    one("GlobalAveragePool", |b, n| b.mean(n.input(0)?, &spatial_axes(b, n)?, true)),
    one("GlobalLpPool", |b, n| lp(b, n, |b, x| b.sum(x, &spatial_axes(b, n)?, true))),
    one("GlobalMaxPool", |b, n| b.reduce(Reduction::Max, n.input(0)?, &spatial_axes(b, n)?, true)),
    one("LpPool", |b, n| lp(b, n, |b, x| Pool::of(b, n, x)?.reduce(b, Reduction::Sum, x))),
    many("MaxPool", max),
    one("MaxUnpool", unpool),
];

fn spatial_axes(b: &Builder, node: &Node) -> Result<Vec<usize>> {
    Ok((2..2 + spatial_shape(b, node.input(0)?)?.len()).collect())
}

fn kernel_shape(node: &Node) -> Result<Vec<Dim>> {
    let taps = node.required_ints("kernel_shape")?.iter();
    taps.map(|&taps| count("kernel_shape", taps).map(Dim::from)).collect()
}

struct Pool {
    taps: Vec<Dim>,
    /// With the overhang as further padding.
    axes: Vec<Sliding>,
    /// For each axis, how far the last window may reach past the stated padding.
    overhangs: Vec<Dim>,
    /// For each axis, how many windows there are. The padding may leave room for more.
    counts: Vec<Dim>,
}

/// The overhang and the number of windows that span `reach`, along an axis of `size`.
///
/// As in ONNX Runtime, a window that is too long by less than its stride is still taken once, and
/// one that is too long by less than two strides is taken nowhere.
fn windows_along(size: &Dim, reach: &Dim, axis: &Sliding, rounds_up: bool) -> (Dim, Dim) {
    let ((before, after), stride) = (&axis.padding, axis.stride);
    let spare = size + before + after - reach;
    let mut overhang = Dim::ZERO;
    if rounds_up {
        // Enough to round the count up, but not to fit a window that starts in padding.
        overhang = (reach - 1 - after).minimum(stride - 1).maximum(0);
    }
    let mut count = (&spare + &overhang).floor_div(stride) + 1;
    // The most that a window can be too long by, on an axis that has an element.
    let most = size - &spare - 1;
    if stride > 1 && !most.is_at_most(0) && !spare.is_non_negative() {
        overhang = overhang.maximum(most.minimum(stride - 1));
        count = match most.is_at_most(stride - 1) {
            true => count.maximum(1),
            false => count.maximum((&spare + stride).minimum(1).maximum(0)),
        };
    }
    // No more than the last window needs, where that is known.
    if let Some(needed) = ((&count - 1) * stride - spare).as_const() {
        overhang = overhang.minimum(needed.max(0));
    }
    (overhang, count)
}

impl Pool {
    fn of(b: &mut Builder, node: &Node, x: Value) -> Result<Self> {
        let taps = kernel_shape(node)?;
        let (axes, is_same) = (sliding(b, node, x, &taps)?, auto_pad(node)?.starts_with("SAME"));
        let rounds_up = node.flag("ceil_mode", false)?;
        let mut pool = Self { taps, axes, overhangs: Vec::new(), counts: Vec::new() };
        for ((axis, taps), size) in pool.axes.iter_mut().zip(&pool.taps).zip(spatial_shape(b, x)?) {
            let (overhang, count) = match is_same {
                true => (Dim::ZERO, size.ceil_div(axis.stride)),
                false => windows_along(&size, &span(taps, axis), axis, rounds_up),
            };
            axis.padding.1 = &axis.padding.1 + &overhang;
            pool.overhangs.push(overhang);
            pool.counts.push(count);
        }
        Ok(pool)
    }

    fn reduce(&self, b: &mut Builder, reduction: Reduction, x: Value) -> Result<Value> {
        let identity = b.constant(Array::scalar(reduction.identity(b.dtype(x))))?;
        if !self.is_worth_separating() {
            let windows = self.windows(b, x, identity.into())?;
            return b.reduce(reduction, windows, &self.tap_axes(), false);
        }
        (2..).zip(&self.axes).try_fold(x, |x, (axis, Sliding { padding, .. })| {
            let padded = b.pad(x, axis, &padding.0, &padding.1, identity)?;
            let windows = self.slide(b, padded, axis, axis - 2)?;
            b.reduce(reduction, windows, &[axis + 1], false)
        })
    }

    /// Whether one axis after another takes fewer steps for each result than whole windows do.
    fn is_worth_separating(&self) -> bool {
        // The cost of storing a partial result and loading it again, in taps.
        const STORING: f64 = 2.0;
        let (mut whole, mut separate) = (1.0, 0.0);
        for (taps, axis) in self.taps.iter().zip(&self.axes) {
            let taps = taps.as_const().unwrap_or(1) as f64;
            (whole, separate) = (whole * taps, separate * axis.stride as f64 + taps + STORING);
        }
        separate < whole
    }

    /// `[batch, channel, position, tap, position, tap..]`.
    fn windows(&self, b: &mut Builder, mut x: Value, fill: Operand) -> Result<Value> {
        for (at, axis) in (2..).zip(&self.axes) {
            x = b.pad(x, at, &axis.padding.0, &axis.padding.1, fill)?;
        }
        (0..self.axes.len()).try_fold(x, |x, at| self.slide(b, x, 2 + 2 * at, at))
    }

    /// The windows of spatial axis `at`, which is `axis` of the `padded` tensor.
    fn slide(&self, b: &mut Builder, padded: Value, axis: usize, at: usize) -> Result<Value> {
        let Sliding { stride, dilation, .. } = self.axes[at];
        let windows =
            b.windows(padded, axis, Window { taps: self.taps[at].clone(), stride, dilation })?;
        b.narrow(windows, axis, 0, &self.counts[at])
    }

    fn tap_axes(&self) -> Vec<usize> {
        (0..self.taps.len()).map(|at| 3 + 2 * at).collect()
    }
}

pub(super) fn average(b: &mut Builder, node: &Node, x: Value) -> Result<Value> {
    let (pool, counts_padding) = (Pool::of(b, node, x)?, node.flag("count_include_pad", false)?);
    let (dtype, mut counts) = (b.dtype(x), b.scalar(b.dtype(x), 1.0)?);
    for (at, size) in spatial_shape(b, x)?.into_iter().enumerate() {
        let (mut axis, mut size) = (pool.axes[at].clone(), size);
        if counts_padding {
            size = size + &axis.padding.0 + &axis.padding.1 - &pool.overhangs[at];
            axis.padding = (Dim::ZERO, pool.overhangs[at].clone());
        }
        let along = if axis.padding == (Dim::ZERO, Dim::ZERO) {
            b.size_value(&pool.taps[at], dtype)?
        } else {
            let ones = b.full(Scalar::from_i64(dtype, 1), &[size])?;
            let padded = b.pad(ones, 0, &axis.padding.0, &axis.padding.1, 0.0)?;
            let along = pool.slide(b, padded, 0, at).and_then(|all| b.sum(all, &[1], false))?;
            b.along_axis(along, at, pool.taps.len())?
        };
        counts = b.mul(counts, along)?;
    }
    let sums = pool.reduce(b, Reduction::Sum, x)?;
    b.div(sums, counts)
}

fn lp(
    b: &mut Builder,
    node: &Node,
    sum: impl FnOnce(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let p = node.count("p", Some(2))? as f64;
    as_float(b, node, |b, x| {
        let powers = if p == 2.0 { of(x).square() } else { of(x).abs().pow(p) }.build(b)?;
        let sums = of(sum(b, powers)?);
        if p == 2.0 { sums.sqrt() } else { sums.pow(1.0 / p) }.build(b)
    })
}

fn max(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    let x = node.input(0)?;
    let (pool, shape) = (Pool::of(b, node, x)?, b.shape(x));
    let peaks = pool.reduce(b, Reduction::Max, x)?;
    let is_column_major = node.flag("storage_order", false)?;
    if !node.wants(1) {
        return Ok(vec![peaks]);
    }
    let tap_axes = pool.tap_axes();
    let positions = b.iota(&Dim::product(&shape)).and_then(|flat| b.reshape(flat, &shape))?;
    let positions = pool.windows(b, positions, i64::MAX.into())?;
    let windows = pool.windows(b, x, f64::NEG_INFINITY.into())?;
    let found = of(windows).eq(b.reduce(Reduction::Max, windows, &tap_axes, true)?)
        | of(windows).ne(windows);
    let candidates = found.select(positions, i64::MAX).build(b)?;
    let mut first = of(b.reduce(Reduction::Min, candidates, &tap_axes, false)?);
    if is_column_major {
        let (flat, area) = (first.clone(), Dim::product(&shape[2..]));
        first = &flat / &area * &area;
        for axis in 2..shape.len() {
            let coordinate = &flat / Dim::product(&shape[axis + 1..]) % &shape[axis];
            first = first + coordinate * Dim::product(&shape[2..axis]);
        }
    }
    Ok(vec![peaks, first.build(b)?])
}

fn unpool(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, taps) = (node.input(0)?, kernel_shape(node)?);
    let mut shape = b.shape(x);
    ensure!(
        node.attribute("dilations").is_none(),
        Unsupported,
        "the attribute \"dilations\" is not supported"
    );
    ensure!(shape.len() == 2 + taps.len(), "a window of {taps:?} does not fit {}", b.ty(x));
    for ((size, axis), taps) in
        shape[2..].iter_mut().zip(stated_sliding(node, taps.len())?).zip(taps)
    {
        *size = (&*size - 1) * axis.stride + taps - axis.padding.0 - axis.padding.1;
    }
    if let Some(stated) = node.optional(2)? {
        shape = known::sizes(b, stated)?;
    }
    let (empty, places) =
        (b.zeros(b.dtype(x), &[Dim::product(&shape)])?, b.cast(node.input(1)?, DType::I64)?);
    let filled = b.scatter(empty, &[places], x, None)?;
    b.reshape(filled, &shape)
}
