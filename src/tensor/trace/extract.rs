//! Making a graph that can be compiled out of a part of the trace.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tensorkiln_ir::graph::{Guard, State};
use tensorkiln_ir::{self as ir, Dim, Op, Symbol, Value, ensure};
use tensorkiln_ops::{Builder, Sizes};

use super::{Source, Trace};
use crate::tensor::Binding;
use crate::{Result, Tensor, Variable};

/// A whole function as a graph.
pub(crate) struct Captured {
    /// Its last inputs and outputs are the variables.
    pub(crate) graph: ir::Graph,
    pub(crate) variables: Vec<Variable>,
    pub(crate) functions: Vec<Binding>,
    /// The symbolic sizes that were read as numbers, which the graph is therefore fixed to.
    pub(crate) pinned: Vec<Symbol>,
    /// The bytes of the constants that nothing else keeps alive.
    pub(crate) own_bytes: usize,
}

/// Whether a node has to run even if no result reads it: it may have an effect, or define a size.
pub(super) fn must_run(op: &Op) -> bool {
    matches!(op, Op::DefineSize(_) | Op::If { .. } | Op::While(_)) || op.has_effect()
}

impl Trace {
    /// `roots` and all that they read, in order, without looking behind a value that `is_given`.
    pub(super) fn needed(&self, roots: Vec<Value>, is_given: impl Fn(Value) -> bool) -> Vec<Value> {
        let (mut found, mut pending) = (rustc_hash::FxHashSet::default(), roots);
        while let Some(value) = pending.pop() {
            if found.insert(value) && !is_given(value) {
                pending.extend(&self.builder.graph()[value].operands);
            }
        }
        let mut found: Vec<Value> = found.into_iter().collect();
        found.sort_unstable();
        found
    }

    /// Copies `values` and `guards` into `into`. `copies` starts with the leaves, and with any
    /// other value that is given.
    pub(super) fn copy(
        &self,
        into: &mut Builder,
        values: &[Value],
        guards: &[Guard],
        copies: &mut FxHashMap<Value, Value>,
        sizes: &mut Sizes,
    ) -> Result<()> {
        let graph = self.builder.graph();
        let (late, early): (Vec<_>, Vec<_>) =
            guards.iter().partition(|guard| guard.condition.dims().into_iter().any(Dim::is_late));
        early.into_iter().try_for_each(|guard| into.copy_guard(guard, sizes))?;
        let mut yields: FxHashMap<Value, Vec<Value>> = FxHashMap::default();
        for &value in values {
            let node = &graph[value];
            if copies.contains_key(&value) {
                continue;
            }
            if let Op::Result(position) = node.op {
                copies.insert(value, yields[&node.operands[0]][position]);
                continue;
            }
            let operands: Vec<Value> =
                node.operands.iter().map(|operand| copies[operand]).collect();
            let results = into.copy_node(graph, node, &operands, sizes)?;
            match node.op.has_results() {
                true => _ = yields.insert(value, results),
                false => _ = copies.insert(value, results[0]),
            }
        }
        Ok(late.into_iter().try_for_each(|guard| into.copy_guard(guard, sizes))?)
    }

    /// The function's graph, with the named tensors as its outputs.
    pub(crate) fn capture(mut self, outputs: &[&Tensor], names: &[String]) -> Result<Captured> {
        self.builder.set_origin("the function's result");
        let mut results = self.values(outputs)?;
        let (mut names, mut variables) = (names.to_vec(), Vec::<Variable>::new());
        for position in 0..self.leaves.len() {
            let Source::Variable(variable, current) = &self.leaves[position].source else {
                continue;
            };
            let name = variable.name();
            ensure!(
                variables.iter().all(|other| other.name() != name),
                "two variables are called {name:?}"
            );
            names.push(name.to_owned());
            variables.push(variable.clone());
            results
                .push(current.clone().map_or(Ok(self.leaves[position].value), |x| self.value(&x))?);
        }
        let graph = self.builder.graph();
        let kept = graph.values().filter(|&value| must_run(&graph[value].op));
        let needed = self.needed(kept.chain(results.iter().copied()).collect(), |_| false);

        let mut sizes: Sizes =
            self.pinned.iter().map(|size| (size.clone(), self.sizes[size].clone())).collect();
        let (mut into, mut copies, mut own_bytes) = (Builder::new(), FxHashMap::default(), 0);
        // The arguments are the first leaves, so they come before the variables.
        for leaf in &self.leaves {
            let mut ty = graph[leaf.value].ty.clone();
            for size in &mut ty.shape {
                *size =
                    size.as_symbol().and_then(|symbol| sizes.get(symbol)).unwrap_or(size).clone();
            }
            let copy = match &leaf.source {
                Source::Argument(name) => into.input(name, ty)?,
                Source::Variable(variable, _) => into.input(variable.name(), ty)?,
                Source::Constant if needed.binary_search(&leaf.value).is_err() => continue,
                Source::Constant => {
                    let is_own = Arc::strong_count(&leaf.data.0) == 1;
                    own_bytes += if is_own { leaf.data.data()?.bytes().len() } else { 0 };
                    into.set_origin("a constant");
                    into.constant(leaf.data.to_array()?)?
                }
            };
            copies.insert(leaf.value, copy);
        }
        self.copy(&mut into, &needed, &graph.guards, &mut copies, &mut sizes)?;
        names.iter().zip(&results).for_each(|(name, value)| into.output(name, copies[value]));
        let arguments = into.graph().inputs.len() - variables.len();
        for position in 0..variables.len() {
            into.state(State {
                input: arguments + position,
                output: outputs.len() + position,
                append_only: false,
            });
        }
        let graph = into.finish();
        graph.verify().map_err(|error| {
            error.at("a `Dim` is used outside the `jit` or the body that made it")
        })?;
        Ok(Captured { graph, variables, functions: self.functions, pinned: self.pinned, own_bytes })
    }
}
