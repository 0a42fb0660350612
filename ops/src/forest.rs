//! Building a [`Forest`] from the questions that trained models ask, all of which become thresholds.

use std::sync::Arc;

use tensorkiln_ir::graph::{Condition, Forest, Reduction, Split, TreeNode, Trees};
use tensorkiln_ir::{DType, Op, Result, Scalar, Value};

use crate::Builder;

/// What a split asks of a value that is not NaN. A NaN here holds of no value.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Question<'a> {
    AtMost(f64),
    Below(f64),
    AtLeast(f64),
    Above(f64),
    OneOf(&'a [f64]),
}

/// A forest under construction, from its leaves up.
pub struct ForestBuilder(Trees);

impl ForestBuilder {
    /// For rows of `dtype`, which is `f32` or `f64`.
    pub fn new(dtype: DType, targets: usize, reduction: Reduction) -> Self {
        let (roots, splits, leaf_ends, vote_targets, vote_weights) = Default::default();
        Self(Trees {
            dtype,
            columns: 1,
            targets,
            reduction,
            roots,
            splits,
            leaf_ends,
            vote_targets,
            vote_weights,
        })
    }

    /// A leaf with these (target, weight), which it sorts. Two for one target are combined.
    pub fn leaf(&mut self, votes: &mut [(u32, f64)]) -> TreeNode {
        let Trees { dtype, reduction, leaf_ends, vote_targets, vote_weights, .. } = &mut self.0;
        votes.sort_by_key(|&(target, _)| target);
        for own in votes.chunk_by(|a, b| a.0 == b.0) {
            let number = |weight| Scalar::from_f64(*dtype, weight);
            let combine = |a, b| reduction.binary().apply(number(a), number(b)).to_f64();
            vote_targets.push(own[0].0);
            vote_weights.extend(own.iter().map(|&(_, weight)| weight).reduce(combine));
        }
        leaf_ends.push(vote_targets.len() as u32);
        TreeNode::Leaf(leaf_ends.len() as u32 - 1)
    }

    /// The node that leads to `yes` or to `no`. NaN leads to `yes` if `nan_is_yes`.
    pub fn split(
        &mut self,
        column: u32,
        question: Question,
        nan_is_yes: bool,
        [yes, no]: [TreeNode; 2],
    ) -> TreeNode {
        self.0.columns = self.0.columns.max(column as usize + 1);
        let nan = if nan_is_yes { yes } else { no };
        let (threshold, children) = match question {
            Question::AtMost(bound) => (self.at_most(bound), [yes, no]),
            Question::Below(bound) => (self.below(bound), [yes, no]),
            Question::Above(bound) | Question::AtLeast(bound) if bound.is_nan() => (None, [no, no]),
            Question::Above(bound) => (self.at_most(bound), [no, yes]),
            Question::AtLeast(bound) => (self.below(bound), [no, yes]),
            Question::OneOf(members) => return self.membership(column, members, nan, [yes, no]),
        };
        match threshold {
            Some(threshold) => self.push(column, threshold, nan != children[0], children),
            None => self.unless_nan(column, children[1], nan),
        }
    }

    /// The trees that start at `roots`.
    pub fn finish(self, roots: Vec<TreeNode>) -> Result<Forest> {
        Forest::new(Trees { roots, ..self.0 })
    }

    /// The greatest number of the forest's type that is at most `bound`.
    fn at_most(&self, bound: f64) -> Option<f64> {
        let nearest = bound as f32;
        let floor = if f64::from(nearest) > bound { nearest.next_down() } else { nearest };
        (!bound.is_nan()).then(|| if self.0.dtype == DType::F32 { floor.into() } else { bound })
    }

    fn below(&self, bound: f64) -> Option<f64> {
        self.at_most(bound.next_down()).filter(|_| bound > f64::NEG_INFINITY)
    }

    fn push(
        &mut self,
        column: u32,
        threshold: f64,
        nan_is_above: bool,
        children: [TreeNode; 2],
    ) -> TreeNode {
        if children[0] == children[1] {
            return children[0];
        }
        self.0.splits.push(Split { threshold, column, nan_is_above, children });
        TreeNode::Split(self.0.splits.len() as u32 - 1)
    }

    fn unless_nan(&mut self, column: u32, number: TreeNode, nan: TreeNode) -> TreeNode {
        self.push(column, f64::INFINITY, true, [number, nan])
    }

    /// A set cuts the numbers into intervals, among which splits search by halves.
    fn membership(
        &mut self,
        column: u32,
        members: &[f64],
        nan: TreeNode,
        [yes, no]: [TreeNode; 2],
    ) -> TreeNode {
        let members = members.iter().filter(|&&member| self.at_most(member) == Some(member));
        let mut members: Vec<f64> = members.map(|member| member + 0.0).collect();
        members.sort_by(f64::total_cmp);
        members.dedup();
        // Each is its greatest number, and where its numbers lead.
        let mut intervals = Vec::new();
        for member in members {
            intervals.extend(self.below(member).map(|end| (end, no)));
            intervals.push((member, yes));
        }
        // Only NaN is above infinity.
        intervals.push((f64::INFINITY, no));
        intervals.extend((nan != no).then_some((f64::INFINITY, nan)));
        self.search(column, &intervals)
    }

    fn search(&mut self, column: u32, intervals: &[(f64, TreeNode)]) -> TreeNode {
        let (lower, upper) = intervals.split_at(intervals.len() / 2);
        let Some(&(threshold, _)) = lower.last() else { return upper[0].1 };
        let children = [self.search(column, lower), self.search(column, upper)];
        self.push(column, threshold, true, children)
    }
}

impl Builder {
    /// The votes of `forest` for each row of the matrix `x`, which may have further columns.
    pub fn forest(&mut self, forest: Forest, x: Value) -> Result<Value> {
        let (columns, given) = (forest.columns, self.size(x, 1)?);
        let message = format!("the trees read column {}, but a row has {given}", columns - 1);
        self.require(Condition::AtMost(columns.into(), given), message)?;
        let x = self.narrow(x, 1, 0, columns)?;
        self.push(Op::Forest(Arc::new(forest)), &[x])
    }
}
