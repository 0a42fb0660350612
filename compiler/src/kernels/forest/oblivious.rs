//! Trees that ask one question a level, as CatBoost's do. They need no walk, so rows go across lanes.
//!
//! ```text
//! for column: its keys, for all rows of the block
//! for target:
//!     for tree in groups:
//!         for level: leaf[row] = 2 * leaf[row] + (keys[level.slot][row] > level.threshold)
//!         totals[row] += leaves[tree][target][leaf[row]]
//! ```

use tensorkiln_ir::graph::{Forest, TreeNode};
use tensorkiln_ir::kernel::{Access, CompareOp, Conversion, Inst, Lane, Memory, Type, Var};
use tensorkiln_ir::{Array, Dim, Target};

use super::tables::{Plan, Votes, numbers};
use super::walk::{self, GROUP};
use super::{Block, ForestKernel, keys};
use crate::emit::convert::{literal, register};
use crate::emit::{ControlFlow, KernelEmitter};

/// The levels are written out in the code, and again for each target.
const MAX_DEPTH: usize = 16;
const MAX_TARGETS: usize = 16;

/// The keys of a block should stay in level 2 cache.
const MAX_KEY_SLOTS: usize = 2048;

/// The rows of a block.
pub fn width(target: &Target) -> usize {
    (4 * target.lanes).min(32)
}

/// Fewer rows than this are taken one by one.
pub fn fewest_rows(target: &Target) -> usize {
    width(target) / 4
}

/// If all trees are oblivious: their depth, and their levels and leaves.
///
/// A tree is where its leaves start, how many it has for a target, and a slot and a threshold for
/// each level, all `i64`. A shallower one starts with levels that no row is above.
pub fn tables(forest: &Forest, plan: &Plan, depths: &[u32]) -> Option<(usize, [Array; 2])> {
    let depth = depths.iter().copied().max()? as usize;
    let suits = plan.votes == Votes::Dense && plan.targets <= MAX_TARGETS;
    if !suits || depth > MAX_DEPTH || plan.key_slots() > MAX_KEY_SLOTS {
        return None;
    }
    // Shared nodes are written out, which must not multiply the size.
    let unfolded: usize = depths.iter().map(|&depth| 1 << depth).sum();
    if unfolded > 2 * (forest.leaf_ends.len() + depths.len()) {
        return None;
    }
    let identity = plan.reduction.identity(plan.dtype).to_f64();
    let (mut levels, mut weights) = (Vec::new(), Vec::new());
    for tree in 0..plan.groups * GROUP {
        let own = depths.get(tree).map_or(0, |&depth| depth as usize);
        let (start, count) = (weights.len(), 1 << own);
        levels.extend([start as i64, count as i64]);
        (own..depth).for_each(|_| levels.extend([1, keys::highest(plan.dtype)]));
        let mut nodes = Vec::from_iter(forest.roots.get(tree).copied());
        for _ in 0..own {
            let (mut question, mut children) = (None, Vec::new());
            for node in nodes {
                let TreeNode::Split(at) = node else {
                    children.extend([node; 2]);
                    continue;
                };
                let split = &forest.splits[at as usize];
                let asked =
                    [keys::slot(plan.columns, split).into(), keys::threshold(plan.dtype, split)];
                if *question.get_or_insert(asked) != asked {
                    return None;
                }
                children.extend(split.children);
            }
            levels.extend(question?);
            nodes = children;
        }
        weights.resize(start + count * plan.targets, identity);
        for (place, node) in nodes.into_iter().enumerate() {
            let TreeNode::Leaf(leaf) = node else { return None };
            for vote in forest.votes(leaf) {
                let target = forest.vote_targets[vote] as usize;
                weights[start + target * count + place] = forest.vote_weights[vote];
            }
        }
    }
    Some((depth, [Array::vector(levels), numbers(plan.dtype, weights.into_iter())]))
}

/// Sets the totals of `block`. `scratch` has room for its keys.
pub fn vote(e: &mut KernelEmitter, kernel: &ForestKernel, block: &Block, scratch: Var) {
    let (plan, lanes) = (&kernel.plan, block.capacity);
    let (dtype, size, key) = (plan.dtype, plan.dtype.size(), keys::lane(plan.dtype));
    store_keys(e, kernel, block, scratch);
    let [levels, weights] = [0, 1].map(|table| e.start(kernel.tables[table]));
    let (depth, spilled) = (plan.oblivious_depth.unwrap_or(0) as i32, e.reserve(lanes * size));
    let [first, end] = [block.groups.start, block.groups.end].map(|it| e.b.times(it, GROUP as i64));
    e.repeat(plan.targets, |e, target| {
        let identity = literal(&mut e.b, plan.reduction.identity(dtype), lanes);
        let totals = e.for_loop(first..end, 1, identity, |e, tree, totals| {
            let (target, b) = (e.dim(&target), &mut e.b);
            let tree = b.step(levels, tree, 16 * i64::from(1 + depth));
            let (zero, minus_one) =
                (b.constant(key.by(lanes), 0), b.constant(key.by(lanes), u64::MAX));
            let leaves = (1..=depth).fold(zero, |leaves, level| {
                let slot = b.load(Type::I64, Access::at(tree, 16 * level));
                let threshold = b.load(key.by(1), Access::at(tree, 16 * level + 8));
                let (threshold, keys) =
                    (b.splat(threshold, lanes), b.step(scratch, slot, (lanes * size) as i64));
                let keys = b.load(key.by(lanes), Access::at(keys, 0));
                let is_above = b.compare(CompareOp::Lt, threshold, keys);
                let (doubled, bit) = (b.add(leaves, leaves), b.select(is_above, minus_one, zero));
                b.sub(doubled, bit)
            });
            let [start, count] = [0, 8].map(|offset| b.load(Type::I64, Access::at(tree, offset)));
            let before = b.mul(target, count);
            let start = b.add(start, before);
            let table = b.step(weights, start, size as i64);
            let votes = b.gather(register(dtype), Memory::Whole, table, leaves);
            e.binary(plan.reduction.binary(), dtype, totals, votes)
        });
        e.b.store(Access::at(spilled, 0), totals);
        e.repeat(lanes, |e, row| {
            let from = e.at(spilled, &row * size);
            let to = e.at(block.totals, (row * plan.padded_targets() + &target) * size);
            let total = e.b.load(register(dtype).by(1), Access::at(from, 0));
            e.b.store(Access::at(to, 0), total);
        });
    });
}

/// As [`vote`], for each row alone. No question waits for the answer to another.
pub fn vote_row_by_row(e: &mut KernelEmitter, kernel: &ForestKernel, block: &Block, scratch: Var) {
    let (plan, size) = (&kernel.plan, kernel.plan.dtype.size() as i64);
    let (key, number) = (keys::lane(plan.dtype).by(1), register(plan.dtype).by(1));
    let [levels, weights] = [0, 1].map(|table| e.start(kernel.tables[table]));
    let depth = plan.oblivious_depth.unwrap_or(0) as i32;
    let [first, end] = [block.groups.start, block.groups.end].map(|it| e.b.times(it, GROUP as i64));
    e.each(&block.rows, |e| {
        let row = e.address(&kernel.x);
        walk::store_keys(e, plan, row, scratch);
        let totals = e.at(block.totals, block.rows.position() * plan.padded_targets() * size);
        e.for_loop(first..end, 1, (), |e, tree, ()| {
            let b = &mut e.b;
            let (tree, zero) = (b.step(levels, tree, 16 * i64::from(1 + depth)), b.int(0));
            let leaf = (1..=depth).fold(zero, |leaf, level| {
                let slot = b.load(Type::I64, Access::at(tree, 16 * level));
                let from =
                    [Access::at(b.step(scratch, slot, size), 0), Access::at(tree, 16 * level + 8)];
                let [own, threshold] = from.map(|from| b.load(key, from));
                let is_above = keys::is_above(b, own, threshold);
                b.step(is_above, leaf, 2)
            });
            let [start, count] = [0, 8].map(|offset| b.load(Type::I64, Access::at(tree, offset)));
            let leaf = b.add(start, leaf);
            e.repeat(plan.targets, |e, target| {
                let (to, target, b) = (e.at(totals, &target * size), e.dim(target), &mut e.b);
                let before = b.mul(target, count);
                let place = b.add(leaf, before);
                let [total, weight] =
                    [to, b.step(weights, place, size)].map(|it| b.load(number, Access::at(it, 0)));
                let total = e.binary(plan.reduction.binary(), plan.dtype, total, weight);
                e.b.store(Access::at(to, 0), total);
            });
        });
    });
}

/// Stores the keys slot by slot. Lanes past the block's last row repeat it.
fn store_keys(e: &mut KernelEmitter, kernel: &ForestKernel, block: &Block, scratch: Var) {
    let (plan, lanes) = (&kernel.plan, e.target.lanes.min(block.capacity));
    let (size, stride) =
        (plan.dtype.size(), kernel.x.offset.linear_in(&kernel.row).unwrap_or_default().1);
    let start = e.address(&kernel.x.with(&kernel.row, &block.rows.start));
    e.repeat(block.capacity / lanes, |e, vector| {
        let [first, last, stride] =
            [&vector * lanes, &block.rows.length - 1, stride].map(|number| {
                let number = e.dim(number);
                e.b.splat(number, lanes)
            });
        let numbers = e.b.pure(Inst::LaneNumbers, Lane::I32.by(lanes));
        let numbers = e.b.convert(Conversion::Signed, numbers, Lane::I64);
        let rows = e.b.add(numbers, first);
        let rows = e.b.min(rows, last);
        let offsets = e.b.mul(rows, stride);
        e.repeat(plan.columns, |e, column| {
            let from = e.at(start, &column * size);
            let x = e.b.gather(register(plan.dtype), Memory::Whole, from, offsets);
            let slots = (1..plan.key_slots()).step_by(plan.columns);
            for (keys, slot) in keys::of(&mut e.b, plan.dtype, x).into_iter().zip(slots) {
                let to = e.at(
                    scratch,
                    ((&column + Dim::from(slot)) * block.capacity + &vector * lanes) * size,
                );
                e.b.store(Access::at(to, 0), keys);
            }
        });
    });
}
