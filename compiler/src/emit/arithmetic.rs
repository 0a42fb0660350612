//! The elementwise primitives as kernel IR, with every corner case spelled out.

use tensorkiln_ir::graph::{Binary, Compare, Unary};
use tensorkiln_ir::kernel::{
    Access, BinaryOp, Callee, CompareOp, Conversion, Inst, Lane, UnaryOp, Var,
};
use tensorkiln_ir::{DType, Isa, Op};

use super::convert::{bitcast, cast, wrap};
use super::math::{self, Math};
use super::{ControlFlow, Emitter, Lanes};

/// Whether `op` on `dtype` is a math function that has a vector form.
pub fn is_math(op: &Op, dtype: DType) -> bool {
    match op {
        Op::Unary(function) => Math::of(*function).is_some(),
        Op::Binary(Binary::Div | Binary::Rem) if dtype.is_integer() => dtype.size() <= 4,
        Op::Binary(Binary::Pow | Binary::Rem) => dtype != DType::F64,
        _ => false,
    }
}

/// Whether `op` on `dtype` is done for one lane at a time.
pub fn is_scalar_only(op: &Op, dtype: DType) -> bool {
    match op {
        Op::Binary(Binary::Div) => dtype.is_integer() && dtype.size() == 8,
        Op::Binary(Binary::Rem | Binary::Pow) => dtype.size() == 8,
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

    pub(super) fn each_lane<const N: usize>(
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

    /// `near` where the magnitude of `size` is at most `limit`, and in any other lane libm's result.
    fn libm_beyond<const N: usize>(
        &mut self,
        (size, limit): (Var, f64),
        (name, operands): (&str, [Var; N]),
        near: Var,
    ) -> Var {
        let (ty, measure) = (self.b.ty(near), self.b.ty(size));
        let magnitude = self.b.immediate(BinaryOp::And, size, !(1 << (measure.lane.bits() - 1)));
        let limit = self.b.number(measure, limit);
        let within = self.b.compare(CompareOp::Le, magnitude, limit);
        let beyond = self.b.not(within);
        let any = self.b.any(beyond);
        self.branch(any, |e, any| match (any, ty.lanes) {
            (false, _) => near,
            (true, 1) => e.libm(name, operands),
            (true, _) => {
                let bytes = i64::from(ty.lane.bits() / 8);
                let mut spilled = |vector| {
                    let slot = e.b.slot(bytes as usize * ty.lanes);
                    e.b.store(Access::at(slot, 0), vector);
                    slot
                };
                let (results, arguments) = (spilled(near), operands.map(spilled));
                let lanes = e.b.mask_bits(beyond);
                e.each_bit(lanes, (), |e, lane, ()| {
                    let scalars = arguments.map(|slot| {
                        let from = Access::at(e.b.step(slot, lane, bytes), 0);
                        e.b.load(ty.lane.by(1), from)
                    });
                    let (exact, to) = (e.libm(name, scalars), e.b.step(results, lane, bytes));
                    e.b.store(Access::at(to, 0), exact);
                });
                e.b.load(ty, Access::at(results, 0))
            }
        })
    }

    fn unary(&mut self, function: Unary, dtype: DType, x: Var) -> Var {
        let ty = self.b.ty(x);
        let (sign, zero) = (1 << (ty.lane.bits() - 1), self.b.constant(ty, 0));
        let name = || format!("{function:?}").to_lowercase();
        let usable = |math: &Math| math.limit(ty.lane).is_none() || self.target.cpu.isa.has_fma();
        if let Some(math) = Math::of(function).filter(usable) {
            let near = math.apply(&Lanes::of(&mut self.b, &self.target, ty), x);
            let Some(limit) = math.limit(ty.lane) else { return near };
            return self.libm_beyond((x, limit), (&name(), [x]), near);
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
            Binary::Rem if dtype.is_float() => return self.float_remainder(x, y),
            Binary::Div | Binary::Rem if dtype.is_integer() => {
                self.divide(function == Binary::Rem, dtype, x, y)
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

    fn float_remainder(&mut self, x: Var, y: Var) -> Var {
        if self.b.ty(x).lane == Lane::F64 {
            return self.libm("fmod", [x, y]);
        }
        // In `f64`, a quotient up to this has the right whole part, and that an exact product.
        const EXACT: f64 = (1 << 28) as f64;
        let b = &mut self.b;
        let [dividend, divisor] = [x, y].map(|it| b.immediate(BinaryOp::And, it, i32::MAX.into()));
        let sign = b.xor(x, dividend);
        let [dividend, divisor] =
            [dividend, divisor].map(|it| b.convert(Conversion::Signed, it, Lane::F64));
        // An infinite divisor becomes one that is still too large, and whose product with 0 is 0.
        let largest = b.number(b.ty(divisor), f64::MAX);
        let (quotient, divisor) = (b.div(dividend, divisor), b.min(divisor, largest));
        let whole = b.convert(Conversion::Signed, quotient, Lane::I32);
        let whole = b.convert(Conversion::Signed, whole, Lane::F64);
        let multiple = b.mul(whole, divisor);
        let rest = b.sub(dividend, multiple);
        let rest = b.convert(Conversion::Signed, rest, Lane::F32);
        let near = b.or(rest, sign);
        self.libm_beyond((quotient, EXACT), ("fmod", [x, y]), near)
    }

    fn power(&mut self, x: Var, y: Var) -> Var {
        if self.b.ty(x).lane == Lane::F32 {
            let [x, y] = [x, y].map(|it| self.b.convert(Conversion::Signed, it, Lane::F64));
            let ty = self.b.ty(x);
            let power = math::power(&Lanes::of(&mut self.b, &self.target, ty), x, y);
            return self.b.convert(Conversion::Signed, power, Lane::F32);
        }
        // libm tells signalling NaNs from quiet ones here, which nothing else does.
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
