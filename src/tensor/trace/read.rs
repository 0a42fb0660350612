//! Reading a traced tensor, which runs the trace up to that point.
//!
//! Each run also computes the tensors that are still alive, and the next starts from those. So an
//! effect happens once, and the steps of a Rust loop are equal graphs that compile once.

use std::panic::Location;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use tensorkiln_ir::{self as ir, Op, Value, ensure};
use tensorkiln_ops::Builder;

use super::extract::must_run;
use super::{ESCAPED, Source, Trace, Traced, with};
use crate::tensor::{Kind, Shape};
use crate::{Error, Result, Tensor, Variable};

#[derive(Default)]
pub(super) struct Reading {
    /// Why the function is Eager.
    reason: Option<String>,
    /// The nodes and the guards that have run.
    nodes: usize,
    guards: usize,
    /// The tensors made since.
    fresh: Vec<Weak<Kind>>,
    /// Results that cannot be computed again, because an effect or a late size came with them.
    lasting: FxHashMap<Value, Tensor>,
    /// Other results, kept while their traced tensor is alive.
    alive: FxHashMap<Value, (Tensor, Weak<Kind>)>,
}

impl Reading {
    pub(super) fn watch(&mut self, tensor: &Tensor) {
        self.fresh.push(Arc::downgrade(&tensor.0));
    }

    fn known(&self, value: Value) -> Option<&Tensor> {
        self.lasting.get(&value).or_else(|| Some(&self.alive.get(&value)?.0))
    }
}

/// Whether a node with several results is better run again than kept. A scan's include its history.
fn is_repeatable(op: &Op) -> bool {
    matches!(op, Op::Recur(..) | Op::Compound(..)) && !op.has_effect()
}

impl Traced {
    /// The true value, as plain data.
    #[track_caller]
    pub(crate) fn read(&self) -> Result<&Tensor> {
        let place = Location::caller();
        if let Some(data) = self.data.get() {
            return Ok(data);
        }
        let data = match self.passed.get() {
            Some(passed) => passed.computed()?.clone(),
            None => with(|trace| trace.read(self, place))?,
        };
        Ok(self.data.get_or_init(|| data))
    }

    #[track_caller]
    pub(crate) fn shape(&self) -> Result<&[usize]> {
        if let Some(shape) = self.shape.get() {
            return Ok(shape);
        }
        let mut shape = Shape::new();
        for size in &self.ty.shape {
            shape.push(size.as_usize().map_or_else(size_reader(size), Ok)?);
        }
        Ok(self.shape.get_or_init(|| shape))
    }
}

/// What reads a symbolic size as a number, on behalf of the caller.
#[track_caller]
pub(crate) fn size_reader(size: &ir::Dim) -> impl FnOnce() -> Result<usize> {
    let place = Location::caller();
    move || {
        let unknown = || Error::new(format!("the size {size} is not a number here"));
        ensure!(super::is_active(), "{}", unknown());
        with(|trace| {
            let symbols = size.symbols();
            if size.is_late() {
                trace.become_eager("a size that depends on data", place);
                trace.run_so_far(&[])?;
            }
            let value = size.eval(&|symbol| trace.sizes.get(symbol)?.as_const());
            let value = value.and_then(|value| value.try_into().ok()).ok_or_else(unknown)?;
            trace.pinned.extend(symbols.into_iter().filter(|symbol| !symbol.is_late()));
            Ok(value)
        })
    }
}

impl Trace {
    /// Why the function is Eager, if it is.
    pub(crate) fn eager_reason(&self) -> Option<&str> {
        self.reading.reason.as_deref()
    }

    fn become_eager(&mut self, what: &str, place: &Location) {
        let reason = || format!("{what} was read at {}:{}", place.file(), place.line());
        self.reading.reason.get_or_insert_with(reason);
    }

    fn read(&mut self, traced: &Traced, place: &Location) -> Result<Tensor> {
        ensure!(self.scopes.iter().any(|scope| scope.id == traced.scope), "{ESCAPED}");
        ensure!(traced.scope == self.scopes[0].id, "a tensor of a branch or a loop cannot be read");
        if self.reading.reason.is_none() {
            let needed = self.needed(vec![traced.value], |_| false);
            if needed.iter().all(|&value| self.is_same_in_every_call(value)) {
                return Ok(self.run(&needed, &[traced.value], 0..0)?.remove(0));
            }
        }
        self.become_eager("a traced tensor's data", place);
        Ok(self.run_so_far(&[traced.value])?.remove(0))
    }

    fn is_same_in_every_call(&self, value: Value) -> bool {
        let mut is_fixed = true;
        match &self.builder.graph()[value].op {
            &Op::Input(leaf, _) => is_fixed = matches!(self.leaves[leaf].source, Source::Constant),
            op if must_run(op) => is_fixed = false,
            op => {
                op.map_dims(&mut |size| {
                    is_fixed &= size.as_const().is_some();
                    size.clone()
                });
            }
        }
        is_fixed
    }

    /// Runs all that precedes any open body and has not run yet, and gives the `wanted` values.
    fn run_so_far(&mut self, wanted: &[Value]) -> Result<Vec<Tensor>> {
        let graph = self.builder.graph();
        let (nodes, guards) = match self.scopes.get(1) {
            Some(body) => (body.nodes, body.guards),
            None => (graph.nodes().len(), graph.guards.len()),
        };
        let new = graph.values().take(nodes).skip(self.reading.nodes);
        let (mut roots, mut lasting) = (Vec::new(), Vec::new());
        for value in new {
            roots.extend(must_run(&graph[value].op).then_some(value));
            let lasts = match graph[value].op {
                Op::Result(_) => !is_repeatable(&graph[graph[value].operands[0]].op),
                ref op => matches!(op, Op::DefineSize(_)),
            };
            lasting.extend(lasts.then_some(value));
        }
        let alive: Vec<(Value, Weak<Kind>)> = (std::mem::take(&mut self.reading.fresh).into_iter())
            .filter_map(|weak| match &*weak.upgrade()? {
                Kind::Traced(traced) => Some((traced.value, weak)),
                _ => None,
            })
            .collect();
        let outputs =
            [wanted, &lasting, &Vec::from_iter(alive.iter().map(|&(value, _)| value))].concat();
        roots.extend(&outputs);
        let needed = self.needed(roots, |value| self.reading.known(value).is_some());
        let mut results = self.run(&needed, &outputs, self.reading.guards..guards)?;

        let mut rest = results.split_off(wanted.len()).into_iter();
        for (value, data) in lasting.into_iter().zip(&mut rest) {
            let node = &graph[value];
            if let Op::DefineSize(symbol) = &node.op {
                self.sizes.insert(symbol.clone(), data.item::<i64>()?.into());
            }
            for (size, &given) in node.ty.shape.iter().zip(data.shape()?) {
                self.sizes.extend(size.as_symbol().map(|symbol| (symbol.clone(), given.into())));
            }
            self.reading.lasting.insert(value, data);
        }
        self.reading.alive.retain(|_, (_, weak)| weak.strong_count() > 0);
        self.reading
            .alive
            .extend(alive.into_iter().zip(rest).map(|((value, weak), data)| (value, (data, weak))));
        (self.reading.nodes, self.reading.guards) = (nodes, guards);
        Ok(results)
    }

    /// Computes `outputs` from the `needed` nodes, with this call's sizes.
    fn run(
        &self,
        needed: &[Value],
        outputs: &[Value],
        guards: std::ops::Range<usize>,
    ) -> Result<Vec<Tensor>> {
        let graph = self.builder.graph();
        let (mut into, mut copies, mut inputs) = (Builder::new(), FxHashMap::default(), Vec::new());
        for &value in needed {
            let given = match graph[value].op {
                Op::Input(leaf, _) => Some(&self.leaves[leaf].data),
                _ => self.reading.known(value),
            };
            if let Some(data) = given {
                copies.insert(value, into.input("", data.ir_type()?)?);
                inputs.push(data);
            }
        }
        self.copy(&mut into, needed, &graph.guards[guards], &mut copies, &mut self.sizes.clone())?;
        outputs.iter().for_each(|value| into.output("", copies[value]));
        self.programs.run(into.finish(), &inputs, &self.functions)
    }

    /// Runs what is left of the trace, and gives `outputs` as plain data.
    pub(crate) fn compute(&mut self, outputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.builder.set_origin("the function's result");
        self.reading.fresh.clear();
        self.values(outputs).and_then(|wanted| self.run_so_far(&wanted))
    }

    /// Ends an Eager call: computes `outputs` and stores the variables. It gives `None`, and
    /// stores nothing, if another thread has changed a variable since this call first read it.
    pub(crate) fn conclude(mut self, outputs: &[&Tensor]) -> Result<Option<Vec<Tensor>>> {
        let (mut variables, mut before, mut updates) = (Vec::new(), Vec::new(), Vec::new());
        for leaf in &self.leaves {
            if let Source::Variable(variable, current) = &leaf.source {
                updates.extend(current.clone().map(|current| (variables.len(), current)));
                variables.push(variable.clone());
                before.push(leaf.data.identity());
            }
        }
        let mut results =
            self.compute(&[outputs, &Vec::from_iter(updates.iter().map(|(_, x)| x))].concat())?;
        let mut held = Variable::hold_all(&variables)?;
        if !held.iter().map(|value| value.identity()).eq(before) {
            return Ok(None);
        }
        for ((position, _), value) in updates.iter().zip(results.split_off(outputs.len())) {
            *held[*position] = value;
        }
        Ok(Some(results))
    }
}
