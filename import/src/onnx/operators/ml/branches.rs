//! The branches of a file's trees, in any order, built into a forest from the leaves up.

use rustc_hash::FxHashMap;
use tensorkiln_ir::graph::{Forest, TreeNode};
use tensorkiln_ir::limits::MAX_FOREST_WIDTH;
use tensorkiln_ir::{Result, bail, ensure};
use tensorkiln_ops::{ForestBuilder, Question};

use crate::onnx::file::proto::Ints;

/// What a node asks.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    AtMost,
    Below,
    AtLeast,
    Above,
    Equal,
    NotEqual,
    Member,
    Leaf,
}

/// Lists of one length. A [`TreeNode::Split`] here is a position in them, and a leaf is the builder's.
pub struct Branches<'a> {
    pub modes: Vec<Mode>,
    pub columns: &'a Ints,
    pub thresholds: &'a dyn Fn(usize) -> f64,
    /// May be empty.
    pub nan_is_true: &'a Ints,
    /// If true, and if false.
    pub children: Vec<[TreeNode; 2]>,
    pub members: FxHashMap<usize, &'a [f64]>,
    /// What a node is called in an error.
    pub name: &'a dyn Fn(usize) -> String,
}

impl Branches<'_> {
    fn branches(&self) -> impl Iterator<Item = usize> {
        (0..self.modes.len()).filter(|&at| self.modes[at] != Mode::Leaf)
    }

    fn inner_children(&self, at: usize) -> impl Iterator<Item = usize> + use<> {
        self.children[at].into_iter().filter_map(|child| match child {
            TreeNode::Split(child) => Some(child as usize),
            TreeNode::Leaf(_) => None,
        })
    }

    /// The branches, each before its children.
    fn ordered(&self, mut parents: Vec<u32>) -> Result<Vec<u32>> {
        let mut pending = Vec::from_iter(self.branches().filter(|&at| parents[at] == 0));
        let mut order = Vec::new();
        while let Some(at) = pending.pop() {
            order.push(at as u32);
            for child in self.inner_children(at) {
                parents[child] -= 1;
                pending.extend((parents[child] == 0).then_some(child));
            }
        }
        let Some(mut at) = self.branches().find(|&at| parents[at] > 0) else { return Ok(order) };
        // Each branch that is left has a parent that is, so going up ends in a cycle.
        let mut above = vec![0; parents.len()];
        for parent in self.branches().filter(|&at| parents[at] > 0) {
            self.inner_children(parent).for_each(|child| above[child] = parent);
        }
        (0..above.len()).for_each(|_| at = above[at]);
        bail!("{} leads back to itself: a tree cannot have a cycle", (self.name)(at))
    }

    /// The next link, if `at` is one in a chain of equalities, which is how exporters write a set.
    fn next_equality(&self, at: usize, parents: &[u32]) -> Option<usize> {
        let [yes, TreeNode::Split(next)] = self.children[at] else { return None };
        let next = next as usize;
        let is_link = [self.modes[at], self.modes[next]] == [Mode::Equal; 2]
            && (self.columns.get(at), yes) == (self.columns.get(next), self.children[next][0]);
        (is_link && parents[next] == 1).then_some(next)
    }

    /// The trees at `roots`.
    pub fn build(&self, mut forest: ForestBuilder, roots: &[TreeNode]) -> Result<Forest> {
        let mut parents = vec![0u32; self.modes.len()];
        self.branches()
            .flat_map(|at| self.inner_children(at))
            .for_each(|child| parents[child] += 1);
        let order = self.ordered(parents.clone())?;
        for root in roots {
            if let TreeNode::Split(at) = *root {
                parents[at as usize] += 1;
            }
        }
        let mut is_link = vec![false; parents.len()];
        self.branches()
            .filter_map(|at| self.next_equality(at, &parents))
            .for_each(|at| is_link[at] = true);
        let (mut built, mut set) = (vec![TreeNode::Leaf(0); parents.len()], Vec::new());
        let find = |built: &[TreeNode], node| {
            if let TreeNode::Split(at) = node { built[at as usize] } else { node }
        };
        for at in order.into_iter().rev().map(|at| at as usize).filter(|&at| !is_link[at]) {
            let column = self.columns.get(at);
            let is_in_range = (0..MAX_FOREST_WIDTH as i64).contains(&column);
            ensure!(
                is_in_range,
                "{} reads column {column}, which is out of range",
                (self.name)(at)
            );
            let (mut nan_is_true, mut last) = (false, at);
            set.clear();
            for link in std::iter::successors(Some(at), |&link| self.next_equality(link, &parents))
            {
                set.push((self.thresholds)(link));
                nan_is_true |= self.nan_is_true.get(link) != 0;
                last = link;
            }
            let mut children = self.children[last].map(|child| find(&built, child));
            let question = match self.modes[at] {
                Mode::AtMost => Question::AtMost(set[0]),
                Mode::Below => Question::Below(set[0]),
                Mode::AtLeast => Question::AtLeast(set[0]),
                Mode::Above => Question::Above(set[0]),
                Mode::Member => Question::OneOf(self.members[&at]),
                Mode::Equal | Mode::NotEqual | Mode::Leaf => Question::OneOf(&set),
            };
            if self.modes[at] == Mode::NotEqual {
                children.reverse();
                nan_is_true = !nan_is_true;
            }
            built[at] = forest.split(column as u32, question, nan_is_true, children);
        }
        forest.finish(roots.iter().map(|&root| find(&built, root)).collect())
    }
}
