//! Random ensembles of trees. Their weights are small whole numbers, so any order of sums is exact.

use tensorkiln_ir::graph::{Reduction, TreeNode};
use tensorkiln_ir::{DType, Result, TensorType};
use tensorkiln_ops::{ForestBuilder, Question};

use super::values::{Dice, Known, Maker, skip};

const BOUNDS: [f64; 12] =
    [-3.0, -2.5, -1.0, -0.0, 0.0, 0.1, 1.0, 2.0, 1e-40, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];

struct Grower {
    forest: ForestBuilder,
    columns: usize,
    targets: usize,
    most_votes: usize,
    made: Vec<TreeNode>,
}

impl Grower {
    /// With `levels`, that seeds the one question of each level.
    fn tree(&mut self, dice: &mut Dice, depth: usize, levels: Option<u64>) -> TreeNode {
        if levels.is_none() && !self.made.is_empty() && dice.one_in(12) {
            return dice.pick(&self.made);
        }
        if depth == 0 || levels.is_none() && dice.one_in(if depth > 4 { 3 } else { 6 }) {
            let count = if dice.one_in(8) { 0 } else { self.most_votes };
            let votes =
                (0..count).map(|_| (dice.below(self.targets) as u32, dice.below(9) as f64 - 4.0));
            return self.forest.leaf(&mut Vec::from_iter(votes));
        }
        let children = [(); 2].map(|()| self.tree(dice, depth - 1, levels));
        let dice = &mut Dice(levels.map_or_else(|| dice.bits(), |seed| seed + depth as u64));
        let members = Vec::from_iter((0..dice.below(5)).map(|_| dice.pick(&BOUNDS)));
        let question = match (dice.pick(&BOUNDS), dice.below(if levels.is_some() { 2 } else { 5 }))
        {
            (bound, 0) => Question::AtMost(bound),
            (bound, 1) => Question::Above(bound),
            (bound, 2) => Question::Below(bound),
            (bound, 3) => Question::AtLeast(bound),
            _ => Question::OneOf(&members),
        };
        let node =
            self.forest.split(dice.below(self.columns) as u32, question, dice.one_in(2), children);
        self.made.push(node);
        node
    }
}

impl Maker {
    /// The votes of a forest for `x`, if that is a matrix, or else for new rows.
    pub fn forest(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let (dtype, shape) =
            (dice.pick(&[DType::F32, DType::F32, DType::F64]), self.b.shape(x.value));
        let x = match &shape[..] {
            [_, columns] if columns.as_usize().is_some_and(|columns| columns > 0) => x,
            _ => {
                let ty = TensorType::new(dtype, [self.dim(dice), (1 + dice.below(20)).into()]);
                self.of_type(dice, &ty, false)?
            }
        };
        let (rows, columns) =
            (self.b.size(x.value, 0)?, self.b.size(x.value, 1)?.constant() as usize);
        let trees = if self.most(&rows)? <= 40 && dice.one_in(12) { 1100 } else { dice.below(20) };
        if !x.class.is_exact() {
            return skip();
        }
        let (targets, reduction) = (
            dice.pick(&[1, 1, 2, 3, 8, 21]),
            dice.pick(&[Reduction::Sum, Reduction::Sum, Reduction::Min, Reduction::Max]),
        );
        let (forest, most_votes) =
            (ForestBuilder::new(dtype, targets, reduction), dice.pick(&[1, 2, 2 * targets]));
        let mut grower = Grower { forest, columns, targets, most_votes, made: Vec::new() };
        let (is_oblivious, deepest) = (dice.one_in(3), if trees > 20 { 3 } else { 12 });
        let mut tree = |_| {
            let (levels, depth) = (
                is_oblivious.then(|| dice.bits() >> 1),
                dice.below(if is_oblivious { 4 } else { deepest }),
            );
            grower.tree(dice, depth, levels)
        };
        let roots = (0..trees).map(&mut tree).collect();
        let (forest, x) = (grower.forest.finish(roots)?, self.b.cast(x.value, dtype)?);
        Ok(Known::exact(self.b.forest(forest, x)?))
    }
}
