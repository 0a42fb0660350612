//! `Loop`.
//!
//! A native loop carries values of one rank and kind. Where those change, the first pass is written
//! out before the loop, or failing that all passes are.

use tensorkiln_ir::graph::Condition;
use tensorkiln_ir::limits::{MAX_SEQUENCE, MAX_TENSOR_BYTES};
use tensorkiln_ir::{DType, Dim, Error, Result, Value, bail, ensure};
use tensorkiln_ops::iterate::{Loop, Pass, prepend};
use tensorkiln_ops::{Builder, known, of};

use super::hidden::{empty_tensors, hiding_empty_axes};
use crate::onnx::convert::Converter;
use crate::onnx::convert::carry::{Lesson, carry, learning};
use crate::onnx::convert::node::{Item, Node, items, tensors};
use crate::onnx::convert::operator::{Operator, nested};
use crate::onnx::file::{proto, tensor};

pub(super) const OPERATORS: &[Operator] =
    &[nested("Loop", repeat).note("The body's condition counts even if the node has none")];

/// A loop that carries a sequence is unrolled up to this many passes, which keeps its sizes known.
const UNROLLED_PASSES: usize = 16;

struct Repeat<'a, 'm> {
    stored: &'m proto::Node,
    body: &'m proto::Graph,
    looping: Loop<'a>,
    /// The types that the file gives the stacked values.
    declared: &'m [proto::ValueInfo],
    initial: &'a [Item],
    /// The number of its first pass.
    first: i64,
}

/// The numbers that a file states for a shape, with 0 for any other size, as in ONNX Runtime.
fn stated_shape(declared: &proto::ValueInfo) -> Option<Vec<Dim>> {
    Some(declared.axes()?.iter().map(|axis| axis.size.unwrap_or(0).max(0).into()).collect())
}

fn repeat<'m>(
    converter: &mut Converter<'m>,
    b: &mut Builder,
    node: &Node<'m>,
) -> Result<Vec<Item>> {
    let (body, start) = (node.graph("body")?, node.optional(1)?);
    let initial = node.items.read_all().get(2..).unwrap_or_default();
    let Some(declared) = body.outputs.get(1 + initial.len()..) else {
        bail!("the body yields fewer values than the loop carries");
    };
    // Exporters write the greatest integer for a loop that only its condition ends.
    let limit = match node.optional(0)?.map(|count| (count, known::as_size(b, count))) {
        Some((_, Some(count))) => Some(count.maximum(0)),
        Some((count, None)) => Some(
            of(count).clamp(0, MAX_TENSOR_BYTES).build(b).and_then(|n| b.define_size(n, None))?,
        ),
        None => None,
    };
    let limit = limit.filter(|limit| limit.as_const().is_none_or(|limit| limit < MAX_TENSOR_BYTES));
    let stated = Vec::from_iter(declared.iter().map(stated_shape));
    let looping = Loop { limit: limit.as_ref(), start, stated: &stated };
    let repeat = Repeat { stored: node.stored, body, looping, declared, initial, first: 0 };

    // Only an outermost loop has passes written out, or the work would multiply with the depth.
    if !converter.passes.is_empty() {
        return repeat.looped(converter, b);
    }
    let count = limit.as_ref().map_or(Some(MAX_SEQUENCE), Dim::as_usize);
    let count = count.filter(|_| looping.always_runs(b));
    let unrolls_first = matches!(count, Some(..=UNROLLED_PASSES)) && tensors(initial).is_err();
    if unrolls_first && let Some(results) = tried(converter, b, |c, b| repeat.unrolled(c, b)) {
        return results;
    }
    let error = match repeat.looped(converter, b) {
        Err(error) if !converter.is_final(&error) => error,
        results => return results,
    };
    let (misfit, runs) =
        (converter.misfit, looping.runs(b).and_then(|runs| known::truth(b, runs))?);
    let mut results = tried(converter, b, |c, b| repeat.peeled(c, b, &runs));
    if results.is_none() && !unrolls_first && matches!(count, Some(..=MAX_SEQUENCE)) {
        results = tried(converter, b, |c, b| repeat.unrolled(c, b));
    }
    converter.misfit = misfit;
    results.unwrap_or(Err(error))
}

/// What `convert` gives, or `None` if it fails and another way may be tried.
fn tried<'m>(
    converter: &mut Converter<'m>,
    b: &mut Builder,
    convert: impl FnOnce(&mut Converter<'m>, &mut Builder) -> Result<Vec<Item>>,
) -> Option<Result<Vec<Item>>> {
    match b.attempt(|b| convert(converter, b)) {
        Err(error) if !converter.is_final(&error) => None,
        results => Some(results),
    }
}

impl<'m> Repeat<'_, 'm> {
    fn pass(
        &self,
        converter: &mut Converter<'m>,
        b: &mut Builder,
        at: &Dim,
        carried: Vec<Item>,
    ) -> Result<Pass<Item>> {
        let at = &(at + self.first);
        let mut counters = [b.size_value(at, DType::I64)?, b.scalar(DType::Bool, 1.0)?];
        // ONNX Runtime gives these two an axis if the body declares one.
        for (counter, declared) in counters.iter_mut().zip(&self.body.inputs) {
            *counter = b.with_rank(*counter, declared.axes().map_or(0, <[_]>::len).min(1))?;
        }
        let mut carried = converter.pass(b, self.body, at, [items(counters), carried].concat())?;
        let stacked = tensors(&carried.split_off(1 + self.initial.len()))?;
        Ok(Pass { again: Some(carried.remove(0).tensor()?), carried, stacked })
    }

    fn looped(&self, converter: &mut Converter<'m>, b: &mut Builder) -> Result<Vec<Item>> {
        learning(converter, b, |converter, b, lesson| self.native(converter, b, lesson))
    }

    fn native(
        &self,
        converter: &mut Converter<'m>,
        b: &mut Builder,
        lesson: &mut Lesson,
    ) -> Result<Vec<Item>> {
        let hides = lesson.hides_empty_axes;
        let mut step =
            |converter: &mut Converter<'m>, b: &mut Builder, at: &Dim, carried| match hides {
                true => hiding_empty_axes(
                    converter,
                    b,
                    self.stored,
                    carried,
                    |converter, b, carried| self.pass(converter, b, at, carried),
                ),
                false => self.pass(converter, b, at, carried),
            };
        match carry(converter, b, lesson, self.looping, self.initial, &mut step) {
            Err(error) if !converter.is_final(&error) && !self.looping.always_runs(b) => {
                if converter.misfit
                    && !hides
                    && !empty_tensors(converter, b, self.stored).is_empty()
                {
                    lesson.hides_empty_axes = true;
                    self.native(converter, b, lesson)
                } else if converter.misfit || self.looping.never_runs(b) {
                    self.without_passes(b, error)
                } else {
                    Err(error)
                }
            }
            results => results,
        }
    }

    /// The results of no pass, and the fault `error` if there is one.
    fn without_passes(&self, b: &mut Builder, error: Error) -> Result<Vec<Item>> {
        let mut stacks = Vec::new();
        for declared in self.declared {
            let dtype = declared.tensor().and_then(|ty| tensor::dtype(ty.element.into()).ok());
            let axes = stated_shape(declared).or(self.looping.never_runs(b).then(Vec::new));
            let Some((dtype, axes)) = dtype.zip(axes) else { return Err(error) };
            let shape: Vec<Dim> = [Dim::ZERO].into_iter().chain(axes).collect();
            stacks.push(b.zeros(dtype, &shape)?);
        }
        let runs = self.looping.runs(b).and_then(|runs| known::truth(b, runs))?;
        b.require(Condition::Equal(runs, Dim::ZERO), error)?;
        Ok([self.initial, &items(stacks)].concat())
    }

    /// The first pass, and then a loop for the others. The results' ranks then depend on `runs`.
    fn peeled(
        &self,
        converter: &mut Converter<'m>,
        b: &mut Builder,
        runs: &Dim,
    ) -> Result<Vec<Item>> {
        let scope = b.begin_body();
        let Pass { again, carried, stacked } =
            self.pass(converter, b, &Dim::ZERO, self.initial.to_vec())?;
        let limit = self.looping.limit.map(|limit| (limit - 1).maximum(0));
        let looping = Loop { limit: limit.as_ref(), start: again, ..self.looping };
        let mut results =
            Repeat { looping, initial: &carried, first: 1, ..*self }.looped(converter, b)?;
        let mut types = Vec::new();
        for (rest, first) in results[carried.len()..].iter_mut().zip(stacked) {
            types.push(b.ty(first).clone());
            *rest = Item::Tensor(prepend(b, first, rest.tensor()?)?);
        }
        let what = "the rank of what a loop carries";
        if converter.forks.decide(runs, || known::needs_size(b, what, runs))? {
            return Ok(results);
        }
        b.end_body(scope, Ok(Vec::new()))?;
        let mut results = self.initial.to_vec();
        for ty in types {
            let sizes = ty
                .shape
                .iter()
                .map(|size| if scope.owns(size) { Dim::ZERO } else { size.maximum(0) });
            let shape: Vec<Dim> = [Dim::ZERO].into_iter().chain(sizes).collect();
            results.push(Item::Tensor(b.zeros(ty.dtype, &shape)?));
        }
        Ok(results)
    }

    fn unrolled(&self, converter: &mut Converter<'m>, b: &mut Builder) -> Result<Vec<Item>> {
        let mut carried = self.initial.to_vec();
        let mut columns: Vec<Vec<Value>> = vec![Vec::new(); self.looping.stated.len()];
        let count = self.looping.limit.and_then(Dim::as_usize).unwrap_or(usize::MAX);
        for at in 0..count {
            ensure!(at < MAX_SEQUENCE, "the loop is too long to unroll");
            let pass = self.pass(converter, b, &at.into(), carried)?;
            carried = pass.carried;
            columns.iter_mut().zip(pass.stacked).for_each(|(column, x)| column.push(x));
            match pass.again.and_then(|again| known::as_size(b, again)?.as_const()) {
                Some(0) => break,
                None if at + 1 < count => bail!("the number of passes is not known"),
                _ => {}
            }
        }
        for column in columns {
            carried.push(Item::Tensor(b.stack(&column, 0)?));
        }
        Ok(carried)
    }
}
