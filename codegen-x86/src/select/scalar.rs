//! Integers in general registers, and the tests that branches and conditional moves make.

use tensorkiln_ir::kernel::{self, BinaryOp, CompareOp, Count, Lane, Var};

use super::{Selector, is_long, width_of};
use crate::opcode::Condition;
use crate::opcode::Opcode::{self, *};
use crate::program::{Address, Base, Inst, Op, Reg, Test};

impl Selector<'_> {
    /// The value of `reg`, if it is a constant that an instruction of this width can hold.
    pub fn as_immediate(&self, width: u8, reg: Reg) -> Option<i32> {
        let value = self.as_integer(reg)?;
        if width == 4 { Some(value as i32) } else { value.try_into().ok() }
    }

    pub fn lea(&mut self, width: u8, address: Address) -> Reg {
        match address {
            Address { base: Base::Reg(base), index: None, displacement: 0 } => base,
            _ => self.emit(Inst::plain(Lea, width, &[]).at(address)),
        }
    }

    /// By `lea`, which overwrites neither operand. It is encoded as `add` where it does.
    pub fn add(&mut self, width: u8, a: Reg, b: Reg) -> Reg {
        let address = match (self.as_immediate(width, a), self.as_immediate(width, b)) {
            (_, Some(b)) => Address::at(Base::Reg(a), b),
            (Some(a), _) => Address::at(Base::Reg(b), a),
            _ => Address { base: Base::Reg(a), index: Some((b, 1)), displacement: 0 },
        };
        self.lea(width, address)
    }

    pub fn subtract(&mut self, width: u8, a: Reg, b: Reg) -> Reg {
        match (self.as_integer(a), self.as_integer(b)) {
            (Some(a), Some(b)) => self.integer(a.wrapping_sub(b)),
            (Some(0), _) => self.op(Neg, width, &[b]),
            (_, Some(b)) => {
                let negated = self.integer(b.wrapping_neg());
                self.add(width, a, negated)
            }
            _ => self.op(Sub, width, &[a, b]),
        }
    }

    /// An operation that commutes, in its form for two registers or for an immediate.
    fn commuting(&mut self, [plain, short]: [Opcode; 2], width: u8, a: Reg, b: Reg) -> Reg {
        match (self.as_immediate(width, a), self.as_immediate(width, b)) {
            (_, Some(b)) => self.op_with(short, width, &[a], b),
            (Some(a), _) => self.op_with(short, width, &[b], a),
            _ => self.op(plain, width, &[a, b]),
        }
    }

    pub fn scalar_binary(&mut self, op: BinaryOp, a: Var, b: Var) -> Reg {
        if op == BinaryOp::Add && is_long(self.ty(a)) && self.as_integer(self.scalar(b)).is_none() {
            let sum = self.sum(a, b);
            return self.lea(8, sum);
        }
        self.integer_binary(op, width_of(self.ty(a)), self.scalar(a), self.scalar(b))
    }

    pub fn integer_binary(&mut self, op: BinaryOp, width: u8, a: Reg, b: Reg) -> Reg {
        let mut shift = |[variable, fixed]: [Opcode; 2]| match self.as_integer(b) {
            Some(count) => {
                self.op_with(fixed, width, &[a], count as i32 & (8 * i32::from(width) - 1))
            }
            None => self.op(variable, width, &[a, b]),
        };
        match op {
            BinaryOp::Shl => shift([Shlx, ShlImm]),
            BinaryOp::Shr => shift([Sarx, SarImm]),
            BinaryOp::ShrUnsigned => shift([Shrx, ShrImm]),
            BinaryOp::Add => self.add(width, a, b),
            BinaryOp::Sub => self.subtract(width, a, b),
            BinaryOp::Mul => match self.as_immediate(width, b) {
                Some(-1) => self.op(Neg, width, &[a]),
                Some(factor @ (2 | 3 | 5 | 9)) => {
                    let index = Some((a, factor as u8 - 1));
                    self.lea(width, Address { base: Base::Reg(a), index, displacement: 0 })
                }
                _ => self.commuting([Imul, ImulImm], width, a, b),
            },
            BinaryOp::Div => self.divide(width, a, b),
            BinaryOp::And => self.commuting([And, AndImm], width, a, b),
            BinaryOp::Or => self.commuting([Or, OrImm], width, a, b),
            BinaryOp::Xor => self.commuting([Xor, XorImm], width, a, b),
            BinaryOp::Min | BinaryOp::Max => {
                let keeps_a =
                    if op == BinaryOp::Min { Condition::Less } else { Condition::Greater };
                let test = self.compare_integers(keeps_a, width, a, b);
                self.choose(test, a, b)
            }
        }
    }

    pub fn count(&mut self, count: Count, a: Var) -> Reg {
        let opcode = match count {
            Count::Ones => Popcnt,
            Count::LeadingZeros => Lzcnt,
            Count::TrailingZeros => Tzcnt,
        };
        self.op(opcode, width_of(self.ty(a)), &[self.scalar(a)])
    }

    fn divide(&mut self, width: u8, a: Reg, b: Reg) -> Reg {
        let Some(divisor) = self.as_integer(b) else {
            let [zero, one] = [0, 1].map(|value| self.integer(value));
            let is_zero = self.compare_integers(Condition::Equal, width, b, zero);
            let b = self.choose(is_zero, one, b);
            return self.emit(Inst::new(Op::Divide, width, &[a, b]));
        };
        let bits = 8 * u32::from(width);
        let divisor = u128::from((divisor as u64 & (u64::MAX >> (64 - bits))).max(1));
        let shift = divisor.next_power_of_two().trailing_zeros() as i32;
        if divisor.is_power_of_two() {
            return self.op_with(ShrImm, width, &[a], shift);
        }
        // After Granlund and Montgomery. A reciprocal rounded up is exact if it errs this little.
        let scale = 1_u128 << (bits + shift as u32 - 1);
        let reciprocal = scale.div_ceil(divisor);
        if reciprocal * divisor - scale <= 1 << (shift - 1) {
            let reciprocal = self.integer(reciprocal as i64);
            let high = self.emit(Inst::new(Op::MultiplyHigh, width, &[a, reciprocal]));
            return self.op_with(ShrImm, width, &[high], shift - 1);
        }
        // Otherwise it needs one bit more than the type has. The halved difference adds that bit's
        // share without overflow.
        let multiplier = self.integer(((((1 << shift) - divisor) << bits) / divisor + 1) as i64);
        let high = self.emit(Inst::new(Op::MultiplyHigh, width, &[multiplier, a]));
        let difference = self.op(Sub, width, &[a, high]);
        let half = self.op_with(ShrImm, width, &[difference], 1);
        let sum = self.add(width, high, half);
        self.op_with(ShrImm, width, &[sum], shift - 1)
    }

    pub fn compare_integers(&mut self, condition: Condition, width: u8, a: Reg, b: Reg) -> Test {
        let (condition, left, right) = match self.as_immediate(width, a) {
            Some(_) => (condition.mirrored(), b, a),
            None => (condition, a, b),
        };
        let immediate = self.as_immediate(width, right);
        let (opcode, right) = if immediate.is_some() { (CmpImm, None) } else { (Cmp, Some(right)) };
        Test { opcode, width, left, right, immediate, condition }
    }

    /// Whether the low half of `a` has any of these bits.
    pub fn any_bits(&self, a: Reg, bits: usize) -> Test {
        let (immediate, condition) = (Some(bits as i32), Condition::NotEqual);
        Test { opcode: TestImm, width: 4, left: a, right: None, immediate, condition }
    }

    /// `a < b` or `a <= b`, which a NaN fails.
    pub fn order_floats(&self, op: CompareOp, lane: Lane, a: Reg, b: Reg) -> Test {
        Test {
            opcode: if lane == Lane::F32 { Vucomiss } else { Vucomisd },
            width: 16,
            left: b,
            right: Some(a),
            immediate: None,
            condition: if op == CompareOp::Lt { Condition::Above } else { Condition::AboveOrEqual },
        }
    }

    /// The comparison as one test of the flags. The equality of floats would need two.
    fn comparison(&mut self, op: CompareOp, a: Var, b: Var) -> Option<Test> {
        let (ty, a, b) = (self.ty(a), self.scalar(a), self.scalar(b));
        let condition = match op {
            CompareOp::Eq | CompareOp::Ne if ty.lane.is_float() => return None,
            _ if ty.lane.is_float() => return Some(self.order_floats(op, ty.lane, a, b)),
            CompareOp::Eq => Condition::Equal,
            CompareOp::Ne => Condition::NotEqual,
            CompareOp::Lt => Condition::Less,
            CompareOp::Le => Condition::LessOrEqual,
            CompareOp::LtUnsigned => Condition::Below,
            CompareOp::LeUnsigned => Condition::BelowOrEqual,
        };
        Some(self.compare_integers(condition, width_of(ty), a, b))
    }

    pub fn scalar_compare(&mut self, op: CompareOp, a: Var, b: Var) -> Reg {
        if let Some(test) = self.comparison(op, a, b) {
            return self.emit(Inst { test: Some(test), ..Inst::new(Op::Set, 4, &[]) });
        }
        let mask = self.compare(op, self.ty(a), self.scalar(a), self.scalar(b));
        self.mask_lane(mask, 0)
    }

    /// Whether a scalar mask is true.
    pub fn test(&mut self, mask: Var) -> Test {
        if let Some(&kernel::Inst::Compare(op, a, b)) = self.nearby(mask)
            && let Some(test) = self.comparison(op, a, b)
        {
            return test;
        }
        let zero = self.integer(0);
        self.compare_integers(Condition::NotEqual, 4, self.scalar(mask), zero)
    }

    /// One of two general registers.
    pub fn choose(&mut self, test: Test, yes: Reg, no: Reg) -> Reg {
        self.emit(Inst { test: Some(test), ..Inst::plain(test.condition.cmov(), 8, &[no, yes]) })
    }
}
