//! [`Lanes`] that emits kernel IR: the inline realisation of each micro-kernel.

use std::cell::RefCell;

use tensorkiln_ir::Target;
use tensorkiln_ir::kernel::{
    self, Access, BinaryOp, Builder, CompareOp, Conversion, Dot, Inst, Lane, Var,
};
use tensorkiln_lanes::{Lanes, Memory, Read};

pub struct Inline<'a> {
    b: RefCell<&'a mut Builder>,
    lanes: usize,
    fma: bool,
}

impl<'a> Inline<'a> {
    pub fn new(b: &'a mut Builder, target: &Target, lanes: usize) -> Self {
        Self { b: RefCell::new(b), lanes, fma: target.cpu.isa.has_fma() }
    }

    /// The same bits as `lane`s.
    pub fn read(&self, a: Var, lane: Lane) -> Var {
        self.b.borrow_mut().convert(Conversion::Bits, a, lane)
    }

    fn binary(&self, op: BinaryOp, lane: Lane, a: Var, b: Var) -> Var {
        let (a, b) = (self.read(a, lane), self.read(b, lane));
        self.b.borrow_mut().binary(op, a, b)
    }

    fn compare(&self, op: CompareOp, a: Var, b: Var) -> Var {
        let (a, b) = (self.read(a, Lane::F32), self.read(b, Lane::F32));
        self.b.borrow_mut().compare(op, a, b)
    }

    fn shift(&self, op: BinaryOp, a: Var, count: u32) -> Var {
        let a = self.read(a, Lane::I32);
        self.b.borrow_mut().immediate(op, a, count.into())
    }
}

/// The memory from an address on.
pub struct At(pub Var);

impl Memory<Inline<'_>> for At {
    fn read(&self, l: &Inline<'_>, read: Read, offset: usize) -> Var {
        let (mut b, access) = (l.b.borrow_mut(), Access::at(self.0, offset as i32));
        let memory = match read {
            Read::Words => return b.load(Lane::F32.by(l.lanes), access),
            Read::Broadcast => {
                let word = b.load(Lane::F32.by(1), access);
                return b.splat(word, l.lanes);
            }
            Read::F16 | Read::BF16 => kernel::Memory::U16,
            Read::U8 => kernel::Memory::U8,
            Read::I8 => kernel::Memory::I8,
        };
        let bits = b.load(Lane::I32.by(l.lanes), Access { memory, ..access });
        match read {
            Read::F16 => b.convert(Conversion::Half, bits, Lane::F32),
            Read::BF16 => b.immediate(BinaryOp::Shl, bits, 16),
            _ => bits,
        }
    }
}

macro_rules! binary_methods {
    ($($name:ident: $op:ident $lane:ident),*) => {$(
        fn $name(&self, a: Var, b: Var) -> Var {
            self.binary(BinaryOp::$op, Lane::$lane, a, b)
        }
    )*};
}

impl Lanes for Inline<'_> {
    type Vector = Var;
    type Mask = Var;

    binary_methods!(add: Add F32, sub: Sub F32, mul: Mul F32, div: Div F32, min: Min F32, max: Max F32);
    binary_methods!(and: And F32, or: Or F32, add_integers: Add I32, sub_integers: Sub I32);

    fn float(&self, value: f32) -> Var {
        self.bits(value.to_bits())
    }

    fn bits(&self, bits: u32) -> Var {
        self.b.borrow_mut().constant(Lane::F32.by(self.lanes), bits.into())
    }

    fn mul_add(&self, a: Var, b: Var, c: Var) -> Var {
        if !self.fma {
            return self.add(self.mul(a, b), c);
        }
        let [a, b, c] = [a, b, c].map(|operand| self.read(operand, Lane::F32));
        self.b.borrow_mut().pure(Inst::Fma(a, b, c), Lane::F32.by(self.lanes))
    }

    fn less(&self, a: Var, b: Var) -> Var {
        self.compare(CompareOp::Lt, a, b)
    }

    fn equal(&self, a: Var, b: Var) -> Var {
        self.compare(CompareOp::Eq, a, b)
    }

    fn select(&self, mask: Var, yes: Var, no: Var) -> Var {
        let (yes, no) = (self.read(yes, Lane::F32), self.read(no, Lane::F32));
        self.b.borrow_mut().select(mask, yes, no)
    }

    fn shift_left(&self, a: Var, count: u32) -> Var {
        self.shift(BinaryOp::Shl, a, count)
    }

    fn shift_right(&self, a: Var, count: u32) -> Var {
        self.shift(BinaryOp::Shr, a, count)
    }

    fn to_float(&self, a: Var) -> Var {
        let a = self.read(a, Lane::I32);
        self.b.borrow_mut().convert(Conversion::Signed, a, Lane::F32)
    }

    fn dot(&self, dot: Dot, sum: Var, a: Var, b: Var) -> Var {
        let [sum, a, b] = [sum, a, b].map(|operand| self.read(operand, Lane::I32));
        self.b.borrow_mut().pure(Inst::Dot(dot, sum, a, b), Lane::I32.by(self.lanes))
    }
}
