//! The stack frame, and the code that makes it and takes it down.
//!
//! After the pushed registers, the stack pointer is aligned to 64 bytes. From it upwards lie the
//! arguments of calls, the spills, the saved vector registers, the caller's stack pointer, and the
//! slots. So no register is spent on a frame pointer.

use iced_x86::{Code, Instruction};
use regalloc2::{Allocation, Edit, Output, SpillSlot};

use super::assembler::{Assembler, Operand};
use crate::Machine;
use crate::allocate::SPILL_UNIT;
use crate::convention::{R11, RAX, RSP};
use crate::opcode::Opcode::*;
use crate::program::{GENERAL, Op, Program, VECTOR};

const ALIGNMENT: usize = 64;
/// The stack grows by guard pages of this size, so none may be skipped.
const PAGE: usize = 4096;

pub struct Frame {
    pushed: Vec<u8>,
    saved_vectors: Vec<u8>,
    spills: usize,
    saved: usize,
    pub link: usize,
    pub slots: usize,
    /// None if the function needs no more than its pushes.
    bytes: Option<usize>,
}

impl Frame {
    pub fn new(program: &Program, allocation: &Output, machine: Machine) -> Self {
        let moved = allocation.edits.iter().map(|&(_, Edit::Move { to, .. })| to);
        let mut used = regalloc2::PRegSet::empty();
        allocation
            .allocs
            .iter()
            .copied()
            .chain(moved)
            .filter_map(Allocation::as_reg)
            .for_each(|reg| used.add(reg));
        let [pushed, saved_vectors]: [Vec<u8>; 2] = [GENERAL, VECTOR].map(|class| {
            let numbers =
                used.into_iter().filter(|reg| reg.class() == class).map(|reg| reg.hw_enc() as u8);
            numbers.filter(|&number| machine.convention.keeps(class, number)).collect()
        });
        let spills = program.outgoing_bytes.next_multiple_of(ALIGNMENT);
        let saved = spills + (allocation.num_spillslots * SPILL_UNIT).next_multiple_of(16);
        let link = saved + 16 * saved_vectors.len();
        let slots = (link + 8).next_multiple_of(ALIGNMENT);
        let calls = program.insts().any(|inst| matches!(inst.op, Op::Call { .. }));
        let needed = calls || program.reads_caller || link + program.slot_bytes > 0;
        let bytes = needed.then(|| slots + program.slot_bytes.next_multiple_of(ALIGNMENT));
        Self { pushed, saved_vectors, spills, saved, link, slots, bytes }
    }

    pub fn spill(&self, slot: SpillSlot) -> Operand {
        Operand::at(RSP, (self.spills + slot.index() * SPILL_UNIT) as i32)
    }

    /// The bytes of the return address and the pushes.
    fn pushed_bytes(&self) -> i32 {
        8 * (self.pushed.len() as i32 + 1)
    }

    fn saved_vectors(&self) -> impl Iterator<Item = (Operand, Operand)> {
        let places = (self.saved..).step_by(16).map(|offset| Operand::at(RSP, offset as i32));
        self.saved_vectors.iter().map(|&number| Operand::Register(number)).zip(places)
    }

    /// Neither convention passes an argument in rax or r11.
    pub fn enter(&self, a: &mut Assembler) {
        let [rax, rsp, r11] = [RAX, RSP, R11].map(Operand::Register);
        self.pushed.iter().for_each(|&number| a.op(Push, 8, &[Operand::Register(number)]));
        let Some(bytes) = self.bytes else { return };
        a.op(Lea, 8, &[rax, Operand::at(RSP, self.pushed_bytes())]);
        a.op_immediate(AndImm, 8, &[rsp], -(ALIGNMENT as i64));
        if bytes + 2 * ALIGNMENT > PAGE {
            a.op_immediate(MovImm, 4, &[r11], (bytes / PAGE + 1) as i64);
            let again = a.position;
            // A read, since the alignment may have left the pointer at the last push.
            a.op(Cmp, 8, &[rax, Operand::at(RSP, 0)]);
            a.op_immediate(SubImm, 8, &[rsp], PAGE as i64);
            a.op_immediate(SubImm, 4, &[r11], 1);
            a.raw(
                Instruction::with_branch(Code::Jne_rel8_64, again as u64).unwrap_or_default(),
                None,
            );
            a.op(Cmp, 8, &[rax, Operand::at(RSP, 0)]);
        } else {
            a.op_immediate(SubImm, 8, &[rsp], bytes as i64);
        }
        a.op(MovStore, 8, &[Operand::at(RSP, self.link as i32), rax]);
        self.saved_vectors()
            .for_each(|(register, place)| a.op(VmovupsStore, 16, &[place, register]));
    }

    pub fn leave(&self, a: &mut Assembler) {
        // Without this, the caller's SSE instructions would wait on the upper halves.
        a.op(Vzeroupper, 8, &[]);
        if self.bytes.is_some() {
            self.saved_vectors()
                .for_each(|(register, place)| a.op(Vmovups, 16, &[register, place]));
            a.op(Mov, 8, &[Operand::Register(R11), Operand::at(RSP, self.link as i32)]);
            a.op(Lea, 8, &[Operand::Register(RSP), Operand::at(R11, -self.pushed_bytes())]);
        }
        self.pushed.iter().rev().for_each(|&number| a.op(Pop, 8, &[Operand::Register(number)]));
        a.op(Ret, 8, &[]);
    }
}
