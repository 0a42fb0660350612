//! NumPy's `einsum`, as matrix products of its operands from left to right.

use std::collections::BTreeMap;

use tensorkiln_ir::limits::MAX_RANK;
use tensorkiln_ir::{Dim, Error, Result, Value, bail, ensure};

use crate::{Builder, known};

/// A letter's code. Smaller numbers are the axes of an ellipsis, and line up at its end.
type Label = u8;

struct Term {
    value: Value,
    labels: Vec<Label>,
}

/// The labels of a term whose ellipsis, if it has one, stands for `elided` axes.
fn labels(term: &str, elided: usize) -> Result<Vec<Label>> {
    let (before, after) = term.split_once("...").unwrap_or((term, ""));
    let letters = before.bytes().chain(after.bytes()).all(|c| c.is_ascii_alphabetic());
    ensure!(letters, "{term:?} is no term of an equation");
    let middle =
        (MAX_RANK - elided..MAX_RANK).filter(|_| term.contains("...")).map(|at| at as Label);
    Ok(before.bytes().chain(middle).chain(after.bytes()).collect())
}

impl Builder {
    /// The sums of products that `equation` spells, such as `"ij,jk->ik"`.
    pub fn einsum(&mut self, equation: &str, operands: &[Value]) -> Result<Value> {
        let origin = self.origin().clone();
        let placed = |error: Error| if error.place().is_some() { error } else { error.at(origin) };
        einsum(self, &equation.replace(' ', ""), operands).map_err(placed)
    }
}

fn einsum(b: &mut Builder, equation: &str, inputs: &[Value]) -> Result<Value> {
    let (left, right) = equation.split_once("->").map_or((equation, None), |(l, r)| (l, Some(r)));
    let (mut terms, mut elided) = (Vec::new(), 0);
    known::fixed(b, "the number of operands", &inputs.len().into())?;
    ensure!(
        left.split(',').count() == inputs.len(),
        "{equation:?} does not have {} terms",
        inputs.len()
    );
    let mut uses: BTreeMap<Label, usize> = BTreeMap::new();
    for (text, &value) in left.split(',').zip(inputs) {
        let own = b.rank(value).saturating_sub(text.replace("...", "").len());
        let labels = labels(text, own)?;
        ensure!(labels.len() == b.rank(value), "{text:?} does not fit {}", b.ty(value));
        labels.iter().for_each(|&label| *uses.entry(label).or_default() += 1);
        elided = elided.max(own);
        terms.push(diagonals(b, Term { value, labels })?);
    }
    let result: Vec<Label> = match right {
        Some(text) => labels(text, elided)?,
        None => uses
            .iter()
            .filter(|&(l, &n)| n == 1 || !l.is_ascii_alphabetic())
            .map(|(&l, _)| l)
            .collect(),
    };
    let is_sound =
        result.iter().enumerate().all(|(at, l)| uses.contains_key(l) && !result[..at].contains(l));
    ensure!(is_sound, "the result of {equation:?} has a letter twice, or one that no operand has");
    let last_use: BTreeMap<Label, usize> = terms
        .iter()
        .enumerate()
        .flat_map(|(at, term)| term.labels.iter().map(move |&l| (l, at)))
        .collect();
    let mut total: Option<Term> = None;
    for (at, term) in terms.into_iter().enumerate() {
        let needed = |label: &Label| result.contains(label) || last_use[label] > at;
        total = Some(match total {
            None => sum_unless(b, term, &needed)?,
            Some(total) => contract(b, total, term, &needed)?,
        });
    }
    let Some(total) = total else { bail!("there are no operands") };
    arranged(b, &total, &result)
}

/// `term` with its axes in the order of `labels`.
fn arranged(b: &mut Builder, term: &Term, labels: &[Label]) -> Result<Value> {
    let place = |label| term.labels.iter().position(|own| own == label);
    b.permute(term.value, &labels.iter().filter_map(place).collect::<Vec<_>>())
}

/// `term` with each label once: where one repeats, only the diagonal is kept.
fn diagonals(b: &mut Builder, mut term: Term) -> Result<Term> {
    let repeat = |labels: &[Label]| {
        (0..labels.len())
            .find_map(|at| Some((labels[..at].iter().position(|l| *l == labels[at])?, at)))
    };
    while let Some((first, second)) = repeat(&term.labels) {
        let size = b.size(term.value, first)?;
        let x = b.coerce_axis(term.value, second, &size)?;
        let x = b.move_axis(x, second, first + 1)?;
        let mut shape = b.shape(x);
        shape.splice(first..first + 2, [&size * &size]);
        let x = b.reshape(x, &shape)?;
        term.value = match size.as_const() {
            Some(side) => b.slice(x, first, &Dim::ZERO, side + 1, &size)?,
            None => {
                let (steps, stride) =
                    (b.iota(&size)?, b.size_value(&(size + 1), tensorkiln_ir::DType::I64)?);
                b.mul(steps, stride).and_then(|positions| b.take(x, positions, first))?
            }
        };
        term.labels.remove(second);
    }
    Ok(term)
}

fn sum_unless(b: &mut Builder, term: Term, kept: &dyn Fn(&Label) -> bool) -> Result<Term> {
    let axes: Vec<usize> = (0..term.labels.len()).filter(|&at| !kept(&term.labels[at])).collect();
    let labels = term.labels.into_iter().filter(kept).collect();
    Ok(Term { value: b.sum(term.value, &axes, false)?, labels })
}

fn contract(b: &mut Builder, x: Term, y: Term, needed: &dyn Fn(&Label) -> bool) -> Result<Term> {
    let y = sum_unless(b, y, &|label| needed(label) || x.labels.contains(label))?;
    let (shared, rows): (Vec<Label>, Vec<Label>) =
        x.labels.iter().partition(|l| y.labels.contains(l));
    let (batch, depth): (Vec<Label>, Vec<Label>) = shared.iter().partition(|l| needed(l));
    let columns: Vec<Label> = y.labels.iter().copied().filter(|l| !shared.contains(l)).collect();
    let mut sizes = BTreeMap::new();
    for term in [&x, &y] {
        for (&label, size) in term.labels.iter().zip(b.shape(term.value)) {
            let known: Dim = sizes.get(&label).cloned().unwrap_or(Dim::ONE);
            sizes.insert(label, b.broadcast_shapes(&[known], &[size])?.remove(0));
        }
    }
    let shape =
        |labels: &[Label]| labels.iter().map(|label| sizes[label].clone()).collect::<Vec<_>>();
    let mut matrix = |term: &Term, down: &[Label], across: &[Label]| {
        let labels = [&batch[..], down, across].concat();
        let x = arranged(b, term, &labels).and_then(|x| b.broadcast_to(x, &shape(&labels)))?;
        let sides = [down, across].map(|labels| Dim::product(&shape(labels)));
        b.reshape(x, &[&shape(&batch)[..], &sides].concat())
    };
    let (left, right) = (matrix(&x, &rows, &depth)?, matrix(&y, &depth, &columns)?);
    let product = if depth.is_empty() { b.mul(left, right)? } else { b.matmul(left, right)? };
    let labels = [batch, rows, columns].concat();
    Ok(Term { value: b.reshape(product, &shape(&labels))?, labels })
}
