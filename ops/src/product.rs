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
    pub(crate) fn window(&self, taps: &Dim) -> Window {
        Window { taps: taps.clone(), stride: self.stride, dilation: self.dilation }
    }
}

impl Builder {
    /// `product` summed in the operands' own type, or in `f32` and rounded for 16-bit floats.
    pub(crate) fn accumulate(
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

    pub(crate) fn require_spatial(&self, x: Value, axes: usize) -> Result<()> {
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
