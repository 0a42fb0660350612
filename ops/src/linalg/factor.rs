//! Factorizations and substitution, each as a scan over the columns.
//!
//! Matrices are [batch, row, column, batch]. A step updates a whole matrix under masks, so its shapes
//! are fixed. Where the scan is unrolled, the masks are known and only the needed work is left.

use tensorkiln_ir::{Dim, Result, Value};

use super::{LARGEST_SIDE_BY_SIDE, LARGEST_UNROLLED};
use crate::{Builder, Formula, Steps, of};

const ROW: usize = 1;
const COLUMN: usize = 2;

/// Row or column `at`, with its axis kept.
fn line(b: &mut Builder, x: Value, axis: usize, at: Value) -> Result<Value> {
    b.take(x, at, axis).and_then(|line| b.unsqueeze(line, axis))
}

fn row_numbers(b: &mut Builder, x: Value) -> Result<Formula> {
    b.iota(&b.size(x, ROW)?).and_then(|rows| b.along_axis(rows, ROW, 4)).map(of)
}

/// A stack of rows or of columns, as matrices.
fn joined(b: &mut Builder, lines: Value, axis: usize) -> Result<Value> {
    b.transpose(lines, 0, axis + 1).and_then(|lines| b.squeeze(lines, 0))
}

/// The row `best` of each matrix, which is none above `at`, and `x` with row `at` in its place.
fn exchange(b: &mut Builder, x: Value, at: Value, best: Value) -> Result<(Value, Value)> {
    let (rows, displaced) = (row_numbers(b, x)?, line(b, x, ROW, at)?);
    let moved = rows.ge(at) & rows.eq(best);
    let chosen = match b.size(x, ROW)?.is_at_most(LARGEST_UNROLLED) {
        // Adding -0 changes no number.
        true => moved.select(x, -0.0).build(b).and_then(|one| b.sum(one, &[ROW], true))?,
        false => {
            let places = b.broadcast_to(best, &b.shape(displaced))?;
            b.gather_along(x, places, ROW)?
        }
    };
    Ok((chosen, moved.select(displaced, x).build(b)?))
}

/// What Gaussian elimination leaves. All but the first are stacks, with an element for each column.
struct Elimination {
    /// Only the rows and columns that have not been eliminated mean anything.
    rest: Value,
    /// The row of the pivot, from the diagonal on.
    rows: Value,
    /// Where that row was.
    sources: Value,
    /// The multiple of it that was taken from each later row.
    factors: Value,
    /// The pivot, negated if its row changed places.
    pivots: Value,
}

/// Clears the first `count` columns of `a` below the diagonal.
fn eliminate(b: &mut Builder, a: Value, count: &Dim) -> Result<Elimination> {
    let (last, positions) = (b.size(a, ROW)? - 1, b.iota(count)?);
    let results = b.recur(&Steps::forward(count), &[a], &[positions], |b, taken| {
        let (x, at) = (taken[0], taken[1]);
        let (rows, column) = (row_numbers(b, x)?, line(b, x, COLUMN, at)?);
        let sizes = rows.ge(at).select(of(column).abs(), -1.0).build(b)?;
        let best =
            b.unchecked_arg_extreme(tensorkiln_ir::graph::Reduction::Max, sizes, ROW, true, false)?;
        let best = of(at).eq(last).select(at, best).build(b)?;
        let ((row, others), (pivot, column)) =
            (exchange(b, x, at, best)?, exchange(b, column, at, best)?);
        let divisor = of(pivot).eq(0.0).select(1.0, pivot);
        let factors = rows.gt(at).select(of(column) / divisor, 0.0).build(b)?;
        let signed = of(best).eq(at).select(pivot, -of(pivot)).build(b)?;
        Ok(vec![(of(others) - of(factors) * row).build(b)?, row, best, factors, signed])
    })?;
    let [rest, rows, sources, factors, pivots] = std::array::from_fn(|at| results[at]);
    Ok(Elimination { rest, rows, sources, factors, pivots })
}

/// A column of numbers whose product is the determinant.
pub fn pivots(b: &mut Builder, mut a: Value) -> Result<Value> {
    let (mut size, mut parts) = (b.size(a, ROW)?, Vec::new());
    // A scan keeps its sizes, so the finished rows and columns are dropped between scans.
    while parts.is_empty() || size != 0 {
        let count = match size.as_usize() {
            Some(..=LARGEST_UNROLLED) | None => size.clone(),
            Some(size @ ..=LARGEST_SIDE_BY_SIDE) => (size / 2).into(),
            Some(size) => (size / 3).into(),
        };
        let Elimination { rest, pivots, .. } = eliminate(b, a, &count)?;
        parts.push(joined(b, pivots, ROW)?);
        size = size - &count;
        a = [ROW, COLUMN].into_iter().try_fold(rest, |x, axis| b.narrow(x, axis, &count, &size))?;
    }
    b.concat(&parts, ROW)
}

/// The `x` for which `a x = right`.
pub fn solve(b: &mut Builder, a: Value, right: Value) -> Result<Value> {
    let size = b.size(a, ROW)?;
    let (positions, Elimination { rows, sources, factors, .. }) =
        (b.iota(&size)?, eliminate(b, a, &size)?);
    let scanned = [positions, sources, factors];
    let results = b.recur(&Steps::forward(size), &[right], &scanned, |b, taken| {
        let (row, others) = exchange(b, taken[0], taken[1], taken[2])?;
        Ok(vec![(of(others) - of(taken[3]) * row).build(b)?, row])
    })?;
    let (upper, right) = (joined(b, rows, ROW)?, joined(b, results[1], ROW)?);
    substitute(b, upper, right, false)
}

/// As [`solve`], for the `lower` triangle of `a` or else the upper one.
pub fn substitute(b: &mut Builder, a: Value, right: Value, lower: bool) -> Result<Value> {
    let steps = Steps { count: b.size(a, ROW)?, reverse: !lower };
    let scanned = [b.iota(&steps.count)?, b.move_axis(a, COLUMN, 0)?];
    let results = b.recur(&steps, &[right], &scanned, |b, taken| {
        let (x, at, column) = (taken[0], taken[1], b.unsqueeze(taken[2], COLUMN)?);
        let row = (of(line(b, x, ROW, at)?) / line(b, column, ROW, at)?).build(b)?;
        let rows = row_numbers(b, x)?;
        let is_open = if lower { rows.gt(at) } else { rows.lt(at) };
        Ok(vec![is_open.select(of(x) - of(column) * row, x).build(b)?, row])
    })?;
    joined(b, results[1], ROW)
}

/// The lower triangular `l` for which `l l' = a`.
pub fn cholesky(b: &mut Builder, a: Value) -> Result<Value> {
    let size = b.size(a, ROW)?;
    let positions = b.iota(&size)?;
    let results = b.recur(&Steps::forward(size), &[a], &[positions], |b, taken| {
        let (x, at) = (taken[0], taken[1]);
        let (rows, column) = (row_numbers(b, x)?, line(b, x, COLUMN, at)?);
        let pivot = of(line(b, column, ROW, at)?);
        let root = pivot.gt(0.0).select(pivot.sqrt(), f64::NAN).build(b)?;
        let own = rows.gt(at).select(of(column) / root, rows.eq(at).select(root, 0.0)).build(b)?;
        let across = b.transpose(own, ROW, COLUMN)?;
        Ok(vec![(of(x) - of(own) * across).build(b)?, own])
    })?;
    joined(b, results[1], COLUMN)
}
