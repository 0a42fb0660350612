//! Walking a group of trees side by side, with no branch on a row's values.
//!
//! ```text
//! for row in block: its keys
//! for group in groups:
//!     for row in block:
//!         at[tree] = the roots
//!         for each level, or until all are leaves:
//!             at[tree] = at[tree].next + (keys[row][at[tree].slot] > at[tree].threshold)
//!         totals[row] += the votes of at[tree], tree by tree
//! ```

use tensorkiln_ir::kernel::{Access, BinaryOp, Builder, CompareOp, Conversion, Lane, Type, Var};
use tensorkiln_ir::{DType, Dim};

use super::tables::{Plan, Votes};
use super::{Block, ForestKernel, keys};
use crate::emit::convert::register;
use crate::emit::{ControlFlow, KernelEmitter, Range};

/// The trees that are walked at once: enough to hide the latency of a step, and few enough for
/// the general registers.
pub const GROUP: usize = 8;

/// A group is its roots, the levels to walk without asking, and whether there may be more.
pub const GROUP_WORDS: usize = GROUP + 2;

/// Set in the target of a vote that is not its leaf's last.
pub const MORE_VOTES: u32 = 1 << 31;

/// A node. The two children of a split are numbered one after the other. A record is at eight
/// times its number, in pieces of eight bytes that alternate with those of its sibling.
pub struct Record {
    pub threshold: i64,
    /// 0 for a leaf.
    pub slot: u32,
    /// Its first child. A leaf is its own, and no key is above its threshold.
    pub next: u32,
    /// Where a leaf's votes are.
    pub votes: u32,
}

impl Record {
    const NEXT: i32 = 16;
    const VOTES: i32 = 20;

    fn slot_offset(dtype: DType) -> i32 {
        if dtype == DType::F32 { 4 } else { 32 }
    }

    pub fn pair_words(dtype: DType) -> usize {
        if dtype == DType::F32 { 8 } else { 12 }
    }

    /// Makes room for two records, and gives the number of the first.
    pub fn add_pair(dtype: DType, words: &mut Vec<u32>) -> u32 {
        let start = words.len();
        words.resize(start + Self::pair_words(dtype), 0);
        (start / 2) as u32
    }

    pub fn write(&self, dtype: DType, at: u32, words: &mut [u32]) {
        let own = &mut words[2 * at as usize..];
        // The high half of an `f32` threshold is then replaced by the slot.
        own[..2].copy_from_slice(&[self.threshold as u32, (self.threshold >> 32) as u32]);
        own[Self::slot_offset(dtype) as usize / 4] = self.slot;
        own[Self::NEXT as usize / 4] = self.next;
        own[Self::VOTES as usize / 4] = self.votes;
    }
}

/// The `u32` at `offset` from `address`, as an `i64`.
fn word(b: &mut Builder, address: Var, offset: i32) -> Var {
    let word = b.load(Type::I32, Access::at(address, offset));
    b.convert(Conversion::Unsigned, word, Lane::I64)
}

/// The child that a row goes to from the record `at`, and that record's slot.
fn step(b: &mut Builder, dtype: DType, (records, keys): (Var, Var), at: Var) -> (Var, Var) {
    let (record, ty) = (b.step(records, at, 8), keys::lane(dtype).by(1));
    let slot = word(b, record, Record::slot_offset(dtype));
    let key = Access::at(b.step(keys, slot, dtype.size() as i64), 0);
    let (key, threshold) = (b.load(ty, key), b.load(ty, Access::at(record, 0)));
    let is_above = keys::is_above(b, key, threshold);
    let next = word(b, record, Record::NEXT);
    (b.add(next, is_above), slot)
}

/// Adds the votes for `block` to its totals. `scratch` has room for its keys.
pub fn vote(e: &mut KernelEmitter, kernel: &ForestKernel, block: &Block, scratch: Var) {
    let (plan, size) = (&kernel.plan, kernel.plan.dtype.size());
    let keys_of_row =
        |e: &mut KernelEmitter| e.at(scratch, block.rows.position() * plan.key_slots() * size);
    e.each(&block.rows, |e| {
        let (from, to) = (e.address(&kernel.x), keys_of_row(e));
        store_keys(e, plan, from, to);
    });
    let [records, groups] = [0, 1].map(|table| e.start(kernel.tables[table]));
    e.for_loop(block.groups.clone(), 1, (), |e, group, ()| {
        let group = e.b.step(groups, group, 4 * GROUP_WORDS as i64);
        e.each(&block.rows, |e| {
            let (tables, b) = ((records, keys_of_row(e)), &mut e.b);
            let [roots @ .., levels, is_deep]: [Var; GROUP_WORDS] =
                std::array::from_fn(|at| word(b, group, 4 * at as i32));
            let zero = b.int(0);
            let mut at = b.for_loop(zero..levels, 1, roots, |b, _, at| {
                at.map(|at| step(b, plan.dtype, tables, at).0)
            });
            if plan.has_deep_trees {
                let is_deep = b.compare_to(CompareOp::Ne, is_deep, 0);
                at = b.while_loop(is_deep, at, |b, at| {
                    let mut slots = zero;
                    let next = at.map(|at| {
                        let (next, slot) = step(b, plan.dtype, tables, at);
                        slots = b.or(slots, slot);
                        next
                    });
                    (b.compare_to(CompareOp::Ne, slots, 0), next)
                });
            }
            let leaves = at.map(|at| {
                let record = b.step(records, at, 8);
                word(b, record, Record::VOTES)
            });
            let totals = e.at(block.totals, block.rows.position() * plan.padded_targets() * size);
            add_votes(e, kernel, leaves, totals);
        });
    });
}

/// Stores the keys of the row at `from`.
pub fn store_keys(e: &mut KernelEmitter, plan: &Plan, from: Var, to: Var) {
    let (dtype, columns) = (plan.dtype, Range::whole(&e.fresh(plan.columns)));
    let spare = e.b.constant(keys::lane(dtype).by(1), 0);
    e.b.store(Access::at(to, 0), spare);
    e.vectors(&columns, e.target.lanes, None, |e, vector, _| {
        let from = plan.part_of(e, vector, from);
        let x = e.b.load(register(dtype).by(vector.width), from);
        let starts = (1..plan.key_slots()).step_by(plan.columns);
        for (keys, start) in keys::of(&mut e.b, dtype, x).into_iter().zip(starts) {
            let start = e.at(to, Dim::from(start * dtype.size()));
            let to = plan.part_of(e, vector, start);
            e.b.store(to, keys);
        }
        None
    });
}

fn add_votes(e: &mut KernelEmitter, kernel: &ForestKernel, leaves: [Var; GROUP], totals: Var) {
    let (plan, weights) = (&kernel.plan, e.start(kernel.tables[2]));
    let (size, lane) = (plan.dtype.size() as i64, register(plan.dtype));
    // Combines the `lanes` weights at each of `sources` into those at `to`.
    let combine = |e: &mut KernelEmitter, lanes: usize, to: Var, sources: &[Var]| {
        let before = e.b.load(lane.by(lanes), Access::at(to, 0));
        let after = sources.iter().fold(before, |total, &from| {
            let weight = e.b.load(lane.by(lanes), Access::at(from, 0));
            e.binary(plan.reduction.binary(), plan.dtype, total, weight)
        });
        e.b.store(Access::at(to, 0), after);
    };
    if plan.votes == Votes::Dense {
        let width = plan.padded_targets();
        let lanes = [16, 8, 4].into_iter().find(|&it| it <= e.target.lanes && width % it == 0);
        let (rows, lanes) =
            (leaves.map(|it| e.b.step(weights, it, width as i64 * size)), lanes.unwrap_or(1));
        return e.repeat(width / lanes, |e, vector| {
            let offset = vector * lanes * size;
            let (to, sources) = (e.at(totals, &offset), rows.map(|row| e.at(row, &offset)));
            combine(e, lanes, to, &sources);
        });
    }
    let targets = e.start(kernel.tables[3]);
    // Adds one vote, and says whether its leaf has more.
    let add = |e: &mut KernelEmitter, vote: Var| {
        let marked = e.b.step(targets, vote, 4);
        let marked = word(&mut e.b, marked, 0);
        let target = e.b.immediate(BinaryOp::And, marked, (!MORE_VOTES).into());
        let (to, from) = (e.b.step(totals, target, size), e.b.step(weights, vote, size));
        combine(e, 1, to, &[from]);
        e.b.compare(CompareOp::Ne, marked, target)
    };
    for first in leaves {
        if plan.votes == Votes::Single {
            add(e, first);
        } else {
            let always = e.b.constant(Lane::Mask.by(1), 1);
            e.while_loop(always, first, |e, vote| (add(e, vote), e.b.plus(vote, 1)));
        }
    }
}
