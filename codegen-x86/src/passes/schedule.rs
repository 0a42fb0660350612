//! Orders the instructions of each block so that they need fewer registers.
//!
//! Selection takes the parts of a vector side by side, which hides latency best, so that order
//! stays wherever it fits. Otherwise each value is computed just before it is first needed. In a
//! block with long chains only loads and addresses wait so: there, spills cost less than latency.

use super::lifetimes::{Counts, Lifetimes};
use crate::Machine;
use crate::opcode::Opcode;
use crate::program::{GENERAL, Inst, MASK, Op, Program, Reg, VECTOR};

/// The general registers that a block may take for its own values. Others hold addresses and bounds.
const OWN_GENERAL: usize = 6;
const MASKS: usize = 7;
/// A processor looks far enough ahead to overlap chains of up to so many instructions by itself.
const SHORT_CHAIN: usize = 16;

pub fn schedule(program: &mut Program, machine: Machine) {
    let mut lifetimes = Lifetimes::of(program);
    let mut definitions = vec![(usize::MAX, 0); program.register_count()];
    for number in 0..program.blocks.len() {
        let block = &program.blocks[number];
        let is_latch = block.within.is_some_and(|own| program.loops[own].last == number + 1);
        let mut insts = std::mem::take(&mut program.blocks[number].insts);
        if is_latch {
            step_last(&mut insts, &mut lifetimes);
        }
        let mut room = [0; 3];
        room[GENERAL as usize] = lifetimes.outliving(number)[GENERAL as usize] + OWN_GENERAL;
        (room[VECTOR as usize], room[MASK as usize]) = (machine.isa.registers(), MASKS);
        let excess = |needed: Counts| -> usize {
            needed.iter().zip(room).map(|(needed, room)| needed.saturating_sub(room)).sum()
        };
        let before = excess(lifetimes.pressure(number, insts.iter()));
        if before > 0 {
            for (at, inst) in insts.iter().enumerate() {
                inst.result.into_iter().for_each(|reg| definitions[reg.vreg()] = (number, at));
            }
            let order = on_demand(&insts, number, &definitions, &lifetimes);
            if excess(lifetimes.pressure(number, order.iter().map(|&at| &insts[at]))) < before {
                insts = order.iter().map(|&at| insts[at].clone()).collect();
            }
        }
        program.blocks[number].insts = insts;
    }
}

/// Moves the additions that only the next pass of a loop needs to its end. Each can then overwrite
/// the pointer that it steps.
fn step_last(insts: &mut Vec<Inst>, lifetimes: &mut Lifetimes) {
    let Some(branch) = insts.pop() else { return };
    let mut steps = Vec::new();
    lifetimes.start_walk();
    for at in (0..insts.len()).rev() {
        let is_read = insts[at].result.is_none_or(|reg| lifetimes.is_live(reg, usize::MAX));
        if insts[at].op == Op::Plain(Opcode::Lea) && !is_read {
            steps.push(insts.remove(at));
        } else {
            insts[at].for_each_use(|reg| lifetimes.note_use(reg));
        }
    }
    insts.extend(steps.into_iter().rev().chain([branch]));
}

/// The positions of `insts` in depth-first order from each effect and each value that outlives the
/// block. Nothing moves up past an effect, and no load moves down past a barrier.
fn on_demand(
    insts: &[Inst],
    block: usize,
    definitions: &[(usize, usize)],
    lifetimes: &Lifetimes,
) -> Vec<usize> {
    let operands = |at: usize, visit: &mut dyn FnMut(usize)| {
        insts[at].for_each_use(|reg| match definitions[reg.vreg()] {
            (own, operand) if own == block => visit(operand),
            _ => {}
        });
    };
    let mut heights = vec![0; insts.len()];
    for at in 0..insts.len() {
        operands(at, &mut |operand| heights[at] = heights[at].max(heights[operand] + 1));
    }
    let has_long_chains = heights.iter().any(|&height| height > SHORT_CHAIN);
    let (mut order, mut placed) = (Vec::with_capacity(insts.len()), vec![false; insts.len()]);
    let (mut stack, mut loads) = (Vec::new(), Vec::new());
    // Places the operands of `root`, the longest chain first, and then `root` unless it must wait.
    let mut place = |root: usize, waits: bool| {
        stack.push(root);
        while let Some(&at) = stack.last() {
            let mut next: Option<usize> = None;
            operands(at, &mut |operand| {
                if !placed[operand] && next.is_none_or(|next| heights[operand] > heights[next]) {
                    next = Some(operand);
                }
            });
            match next {
                Some(operand) => stack.push(operand),
                None if stack.pop() == Some(root) && waits || placed[at] => {}
                None => {
                    placed[at] = true;
                    order.push(at);
                }
            }
        }
    };
    for (at, inst) in insts.iter().enumerate() {
        if inst.is_barrier() {
            place(at, true);
            loads.drain(..).for_each(|load| place(load, false));
        }
        let stays = |reg: Reg| {
            let computes =
                reg.class() != GENERAL && inst.sources.iter().any(|it| it.class() != GENERAL);
            lifetimes.outlives(reg, block) || has_long_chains && computes
        };
        if inst.has_effect() || inst.result.is_some_and(stays) {
            place(at, false);
        } else if inst.loads() {
            loads.push(at);
        }
    }
    order
}
