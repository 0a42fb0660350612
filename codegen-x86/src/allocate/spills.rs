//! Drops the spills and reloads that would copy a value to where it is already.
//!
//! The allocator stores a value again each time that it leaves a register, even in a loop that only
//! reads it. This follows, through the whole function, which slot each register is a copy of.

use regalloc2::{
    Allocation, Block, Edit, Function, OperandKind, Output, PReg, ProgPoint, SpillSlot,
};

/// For each register of each class, the slot that holds the same.
type Copies = [Option<SpillSlot>; 3 * 32];

fn position(reg: PReg) -> usize {
    32 * reg.class() as usize + reg.hw_enc()
}

/// Follows one move, and says whether it does anything.
fn follow(copies: &mut Copies, from: Allocation, to: Allocation) -> bool {
    match (from.as_reg().map(position), to.as_reg().map(position)) {
        (Some(from), Some(to)) => copies[to] = copies[from],
        (None, Some(reg)) => {
            return std::mem::replace(&mut copies[reg], from.as_stack()) != from.as_stack();
        }
        (Some(reg), None) if copies[reg] == to.as_stack() => return false,
        (source, None) => {
            copies.iter_mut().filter(|slot| **slot == to.as_stack()).for_each(|slot| *slot = None);
            source.into_iter().for_each(|reg| copies[reg] = to.as_stack());
        }
    }
    true
}

pub fn drop_redundant(function: &impl Function, output: &mut Output) {
    if output.num_spillslots == 0 {
        return;
    }
    // What holds on every way into each block that has been followed so far.
    let mut entries: Vec<Option<Copies>> = vec![None; function.num_blocks()];
    let (mut changed, mut needed) = (vec![false; entries.len()], vec![true; output.edits.len()]);
    (entries[0], changed[0]) = (Some([None; _]), true);
    let mut number = 0;
    while number < entries.len() {
        let Some(mut copies) = entries[number].filter(|_| std::mem::take(&mut changed[number]))
        else {
            number += 1;
            continue;
        };
        let (block, edits) = (Block::new(number), &output.edits);
        let insts = function.block_insns(block);
        let mut next = edits.partition_point(|(at, _)| *at < ProgPoint::before(insts.first()));
        for inst in insts.iter() {
            while let Some(&(_, Edit::Move { from, to })) =
                edits.get(next).filter(|(at, _)| *at <= ProgPoint::before(inst))
            {
                needed[next] = follow(&mut copies, from, to);
                next += 1;
            }
            let operands = function.inst_operands(inst).iter().zip(output.inst_allocs(inst));
            let results = operands.filter(|(operand, _)| operand.kind() == OperandKind::Def);
            let written =
                results.filter_map(|(_, place)| place.as_reg()).chain(function.inst_clobbers(inst));
            written.for_each(|reg| copies[position(reg)] = None);
        }
        for successor in function.block_succs(block).iter().map(|block| block.index()) {
            let before = entries[successor];
            let entry = entries[successor].get_or_insert(copies);
            entry
                .iter_mut()
                .zip(copies)
                .for_each(|(known, own)| *known = own.filter(|_| own == *known));
            if entries[successor] != before {
                // A loop is followed again if its way back shows less than was assumed.
                (changed[successor], number) = (true, number.min(successor));
            }
        }
    }
    let mut needed = needed.into_iter();
    output.edits.retain(|_| needed.next() == Some(true));
}
