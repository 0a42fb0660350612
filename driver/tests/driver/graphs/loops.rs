//! Loop kernels and ordered kernels, at sizes around every vector width.

use tensorkiln_ir::graph::{Binary, Reduction, Unary};
use tensorkiln_ir::{Array, DType, Dim};
use tensorkiln_ops::Sliding;

use super::check;

const LENGTHS: [usize; 9] = [0, 1, 3, 4, 9, 16, 31, 65, 300];

#[test]
fn elementwise_chains_with_several_outputs() {
    for length in LENGTHS {
        check(|c| {
            let (x, y, row) =
                (c.floats(&[5, length])?, c.floats(&[5, length])?, c.floats(&[length])?);
            let sum = c.b.add(x, row)?;
            let (gated, grown) = (c.b.silu(sum)?, c.b.unary(Unary::Exp, y)?);
            let product = c.b.mul(gated, grown)?;
            let bent = c.b.unary(Unary::Tanh, product)?;
            Ok(vec![c.b.sub(bent, sum)?, product, x])
        });
    }
}

#[test]
fn softmax_and_norms_along_each_axis() {
    for (length, axis) in LENGTHS.into_iter().zip([2, 1, 2, 0, 1, 2, 2, 1, 2]) {
        check(|c| {
            let x = c.floats(&[2, 19, length])?;
            Ok(vec![c.b.softmax(x, axis)?, c.b.layer_norm(x, &[axis], 1e-3)?])
        });
    }
}

#[test]
fn the_reduction_of_a_long_row_sees_every_place() {
    // Row k has the odd value at place k, and the last row has none.
    const LENGTH: usize = 149;
    for (usual, odd) in [(-2.0, -1.0), (2.0, 1.0), (1.0, f32::NAN)] {
        check(|c| {
            let value = |at: usize| if at / LENGTH == at % LENGTH { odd } else { usual };
            let values = (0..(LENGTH + 1) * LENGTH).map(value).collect();
            let x = c.given(Array::from_vec(values, &[LENGTH + 1, LENGTH])?, 2)?;
            let reductions = [Reduction::Sum, Reduction::Min, Reduction::Max];
            reductions.into_iter().map(|reduction| c.b.reduce(reduction, x, &[1], false)).collect()
        });
    }
}

#[test]
fn sums_of_the_products_and_distances_of_bytes() {
    for (length, sum_type) in
        [8, 16, 32, 64].into_iter().zip([DType::I32; 4]).chain([(16, DType::I64)])
    {
        check(|c| {
            let mut widened = |dtype| {
                let bytes = c.input(dtype, &[1, length], 0)?;
                c.b.cast(bytes, sum_type)
            };
            let (x, y, signed) = (widened(DType::U8)?, widened(DType::U8)?, widened(DType::I8)?);
            let (products, differences) = (c.b.mul(x, signed)?, c.b.sub(x, y)?);
            let distances = c.b.unary(Unary::Abs, differences)?;
            Ok(vec![c.b.sum(products, &[1], false)?, c.b.sum(distances, &[1], false)?])
        });
    }
}

#[test]
fn reductions_over_any_axes() {
    for (length, axes) in
        LENGTHS.into_iter().zip([&[0][..], &[2], &[1, 2], &[0, 2], &[0, 1, 2]].into_iter().cycle())
    {
        check(|c| {
            let (x, bytes) =
                (c.floats(&[3, 10, length])?, c.input(DType::I8, &[3, 10, length], 3)?);
            let (sum, most) =
                (c.b.sum(x, axes, false)?, c.b.reduce(Reduction::Max, x, axes, true)?);
            Ok(vec![
                sum,
                most,
                c.b.sum(bytes, axes, false)?,
                c.b.reduce(Reduction::Min, bytes, axes, false)?,
            ])
        });
    }
}

#[test]
fn a_long_sum_does_not_drift() {
    check(|c| {
        let tenths = c.given(Array::from_vec(vec![0.1f32; 600_002], &[300_001, 2])?, 2)?;
        Ok(vec![c.b.sum(tenths, &[0, 1], false)?, c.b.sum(tenths, &[0], false)?])
    });
}

#[test]
fn views_joins_and_padding() {
    for length in [1, 4, 13, 40] {
        check(|c| {
            let (x, y) = (c.floats(&[6, 3, length])?, c.floats(&[6, 3, 7])?);
            let joined = c.b.concat(&[x, y, x], 2)?;
            let padded = c.b.pad(joined, 2, &2.into(), &5.into(), 9.0)?;
            let flipped = c.b.flip(padded, 2)?;
            let turned = c.b.permute(flipped, &[2, 0, 1])?;
            let flat = c.b.reshape(turned, &[c.b.ty(turned).count()])?;
            let (spread, stacked) = (c.b.dilate(x, 2, 2)?, c.b.concat(&[x, x], 1)?);
            Ok(vec![c.b.mul(flat, 2.0)?, padded, spread, c.b.transpose(stacked, 0, 2)?])
        });
    }
}

#[test]
fn interleaved_bytes_become_planes() {
    check(|c| {
        let image = c.input(DType::U8, &[9, 37, 3], 2)?;
        let (values, scales) = (c.b.cast(image, DType::F32)?, c.weights(DType::F32, &[3])?);
        let scaled = c.b.mul(values, scales)?;
        Ok(vec![c.b.permute(scaled, &[2, 0, 1])?])
    });
}

#[test]
fn sizes_that_may_be_one_broadcast_when_the_program_runs() {
    check(|c| {
        let (x, y) = (c.floats(&[5, 1, 21])?, c.floats(&[1, 7, 21])?);
        let (sum, z) = (c.b.add(x, y)?, c.floats(&[5, 7, 1])?);
        Ok(vec![c.b.mul(sum, z)?])
    });
}

#[test]
fn every_type_casts_to_every_other() {
    for from in DType::ALL {
        check(|c| {
            let x = c.input(from, &[21], 1)?;
            let x = if from.is_float() { c.b.mul(x, 512.0)? } else { x };
            DType::ALL.into_iter().map(|to| c.b.cast(x, to)).collect()
        });
    }
}

#[test]
fn integer_arithmetic_wraps_and_never_traps() {
    use Binary::*;
    for dtype in DType::ALL.into_iter().filter(|dtype| dtype.is_integer()) {
        check(|c| {
            let (x, y) = (c.input(dtype, &[70], 1)?, c.input(dtype, &[70], 1)?);
            let small = c.b.binary(Rem, y, 11.0)?;
            [Add, Mul, Div, Rem, Min, Max, Shl, Shr]
                .into_iter()
                .map(|f| c.b.binary(f, x, small))
                .collect()
        });
    }
}

#[test]
fn pools_in_both_layouts() {
    check(|c| {
        let (x, filter) =
            (c.input(DType::F32, &[2, 3, 9, 21], 1)?, c.weights(DType::F32, &[20, 3, 1, 1])?);
        let wide = c.b.conv(x, filter, &[Sliding::default(), Sliding::default()], 1)?;
        let sliding = Sliding { stride: 2, dilation: 1, padding: (Dim::ONE, Dim::ONE) };
        let (taps, axes) = ([3.into(), 3.into()], [sliding.clone(), sliding]);
        Ok(vec![
            c.b.pool(Reduction::Max, x, &taps, &axes)?,
            c.b.pool(Reduction::Max, wide, &taps, &axes)?,
        ])
    });
}

#[test]
fn gathers_scatters_scans_and_sorts() {
    for length in [1, 6, 37] {
        check(|c| {
            let (table, picks) =
                (c.floats(&[5, length])?, c.given(Array::vector(vec![4i64, -1, 0, 2]), 1)?);
            let rows = c.b.take(table, picks, 0)?;
            let added = c.b.put(table, picks, rows, 0, Some(Reduction::Sum))?;
            let (keys, normed) =
                (c.input(DType::I8, &[5, length], 2)?, c.b.rms_norm(rows, &[1], 1e-3)?);
            let sums = [c.b.cumsum(table, 0)?, c.b.cumsum(table, 1)?];
            let orders = [
                c.b.argsort(keys, 1, true)?,
                c.b.sort(table, 0, false)?,
                c.b.argmax(table, 1, false)?,
            ];
            Ok([&[normed, added][..], &sums, &orders].concat())
        });
    }
}

#[test]
fn a_signalling_nan_leaves_a_trivial_power_at_one() {
    let nan = f32::from_bits(0x7f80_0001);
    check(|c| {
        let base = c.given(Array::vector(vec![1.0, nan, 2.0]), 1)?;
        let exponent = c.given(Array::vector(vec![nan, 0.0, nan]), 1)?;
        Ok(vec![c.b.binary(Binary::Pow, base, exponent)?])
    });
}

/// An index into an empty tensor may simplify to one that no longer depends on its loop.
#[test]
fn nothing_is_read_for_a_loop_with_no_pass() {
    check(|c| {
        let (x, column) = (c.floats(&[0, 13, 2])?, c.input(DType::F32, &[2, 1], 0)?);
        let negated = c.b.unary(Unary::Neg, x)?;
        let none = c.b.broadcast_to(column, &[2.into(), Dim::ZERO])?;
        let product = c.b.matmul(negated, none)?;
        Ok(vec![c.b.cast(product, DType::U64)?, c.b.reduce(Reduction::Sum, x, &[0], false)?])
    });
}
