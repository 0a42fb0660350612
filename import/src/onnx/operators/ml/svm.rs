//! Support vector machines, as LIBSVM evaluates them.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::{Array, DType, Dim, Result, Value, bail, ensure};
use tensorkiln_ops::iterate::{Pass, counted, iterate};
use tensorkiln_ops::{Builder, of};

use super::scores::{both_sides, classified, labels, transform, transform_of};
use super::{as_reals, columns, fitted, required_floats, rows, vector};
use crate::onnx::convert::node::{Item, Node};
use crate::onnx::convert::operator::{Operator, nested, one};

pub const OPERATORS: &[Operator] = &[
    nested("SVMClassifier", |_, b, n| classifier(b, n))
        .note("Votes decide the label, even with probabilities"),
    one("SVMRegressor", regressor),
];

/// The kernel of each row of `x` with each of `count` support vectors.
fn similarities(b: &mut Builder, node: &Node, x: Value, count: usize) -> Result<Value> {
    let vectors = columns(b, node, "support_vectors", count, x)?;
    let (x, kind) = (
        fitted(b, x, vectors)?,
        node.choice("kernel_type", &["LINEAR", "POLY", "RBF", "SIGMOID"])?,
    );
    let [gamma, offset, degree] = match *node.floats("kernel_params")?.unwrap_or_default() {
        [] => [0.0; 3],
        [gamma, offset, degree] => [gamma, offset, degree].map(f64::from),
        _ => bail!("kernel_params needs three values"),
    };
    if kind == "RBF" {
        // From differences: a product would cancel away the distance between large values.
        // Negating the vectors has them stored transposed, so that they go across the lanes.
        let squares = (of(b.unsqueeze(x, 2)?) + -of(vectors)).square().build(b)?;
        return (of(b.sum(squares, &[1], false)?) * -gamma).exp().build(b);
    }
    let product = b.matmul(x, vectors)?;
    match kind {
        "POLY" => (of(product) * gamma + offset).pow(degree).build(b),
        "SIGMOID" => (of(product) * gamma + offset).tanh().build(b),
        _ => Ok(product),
    }
}

/// The scores of a machine with no support vectors, which is a linear model.
fn linear(b: &mut Builder, node: &Node, x: Value, count: usize) -> Result<Value> {
    node.ignore(&["kernel_type", "kernel_params", "support_vectors", "prob_a", "prob_b"]);
    let weights = columns(b, node, "coefficients", count, x)?;
    let product = fitted(b, x, weights).and_then(|x| b.matmul(x, weights))?;
    b.add(product, f64::from(required_floats(node, "rho")?[0]))
}

fn regressor(b: &mut Builder, node: &Node) -> Result<Value> {
    let x = rows(b, node).and_then(|x| as_reals(b, x))?;
    let mut scores = if node.int("n_supports", 0)? == 0 {
        linear(b, node, x, 1)?
    } else {
        let (count, weights) =
            (node.count("n_supports", None)?, required_floats(node, "coefficients")?);
        ensure!(
            weights.len() == count,
            "there are {} coefficients for {count} vectors",
            weights.len()
        );
        let terms = (of(similarities(b, node, x, count)?) * vector(b, weights, x)?).build(b)?;
        (of(b.sum(terms, &[1], true)?) + f64::from(required_floats(node, "rho")?[0])).build(b)?
    };
    if node.is_nonzero("one_class")? {
        scores = of(scores).gt(0.0).select(1.0, -1.0).cast(b.dtype(x)).build(b)?;
    }
    transform(b, transform_of(node)?, scores).and_then(|scores| b.cast(scores, DType::F32))
}

/// Every two of some classes, in the order (0, 1), (0, 2), .., (1, 2), ..
struct Pairs {
    classes: usize,
}

impl Pairs {
    fn count(&self) -> usize {
        self.classes * (self.classes - 1) / 2
    }

    fn all(&self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.classes).flat_map(|i| (i + 1..self.classes).map(move |j| (i, j)))
    }

    /// The attribute `name`, which has a number for each pair.
    fn numbers(&self, b: &mut Builder, node: &Node, name: &str, like: Value) -> Result<Value> {
        let (numbers, count) = (required_floats(node, name)?, self.count());
        ensure!(
            numbers.len() == count,
            "{name} has {} values for {count} pairs of classes",
            numbers.len()
        );
        vector(b, numbers, like)
    }

    /// For each row, the matrix with a pair's `first` at (i, j), its `second` at (j, i), and else 0.
    fn matrix(&self, b: &mut Builder, first: Value, second: Value) -> Result<Value> {
        let mut places = vec![2 * self.count() as i64; self.classes * self.classes];
        for ((i, j), pair) in self.all().zip(0..) {
            places[i * self.classes + j] = pair;
            places[j * self.classes + i] = pair + self.count() as i64;
        }
        let both = b.concat(&[first, second], 1)?;
        let padded = b.pad(both, 1, &Dim::ZERO, &Dim::ONE, 0)?;
        let places = b.constant(Array::from_vec(places, &[self.classes; 2])?)?;
        b.take(padded, places, 1)
    }
}

/// For each row and pair of classes, a score that is positive for the first.
fn decisions(
    b: &mut Builder,
    node: &Node,
    x: Value,
    pairs: &Pairs,
    sizes: &[i64],
) -> Result<Value> {
    let (others, rho) = (pairs.classes - 1, pairs.numbers(b, node, "rho", x)?);
    let weights = columns(b, node, "coefficients", others, x)?;
    let count = b.size(weights, 0)?.constant();
    let listed =
        sizes.iter().try_fold(0i64, |sum, &size| sum.checked_add(size).filter(|_| size >= 0));
    let fits = sizes.len() == pairs.classes && listed == Some(count);
    ensure!(fits, "vectors_per_class does not fit {} classes and {count} vectors", pairs.classes);
    let kernel = similarities(b, node, x, count as usize)?;
    let terms = (of(b.unsqueeze(kernel, 1)?) * b.transpose(weights, 0, 1)?).build(b)?;
    // What each class's vectors add against each other class.
    let (mut sums, mut start) = (Vec::new(), 0);
    for &size in sizes {
        sums.push(b.narrow(terms, 2, start, size).and_then(|own| b.sum(own, &[2], false))?);
        start += size;
    }
    let sums = b.concat(&sums, 1)?;
    let mut side = |place: &dyn Fn((usize, usize)) -> usize| {
        let places =
            b.constant(Array::vector(pairs.all().map(|pair| place(pair) as i64).collect()))?;
        b.take(sums, places, 1)
    };
    (of(side(&|(i, j)| i * others + j - 1)?) + side(&|(i, j)| j * others + i)? + rho).build(b)
}

/// The probabilities of the classes that best fit those of the pairs, `odds[row][i][j]`, by the second
/// method of Wu, Lin and Weng. It ends for each row when LIBSVM would, since that decides the digits.
fn couple(b: &mut Builder, odds: Value, classes: usize) -> Result<Value> {
    let (against, class) = (b.transpose(odds, 1, 2)?, b.iota(&classes.into())?);
    let squares = b.square(against).and_then(|squares| b.sum(squares, &[2], true))?;
    let q = of(b.unsqueeze(class, 1)?).eq(class).select(squares, -(of(odds) * against)).build(b)?;
    let even = b.squeeze(squares, 2).and_then(|like| b.full_like(like, 1.0 / classes as f64))?;
    let most = Dim::from(classes.max(100));
    let results = iterate(b, Some(&most), None, &[even], &mut |b, _, carried| {
        let p = carried[0];
        let qp =
            (of(q) * b.unsqueeze(p, 1)?).build(b).and_then(|terms| b.sum(terms, &[2], false))?;
        let pqp = b.mul(p, qp).and_then(|terms| b.sum(terms, &[1], true))?;
        let errors = (of(qp) - pqp).abs().ge(0.005 / classes as f64).build(b)?;
        let is_open = b.reduce(Reduction::Max, errors, &[1], true)?;
        let swept = counted(b, &classes.into(), &[p, qp, pqp], &mut |b, t, carried| {
            let (row, own) = (b.index_axis(q, 1, t)?, of(b.narrow(carried[1], 1, t, 1)?));
            let diagonal = b.narrow(row, 1, t, 1)?;
            let change = (of(carried[2]) - &own) / diagonal;
            let scale = &change + 1.0;
            let next = [
                (of(carried[0]) + of(class).eq(t).select(&change, 0.0)) / &scale,
                (of(carried[1]) + &change * row) / &scale,
                (of(carried[2]) + &change * (&change * diagonal + own * 2.0)) / scale.square(),
            ];
            Ok(Pass::carrying(next.iter().map(|it| it.build(b)).collect::<Result<_>>()?))
        })?;
        let again = b.reduce(Reduction::Max, is_open, &[0, 1], false)?;
        Ok(Pass { again: Some(again), ..Pass::carrying(vec![b.select(is_open, swept[0], p)?]) })
    })?;
    Ok(results[0])
}

fn classifier(b: &mut Builder, node: &Node) -> Result<Vec<Item>> {
    let (labels, x) = (labels(node)?, rows(b, node).and_then(|x| as_reals(b, x))?);
    let (pairs, sizes) =
        (Pairs { classes: labels.len() }, node.ints("vectors_per_class")?.unwrap_or_default());
    let (ranking, scores) = if sizes.iter().all(|&size| size == 0) {
        linear(b, node, x, labels.len()).map(|scores| (scores, scores))?
    } else {
        ensure!(labels.len() > 1, "support vectors need two classes or more");
        let decisions = decisions(b, node, x, &pairs, sizes)?;
        let wins = of(decisions).gt(0.0).cast(DType::I32);
        let (wins, losses) = (wins.build(b)?, (of(1) - wins).build(b)?);
        let votes = pairs.matrix(b, wins, losses).and_then(|all| b.sum(all, &[2], false))?;
        let scores = if node.floats("prob_a")?.is_some_and(|slopes| !slopes.is_empty()) {
            let [slopes, offsets] =
                ["prob_a", "prob_b"].map(|name| pairs.numbers(b, node, name, x));
            let odds = (-(of(decisions) * slopes? + offsets?))
                .cast(DType::F64)
                .sigmoid()
                .clamp(1e-7, 1.0 - 1e-7);
            let (first, second) = (odds.build(b)?, (of(1.0) - odds).build(b)?);
            pairs.matrix(b, first, second).and_then(|odds| couple(b, odds, pairs.classes))?
        } else if pairs.classes == 2 {
            both_sides(b, decisions, 0.0)?
        } else {
            decisions
        };
        node.ignore(&["prob_b"]);
        (votes, scores)
    };
    let scores = transform(b, transform_of(node)?, scores)?;
    classified(b, node, &labels, ranking, scores)
}
