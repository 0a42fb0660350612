//! The gradients of linear algebra, which are solves in turn. Operands have equal batch axes.

use tensorkiln_ir::{Array, Dim, Result, Value};

use super::Rule;
use crate::{Builder, of};

/// Up to this size a determinant's gradient comes from minors, and is right for singular matrices.
const LARGEST_BY_MINORS: usize = 4;

impl Builder {
    /// The gradient of each of the `inputs` of which `rule` gave `y`.
    pub(super) fn linalg_gradients(
        &mut self,
        rule: &Rule,
        inputs: &[Value],
        y: Value,
        g: Value,
    ) -> Result<Vec<Value>> {
        let (a, transposed) = (inputs[0], self.transpose_matrices(inputs[0])?);
        let size = self.size(a, self.rank(a) - 1)?;
        let [rows, columns] = self.matrix_positions(&size)?.map(of);
        let slopes = match *rule {
            Rule::Solve | Rule::SolveTriangular { .. } => {
                let triangle =
                    if let Rule::SolveTriangular { lower } = *rule { Some(lower) } else { None };
                let of_right = match triangle {
                    Some(lower) => self.solve_triangular(transposed, g, !lower)?,
                    None => self.solve(transposed, g)?,
                };
                let product = self.transpose_matrices(y).and_then(|y| self.matmul(of_right, y))?;
                let of_left = match triangle {
                    Some(true) => rows.ge(columns).select(-of(product), 0.0),
                    Some(false) => rows.le(columns).select(-of(product), 0.0),
                    None => -of(product),
                };
                return Ok(vec![of_left.build(self)?, of_right]);
            }
            // With P the lower triangle of L'g, its diagonal halved, this is inv(L') P' inv(L). The
            // input was made symmetric, so which side gets a slope does not matter.
            Rule::Cholesky => {
                let upper = self.transpose_matrices(y)?;
                let product = of(self.matmul(upper, g)?);
                let diagonal = rows.eq(&columns).select(&product * 0.5, 0.0);
                let part = rows.gt(columns).select(product, diagonal).build(self)?;
                let half = self.solve_triangular(upper, part, false)?;
                let half = self.transpose_matrices(half)?;
                return Ok(vec![self.solve_triangular(upper, half, false)?]);
            }
            Rule::Determinant if let Some(size @ ..=LARGEST_BY_MINORS) = size.as_usize() => {
                let (minors, is_odd) = (of(self.minors(a, size)?), ((rows + columns) & 1).eq(1));
                is_odd.select(-minors.clone(), minors).build(self)?
            }
            Rule::Determinant => {
                let (inverse, y) = (self.inverse(transposed)?, self.as_matrices(y)?);
                self.mul(inverse, y)?
            }
            _ => self.inverse(transposed)?,
        };
        let g = self.as_matrices(g)?;
        Ok(vec![self.mul(g, slopes)?])
    }

    /// Each number as a matrix of one element.
    fn as_matrices(&mut self, x: Value) -> Result<Value> {
        self.reshape(x, &[self.shape(x), vec![Dim::ONE; 2]].concat())
    }

    /// For each element, the determinant of its matrix without its row and its column.
    fn minors(&mut self, a: Value, size: usize) -> Result<Value> {
        let (down, count) = (self.rank(a) - 2, size as i64);
        let others = (0..count).flat_map(|own| (0..count).filter(move |&other| other != own));
        let others = Array::from_vec(others.collect(), &[size, size.saturating_sub(1)])?;
        let others = self.constant(others)?;
        let parts = self.take(a, others, down + 1).and_then(|x| self.take(x, others, down))?;
        self.transpose(parts, down + 1, down + 2).and_then(|parts| self.determinant(parts))
    }
}
