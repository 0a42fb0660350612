//! Random numbers that follow from a key.

use super::Tensor;
use super::shape::to_ir;
use crate::{DType, Dim, IntoShape};

/// A key is an integer tensor of no axes. It gives the same bits on every back end, processor and
/// number of threads, so use each key once: [`Tensor::split_key`] makes more. The numbers are
/// not fit for cryptography.
impl Tensor {
    /// Floats that are uniform in `[0, 1)`.
    #[doc = example!("Tensor::random_uniform([2], DType::F32, &Tensor::scalar(7u64)).lt(1)" => [2], [1.0, 1.0])]
    #[track_caller]
    pub fn random_uniform(shape: impl IntoShape, dtype: DType, key: &Tensor) -> Tensor {
        key.derive("random_uniform", |b, key| b.random_uniform(key, dtype.to_ir(), &to_ir(shape)?))
    }

    /// Floats from the standard normal distribution.
    #[doc = example!("Tensor::random_normal([9999], DType::F32, &Tensor::scalar(7u64)).var(0).round()" ~ 1.0)]
    #[track_caller]
    pub fn random_normal(shape: impl IntoShape, dtype: DType, key: &Tensor) -> Tensor {
        key.derive("random_normal", |b, key| b.random_normal(key, dtype.to_ir(), &to_ir(shape)?))
    }

    /// `i64`s that are uniform in `range`.
    #[doc = example!("Tensor::random_integers([999], 1..7, &Tensor::scalar(7u64)).max_keepdim(0)" => [1], [6.0])]
    #[track_caller]
    pub fn random_integers(
        shape: impl IntoShape,
        range: std::ops::Range<impl Into<Dim>>,
        key: &Tensor,
    ) -> Tensor {
        key.derive("random_integers", |b, key| {
            b.random_integers(key, [&range.start.into().0?, &range.end.into().0?], &to_ir(shape)?)
        })
    }

    /// For each row of `logits`, an `i64` position along the last axis, drawn by their softmax.
    #[doc = example!("Tensor::random_categorical(&(x * 100), &Tensor::scalar(7u64))" => [2], [0.0, 1.0])]
    #[track_caller]
    pub fn random_categorical(logits: &Tensor, key: &Tensor) -> Tensor {
        super::apply("random_categorical", &[key, logits], |b, all| {
            b.random_categorical(all[0], all[1])
        })
    }

    /// A `u64` vector of new keys, for [`vmap`](crate::vmap), [`scan`](crate::scan) or [`Tensor::at`].
    #[doc = example!("Tensor::scalar(7u64).split_key(2).ne(7)" => [2], [1.0, 1.0])]
    #[track_caller]
    pub fn split_key(&self, count: impl Into<Dim>) -> Tensor {
        self.derive("split_key", |b, key| {
            b.iota(&count.into().0?).and_then(|all| b.derive_keys(key, all))
        })
    }

    /// A new key for each integer of `numbers`, such as a step's. For `i`, it is key `i` of a split.
    #[doc = example!("Tensor::scalar(7u64).fold_key(&Tensor::from([5i32])).ne(7)" => [1], [1.0])]
    #[track_caller]
    pub fn fold_key(&self, numbers: &Tensor) -> Tensor {
        super::apply("fold_key", &[self, numbers], |b, all| b.derive_keys(all[0], all[1]))
    }
}
