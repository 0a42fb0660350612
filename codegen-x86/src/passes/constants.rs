//! Decides where each use of a constant finds it.
//!
//! An innermost loop keeps vector constants in the registers that it has to spare. Any other use is
//! a memory operand if it can be, and else makes the constant just before, so none is ever spilled.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::fold::{broadcast_bytes, fold, foldable};
use super::lifetimes::Lifetimes;
use crate::Machine;
use crate::opcode::{Opcode, TIED};
use crate::program::{Address, Base, Constant, Inst, Loop, Op, Program, Reg, VECTOR};

/// A constant that was just made serves again within so many instructions.
const REUSED_WITHIN: usize = 2;

type Bytes = SmallVec<[u8; 64]>;

struct Placer<'a> {
    program: &'a mut Program,
    machine: Machine,
    entries: FxHashMap<Bytes, u32>,
}

pub fn place_constants(program: &mut Program, machine: Machine) {
    let mut lifetimes = Lifetimes::of(program);
    let innermost = program.loops.iter().filter(|own| own.innermost);
    let kept: Vec<_> =
        innermost.map(|&own| (own, worth_keeping(program, own, &mut lifetimes, machine))).collect();
    let mut placer = Placer { program, machine, entries: FxHashMap::default() };
    kept.into_iter().for_each(|(own, constants)| placer.hoist(own, &constants));
    (0..placer.program.blocks.len()).for_each(|block| placer.place(block));
}

/// The constants that a loop should keep in registers: first those that a use cannot read from
/// memory, and then those with the most uses.
fn worth_keeping(
    program: &Program,
    own: Loop,
    lifetimes: &mut Lifetimes,
    machine: Machine,
) -> Vec<Reg> {
    // Each constant, its uses that need a register, and all of its uses.
    let mut found: Vec<(Reg, usize, usize)> = Vec::new();
    let (mut positions, mut needed) = (FxHashMap::default(), 0);
    for (block, number) in program.blocks[own.header..=own.last].iter().zip(own.header..) {
        if block.cold {
            continue;
        }
        needed = needed.max(lifetimes.pressure(number, block.insts.iter())[VECTOR as usize]);
        for inst in block.insts.iter().filter(|inst| inst.op != Op::Jump) {
            if let Op::Call { .. } = inst.op {
                return Vec::new();
            }
            let folded = folded_source(program, inst).map(|position| inst.sources[position]);
            for &reg in inst.sources.iter().filter(|&&reg| is_vector_constant(program, reg)) {
                let position = *positions.entry(reg).or_insert(found.len());
                found.resize(found.len().max(position + 1), (reg, 0, 0));
                found[position].1 += usize::from(Some(reg) != folded);
                found[position].2 += 1;
            }
        }
    }
    found.retain(|&(_, unfolded, uses)| unfolded > 0 || uses > 1);
    found.sort_by_key(|&(_, unfolded, uses)| Reverse((unfolded, uses)));
    // One register is left for the allocator to work with.
    found.truncate(machine.isa.registers().saturating_sub(needed + 1));
    found.into_iter().map(|(reg, ..)| reg).collect()
}

fn is_vector_constant(program: &Program, reg: Reg) -> bool {
    reg.class() == VECTOR && program.constant(reg).is_some()
}

/// The position of the constant that `inst` can read from memory.
fn folded_source(program: &Program, inst: &Inst) -> Option<usize> {
    foldable(inst).find(|&position| is_vector_constant(program, inst.sources[position]))
}

/// The first `count` bytes of a vector constant.
fn bytes_of(constant: Constant, count: usize) -> Bytes {
    match constant {
        Constant::Words { words, .. } => {
            words.iter().flat_map(|it| it.to_le_bytes()).take(count).collect()
        }
        Constant::Repeated { bits, .. } => {
            bits.to_le_bytes().into_iter().cycle().take(count).collect()
        }
        Constant::Mask(bits) => Bytes::from_slice(&bits.to_le_bytes()),
        Constant::Integer(_) | Constant::Slot(_) => Bytes::new(),
    }
}

/// Whether the constant is its first 4 or 8 bytes, over and over.
fn repeats(constant: Constant, bytes: usize) -> bool {
    matches!(constant, Constant::Repeated { bits, .. } if bytes == 8 || bytes == 4 && bits == bits.rotate_left(32))
}

impl Placer<'_> {
    fn pooled(&mut self, constant: Constant, count: usize) -> Address {
        let entry = self.entries.entry(bytes_of(constant, count)).or_insert_with_key(|bytes| {
            self.program.pool.push(bytes.clone());
            self.program.pool.len() as u32 - 1
        });
        Address::at(Base::Pool(*entry), 0)
    }

    /// The instruction that makes a constant in a new register, and that register.
    fn make(&mut self, reg: Reg, constant: Constant) -> (Inst, Reg) {
        let mut load =
            |opcode, width, count| Inst::plain(opcode, width, &[]).at(self.pooled(constant, count));
        let inst = match constant {
            Constant::Integer(value) => Inst::new(Op::Integer(value), 8, &[]),
            Constant::Slot(offset) => {
                Inst::plain(Opcode::Lea, 8, &[]).at(Address::at(Base::Slots, offset))
            }
            Constant::Repeated { bits: 0, width } => Inst::new(Op::Zero, width, &[]),
            Constant::Repeated { width, .. } if repeats(constant, 4) => {
                load(Opcode::Vbroadcastss, width, 4)
            }
            Constant::Repeated { width, .. } => load(Opcode::Vpbroadcastq, width, 8),
            Constant::Words { width, .. } => load(Opcode::Vmovups, width, width.into()),
            Constant::Mask(_) => load(Opcode::Kmovw, 16, 2),
        };
        let result = self.program.fresh(reg.class());
        (Inst { result: Some(result), ..inst }, result)
    }

    fn hoist(&mut self, own: Loop, constants: &[Reg]) {
        let mut made = FxHashMap::default();
        for &reg in constants {
            let Some(&constant) = self.program.constant(reg) else { continue };
            let (inst, result) = self.make(reg, constant);
            let preheader = &mut self.program.blocks[own.header - 1].insts;
            preheader.insert(preheader.len() - 1, inst);
            made.insert(reg, result);
        }
        let blocks = self.program.blocks[own.header..=own.last].iter_mut();
        let insts = blocks.flat_map(|block| &mut block.insts).filter(|inst| inst.op != Op::Jump);
        for source in insts.flat_map(|inst| &mut inst.sources) {
            *source = made.get(source).copied().unwrap_or(*source);
        }
    }

    fn place(&mut self, block: usize) {
        let before = std::mem::take(&mut self.program.blocks[block].insts);
        let mut after = Vec::with_capacity(before.len() + before.len() / 4);
        // The latest constant that was made: it, its register, and the position of its last use.
        let mut recent: Option<(Reg, Reg, usize)> = None;
        for (at, mut inst) in before.into_iter().enumerate() {
            if let Some(position) = folded_source(self.program, &inst)
                && let Some(&constant) = self.program.constant(inst.sources[position])
                && let Some(opcode) = inst.opcode()
            {
                let element = broadcast_bytes(opcode, inst.width, self.machine);
                let broadcast = repeats(constant, element);
                let count =
                    if broadcast { element } else { opcode.memory_bytes(inst.width, false) };
                fold(&mut inst, position, self.pooled(constant, count), broadcast);
            }
            // Whatever overwrites a register or passes it on gets one of its own.
            let shares = inst.opcode().is_some() && !inst.has(TIED);
            inst.for_each_use_mut(|reg| {
                let Some(&constant) = self.program.constant(*reg) else { return };
                let made = match recent {
                    Some((own, made, last))
                        if shares && own == *reg && at <= last + REUSED_WITHIN =>
                    {
                        made
                    }
                    _ => {
                        let (inst, made) = self.make(*reg, constant);
                        after.push(inst);
                        made
                    }
                };
                (recent, *reg) = (shares.then_some((*reg, made, at)), made);
            });
            after.push(inst);
        }
        self.program.blocks[block].insts = after;
    }
}
