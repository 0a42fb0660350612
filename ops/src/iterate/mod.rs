//! Native loops that count their passes and stack one tensor from each.

mod stack;

use std::collections::BTreeSet;

use tensorkiln_ir::{DType, Dim, Result, TensorType, Value};

use self::stack::Stack;
pub use self::stack::{append, prepend, reserve, write};
use crate::{Builder, Scope, known, of};

/// What one pass yields.
pub struct Pass<T = Value> {
    /// Whether to go on, if the body has a say.
    pub again: Option<Value>,
    /// What the next pass takes.
    pub carried: Vec<T>,
    /// One element of each stack.
    pub stacked: Vec<Value>,
}

impl<T> Pass<T> {
    /// A pass that stacks nothing.
    pub fn carrying(carried: Vec<T>) -> Self {
        Self { again: None, carried, stacked: Vec::new() }
    }
}

/// Builds a pass from its number and the carried values. It is called again if a size varies.
pub type Step<'a> = &'a mut dyn FnMut(&mut Builder, &Dim, &[Value]) -> Result<Pass>;

/// The sizes that change from pass to pass, each as (carried value, axis).
pub type Varying = BTreeSet<(usize, usize)>;

/// The slice of `x` that pass `at` reads. A body must have types even if it never runs.
pub fn element(b: &mut Builder, x: Value, axis: usize, at: &Dim) -> Result<Value> {
    let mut shape = b.shape(x);
    if b.size(x, axis)?.is_at_most(0) {
        shape.remove(axis);
        return b.zeros(b.dtype(x), &shape);
    }
    b.index_axis(x, axis, at)
}

/// Makes `count` passes, and gives the last carried values and then the stacks.
pub fn counted(b: &mut Builder, count: &Dim, initial: &[Value], step: Step) -> Result<Vec<Value>> {
    iterate(b, Some(count), None, initial, step)
}

/// As [`counted`], making passes while `start` and then each `again` holds, up to any `limit`.
pub fn iterate(
    b: &mut Builder,
    limit: Option<&Dim>,
    start: Option<Value>,
    initial: &[Value],
    step: Step,
) -> Result<Vec<Value>> {
    Ok(Loop { limit, start, stated: &[] }.build(b, initial, &mut Varying::new(), step)?.0)
}

/// When a loop ends.
#[derive(Clone, Copy)]
pub struct Loop<'a> {
    /// The most passes.
    pub limit: Option<&'a Dim>,
    /// Whether to make the first pass.
    pub start: Option<Value>,
    /// For each stacked value, the sizes that it has if there is no pass, where only a pass would tell.
    pub stated: &'a [Option<Vec<Dim>>],
}

/// What a body has shown, beside its outputs.
#[derive(Default)]
struct Findings {
    stacks: Vec<Stack>,
    /// The number of passes, if it is known before the first.
    count: Option<Dim>,
}

fn holds(b: &Builder, condition: Value) -> bool {
    known::as_size(b, condition).is_some_and(|holds| holds == 1)
}

impl Loop<'_> {
    fn starts(&self, b: &Builder) -> bool {
        self.start.is_none_or(|start| holds(b, start))
    }

    /// Whether it is known to make a pass.
    pub fn always_runs(&self, b: &Builder) -> bool {
        self.starts(b) && self.limit.is_none_or(|limit| Dim::ONE.is_at_most(limit))
    }

    /// Whether it is known to make none.
    pub fn never_runs(&self, b: &Builder) -> bool {
        self.limit.is_some_and(|limit| limit.is_at_most(0))
            || self.start.and_then(|start| known::as_size(b, start)).is_some_and(|holds| holds == 0)
    }

    /// Whether pass `at` is made, given the verdict of the one before it.
    fn proceeds(&self, b: &mut Builder, at: Value, again: Option<Value>) -> Result<Value> {
        let again = match again {
            Some(again) => b.reshape(again, &[])?,
            None => b.scalar(DType::Bool, 1.0)?,
        };
        self.limit.map_or(Ok(again), |limit| (of(at).lt(limit) & again).build(b))
    }

    /// Whether there is a first pass.
    pub fn runs(&self, b: &mut Builder) -> Result<Value> {
        let zero = b.scalar(DType::I64, 0.0)?;
        self.proceeds(b, zero, self.start)
    }

    /// The last carried values and the stacks, and the number of passes if it is known beforehand.
    /// Sizes that turn out to vary are added to `varying`.
    pub fn build(
        &self,
        b: &mut Builder,
        initial: &[Value],
        varying: &mut Varying,
        step: Step,
    ) -> Result<(Vec<Value>, Option<Dim>)> {
        if self.starts(b) && self.limit.is_some_and(|limit| *limit == 1) {
            let Pass { mut carried, stacked, .. } = step(b, &Dim::ZERO, initial)?;
            for element in stacked {
                carried.push(b.unsqueeze(element, 0)?);
            }
            return Ok((carried, Some(Dim::ONE)));
        }
        let (origin, first) = (b.origin().clone(), self.runs(b)?);
        let mut state = [&[b.scalar(DType::I64, 0.0)?], initial].concat();
        let (body, mut types, found) = loop {
            let (scope, mut found) = (b.begin_body(), Findings::default());
            let mut types: Vec<TensorType> = state.iter().map(|&x| b.ty(x).clone()).collect();
            for &(position, axis) in varying.iter() {
                if let Some(size) = types.get_mut(1 + position).and_then(|t| t.shape.get_mut(axis))
                {
                    *size = b.late_symbol(None).into();
                }
            }
            let outputs = self.pass(b, scope, &types, step, &mut found);
            b.set_origin(origin.clone());
            let (body, known) = (b.end_body(scope, outputs)?, varying.len());
            for (position, (ty, next)) in types[1..].iter().zip(&body.types()[2..]).enumerate() {
                let axes =
                    (0..ty.rank().min(next.rank())).filter(|&a| ty.shape[a] != next.shape[a]);
                varying.extend(axes.map(|axis| (position, axis)));
            }
            if varying.len() == known {
                break (body, types, found);
            }
        };
        for (at, stack) in found.stacks.iter().enumerate() {
            state.extend(stack.initial(b, self.stated.get(at).and_then(Option::as_deref))?);
            types.extend_from_slice(stack.types());
        }
        let mut count = Some(Dim::ZERO);
        if !self.never_runs(b) {
            let results = b.repeat(first, &state, &mut types, body)?;
            state =
                results.ok_or_else(|| b.error("a size that the loop carries does not settle"))?;
            count = found.count;
        }
        let (mut results, mut stores) =
            (state[1..=initial.len()].to_vec(), &state[1 + initial.len()..]);
        for stack in &found.stacks {
            let length = count.clone().map_or_else(|| b.define_size(state[0], None), Ok)?;
            let own;
            (own, stores) = stores.split_at(stack.types().len());
            results.push(stack.finish(b, own, &length)?);
        }
        Ok((results, count))
    }

    /// Maps (passes made, carried.., stores..) to whether to go on, and then the same.
    fn pass(
        &self,
        b: &mut Builder,
        scope: Scope,
        types: &[TensorType],
        step: Step,
        found: &mut Findings,
    ) -> Result<Vec<Value>> {
        let (state, never_runs) = (b.carried(types)?, self.never_runs(b));
        let last = self.limit.filter(|_| !never_runs).map(|limit| limit - 1);
        let at = b.define_size(state[0], last)?;
        let pass = step(b, &at, &state[1..])?;
        let again = pass.again.filter(|&again| !holds(b, again));
        found.count = self.limit.filter(|_| self.starts(b) && again.is_none()).cloned();
        let count = if never_runs { Some(Dim::ZERO) } else { found.count.clone() };
        let made = b.add(state[0], 1)?;
        let mut next = [vec![self.proceeds(b, made, again)?, made], pass.carried].concat();
        for element in pass.stacked {
            let stack = Stack::new(b, scope, element, count.as_ref(), self.always_runs(b));
            let stores = b.carried(stack.types())?;
            next.extend(if never_runs { stores } else { stack.push(b, &stores, &at, element)? });
            found.stacks.push(stack);
        }
        Ok(next)
    }
}
