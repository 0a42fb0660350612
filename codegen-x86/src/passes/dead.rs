//! Drops the instructions and block parameters that no effect depends on.

use crate::program::{Op, Program, Reg};

#[derive(Clone, Copy)]
enum Definition {
    None,
    /// A block, and a position among its instructions.
    Inst(u32, u32),
    Parameter(u32, u32),
}

pub fn drop_dead(program: &mut Program) {
    let mut definitions = vec![Definition::None; program.register_count()];
    let mut predecessors = vec![smallvec::SmallVec::<[usize; 2]>::new(); program.blocks.len()];
    let mut pending: Vec<Reg> = Vec::new();
    for (block, number) in program.blocks.iter().zip(0..) {
        block.successors.iter().for_each(|&next| predecessors[next].push(number as usize));
        for (parameter, position) in block.parameters.iter().zip(0..) {
            definitions[parameter.vreg()] = Definition::Parameter(number, position);
        }
        for (inst, position) in block.insts.iter().zip(0..) {
            if let Some(result) = inst.result {
                definitions[result.vreg()] = Definition::Inst(number, position);
            }
            if inst.has_effect() && inst.op != Op::Jump {
                inst.for_each_use(|reg| pending.push(reg));
            }
        }
    }

    let mut live = vec![false; definitions.len()];
    while let Some(reg) = pending.pop() {
        if std::mem::replace(&mut live[reg.vreg()], true) {
            continue;
        }
        match definitions[reg.vreg()] {
            Definition::None => {}
            Definition::Inst(block, position) => {
                let inst = &program.blocks[block as usize].insts[position as usize];
                inst.for_each_use(|reg| pending.push(reg));
            }
            Definition::Parameter(block, position) => {
                let jumps = predecessors[block as usize].iter();
                let jumps = jumps.filter_map(|&from| program.blocks[from].insts.last());
                pending.extend(jumps.map(|jump| jump.sources[position as usize]));
            }
        }
    }

    for (number, predecessors) in predecessors.iter().enumerate() {
        let block = &mut program.blocks[number];
        block
            .insts
            .retain(|inst| inst.has_effect() || inst.result.is_some_and(|it| live[it.vreg()]));
        if block.parameters.iter().all(|parameter| live[parameter.vreg()]) {
            continue;
        }
        let before = block.parameters.clone();
        block.parameters.retain(|parameter| live[parameter.vreg()]);
        for &from in predecessors {
            let mut kept = before.iter().map(|parameter| live[parameter.vreg()]);
            if let Some(jump) = program.blocks[from].insts.last_mut() {
                jump.sources.retain(|_| kept.next() == Some(true));
            }
        }
    }
}
