//! Reductions, scans and sorting.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{self as ir, Value};
use tensorkiln_ops::Builder;

use super::Tensor;
use crate::{Axes, Dim};

pub(super) fn positions(b: &Builder, x: Value, axes: impl Axes) -> ir::Result<Vec<usize>> {
    axes.into_axes(b.rank(x)).into_iter().map(|axis| b.axis(x, axis as i64)).collect()
}

fn by(reduction: Reduction) -> impl Fn(&mut Builder, Value, &[usize], bool) -> ir::Result<Value> {
    move |b, x, axes, keep| b.reduce(reduction, x, axes, keep)
}

/// Bools and integers of under 32 bits as 64-bit ones, since their sums rarely fit their own type.
fn countable(b: &mut Builder, x: Value) -> ir::Result<Value> {
    match b.dtype(x) {
        dtype if dtype.is_float() || dtype.size() >= 4 => Ok(x),
        ir::DType::U8 | ir::DType::U16 => b.cast(x, ir::DType::U64),
        _ => b.cast(x, ir::DType::I64),
    }
}

fn total(
    reduction: Reduction,
) -> impl Fn(&mut Builder, Value, &[usize], bool) -> ir::Result<Value> {
    move |b, x, axes, keep| countable(b, x).and_then(|x| b.reduce(reduction, x, axes, keep))
}

fn running(reduction: Reduction) -> impl Fn(&mut Builder, Value, usize) -> ir::Result<Value> {
    move |b, x, axis| countable(b, x).and_then(|x| b.scan(reduction, x, axis, false, false))
}

/// `statistic`, which takes bools and integers as `f64`.
fn in_floats(
    statistic: impl Fn(&mut Builder, Value, &[usize], bool) -> ir::Result<Value>,
) -> impl Fn(&mut Builder, Value, &[usize], bool) -> ir::Result<Value> {
    move |b, x, axes, keep| {
        let x = if b.dtype(x).is_float() { x } else { b.cast(x, ir::DType::F64)? };
        statistic(b, x, axes, keep)
    }
}

fn of_truths(
    reduction: Reduction,
) -> impl Fn(&mut Builder, Value, &[usize], bool) -> ir::Result<Value> {
    move |b, x, axes, keep| {
        let truths = b.cast(x, ir::DType::Bool)?;
        b.reduce(reduction, truths, axes, keep)
    }
}

macro_rules! reductions {
    ($($(#[$doc:meta])* $method:ident $keeping:ident $whole:ident = $build:expr;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $method(&self, axes: impl Axes) -> Tensor {
            self.derive(stringify!($method), |b, x| $build(b, x, &positions(b, x, axes)?, false))
        }

        #[doc = concat!("As [`Tensor::", stringify!($method), "`], where the axes stay, with size 1.")]
        #[track_caller]
        pub fn $keeping(&self, axes: impl Axes) -> Tensor {
            self.derive(stringify!($keeping), |b, x| $build(b, x, &positions(b, x, axes)?, true))
        }

        #[doc = concat!("[`Tensor::", stringify!($method), "`] of all elements, as a tensor of no axes.")]
        #[track_caller]
        pub fn $whole(&self) -> Tensor {
            self.$method(..)
        }
    )*};
}

impl Tensor {
    reductions! {
        /// The sum along `axes`. That of bools or of integers under 32 bits is an `i64`, or for unsigned
        /// ones a `u64`. Wider integers keep their type, and wrap.
        #[doc = example!("x.sum(-1)" => [2], [-1.0, 7.0])]
        sum sum_keepdim sum_all = total(Reduction::Sum);
        /// The product along `axes`, of the type that a [sum](Tensor::sum) has.
        #[doc = example!("x.prod_keepdim(0)" => [1, 2], [3.0, -8.0])]
        prod prod_keepdim prod_all = total(Reduction::Product);
        /// The least element along `axes`; NaN if any is.
        #[doc = example!("x.min(1)" => [2], [-2.0, 3.0])]
        min min_keepdim min_all = by(Reduction::Min);
        /// The greatest element along `axes`; NaN if any is.
        #[doc = example!("x.max_keepdim([0, 1])" => [1, 1], [4.0])]
        max max_keepdim max_all = by(Reduction::Max);
        /// The mean along `axes`. That of integers or bools is an `f64`.
        #[doc = example!("x.mean(0)" => [2], [2.0, 1.0])]
        mean mean_keepdim mean_all = in_floats(Builder::mean);
        /// The mean squared distance from the [mean](Tensor::mean), along `axes`.
        #[doc = example!("x.var(0)" => [2], [1.0, 9.0])]
        var var_keepdim var_all = in_floats(Builder::variance);
    }

    /// `log(sum(exp(x)))` along `axes`, without overflow.
    #[doc = example!("x.logsumexp(0)" ~ 3.1269)]
    #[track_caller]
    pub fn logsumexp(&self, axes: impl Axes) -> Tensor {
        self.derive("logsumexp", |b, x| b.log_sum_exp(x, &positions(b, x, axes)?, false))
    }

    /// Whether no element along `axes` is 0.
    #[doc = example!("x.gt(0).all(1)" => [2], [0.0, 1.0])]
    #[track_caller]
    pub fn all(&self, axes: impl Axes) -> Tensor {
        self.derive("all", |b, x| of_truths(Reduction::Min)(b, x, &positions(b, x, axes)?, false))
    }

    /// Whether some element along `axes` is not 0.
    #[doc = example!("x.lt(0).any(1)" => [2], [1.0, 0.0])]
    #[track_caller]
    pub fn any(&self, axes: impl Axes) -> Tensor {
        self.derive("any", |b, x| of_truths(Reduction::Max)(b, x, &positions(b, x, axes)?, false))
    }

    /// The `i64` position of the first greatest element along an axis. A NaN wins.
    #[doc = example!("x.argmax(1)" => [2], [0.0, 1.0])]
    #[track_caller]
    pub fn argmax(&self, axis: isize) -> Tensor {
        self.along("argmax", axis, |b, x, axis| b.argmax(x, axis, false))
    }

    /// The `i64` position of the first least element along an axis. A NaN wins.
    #[doc = example!("x.argmin(1)" => [2], [1.0, 0.0])]
    #[track_caller]
    pub fn argmin(&self, axis: isize) -> Tensor {
        self.along("argmin", axis, |b, x, axis| b.argmin(x, axis, false))
    }

    /// The running [sum](Tensor::sum) along an axis.
    #[doc = example!("x.cumsum(0)" => [2, 2], [1.0, -2.0, 4.0, 2.0])]
    #[track_caller]
    pub fn cumsum(&self, axis: isize) -> Tensor {
        self.along("cumsum", axis, running(Reduction::Sum))
    }

    /// The running [product](Tensor::prod) along an axis.
    #[doc = example!("x.cumprod(1)" => [2, 2], [1.0, -2.0, 3.0, 12.0])]
    #[track_caller]
    pub fn cumprod(&self, axis: isize) -> Tensor {
        self.along("cumprod", axis, running(Reduction::Product))
    }

    /// Sorted along an axis, least first. NaN is the greatest value.
    #[doc = example!("x.sort(1)" => [2, 2], [-2.0, 1.0, 3.0, 4.0])]
    #[track_caller]
    pub fn sort(&self, axis: isize) -> Tensor {
        self.along("sort", axis, |b, x, axis| b.sort(x, axis, false))
    }

    /// The `i64` positions that sort an axis, least first. Equal elements keep their order.
    #[doc = example!("x.argsort(1)" => [2, 2], [1.0, 0.0, 0.0, 1.0])]
    #[track_caller]
    pub fn argsort(&self, axis: isize) -> Tensor {
        self.along("argsort", axis, |b, x, axis| b.argsort(x, axis, false))
    }

    /// The `k` greatest elements along an axis, greatest first, and their `i64` positions.
    #[doc = example!("x.top_k(1, 1).0" => [2, 1], [1.0, 4.0])]
    #[track_caller]
    pub fn top_k(&self, axis: isize, k: impl Into<Dim>) -> (Tensor, Tensor) {
        let positions =
            self.along("top_k", axis, |b, x, axis| Ok(b.top_k(x, axis, &k.into().0?, true)?.1));
        (self.gather(axis, &positions), positions)
    }
}
