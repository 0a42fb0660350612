//! Products, convolutions and copies whose shapes or types take a method of their own.

use tensorkiln_driver::{Listing, Options, listing};
use tensorkiln_ir::{DType, Result, Value};
use tensorkiln_ops::Sliding;

use super::{Case, build, check, check_for_other_processors};

/// Checks `body`, whose kernel IR with known sizes must mention `name`.
fn check_with(name: &str, body: impl Fn(&mut Case) -> Result<Vec<Value>>) {
    let text =
        listing(&build(false, &body).0, &Options::default(), Listing::After("lower")).unwrap();
    assert!(text.contains(name), "no {name} in\n{text}");
    check(body);
}

#[test]
fn doubles_have_a_tile() {
    let body = |c: &mut Case| {
        let (x, y) = (c.input(DType::F64, &[13, 21], 1)?, c.input(DType::F64, &[19, 21], 1)?);
        let (w, y) = (c.weights(DType::F64, &[21, 24])?, c.b.transpose(y, 0, 1)?);
        let (row, product) = (c.b.narrow(x, 0, 0, 1)?, c.b.matmul(x, y)?);
        Ok(vec![c.b.matmul(x, w)?, c.b.matmul(row, w)?, c.b.relu(product)?])
    };
    check_with("tile_f64", body);
    check_for_other_processors(body);
}

#[test]
fn few_rows_read_a_large_matrix_in_place() {
    check_with("few_rows", |c| {
        let (matrix, mut results) = (c.input(DType::F32, &[2, 131, 261], 0)?, Vec::new());
        let transposed = c.b.transpose(matrix, 1, 2)?;
        for (rows, depth, b) in
            [(1, 131, matrix), (3, 131, matrix), (1, 261, transposed), (5, 261, transposed)]
        {
            let a = c.input(DType::F32, &[2, rows, depth], 1)?;
            let product = c.b.matmul(a, b)?;
            results.push(c.b.relu(product)?);
        }
        Ok(results)
    });
}

#[test]
fn a_large_transposition_goes_through_registers() {
    check_with("shuffle", |c| {
        let (x, bytes) = (c.floats(&[2, 131, 37])?, c.input(DType::U8, &[43, 140], 2)?);
        let (x, wide) = (c.b.pad(x, 2, &1.into(), &2.into(), 0.5)?, c.b.cast(bytes, DType::I32)?);
        Ok(vec![c.b.transpose(x, 1, 2)?, c.b.transpose(wide, 0, 1)?])
    });
}

fn convolve(
    c: &mut Case,
    dtypes: [DType; 3],
    x: &[usize],
    filter: &[usize],
    groups: usize,
) -> Result<Value> {
    let (x, weights) = (c.input(dtypes[0], x, 1)?, c.weights(dtypes[1], filter)?);
    let axis = |at: usize| Sliding {
        stride: 2 - at % 2,
        dilation: 1 + at % 2,
        padding: (1.into(), (at % 3).into()),
    };
    c.b.conv_as(x, weights, &Vec::from_iter((0..filter.len() - 2).map(axis)), groups, dtypes[2])
}

#[test]
fn bytes_volumes_and_multipliers_are_depthwise() {
    let (floats, bytes) = ([DType::F32; 3], [DType::U8, DType::I8, DType::I32]);
    check_with("depthwise", |c| Ok(vec![convolve(c, bytes, &[2, 9, 7, 8], &[9, 1, 3, 3], 9)?]));
    check_with("depthwise", |c| {
        Ok(vec![convolve(c, floats, &[2, 6, 5, 6, 7], &[6, 1, 3, 2, 3], 6)?])
    });
    check_with("depthwise", |c| Ok(vec![convolve(c, floats, &[1, 5, 20], &[15, 1, 4], 5)?]));
}

#[test]
fn image_filters_work_in_planes() {
    check(|c| {
        let floats = [DType::F32; 3];
        Ok(vec![
            convolve(c, floats, &[2, 3, 9, 41], &[3, 1, 3, 5], 3)?,
            convolve(c, floats, &[1, 3, 8, 19], &[2, 3, 3, 3], 1)?,
            convolve(c, floats, &[2, 1, 77], &[1, 1, 7], 1)?,
        ])
    });
}

#[test]
fn long_rows_slide_and_a_pointwise_convolution_follows_in_cache() {
    let padded = |stride| Sliding { stride, dilation: 1, padding: (2.into(), 1.into()) };
    check_with("depthwise_sliding_5_by_2", |c| {
        let (x, filter) = (c.floats(&[1, 11, 3, 45])?, c.weights(DType::F32, &[11, 1, 2, 5])?);
        Ok(vec![c.b.conv(x, filter, &[padded(1), padded(2)], 11)?])
    });
    check_with("separable", |c| {
        let (x, filter) =
            (c.input(DType::F32, &[2, 90, 25, 21], 1)?, c.weights(DType::F32, &[90, 1, 1, 3])?);
        let y = c.b.conv(x, filter, &[Sliding::default(), padded(1)], 90)?;
        let (y, mix) = (c.b.relu(y)?, c.weights(DType::F32, &[5, 90, 1, 1])?);
        Ok(vec![c.b.conv(y, mix, &[Sliding::default(), Sliding::default()], 1)?])
    });
}

#[test]
fn equal_products_of_one_input_are_one_kernel() {
    check_with("products_", |c| {
        let x = c.input(DType::F32, &[9, 20], 1)?;
        let mut layer = || {
            let (w, bias) = (c.weights(DType::F32, &[20, 24])?, c.weights(DType::F32, &[24])?);
            let product = c.b.matmul(x, w)?;
            c.b.add(product, bias)
        };
        let (q, k, v) = (layer()?, layer()?, layer()?);
        // This one is read before the next is made, so the two cannot run together.
        let early = c.b.softmax(v, 1)?;
        let w = c.weights(DType::F32, &[20, 24])?;
        let late = c.b.matmul(x, w)?;
        let bias = c.weights(DType::F32, &[24])?;
        Ok(vec![q, k, v, early, c.b.add(late, bias)?])
    });
}
