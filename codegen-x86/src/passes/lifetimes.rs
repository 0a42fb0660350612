//! How long values live, and how many registers a block needs, as the passes' heuristics ask.
//!
//! A value is taken to live through every block from its first to its last. That overstates it for
//! the arms of a branch, so nothing that decides a result may rest on it.

use crate::program::{Inst, Program, Reg};

/// A number for each class of registers.
pub type Counts = [usize; 3];

pub struct Lifetimes {
    /// For each register that is no constant, the first and the last block that need it.
    spans: Vec<Option<(Reg, usize, usize)>>,
    /// For each block, the values that outlive it.
    outliving: Vec<Counts>,
    /// For each register, the latest walk that has seen a use of it.
    seen: Vec<u32>,
    walk: u32,
}

impl Lifetimes {
    pub fn of(program: &Program) -> Self {
        let mut spans: Vec<Option<(Reg, usize, usize)>> = vec![None; program.register_count()];
        program.parameters.iter().for_each(|&(reg, _)| spans[reg.vreg()] = Some((reg, 0, 0)));
        for (number, block) in program.blocks.iter().enumerate() {
            block
                .parameters
                .iter()
                .for_each(|&reg| spans[reg.vreg()] = Some((reg, number, number)));
            for inst in &block.insts {
                inst.for_each_use(|reg| {
                    let Some((_, first, last)) = &mut spans[reg.vreg()] else { return };
                    *last = number.max(*last);
                    // A loop needs what comes from outside it until it ends.
                    let mut within = block.within.map(|it| program.loops[it]);
                    while let Some(own) = within.filter(|own| own.header > *first) {
                        *last = own.last.max(*last);
                        within = own.parent.map(|it| program.loops[it]);
                    }
                });
                if let Some(reg) = inst.result {
                    spans[reg.vreg()] = Some((reg, number, number));
                }
            }
        }
        let mut changes = vec![[0_isize; 3]; program.blocks.len()];
        for &(reg, first, last) in spans.iter().flatten() {
            changes[first][reg.class() as usize] += 1;
            changes[last][reg.class() as usize] -= 1;
        }
        let outliving = changes.iter().scan([0_usize; 3], |counts, change| {
            *counts = [0, 1, 2].map(|class| counts[class].wrapping_add_signed(change[class]));
            Some(*counts)
        });
        Self { outliving: outliving.collect(), seen: vec![0; spans.len()], spans, walk: 0 }
    }

    pub fn outlives(&self, reg: Reg, block: usize) -> bool {
        self.spans[reg.vreg()].is_some_and(|(.., last)| last > block)
    }

    pub fn starts_before(&self, reg: Reg, block: usize) -> bool {
        self.spans[reg.vreg()].is_some_and(|(_, first, _)| first < block)
    }

    /// Starts a walk from the end of a block to its start.
    pub fn start_walk(&mut self) {
        self.walk += 1;
    }

    /// Whether `reg` is needed after the point that the walk has reached.
    pub fn is_live(&self, reg: Reg, block: usize) -> bool {
        self.outlives(reg, block) || self.seen[reg.vreg()] == self.walk
    }

    pub fn note_use(&mut self, reg: Reg) {
        self.seen[reg.vreg()] = self.walk;
    }

    /// The most values that live at once, if `block` runs its instructions in this order.
    pub fn pressure<'a>(
        &mut self,
        block: usize,
        order: impl DoubleEndedIterator<Item = &'a Inst>,
    ) -> Counts {
        let (mut live, mut most) = (self.outliving[block], self.outliving[block]);
        self.start_walk();
        for inst in order.rev() {
            if let Some(result) = inst.result.filter(|&result| self.is_live(result, block)) {
                live[result.class() as usize] -= 1;
            }
            inst.for_each_use(|reg| {
                if self.spans[reg.vreg()].is_some() && !self.is_live(reg, block) {
                    let class = reg.class() as usize;
                    live[class] += 1;
                    most[class] = most[class].max(live[class]);
                    self.note_use(reg);
                }
            });
        }
        most
    }

    pub fn outliving(&self, block: usize) -> Counts {
        self.outliving[block]
    }
}
