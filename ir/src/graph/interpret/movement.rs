//! The operations that move elements without computing on them.

use std::cmp::Ordering;

use crate::graph::{Compare, Op, Reduction};
use crate::{Array, Bytes, Dim, Result, Scalar, ensure};

/// The distance in elements between neighbours along each axis of a row-major shape.
pub(super) fn strides(shape: &[usize]) -> Vec<i64> {
    let mut strides = vec![1i64; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].wrapping_mul(shape[axis] as i64);
    }
    strides
}

/// Visits `start` plus the dot product of `strides` with each index of `shape`, in order.
pub(super) fn walk(shape: &[usize], start: i64, strides: &[i64], mut visit: impl FnMut(usize)) {
    if shape.contains(&0) {
        return;
    }
    let (mut index, mut offset) = (vec![0; shape.len()], start);
    'elements: loop {
        visit(offset as usize);
        for axis in (0..shape.len()).rev() {
            if index[axis] + 1 < shape[axis] {
                index[axis] += 1;
                offset += strides[axis];
                continue 'elements;
            }
            offset -= strides[axis] * std::mem::take(&mut index[axis]) as i64;
        }
        return;
    }
}

pub(super) fn view(op: &Op, x: &Array, shape: Vec<usize>) -> Result<Array> {
    let (mut start, mut steps) = (0, strides(x.shape()));
    match op {
        Op::Permute(order) => steps = order.iter().map(|&axis| steps[axis]).collect(),
        Op::Slice { axis, start: first, step, .. } => {
            start = first.constant().wrapping_mul(steps[*axis]);
            steps[*axis] = steps[*axis].wrapping_mul(*step);
        }
        Op::Windows { axis, window } => {
            let unit = steps[*axis];
            let split = [window.stride, window.dilation].map(|by| unit.wrapping_mul(by as i64));
            steps.splice(*axis..=*axis, split);
        }
        _ => steps.iter_mut().zip(x.shape()).filter(|(_, n)| **n == 1).for_each(|(s, _)| *s = 0),
    }
    let mut bytes = vec![0; shape.iter().product::<usize>() * x.dtype().size()];
    copy((&mut bytes, 0, &strides(&shape)), (x, start, &steps), &shape);
    Array::new(x.dtype(), shape, Bytes::from_vec(bytes))
}

/// Copies the elements of `shape`. Each side says where its first one is, and its strides.
fn copy(
    (to, to_start, to_strides): (&mut [u8], i64, &[i64]),
    (from, from_start, from_strides): (&Array, i64, &[i64]),
    shape: &[usize],
) {
    fn row<const WIDTH: usize>(to: &mut [u8], from: &[u8], mut at: [i64; 2], axis: Axis) {
        let (to, from) = (to.as_chunks_mut::<WIDTH>().0, from.as_chunks::<WIDTH>().0);
        for _ in 0..axis.size {
            to[at[0] as usize] = from[at[1] as usize];
            at = [0, 1].map(|side| at[side].wrapping_add(axis.strides[side]));
        }
    }
    #[derive(Clone, Copy)]
    struct Axis {
        size: usize,
        strides: [i64; 2],
    }
    if shape.contains(&0) {
        return;
    }
    // The longest axis is the inner loop, so that few steps of the walk are needed.
    let mut outer = shape.to_vec();
    let longest = (0..shape.len()).max_by_key(|&axis| shape[axis]);
    let inner = longest.map_or(Axis { size: 1, strides: [0, 0] }, |axis| Axis {
        size: std::mem::replace(&mut outer[axis], 1),
        strides: [to_strides[axis], from_strides[axis]],
    });
    let row = [row::<1>, row::<2>, row::<4>, row::<8>][from.dtype().size().ilog2() as usize];
    let (source, mut firsts) = (&from.bytes()[..], Vec::new());
    walk(&outer, from_start, from_strides, |at| firsts.push(at as i64));
    let mut firsts = firsts.into_iter();
    walk(&outer, to_start, to_strides, |at| {
        row(to, source, [at as i64, firsts.next().unwrap_or_default()], inner);
    });
}

/// Writes the elements of `part` to the places in `whole` that `start` and `steps` give.
fn place(whole: &mut [u8], part: &Array, start: i64, steps: &[i64]) {
    copy((whole, start, steps), (part, 0, &strides(part.shape())), part.shape());
}

pub(super) fn pad(
    x: &Array,
    fill: &Array,
    axis: usize,
    before: usize,
    between: usize,
    shape: Vec<usize>,
) -> Result<Array> {
    let mut bytes = fill.bytes().repeat(shape.iter().product());
    let mut steps = strides(&shape);
    let start = steps[axis] * before as i64;
    steps[axis] = steps[axis].wrapping_mul((between as i64).wrapping_add(1));
    place(&mut bytes, x, start, &steps);
    Array::new(x.dtype(), shape, Bytes::from_vec(bytes))
}

pub(super) fn concat(parts: &[&Array], axis: usize, shape: Vec<usize>) -> Result<Array> {
    let rows = if shape.contains(&0) { 0 } else { shape[..axis].iter().product() };
    let mut bytes = Vec::with_capacity(parts.iter().map(|part| part.bytes().len()).sum());
    for row in 0..rows {
        for part in parts {
            let length = part.bytes().len() / rows;
            bytes.extend_from_slice(&part.bytes()[row * length..][..length]);
        }
    }
    Array::new(parts[0].dtype(), shape, Bytes::from_vec(bytes))
}

pub(super) fn update(target: &Array, update: &Array, starts: &[Dim]) -> Result<Array> {
    let (mut bytes, steps) = (target.bytes().to_vec(), strides(target.shape()));
    let start = starts.iter().zip(&steps).map(|(at, step)| at.constant() * step).sum();
    place(&mut bytes, update, start, &steps);
    Array::new(target.dtype(), target.shape().to_vec(), Bytes::from_vec(bytes))
}

/// The first element of each block of `data` that `indices` name, and the length of a block.
fn blocks(data: &Array, indices: &[&Array]) -> Result<(Vec<usize>, usize)> {
    let mut starts = vec![0; indices[0].len()];
    for ((index, &size), stride) in indices.iter().zip(data.shape()).zip(strides(data.shape())) {
        for (start, index) in starts.iter_mut().zip(index.iter().map(Scalar::to_i128)) {
            let size = size as i128;
            let inside = (-size..size).contains(&index);
            ensure!(inside, "the index {index} is out of range for an axis of {size}");
            *start += index.rem_euclid(size) as usize * stride as usize;
        }
    }
    Ok((starts, data.shape()[indices.len()..].iter().product()))
}

pub(super) fn gather(data: &Array, indices: &[&Array], shape: Vec<usize>) -> Result<Array> {
    let ((starts, length), width) = (blocks(data, indices)?, data.dtype().size());
    let mut bytes = Vec::with_capacity(starts.len() * length * width);
    for start in starts {
        bytes.extend_from_slice(&data.bytes()[start * width..][..length * width]);
    }
    Array::new(data.dtype(), shape, Bytes::from_vec(bytes))
}

pub(super) fn scatter(
    data: &Array,
    updates: &Array,
    indices: &[&Array],
    reduction: Option<Reduction>,
) -> Result<Array> {
    let (starts, length) = blocks(data, indices)?;
    let mut elements: Vec<Scalar> = data.iter().collect();
    let places = starts.into_iter().flat_map(|start| start..start + length);
    for (at, update) in places.zip(updates.iter()) {
        elements[at] = reduction.map_or(update, |join| join.binary().apply(elements[at], update));
    }
    Ok(Array::from_fn(data.dtype(), data.shape().to_vec(), |at| elements[at]))
}

pub(super) fn arg_sort(x: &Array, descending: bool) -> Result<Array> {
    let is_nan = |value| Compare::Ne.holds(value, value);
    let ascending = |a, b| match (Compare::Lt.holds(a, b), Compare::Lt.holds(b, a)) {
        (true, _) => Ordering::Less,
        (_, true) => Ordering::Greater,
        _ => is_nan(a).cmp(&is_nan(b)),
    };
    let (elements, mut positions): (Vec<Scalar>, Vec<i64>) = (x.iter().collect(), Vec::new());
    for row in elements.chunks(x.shape()[x.shape().len() - 1].max(1)) {
        let mut order: Vec<usize> = (0..row.len()).collect();
        order.sort_by(|&a, &b| match descending {
            true => ascending(row[b], row[a]),
            false => ascending(row[a], row[b]),
        });
        positions.extend(order.into_iter().map(|position| position as i64));
    }
    Array::from_vec(positions, x.shape())
}
