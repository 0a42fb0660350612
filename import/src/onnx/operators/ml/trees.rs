//! The three operators on ensembles of trees.

use rustc_hash::FxHashMap;
use tensorkiln_ir::graph::{Forest, Reduction, TreeNode, Trees};
use tensorkiln_ir::limits::{MAX_FOREST_NODES, MAX_FOREST_WIDTH};
use tensorkiln_ir::{Array, DType, Error, Result, Value, bail, ensure};
use tensorkiln_ops::{Builder, ForestBuilder, of};

use super::branches::{Branches, Mode};
use super::rows;
use super::scores::{TRANSFORMS, both_sides, classified, labels, transform, transform_of};
use crate::onnx::convert::node::{Item, Node};
use crate::onnx::convert::operator::{Operator, nested, one};
use crate::onnx::file::proto::Ints;
use crate::onnx::file::tensor::code;

const HIT_RATES: &[&str] = &["nodes_hitrates", "nodes_hitrates_as_tensor"];

pub const OPERATORS: &[Operator] = &[
    one("TreeEnsemble", ensemble).ignoring(HIT_RATES),
    nested("TreeEnsembleClassifier", |_, b, n| classifier(b, n)).ignoring(HIT_RATES),
    one("TreeEnsembleRegressor", regressor).ignoring(HIT_RATES),
];

/// By the numbers that `TreeEnsemble` gives them.
const AGGREGATES: [&str; 4] = ["AVERAGE", "SUM", "MIN", "MAX"];
const MODES: [(&str, Mode); 8] = [
    ("BRANCH_LEQ", Mode::AtMost),
    ("BRANCH_LT", Mode::Below),
    ("BRANCH_GTE", Mode::AtLeast),
    ("BRANCH_GT", Mode::Above),
    ("BRANCH_EQ", Mode::Equal),
    ("BRANCH_NEQ", Mode::NotEqual),
    ("BRANCH_MEMBER", Mode::Member),
    ("LEAF", Mode::Leaf),
];

/// Numbers that a file lists as floats, or holds as a tensor.
enum Numbers<'m> {
    Listed(&'m [f32]),
    Stored(Array),
}

impl<'m> Numbers<'m> {
    fn of(node: &Node<'m>, name: &str) -> Result<Self> {
        let attributes = [node.attribute(name), node.attribute(&format!("{name}_as_tensor"))];
        match attributes.into_iter().find_map(|attribute| attribute?.tensor.as_deref()) {
            Some(stored) => node.model.array(stored).map(Self::Stored),
            None => Ok(Self::Listed(node.floats(name)?.unwrap_or_default())),
        }
    }

    fn len(&self) -> usize {
        match self {
            Self::Listed(floats) => floats.len(),
            Self::Stored(array) => array.len(),
        }
    }

    fn get(&self, at: usize) -> f64 {
        match self {
            Self::Listed(floats) => floats[at].into(),
            Self::Stored(array) => array.get(at).to_f64(),
        }
    }

    fn iter(&self) -> impl Iterator<Item = f64> {
        (0..self.len()).map(|at| self.get(at))
    }
}

/// The lists called `stem` and each of `names`. They must be as long as the list that `measure` names.
fn lists<'m, const N: usize>(
    node: &Node<'m>,
    stem: &str,
    names: [&str; N],
    measure: (&str, usize),
) -> Result<[&'m Ints; N]> {
    ensure!(measure.1 <= MAX_FOREST_NODES, "trees are limited to {MAX_FOREST_NODES} nodes");
    let mut lists = [Ints::empty(); N];
    for (list, name) in lists.iter_mut().zip(names) {
        *list = node.long_ints(&format!("{stem}_{name}"))?.unwrap_or(Ints::empty());
        let may_be_empty = name == "missing_value_tracks_true" && list.is_empty();
        require_length(
            (&format!("{stem}_{name}"), if may_be_empty { measure.1 } else { list.len() }),
            measure,
        )?;
    }
    Ok(lists)
}

fn require_length((name, length): (&str, usize), (other, wanted): (&str, usize)) -> Result<()> {
    ensure!(
        length == wanted,
        "{name} has {length} values, but {other} has {wanted}: the lengths must be equal"
    );
    Ok(())
}

/// The input, in `f64` if it or any of the trees' numbers is.
fn input(b: &mut Builder, node: &Node) -> Result<Value> {
    let x = rows(b, node)?;
    let attributes = node.attributes.unread().filter(|(_, (name, _))| !HIT_RATES.contains(name));
    let has_doubles = attributes
        .filter_map(|(_, (_, it))| it.tensor.as_ref())
        .any(|it| it.data_type == code(DType::F64));
    b.cast(x, if has_doubles || b.dtype(x) == DType::F64 { DType::F64 } else { DType::F32 })
}

fn builder(dtype: DType, targets: usize, aggregate: &str) -> Result<ForestBuilder> {
    ensure!(targets <= MAX_FOREST_WIDTH, "trees are limited to {MAX_FOREST_WIDTH} targets");
    let reduction = match aggregate {
        "MIN" => Reduction::Min,
        "MAX" => Reduction::Max,
        _ => Reduction::Sum,
    };
    Ok(ForestBuilder::new(dtype, targets, reduction))
}

fn target(name: &str, id: i64, targets: usize) -> Result<u32> {
    ensure!(
        (0..targets as i64).contains(&id),
        "{name} holds {id}, which is out of range for {targets}"
    );
    Ok(id as u32)
}

/// The votes of `forest` for `x`. A target with no vote gets 0.
fn aggregated(b: &mut Builder, forest: Forest, x: Value, aggregate: &str) -> Result<Value> {
    let (trees, nothing) =
        (forest.roots.len().max(1), forest.reduction.identity(forest.dtype).to_f64());
    // Where a weight is the result for no vote, only counting the votes tells the two apart.
    let counting = (nothing != 0.0 && forest.vote_weights.contains(&nothing)).then(|| {
        let vote_weights = vec![1.0; forest.vote_weights.len()];
        Forest::new(Trees { reduction: Reduction::Sum, vote_weights, ..Trees::clone(&forest) })
    });
    let votes = of(b.forest(forest, x)?);
    match (aggregate, counting) {
        ("SUM", _) => votes,
        ("AVERAGE", _) => votes / trees,
        (_, Some(counting)) => of(b.forest(counting?, x)?).eq(0.0).select(0.0, votes),
        (_, None) => votes.eq(nothing).select(0.0, &votes),
    }
    .build(b)
}

fn ensemble(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, targets) = (input(b, node)?, node.count("n_targets", None)?);
    let numbered = |name, default, choices: &[&'static str]| {
        let number = node.int(name, default)?;
        choices
            .get(number as usize)
            .copied()
            .ok_or_else(|| Error::new(format!("{name} cannot be {number}")))
    };
    let aggregate = numbered("aggregate_function", 1, &AGGREGATES)?;
    let (mut forest, weights) =
        (builder(b.dtype(x), targets, aggregate)?, Numbers::of(node, "leaf_weights")?);
    let [ids] = lists(node, "leaf", ["targetids"], ("leaf_weights", weights.len()))?;
    for (id, weight) in ids.iter().zip(weights.iter()) {
        forest.leaf(&mut [(target("leaf_targetids", id, targets)?, weight)]);
    }
    let (modes, thresholds) =
        (Numbers::of(node, "nodes_modes")?, Numbers::of(node, "nodes_splits")?);
    let measure = ("nodes_modes", modes.len());
    require_length(("nodes_splits", thresholds.len()), measure)?;
    let names = [
        "featureids",
        "missing_value_tracks_true",
        "truenodeids",
        "trueleafs",
        "falsenodeids",
        "falseleafs",
    ];
    let [columns, nan_is_true, sides @ ..] = lists(node, "nodes", names, measure)?;
    let reference = |id: i64, is_leaf: bool, holder: &dyn Fn() -> String| {
        let (kind, count) = if is_leaf { ("leaf", ids.len()) } else { ("node", measure.1) };
        ensure!(
            (0..count as i64).contains(&id),
            "{} is {kind} {id}, which is out of range for {count}",
            holder()
        );
        Ok(if is_leaf { TreeNode::Leaf(id as u32) } else { TreeNode::Split(id as u32) })
    };
    let children = (0..measure.1).map(|at| {
        let child = |side: usize| {
            reference(sides[side].get(at), sides[side + 1].get(at) != 0, &|| {
                format!("a child of node {at}")
            })
        };
        Ok([child(0)?, child(2)?])
    });
    let modes = modes.iter().map(|number| {
        match MODES[..7].iter().zip(0..).find(|&(_, own)| f64::from(own) == number) {
            Some((&(_, mode), _)) => Ok(mode),
            None => bail!("nodes_modes cannot hold {number}"),
        }
    });
    let (modes, values) = (
        modes.collect::<Result<Vec<_>>>()?,
        Vec::from_iter(Numbers::of(node, "membership_values")?.iter()),
    );
    let asking = Vec::from_iter((0..modes.len()).filter(|&at| modes[at] == Mode::Member));
    let sets = Vec::from_iter(values.split_inclusive(|value| value.is_nan()));
    ensure!(
        sets.len() == asking.len(),
        "membership_values has {} sets for {} nodes",
        sets.len(),
        asking.len()
    );
    let roots = node
        .required_ints("tree_roots")?
        .iter()
        .map(|&root| reference(root, false, &|| "a root".to_owned()));
    let branches = Branches {
        modes,
        columns,
        thresholds: &|at| thresholds.get(at),
        nan_is_true,
        children: children.collect::<Result<_>>()?,
        members: asking.into_iter().zip(sets).collect(),
        name: &|at| format!("node {at}"),
    };
    let forest = branches.build(forest, &roots.collect::<Result<Vec<_>>>()?)?;
    let scores = aggregated(b, forest, x, aggregate)?;
    let scores = transform(b, numbered("post_transform", 0, &TRANSFORMS)?, scores)?;
    b.cast(scores, b.dtype(node.input(0)?))
}

/// Finds a node of the older operators by its tree and its id.
struct Directory<'a> {
    trees: &'a Ints,
    ids: &'a Ints,
    /// The nodes by tree and id.
    sorted: Vec<u32>,
    /// Where each tree starts in that order.
    starts: FxHashMap<i64, usize>,
}

impl<'a> Directory<'a> {
    fn new(trees: &'a Ints, ids: &'a Ints) -> Result<Self> {
        let key = |at: &u32| (trees.get(*at as usize), ids.get(*at as usize));
        let mut sorted = Vec::from_iter(0..ids.len() as u32);
        sorted.sort_by_key(key);
        let (mut starts, mut last) = (FxHashMap::default(), None);
        for (place, (tree, id)) in sorted.iter().map(key).enumerate() {
            ensure!(last != Some((tree, id)), "tree {tree} has two nodes with the id {id}");
            if last.is_none_or(|(before, _)| before != tree) {
                starts.insert(tree, place);
            }
            last = Some((tree, id));
        }
        Ok(Self { trees, ids, sorted, starts })
    }

    fn find(&self, tree: i64, id: i64) -> Option<usize> {
        let key = |at: &u32| (self.trees.get(*at as usize), self.ids.get(*at as usize));
        // A tree's ids usually count from 0.
        let guess = self.sorted.get(self.starts.get(&tree)?.wrapping_add(id as usize));
        let search = || {
            self.sorted.binary_search_by_key(&(tree, id), key).ok().map(|place| &self.sorted[place])
        };
        guess.filter(|at| key(at) == (tree, id)).or_else(search).map(|&at| at as usize)
    }
}

/// The trees of the older operators, whose lists of votes start with `stem`.
fn listed_trees(
    node: &Node,
    stem: &str,
    dtype: DType,
    targets: usize,
    aggregate: &str,
) -> Result<Forest> {
    let modes = node.raw_texts("nodes_modes")?.map(|text| {
        match MODES.iter().find(|(name, mode)| name.as_bytes() == text && *mode != Mode::Member) {
            Some(&(_, mode)) => Ok(mode),
            None => bail!("nodes_modes cannot hold {:?}", String::from_utf8_lossy(text)),
        }
    });
    let (modes, thresholds) =
        (modes.collect::<Result<Vec<_>>>()?, Numbers::of(node, "nodes_values")?);
    let measure = ("nodes_modes", modes.len());
    require_length(("nodes_values", thresholds.len()), measure)?;
    let names = [
        "treeids",
        "nodeids",
        "featureids",
        "missing_value_tracks_true",
        "truenodeids",
        "falsenodeids",
    ];
    let [trees, ids, columns, nan_is_true, sides @ ..] = lists(node, "nodes", names, measure)?;
    let (directory, name) = (Directory::new(trees, ids)?, |at: usize| {
        format!("node {} of tree {}", ids.get(at), trees.get(at))
    });

    let (weights_name, ids_name) = (format!("{stem}_weights"), format!("{stem}_ids"));
    let weights = Numbers::of(node, &weights_name)?;
    let [vote_trees, voters, voted] =
        lists(node, stem, ["treeids", "nodeids", "ids"], (&weights_name, weights.len()))?;
    // A list of votes for each node: its last vote, and the vote before each.
    let (mut last, mut before) = (vec![u32::MAX; modes.len()], Vec::with_capacity(voters.len()));
    for (vote, (tree, id)) in (0..).zip(vote_trees.iter().zip(voters.iter())) {
        let Some(at) = directory.find(tree, id) else {
            bail!("a vote is from node {id} of tree {tree}, which does not exist")
        };
        before.push(std::mem::replace(&mut last[at], vote));
    }
    let (mut forest, mut votes) = (builder(dtype, targets, aggregate)?, Vec::new());
    let mut nodes = Vec::with_capacity(modes.len());
    for (at, &mode) in modes.iter().enumerate() {
        votes.clear();
        let mut vote = last[at] as usize;
        while let Some(&earlier) = before.get(vote) {
            votes.push((target(&ids_name, voted.get(vote), targets)?, weights.get(vote)));
            vote = earlier as usize;
        }
        votes.reverse();
        nodes.push(if mode == Mode::Leaf {
            forest.leaf(&mut votes)
        } else {
            TreeNode::Split(at as u32)
        });
    }
    drop((last, before));

    let (mut has_parent, mut children) =
        (vec![false; modes.len()], vec![[TreeNode::Leaf(0); 2]; modes.len()]);
    for at in (0..modes.len()).filter(|&at| modes[at] != Mode::Leaf) {
        for (child, side) in children[at].iter_mut().zip(sides) {
            let Some(found) = directory.find(trees.get(at), side.get(at)) else {
                bail!("{} has the child {}, which does not exist", name(at), side.get(at));
            };
            (*child, has_parent[found]) = (nodes[found], true);
        }
    }
    // Trees vote in the file's order. Of several nodes with no parent, the first is the root.
    let mut pending = directory.starts;
    let roots =
        (0..modes.len()).filter(|&at| !has_parent[at] && pending.remove(&trees.get(at)).is_some());
    let (roots, members) = (Vec::from_iter(roots.map(|at| nodes[at])), FxHashMap::default());
    drop((nodes, has_parent, directory.sorted));
    let thresholds = &|at| thresholds.get(at);
    Branches { modes, columns, thresholds, nan_is_true, children, members, name: &name }
        .build(forest, &roots)
}

/// `scores` plus the base value of each column, or one for all.
fn with_base(b: &mut Builder, scores: Value, base: &[f64]) -> Result<Value> {
    if base.is_empty() {
        return Ok(scores);
    }
    let (count, columns) = (base.len(), b.size(scores, 1)?);
    ensure!(
        count == 1 || columns == count as i64,
        "there are {count} base values for {columns} scores"
    );
    let base = b.constant(Array::vector(base.to_vec()))?;
    (of(scores) + of(base).cast(b.dtype(scores))).build(b)
}

fn regressor(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, targets) = (input(b, node)?, node.count("n_targets", Some(1))?);
    let aggregate = node.choice("aggregate_function", &["SUM", "AVERAGE", "MIN", "MAX"])?;
    let forest = listed_trees(node, "target", b.dtype(x), targets, aggregate)?;
    let base = Vec::from_iter(Numbers::of(node, "base_values")?.iter());
    let scores =
        aggregated(b, forest, x, aggregate).and_then(|scores| with_base(b, scores, &base))?;
    transform(b, transform_of(node)?, scores).and_then(|scores| b.cast(scores, DType::F32))
}

fn classifier(b: &mut Builder, node: &Node) -> Result<Vec<Item>> {
    let (x, labels, name) = (input(b, node)?, labels(node)?, transform_of(node)?);
    // For two classes, exporters list the second's score as the first's, and no other.
    let has_one_score = labels.len() == 2
        && node.long_ints("class_ids")?.is_none_or(|ids| ids.iter().all(|id| id == 0));
    let targets = if has_one_score { 1 } else { labels.len() };
    let forest = listed_trees(node, "class", b.dtype(x), targets, "SUM")?;
    let mut base = Vec::from_iter(Numbers::of(node, "base_values")?.iter());
    if has_one_score && base.len() == 2 {
        base.pop();
    }
    // That score is a margin, but for a forest's, which adds up shares of a probability.
    let are_shares = forest.vote_weights.iter().all(|weight| (0.0..=1.0).contains(weight))
        && base.iter().all(|&it| it == 0.0);
    let is_probability = name == "PROBIT" || name == "NONE" && are_shares;
    let mut raw = b.forest(forest, x).and_then(|scores| with_base(b, scores, &base))?;
    if has_one_score {
        raw = both_sides(b, raw, if is_probability { 1.0 } else { 0.0 })?;
    }
    let scores = transform(b, name, raw)?;
    classified(b, node, &labels, raw, scores)
}
