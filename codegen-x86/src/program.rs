//! Machine IR: one function as blocks of x86 instructions over virtual registers, in SSA form.
//!
//! No flags live between instructions: whatever reads them carries its own [`Test`]. A constant is
//! a register with no definition, until a pass decides for each use where it comes from.

use regalloc2::RegClass;
use smallvec::SmallVec;

use crate::Symbol;
use crate::opcode::{Condition, Opcode};
pub use crate::opcode::{GENERAL, MASK, VECTOR};

/// A virtual register. It has no type: a narrow value is the low end of a wider one.
pub type Reg = regalloc2::VReg;
pub type Regs = SmallVec<[Reg; 4]>;

/// A value that can be made anew wherever it is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Constant {
    Integer(i64),
    /// The address at this offset among the stack slots.
    Slot(i32),
    /// These eight bytes, over and over for `width` bytes.
    Repeated {
        bits: u64,
        width: u8,
    },
    /// The first `width` bytes of these.
    Words {
        words: [u32; 16],
        width: u8,
    },
    Mask(u16),
}

/// What an address counts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Base {
    Reg(Reg),
    /// The function's stack slots.
    Slots,
    /// The stack pointer, where the arguments of a call go.
    Outgoing,
    /// The word that holds the caller's stack pointer.
    Link,
    /// This entry of [`Program::pool`].
    Pool(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub base: Base,
    /// With its scale: 1, 2, 4 or 8.
    pub index: Option<(Reg, u8)>,
    pub displacement: i32,
}

impl Address {
    pub fn at(base: Base, displacement: i32) -> Self {
        Self { base, index: None, displacement }
    }

    pub fn plus(self, bytes: usize) -> Self {
        Self { displacement: self.displacement + bytes as i32, ..self }
    }
}

/// A comparison, and what is asked of its flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Test {
    pub opcode: Opcode,
    pub width: u8,
    pub left: Reg,
    pub right: Option<Reg>,
    pub immediate: Option<i32>,
    pub condition: Condition,
}

impl Test {
    pub fn opposite(self) -> Self {
        Self { condition: self.condition.opposite(), ..self }
    }
}

/// What an instruction does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// One instruction, after the test if there is one.
    Plain(Opcode),
    /// A load that is never moved, merged or dropped.
    Volatile,
    /// 1 if the test holds, and else 0.
    Set,
    /// The unsigned quotient of the sources.
    Divide,
    /// The high half of their unsigned product.
    MultiplyHigh,
    Integer(i64),
    /// Clears a vector register.
    Zero,
    /// The address of this entry of [`Program::symbols`].
    Symbol(u32),
    /// Calls that symbol, or else the last source. The other sources are the arguments that go in
    /// registers, which are listed at this entry of [`Program::calls`].
    Call {
        symbol: Option<u32>,
        registers: u32,
    },
    /// Defines [`Program::parameters`].
    Entry,
    /// Goes to the block's one successor, with the sources as its parameters.
    Jump,
    /// Goes to the block's first successor if the test holds, and else to the second.
    Branch,
    Return,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Inst {
    pub op: Op,
    /// In bytes. [`Form`](crate::opcode::Form) says what it applies to.
    pub width: u8,
    pub result: Option<Reg>,
    pub sources: Regs,
    /// Where a store writes; for any other instruction, its last source.
    pub memory: Option<Address>,
    /// Whether memory holds one element for all lanes.
    pub broadcast: bool,
    /// The lanes that it touches. A load clears the others.
    pub mask: Option<Reg>,
    pub immediate: Option<i32>,
    pub test: Option<Test>,
}

impl Inst {
    pub fn new(op: Op, width: u8, sources: &[Reg]) -> Self {
        Self {
            op,
            width,
            result: None,
            sources: Regs::from_slice(sources),
            memory: None,
            broadcast: false,
            mask: None,
            immediate: None,
            test: None,
        }
    }

    pub fn plain(opcode: Opcode, width: u8, sources: &[Reg]) -> Self {
        Self::new(Op::Plain(opcode), width, sources)
    }

    pub fn at(self, address: Address) -> Self {
        Self { memory: Some(address), ..self }
    }

    pub fn with(self, immediate: i32) -> Self {
        Self { immediate: Some(immediate), ..self }
    }

    pub fn opcode(&self) -> Option<Opcode> {
        if let Op::Plain(opcode) = self.op { Some(opcode) } else { None }
    }

    /// Whether it has a property such as [`FOLDS`](crate::opcode::FOLDS).
    pub fn has(&self, property: u8) -> bool {
        self.opcode().is_some_and(|opcode| opcode.has(property))
    }

    /// Whether it does more than give its result.
    pub fn has_effect(&self) -> bool {
        self.result.is_none() || matches!(self.op, Op::Call { .. } | Op::Volatile)
    }

    /// Whether no load may move past it.
    pub fn is_barrier(&self) -> bool {
        self.has_effect() && self.op != Op::Plain(Opcode::Prefetcht0)
    }

    /// Whether its result depends on memory that may change.
    pub fn loads(&self) -> bool {
        self.memory.is_some_and(|address| !matches!(address.base, Base::Pool(_)))
            && self.result.is_some()
            && self.op != Op::Plain(Opcode::Lea)
    }

    /// Visits each register that it reads: the sources, and then those of the mask, the address and
    /// the test. The allocator's answers come in this order.
    pub fn for_each_use(&self, mut visit: impl FnMut(Reg)) {
        self.sources.iter().copied().for_each(&mut visit);
        self.mask.map(&mut visit);
        if let Some(address) = self.memory {
            if let Base::Reg(base) = address.base {
                visit(base);
            }
            address.index.map(|(index, _)| index).map(&mut visit);
        }
        if let Some(test) = self.test {
            visit(test.left);
            test.right.map(visit);
        }
    }

    /// As [`Inst::for_each_use`], to replace them.
    pub fn for_each_use_mut(&mut self, mut visit: impl FnMut(&mut Reg)) {
        self.sources.iter_mut().for_each(&mut visit);
        self.mask.as_mut().map(&mut visit);
        if let Some(address) = &mut self.memory {
            if let Base::Reg(base) = &mut address.base {
                visit(base);
            }
            address.index.as_mut().map(|(index, _)| index).map(&mut visit);
        }
        if let Some(test) = &mut self.test {
            visit(&mut test.left);
            test.right.as_mut().map(visit);
        }
    }
}

#[derive(Debug, Default)]
pub struct Block {
    pub parameters: Regs,
    /// The last is a jump, a branch or a return.
    pub insts: Vec<Inst>,
    pub successors: SmallVec<[usize; 2]>,
    /// The innermost loop that holds it.
    pub within: Option<usize>,
    /// Whether it is laid out after the rest.
    pub cold: bool,
}

/// The blocks `header..=last`. The block before them is the only way in, and only jumps there.
#[derive(Clone, Copy, Debug)]
pub struct Loop {
    pub header: usize,
    pub last: usize,
    pub parent: Option<usize>,
    pub innermost: bool,
}

/// A function. A block comes after all that lead to it, but for the way back of a loop, and no
/// edge goes from a block with two successors to one with two predecessors.
#[derive(Default)]
pub struct Program {
    pub blocks: Vec<Block>,
    pub loops: Vec<Loop>,
    /// Those that arrive in registers, with the number of each.
    pub parameters: Vec<(Reg, u8)>,
    /// For each register, which of `constants` it is.
    registers: Vec<Option<u32>>,
    constants: Vec<Constant>,
    /// The bytes that instructions read from after the code.
    pub pool: Vec<SmallVec<[u8; 64]>>,
    pub symbols: Vec<Symbol>,
    /// For each call, the number of the register that each argument goes in.
    pub calls: Vec<SmallVec<[u8; 8]>>,
    pub slot_bytes: usize,
    /// The most that a call needs at the stack pointer.
    pub outgoing_bytes: usize,
    /// Whether some parameters are read through [`Base::Link`].
    pub reads_caller: bool,
}

impl Program {
    pub fn fresh(&mut self, class: RegClass) -> Reg {
        self.registers.push(None);
        Reg::new(self.registers.len() - 1, class)
    }

    pub fn register_count(&self) -> usize {
        self.registers.len()
    }

    pub fn new_constant(&mut self, constant: Constant) -> Reg {
        let class = match constant {
            Constant::Integer(_) | Constant::Slot(_) => GENERAL,
            Constant::Repeated { .. } | Constant::Words { .. } => VECTOR,
            Constant::Mask(_) => MASK,
        };
        self.registers.push(Some(self.constants.len() as u32));
        self.constants.push(constant);
        Reg::new(self.registers.len() - 1, class)
    }

    pub fn constant(&self, reg: Reg) -> Option<&Constant> {
        self.registers[reg.vreg()].map(|number| &self.constants[number as usize])
    }

    pub fn insts(&self) -> impl Iterator<Item = &Inst> {
        self.blocks.iter().flat_map(|block| &block.insts)
    }

    /// The bytes of the widest vector register in use, which moves and spills must keep.
    pub fn vector_width(&self) -> u8 {
        self.insts().map(|inst| inst.width).fold(16, u8::max)
    }
}
