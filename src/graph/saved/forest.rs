//! A forest in a saved graph: its lists are tensors, which are checked when they are read.

use tensorkiln_ir::graph::{Forest, Split, TreeNode, Trees};
use tensorkiln_ir::{Array, Result, ensure};

use super::names::Name;
use super::schema;

/// Set in the number of a leaf.
const LEAF: u32 = 1 << 31;

/// A split is its column, whether NaN is above, and its two children.
const SPLIT_WORDS: usize = 4;

fn number(node: TreeNode) -> u32 {
    match node {
        TreeNode::Split(at) => at,
        TreeNode::Leaf(at) => at | LEAF,
    }
}

fn node(number: u32) -> TreeNode {
    if number & LEAF == 0 { TreeNode::Split(number) } else { TreeNode::Leaf(number & !LEAF) }
}

pub(super) fn write(
    forest: &Forest,
    mut array: impl FnMut(&Array) -> schema::Array,
) -> schema::Forest {
    let words = |it: &Split| {
        [it.column, it.nan_is_above.into(), number(it.children[0]), number(it.children[1])]
    };
    schema::Forest {
        dtype: Name(forest.dtype),
        columns: forest.columns,
        targets: forest.targets,
        reduction: Name(forest.reduction),
        roots: array(&Array::vector(forest.roots.iter().copied().map(number).collect())),
        splits: array(&Array::vector(forest.splits.iter().flat_map(words).collect())),
        thresholds: array(&Array::vector(forest.splits.iter().map(|it| it.threshold).collect())),
        leaf_ends: array(&Array::vector(forest.leaf_ends.clone())),
        vote_targets: array(&Array::vector(forest.vote_targets.clone())),
        vote_weights: array(&Array::vector(forest.vote_weights.clone())),
    }
}

pub(super) fn read(
    stored: schema::Forest,
    array: impl Fn(schema::Array) -> Result<Array>,
) -> Result<Forest> {
    let (words, thresholds) =
        (array(stored.splits)?.to_vec::<u32>()?, array(stored.thresholds)?.to_vec()?);
    ensure!(words.len() == SPLIT_WORDS * thresholds.len(), "the thresholds do not fit the splits");
    let split = |(words, threshold): (&[u32], f64)| Split {
        threshold,
        column: words[0],
        nan_is_above: words[1] != 0,
        children: [node(words[2]), node(words[3])],
    };
    Forest::new(Trees {
        dtype: stored.dtype.0,
        columns: stored.columns,
        targets: stored.targets,
        reduction: stored.reduction.0,
        roots: array(stored.roots)?.to_vec()?.into_iter().map(node).collect(),
        splits: words.chunks(SPLIT_WORDS).zip(thresholds).map(split).collect(),
        leaf_ends: array(stored.leaf_ends)?.to_vec()?,
        vote_targets: array(stored.vote_targets)?.to_vec()?,
        vote_weights: array(stored.vote_weights)?.to_vec()?,
    })
}
