//! Native loops that count their passes and stack one tensor from each, as ONNX's loops do.
//!
//! A stack is allocated once and written in place. Where the number of passes is not known
//! beforehand, an outer loop doubles it, so the work stays linear.

use tensorkiln_ir::graph::Condition;
use tensorkiln_ir::{DType, Dim, Result, TensorType, Value, ensure};
use tensorkiln_ops::Builder;

use super::indexing::{select, zeros};
use crate::onnx::formula::of;
use crate::onnx::known;

/// What one pass yields.
pub struct Pass {
    /// Whether to go on, if the body has a say.
    pub again: Option<Value>,
    pub carried: Vec<Value>,
    pub stacked: Vec<Value>,
}

impl Pass {
    pub fn carrying(carried: Vec<Value>) -> Self {
        Self { again: None, carried, stacked: Vec::new() }
    }
}

/// Builds a pass from its number and the carried values. It may be called several times.
pub type Step<'a> = &'a mut dyn FnMut(&mut Builder, &Dim, &[Value]) -> Result<Pass>;

/// The slice of `x` that pass `at` reads. A body must have types even if it never runs.
pub fn element(b: &mut Builder, x: Value, axis: usize, at: &Dim) -> Result<Value> {
    let mut shape = b.shape(x);
    if b.size(x, axis)? == 0 {
        shape.remove(axis);
        return zeros(b, b.dtype(x), &shape);
    }
    select(b, x, axis, at)
}

/// Makes `count` passes, and gives the last carried values and then the `stacks` stacks.
pub fn counted(
    b: &mut Builder,
    count: &Dim,
    initial: &[Value],
    stacks: usize,
    step: Step,
) -> Result<Vec<Value>> {
    iterate(b, Some(count), None, initial, stacks, step)
}

/// As [`counted`], making passes while `start` and then each `again` holds, up to any `limit`.
pub fn iterate(
    b: &mut Builder,
    limit: Option<&Dim>,
    start: Option<Value>,
    initial: &[Value],
    stacks: usize,
    step: Step,
) -> Result<Vec<Value>> {
    let start = match start {
        Some(start) => b.reshape(start, &[])?,
        None => b.scalar(DType::Bool, 1.0)?,
    };
    let starts = known::as_size(b, start).is_some_and(|holds| holds == 1);
    if starts && limit.is_some_and(|limit| *limit == 1) {
        let Pass { mut carried, stacked, .. } = step(b, &Dim::ZERO, initial)?;
        for element in stacked {
            carried.push(b.unsqueeze(element, 0)?);
        }
        return Ok(carried);
    }
    let mut looping = Loop {
        limit,
        step,
        carried: initial.len(),
        stops: false,
        varies: false,
        types: Vec::new(),
    };
    let state = [&[b.scalar(DType::I64, 0.0)?, start], initial].concat();
    if stacks == 0 {
        return Ok(looping.run(b, limit, &state, &mut |_, _, _, _| Ok(Vec::new()))?.split_off(2));
    }
    // A first attempt, which is thrown away, shows what is stacked and whether the body may stop.
    let scope = b.begin_body();
    let attempt = looping.run(b, limit, &state, &mut |_, _, _, _| Ok(Vec::new()));
    looping.varies = looping.types.iter().flat_map(|ty| &ty.shape).any(|size| scope.owns(size));
    b.end_body(scope, attempt)?;
    match limit {
        _ if looping.varies => looping.appending(b, state),
        Some(limit) if starts && !looping.stops => looping.in_place(b, state, limit),
        _ => looping.doubling(b, state),
    }
}

/// Maps (pass, stores, stacked values) to the next stores.
type Store<'a> = &'a mut dyn FnMut(&mut Builder, &Dim, &[Value], &[Value]) -> Result<Vec<Value>>;

/// A loop's state is (passes made, whether to go on, carried.., stores..).
struct Loop<'a> {
    limit: Option<&'a Dim>,
    step: Step<'a>,
    carried: usize,
    /// Whether the body may end the loop.
    stops: bool,
    /// Whether the shape of a stacked value is known only inside the loop.
    varies: bool,
    /// The types of the stacked values.
    types: Vec<TensorType>,
}

fn proceeds(b: &mut Builder, state: &[Value], limit: Option<&Dim>) -> Result<Value> {
    match limit {
        Some(limit) => (of(state[0]).lt(limit) & state[1]).build(b),
        None => Ok(state[1]),
    }
}

impl Loop<'_> {
    /// Makes passes until the body stops or `end` have been made.
    fn run(
        &mut self,
        b: &mut Builder,
        end: Option<&Dim>,
        state: &[Value],
        store: Store,
    ) -> Result<Vec<Value>> {
        let first = proceeds(b, state, end)?;
        b.while_loop(first, state, |b, state| {
            let last = self.limit.filter(|&limit| *limit != 0).map(|limit| limit - 1);
            let at = b.define_size(state[0], last)?;
            let (carried, stores) = state[2..].split_at(self.carried);
            let pass = (self.step)(b, &at, carried)?;
            let again = pass.again.filter(|&x| known::as_size(b, x).is_none_or(|holds| holds != 1));
            self.stops = again.is_some();
            self.types = pass.stacked.iter().map(|&x| b.ty(x).clone()).collect();
            let again = match again {
                Some(again) => b.reshape(again, &[])?,
                None => b.scalar(DType::Bool, 1.0)?,
            };
            let counters = vec![b.add(state[0], 1)?, again];
            let next = [counters, pass.carried, store(b, &at, stores, &pass.stacked)?].concat();
            Ok((proceeds(b, &next, end)?, next))
        })
    }

    fn with_stacks(
        &self,
        b: &mut Builder,
        mut state: Vec<Value>,
        length: &Dim,
    ) -> Result<Vec<Value>> {
        for ty in &self.types {
            state.push(zeros(b, ty.dtype, &[std::slice::from_ref(length), &ty.shape].concat())?);
        }
        Ok(state)
    }

    fn in_place(&mut self, b: &mut Builder, state: Vec<Value>, count: &Dim) -> Result<Vec<Value>> {
        let mut state = self.with_stacks(b, state, count)?;
        if *count != 0 {
            state = self.run(b, Some(count), &state, &mut write)?;
        }
        Ok(state.split_off(2))
    }

    fn doubling(&mut self, b: &mut Builder, state: Vec<Value>) -> Result<Vec<Value>> {
        let (state, limit, stores) =
            (self.with_stacks(b, state, &Dim::ZERO)?, self.limit, 2 + self.carried);
        let first = proceeds(b, &state, limit)?;
        let mut state = b.while_loop(first, &state, |b, state| {
            let wanted = (of(state[0]) * 2 + 8).build(b)?;
            let room = b.define_size(wanted, None)?;
            let mut state = state.to_vec();
            for stack in &mut state[stores..] {
                let grown = b.pad(*stack, 0, &Dim::ZERO, &room, 0.0)?;
                *stack = b.narrow(grown, 0, 0, &room)?;
            }
            let end = limit.map_or(room.clone(), |limit| limit.minimum(&room));
            let state = self.run(b, Some(&end), &state, &mut write)?;
            Ok((proceeds(b, &state, limit)?, state))
        })?;
        let count = b.define_size(state[0], None)?;
        for stack in &mut state[stores..] {
            *stack = b.narrow(*stack, 0, 0, &count)?;
        }
        Ok(state.split_off(2))
    }

    /// Keeps each stack as its elements so far, and the shape that they have.
    fn appending(&mut self, b: &mut Builder, mut state: Vec<Value>) -> Result<Vec<Value>> {
        for ty in &self.types {
            state.extend([
                zeros(b, ty.dtype, &[Dim::ZERO])?,
                zeros(b, DType::I64, &[ty.rank().into()])?,
            ]);
        }
        let mut state = self.run(b, self.limit, &state, &mut append)?;
        let (count, stores) = (b.define_size(state[0], None)?, state.split_off(2 + self.carried));
        for store in stores.chunks_exact(2) {
            let shape = [vec![count.clone()], known::sizes(b, store[1])?].concat();
            state.push(b.reshape(store[0], &shape)?);
        }
        Ok(state.split_off(2))
    }
}

fn write(b: &mut Builder, at: &Dim, stacks: &[Value], elements: &[Value]) -> Result<Vec<Value>> {
    let one = |(&stack, &element): (&Value, &Value)| {
        let element = b.coerce(element, &b.shape(stack)[1..])?;
        let mut starts = vec![Dim::ZERO; b.rank(stack)];
        starts[0] = at.clone();
        let element = b.unsqueeze(element, 0)?;
        b.update_slice(stack, element, &starts)
    };
    stacks.iter().zip(elements).map(one).collect()
}

fn append(b: &mut Builder, at: &Dim, stores: &[Value], elements: &[Value]) -> Result<Vec<Value>> {
    ensure!(stores.len() == 2 * elements.len(), "a loop's outputs changed in number");
    let mut next = Vec::new();
    for (store, &element) in stores.chunks_exact(2).zip(elements) {
        let shape = b.shape(element);
        for (before, size) in known::sizes(b, store[1])?.into_iter().zip(&shape) {
            let same = Condition::Equal(before * at, size * at);
            b.require(same, "a scan output must have the same shape in every pass")?;
        }
        let flat = b.reshape(element, &[Dim::product(&shape)])?;
        next.extend([b.concat(&[store[0], flat], 0)?, b.sizes(&shape)?]);
    }
    Ok(next)
}
