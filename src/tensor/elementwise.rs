//! Functions of each element: math, activations, comparisons and casts.

use tensorkiln_ir::graph::Unary;
use tensorkiln_ops::Builder;

use super::operators::{combine, pair};
use super::{Operand, Tensor, apply};
use crate::DType;

macro_rules! math {
    ($($method:ident $function:ident $what:literal $std:ident $at:literal),* $(,)?) => {$(
        #[doc = concat!($what, " of each element.\n\n```\n",
            "let y = tensorkiln::Tensor::scalar(", $at, "f32).", stringify!($method), "();\n",
            "assert!((y.item::<f32>()? - f32::", stringify!($std), "(", $at, ")).abs() < 1e-6);\n",
            "# Ok::<(), tensorkiln::Error>(())\n```")]
        #[track_caller]
        pub fn $method(&self) -> Tensor {
            self.derive(stringify!($method), |b, x| b.unary(Unary::$function, x))
        }
    )*};
}

macro_rules! compositions {
    ($($(#[$doc:meta])* $method:ident),* $(,)?) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $method(&self) -> Tensor {
            self.derive(stringify!($method), Builder::$method)
        }
    )*};
}

macro_rules! of_two {
    ($($(#[$doc:meta])* $method:ident $build:ident),* $(,)?) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $method(&self, other: impl Operand) -> Tensor {
            combine(stringify!($method), self, other, |b, x, y| b.$build(x, y))
        }
    )*};
}

impl Tensor {
    math! {
        abs Abs "The absolute value" abs "0.5",
        sqrt Sqrt "The square root" sqrt "0.5",
        floor Floor "The floor" floor "0.5",
        ceil Ceil "The ceiling" ceil "0.5",
        round Round "The nearest whole number, with ties to even," round_ties_even "0.5",
        exp Exp "The exponential" exp "0.5",
        expm1 Expm1 "The exponential, less 1," exp_m1 "0.5",
        log Log "The natural logarithm" ln "0.5",
        log1p Log1p "The natural logarithm, after adding 1," ln_1p "0.5",
        sin Sin "The sine" sin "0.5",
        cos Cos "The cosine" cos "0.5",
        tan Tan "The tangent" tan "0.5",
        asin Asin "The inverse sine" asin "0.5",
        acos Acos "The inverse cosine" acos "0.5",
        atan Atan "The inverse tangent" atan "0.5",
        sinh Sinh "The hyperbolic sine" sinh "0.5",
        cosh Cosh "The hyperbolic cosine" cosh "0.5",
        tanh Tanh "The hyperbolic tangent" tanh "0.5",
        asinh Asinh "The inverse hyperbolic sine" asinh "0.5",
        acosh Acosh "The inverse hyperbolic cosine" acosh "1.5",
        atanh Atanh "The inverse hyperbolic tangent" atanh "0.5",
    }

    compositions! {
        /// The error function.
        #[doc = example!("x.erf()" ~ 0.8427)]
        erf,
        /// Each element times itself.
        #[doc = example!("x.square()" => [2, 2], [1.0, 4.0, 9.0, 16.0])]
        square,
        /// -1, 0 or 1. NaN stays NaN.
        #[doc = example!("x.sign()" => [2, 2], [1.0, -1.0, 1.0, 1.0])]
        sign,
        /// Whether each element is NaN.
        #[doc = example!("x.sqrt().is_nan()" => [2, 2], [0.0, 1.0, 0.0, 0.0])]
        is_nan,
        /// `max(x, 0)`.
        #[doc = example!("x.relu()" => [2, 2], [1.0, 0.0, 3.0, 4.0])]
        relu,
        /// `1 / (1 + exp(-x))`.
        #[doc = example!("x.sigmoid()" ~ 0.7311)]
        sigmoid,
        /// `x * sigmoid(x)`.
        #[doc = example!("x.silu()" ~ 0.7311)]
        silu,
        /// The exact GELU.
        #[doc = example!("x.gelu()" ~ 0.8413)]
        gelu,
        /// GELU's approximation by `tanh`.
        #[doc = example!("x.gelu_tanh()" ~ 0.8412)]
        gelu_tanh,
        /// `log(1 + exp(x))`, without overflow.
        #[doc = example!("x.softplus()" ~ 1.3133)]
        softplus,
    }

    of_two! {
        /// Each float to the power of `other`.
        #[doc = example!("(x * 2).pow(0.5)" ~ 1.4142)]
        pow pow,
        /// The lesser of each pair; NaN if either is.
        #[doc = example!("x.minimum(2)" => [2, 2], [1.0, -2.0, 2.0, 2.0])]
        minimum min,
        /// The greater of each pair; NaN if either is.
        #[doc = example!("x.maximum(2)" => [2, 2], [2.0, 2.0, 3.0, 4.0])]
        maximum max,
        /// The remainder with the sign of `other`, as in Python. `%` has the sign of `self`.
        #[doc = example!("x.modulo(3)" => [2, 2], [1.0, 1.0, 0.0, 1.0])]
        modulo modulo,
        /// `x`, times `other` where it is negative.
        #[doc = example!("x.leaky_relu(0.5)" => [2, 2], [1.0, -1.0, 3.0, 4.0])]
        leaky_relu leaky_relu,
        /// Whether each element equals `other`.
        #[doc = example!("x.eq(3)" => [2, 2], [0.0, 0.0, 1.0, 0.0])]
        eq eq,
        /// Whether each element differs from `other`.
        #[doc = example!("x.ne(3)" => [2, 2], [1.0, 1.0, 0.0, 1.0])]
        ne ne,
        /// Whether each element is less than `other`.
        #[doc = example!("x.lt(3)" => [2, 2], [1.0, 1.0, 0.0, 0.0])]
        lt lt,
        /// Whether each element is at most `other`.
        #[doc = example!("x.le(3)" => [2, 2], [1.0, 1.0, 1.0, 0.0])]
        le le,
        /// Whether each element is greater than `other`.
        #[doc = example!("x.gt(3)" => [2, 2], [0.0, 0.0, 0.0, 1.0])]
        gt gt,
        /// Whether each element is at least `other`.
        #[doc = example!("x.ge(3)" => [2, 2], [0.0, 0.0, 1.0, 1.0])]
        ge ge,
    }

    /// `1 / x`.
    #[doc = example!("x.recip().slice(0, ..1)" => [1, 2], [1.0, -0.5])]
    #[track_caller]
    pub fn recip(&self) -> Tensor {
        self.derive("recip", |b, x| b.widened(x, |b, x| b.div(1.0, x)))
    }

    /// `1 / sqrt(x)`.
    #[doc = example!("(x * 4).rsqrt()" ~ 0.5)]
    #[track_caller]
    pub fn rsqrt(&self) -> Tensor {
        self.sqrt().recip()
    }

    /// `alpha * (exp(x) - 1)` where `x` is negative, else `x`.
    #[doc = example!("(-x).elu(1.0)" ~ -0.6321)]
    #[track_caller]
    pub fn elu(&self, alpha: f64) -> Tensor {
        self.derive("elu", |b, x| b.elu(x, alpha))
    }

    /// Each element held between two limits.
    #[doc = example!("x.clamp(0, 3)" => [2, 2], [1.0, 0.0, 3.0, 3.0])]
    #[track_caller]
    pub fn clamp(&self, low: impl Operand, high: impl Operand) -> Tensor {
        self.maximum(low).minimum(high)
    }

    /// `if_true` where this bool tensor holds, else `if_false`: NumPy's `where`.
    #[doc = example!("x.lt(0).select(9, &x)" => [2, 2], [1.0, 9.0, 3.0, 4.0])]
    #[track_caller]
    pub fn select(&self, if_true: impl Operand, if_false: impl Operand) -> Tensor {
        let [a, b] = pair("select", if_true, if_false);
        apply("select", &[self, &a, &b], |b, values| b.select(values[0], values[1], values[2]))
    }

    /// Converts each element. A float becomes an integer by truncation, saturating, with 0 for
    /// NaN; integers wrap; all but 0 is true.
    #[doc = example!("(x * 1.5).cast(DType::U8)" => [2, 2], [1.0, 0.0, 4.0, 6.0])]
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Tensor {
        self.derive("cast", |b, x| b.convert(x, dtype.to_ir()))
    }

    /// Reads the bits of each element as another type of the same size.
    #[doc = example!("x.bitcast(DType::U32) >> 31" => [2, 2], [0.0, 1.0, 0.0, 0.0])]
    #[track_caller]
    pub fn bitcast(&self, dtype: DType) -> Tensor {
        self.derive("bitcast", |b, x| b.bitcast(x, dtype.to_ir()))
    }
}
