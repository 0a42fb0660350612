//! Rearranging elements. Views cost nothing: they only change how the next operation reads.

use std::ops::{Bound, RangeBounds};

use tensorkiln_ir::{self as ir, Value};
use tensorkiln_ops::Builder;

use super::operators::pair;
use super::reduce::positions;
use super::{Operand, Tensor, apply};
use crate::tensor::shape;
use crate::{Axes, Dim, IntoShape};

/// The place of an axis that is to be added.
fn new_axis(b: &Builder, x: Value, axis: isize) -> ir::Result<usize> {
    let places = b.rank(x) as isize + 1;
    match (-places..places).contains(&axis) {
        true => Ok(axis.rem_euclid(places) as usize),
        false => Err(b.error(format!("axis {axis} cannot be added to {}", b.ty(x)))),
    }
}

impl Tensor {
    /// The same elements under another shape. One size may be -1, and takes what is left.
    #[doc = example!("x.reshape([1, -1])" => [1, 4], [1.0, -2.0, 3.0, 4.0])]
    #[track_caller]
    pub fn reshape(&self, shape: impl IntoShape) -> Tensor {
        self.derive("reshape", |b, x| {
            let sizes = shape::to_ir(shape)?.into_iter().map(|size| (size != -1).then_some(size));
            b.reshape_inferring(x, &sizes.collect::<Vec<_>>())
        })
    }

    /// Joins the axes from `first` on into one.
    #[doc = example!("x.flatten_from(0)" => [4], [1.0, -2.0, 3.0, 4.0])]
    #[track_caller]
    pub fn flatten_from(&self, first: isize) -> Tensor {
        self.along("flatten_from", first, |b, x, first| {
            let mut shape = b.shape(x);
            let joined = ir::Dim::product(&shape.split_off(first));
            b.reshape(x, &[shape, vec![joined]].concat())
        })
    }

    /// Adds an axis of size 1.
    #[doc = example!("x.unsqueeze(-1)" => [2, 2, 1], [1.0, -2.0, 3.0, 4.0])]
    #[track_caller]
    pub fn unsqueeze(&self, axis: isize) -> Tensor {
        self.derive("unsqueeze", |b, x| b.unsqueeze(x, new_axis(b, x, axis)?))
    }

    /// Removes an axis, which must have size 1.
    #[doc = example!("x.slice(0, ..1).squeeze(0)" => [2], [1.0, -2.0])]
    #[track_caller]
    pub fn squeeze(&self, axis: isize) -> Tensor {
        self.along("squeeze", axis, Builder::squeeze)
    }

    /// Axis `k` of the result is axis `order[k]` of this tensor.
    #[doc = example!("x.permute([1, 0])" => [2, 2], [1.0, 3.0, -2.0, 4.0])]
    #[track_caller]
    pub fn permute(&self, order: impl Axes) -> Tensor {
        self.derive("permute", |b, x| b.permute(x, &positions(b, x, order)?))
    }

    /// Swaps two axes.
    #[doc = example!("x.transpose(0, 1)" => [2, 2], [1.0, 3.0, -2.0, 4.0])]
    #[track_caller]
    pub fn transpose(&self, first: isize, second: isize) -> Tensor {
        self.along("transpose", first, |b, x, first| {
            b.transpose(x, first, b.axis(x, second as i64)?)
        })
    }

    /// Swaps the last two axes.
    #[doc = example!("x.t()" => [2, 2], [1.0, 3.0, -2.0, 4.0])]
    #[track_caller]
    pub fn t(&self) -> Tensor {
        self.transpose(-2, -1)
    }

    /// Repeats along new leading axes, and along axes of size 1.
    #[doc = example!("x.at(0, 0).broadcast_to([2, 2])" => [2, 2], [1.0, -2.0, 1.0, -2.0])]
    #[track_caller]
    pub fn broadcast_to(&self, shape: impl IntoShape) -> Tensor {
        self.derive("broadcast_to", |b, x| b.broadcast_to(x, &shape::to_ir(shape)?))
    }

    /// Repeats the whole tensor, with one count for each axis.
    #[doc = example!("x.at(0, 0).tile([2])" => [4], [1.0, -2.0, 1.0, -2.0])]
    #[track_caller]
    pub fn tile(&self, counts: impl IntoShape) -> Tensor {
        self.derive("tile", |b, x| b.tile(x, &shape::to_ir(counts)?))
    }

    /// A range of an axis. As in NumPy, a negative position counts from the end, and one outside
    /// the axis is moved to its edge.
    #[doc = example!("x.slice(1, -1..)" => [2, 1], [-2.0, 4.0])]
    #[track_caller]
    pub fn slice(&self, axis: isize, range: impl RangeBounds<isize>) -> Tensor {
        self.slice_step(axis, range, 1)
    }

    /// Every `step`th element of a range of an axis.
    #[doc = example!("x.flatten_from(0).slice_step(0, 1.., 2)" => [2], [-2.0, 4.0])]
    #[track_caller]
    pub fn slice_step(&self, axis: isize, range: impl RangeBounds<isize>, step: usize) -> Tensor {
        // The position after the last element cannot be written as a negative number.
        let after = |at: isize| if at == -1 { i64::MAX } else { (at as i64).saturating_add(1) };
        let start = ir::Dim::from(match range.start_bound() {
            Bound::Included(&at) => at as i64,
            Bound::Excluded(&at) => after(at),
            Bound::Unbounded => 0,
        });
        let end = ir::Dim::from(match range.end_bound() {
            Bound::Included(&at) => after(at),
            Bound::Excluded(&at) => at as i64,
            Bound::Unbounded => i64::MAX,
        });
        let step = step.try_into().unwrap_or(i64::MAX);
        self.along("slice", axis, |b, x, axis| {
            b.slice_range(x, axis, Some(&start), Some(&end), step)
        })
    }

    /// `size` elements of an axis from `start` on, which must all lie inside it.
    #[doc = example!("x.narrow(0, 1, x.dim(0) - 1)" => [1, 2], [3.0, 4.0])]
    #[track_caller]
    pub fn narrow(&self, axis: isize, start: impl Into<Dim>, size: impl Into<Dim>) -> Tensor {
        self.along("narrow", axis, |b, x, axis| b.narrow(x, axis, start.into().0?, size.into().0?))
    }

    /// One position of an axis, which is removed. A negative position counts from the end.
    #[doc = example!("x.at(1, -1)" => [2], [-2.0, 4.0])]
    #[track_caller]
    pub fn at(&self, axis: isize, position: isize) -> Tensor {
        self.along("at", axis, |b, x, axis| {
            let from = if position < 0 { b.size(x, axis)? } else { ir::Dim::ZERO };
            let one = b.narrow(x, axis, from + position as i64, 1)?;
            b.squeeze(one, axis)
        })
    }

    /// Splits an axis into `N` parts of equal size.
    #[doc = example!("{ let [left, right] = x.chunks(1); left * right }" => [2, 1], [-2.0, 12.0])]
    #[track_caller]
    pub fn chunks<const N: usize>(&self, axis: isize) -> [Tensor; N] {
        let size = self.dim(axis) / N;
        let whole =
            self.along("chunks", axis, |b, x, axis| b.coerce_axis(x, axis, &(&size * N).0?));
        let mut parts = std::array::from_fn(|_| whole.clone());
        for (position, part) in parts.iter_mut().enumerate() {
            *part = whole.narrow(axis, &size * position, &size);
        }
        parts
    }

    /// Reverses an axis.
    #[doc = example!("x.flip(0)" => [2, 2], [3.0, 4.0, 1.0, -2.0])]
    #[track_caller]
    pub fn flip(&self, axis: isize) -> Tensor {
        self.along("flip", axis, Builder::flip)
    }

    /// Adds copies of one value at the ends of an axis. A negative count removes elements.
    #[doc = example!("x.pad(1, 1, -1, 9)" => [2, 2], [9.0, 1.0, 9.0, 3.0])]
    #[track_caller]
    pub fn pad(
        &self,
        axis: isize,
        before: impl Into<Dim>,
        after: impl Into<Dim>,
        fill: impl Operand,
    ) -> Tensor {
        let [x, fill] = pair("pad", self, fill);
        apply("pad", &[&x, &fill], |b, values| {
            let axis = b.axis(values[0], axis as i64)?;
            b.pad(values[0], axis, &before.into().0?, &after.into().0?, values[1])
        })
    }

    /// Joins tensors along an axis.
    #[doc = example!("Tensor::concat([&x, &x.slice(0, ..1)], 0)" => [3, 2], [1.0, -2.0, 3.0, 4.0, 1.0, -2.0])]
    #[track_caller]
    pub fn concat<'a>(parts: impl IntoIterator<Item = &'a Tensor>, axis: isize) -> Tensor {
        apply("concat", &Vec::from_iter(parts), |b, parts| {
            b.concat(parts, parts.first().map_or(Ok(0), |&x| b.axis(x, axis as i64))?)
        })
    }

    /// Joins tensors of one shape along a new axis.
    #[doc = example!("Tensor::stack([&x.min_all(), &x.max_all()], 0)" => [2], [-2.0, 4.0])]
    #[track_caller]
    pub fn stack<'a>(parts: impl IntoIterator<Item = &'a Tensor>, axis: isize) -> Tensor {
        apply("stack", &Vec::from_iter(parts), |b, parts| {
            b.stack(parts, parts.first().map_or(Ok(0), |&x| new_axis(b, x, axis))?)
        })
    }

    /// This tensor, with `update` in its place from `starts` on.
    #[doc = example!("x.update_slice([1, 0], &Tensor::from([[9.0f32]]))" => [2, 2], [1.0, -2.0, 9.0, 4.0])]
    #[track_caller]
    pub fn update_slice(&self, starts: impl IntoShape, update: &Tensor) -> Tensor {
        apply("update_slice", &[self, update], |b, values| {
            b.update_slice(values[0], values[1], &shape::to_ir(starts)?)
        })
    }
}
