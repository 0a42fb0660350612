//! The determinant, by Gaussian elimination with the greatest pivot of each column.

use tensorkiln_ir::{Dim, Result, Scalar, Value};
use tensorkiln_ops::iterate::Pass;
use tensorkiln_ops::{Builder, iterate, of};

use super::as_float;
use crate::onnx::convert::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[one("Det", |b, n| as_float(b, n, determinant))];

/// Matrices up to this size lie side by side, one in each lane, unless there are too few.
const LARGEST_SIDE_BY_SIDE: usize = 32;
const FEWEST_SIDE_BY_SIDE: usize = 8;
/// The last columns, up to this many, are eliminated without a loop.
const UNROLLED: usize = 3;

fn determinant(b: &mut Builder, x: Value) -> Result<Value> {
    let (down, shape) = (b.axis(x, -2)?, b.shape(x));
    let (mut size, batch) = (shape[down].clone(), Dim::product(&shape[..down]));
    let x = b.coerce_axis(x, down + 1, &size)?;
    // It is [batch, row, column, batch], where one of the two batches is 1.
    let mut x = b.reshape(x, &[batch.clone(), size.clone(), size.clone(), Dim::ONE])?;
    if size.is_at_most(LARGEST_SIDE_BY_SIDE) && !batch.is_at_most(FEWEST_SIDE_BY_SIDE - 1) {
        x = b.transpose(x, 0, 3)?;
    }
    let each = [b.size(x, 0)?, Dim::ONE, Dim::ONE, b.size(x, 3)?];
    let mut product = b.full(Scalar::from_i64(b.dtype(x), 1), &each)?;
    // A loop keeps its sizes, so the finished rows and columns are dropped between loops.
    while !size.is_at_most(0) {
        let count = match size.as_usize() {
            Some(..=UNROLLED) => Dim::ONE,
            Some(size @ ..=LARGEST_SIDE_BY_SIDE) => (size / 2).into(),
            Some(size) => (size / 3).into(),
            None => size.clone(),
        };
        let results = iterate::counted(b, &count, &[x, product], &mut |b, at, carried| {
            let (rest, factor) = eliminate(b, carried[0], at)?;
            Ok(Pass::carrying(vec![rest, b.mul(carried[1], factor)?]))
        })?;
        (size, product) = (size - &count, results[1]);
        x = [1, 2].into_iter().try_fold(results[0], |x, axis| b.narrow(x, axis, &count, &size))?;
    }
    b.reshape(product, &shape[..down])
}

/// Clears column `at` below its diagonal, which leaves only the later rows and columns meaningful.
/// Also gives the pivot, negated if its row changed places.
fn eliminate(b: &mut Builder, x: Value, at: &Dim) -> Result<(Value, Value)> {
    let rows = of(b.iota(&b.size(x, 1)?).and_then(|rows| b.along_axis(rows, 1, 4))?);
    let (column, displaced) = (b.narrow(x, 2, at, 1)?, b.narrow(x, 1, at, 1)?);
    let sizes = rows.ge(at).select(of(column).abs(), -1.0).build(b)?;
    let best = b.argmax(sizes, 1, true)?;
    let places = b.broadcast_to(best, &b.shape(displaced))?;
    let pivot_row = b.gather_along(x, places, 1)?;
    let (pivot, corner) = (of(b.narrow(pivot_row, 2, at, 1)?), b.narrow(displaced, 2, at, 1)?);
    let moved = rows.eq(best);
    let factors = (rows.gt(at) & pivot.ne(0.0)).select(moved.select(corner, column) / &pivot, 0.0);
    let rest = (moved.select(displaced, x) - factors * pivot_row).build(b)?;
    Ok((rest, of(best).eq(at).select(&pivot, -pivot.clone()).build(b)?))
}
