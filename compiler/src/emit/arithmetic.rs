//! The elementwise primitives as kernel IR, with every corner case spelled out.

use tensorkiln_ir::graph::{Binary, Compare, Reduction, Unary};
use tensorkiln_ir::kernel::{
    Access, BinaryOp, Builder, Callee, CompareOp, Conversion, Inst, Lane, Type, UnaryOp, Var,
};
use tensorkiln_ir::{DType, Isa, Op};

use super::convert::{bitcast, cast, wrap};
use super::math::Math;
use super::{ControlFlow, Emitter};

/// The vector form of `op` on `dtype`, if it is a math function that has one.
pub fn math(op: &Op, dtype: DType) -> Option<Math> {
    match op {
        Op::Unary(function) if dtype == DType::F32 => Math::of(*function),
        _ => None,
    }
}

/// Whether `op` on `dtype` is done for one lane at a time.
pub fn is_scalar_only(op: &Op, dtype: DType) -> bool {
    use Unary::{Abs, Ceil, Floor, Neg, Not, Round, Sqrt};
    match op {
        Op::Unary(Neg | Abs | Not | Sqrt | Floor | Ceil | Round) => false,
        Op::Unary(_) => math(op, dtype).is_none(),
        Op::Binary(Binary::Div) => dtype.is_integer(),
        Op::Binary(function) => matches!(function, Binary::Rem | Binary::Pow),
        _ => false,
    }
}

impl<Frame> Emitter<Frame> {
    /// The operands with equal lanes: scalars among vectors are repeated.
    pub fn widen<const N: usize>(&mut self, operands: [Var; N]) -> [Var; N] {
        let lanes = operands.iter().map(|&operand| self.b.ty(operand).lanes).max().unwrap_or(1);
        operands.map(|operand| self.b.splat(operand, lanes))
    }

    /// `op` of operands of type `dtype`; for `Select`, that of its choices.
    pub fn apply(&mut self, op: &Op, dtype: DType, operands: &[Var]) -> Var {
        match (op, operands) {
            (Op::Unary(function), &[x]) => self.unary(*function, dtype, x),
            (Op::Binary(function), &[x, y]) => self.binary(*function, dtype, x, y),
            (Op::Compare(relation), &[x, y]) => self.relate(*relation, dtype, x, y),
            (Op::Cast(to), &[x]) => cast(&mut self.b, x, dtype, *to),
            (Op::Bitcast(to), &[x]) => bitcast(&mut self.b, x, dtype, *to),
            (Op::Select, &[condition, x, y]) => {
                let [condition, x, y] = self.widen([condition, x, y]);
                self.b.select(condition, x, y)
            }
            _ => unreachable!("fusion applies only elementwise primitives"),
        }
    }

    fn each_lane<const N: usize>(
        &mut self,
        operands: [Var; N],
        function: impl Fn(&mut Self, [Var; N]) -> Var,
    ) -> Var {
        let operands = self.widen(operands);
        let results: Vec<Var> = (0..self.b.ty(operands[0]).lanes)
            .map(|lane| {
                let scalars = operands.map(|operand| self.b.extract(operand, lane));
                function(self, scalars)
            })
            .collect();
        self.b.assemble(&results)
    }

    fn libm<const N: usize>(&mut self, name: &str, operands: [Var; N]) -> Var {
        self.each_lane(operands, |e, scalars| {
            let ty = e.b.ty(scalars[0]);
            let suffix = if ty.lane == Lane::F32 { "f" } else { "" };
            e.b.call(Callee::External(format!("{name}{suffix}")), &scalars, ty)
        })
    }

    /// `near`, but with libm's result in each lane where the magnitude of `x` is above `limit`.
    fn libm_beyond(&mut self, limit: f32, name: &str, x: Var, near: Var) -> Var {
        let ty = self.b.ty(x);
        let is_beyond = |e: &mut Self, x: Var| {
            let bits = e.b.convert(Conversion::Bits, x, Lane::I32);
            let magnitudes = e.b.immediate(BinaryOp::And, bits, i32::MAX.into());
            let largest = e.reduce_words(Reduction::Max, magnitudes);
            let limit = e.b.constant(Type::I32, limit.to_bits().into());
            e.b.compare(CompareOp::Lt, limit, largest)
        };
        let any = is_beyond(self, x);
        self.branch(any, |e, any| {
            if !any {
                return near;
            }
            let [arguments, results] = [x, near].map(|vector| {
                let slot = e.b.slot(4 * ty.lanes);
                e.b.store(Access::at(slot, 0), vector);
                slot
            });
            e.repeat(ty.lanes, |e, lane| {
                let [from, to] =
                    [arguments, results].map(|slot| Access::at(e.at(slot, &lane * 4), 0));
                let x = e.b.load(Lane::F32.by(1), from);
                let beyond = is_beyond(e, x);
                e.when(beyond, |e| {
                    let exact = e.libm(name, [x]);
                    e.b.store(to, exact);
                });
            });
            e.b.load(ty, Access::at(results, 0))
        })
    }

    fn unary(&mut self, function: Unary, dtype: DType, x: Var) -> Var {
        let ty = self.b.ty(x);
        let (sign, zero) = (1 << (ty.lane.bits() - 1), self.b.constant(ty, 0));
        let name = || format!("{function:?}").to_lowercase();
        let usable = |math: &Math| math.limit().is_none() || self.target.cpu.isa.has_fma();
        if let Some(math) = math(&Op::Unary(function), dtype).filter(usable) {
            let lanes = self.lanes(ty.lanes);
            let near = lanes.cast(math.apply(&lanes, x), Lane::F32);
            return math.limit().map_or(near, |limit| self.libm_beyond(limit, &name(), x, near));
        }
        let rounding = |e: &mut Self, op, name| match e.target.cpu.isa {
            Isa::Sse2 => e.libm(name, [x]),
            _ => e.b.pure(Inst::Unary(op, x), ty),
        };
        let result = match function {
            Unary::Neg if dtype.is_float() => self.b.immediate(BinaryOp::Xor, x, sign),
            Unary::Abs if dtype.is_float() => self.b.immediate(BinaryOp::And, x, !sign),
            Unary::Neg => self.b.sub(zero, x),
            Unary::Abs if dtype.is_signed() => {
                let negated = self.b.sub(zero, x);
                self.b.max(x, negated)
            }
            Unary::Abs => x,
            Unary::Not => self.b.not(x),
            Unary::Sqrt => self.b.pure(Inst::Unary(UnaryOp::Sqrt, x), ty),
            Unary::Floor => rounding(self, UnaryOp::Floor, "floor"),
            Unary::Ceil => rounding(self, UnaryOp::Ceil, "ceil"),
            Unary::Round => rounding(self, UnaryOp::Nearest, "rint"),
            Unary::Sigmoid => {
                let negative = self.b.immediate(BinaryOp::Or, x, sign);
                let (small, one) = (self.libm("exp", [negative]), self.b.number(ty, 1.0));
                let below = self.b.compare(CompareOp::Lt, x, zero);
                let (numerator, denominator) =
                    (self.b.select(below, small, one), self.b.add(one, small));
                self.b.div(numerator, denominator)
            }
            _ => self.libm(&name(), [x]),
        };
        wrap(&mut self.b, result, dtype)
    }

    pub fn binary(&mut self, function: Binary, dtype: DType, x: Var, y: Var) -> Var {
        if let Binary::Shl | Binary::Shr = function {
            return self.shift(function == Binary::Shl, dtype, x, y);
        }
        let [x, y] = self.widen([x, y]);
        let plain = match function {
            Binary::Min if dtype == DType::Bool => return self.b.and(x, y),
            Binary::Max if dtype == DType::Bool => return self.b.or(x, y),
            Binary::Min | Binary::Max => return self.extreme(function == Binary::Min, dtype, x, y),
            Binary::Pow => return self.power(x, y),
            Binary::Rem if dtype.is_float() => return self.libm("fmod", [x, y]),
            Binary::Div | Binary::Rem if dtype.is_integer() => {
                self.each_lane([x, y], |e, [x, y]| e.divide(function == Binary::Rem, dtype, x, y))
            }
            Binary::And => return self.b.and(x, y),
            Binary::Or => return self.b.or(x, y),
            Binary::Xor => return self.b.xor(x, y),
            Binary::Add => self.b.add(x, y),
            Binary::Sub => self.b.sub(x, y),
            Binary::Mul => self.b.mul(x, y),
            _ => self.b.div(x, y),
        };
        wrap(&mut self.b, plain, dtype)
    }

    /// libm tells signalling NaNs from quiet ones here, which nothing else does.
    fn power(&mut self, x: Var, y: Var) -> Var {
        let [zero, one] = [0.0, 1.0].map(|number| self.b.number(self.b.ty(x), number));
        let (unit, none) =
            (self.b.compare(CompareOp::Eq, x, one), self.b.compare(CompareOp::Eq, y, zero));
        let (is_one, general) = (self.b.or(unit, none), self.libm("pow", [x, y]));
        self.b.select(is_one, one, general)
    }

    fn extreme(&mut self, least: bool, dtype: DType, x: Var, y: Var) -> Var {
        if let DType::U32 | DType::U64 = dtype {
            let (low, high) = if least { (y, x) } else { (x, y) };
            let second = self.b.compare(CompareOp::LtUnsigned, low, high);
            return self.b.select(second, y, x);
        }
        let picked = if least { self.b.min(x, y) } else { self.b.max(x, y) };
        let is_number = |bits: u64| match dtype {
            DType::F64 => !f64::from_bits(bits).is_nan(),
            _ => !f32::from_bits(bits as u32).is_nan(),
        };
        if !dtype.is_float() || self.b.as_bits(y).is_some_and(is_number) {
            return picked;
        }
        // A NaN in x has survived. Setting every bit makes one where y has it, quicker than a blend.
        let ty = self.b.ty(x);
        let (is_nan, all, none) =
            (self.b.compare(CompareOp::Ne, y, y), self.b.constant(ty, !0), self.b.constant(ty, 0));
        let poison = self.b.select(is_nan, all, none);
        self.b.or(picked, poison)
    }

    /// The quotient or the remainder of two scalars.
    fn divide(&mut self, remainder: bool, dtype: DType, x: Var, y: Var) -> Var {
        let b = &mut self.b;
        let (ty, zero) = (b.ty(x), b.constant(b.ty(x), 0));
        let [x_sign, y_sign] = [x, y].map(|operand| match dtype.is_signed() {
            true => b.immediate(BinaryOp::Shr, operand, i64::from(ty.lane.bits()) - 1),
            false => zero,
        });
        let negate_if = |b: &mut Builder, value, sign| {
            let flipped = b.xor(value, sign);
            b.sub(flipped, sign)
        };
        let (dividend, divisor) = (negate_if(b, x, x_sign), negate_if(b, y, y_sign));
        let (magnitude, sign) = (b.div(dividend, divisor), b.xor(x_sign, y_sign));
        let mut result = negate_if(b, magnitude, sign);
        if remainder {
            let multiple = b.mul(result, y);
            result = b.sub(x, multiple);
        }
        let undefined = b.compare(CompareOp::Eq, y, zero);
        b.select(undefined, zero, result)
    }

    fn shift(&mut self, left: bool, dtype: DType, x: Var, count: Var) -> Var {
        if self.b.ty(count).lanes > 1 {
            return self.each_lane([x, count], |e, [x, count]| e.shift(left, dtype, x, count));
        }
        let (ty, bits) = (self.b.ty(x), 8 * dtype.size() as i64);
        let within = self.b.compare_to(CompareOp::LtUnsigned, count, bits);
        if !left && dtype.is_signed() {
            let most = self.b.constant(ty.lane.by(1), bits as u64 - 1);
            let count = self.b.select(within, count, most);
            return self.b.binary(BinaryOp::Shr, x, count);
        }
        let shifted =
            self.b.binary(if left { BinaryOp::Shl } else { BinaryOp::ShrUnsigned }, x, count);
        let (within, zero) = (self.b.splat(within, ty.lanes), self.b.constant(ty, 0));
        let result = self.b.select(within, shifted, zero);
        wrap(&mut self.b, result, dtype)
    }

    fn relate(&mut self, relation: Compare, dtype: DType, x: Var, y: Var) -> Var {
        let [mut x, mut y] = self.widen([x, y]);
        if dtype == DType::Bool {
            [x, y] = [x, y].map(|mask| cast(&mut self.b, mask, dtype, DType::I32));
        }
        let op = match (relation, matches!(dtype, DType::U32 | DType::U64)) {
            (Compare::Eq, _) => CompareOp::Eq,
            (Compare::Ne, _) => CompareOp::Ne,
            (Compare::Lt, false) => CompareOp::Lt,
            (Compare::Le, false) => CompareOp::Le,
            (Compare::Lt, true) => CompareOp::LtUnsigned,
            (Compare::Le, true) => CompareOp::LeUnsigned,
        };
        self.b.compare(op, x, y)
    }

    /// The `i64` numbers of the lanes.
    pub fn lane_numbers(&mut self, lanes: usize) -> Var {
        let numbers = self.b.pure(Inst::LaneNumbers, Lane::I32.by(lanes));
        self.b.convert(Conversion::Signed, numbers, Lane::I64)
    }
}
