//! Makes a load that has one use a memory operand of that use, if no store or call lies between.

use crate::Machine;
use crate::opcode::{COMMUTES, COPIES, FOLDS, Opcode};
use crate::program::{Address, Inst, Op, Program};

/// The positions of the sources of `inst` that could be in memory, the best first.
pub fn foldable(inst: &Inst) -> impl Iterator<Item = usize> + use<> {
    let count = match inst.opcode() {
        Some(opcode) if opcode.has(FOLDS) && inst.memory.is_none() => {
            1 + usize::from(opcode.has(COMMUTES)) + usize::from(opcode.fused_forms().is_some())
        }
        _ => 0,
    };
    (0..inst.sources.len()).rev().take(count)
}

/// Replaces a source that is [`foldable`] by memory.
pub fn fold(inst: &mut Inst, position: usize, address: Address, broadcast: bool) {
    inst.sources.remove(position);
    if let (0, Some([_, addend_last, _])) = (position, inst.opcode().and_then(Opcode::fused_forms))
    {
        inst.op = Op::Plain(addend_last);
    }
    (inst.memory, inst.broadcast) = (Some(address), broadcast);
}

/// The bytes of the element that `inst` can repeat from memory, or 0.
pub fn broadcast_bytes(opcode: Opcode, width: u8, machine: Machine) -> usize {
    if machine.has_avx512() && opcode.encodings()[1] { opcode.memory_bytes(width, true) } else { 0 }
}

/// Whether `user` can take the place of `load`, and if so whether by a broadcast.
fn absorbs(user: &Inst, load: &Inst, machine: Machine) -> Option<bool> {
    let (opcode, loading) = (user.opcode()?, load.opcode()?);
    let broadcast = !loading.has(COPIES);
    let bytes = match broadcast {
        true => broadcast_bytes(opcode, user.width, machine),
        false => opcode.memory_bytes(user.width, false),
    };
    (bytes == loading.memory_bytes(load.width, false)).then_some(broadcast)
}

pub fn fold_loads(program: &mut Program, machine: Machine) {
    let mut uses = vec![0_u32; program.register_count()];
    program.insts().for_each(|inst| inst.for_each_use(|reg| uses[reg.vreg()] += 1));
    // For each load with one use: its position, and the run between barriers that it is in.
    let mut loads = vec![(0, 0); uses.len()];
    let mut run = 1;
    for block in &mut program.blocks {
        for at in 0..block.insts.len() {
            let (earlier, [inst, ..]) = block.insts.split_at_mut(at) else { continue };
            let found = foldable(inst).find_map(|position| {
                let source = inst.sources[position];
                let load = Some(loads[source.vreg()]).filter(|load| load.1 == run)?.0;
                Some((
                    position,
                    source,
                    earlier[load].memory?,
                    absorbs(inst, &earlier[load], machine)?,
                ))
            });
            if let Some((position, source, address, broadcast)) = found {
                fold(inst, position, address, broadcast);
                uses[source.vreg()] = 0;
            }
            let repeats =
                matches!(inst.opcode(), Some(Opcode::Vbroadcastss | Opcode::Vpbroadcastq));
            let only_loads =
                inst.memory.is_some() && inst.mask.is_none() && (repeats || inst.has(COPIES));
            match inst.result {
                _ if inst.is_barrier() => run += 1,
                Some(result) if only_loads && uses[result.vreg()] == 1 => {
                    loads[result.vreg()] = (at, run)
                }
                _ => {}
            }
        }
        block
            .insts
            .retain(|inst| inst.has_effect() || inst.result.is_some_and(|it| uses[it.vreg()] > 0));
    }
}
