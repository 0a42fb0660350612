//! The algebra that the [`Builder`] applies to integers and masks as it goes. Floats are left alone.

use super::{Access, BinaryOp, Builder, CompareOp, Conversion, Inst, Lane, Type, Var};

impl Builder {
    /// The value in every lane of `var`, if it is a constant integer or mask.
    pub fn as_int(&self, var: Var) -> Option<i64> {
        match (&self.definitions[var], self.ty(var).lane) {
            (&Some(Inst::Constant(bits)), Lane::I32) => Some(i64::from(bits as i32)),
            (&Some(Inst::Constant(bits)), Lane::I64 | Lane::Mask) => Some(bits as i64),
            _ => None,
        }
    }

    /// The bits in every lane of `var`, if it is a constant.
    pub fn as_bits(&self, var: Var) -> Option<u64> {
        match self.definitions[var] {
            Some(Inst::Constant(bits)) => Some(bits),
            _ => None,
        }
    }

    /// `(x, c)` such that the integer `var` is `x + c`.
    fn split_offset(&self, var: Var) -> (Var, i64) {
        match self.definitions[var] {
            Some(Inst::Binary(BinaryOp::Add, x, c)) => self.as_int(c).map_or((var, 0), |c| (x, c)),
            _ => (var, 0),
        }
    }

    /// Whether the integer `a` is `b * -1`.
    fn negates(&self, a: Var, b: Var) -> bool {
        matches!(self.definitions[a], Some(Inst::Binary(BinaryOp::Mul, x, c)) if x == b && self.as_int(c) == Some(-1))
    }

    /// Moves a constant part of the address into the offset, and drops a count that cuts nothing.
    pub(super) fn fold_access(&self, mut access: Access, ty: Type) -> Access {
        let (base, extra) = self.split_offset(access.address);
        let offset = i32::try_from(extra).ok().and_then(|extra| extra.checked_add(access.offset));
        // The margin leaves a back end room to add a lane's own offset.
        if let Some(offset) = offset.filter(|offset| offset.unsigned_abs() < 1 << 30) {
            (access.address, access.offset) = (base, offset);
        }
        access.count = access.count.filter(|&count| self.as_int(count) < Some(ty.lanes as i64));
        access
    }

    pub(super) fn fold(&mut self, inst: &Inst, ty: Type) -> Option<Var> {
        match *inst {
            Inst::Binary(op, a, b) if !ty.lane.is_float() => self.fold_binary(op, a, b, ty),
            Inst::Compare(op, a, b) => {
                let (a, b) = (self.as_int(a)?, self.as_int(b)?);
                let holds = match op {
                    CompareOp::Eq => a == b,
                    CompareOp::Ne => a != b,
                    CompareOp::Lt => a < b,
                    CompareOp::Le => a <= b,
                    CompareOp::LtUnsigned => (a as u64) < b as u64,
                    CompareOp::LeUnsigned => a as u64 <= b as u64,
                };
                Some(self.constant(ty, holds.into()))
            }
            Inst::Select(_, a, b) if a == b => Some(a),
            Inst::Select(mask, a, b) => Some(if self.as_int(mask)? != 0 { a } else { b }),
            Inst::Convert(Conversion::Bits, a) => match self.definitions[a] {
                Some(Inst::Convert(Conversion::Bits, source)) => Some(source),
                _ => self.as_bits(a).map(|bits| self.constant(ty, bits)),
            },
            // A scalar is converted before it is repeated.
            Inst::Convert(conversion, a) if let Some(Inst::Splat(scalar)) = self.definitions[a] => {
                let converted = self.convert(conversion, scalar, ty.lane);
                Some(self.splat(converted, ty.lanes))
            }
            Inst::Splat(a) => self.as_bits(a).map(|bits| self.constant(ty, bits)),
            Inst::Extract(a, _) => match self.definitions[a] {
                Some(Inst::Splat(scalar)) => Some(scalar),
                _ => self.as_bits(a).map(|bits| self.constant(ty, bits)),
            },
            _ => None,
        }
    }

    fn fold_binary(&mut self, op: BinaryOp, a: Var, b: Var, ty: Type) -> Option<Var> {
        use BinaryOp::*;
        let all = if ty.lane == Lane::Mask { 1 } else { -1 };
        let count = |by: i64| by as u32 % ty.lane.bits();
        let unsigned = |x: i64| x as u64 & (u64::MAX >> (64 - ty.lane.bits()));
        Some(match (op, self.as_int(a), self.as_int(b)) {
            (_, Some(x), Some(y)) => {
                let value = match op {
                    Add => x.wrapping_add(y),
                    Sub => x.wrapping_sub(y),
                    Mul => x.wrapping_mul(y),
                    Div => (unsigned(x) / unsigned(y).max(1)) as i64,
                    Min => x.min(y),
                    Max => x.max(y),
                    And => x & y,
                    Or => x | y,
                    Xor => x ^ y,
                    Shl => x << count(y),
                    Shr => x >> count(y),
                    ShrUnsigned => (unsigned(x) >> count(y)) as i64,
                };
                self.constant(ty, value as u64)
            }
            (Add | Mul | Min | Max | And | Or | Xor, Some(_), None) => self.binary(op, b, a),
            (Add | Or | Xor | Shl | Shr | ShrUnsigned, _, Some(0)) | (Mul | Div, _, Some(1)) => a,
            (Mul | And, _, Some(0)) => b,
            (And, _, Some(y)) if y == all => a,
            (Or, _, Some(y)) if y == all => b,
            (Sub, _, Some(y)) => self.plus(a, y.wrapping_neg()),
            (Sub, ..) if a == b => self.constant(ty, 0),
            (Add, ..) if self.negates(a, b) || self.negates(b, a) => self.constant(ty, 0),
            (Div, _, Some(y @ 1..)) if y & (y - 1) == 0 => {
                self.immediate(ShrUnsigned, a, y.trailing_zeros().into())
            }
            // Constants move to the outside of sums, where an access can absorb them.
            (Add | Mul, _, y) if ty == Type::I64 => {
                let ((x, c), (other, d)) = (self.split_offset(a), self.split_offset(b));
                match (op, y) {
                    (Mul, Some(y @ 1..)) if c == 0 && y & (y - 1) == 0 => {
                        self.immediate(Shl, a, y.trailing_zeros().into())
                    }
                    _ if (c, d) == (0, 0) => return None,
                    (Add, Some(y)) => self.plus(x, c.wrapping_add(y)),
                    (Add, None) => {
                        let sum = self.add(x, other);
                        self.plus(sum, c.wrapping_add(d))
                    }
                    (_, Some(y)) => {
                        let product = self.times(x, y);
                        self.plus(product, c.wrapping_mul(y))
                    }
                    _ => return None,
                }
            }
            _ => return None,
        })
    }
}
