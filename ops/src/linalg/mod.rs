//! Linear algebra on the last two axes, with any batch axes before them.
//!
//! This file checks and arranges the operands, and [`factor`] computes.

mod factor;

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{DType, Dim, Result, Value};

use crate::gradient::Rule;
use crate::{Builder, Steps, of};

/// Up to this size a whole algorithm is one step of a scan, which the compiler unrolls into one
/// kernel with a matrix in each lane.
const LARGEST_UNROLLED: usize = 8;
/// Larger matrices up to this size lie side by side in memory, unless there are too few.
const LARGEST_SIDE_BY_SIDE: usize = 32;
const FEWEST_SIDE_BY_SIDE: usize = 8;

/// Maps matrices to matrices, all as [batch, row, column, batch], where one of the two batches is 1.
type Algorithm<'a> = &'a dyn Fn(&mut Builder, &[Value]) -> Result<Value>;

impl Builder {
    /// Swaps the last two axes.
    pub fn transpose_matrices(&mut self, x: Value) -> Result<Value> {
        let down = self.axis(x, -2)?;
        self.transpose(x, down, down + 1)
    }

    /// The row and the column of each element of a square matrix, yet to be broadcast.
    pub(crate) fn matrix_positions(&mut self, size: &Dim) -> Result<[Value; 2]> {
        let positions = self.iota(size)?;
        Ok([self.along_axis(positions, 0, 2)?, self.along_axis(positions, 1, 2)?])
    }

    pub(crate) fn identity_matrix(&mut self, size: &Dim, dtype: DType) -> Result<Value> {
        let [rows, columns] = self.matrix_positions(size)?;
        of(rows).eq(columns).build(self).and_then(|diagonal| self.cast(diagonal, dtype))
    }

    /// `work` on square matrices of `f32` or `f64`.
    fn on_squares(
        &mut self,
        a: Value,
        work: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        match &self.shape(a)[..] {
            [.., rows, columns] if !rows.differs_from(columns) => {
                let a = self.coerce_axis(a, self.rank(a) - 1, rows)?;
                self.widened(a, work)
            }
            _ => Err(self.error(format!("square matrices are needed, not {}", self.ty(a)))),
        }
    }

    /// Runs `algorithm` on operands with equal batch axes, the first of which is square.
    fn factor(&mut self, operands: &[Value], algorithm: Algorithm) -> Result<Value> {
        let (shape, down) = (self.shape(operands[0]), self.rank(operands[0]) - 2);
        let (count, size) = (Dim::product(&shape[..down]), &shape[down]);
        let is_unrolled = size.as_usize().is_some_and(|size| size <= LARGEST_UNROLLED);
        let side_by_side = !is_unrolled
            && size.is_at_most(LARGEST_SIDE_BY_SIDE)
            && !count.is_at_most(FEWEST_SIDE_BY_SIDE - 1);
        let (last, mut arranged) = (if side_by_side { 3 } else { 0 }, Vec::new());
        for &x in operands {
            let shape = [count.clone(), size.clone(), self.size(x, down + 1)?, Dim::ONE];
            arranged.push(self.reshape(x, &shape).and_then(|x| self.transpose(x, 0, last))?);
        }
        let result = match is_unrolled {
            true => {
                let whole = |b: &mut Self, _: &[Value]| Ok(vec![algorithm(b, &arranged)?]);
                let stack = self.recur(&Steps::forward(1), &[], &[], whole)?[0];
                self.squeeze(stack, 0)?
            }
            false => algorithm(self, &arranged)?,
        };
        let result = self.transpose(result, 0, last)?;
        self.reshape(result, &[&shape[..down], &self.shape(result)[1..3]].concat())
    }

    /// The `x` for which `a x = right`, by elimination with the greatest pivot of each column. A
    /// `right` of one axis is a vector. Where `a` is singular, `x` has infinities or NaNs.
    pub fn solve(&mut self, a: Value, right: Value) -> Result<Value> {
        self.solve_by(Rule::Solve, a, right, &|b, all| factor::solve(b, all[0], all[1]))
    }

    /// As [`Builder::solve`], reading only the `lower` triangle of `a` or else the upper one.
    pub fn solve_triangular(&mut self, a: Value, right: Value, lower: bool) -> Result<Value> {
        let substitute = |b: &mut Self, all: &[Value]| factor::substitute(b, all[0], all[1], lower);
        self.solve_by(Rule::SolveTriangular { lower }, a, right, &substitute)
    }

    fn solve_by(
        &mut self,
        rule: Rule,
        a: Value,
        right: Value,
        algorithm: Algorithm,
    ) -> Result<Value> {
        let (left, given) = (self.ty(a).clone(), self.ty(right).clone());
        let rows = given.shape.get(given.rank().saturating_sub(2));
        let fits = left.shape.last().zip(rows).is_some_and(|(a, b)| !a.differs_from(b));
        if !fits || left.dtype != given.dtype {
            return Err(self.error(format!("{given} cannot be the right side for {left}")));
        }
        self.on_squares(a, |b, a| {
            let (shape, down) = (b.shape(a), b.rank(a) - 2);
            let right = if given.rank() == 1 { b.unsqueeze(right, 1)? } else { right };
            let (right, own) = (b.cast(right, b.dtype(a))?, b.rank(right) - 2);
            let right = b.coerce_axis(right, own, &shape[down])?;
            let solve = |b: &mut Self, both: &[Value]| {
                b.by_rule(rule, both, |b, both| b.factor(both, algorithm))
            };
            let x = if down == 0 {
                // One matrix is factored once, with every right side as more columns.
                let moved = b.move_axis(right, own, 0)?;
                let whole = b.shape(moved);
                let columns = b.reshape(moved, &[whole[0].clone(), Dim::product(&whole[1..])])?;
                let x = solve(b, &[a, columns]).and_then(|x| b.reshape(x, &whole))?;
                b.move_axis(x, 0, own)?
            } else {
                let sides = b.shape(right);
                let batch = b.broadcast_shapes(&shape[..down], &sides[..own])?;
                let a = b.broadcast_to(a, &[&batch, &shape[down..]].concat())?;
                let right = b.broadcast_to(right, &[&batch, &sides[own..]].concat())?;
                solve(b, &[a, right])?
            };
            if given.rank() == 1 { b.squeeze(x, b.rank(x) - 1) } else { Ok(x) }
        })
    }

    /// The inverse of each matrix: see [`Builder::solve`].
    pub fn inverse(&mut self, a: Value) -> Result<Value> {
        self.on_squares(a, |b, a| {
            let identity = b.identity_matrix(&b.size(a, b.rank(a) - 1)?, b.dtype(a))?;
            b.solve(a, identity)
        })
    }

    /// The lower triangular `l` for which `l l'` is the mean of `a` and its transpose. Where that
    /// is not positive definite, `l` has NaNs.
    pub fn cholesky(&mut self, a: Value) -> Result<Value> {
        self.on_squares(a, |b, a| {
            let symmetric = (of(a) * 0.5 + of(b.transpose_matrices(a)?) * 0.5).build(b)?;
            b.by_rule(Rule::Cholesky, &[symmetric], |b, a| {
                b.factor(a, &|b, a| factor::cholesky(b, a[0]))
            })
        })
    }

    /// The determinant of each matrix.
    pub fn determinant(&mut self, a: Value) -> Result<Value> {
        self.of_pivots(Rule::Determinant, a, &|b, pivots| {
            b.reduce(Reduction::Product, pivots[0], &[1], true)
        })
    }

    /// The logarithm of the magnitude of each determinant, which need not itself fit the type.
    pub fn log_abs_determinant(&mut self, a: Value) -> Result<Value> {
        self.of_pivots(Rule::LogDeterminant, a, &|b, pivots| {
            of(pivots[0]).abs().log().build(b).and_then(|logs| b.sum(logs, &[1], true))
        })
    }

    /// The sign of each determinant: -1, 0 or 1.
    pub fn determinant_sign(&mut self, a: Value) -> Result<Value> {
        self.of_pivots(Rule::Zero, a, &|b, pivots| {
            b.sign(pivots[0]).and_then(|signs| b.reduce(Reduction::Product, signs, &[1], true))
        })
    }

    /// One number for each matrix, which `combine` makes of the column of its signed pivots.
    fn of_pivots(&mut self, rule: Rule, a: Value, combine: Algorithm) -> Result<Value> {
        self.on_squares(a, |b, a| {
            b.by_rule(rule, &[a], |b, a| {
                let each =
                    b.factor(a, &|b, a| factor::pivots(b, a[0]).and_then(|it| combine(b, &[it])))?;
                b.reshape(each, &b.shape(each)[..b.rank(each) - 2])
            })
        })
    }
}
