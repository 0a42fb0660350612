//! Arithmetic on vectors of 32 or 64-bit lanes, in a form that nests like a formula.

use std::cell::RefCell;

use tensorkiln_ir::Target;
use tensorkiln_ir::kernel::{
    Access, BinaryOp, Builder, CompareOp, Conversion, Dot, Inst, Lane, Memory, Type, UnaryOp, Var,
};

/// What is read from memory into the lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Read {
    /// A word for each lane.
    Words,
    /// One word for all lanes.
    Broadcast,
    /// An `f16` for each lane, as an `f32`.
    F16,
    /// A `bf16` for each lane, as an `f32`.
    BF16,
    /// A `u8` for each lane, as an integer.
    U8,
    /// An `i8` for each lane, as an integer.
    I8,
}

/// Emits kernel IR. Each method takes the bits as it needs them, as floats or integers, and means
/// what the instruction of its name means.
pub struct Lanes<'a> {
    b: RefCell<&'a mut Builder>,
    lanes: usize,
    float: Lane,
    integer: Lane,
    fma: bool,
}

macro_rules! binary_methods {
    ($($name:ident: $op:ident $lane:ident),*) => {$(
        pub fn $name(&self, a: Var, b: Var) -> Var {
            let (a, b) = (self.cast(a, self.$lane), self.cast(b, self.$lane));
            self.b.borrow_mut().binary(BinaryOp::$op, a, b)
        }
    )*};
}

impl<'a> Lanes<'a> {
    /// For 32-bit lanes.
    pub fn new(b: &'a mut Builder, target: &Target, lanes: usize) -> Self {
        Self::of(b, target, Lane::F32.by(lanes))
    }

    /// For floats of type `ty`, and integers of their size.
    pub fn of(b: &'a mut Builder, target: &Target, ty: Type) -> Self {
        let integer = if ty.lane == Lane::F64 { Lane::I64 } else { Lane::I32 };
        let fma = target.cpu.isa.has_fma();
        Self { b: RefCell::new(b), lanes: ty.lanes, float: ty.lane, integer, fma }
    }

    /// The type of its floats.
    pub fn lane(&self) -> Lane {
        self.float
    }

    /// The same bits as `lane`s.
    pub fn cast(&self, a: Var, lane: Lane) -> Var {
        self.b.borrow_mut().convert(Conversion::Bits, a, lane)
    }

    /// Reads at `offset` bytes from `address`.
    pub fn read(&self, read: Read, address: Var, offset: usize) -> Var {
        let (mut b, access) = (self.b.borrow_mut(), Access::at(address, offset as i32));
        let memory = match read {
            Read::Words => return b.load(self.float.by(self.lanes), access),
            Read::Broadcast => {
                let word = b.load(Lane::F32.by(1), access);
                return b.splat(word, self.lanes);
            }
            Read::F16 | Read::BF16 => Memory::U16,
            Read::U8 => Memory::U8,
            Read::I8 => Memory::I8,
        };
        let bits = b.load(Lane::I32.by(self.lanes), Access { memory, ..access });
        match read {
            Read::F16 => b.convert(Conversion::Half, bits, Lane::F32),
            Read::BF16 => b.immediate(BinaryOp::Shl, bits, 16),
            _ => bits,
        }
    }

    /// Writes a word for each lane at `offset` bytes from `address`.
    pub fn write(&self, address: Var, offset: usize, value: Var) {
        self.b.borrow_mut().store(Access::at(address, offset as i32), value);
    }

    binary_methods!(add: Add float, sub: Sub float, mul: Mul float, div: Div float, min: Min float, max: Max float);
    binary_methods!(and: And float, or: Or float, add_integers: Add integer, sub_integers: Sub integer);

    pub fn float(&self, value: f32) -> Var {
        self.bits(value.to_bits())
    }

    pub fn bits(&self, bits: u32) -> Var {
        self.b.borrow_mut().constant(self.float.by(self.lanes), bits.into())
    }

    /// The float nearest to `value`.
    pub fn real(&self, value: f64) -> Var {
        self.b.borrow_mut().number(self.float.by(self.lanes), value)
    }

    /// As [`Lanes::bits`], for either size.
    pub fn pattern(&self, bits: u64) -> Var {
        self.b.borrow_mut().constant(self.float.by(self.lanes), bits)
    }

    pub fn sqrt(&self, a: Var) -> Var {
        let a = self.cast(a, self.float);
        self.b.borrow_mut().pure(Inst::Unary(UnaryOp::Sqrt, a), self.float.by(self.lanes))
    }

    /// `a * b + c`, rounded once where the processor can.
    pub fn mul_add(&self, a: Var, b: Var, c: Var) -> Var {
        if !self.fma {
            return self.add(self.mul(a, b), c);
        }
        let [a, b, c] = [a, b, c].map(|operand| self.cast(operand, self.float));
        self.b.borrow_mut().pure(Inst::Fma(a, b, c), self.float.by(self.lanes))
    }

    fn compare(&self, op: CompareOp, a: Var, b: Var) -> Var {
        let (a, b) = (self.cast(a, self.float), self.cast(b, self.float));
        self.b.borrow_mut().compare(op, a, b)
    }

    pub fn less(&self, a: Var, b: Var) -> Var {
        self.compare(CompareOp::Lt, a, b)
    }

    pub fn equal(&self, a: Var, b: Var) -> Var {
        self.compare(CompareOp::Eq, a, b)
    }

    pub fn select(&self, mask: Var, yes: Var, no: Var) -> Var {
        let (yes, no) = (self.cast(yes, self.float), self.cast(no, self.float));
        self.b.borrow_mut().select(mask, yes, no)
    }

    fn shift(&self, op: BinaryOp, a: Var, count: u32) -> Var {
        let a = self.cast(a, self.integer);
        self.b.borrow_mut().immediate(op, a, count.into())
    }

    pub fn shift_left(&self, a: Var, count: u32) -> Var {
        self.shift(BinaryOp::Shl, a, count)
    }

    /// Fills with the sign.
    pub fn shift_right(&self, a: Var, count: u32) -> Var {
        self.shift(BinaryOp::Shr, a, count)
    }

    pub fn shift_right_unsigned(&self, a: Var, count: u32) -> Var {
        self.shift(BinaryOp::ShrUnsigned, a, count)
    }

    /// The float nearest to a signed integer.
    pub fn to_float(&self, a: Var) -> Var {
        let a = self.cast(a, self.integer);
        self.b.borrow_mut().convert(Conversion::Signed, a, self.float)
    }

    pub fn look_up(&self, bytes: Var, table: [u8; 16]) -> Var {
        let bytes = self.cast(bytes, Lane::I32);
        self.b.borrow_mut().pure(Inst::LookUp(bytes, table), Lane::I32.by(self.lanes))
    }

    pub fn dot(&self, dot: Dot, sum: Var, a: Var, b: Var) -> Var {
        let [sum, a, b] = [sum, a, b].map(|operand| self.cast(operand, self.integer));
        self.b.borrow_mut().pure(Inst::Dot(dot, sum, a, b), self.integer.by(self.lanes))
    }
}
