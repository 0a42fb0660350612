//! The values of a random graph, and what is known of how exact each one is.
//!
//! Rounding is kept away from comparisons by construction: only exact values may be compared,
//! sorted or made integers, and only values of a known size enter sums and math functions.

use tensorkiln_ir::{Array, DType, Dim, Error, Result, Scalar, Symbol, TensorType, Value};
use tensorkiln_ops::Builder;

/// Around every vector and tile width.
const SIZES: [usize; 40] = [
    1, 2, 3, 4, 1, 2, 3, 4, 1, 2, 3, 5, 0, 5, 6, 7, 8, 9, 8, 11, 12, 13, 15, 16, 16, 17, 23, 24,
    25, 31, 32, 33, 47, 48, 63, 64, 65, 129, 257, 1030,
];
/// The interpreter is slow, so no tensor is larger.
pub const MAX_ELEMENTS: usize = 12_000;

/// A source of choices.
pub struct Dice(pub u64);

impl Dice {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, count: usize) -> usize {
        (self.bits() % count.max(1) as u64) as usize
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn size(&mut self) -> usize {
        if self.one_in(24) { 0 } else { self.pick(&SIZES) }
    }

    pub fn dtype(&mut self) -> DType {
        if self.one_in(2) { DType::F32 } else { self.pick(&DType::ALL) }
    }

    /// Small numbers, fractions, extremes and any bits.
    fn wild(&mut self, dtype: DType) -> Scalar {
        let special =
            [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 1e-40, 0.5, -2.5, 255.5, 3e9, -1.0];
        match self.below(10) {
            0 => Scalar::from_f64(dtype, self.pick(&special)),
            1 | 2 => Scalar::from_bits(dtype, self.bits()),
            3 | 4 if dtype.is_float() => {
                Scalar::from_f64(dtype, self.below(20_000) as f64 / 997.0 - 10.0)
            }
            _ if dtype == DType::Bool => Scalar::from_i64(dtype, self.below(3) as i64 / 2),
            _ => Scalar::from_i64(dtype, self.below(7) as i64 - 3),
        }
    }
}

/// How compiled code's value may differ from the interpreter's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    /// Not at all, though any NaN equals any other. The value may be anything.
    Exact,
    /// Not at all, in any order of arithmetic: it holds whole numbers of at most this size.
    Whole(f64),
    /// By at most `error`. It is at most `bound` in size.
    Near { bound: f64, error: f64 },
    /// By this many roundings. Nothing more is computed from such a value.
    Rounded(f64),
}

/// The distance from 1 to the next value of a float type.
pub fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 2f64.powi(-10),
        DType::BF16 => 2f64.powi(-7),
        DType::F32 => f32::EPSILON.into(),
        _ => f64::EPSILON,
    }
}

impl Class {
    pub fn is_exact(self) -> bool {
        matches!(self, Self::Exact | Self::Whole(_))
    }

    /// The greatest size and the greatest error.
    pub fn limits(self) -> (f64, f64) {
        match self {
            Self::Whole(bound) => (bound, 0.0),
            Self::Near { bound, error } => (bound, error),
            _ => (f64::INFINITY, 0.0),
        }
    }

    /// The class of a value whose elements come from either of two.
    pub fn either(self, other: Self) -> Result<Self> {
        let ((a, first), (b, second)) = (self.limits(), other.limits());
        match (self, other) {
            (Self::Whole(_), Self::Whole(_)) => Ok(Self::Whole(a.max(b))),
            _ if self.is_exact() && other.is_exact() => Ok(Self::Exact),
            _ if a.max(b).is_finite() => {
                Ok(Self::Near { bound: a.max(b), error: first.max(second) })
            }
            _ => skip(),
        }
    }

    /// The class of a `dtype` result of at most `bound`, whose operands' errors add up to `error`,
    /// and which rounds so many times. It is `whole` if its operands and its operation are.
    pub fn computed(
        dtype: DType,
        whole: bool,
        bound: f64,
        error: f64,
        roundings: f64,
    ) -> Result<Self> {
        if !dtype.is_float() {
            return Ok(Self::Exact);
        }
        if whole && bound * epsilon(dtype) <= 1.0 {
            return Ok(Self::Whole(bound));
        }
        // Results below the normal range of f16 round by more than their share.
        let error = error + roundings * epsilon(dtype) * bound.max(1e-3);
        // A looser bound than this would let a wrong answer through.
        if bound < 6e4 && error <= 0.05 {
            Ok(Self::Near { bound: bound + error, error })
        } else {
            skip()
        }
    }
}

/// Gives up a step that does not suit the values at hand.
pub fn skip<T>() -> Result<T> {
    Err(Error::new("skipped"))
}

#[derive(Clone, Copy)]
pub struct Known {
    pub value: Value,
    pub class: Class,
}

impl Known {
    pub fn exact(value: Value) -> Self {
        Self { value, class: Class::Exact }
    }

    pub fn with(self, value: Value) -> Self {
        Self { value, ..self }
    }

    pub fn is_whole(self) -> bool {
        matches!(self.class, Class::Whole(_))
    }
}

/// A graph under construction, with its inputs' data.
#[derive(Clone)]
pub struct Maker {
    pub b: Builder,
    pub strict: bool,
    /// The named sizes, with their values.
    pub sizes: Vec<(Symbol, usize)>,
    pub inputs: Vec<Array>,
    /// What later steps may use.
    pub pool: Vec<Known>,
    /// How many bodies are open. No input can be added inside one.
    pub depth: usize,
    /// The steps of all open scans, multiplied.
    pub passes: usize,
}

impl Maker {
    /// The value of a size; for one that depends on data, a value that it cannot exceed.
    pub fn most(&self, size: &Dim) -> Result<usize> {
        let value =
            |symbol: &Symbol| Some(self.sizes.iter().find(|(own, _)| own == symbol)?.1 as i64);
        let most = size.upper_bound().and_then(|bound| bound.eval(&value));
        most.map_or_else(skip, |most| Ok(most.max(0) as usize))
    }

    /// The value of a size that does not depend on data.
    pub fn known(&self, size: &Dim) -> Result<usize> {
        if size.is_late() { skip() } else { self.most(size) }
    }

    pub fn dim(&self, dice: &mut Dice) -> Dim {
        match self.sizes.is_empty() || dice.one_in(2) {
            true => dice.size().into(),
            false => dice.pick(&self.sizes).0.into(),
        }
    }

    pub fn axis(&self, dice: &mut Dice, x: Value) -> Result<usize> {
        if self.b.rank(x) == 0 { skip() } else { Ok(dice.below(self.b.rank(x))) }
    }

    /// A value of the pool, mostly a recent one, so that chains grow.
    pub fn any(&mut self, dice: &mut Dice) -> Result<Known> {
        if self.pool.is_empty() {
            let shape: Vec<Dim> =
                (0..dice.pick(&[0, 1, 1, 2, 2, 2, 3, 3, 4])).map(|_| self.dim(dice)).collect();
            let (ty, whole) = (TensorType::new(dice.dtype(), shape), dice.one_in(2));
            let first = self.fresh(dice, &ty, whole)?;
            self.pool.push(first);
        }
        let back = if dice.one_in(3) { dice.below(self.pool.len()) } else { 0 };
        Ok(self.pool[self.pool.len() - 1 - back])
    }

    /// A new input or constant, broadcast along the axes whose sizes it cannot have.
    pub fn fresh(&mut self, dice: &mut Dice, ty: &TensorType, whole: bool) -> Result<Known> {
        let is_input = self.depth == 0 && !dice.one_in(3);
        let can_have = |size: &Dim| {
            size.as_const().is_some()
                || (is_input && size.as_symbol().is_some_and(|s| !s.is_late()))
        };
        let own: Vec<Dim> = ty
            .shape
            .iter()
            .map(|size| if can_have(size) { size.clone() } else { Dim::ONE })
            .collect();
        let shape = own.iter().map(|size| self.known(size)).collect::<Result<Vec<_>>>()?;
        if shape.iter().map(|&size| size.max(1) as f64).product::<f64>() > MAX_ELEMENTS as f64 {
            return skip();
        }
        let (whole, uniform) = (whole && ty.dtype.is_float(), dice.one_in(12).then(|| dice.bits()));
        // Small weights have a tile of their own.
        let small = whole || (ty.dtype == DType::I8 && dice.one_in(2));
        let array = Array::from_fn(ty.dtype, shape, |_| {
            let dice = &mut Dice(uniform.unwrap_or_else(|| dice.bits()));
            if small {
                Scalar::from_i64(ty.dtype, dice.below(7) as i64 - 3)
            } else {
                dice.wild(ty.dtype)
            }
        });
        let value = match is_input {
            true => {
                self.inputs.push(array);
                self.b.input(&format!("x{}", self.inputs.len()), TensorType::new(ty.dtype, own))?
            }
            false => self.b.constant(array)?,
        };
        let class = if whole { Class::Whole(3.0) } else { Class::Exact };
        Ok(Known { value: self.b.broadcast_to(value, &ty.shape)?, class })
    }

    /// A value of type `ty`: one of the pool that broadcasts to it, or a new one.
    pub fn of_type(&mut self, dice: &mut Dice, ty: &TensorType, whole: bool) -> Result<Known> {
        let fits = |known: &&Known| {
            let own = self.b.ty(known.value);
            let mut sizes = own.shape.iter().rev().zip(ty.shape.iter().rev());
            own.dtype == ty.dtype
                && own.rank() <= ty.rank()
                && sizes.all(|(a, b)| a == b || *a == 1)
        };
        let candidates: Vec<Known> = self.pool.iter().filter(fits).copied().collect();
        let found = if !candidates.is_empty() && dice.one_in(2) {
            dice.pick(&candidates)
        } else {
            let shape =
                ty.shape.iter().map(|size| if dice.one_in(5) { Dim::ONE } else { size.clone() });
            let smaller = TensorType::new(ty.dtype, shape.collect::<Vec<_>>());
            self.fresh(dice, &smaller, whole)?
        };
        Ok(found.with(self.b.broadcast_to(found.value, &ty.shape)?))
    }

    pub fn like(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        self.of_type(dice, &self.b.ty(x.value).clone(), x.class != Class::Exact)
    }

    /// `x`, or for a float that may be anything, small whole numbers that are made from it.
    pub fn tame(&mut self, x: Known) -> Result<Known> {
        let dtype = self.b.dtype(x.value);
        if x.class != Class::Exact || !dtype.is_float() {
            return Ok(x);
        }
        let whole = self.b.cast(x.value, DType::I32)?;
        let small = self.b.rem(whole, 4)?;
        Ok(Known { value: self.b.cast(small, dtype)?, class: Class::Whole(3.0) })
    }

    /// `x` with no negative zero, whose sign would depend on the order of a reduction.
    pub fn settle_zeros(&mut self, x: Known) -> Result<Known> {
        if !self.b.dtype(x.value).is_float() || !x.class.is_exact() {
            return Ok(x);
        }
        Ok(x.with(self.b.add(x.value, 0.0)?))
    }

    /// Indices of `shape` into an axis of `size`, negative ones among them.
    pub fn indices(&mut self, dice: &mut Dice, shape: &[Dim], size: &Dim) -> Result<Value> {
        // An empty axis can be indexed only by no indices.
        if self.known(size)? == 0 && self.most(&Dim::product(shape))? > 0 {
            return skip();
        }
        let any = self.of_type(dice, &TensorType::new(DType::I64, shape), false)?.value;
        let size = self.b.size_value(size, DType::I64)?;
        self.b.rem(any, size)
    }
}
