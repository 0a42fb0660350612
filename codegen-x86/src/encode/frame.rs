//! The stack frame, and the code that makes it and takes it down.
//!
//! After the pushed registers, the stack pointer is aligned to 64 bytes. From it upwards lie the
//! arguments of calls, the spills, the caller's stack pointer, and the slots. So System V spends no
//! register on a frame pointer. Windows must, and saves its vector registers where that points.

use iced_x86::{Code, Instruction};
use regalloc2::{Allocation, Edit, Output, SpillSlot};

use super::assembler::{Assembler, Operand};
use crate::allocate::SPILL_UNIT;
use crate::convention::{R11, RAX, RBP, RSP};
use crate::opcode::Opcode::*;
use crate::program::{GENERAL, Op, Program, VECTOR};
use crate::{FrameStep, Machine};

const ALIGNMENT: usize = 64;
/// The stack grows by guard pages of this size, so none may be skipped.
const PAGE: usize = 4096;

pub struct Frame {
    pushed: Vec<u8>,
    saved_vectors: Vec<u8>,
    spills: usize,
    has_pointer: bool,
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
        let [mut pushed, saved_vectors]: [Vec<u8>; 2] = [GENERAL, VECTOR].map(|class| {
            let numbers =
                used.into_iter().filter(|reg| reg.class() == class).map(|reg| reg.hw_enc() as u8);
            numbers.filter(|&number| machine.convention.keeps(class, number)).collect()
        });
        let spills = program.outgoing_bytes.next_multiple_of(ALIGNMENT);
        let link = spills + (allocation.num_spillslots * SPILL_UNIT).next_multiple_of(16);
        let slots = (link + 8).next_multiple_of(ALIGNMENT);
        let calls = program.insts().any(|inst| matches!(inst.op, Op::Call { .. }));
        let saves = !saved_vectors.is_empty();
        let needed = calls || saves || program.reads_caller || link + program.slot_bytes > 0;
        let has_pointer = needed && machine.convention.has_frame_pointer();
        pushed.extend(has_pointer.then_some(RBP));
        let bytes = needed.then(|| slots + program.slot_bytes.next_multiple_of(ALIGNMENT));
        Self { pushed, saved_vectors, spills, has_pointer, link, slots, bytes }
    }

    pub fn spill(&self, slot: SpillSlot) -> Operand {
        Operand::at(RSP, (self.spills + slot.index() * SPILL_UNIT) as i32)
    }

    /// The bytes of the return address and the pushes.
    fn pushed_bytes(&self) -> i32 {
        8 * (self.pushed.len() as i32 + 1)
    }

    /// The bytes between the frame pointer and the pushes. They make it a multiple of 16.
    fn saved_bytes(&self) -> i32 {
        16 * self.saved_vectors.len() as i32 + self.pushed_bytes() % 16
    }

    /// Neither convention passes an argument in rax or r11.
    pub fn enter(&self, a: &mut Assembler) -> Vec<(usize, FrameStep)> {
        let [rax, rbp, rsp, r11] = [RAX, RBP, RSP, R11].map(Operand::Register);
        let mut steps = Vec::new();
        for &register in &self.pushed {
            a.op(Push, 8, &[Operand::Register(register)]);
            steps.push((a.position, FrameStep::Pushed { register }));
        }
        let Some(bytes) = self.bytes else { return steps };
        a.op(Lea, 8, &[rax, Operand::at(RSP, self.pushed_bytes())]);
        steps.push((a.position, FrameStep::CallerAt { register: RAX, offset: 0 }));
        if self.has_pointer {
            a.op_immediate(SubImm, 8, &[rsp], self.saved_bytes().into());
            steps.push((a.position, FrameStep::Allocated { bytes: self.saved_bytes() }));
            a.op(Mov, 8, &[rbp, rsp]);
            steps.push((a.position, FrameStep::FramePointerSet));
            for (&register, offset) in self.saved_vectors.iter().zip((0..).step_by(16)) {
                a.op(VmovupsStore, 16, &[Operand::at(RBP, offset), Operand::Register(register)]);
                steps.push((a.position, FrameStep::VectorSaved { register, offset }));
            }
        }
        a.op_immediate(AndImm, 8, &[rsp], -(ALIGNMENT as i64));
        if bytes + 2 * ALIGNMENT + self.saved_bytes() as usize > PAGE {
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
        steps.push((a.position, FrameStep::CallerStoredAt { offset: self.link as i32 }));
        steps
    }

    pub fn leave(&self, a: &mut Assembler) -> Vec<(usize, FrameStep)> {
        let mut steps = vec![(a.position, FrameStep::EpilogueStarted)];
        // Without this, the caller's SSE instructions would wait on the upper halves.
        a.op(Vzeroupper, 8, &[]);
        if self.has_pointer {
            for (&register, offset) in self.saved_vectors.iter().zip((0..).step_by(16)) {
                a.op(Vmovups, 16, &[Operand::Register(register), Operand::at(RBP, offset)]);
            }
            a.op(Lea, 8, &[Operand::Register(RSP), Operand::at(RBP, self.saved_bytes())]);
        } else if self.bytes.is_some() {
            a.op(Mov, 8, &[Operand::Register(R11), Operand::at(RSP, self.link as i32)]);
            a.op(Lea, 8, &[Operand::Register(RSP), Operand::at(R11, -self.pushed_bytes())]);
        }
        let mut offset = self.pushed_bytes();
        steps.push((a.position, FrameStep::CallerAt { register: RSP, offset }));
        for &register in self.pushed.iter().rev() {
            a.op(Pop, 8, &[Operand::Register(register)]);
            offset -= 8;
            steps.push((a.position, FrameStep::CallerAt { register: RSP, offset }));
        }
        a.op(Ret, 8, &[]);
        steps.push((a.position, FrameStep::EpilogueEnded));
        steps
    }
}
