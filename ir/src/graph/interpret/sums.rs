//! Reductions, scans and products. Floats accumulate in `f64` and round once, at the end.

use std::num::Wrapping;
use std::ops::{AddAssign, Mul};

use super::movement::{self, strides, walk};
use super::node::size;
use crate::graph::{Conv, Op, Reduction};
use crate::{Array, DType, Result, Scalar};

fn widest(dtype: DType) -> DType {
    if dtype.is_float() { DType::F64 } else { dtype }
}

pub(super) fn reduce(
    x: &Array,
    reduction: Reduction,
    axes: &[usize],
    shape: Vec<usize>,
) -> Result<Array> {
    let mut order: Vec<usize> = (0..x.shape().len()).filter(|axis| !axes.contains(axis)).collect();
    order.extend(axes);
    let permuted = order.iter().map(|&axis| x.shape()[axis]).collect();
    let rows = movement::view(&Op::Permute(order), x, permuted)?;
    let length: usize = axes.iter().map(|&axis| x.shape()[axis]).product();
    let wide = widest(x.dtype());
    Ok(Array::from_fn(x.dtype(), shape, |row| {
        let terms = (row * length..(row + 1) * length).map(|at| rows.get(at).cast(wide));
        terms.fold(reduction.identity(wide), |a, b| reduction.binary().apply(a, b)).cast(x.dtype())
    }))
}

pub(super) fn scan(x: &Array, reduction: Reduction) -> Array {
    let (length, wide) = (x.shape()[x.shape().len() - 1], widest(x.dtype()));
    let mut total = reduction.identity(wide);
    Array::from_fn(x.dtype(), x.shape().to_vec(), |at| {
        let before = if at % length == 0 { reduction.identity(wide) } else { total };
        total = reduction.binary().apply(before, x.get(at).cast(wide));
        total.cast(x.dtype())
    })
}

/// What products are summed in. Wrapping at 64 bits agrees with wrapping at any narrower width.
trait Summand: Copy + Default + AddAssign + Mul<Output = Self> {
    fn of(value: Scalar) -> Self;
    fn stored(self, dtype: DType) -> Scalar;
}

impl Summand for f64 {
    fn of(value: Scalar) -> Self {
        value.to_f64()
    }

    fn stored(self, dtype: DType) -> Scalar {
        Scalar::from_f64(dtype, self)
    }
}

impl Summand for Wrapping<i64> {
    fn of(value: Scalar) -> Self {
        Wrapping(value.to_i128() as i64)
    }

    fn stored(self, dtype: DType) -> Scalar {
        Scalar::from_i64(dtype, self.0)
    }
}

fn terms<T: Summand>(x: &Array, accumulator: DType) -> Vec<T> {
    x.iter().map(|value| T::of(value.cast(accumulator))).collect()
}

pub(super) fn matmul(a: &Array, b: &Array, accumulator: DType, shape: Vec<usize>) -> Array {
    fn product<T: Summand>(a: &Array, b: &Array, dtype: DType, shape: Vec<usize>) -> Array {
        let rank = shape.len();
        let (rows, depth, columns) = (shape[rank - 2], a.shape()[rank - 1], shape[rank - 1]);
        let (a, b) = (terms::<T>(a, dtype), terms::<T>(b, dtype));
        let mut sums = vec![T::default(); shape.iter().product()];
        for (row, sums) in sums.chunks_mut(columns.max(1)).enumerate() {
            for k in 0..depth {
                let (left, right) = (a[row * depth + k], &b[(row / rows * depth + k) * columns..]);
                sums.iter_mut().zip(right).for_each(|(sum, &right)| *sum += left * right);
            }
        }
        Array::from_fn(dtype, shape, |at| sums[at].stored(dtype))
    }
    match accumulator.is_float() {
        true => product::<f64>(a, b, accumulator, shape),
        false => product::<Wrapping<i64>>(a, b, accumulator, shape),
    }
}

pub(super) fn convolve(conv: &Conv, x: &Array, filter: &Array, shape: Vec<usize>) -> Result<Array> {
    let (mut x, zero) = (x.clone(), Array::scalar(Scalar::from_i64(x.dtype(), 0)));
    for (axis, (before, after)) in (2..).zip(&conv.padding) {
        let (before, after) = (before.clone(), after.clone());
        let mut ty = x.ty();
        ty.shape[axis] = &ty.shape[axis] + &before + &after;
        x = super::evaluate(&Op::Pad { axis, before, after, between: 0 }, &[&x, &zero], &ty)?;
    }
    Ok(match conv.accumulator.is_float() {
        true => convolve_padded::<f64>(conv, &x, filter, shape),
        false => convolve_padded::<Wrapping<i64>>(conv, &x, filter, shape),
    })
}

fn convolve_padded<T: Summand>(conv: &Conv, x: &Array, filter: &Array, shape: Vec<usize>) -> Array {
    let (dtype, units) = (conv.accumulator, strides(x.shape()));
    let (mut position_steps, mut tap_steps) = (Vec::new(), vec![units[1]]);
    let mut taps_shape = vec![filter.shape()[1]];
    for (window, unit) in conv.windows.iter().zip(&units[2..]) {
        position_steps.push(unit.wrapping_mul(window.stride as i64));
        tap_steps.push(unit.wrapping_mul(window.dilation as i64));
        taps_shape.push(size(&window.taps));
    }
    let (mut positions, mut taps) = (Vec::new(), Vec::new());
    let mut sums = vec![T::default(); shape.iter().product()];
    if !sums.is_empty() {
        walk(&shape[2..], 0, &position_steps, |offset| positions.push(offset));
        walk(&taps_shape, 0, &tap_steps, |offset| taps.push(offset));
    }
    let (x, weights) = (terms::<T>(x, dtype), terms::<T>(filter, dtype));
    for (plane, sums) in sums.chunks_mut(positions.len().max(1)).enumerate() {
        let (image, output) = (plane / shape[1], plane % shape[1]);
        let first_channel = output / (shape[1] / conv.groups) * taps_shape[0];
        let start = image * units[0] as usize + first_channel * units[1] as usize;
        for (tap, &weight) in taps.iter().zip(&weights[output * taps.len()..]) {
            let x = &x[start + tap..];
            sums.iter_mut().zip(&positions).for_each(|(sum, &at)| *sum += weight * x[at]);
        }
    }
    Array::from_fn(dtype, shape, |at| sums[at].stored(dtype))
}
