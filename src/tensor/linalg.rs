//! Linear algebra on the last two axes. Any axes before them are a batch.

use tensorkiln_ops::Builder;

use super::{Tensor, apply};

impl Tensor {
    /// The `x` for which `self.matmul(x)` is `right`. A `right` of one axis is a vector.
    ///
    /// Batch axes broadcast. Where elimination meets a pivot of 0, `x` has infinities or NaNs. A matrix
    /// that is singular only to within rounding gives huge numbers instead.
    #[doc = example!("x.solve(&Tensor::from([-1.0f32, 7.0])).round()" => [2], [1.0, 1.0])]
    #[track_caller]
    pub fn solve(&self, right: &Tensor) -> Tensor {
        apply("solve", &[self, right], |b, values| b.solve(values[0], values[1]))
    }

    /// As [`Tensor::solve`], reading only the diagonal and what is below it.
    #[doc = example!("x.solve_lower(&Tensor::from([1.0f32, 7.0]))" => [2], [1.0, 1.0])]
    #[track_caller]
    pub fn solve_lower(&self, right: &Tensor) -> Tensor {
        apply("solve_lower", &[self, right], |b, all| b.solve_triangular(all[0], all[1], true))
    }

    /// As [`Tensor::solve`], reading only the diagonal and what is above it.
    #[doc = example!("x.solve_upper(&Tensor::from([-1.0f32, 4.0]))" => [2], [1.0, 1.0])]
    #[track_caller]
    pub fn solve_upper(&self, right: &Tensor) -> Tensor {
        apply("solve_upper", &[self, right], |b, all| b.solve_triangular(all[0], all[1], false))
    }

    /// The inverse of each matrix. That of a singular one is as for [`Tensor::solve`].
    #[doc = example!("x.inverse()" ~ 0.4)]
    #[track_caller]
    pub fn inverse(&self) -> Tensor {
        self.derive("inverse", Builder::inverse)
    }

    /// The lower triangular `l` for which `l.matmul(&l.t())` is the mean of the matrix and its
    /// transpose. Where that is not positive definite, `l` has NaNs.
    #[doc = example!("x.matmul(&x.t()).cholesky()" ~ 2.2361)]
    #[track_caller]
    pub fn cholesky(&self) -> Tensor {
        self.derive("cholesky", Builder::cholesky)
    }

    /// The determinant of each matrix. Above 4 rows, a singular matrix's has a gradient of NaN.
    #[doc = example!("x.det()" ~ 10.0)]
    #[track_caller]
    pub fn det(&self) -> Tensor {
        self.derive("det", Builder::determinant)
    }

    /// The logarithm of each determinant, which need not itself fit the type. It is NaN where that
    /// is negative, and minus infinity where it is 0.
    #[doc = example!("x.logdet()" ~ 2.3026)]
    #[track_caller]
    pub fn logdet(&self) -> Tensor {
        self.derive("logdet", |b, x| {
            let (sign, logarithm) = (b.determinant_sign(x)?, b.log_abs_determinant(x)?);
            b.lt(sign, 0.0).and_then(|is_negative| b.select(is_negative, f64::NAN, logarithm))
        })
    }

    /// The sign of each determinant, as -1, 0 or 1, and the logarithm of its magnitude.
    #[doc = example!("x.flip(0).slogdet().0" => [0usize; 0], [-1.0])]
    #[track_caller]
    pub fn slogdet(&self) -> (Tensor, Tensor) {
        let sign = self.derive("slogdet", Builder::determinant_sign);
        (sign, self.derive("slogdet", Builder::log_abs_determinant))
    }

    /// The sums of products that `equation` spells, as in NumPy. Operands are multiplied from left to right.
    #[doc = example!("Tensor::einsum(\"ij,ij->j\", [&x, &x])" => [2], [10.0, 20.0])]
    #[track_caller]
    pub fn einsum<'a>(equation: &str, operands: impl IntoIterator<Item = &'a Tensor>) -> Tensor {
        apply("einsum", &Vec::from_iter(operands), |b, values| b.einsum(equation, values))
    }
}
