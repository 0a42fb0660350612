//! Instructions that work lane by lane. Each case that LLVM leaves undefined is spelled out.

use tensorkiln_ir::kernel::{BinaryOp, CompareOp, Conversion, Count, Lane, Type, UnaryOp, Var};

use crate::translate::{Operand, Translator, suffix, type_name, vector};

impl Translator<'_> {
    pub(crate) fn unary(&mut self, op: UnaryOp, a: Var) -> Operand {
        let name = match op {
            UnaryOp::Sqrt => "sqrt",
            UnaryOp::Floor => "floor",
            UnaryOp::Ceil => "ceil",
            UnaryOp::Nearest => "roundeven",
        };
        let (name, a) = (format!("{name}.{}", suffix(self.ty(a))), self.get(a));
        self.intrinsic(&a.ty, &name, &[&a])
    }

    pub(crate) fn count(&mut self, count: Count, a: Var) -> Operand {
        let (a, zero_is_poison) = (self.get(a), Operand::new("i1", false));
        let (name, operands) = match count {
            Count::Ones => ("ctpop", &[&a][..]),
            Count::LeadingZeros => ("ctlz", &[&a, &zero_is_poison][..]),
            Count::TrailingZeros => ("cttz", &[&a, &zero_is_poison][..]),
        };
        self.intrinsic(&a.ty, &format!("{name}.{}", a.ty), operands)
    }

    pub(crate) fn binary(&mut self, op: BinaryOp, a: Var, b: Var) -> Operand {
        use BinaryOp::*;
        let (ty, a, b) = (self.ty(a), self.get(a), self.get(b));
        let float = ty.lane.is_float();
        let opcode = match (op, float) {
            (Add, true) => "fadd",
            (Add, false) => "add",
            (Sub, true) => "fsub",
            (Sub, false) => "sub",
            (Mul, true) => "fmul",
            (Mul, false) => "mul",
            (Div, true) => "fdiv",
            (Div, false) => "udiv",
            (Min, _) => "smin",
            (Max, _) => "smax",
            (And, _) => "and",
            (Or, _) => "or",
            (Xor, _) => "xor",
            (Shl, _) => "shl",
            (Shr, _) => "ashr",
            (ShrUnsigned, _) => "lshr",
        };
        match (op, float) {
            (Min | Max, true) => {
                let (low, high) = if op == Min { (&b, &a) } else { (&a, &b) };
                let takes_b = self.compare(CompareOp::Lt, ty, low, high);
                self.select(&takes_b, &b, &a)
            }
            (Min | Max, false) => {
                self.intrinsic(&a.ty, &format!("{opcode}.{}", suffix(ty)), &[&a, &b])
            }
            (Div, false) => {
                let b = self.intrinsic(
                    &b.ty,
                    &format!("umax.{}", suffix(ty)),
                    &[&b, &Operand::constant(ty, 1)],
                );
                self.apply(opcode, &a, &b)
            }
            (Shl | Shr | ShrUnsigned, _) => {
                let count = self.apply("and", &b, &Operand::new(&b.ty, ty.lane.bits() - 1));
                let count = self.splat(&count, ty.lanes);
                self.apply(opcode, &a, &count)
            }
            (And | Or | Xor, true) => {
                let bits = type_name(
                    if ty.lane == Lane::F32 { Lane::I32 } else { Lane::I64 }.by(ty.lanes),
                );
                let (x, y) = (self.cast("bitcast", &a, &bits), self.cast("bitcast", &b, &bits));
                let result = self.apply(opcode, &x, &y);
                self.cast("bitcast", &result, &a.ty)
            }
            _ => self.apply(opcode, &a, &b),
        }
    }

    pub(crate) fn compare(&mut self, op: CompareOp, ty: Type, a: &Operand, b: &Operand) -> Operand {
        let opcode = match (op, ty.lane.is_float()) {
            (CompareOp::Eq, true) => "fcmp oeq",
            (CompareOp::Ne, true) => "fcmp une",
            (CompareOp::Lt, true) => "fcmp olt",
            (CompareOp::Le, true) => "fcmp ole",
            (CompareOp::Eq, false) => "icmp eq",
            (CompareOp::Ne, false) => "icmp ne",
            (CompareOp::Lt, false) => "icmp slt",
            (CompareOp::Le, false) => "icmp sle",
            (CompareOp::LtUnsigned, _) => "icmp ult",
            (CompareOp::LeUnsigned, _) => "icmp ule",
        };
        self.emit(type_name(Lane::Mask.by(ty.lanes)), format_args!("{opcode} {a}, {}", b.name))
    }

    pub(crate) fn select(&mut self, mask: &Operand, a: &Operand, b: &Operand) -> Operand {
        self.emit(&a.ty, format_args!("select {mask}, {a}, {b}"))
    }

    pub(crate) fn convert(&mut self, conversion: Conversion, a: Var, to: Type) -> Operand {
        let (from, a, signed) = (self.ty(a), self.get(a), conversion == Conversion::Signed);
        let opcode = match (from.lane, to.lane) {
            _ if conversion == Conversion::Bits => "bitcast",
            _ if conversion == Conversion::Half => return self.widen_half(&a, from, to),
            _ if conversion == Conversion::ToHalf => return self.narrow_half(&a, from, to),
            (Lane::F32, Lane::F64) => "fpext",
            (Lane::F64, Lane::F32) => "fptrunc",
            (Lane::F32 | Lane::F64, _) => return self.saturate(&a, from, to, signed),
            (_, Lane::F32 | Lane::F64) if signed => "sitofp",
            (_, Lane::F32 | Lane::F64) => "uitofp",
            (Lane::I64, _) => "trunc",
            _ if signed => "sext",
            _ => "zext",
        };
        self.cast(opcode, &a, &type_name(to))
    }

    /// Without F16C, LLVM would call a function that objects may not need.
    fn widen_half(&mut self, a: &Operand, from: Type, to: Type) -> Operand {
        let (floats, masks) = (type_name(to), type_name(Lane::Mask.by(to.lanes)));
        if self.isa.has_fma() {
            let of =
                |lane: &str| if to.lanes == 1 { lane.to_owned() } else { vector(to.lanes, lane) };
            let bits = self.cast("trunc", a, &of("i16"));
            let half = self.cast("bitcast", &bits, &of("half"));
            return self.cast("fpext", &half, &floats);
        }
        let word = |bits: u64| Operand::constant(from, bits);
        let (magnitude, sign) =
            (self.apply("and", a, &word(0x7fff)), self.apply("and", a, &word(0x8000)));
        let count = self.cast("sitofp", &magnitude, &floats);
        let small = self.apply("fmul", &count, &Operand::constant(to, 103 << 23));
        let small = self.cast("bitcast", &small, &a.ty);
        let shifted = self.apply("shl", &magnitude, &word(13));
        let finite = self.apply("add", &shifted, &word(112 << 23));
        let mut bits = self.apply("add", &shifted, &word(224 << 23));
        for (limit, below) in [(0x7c00, finite), (0x400, small)] {
            let is_below =
                self.emit(&masks, format_args!("icmp slt {magnitude}, {}", word(limit).name));
            bits = self.emit(&a.ty, format_args!("select {is_below}, {below}, {bits}"));
        }
        let sign = self.apply("shl", &sign, &word(16));
        let bits = self.apply("or", &bits, &sign);
        self.cast("bitcast", &bits, &floats)
    }

    fn narrow_half(&mut self, a: &Operand, from: Type, to: Type) -> Operand {
        let (words, masks) = (type_name(to), type_name(Lane::Mask.by(to.lanes)));
        if self.isa.has_fma() {
            let of =
                |lane: &str| if to.lanes == 1 { lane.to_owned() } else { vector(to.lanes, lane) };
            let half = self.cast("fptrunc", a, &of("half"));
            let bits = self.cast("bitcast", &half, &of("i16"));
            return self.cast("zext", &bits, &words);
        }
        let word = |bits: u64| Operand::constant(to, bits);
        let bits = self.cast("bitcast", a, &words);
        let magnitude = self.apply("and", &bits, &word(0x7fff_ffff));
        let kept = self.apply("lshr", &magnitude, &word(13));
        // The exponent's new bias comes with just under half a unit, and an odd last bit adds the rest.
        let (odd, biased) =
            (self.apply("and", &kept, &word(1)), self.apply("add", &magnitude, &word(0xc800_0fff)));
        let rounded = self.apply("add", &biased, &odd);
        let normal = self.apply("lshr", &rounded, &word(13));
        // Adding a half rounds a small value at a subnormal's last place.
        let positive = self.cast("bitcast", &magnitude, &a.ty);
        let aligned = self.apply("fadd", &positive, &Operand::constant(from, 126 << 23));
        let aligned = self.cast("bitcast", &aligned, &words);
        let small = self.apply("sub", &aligned, &word(126 << 23));
        let payload = self.apply("and", &kept, &word(0x3ff));
        let mut half = self.apply("or", &payload, &word(0x7e00));
        for (limit, below) in [(0x7f80_0001, word(0x7c00)), (143 << 23, normal), (113 << 23, small)]
        {
            let is_below =
                self.emit(&masks, format_args!("icmp slt {magnitude}, {}", word(limit).name));
            half = self.emit(&words, format_args!("select {is_below}, {below}, {half}"));
        }
        let sign = self.apply("xor", &bits, &magnitude);
        let sign = self.apply("lshr", &sign, &word(16));
        self.apply("or", &half, &sign)
    }

    /// A float as an integer. On x86 LLVM's own saturating conversion goes lane by lane.
    fn saturate(&mut self, a: &Operand, from: Type, to: Type, signed: bool) -> Operand {
        let opcode = if signed { "fptosi" } else { "fptoui" };
        if self.isa.is_arm() {
            return self.intrinsic(
                &type_name(to),
                &format!("{opcode}.sat.{}.{}", suffix(to), suffix(from)),
                &[a],
            );
        }
        let float = |value: f64| match from.lane {
            Lane::F32 => Operand::constant(from, (value as f32).to_bits().into()),
            _ => Operand::constant(from, value.to_bits()),
        };
        let bits = to.lane.bits() - u32::from(signed);
        let limit = (1_u128 << bits) as f64;
        let is_number = self.compare(CompareOp::Eq, from, a, a);
        let number = self.select(&is_number, a, &float(0.0));
        let least = float(if signed { -limit } else { 0.0 });
        let too_low = self.compare(CompareOp::Lt, from, &number, &least);
        let raised = self.select(&too_low, &least, &number);
        let converted = self.cast(opcode, &raised, &type_name(to));
        let too_high = self.compare(CompareOp::Le, from, &float(limit), a);
        self.select(&too_high, &Operand::constant(to, u64::MAX >> (64 - bits)), &converted)
    }
}
