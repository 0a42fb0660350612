//! Gives an innermost loop its own copies of the integers that it reads from far outside.
//!
//! The allocator weighs a value over its whole life, so where registers are short it may reload a
//! stride in each pass while an outer loop's value sits in a register. A copy lives only as long as
//! the loop, and so outweighs those.

use rustc_hash::FxHashMap;

use super::lifetimes::Lifetimes;
use crate::opcode::Opcode;
use crate::program::{GENERAL, Inst, Op, Program};

const GENERAL_REGISTERS: usize = 15;

pub fn copy_invariants(program: &mut Program) {
    let mut lifetimes = Lifetimes::of(program);
    for number in 0..program.loops.len() {
        let own = program.loops[number];
        let outer = own.parent.and_then(|parent| program.loops[parent].parent);
        // A loop with branches may read a value on few of its passes.
        let Some(outer) = outer.filter(|_| own.last == own.header + 1) else { continue };
        let mut insts = std::mem::take(&mut program.blocks[own.header].insts);
        let needed = lifetimes.pressure(own.header, insts.iter())[GENERAL as usize];
        let calls = insts.iter().any(|inst| matches!(inst.op, Op::Call { .. }));
        if needed > GENERAL_REGISTERS && !calls {
            let (mut copies, far) = (FxHashMap::default(), program.loops[outer].header);
            for inst in &mut insts {
                inst.for_each_use_mut(|reg| {
                    if reg.class() == GENERAL && lifetimes.starts_before(*reg, far) {
                        *reg = *copies.entry(*reg).or_insert_with(|| {
                            let (copy, original) = (program.fresh(GENERAL), [*reg]);
                            let inst = Inst {
                                result: Some(copy),
                                ..Inst::plain(Opcode::Mov, 8, &original)
                            };
                            let preheader = &mut program.blocks[own.header - 1].insts;
                            preheader.insert(preheader.len() - 1, inst);
                            copy
                        });
                    }
                });
            }
        }
        program.blocks[own.header].insts = insts;
    }
}
