//! Instructions that work lane by lane, written in the patterns that Cranelift's rules match.

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::{self, InstBuilder, Value, types};
use tensorkiln_ir::Isa;
use tensorkiln_ir::kernel::{BinaryOp, CompareOp, Count, Dot, Lane, UnaryOp, Var};

use crate::translate::{Parts, Translator, part_type};

impl Translator<'_> {
    pub(crate) fn unary(&mut self, op: UnaryOp, a: Var) -> Parts {
        self.each([a], |this, [a]| match op {
            UnaryOp::Sqrt => this.builder.ins().sqrt(a),
            UnaryOp::Floor => this.builder.ins().floor(a),
            UnaryOp::Ceil => this.builder.ins().ceil(a),
            UnaryOp::Nearest => this.builder.ins().nearest(a),
        })
    }

    pub(crate) fn count(&mut self, count: Count, a: Var) -> Parts {
        self.each([a], |this, [a]| match count {
            Count::Ones => this.builder.ins().popcnt(a),
            Count::LeadingZeros => this.builder.ins().clz(a),
            Count::TrailingZeros => this.builder.ins().ctz(a),
        })
    }

    pub(crate) fn mask_bits(&mut self, mask: Var) -> Value {
        let none = self.builder.ins().iconst(types::I64, 0);
        self.parts(mask).into_iter().zip(0..).fold(none, |lower, (part, number)| {
            let bits = self.builder.ins().vhigh_bits(types::I32, part);
            let bits = self.builder.ins().uextend(types::I64, bits);
            let placed = self.builder.ins().ishl_imm_u(bits, 4 * number);
            self.builder.ins().bor(lower, placed)
        })
    }

    pub(crate) fn binary(&mut self, op: BinaryOp, a: Var, b: Var) -> Parts {
        use BinaryOp::*;
        let (ty, float) = (part_type(self.ty(a)), self.ty(a).lane.is_float());
        if matches!(op, Shl | Shr | ShrUnsigned) {
            let count = self.scalar(b);
            return self.each([a], |this, [a]| match op {
                Shl => this.builder.ins().ishl(a, count),
                Shr => this.builder.ins().sshr(a, count),
                _ => this.builder.ins().ushr(a, count),
            });
        }
        let known = self.known(b);
        self.each([a, b], |this, [a, b]| match (op, float) {
            (Add, true) => this.builder.ins().fadd(a, b),
            (Add, false) => this.builder.ins().iadd(a, b),
            (Sub, true) => this.builder.ins().fsub(a, b),
            (Sub, false) => this.builder.ins().isub(a, b),
            (Mul, true) => this.builder.ins().fmul(a, b),
            (Mul, false) => this.builder.ins().imul(a, b),
            (Div, true) => this.builder.ins().fdiv(a, b),
            (Div, false) => this.divide(ty, a, b, known),
            (Min, false) if ty != types::I64X2 => this.builder.ins().smin(a, b),
            (Max, false) if ty != types::I64X2 => this.builder.ins().smax(a, b),
            (Min | Max, _) => {
                // For floats on x86 this pattern is one `minps` or `maxps`.
                let (low, high) = if op == Min { (b, a) } else { (a, b) };
                let takes_b = this.compare_parts(CompareOp::Lt, float, low, high);
                if ty.is_vector() {
                    let takes_b = this.cast(ty, takes_b);
                    this.builder.ins().bitselect(takes_b, b, a)
                } else {
                    this.builder.ins().select(takes_b, b, a)
                }
            }
            (And, _) => this.builder.ins().band(a, b),
            (Or, _) => this.builder.ins().bor(a, b),
            _ => this.builder.ins().bxor(a, b),
        })
    }

    fn divide(&mut self, ty: ir::Type, a: Value, b: Value, known: Option<u64>) -> Value {
        let Some(divisor) = known else {
            let one = self.builder.ins().iconst(ty, 1);
            let b = self.builder.ins().umax(b, one);
            return self.builder.ins().udiv(a, b);
        };
        let divisor = u128::from(divisor.max(1));
        let shift = divisor.next_power_of_two().trailing_zeros();
        if divisor.is_power_of_two() {
            return self.builder.ins().ushr_imm_u(a, i64::from(shift));
        }
        // Granlund and Montgomery's multiplier has one bit more than the type. The halved
        // difference adds that bit's share without overflow.
        let multiplier = (((1 << shift) - divisor) << ty.bits()) / divisor + 1;
        let multiplier = self.builder.ins().iconst(ty, multiplier as i64);
        let high = self.builder.ins().umulhi(a, multiplier);
        let difference = self.builder.ins().isub(a, high);
        let half = self.builder.ins().ushr_imm_u(difference, 1);
        let sum = self.builder.ins().iadd(high, half);
        self.builder.ins().ushr_imm_u(sum, i64::from(shift - 1))
    }

    fn compare_parts(&mut self, op: CompareOp, float: bool, a: Value, b: Value) -> Value {
        let (of_floats, of_integers) = match op {
            CompareOp::Eq => (FloatCC::Equal, IntCC::Equal),
            CompareOp::Ne => (FloatCC::NotEqual, IntCC::NotEqual),
            CompareOp::Lt => (FloatCC::LessThan, IntCC::SignedLessThan),
            CompareOp::Le => (FloatCC::LessThanOrEqual, IntCC::SignedLessThanOrEqual),
            CompareOp::LtUnsigned => (FloatCC::LessThan, IntCC::UnsignedLessThan),
            CompareOp::LeUnsigned => (FloatCC::LessThanOrEqual, IntCC::UnsignedLessThanOrEqual),
        };
        match float {
            true => self.builder.ins().fcmp(of_floats, a, b),
            false => self.builder.ins().icmp(of_integers, a, b),
        }
    }

    pub(crate) fn compare(&mut self, op: CompareOp, a: Var, b: Var) -> Parts {
        let ty = self.ty(a);
        // Cranelift folds an unaligned load into `cmpps` and `cmppd`, which without AVX is a fault.
        // It never folds a load that is read twice.
        let shields =
            ty.lanes > 1 && ty.lane.is_float() && matches!(self.isa, Isa::Sse2 | Isa::Sse42);
        let masks = self.each([a, b], |this, parts| {
            let [a, b] = parts.map(|x| if shields { this.builder.ins().bor(x, x) } else { x });
            this.compare_parts(op, ty.lane.is_float(), a, b)
        });
        if ty.lanes > 1 && ty.lane.bits() == 64 { self.low_words(&masks) } else { masks }
    }

    pub(crate) fn select(&mut self, mask: Var, a: Var, b: Var) -> Parts {
        let ty = self.ty(a);
        if ty.lanes == 1 {
            return self
                .each([mask, a, b], |this, [mask, a, b]| this.builder.ins().select(mask, a, b));
        }
        let (mut masks, part) = (self.parts(mask), part_type(ty));
        if matches!(ty.lane, Lane::I64 | Lane::F64) {
            let halves = masks
                .iter()
                .flat_map(|&mask| [[0, 0, 1, 1], [2, 2, 3, 3]].map(|half| (mask, half)));
            masks =
                halves.map(|(mask, half)| self.pick_words(half.map(|word| (mask, word)))).collect();
        }
        let blends = !self.isa.is_arm() && self.isa != Isa::Sse2;
        let mut masks = masks.into_iter();
        self.each([a, b], |this, [a, b]| {
            let [mask, a, b] =
                [masks.next().unwrap_or(a), a, b].map(|value| this.cast(types::I32X4, value));
            let chosen = match blends {
                true => this.builder.ins().blendv(mask, a, b),
                false => this.builder.ins().bitselect(mask, a, b),
            };
            this.cast(part, chosen)
        })
    }

    pub(crate) fn dot(&mut self, dot: Dot, [sum, a, b]: [Value; 3]) -> Value {
        let native = self.isa.has_vnni() && dot == Dot::U8I8;
        let products = match dot {
            Dot::I16 => self.dot_pairs(a, b),
            Dot::U8I8Halves => return self.dot_halves([sum, a, b]),
            _ if native || self.isa.is_arm() => self.dot_quads(b, a, dot == Dot::I8),
            _ => {
                // `pmaddubsw` saturates, so the even and the odd bytes are widened in place.
                let (a, b) = (self.even_and_odd(a, dot == Dot::I8), self.even_and_odd(b, true));
                let (even, odd) = (self.dot_pairs(a[0], b[0]), self.dot_pairs(a[1], b[1]));
                self.builder.ins().iadd(even, odd)
            }
        };
        self.builder.ins().iadd(products, sum)
    }

    pub(crate) fn look_up(&mut self, bytes: Value, table: [u8; 16]) -> Value {
        let words = std::array::from_fn(|word| u32::from_le_bytes(table.as_chunks().0[word]));
        let [table, nibbles] =
            [words, [0x0f0f_0f0f; 4]].map(|words| self.vector_constant(types::I8X16, words));
        let bytes = self.cast(types::I8X16, bytes);
        let places = self.builder.ins().band(bytes, nibbles);
        let entries = if self.isa == Isa::Sse2 {
            // It cannot shuffle bytes, so each entry is picked out in turn.
            (0..16u32).fold(nibbles, |so_far, place| {
                let entry = words[place as usize / 4] >> (place % 4 * 8) & 255;
                let [place, entry] = [place, entry]
                    .map(|it| self.vector_constant(types::I8X16, [it * 0x0101_0101; 4]));
                let is_there = self.builder.ins().icmp(IntCC::Equal, places, place);
                self.builder.ins().bitselect(is_there, entry, so_far)
            })
        } else {
            self.builder.ins().swizzle(table, places)
        };
        self.cast(types::I32X4, entries)
    }

    fn dot_halves(&mut self, [sum, a, b]: [Value; 3]) -> Value {
        let pairs = if self.isa.is_arm() || self.isa == Isa::Sse2 {
            let (a, b) = (self.even_and_odd(a, false), self.even_and_odd(b, true));
            let [even, odd] = [0, 1].map(|side| self.builder.ins().imul(a[side], b[side]));
            self.builder.ins().sadd_sat(even, odd)
        } else {
            let [unsigned, signed] = [a, b].map(|bytes| self.cast(types::I8X16, bytes));
            self.builder.ins().x86_pmaddubsw(signed, unsigned)
        };
        let sum = self.cast(types::I16X8, sum);
        let sum = self.builder.ins().iadd(pairs, sum);
        self.cast(types::I32X4, sum)
    }

    fn even_and_odd(&mut self, bytes: Value, signed: bool) -> [Value; 2] {
        let pairs = self.cast(types::I16X8, bytes);
        let eight = self.builder.ins().iconst(types::I32, 8);
        if signed {
            let raised = self.builder.ins().ishl(pairs, eight);
            [raised, pairs].map(|value| self.builder.ins().sshr(value, eight))
        } else {
            let low = self.vector_constant(types::I16X8, [0x00ff_00ff; 4]);
            [self.builder.ins().band(pairs, low), self.builder.ins().ushr(pairs, eight)]
        }
    }

    pub(crate) fn widen(&mut self, value: Value, signed: bool) -> [Value; 2] {
        match signed {
            true => [self.builder.ins().swiden_low(value), self.builder.ins().swiden_high(value)],
            false => [self.builder.ins().uwiden_low(value), self.builder.ins().uwiden_high(value)],
        }
    }

    /// The tree that becomes `pmaddwd`.
    fn dot_pairs(&mut self, a: Value, b: Value) -> Value {
        let [a, b] = [a, b].map(|value| {
            let value = self.cast(types::I16X8, value);
            self.widen(value, true)
        });
        let [low, high] = [0, 1].map(|half| self.builder.ins().imul(a[half], b[half]));
        self.builder.ins().iadd_pairwise(low, high)
    }

    /// The tree that becomes `sdot`, `usdot` or `vpdpbusd`. The bytes of `a` are signed.
    fn dot_quads(&mut self, a: Value, b: Value, b_signed: bool) -> Value {
        let [a, b] = [(a, true), (b, b_signed)].map(|(value, signed)| {
            let value = self.cast(types::I8X16, value);
            self.widen(value, signed)
        });
        // Each architecture's rule matches one order of the factors.
        let (a, b) = if self.isa.is_arm() { (b, a) } else { (a, b) };
        let [low, high] = [0, 1].map(|half| {
            let products = self.builder.ins().imul(a[half], b[half]);
            let [low, high] = self.widen(products, true);
            self.builder.ins().iadd_pairwise(low, high)
        });
        self.builder.ins().iadd_pairwise(low, high)
    }
}
