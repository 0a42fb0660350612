//! From machine IR with its registers allocated to bytes.
//!
//! Each block is first encoded without its jumps. [`layout`] then orders them, and adds the jumps
//! and the constants.

mod assembler;
#[cfg(test)]
mod forms;
mod frame;
mod layout;

use iced_x86::{Code, Instruction, Register};
use regalloc2::{Allocation, Edit, Output, ProgPoint};
use smallvec::SmallVec;

use self::assembler::{Assembler, Extras, Operand, Target};
use self::frame::Frame;
use self::layout::{Exit, Fragment};
use crate::convention::{RAX, RDX, RSP};
use crate::opcode::Opcode::{self, *};
use crate::opcode::{Condition, TIED};
use crate::program::{Address, Base, GENERAL, Inst, MASK, Op, Program, Test};
use crate::{Machine, Reference, Symbol};

type Operands = SmallVec<[Operand; 4]>;

struct Emitter<'a> {
    program: &'a Program,
    machine: Machine,
    frame: Frame,
    vector_width: u8,
    a: Assembler,
    /// The register that an addition of a constant last wrote, and where that instruction ends.
    stepped: Option<(Operand, usize)>,
}

pub fn encode(
    program: &Program,
    allocation: &Output,
    machine: Machine,
    listing: Option<&mut String>,
) -> Result<crate::Code, String> {
    let mut emitter = Emitter {
        program,
        machine,
        frame: Frame::new(program, allocation, machine),
        vector_width: program.vector_width(),
        a: Assembler::new(machine.has_avx512(), listing.is_some()),
        stepped: None,
    };
    let (mut edits, mut numbers) = (allocation.edits.iter().peekable(), 0..);
    let (mut fragments, epilogue) = (Vec::new(), program.blocks.len());
    let prologue = emitter.frame.enter(&mut emitter.a);
    for (position, block) in program.blocks.iter().enumerate() {
        let start = if position == 0 { 0 } else { emitter.a.position };
        for (inst, number) in block.insts.iter().zip(&mut numbers) {
            let number = regalloc2::Inst::new(number);
            while let Some((_, edit)) = edits.next_if(|(at, _)| *at <= ProgPoint::before(number)) {
                emitter.copy(edit);
            }
            emitter.inst(inst, allocation.inst_allocs(number));
        }
        emitter.stepped = None;
        let exit = match (block.insts.last().and_then(|last| last.test), &block.successors[..]) {
            (Some(test), &[holds, fails]) => Exit::Branch(test.condition, holds, fails),
            (_, successors) => Exit::Jump(successors.first().copied().unwrap_or(epilogue)),
        };
        let own = block.within.map(|own| program.loops[own]);
        let aligned = own.is_some_and(|own| own.innermost && own.header == position);
        fragments.push(Fragment {
            bytes: start..emitter.a.position,
            exit,
            cold: block.cold,
            aligned,
        });
    }
    let start = emitter.a.position;
    let epilogue = emitter.frame.leave(&mut emitter.a);
    let bytes = start..emitter.a.position;
    fragments.push(Fragment { bytes, exit: Exit::None, cold: false, aligned: false });
    layout::lay_out(program, &fragments, [prologue, epilogue], emitter.a, listing)
}

impl Emitter<'_> {
    fn operand(&self, allocation: Allocation) -> Operand {
        match allocation.as_stack() {
            Some(slot) => self.frame.spill(slot),
            None => Operand::Register(number(allocation)),
        }
    }

    /// A move, a spill or a reload. The allocator never moves from the stack to the stack.
    fn copy(&mut self, &Edit::Move { from, to }: &Edit) {
        let Some(class) = from.as_reg().or(to.as_reg()).map(|reg| reg.class()) else { return };
        let (forms, width) = match class {
            GENERAL => ([Mov, MovStore], 8),
            MASK => ([Kmovw, KmovwStore], 16),
            _ => ([Vmovups, VmovupsStore], self.vector_width),
        };
        if from != to {
            let operands = [self.operand(to), self.operand(from)];
            self.a.op(forms[usize::from(to.is_stack())], width, &operands);
        }
    }

    fn address(&self, address: Address, places: &mut impl Iterator<Item = Allocation>) -> Operand {
        let (base, offset) = match address.base {
            Base::Reg(_) => (places.next().map_or(0, number), 0),
            Base::Slots => (RSP, self.frame.slots),
            Base::Outgoing => (RSP, 0),
            Base::Link => (RSP, self.frame.link),
            Base::Pool(entry) => return Operand::Relative(Target::Pool(entry)),
        };
        let index = address.index.and_then(|(_, scale)| Some((number(places.next()?), scale)));
        Operand::Memory { base, index, displacement: address.displacement + offset as i32 }
    }

    /// `places` are of the result, and then of the uses.
    fn inst(&mut self, inst: &Inst, places: &[Allocation]) {
        if matches!(inst.op, Op::Entry | Op::Jump | Op::Return) {
            return;
        }
        let mut places = places.iter().copied();
        let count = usize::from(inst.result.is_some()) + inst.sources.len();
        let mut operands: Operands =
            places.by_ref().take(count).map(|it| self.operand(it)).collect();
        let mask = inst.mask.and_then(|_| places.next()).map(number);
        if let Some(address) = inst.memory {
            let position = if inst.result.is_some() { operands.len() } else { 0 };
            operands.insert(position, self.address(address, &mut places));
        }
        if let Some(test) = inst.test {
            let compared: Operands = places.map(|place| self.operand(place)).collect();
            self.test(test, &compared);
        }
        let width = inst.width;
        match inst.op {
            Op::Plain(Mov) if width == 8 && operands[0] == operands[1] => {}
            Op::Plain(Lea) => self.lea(width, operands[0], operands[1]),
            Op::Plain(opcode) => {
                let extras = Extras {
                    immediate: inst.immediate.map(i64::from),
                    mask,
                    broadcast: inst.broadcast,
                };
                self.a.op_with(opcode, width, &operands[usize::from(opcode.has(TIED))..], extras);
            }
            Op::Volatile => self.a.op(Mov, width, &operands),
            Op::Set => {
                inst.test
                    .into_iter()
                    .for_each(|test| self.a.op(test.condition.set(), 4, &operands));
                self.a.op(Movzx8, 4, &[operands[0]; 2]);
            }
            Op::Divide => {
                self.a.op(Xor, 4, &[Operand::Register(RDX); 2]);
                self.a.op(Div, width, &operands[2..]);
            }
            // With one register for both halves, it keeps the high one.
            Op::MultiplyHigh => self.a.op(Mulx, width, &[operands[0], operands[0], operands[2]]),
            Op::Integer(0) => self.a.op(Xor, 4, &[operands[0]; 2]),
            Op::Integer(value @ 1..=0x7fff_ffff) => {
                self.a.op_immediate(MovImm, 4, &operands, value)
            }
            Op::Integer(value @ -0x8000_0000..0) => {
                self.a.op_immediate(MovNegative, 8, &operands, value)
            }
            Op::Integer(value) => self.a.op_immediate(MovImm, 8, &operands, value),
            Op::Zero => self.a.op(Vxorps, 16, &[operands[0]; 3]),
            Op::Symbol(symbol) => {
                let target = Operand::Relative(Target::Symbol(symbol, Reference::Relative));
                self.a.op(Lea, 8, &[operands[0], target]);
            }
            Op::Call { symbol, .. } => self.call(symbol),
            Op::Entry | Op::Jump | Op::Branch | Op::Return => {}
        }
    }

    fn test(&mut self, test: Test, operands: &[Operand]) {
        // A counter that has just stepped towards 0 has set the flags already.
        let is_known = (test.opcode, test.width, test.immediate) == (CmpImm, 8, Some(0))
            && matches!(test.condition, Condition::Equal | Condition::NotEqual)
            && self.stepped == Some((operands[0], self.a.position));
        if !is_known {
            let extras = Extras { immediate: test.immediate.map(i64::from), ..Extras::default() };
            self.a.op_with(test.opcode, test.width, operands, extras);
        }
    }

    /// An addition in place is shorter, and more of a processor's units can do it.
    fn lea(&mut self, width: u8, result: Operand, address: Operand) {
        let in_place = |number: u8| result == Operand::Register(number);
        let mut add =
            |opcode: Opcode, other| self.a.op(opcode, width, &[result, Operand::Register(other)]);
        match address {
            Operand::Memory { base, index: None, displacement } if in_place(base) => {
                self.a.op_immediate(AddImm, width, &[result], displacement.into());
                self.stepped = (width == 8).then_some((result, self.a.position));
            }
            Operand::Memory { base, index: Some((index, 1)), displacement: 0 }
                if in_place(base) =>
            {
                add(Add, index)
            }
            Operand::Memory { base, index: Some((index, 1)), displacement: 0 }
                if in_place(index) =>
            {
                add(Add, base)
            }
            _ => self.a.op(Lea, width, &[result, address]),
        }
    }

    /// Without a symbol, the callee is in rax.
    fn call(&mut self, symbol: Option<u32>) {
        self.a.op(Vzeroupper, 8, &[]);
        if let Some(symbol) = symbol {
            let is_import = matches!(self.program.symbols[symbol as usize], Symbol::Import(_));
            if !is_import || self.machine.near_imports {
                let call = Instruction::with_branch(Code::Call_rel32_64, 0).unwrap_or_default();
                return self.a.raw(call, Some(Target::Symbol(symbol, Reference::Call)));
            }
            let load =
                Instruction::with2(Code::Mov_r64_imm64, Register::RAX, 0_u64).unwrap_or_default();
            self.a.raw(load, Some(Target::Symbol(symbol, Reference::Absolute)));
        }
        self.a.op(Call, 8, &[Operand::Register(RAX)]);
    }
}

/// The number of the register.
fn number(allocation: Allocation) -> u8 {
    allocation.as_reg().map_or(0, |reg| reg.hw_enc() as u8)
}
