//! Random steps that compute: elementwise work and reductions.

use tensorkiln_ir::graph::{Binary, Compare, Reduction, Unary};
use tensorkiln_ir::{DType, Dim, Result, TensorType};
use tensorkiln_ops::Sliding;

use super::values::{Class, Dice, Known, Maker, skip};

/// Both sides' bound for a math function.
const MATH_ROUNDINGS: f64 = 6.0;

fn exact(x: Known) -> Result<Known> {
    if x.class.is_exact() { Ok(x) } else { skip() }
}

pub fn reduction(dice: &mut Dice) -> Reduction {
    dice.pick(&[Reduction::Sum, Reduction::Sum, Reduction::Max, Reduction::Min, Reduction::Product])
}

impl Maker {
    pub fn unary(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let function = dice.pick(&[
            Unary::Neg,
            Unary::Abs,
            Unary::Not,
            Unary::Floor,
            Unary::Ceil,
            Unary::Round,
            Unary::Sqrt,
        ]);
        let class = match function {
            Unary::Neg | Unary::Abs => x.class,
            Unary::Sqrt if !self.strict && self.b.dtype(x.value).is_half() => return skip(),
            Unary::Sqrt => exact(x).map(|_| Class::Exact)?,
            _ => exact(x)?.class,
        };
        Ok(Known { value: self.b.unary(function, x.value)?, class })
    }

    /// A function whose slope is at most its bound, on values of a known size.
    pub fn smooth(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let x = self.tame(x)?;
        let (size, error) = x.class.limits();
        let function = dice.pick(&[
            Unary::Tanh,
            Unary::Sigmoid,
            Unary::Erf,
            Unary::Sin,
            Unary::Cos,
            Unary::Atan,
            Unary::Exp,
        ]);
        let bound = if function == Unary::Exp { size.exp() } else { 1.6 };
        let class =
            Class::computed(self.b.dtype(x.value), false, bound, bound * error, MATH_ROUNDINGS)?;
        Ok(Known { value: self.b.unary(function, x.value)?, class })
    }

    /// Any math function of any value.
    pub fn math(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        use Unary::*;
        let all = [
            Exp, Expm1, Log, Log1p, Tanh, Sigmoid, Erf, Sin, Cos, Tan, Asin, Acos, Atan, Sinh,
            Cosh, Asinh, Acosh, Atanh,
        ];
        let value = match dice.one_in(8) {
            true => {
                let exponent = exact(self.like(dice, x)?)?;
                self.b.pow(exact(x)?.value, exponent.value)?
            }
            false => self.b.unary(dice.pick(&all), exact(x)?.value)?,
        };
        Ok(Known { value, class: Class::Rounded(MATH_ROUNDINGS) })
    }

    pub fn binary(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        use Binary::*;
        let dtype = self.b.dtype(x.value);
        let function = match dtype.is_float() {
            true => dice.pick(&[Add, Add, Sub, Mul, Mul, Div, Rem, Min, Max]),
            false => dice.pick(&[Add, Sub, Mul, Div, Rem, Min, Max, And, Or, Xor, Shl, Shr]),
        };
        let y = self.like(dice, x)?;
        let (mut x, mut y) = if dice.one_in(2) { (x, y) } else { (y, x) };
        let both_exact = x.class.is_exact() && y.class.is_exact();
        let stays_whole = x.is_whole() && y.is_whole() && matches!(function, Add | Sub | Mul);
        let rounds_each = self.strict || !dtype.is_half();
        let class = match function {
            Min | Max => x.class.either(y.class)?,
            _ if !dtype.is_float() || (rounds_each && both_exact && !stays_whole) => Class::Exact,
            Rem if both_exact => Class::Exact,
            Div if both_exact && self.depth == 0 => Class::Rounded(2.0),
            Div | Rem => return skip(),
            _ => {
                (x, y) = (self.tame(x)?, self.tame(y)?);
                let ((a, first), (b, second)) = (x.class.limits(), y.class.limits());
                let (bound, error) = if function == Mul {
                    (a * b, a * second + b * first)
                } else {
                    (a + b, first + second)
                };
                Class::computed(dtype, x.is_whole() && y.is_whole(), bound, error, 2.0)?
            }
        };
        Ok(Known { value: self.b.binary(function, x.value, y.value)?, class })
    }

    pub fn compare(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let comparison = dice.pick(&[Compare::Eq, Compare::Ne, Compare::Lt, Compare::Le]);
        let y = exact(self.like(dice, x)?)?;
        Ok(Known::exact(self.b.compare(comparison, exact(x)?.value, y.value)?))
    }

    /// Whether a value differs from itself after a detour. However it is rounded, only a NaN does.
    pub fn against_itself(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let x = if dice.one_in(2) { self.smooth(dice, x)? } else { self.binary(dice, x)? };
        let (value, axis) = (x.value, self.axis(dice, x.value)?);
        let (size, dtype) = (self.b.size(value, axis)?, self.b.dtype(value));
        let copy = match dice.below(5) {
            0 => {
                let padded = self.b.pad(value, axis, &Dim::ONE, &Dim::ONE, 0)?;
                self.b.narrow(padded, axis, 1, size)?
            }
            1 => {
                let twice = self.b.concat(&[value, value], axis)?;
                self.b.narrow(twice, axis, &size, &size)?
            }
            2 => self.b.iota(&size).and_then(|all| self.b.take(value, all, axis))?,
            3 if dtype.is_float() => {
                self.b.convert(value, DType::F64).and_then(|wide| self.b.convert(wide, dtype))?
            }
            _ => {
                let twice = self.b.stack(&[value, value], 0)?;
                self.b.reduce(Reduction::Max, twice, &[0], false)?
            }
        };
        if !matches!(x.class, Class::Rounded(_)) && dice.one_in(2) {
            self.pool.push(x.with(dice.pick(&[value, copy])));
        }
        Ok(Known::exact(self.b.ne(value, copy)?))
    }

    pub fn select(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let condition = match dice.one_in(2) {
            true => self.compare(dice, x)?,
            false => {
                self.of_type(dice, &TensorType::new(DType::Bool, self.b.shape(x.value)), false)?
            }
        };
        let y = self.like(dice, x)?;
        Ok(Known {
            value: self.b.select(condition.value, x.value, y.value)?,
            class: x.class.either(y.class)?,
        })
    }

    pub fn cast(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        self.cast_to(x, dice.dtype())
    }

    pub fn cast_to(&mut self, x: Known, dtype: DType) -> Result<Known> {
        let class = match x.class {
            Class::Exact => Class::Exact,
            _ if !dtype.is_float() => exact(x).map(|_| Class::Exact)?,
            class => Class::computed(dtype, x.is_whole(), class.limits().0, class.limits().1, 1.0)?,
        };
        Ok(Known { value: self.b.convert(x.value, dtype)?, class })
    }

    pub fn bitcast(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let own = self.b.dtype(exact(x)?.value);
        let targets: Vec<DType> =
            DType::ALL.into_iter().filter(|dtype| dtype.size() == own.size()).collect();
        // The bits of a NaN are not promised.
        let nan = self.b.is_nan(x.value)?;
        let plain = if own.is_float() { self.b.select(nan, 1.0, x.value)? } else { x.value };
        Ok(Known::exact(self.b.bitcast(plain, dice.pick(&targets))?))
    }

    /// The operand to use, and the class of `count` of its elements combined.
    pub fn combined(
        &mut self,
        reduction: Reduction,
        x: Known,
        count: usize,
    ) -> Result<(Known, Class)> {
        let (dtype, count) = (self.b.dtype(x.value), count as f64);
        if matches!(reduction, Reduction::Min | Reduction::Max) {
            // With nothing to combine the result is infinite, and late sizes or padding may be that.
            return Ok((self.settle_zeros(exact(x)?)?, Class::Exact));
        }
        let x = self.tame(x)?;
        let (size, error) = x.class.limits();
        let class = match reduction {
            Reduction::Sum => {
                Class::computed(dtype, x.is_whole(), size * count, error * count, count)?
            }
            _ if dtype.is_float() && !x.is_whole() => return skip(),
            _ => Class::computed(dtype, true, size.max(1.0).powf(count), f64::INFINITY, 0.0)?,
        };
        Ok((x, class))
    }

    pub fn reduce(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let (shape, first) = (self.b.shape(x.value), self.axis(dice, x.value)?);
        let axes: Vec<usize> =
            (0..shape.len()).filter(|&axis| axis == first || dice.one_in(4)).collect();
        let (reduction, count) =
            (reduction(dice), self.most(&Dim::product(axes.iter().map(|&axis| &shape[axis])))?);
        let (x, class) = self.combined(reduction, x, count)?;
        let value = self.b.reduce(reduction, x.value, &axes, !dice.one_in(3))?;
        let result = if dice.one_in(2) {
            self.b.broadcast_to(value, &shape).unwrap_or(value)
        } else {
            value
        };
        self.settle_zeros(Known { value: result, class })
    }

    /// Small integers that are widened, combined, and then reduced or narrowed again. Back ends look
    /// for such idioms, to use one special instruction.
    pub fn widened(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let small = [DType::U8, DType::U8, DType::I8, DType::I16, DType::U16];
        let (wide, shape) =
            (dice.pick(&[DType::I16, DType::I32, DType::I32, DType::I64]), self.b.shape(x.value));
        let mut operand = || {
            let ty = TensorType::new(dice.pick(&small), &shape);
            let narrow = self.fresh(dice, &ty, false)?;
            self.b.cast(narrow.value, wide)
        };
        let (a, b) = (operand()?, operand()?);
        let mut value = match dice.below(3) {
            0 => self.b.add(a, b)?,
            1 => self.b.sub(a, b)?,
            _ => self.b.mul(a, b)?,
        };
        for _ in 0..dice.below(3) {
            let limit = dice.pick(&[0, 1, 8, 127, 255]);
            value = match dice.below(6) {
                0 | 1 => self.b.unary(Unary::Abs, value)?,
                2 => self.b.add(value, 1)?,
                3 => self.b.binary(Binary::Shr, value, dice.pick(&[1, 8, 15, 16]))?,
                4 => self.b.binary(Binary::Min, value, limit)?,
                _ => self.b.binary(Binary::Max, value, -limit)?,
            };
        }
        Ok(Known::exact(if dice.one_in(3) {
            self.b.cast(value, dice.pick(&small))?
        } else {
            let reduction = if dice.one_in(2) { Reduction::Sum } else { reduction(dice) };
            self.b.reduce(reduction, value, &[shape.len().saturating_sub(1)], false)?
        }))
    }

    pub fn scan(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let (axis, reduction) = (self.axis(dice, x.value)?, reduction(dice));
        let (x, class) = self.combined(reduction, x, self.most(&self.b.size(x.value, axis)?)?)?;
        let value = self.b.scan(reduction, x.value, axis, dice.one_in(4), dice.one_in(4))?;
        self.settle_zeros(Known { value, class })
    }

    /// Which of some boxes are kept, in groups that `x` may give.
    pub fn suppress(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let count = self.b.ty(x.value).count();
        let boxes = exact(self.of_type(
            dice,
            &TensorType::new(DType::F32, [count.clone(), 4.into()]),
            false,
        )?)?;
        let groups = match dice.one_in(2) {
            true => self
                .b
                .cast(exact(x)?.value, DType::I64)
                .and_then(|all| self.b.reshape(all, &[count]))?,
            false => self.b.iota(&count).and_then(|all| self.b.div(all, 50))?,
        };
        let threshold = self.b.scalar(DType::F32, dice.pick(&[-0.5, 0.0, 0.25, 0.5]))?;
        let most = self.b.scalar(DType::I64, dice.pick(&[0.0, 1.0, 9.0, 1e6]))?;
        Ok(Known::exact(
            self.b.push(tensorkiln_ir::Op::Suppress, &[boxes.value, groups, threshold, most])?,
        ))
    }

    pub fn order(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let (axis, value, flag) = (self.axis(dice, x.value)?, exact(x)?.value, dice.one_in(2));
        Ok(match dice.below(5) {
            0 => Known::exact(self.b.argsort(value, axis, flag)?),
            3 | 4 => {
                let count = self.b.size(value, axis)?.minimum(self.dim(dice));
                let (values, positions) = self.b.top_k(value, axis, &count, flag)?;
                if dice.one_in(2) { x.with(values) } else { Known::exact(positions) }
            }
            1 => x.with(self.b.sort(value, axis, flag)?),
            _ => Known::exact(self.b.arg_extreme(
                dice.pick(&[Reduction::Min, Reduction::Max]),
                value,
                axis,
                true,
                flag,
            )?),
        })
    }

    pub fn softmax(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let (x, axis) = (self.tame(x)?, self.axis(dice, x.value)?);
        let ((size, error), count) =
            (x.class.limits(), self.most(&self.b.size(x.value, axis)?)? as f64);
        let dtype = self.b.dtype(x.value);
        let roundings =
            if dtype.is_half() { 2.0 } else { count + 4.0 * size + 2.0 * MATH_ROUNDINGS };
        Ok(Known {
            value: self.b.softmax(x.value, axis)?,
            class: Class::computed(dtype, false, 1.0, 2.0 * error, roundings)?,
        })
    }

    /// With an epsilon of 1, a norm's slope is at most 2, and a change spreads along its row.
    pub fn norm(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let (x, axis) = (self.tame(x)?, self.axis(dice, x.value)?);
        let ((size, error), count) =
            (x.class.limits(), self.most(&self.b.size(x.value, axis)?)? as f64);
        let (dtype, bound) = (self.b.dtype(x.value), 2.0 * size);
        let roundings = if dtype.is_half() { 2.0 } else { 2.0 * count + 8.0 };
        let class =
            Class::computed(dtype, false, bound, 2.0 * error * (1.0 + count.sqrt()), roundings)?;
        let value = if dice.one_in(2) {
            self.b.layer_norm(x.value, &[axis], 1.0)?
        } else {
            self.b.rms_norm(x.value, &[axis], 1.0)?
        };
        Ok(Known { value, class })
    }

    pub fn pool(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let (count, reduction) = (1 + dice.below(2), reduction(dice));
        let taps: Vec<Dim> = (0..count).map(|_| Dim::from(1 + dice.below(3))).collect();
        let axes: Vec<Sliding> = (0..count).map(|_| sliding(dice)).collect();
        let (x, class) = self.combined(reduction, x, self.most(&Dim::product(&taps))?)?;
        let value = self.b.pool(reduction, x.value, &taps, &axes)?;
        self.settle_zeros(Known { value, class })
    }
}

pub fn sliding(dice: &mut Dice) -> Sliding {
    let padding = (dice.pick(&[0, 1, 1, 2]).into(), dice.pick(&[0, 1, 1, 3]).into());
    Sliding { stride: dice.pick(&[1, 1, 2, 3]), dilation: dice.pick(&[1, 1, 1, 2]), padding }
}
