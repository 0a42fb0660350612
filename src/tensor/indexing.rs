//! Reading and writing at positions that other tensors give.
//!
//! Indices may be of any integer type. A negative one counts from the end, and one out of range
//! is the call's error.

use tensorkiln_ir::Scalar;
use tensorkiln_ir::graph::Reduction;
use tensorkiln_ops::Builder;

use super::operators::pair;
use super::{Operand, Tensor, apply};
use crate::{DType, Dim};

macro_rules! writers {
    ($($(#[$doc:meta])* $method:ident $build:ident $reduction:expr;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $method(&self, axis: isize, indices: &Tensor, updates: impl Operand) -> Tensor {
            let [data, updates] = pair(stringify!($method), self, updates);
            apply(stringify!($method), &[&data, indices, &updates], |b, values| {
                b.$build(values[0], values[1], values[2], b.axis(values[0], axis as i64)?, $reduction)
            })
        }
    )*};
}

impl Tensor {
    /// NumPy's `take`: whole slices of an axis, which the axes of `indices` replace. This is an
    /// embedding lookup. An index out of range is an error, and a negative one counts from the end.
    #[doc = example!("x.take(0, &Tensor::from([1i32, 1]))" => [2, 2], [3.0, 4.0, 3.0, 4.0])]
    #[track_caller]
    pub fn take(&self, axis: isize, indices: &Tensor) -> Tensor {
        apply("take", &[self, indices], |b, values| {
            b.take(values[0], values[1], b.axis(values[0], axis as i64)?)
        })
    }

    /// PyTorch's `gather`: for axis 1, `result[i, j] = self[i, indices[i, j]]`.
    #[doc = example!("x.gather(1, &Tensor::from([[1i64], [0]]))" => [2, 1], [-2.0, 3.0])]
    #[track_caller]
    pub fn gather(&self, axis: isize, indices: &Tensor) -> Tensor {
        apply("gather", &[self, indices], |b, values| {
            b.gather_along(values[0], values[1], b.axis(values[0], axis as i64)?)
        })
    }

    writers! {
        /// This tensor, with `updates` where [`Tensor::take`] would read. The last update wins.
        #[doc = example!("x.put(1, &Tensor::from([0i32]), 9)" => [2, 2], [9.0, -2.0, 9.0, 4.0])]
        put put None;
        /// This tensor, with `updates` added where [`Tensor::take`] would read.
        #[doc = example!("x.put_add(0, &Tensor::from([0i32, 0]), &x)" => [2, 2], [5.0, 0.0, 3.0, 4.0])]
        put_add put Some(Reduction::Sum);
        /// This tensor, with `updates` where [`Tensor::gather`] would read. The last update wins.
        #[doc = example!("x.scatter(1, &Tensor::from([[1i64], [0]]), 9)" => [2, 2], [1.0, 9.0, 9.0, 4.0])]
        scatter scatter_along None;
        /// This tensor, with `updates` added where [`Tensor::gather`] would read.
        #[doc = example!("x.scatter_add(1, &Tensor::from([[0i64, 0]]), 1)" => [2, 2], [3.0, -2.0, 3.0, 4.0])]
        scatter_add scatter_along Some(Reduction::Sum);
    }

    /// The `i64` coordinates of the elements that are not 0, one row for each element.
    #[doc = example!("x.lt(0).nonzero()" => [1, 2], [0.0, 1.0])]
    #[track_caller]
    pub fn nonzero(&self) -> Tensor {
        self.derive("nonzero", Builder::nonzero).t()
    }

    /// The slices of an axis at which the vector `mask`, of that axis's size, is not 0.
    #[doc = example!("x.compress(0, &x.gt(0).all(1))" => [1, 2], [3.0, 4.0])]
    #[track_caller]
    pub fn compress(&self, axis: isize, mask: &Tensor) -> Tensor {
        apply("compress", &[self, mask], |b, values| {
            let axis = b.axis(values[0], axis as i64)?;
            let mask = b.coerce(values[1], &[b.size(values[0], axis)?])?;
            b.compress(values[0], mask, axis)
        })
    }

    /// A new last axis of `classes`, with 1 at each index and 0 elsewhere.
    #[doc = example!("x.argmax(1).one_hot(2, DType::U8)" => [2, 2], [1.0, 0.0, 0.0, 1.0])]
    #[track_caller]
    pub fn one_hot(&self, classes: impl Into<Dim>, dtype: DType) -> Tensor {
        self.derive("one_hot", Builder::as_indices)
            .unsqueeze(-1)
            .eq(Self::arange(classes))
            .cast(dtype)
    }

    /// The only element of an integer tensor, as a size that is known when the function runs.
    /// A value that is negative or above `bound` is an error.
    ///
    /// With a bound, the memory of tensors of this size is planned; with none, it is allocated.
    #[doc = example!("Tensor::arange(x.gt(0).cast(DType::I64).sum_all().to_dim(None))" => [3], [0.0, 1.0, 2.0])]
    #[track_caller]
    pub fn to_dim(&self, bound: Option<Dim>) -> Dim {
        let marker = self.derive("to_dim", |b, x| {
            let size = b.define_size(x, bound.map(|bound| bound.0).transpose()?)?;
            // Outside `jit` this is computed at once, so it is kept empty.
            b.full(Scalar::from_i64(DType::U8.to_ir(), 0), &[size, 0.into()])
        });
        marker.dim(0)
    }
}
