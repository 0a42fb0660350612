//! Matrix products, convolution and pooling. Images are `[batch, channel, spatial..]`.

use tensorkiln_ir::graph::{Condition, Conv, Reduction, Window};
use tensorkiln_ir::{Array, DType, Dim, Op, Result, Scalar, Value};

use crate::Builder;
use crate::view::simpler;

/// How a window moves along one spatial axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sliding {
    /// The distance from one position to the next.
    pub stride: usize,
    /// The distance between its elements.
    pub dilation: usize,
    /// Elements added before and after the input.
    pub padding: (Dim, Dim),
}

impl Default for Sliding {
    fn default() -> Self {
        Self { stride: 1, dilation: 1, padding: (Dim::ZERO, Dim::ZERO) }
    }
}

impl Sliding {
    fn window(&self, taps: &Dim) -> Window {
        Window { taps: taps.clone(), stride: self.stride, dilation: self.dilation }
    }
}

impl Builder {
    /// `product` summed in the operands' own type, or in `f32` and rounded for 16-bit floats.
    fn accumulate(
        &mut self,
        [a, b]: [Value; 2],
        product: impl FnOnce(&mut Self, DType) -> Result<Value>,
    ) -> Result<Value> {
        let dtype = self.dtype(a);
        if dtype != self.dtype(b) {
            let (a, b) = (self.ty(a), self.ty(b));
            return Err(self.error(format!("{a} and {b} have different element types")));
        }
        let result = product(self, if dtype.is_half() { DType::F32 } else { dtype })?;
        self.cast(result, dtype)
    }

    /// NumPy's `matmul` of two tensors of one element type.
    pub fn matmul(&mut self, a: Value, b: Value) -> Result<Value> {
        self.accumulate([a, b], |builder, accumulator| builder.matmul_as(a, b, accumulator))
    }

    /// NumPy's `matmul`, with the operands converted to `accumulator`, the result's type.
    pub fn matmul_as(&mut self, a: Value, b: Value, accumulator: DType) -> Result<Value> {
        let (left, right) = (self.ty(a).clone(), self.ty(b).clone());
        let message = format_args!("{left} and {right} cannot be multiplied");
        let inner = right.rank().saturating_sub(2);
        let (Some((k, rows)), Some(other)) = (left.shape.split_last(), right.shape.get(inner))
        else {
            return Err(self.error(message));
        };
        self.require(Condition::Equal(k.clone(), other.clone()), message)?;
        let k = simpler(k, other);
        let (a, b) = (self.coerce_axis(a, rows.len(), k)?, self.coerce_axis(b, inner, k)?);
        let columns = &right.shape[inner + 1..];
        let n = Dim::product(columns);
        let op = Op::MatMul { accumulator };
        if right.rank() <= 2 {
            let a = self.reshape(a, &[Dim::product(rows), k.clone()])?;
            let b = self.reshape(b, &[k.clone(), n])?;
            let product = self.push(op, &[a, b])?;
            return self.reshape(product, &[rows, columns].concat());
        }
        let (batch, m) = rows.split_at(rows.len().saturating_sub(1));
        let batch = self.broadcast_shapes(batch, &right.shape[..inner])?;
        let a = self.broadcast_to(a, &[&batch[..], &[Dim::product(m), k.clone()]].concat())?;
        let b = self.broadcast_to(b, &[&batch[..], &[k.clone(), n]].concat())?;
        let product = self.push(op, &[a, b])?;
        self.reshape(product, &[&batch, m, columns].concat())
    }

    fn require_spatial(&self, x: Value, axes: usize) -> Result<()> {
        if self.rank(x) == axes + 2 {
            return Ok(());
        }
        let (rank, ty) = (axes + 2, self.ty(x));
        Err(self.error(format!("{axes} spatial axes need a tensor of rank {rank}, not {ty}")))
    }

    /// Convolves `x` with `filter`, `[output, input / groups, taps..]`, of the same element type.
    pub fn conv(
        &mut self,
        x: Value,
        filter: Value,
        axes: &[Sliding],
        groups: usize,
    ) -> Result<Value> {
        self.accumulate([x, filter], |b, accumulator| {
            b.conv_as(x, filter, axes, groups, accumulator)
        })
    }

    /// As [`Builder::conv`], summed as `accumulator`. Negative padding removes elements.
    pub fn conv_as(
        &mut self,
        x: Value,
        filter: Value,
        axes: &[Sliding],
        groups: usize,
        accumulator: DType,
    ) -> Result<Value> {
        self.require_spatial(x, axes.len()).and(self.require_spatial(filter, axes.len()))?;
        let (image, weights) = (self.ty(x).clone(), self.ty(filter).clone());
        let message = format_args!("{image} cannot be convolved with {weights} in {groups} groups");
        let channels = &weights.shape[1] * groups;
        let outputs = weights.shape[0].floor_div(groups) * groups;
        self.require(Condition::AtMost(Dim::ONE, groups.into()), message)?;
        self.require(Condition::Equal(image.shape[1].clone(), channels.clone()), message)?;
        self.require(Condition::Equal(weights.shape[0].clone(), outputs.clone()), message)?;
        let mut x = self.coerce_axis(x, 1, &channels)?;
        let filter = self.coerce_axis(filter, 0, &outputs)?;
        let mut conv = Conv { windows: Vec::new(), padding: Vec::new(), groups, accumulator };
        for (axis, sliding) in (2..).zip(axes) {
            let (window, (before, after)) =
                (sliding.window(&weights.shape[axis]), &sliding.padding);
            if before.is_non_negative() && after.is_non_negative() {
                conv.padding.push(sliding.padding.clone());
            } else {
                x = self.pad(x, axis, before, after, 0.0)?;
                conv.padding.push((Dim::ZERO, Dim::ZERO));
            }
            self.require_window(&window, &(&image.shape[axis] + before + after))?;
            conv.windows.push(window);
        }
        self.push(Op::Conv(conv), &[x, filter])
    }

    /// The transpose of [`Builder::conv`], with `filter` as `[input, output / groups, taps..]`.
    ///
    /// An axis of `size` becomes `(size - 1) * stride + span`, less its padding. So output
    /// padding is written as less padding after, which may be negative.
    pub fn conv_transpose(
        &mut self,
        x: Value,
        filter: Value,
        axes: &[Sliding],
        groups: usize,
    ) -> Result<Value> {
        self.accumulate([x, filter], |b, accumulator| {
            b.conv_transpose_as(x, filter, axes, groups, accumulator)
        })
    }

    /// As [`Builder::conv_transpose`], summed as `accumulator`. It multiplies no inserted zeros.
    ///
    /// Output `j * stride + p` is the sum over `q` of `x[j - q] * filter[q * stride + p]`. So each
    /// phase `p` has output channels of its own in a plain convolution, and views interleave them.
    pub fn conv_transpose_as(
        &mut self,
        x: Value,
        filter: Value,
        axes: &[Sliding],
        groups: usize,
        accumulator: DType,
    ) -> Result<Value> {
        self.require_spatial(x, axes.len()).and(self.require_spatial(filter, axes.len()))?;
        if groups == 0 || axes.iter().any(|axis| axis.stride == 0 || axis.dilation == 0) {
            return Err(self.error("groups, strides and dilations must be at least 1"));
        }
        let (rank, shape, image) = (axes.len(), self.shape(filter), self.shape(x));
        let (each, outputs) = (shape[0].floor_div(groups), shape[1].clone());
        let ty = self.ty(filter).clone();
        let even = Condition::Equal(shape[0].clone(), &each * groups);
        self.require(even, format_args!("{ty} cannot be split in {groups} groups"))?;
        let mut filter = self.coerce_axis(filter, 0, &(&each * groups))?;
        let mut parts = vec![groups.into(), each.clone(), outputs.clone()];
        let (mut plain, mut crops, mut rounds) = (Vec::new(), Vec::new(), Vec::new());
        for (at, axis) in (2..).zip(axes) {
            let (stride, (before, after)) = (axis.stride, &axis.padding);
            let dilation = if stride == 1 { axis.dilation } else { 1 };
            filter = self.dilate(filter, at, axis.dilation - dilation)?;
            let taps = self.size(filter, at)?;
            let count = taps.ceil_div(stride);
            filter = self.pad(filter, at, &Dim::ZERO, &(&count * stride - taps), 0.0)?;
            let length =
                (&image[at] - 1) * stride + axis.window(&shape[at]).span() - before - after;
            let (first, end) = (before.floor_div(stride), (before + &length).ceil_div(stride));
            let padding = ((&count - 1) * dilation - &first, end - &image[at]);
            plain.push(Sliding { stride: 1, dilation, padding });
            crops.push((before - first * stride, length));
            parts.extend([count.clone(), stride.into()]);
            rounds.push(count);
        }
        let phases: Vec<Dim> = axes.iter().map(|axis| axis.stride.into()).collect();
        // From [group, input, output, (round, phase)..] to [group, phase.., output, input, round..].
        let order = [0].into_iter().chain((0..rank).map(|at| 4 + 2 * at)).chain([2, 1]);
        let order: Vec<usize> = order.chain((0..rank).map(|at| 3 + 2 * at)).collect();
        let joined = [vec![&outputs * groups * Dim::product(&phases), each], rounds].concat();
        let filter = self.rearrange(filter, &parts, &order, &joined)?;
        let filter = (2..2 + rank).try_fold(filter, |filter, axis| self.flip(filter, axis))?;
        let sums = self.conv_as(x, filter, &plain, groups, accumulator)?;

        // Channels last, where they are computed: from [batch, step.., group, phase.., output] to
        // [batch, (step, phase).., group, output].
        let (batch, steps) = (self.size(sums, 0)?, self.shape(sums)[2..].to_vec());
        let sums =
            self.permute(sums, &Vec::from_iter([0].into_iter().chain(2..2 + rank).chain([1])))?;
        let parts: Vec<Dim> = [&batch]
            .into_iter()
            .chain(&steps)
            .chain([&groups.into()])
            .chain(&phases)
            .chain([&outputs])
            .cloned()
            .collect();
        let order = [0].into_iter().chain((1..=rank).flat_map(|at| [at, at + rank + 1]));
        let order: Vec<usize> = order.chain([rank + 1, 2 * rank + 2]).collect();
        let sizes = steps.iter().zip(&phases).map(|(steps, phases)| steps * phases);
        let joined: Vec<Dim> = [batch].into_iter().chain(sizes).chain([outputs * groups]).collect();
        let whole = self.rearrange(sums, &parts, &order, &joined)?;
        let whole =
            self.permute(whole, &Vec::from_iter([0, rank + 1].into_iter().chain(1..=rank)))?;
        (2..)
            .zip(crops)
            .try_fold(whole, |x, (axis, (start, length))| self.narrow(x, axis, start, length))
    }

    /// Combines each window of `taps` over the last axes. Padding takes no part.
    pub fn pool(
        &mut self,
        reduction: Reduction,
        x: Value,
        taps: &[Dim],
        axes: &[Sliding],
    ) -> Result<Value> {
        let Some(first) = self.rank(x).checked_sub(axes.len()).filter(|_| taps.len() == axes.len())
        else {
            return Err(
                self.error(format!("{} cannot be pooled by windows of {taps:?}", self.ty(x)))
            );
        };
        let identity = self.constant(Array::scalar(reduction.identity(self.dtype(x))))?;
        let mut x = x;
        for (axis, Sliding { padding: (before, after), .. }) in (first..).zip(axes) {
            x = self.pad(x, axis, before, after, identity)?;
        }
        let mut tap_axes = Vec::new();
        for (at, (sliding, taps)) in axes.iter().zip(taps).enumerate() {
            x = self.windows(x, first + 2 * at, sliding.window(taps))?;
            tap_axes.push(first + 2 * at + 1);
        }
        self.reduce(reduction, x, &tap_axes, false)
    }

    /// The mean of each window over the last axes. Padding counts as zeros, or not at all.
    pub fn average_pool(
        &mut self,
        x: Value,
        taps: &[Dim],
        axes: &[Sliding],
        count_padding: bool,
    ) -> Result<Value> {
        self.widened(x, |b, x| {
            let (sum, dtype) = (b.pool(Reduction::Sum, x, taps, axes)?, b.dtype(x));
            let count = if count_padding || axes.iter().all(|a| a.padding == (Dim::ZERO, Dim::ZERO))
            {
                b.size_value(&Dim::product(taps), dtype)?
            } else {
                let spatial = &b.shape(x)[b.rank(x) - axes.len()..];
                let ones = b.full(Scalar::from_i64(dtype, 1), spatial)?;
                b.pool(Reduction::Sum, ones, taps, axes)?
            };
            b.div(sum, count)
        })
    }
}
