//! A forest as the tables that its kernel reads.

use std::collections::VecDeque;

use tensorkiln_ir::graph::{Forest, Reduction, TreeNode};
use tensorkiln_ir::kernel::{Access, Var};
use tensorkiln_ir::{Array, DType, Dim};

use super::walk::{GROUP, GROUP_WORDS, MORE_VOTES, Record};
use super::{keys, oblivious};
use crate::emit::{KernelEmitter, Vector};

/// A chunk has at least this many groups, which repay a thread, and there are at most so many chunks.
const CHUNK_GROUPS: usize = 128;
const MAX_CHUNKS: usize = 64;

/// Trees up to this depth are walked to their full depth. Deeper ones are uneven, so from the
/// second depth on, the walk asks whether it is done.
const EVEN_DEPTH: u32 = 8;
const UNCHECKED_DEPTH: u32 = 6;

/// A block's keys and a group's records share level 1 cache, if the records are this small.
const CACHED_GROUP_BYTES: usize = 24 << 10;
const SMALL_BLOCK_BYTES: usize = 12 << 10;
/// Otherwise the block is large, so that fetching the records is done for many rows.
const LARGE_BLOCK_BYTES: usize = 96 << 10;

/// How a leaf's votes are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Votes {
    /// A weight for every target.
    Dense,
    /// One target and its weight.
    Single,
    /// A list of those.
    Listed,
}

/// All that the kernel's code depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    pub dtype: DType,
    pub reduction: Reduction,
    pub columns: usize,
    pub targets: usize,
    pub has_low_nan: bool,
    pub votes: Votes,
    pub groups: usize,
    pub chunk_groups: usize,
    pub has_deep_trees: bool,
    /// About the splits that one row passes.
    pub steps: usize,
    pub block_rows: usize,
    /// If every tree asks one question a level, the most levels.
    pub oblivious_depth: Option<usize>,
}

impl Plan {
    pub fn chunks(&self) -> usize {
        self.groups.div_ceil(self.chunk_groups).max(1)
    }

    pub fn key_slots(&self) -> usize {
        1 + self.columns * (1 + usize::from(self.has_low_nan))
    }

    /// Dense votes are added as whole vectors.
    pub fn padded_targets(&self) -> usize {
        let is_vector = self.votes == Votes::Dense && self.targets > 1;
        if is_vector { self.targets.next_multiple_of(4) } else { self.targets }
    }

    pub fn table_count(&self) -> usize {
        if self.oblivious_depth.is_some() { 2 } else { 3 + usize::from(self.votes != Votes::Dense) }
    }

    /// The part that `vector` covers of the array of numbers or keys at `start`.
    pub fn part_of(&self, e: &mut KernelEmitter, vector: &Vector, start: Var) -> Access {
        let address = e.at(start, Dim::from(&vector.index) * self.dtype.size());
        Access { count: vector.count, ..Access::at(address, 0) }
    }
}

pub struct Tables {
    pub plan: Plan,
    /// The records, the groups and the weights, and the targets of votes that are not dense. For
    /// oblivious trees, only their levels and their leaves.
    pub arrays: Vec<Array>,
}

/// The most splits on a way down from each split.
fn depths(forest: &Forest) -> Vec<u32> {
    let mut depths = Vec::with_capacity(forest.splits.len());
    for split in &forest.splits {
        let [a, b] = split.children.map(|child| depth(&depths, child));
        depths.push(1 + a.max(b));
    }
    depths
}

pub fn depth(depths: &[u32], node: TreeNode) -> u32 {
    if let TreeNode::Split(at) = node { depths[at as usize] } else { 0 }
}

/// `weights` as an array of `dtype`.
pub fn numbers(dtype: DType, weights: impl Iterator<Item = f64>) -> Array {
    match dtype {
        DType::F32 => Array::vector(weights.map(|weight| weight as f32).collect()),
        _ => Array::vector(weights.collect()),
    }
}

impl Tables {
    pub fn of(forest: &Forest) -> Self {
        let (leaves, depths) = (forest.leaf_ends.len(), depths(forest));
        let votes = if leaves * forest.targets <= 2 * forest.vote_targets.len().max(leaves) {
            Votes::Dense
        } else if (0..leaves as u32).all(|leaf| forest.votes(leaf).len() <= 1) {
            Votes::Single
        } else {
            Votes::Listed
        };
        let tree_depths = Vec::from_iter(forest.roots.iter().map(|&root| depth(&depths, root)));
        let groups = forest.roots.len().div_ceil(GROUP);
        let mut plan = Plan {
            dtype: forest.dtype,
            reduction: forest.reduction,
            columns: forest.columns,
            targets: forest.targets,
            has_low_nan: forest.splits.iter().any(|split| !split.nan_is_above),
            votes,
            groups,
            chunk_groups: CHUNK_GROUPS.max(groups.div_ceil(MAX_CHUNKS)),
            has_deep_trees: tree_depths.iter().any(|&depth| depth > EVEN_DEPTH),
            steps: tree_depths.iter().map(|&depth| depth.min(2 * EVEN_DEPTH) as usize).sum(),
            block_rows: 0,
            oblivious_depth: None,
        };
        let row_bytes = (plan.key_slots() + plan.padded_targets()) * plan.dtype.size();
        let block_rows = |block_bytes: usize| (block_bytes / row_bytes).clamp(1, 512);
        if let Some((depth, tables)) = oblivious::tables(forest, &plan, &tree_depths) {
            (plan.oblivious_depth, plan.block_rows) = (Some(depth), block_rows(SMALL_BLOCK_BYTES));
            return Self { plan, arrays: tables.into() };
        }
        let (leaf_places, vote_arrays) = vote_tables(forest, &plan);
        let (records, roots) = records(forest, &leaf_places);
        let is_cached = size_of_val(&*records) <= CACHED_GROUP_BYTES * groups;
        plan.block_rows = block_rows(if is_cached { SMALL_BLOCK_BYTES } else { LARGE_BLOCK_BYTES });

        let mut group_words = Vec::with_capacity(groups * GROUP_WORDS);
        for (roots, depths) in roots.chunks(GROUP).zip(tree_depths.chunks(GROUP)) {
            let depth = depths.iter().copied().max().unwrap_or(0);
            let is_deep = depth > EVEN_DEPTH;
            group_words.extend(roots);
            group_words.extend([if is_deep { UNCHECKED_DEPTH } else { depth }, is_deep.into()]);
        }
        let arrays =
            [vec![Array::vector(records), Array::vector(group_words)], vote_arrays].concat();
        Self { plan, arrays }
    }
}

/// Where each leaf's votes start, and their tables. One more leaf follows, which has no votes.
fn vote_tables(forest: &Forest, plan: &Plan) -> (Vec<u32>, Vec<Array>) {
    let identity = plan.reduction.identity(plan.dtype).to_f64();
    let count = forest.leaf_ends.len() as u32;
    let leaves = (0..=count).map(|leaf| if leaf < count { forest.votes(leaf) } else { 0..0 });
    if plan.votes == Votes::Dense {
        let weights = leaves.flat_map(|votes| {
            let mut votes = votes.peekable();
            (0..plan.padded_targets() as u32).map(move |target| {
                let own = votes.next_if(|&vote| forest.vote_targets[vote] == target);
                own.map_or(identity, |vote| forest.vote_weights[vote])
            })
        });
        return ((0..=count).collect(), vec![numbers(plan.dtype, weights)]);
    }
    let (mut places, mut targets, mut weights) = (Vec::new(), Vec::new(), Vec::new());
    for votes in leaves {
        places.push(targets.len() as u32);
        if votes.is_empty() {
            targets.push(0);
            weights.push(identity);
        }
        let mark = |vote: usize| if vote + 1 < votes.end { MORE_VOTES } else { 0 };
        targets.extend(votes.clone().map(|vote| forest.vote_targets[vote] | mark(vote)));
        weights.extend(&forest.vote_weights[votes]);
    }
    (places, vec![numbers(plan.dtype, weights.into_iter()), Array::vector(targets)])
}

/// The records, tree by tree and level by level, and those of the roots, in whole groups.
fn records(forest: &Forest, leaf_places: &[u32]) -> (Vec<u32>, Vec<u32>) {
    let (dtype, no_votes) = (forest.dtype, TreeNode::Leaf(forest.leaf_ends.len() as u32));
    let trees = forest.roots.len().next_multiple_of(GROUP);
    let mut words = Vec::with_capacity((forest.splits.len() + trees) * Record::pair_words(dtype));
    let (mut pairs, mut pending) = (vec![None; forest.splits.len()], VecDeque::new());
    let mut roots = Vec::with_capacity(trees);
    for tree in 0..trees {
        roots.push(Record::add_pair(dtype, &mut words));
        pending.push_back((roots[tree], forest.roots.get(tree).copied().unwrap_or(no_votes)));
        while let Some((at, node)) = pending.pop_front() {
            let record = match node {
                TreeNode::Leaf(leaf) => {
                    let votes = leaf_places[leaf as usize];
                    Record { threshold: keys::highest(dtype), slot: 0, next: at, votes }
                }
                TreeNode::Split(number) => {
                    let split = &forest.splits[number as usize];
                    let next = *pairs[number as usize].get_or_insert_with(|| {
                        let pair = Record::add_pair(dtype, &mut words);
                        pending.extend((pair..).zip(split.children));
                        pair
                    });
                    let slot = keys::slot(forest.columns, split);
                    Record { threshold: keys::threshold(dtype, split), slot, next, votes: 0 }
                }
            };
            record.write(dtype, at, &mut words);
        }
    }
    (words, roots)
}
