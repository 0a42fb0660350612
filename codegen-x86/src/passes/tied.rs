//! Makes an instruction that overwrites a source overwrite one that is no longer needed, where it
//! has the choice. Otherwise the allocator must copy that source first.

use super::lifetimes::Lifetimes;
use crate::opcode::{COMMUTES, Opcode, TIED};
use crate::program::{Inst, Op, Program, Reg};

pub fn choose_tied(program: &mut Program) {
    let mut lifetimes = Lifetimes::of(program);
    for (number, block) in program.blocks.iter_mut().enumerate() {
        lifetimes.start_walk();
        for inst in block.insts.iter_mut().rev() {
            if inst.has(TIED) && lifetimes.is_live(inst.sources[0], number) {
                retie(inst, |reg| !lifetimes.is_live(reg, number));
            }
            inst.for_each_use(|reg| lifetimes.note_use(reg));
        }
    }
}

fn retie(inst: &mut Inst, dies: impl Fn(Reg) -> bool) {
    let Some(other) = (1..inst.sources.len()).find(|&at| dies(inst.sources[at])) else { return };
    match inst.opcode().and_then(Opcode::fused_forms) {
        Some([factor_first, _, addend_first]) => {
            inst.sources.swap(1, other);
            inst.sources.swap(0, 1);
            if inst.op == Op::Plain(addend_first) {
                inst.op = Op::Plain(factor_first);
            }
        }
        None if inst.has(COMMUTES) && inst.sources.len() == 2 && inst.memory.is_none() => {
            inst.sources.swap(0, 1);
        }
        None => {}
    }
}
