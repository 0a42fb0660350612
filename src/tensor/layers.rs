//! What networks are made of: products, convolution, pooling, softmax and norms.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{self as ir, Value};
use tensorkiln_ops::{Builder, Sliding};

use super::reduce::positions;
use super::{Tensor, apply};
use crate::Axes;

/// How the window of a convolution or a pooling moves.
///
/// Each setting has one number for each spatial axis, or one for them all.
#[doc = example!("x.max_pool(&[2], &Window::new().stride([2]).padding([1]))" => [2, 2], [1.0, -2.0, 3.0, 4.0])]
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Window {
    stride: Vec<usize>,
    dilation: Vec<usize>,
    padding: Vec<usize>,
    groups: usize,
}

impl Default for Window {
    fn default() -> Self {
        Self { stride: vec![1], dilation: vec![1], padding: vec![0], groups: 1 }
    }
}

impl Window {
    /// Stride 1, dilation 1, no padding and one group.
    pub fn new() -> Self {
        Self::default()
    }

    /// The distance from one position to the next.
    pub fn stride(self, stride: impl Into<Vec<usize>>) -> Self {
        Self { stride: stride.into(), ..self }
    }

    /// The distance between the window's elements.
    pub fn dilation(self, dilation: impl Into<Vec<usize>>) -> Self {
        Self { dilation: dilation.into(), ..self }
    }

    /// The elements added at both ends. For unequal ends, see [`Tensor::pad`].
    pub fn padding(self, padding: impl Into<Vec<usize>>) -> Self {
        Self { padding: padding.into(), ..self }
    }

    /// Splits a convolution's channels into independent groups.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    fn axes(&self, b: &Builder, count: usize) -> ir::Result<Vec<Sliding>> {
        let pick = |setting: &[usize], axis: usize| match setting {
            &[all] => Ok(all),
            each if each.len() == count => Ok(each[axis]),
            each => Err(b.error(format!("the window has {each:?} for {count} spatial axes"))),
        };
        let sliding = |axis| {
            let (stride, dilation) = (pick(&self.stride, axis)?, pick(&self.dilation, axis)?);
            let padding = ir::Dim::from(pick(&self.padding, axis)?);
            Ok(Sliding { stride, dilation, padding: (padding.clone(), padding) })
        };
        (0..count).map(sliding).collect()
    }

    fn of_filter(&self, b: &Builder, filter: Value) -> ir::Result<Vec<Sliding>> {
        self.axes(b, b.rank(filter).saturating_sub(2))
    }
}

fn sizes(taps: &[usize]) -> Vec<ir::Dim> {
    taps.iter().map(|&size| size.into()).collect()
}

impl Tensor {
    /// NumPy's matrix product: leading axes broadcast, and a vector is a row or a column.
    #[doc = example!("x.matmul(&x)" => [2, 2], [-5.0, -10.0, 15.0, 10.0])]
    #[track_caller]
    pub fn matmul(&self, other: &Tensor) -> Tensor {
        apply("matmul", &[self, other], |b, values| b.matmul(values[0], values[1]))
    }

    /// Convolves `[batch, channel, spatial..]` with `[output, channel / groups, taps..]`.
    #[doc = example!("x.reshape([1, 1, 4]).conv(&Tensor::ones([1, 1, 2], DType::F32), &Window::new())" => [1, 1, 3], [-1.0, 1.0, 7.0])]
    #[track_caller]
    pub fn conv(&self, filter: &Tensor, window: &Window) -> Tensor {
        apply("conv", &[self, filter], |b, values| {
            b.conv(values[0], values[1], &window.of_filter(b, values[1])?, window.groups)
        })
    }

    /// The transpose of [`Tensor::conv`], with `filter` as `[channel, output / groups, taps..]`.
    #[doc = example!("x.unsqueeze(0).conv_transpose(&Tensor::ones([2, 1, 2], DType::F32), &Window::new().stride([2]))" => [1, 1, 4], [4.0, 4.0, 2.0, 2.0])]
    #[track_caller]
    pub fn conv_transpose(&self, filter: &Tensor, window: &Window) -> Tensor {
        apply("conv_transpose", &[self, filter], |b, values| {
            b.conv_transpose(values[0], values[1], &window.of_filter(b, values[1])?, window.groups)
        })
    }

    /// The greatest element of each window of `size`, over as many last axes as that has.
    #[doc = example!("x.max_pool(&[2, 1], &Window::new())" => [1, 2], [3.0, 4.0])]
    #[track_caller]
    pub fn max_pool(&self, size: &[usize], window: &Window) -> Tensor {
        self.derive("max_pool", |b, x| {
            b.pool(Reduction::Max, x, &sizes(size), &window.axes(b, size.len())?)
        })
    }

    /// The mean of each window of `size`, over as many last axes. Padding does not count.
    #[doc = example!("x.avg_pool(&[2, 2], &Window::new())" => [1, 1], [1.5])]
    #[track_caller]
    pub fn avg_pool(&self, size: &[usize], window: &Window) -> Tensor {
        self.derive("avg_pool", |b, x| {
            b.average_pool(x, &sizes(size), &window.axes(b, size.len())?, false)
        })
    }

    /// `exp(x)` over its sum along an axis.
    #[doc = example!("x.softmax(-1)" ~ 0.9526)]
    #[track_caller]
    pub fn softmax(&self, axis: isize) -> Tensor {
        self.along("softmax", axis, Builder::softmax)
    }

    /// The logarithm of the softmax.
    #[doc = example!("x.log_softmax(-1)" ~ -0.0486)]
    #[track_caller]
    pub fn log_softmax(&self, axis: isize) -> Tensor {
        self.along("log_softmax", axis, Builder::log_softmax)
    }

    /// `(x - mean) / sqrt(variance + epsilon)` along `axes`. A scale and a bias after it fuse.
    #[doc = example!("x.layer_norm(-1, 1e-5)" ~ 1.0)]
    #[track_caller]
    pub fn layer_norm(&self, axes: impl Axes, epsilon: f64) -> Tensor {
        self.derive("layer_norm", |b, x| b.layer_norm(x, &positions(b, x, axes)?, epsilon))
    }

    /// `x / sqrt(mean(x * x) + epsilon)` along `axes`.
    #[doc = example!("x.rms_norm(-1, 1e-5)" ~ 0.6325)]
    #[track_caller]
    pub fn rms_norm(&self, axes: impl Axes, epsilon: f64) -> Tensor {
        self.derive("rms_norm", |b, x| b.rms_norm(x, &positions(b, x, axes)?, epsilon))
    }
}
