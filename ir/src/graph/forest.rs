//! An ensemble of decision trees, as [`Op::Forest`](super::Op::Forest) holds it.
//!
//! Every question is a threshold. A split comes after its children, so there is no cycle, and
//! several splits may share a child.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{Deref, Range};

use super::Reduction;
use crate::limits::{MAX_FOREST_NODES, MAX_FOREST_WIDTH};
use crate::{Array, DType, Result, Scalar, ensure};

/// A position among a forest's splits, or among its leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum TreeNode {
    Split(u32),
    Leaf(u32),
}

/// A question about one column of a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Split {
    /// A number of the forest's type, and not NaN.
    pub threshold: f64,
    /// The column that is compared with it.
    pub column: u32,
    /// Whether NaN counts as above the threshold.
    pub nan_is_above: bool,
    /// For a value that is at most the threshold, and for one above it.
    pub children: [TreeNode; 2],
}

/// What a [`Forest`] is made of, before it has been checked.
#[derive(Clone, PartialEq)]
pub struct Trees {
    /// The type of the rows, the weights and the results: `f32` or `f64`.
    pub dtype: DType,
    /// The values of a row.
    pub columns: usize,
    /// The results for a row.
    pub targets: usize,
    /// How the weights for one target are combined, tree by tree.
    pub reduction: Reduction,
    /// One for each tree.
    pub roots: Vec<TreeNode>,
    /// Each follows its children.
    pub splits: Vec<Split>,
    /// Where each leaf's votes end. They start where the last leaf's did.
    pub leaf_ends: Vec<u32>,
    /// The target of each vote. Those of one leaf rise.
    pub vote_targets: Vec<u32>,
    /// The weight of each vote.
    pub vote_weights: Vec<f64>,
}

/// Trees whose positions all lie in range, which generated code relies on.
pub struct Forest(Trees);

impl Forest {
    /// Checks `trees`.
    pub fn new(trees: Trees) -> Result<Self> {
        let Trees { dtype, columns, targets, splits, leaf_ends, vote_targets, .. } = &trees;
        ensure!(matches!(dtype, DType::F32 | DType::F64), "trees cannot work in {dtype}");
        ensure!(trees.reduction != Reduction::Product, "trees cannot multiply their votes");
        let fits = |count: &usize| (1..=MAX_FOREST_WIDTH).contains(count);
        ensure!(
            fits(columns) && fits(targets),
            "trees need 1 to {MAX_FOREST_WIDTH} columns and targets, not {columns} and {targets}"
        );
        let nodes = trees.roots.len() + splits.len() + leaf_ends.len() + vote_targets.len();
        ensure!(nodes <= MAX_FOREST_NODES, "trees are limited to {MAX_FOREST_NODES} nodes");
        let exists = |node: TreeNode, splits: usize| match node {
            TreeNode::Split(at) => (at as usize) < splits,
            TreeNode::Leaf(at) => (at as usize) < leaf_ends.len(),
        };
        ensure!(trees.roots.iter().all(|&root| exists(root, splits.len())), "a root is missing");
        for (at, Split { threshold, column, children, .. }) in splits.iter().enumerate() {
            ensure!(children.iter().all(|&it| exists(it, at)), "split {at} lacks an earlier child");
            ensure!((*column as usize) < *columns, "split {at} reads column {column} of {columns}");
            let rounded =
                if *dtype == DType::F32 { f64::from(*threshold as f32) } else { *threshold };
            ensure!(rounded == *threshold, "the threshold of split {at} is no number of {dtype}");
        }
        let votes = leaf_ends.last().map_or(0, |&end| end as usize);
        let lengths = [vote_targets.len(), trees.vote_weights.len()];
        ensure!(leaf_ends.is_sorted() && lengths == [votes; 2], "the votes do not fit the leaves");
        let forest = Self(trees);
        for leaf in 0..forest.leaf_ends.len() as u32 {
            let own = &forest.vote_targets[forest.votes(leaf)];
            let is_inside = own.last().is_none_or(|&last| (last as usize) < forest.targets);
            ensure!(own.is_sorted_by(|a, b| a < b) && is_inside, "leaf {leaf} has wrong targets");
        }
        Ok(forest)
    }

    /// The positions of a leaf's votes.
    pub fn votes(&self, leaf: u32) -> Range<usize> {
        let start = leaf.checked_sub(1).map_or(0, |before| self.leaf_ends[before as usize]);
        start as usize..self.leaf_ends[leaf as usize] as usize
    }

    /// The results of some of the trees for `[rows, columns]`.
    pub fn evaluate(&self, rows: &Array, trees: Range<usize>) -> Array {
        let (count, combine) = (rows.shape()[0], self.reduction.binary());
        let mut results = vec![self.reduction.identity(self.dtype); count * self.targets];
        for (row, results) in results.chunks_mut(self.targets).enumerate() {
            for mut node in self.roots[trees.clone()].iter().copied() {
                let leaf = loop {
                    let split = match node {
                        TreeNode::Split(at) => &self.splits[at as usize],
                        TreeNode::Leaf(leaf) => break leaf,
                    };
                    let x = rows.get(row * self.columns + split.column as usize).to_f64();
                    let is_above =
                        if x.is_nan() { split.nan_is_above } else { x > split.threshold };
                    node = split.children[usize::from(is_above)];
                };
                for vote in self.votes(leaf) {
                    let result = &mut results[self.vote_targets[vote] as usize];
                    let weight = Scalar::from_f64(self.dtype, self.vote_weights[vote]);
                    *result = combine.apply(*result, weight);
                }
            }
        }
        Array::from_fn(self.dtype, vec![count, self.targets], |at| results[at])
    }
}

impl Deref for Forest {
    type Target = Trees;

    fn deref(&self) -> &Trees {
        &self.0
    }
}

/// Two are equal only if they are one, as large arrays are, so that comparing reads no tree.
impl PartialEq for Forest {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Forest {}

impl Hash for Forest {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.roots.len(), self.splits.len()).hash(state);
    }
}

impl fmt::Debug for Forest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "of {} trees with {} splits", self.roots.len(), self.splits.len())
    }
}
