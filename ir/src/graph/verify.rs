//! The graph's verifier, which every graph passes before it is compiled. In the graph and in each
//! nested body, it checks that:
//!
//! - every operand precedes its use, and every node has the type that its rule gives;
//! - the input ports and the `Input` nodes match one to one, and each output is one tensor;
//! - each axis of the outermost inputs is a number or a plain named size;
//! - every size in a node or a guard is defined, and for a node, defined before it;
//! - no size has overflowed;
//! - each late size is defined by one node of the whole graph, with one value, and has the same
//!   bound wherever it is used;
//! - no bound is seen to be false. One that is not seen to be true is checked when the program runs;
//! - each state joins an input and an output of one type, once, in the outermost graph.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Graph, Node, Op, TensorType, infer};
use crate::{Atom, Dim, Result, Symbol, bail, ensure};

#[derive(Default)]
struct SizeScope {
    /// The sizes that may be used here, in the order of their definitions.
    visible: Vec<Symbol>,
    /// Each size that has been defined anywhere, and whether it is still visible.
    defined: FxHashMap<(bool, Box<str>), (Symbol, bool)>,
}

fn key(symbol: &Symbol) -> (bool, Box<str>) {
    (symbol.is_late(), symbol.name().into())
}

impl SizeScope {
    fn define(&mut self, symbol: &Symbol) -> Result<()> {
        symbol.bound().into_iter().try_for_each(|bound| self.check(bound))?;
        let is_new = self.defined.insert(key(symbol), (symbol.clone(), true)).is_none();
        ensure!(is_new, "the size {symbol} is defined twice");
        self.visible.push(symbol.clone());
        Ok(())
    }

    /// Hides all but the first `count` visible sizes.
    fn leave(&mut self, count: usize) {
        for symbol in self.visible.split_off(count) {
            self.defined.insert(key(&symbol), (symbol, false));
        }
    }

    fn check(&self, dim: &Dim) -> Result<()> {
        ensure!(!dim.has_overflowed(), "a size is too large: it is {dim}");
        let mut problem = None;
        dim.any_atom(&mut |atom| {
            problem = match atom {
                Atom::Symbol(symbol) => match self.defined.get(&key(symbol)) {
                    Some((own, true)) => (own != symbol).then_some("has two different bounds"),
                    _ => Some("is used where it is not defined"),
                },
                Atom::Index(_) => Some("is a loop variable"),
                _ => None,
            };
            problem.is_some()
        });
        problem.map_or(Ok(()), |problem| bail!("the size {dim:#} {problem}"))
    }

    /// Defines the sizes of `types` that get one of two values, as a branch's results and what a loop
    /// carries do. `sources` have the types of those values.
    fn define_passed(&mut self, types: &[TensorType], sources: [Passed<'_>; 2]) -> Result<()> {
        let mut passed: FxHashMap<&Symbol, [&Dim; 2]> = FxHashMap::default();
        let mut new = Vec::new();
        for (position, ty) in types.iter().enumerate() {
            for (axis, size) in ty.shape.iter().enumerate() {
                let values = sources.each_ref().map(|source| match source.kind {
                    Passing::Never => size,
                    _ => &source.types[position].shape[axis],
                });
                // Only where both sides fail can a new size get no value.
                let is_new = |symbol: &&Symbol| {
                    values != [size, size] || !self.defined.contains_key(&key(symbol))
                };
                match size.as_symbol().filter(is_new) {
                    Some(symbol) => {
                        let earlier = passed.insert(symbol, values);
                        ensure!(
                            earlier.is_none_or(|it| it == values),
                            "the size {symbol} has two values"
                        );
                        new.extend(earlier.is_none().then_some((symbol, values)));
                    }
                    None => self.check(size)?,
                }
            }
        }
        for (symbol, values) in new {
            let certain =
                values.into_iter().zip(&sources).filter(|(_, it)| it.kind == Passing::Surely);
            for (value, _) in certain {
                if let Some(bound) = symbol.bound().filter(|&bound| (bound + 1).is_at_most(value)) {
                    bail!("the size {symbol} is {value}, which is more than its bound of {bound}");
                }
            }
            ensure!(symbol.is_late(), "the size {symbol} is used where it is not defined");
            self.define(symbol)?;
        }
        Ok(())
    }
}

/// The values that one side passes on.
struct Passed<'a> {
    types: Vec<&'a TensorType>,
    kind: Passing,
}

/// Whether values are passed, if their side is reached.
#[derive(Clone, Copy, PartialEq)]
enum Passing {
    Surely,
    /// A loop's body may be known to run seldom or not at all.
    Perhaps,
    /// The body fails first, so its values only stand in.
    Never,
}

impl<'a> Passed<'a> {
    fn outputs(body: &'a Graph, skipped: usize, kind: Passing) -> Self {
        let types = body.outputs.iter().skip(skipped).map(|port| &body[port.value].ty).collect();
        let fails = body.guards.iter().any(|guard| guard.condition.decide() == Some(false));
        Self { types, kind: if fails { Passing::Never } else { kind } }
    }
}

impl Graph {
    /// Checks the rules that every pass may rely on.
    pub fn verify(&self) -> Result<()> {
        let mut scope = SizeScope::default();
        self.verify_ports()?;
        for port in &self.inputs {
            for dim in self.shape(port.value) {
                match dim.as_symbol() {
                    // Several axes may have one name.
                    Some(symbol) if !symbol.is_late() => _ = scope.define(symbol),
                    None if dim.as_const().is_some() => {}
                    _ => bail!("input {:?} has the computed size {dim:#}", port.name),
                }
            }
        }
        let (mut inputs, mut outputs) = (FxHashSet::default(), FxHashSet::default());
        for state in &self.states {
            let ports = self.inputs.get(state.input).zip(self.outputs.get(state.output));
            let alike = ports.is_some_and(|(a, b)| self[a.value].ty == self[b.value].ty);
            let fits = alike && inputs.insert(state.input) && outputs.insert(state.output);
            ensure!(fits, "input {} and output {} cannot be a state", state.input, state.output);
        }
        self.verify_nodes(&mut scope)
    }

    fn verify_ports(&self) -> Result<()> {
        let op = |port: &super::Port| self.nodes().get(port.value.position()).map(|node| &node.op);
        for (position, port) in self.inputs.iter().enumerate() {
            let fits = matches!(op(port), Some(Op::Input(own, _)) if *own == position);
            ensure!(fits, "{} is not input {position}", port.value);
        }
        let count = self.nodes().iter().filter(|node| matches!(node.op, Op::Input(..))).count();
        ensure!(count == self.inputs.len(), "an input node has no port");
        for port in &self.outputs {
            let fits = op(port).is_some_and(|op| !op.has_results());
            ensure!(fits, "output {:?} is not a tensor", port.name);
        }
        Ok(())
    }

    fn verify_nodes(&self, scope: &mut SizeScope) -> Result<()> {
        for value in self.values() {
            let place = || format!("{value} ({})", self[value].origin);
            self.verify_node(value, scope).map_err(|error| error.at(place()))?;
        }
        self.guards.iter().flat_map(|guard| guard.condition.dims()).try_for_each(|d| scope.check(d))
    }

    fn verify_node(&self, value: super::Value, scope: &mut SizeScope) -> Result<()> {
        let node = &self[value];
        ensure!(node.operands.iter().all(|&operand| operand < value), "an operand comes later");
        // Typing a branch or a loop reads the ports of its bodies.
        node.op.bodies().iter().try_for_each(|body| body.verify_ports())?;
        let ty = infer::infer(self, &node.op, &node.operands)?;
        ensure!(ty == node.ty, "the type is {:#}, but should be {ty:#}", node.ty);
        self.verify_definitions(node, scope)?;
        let mut checked = Ok(());
        node.op.map_dims(&mut |dim| {
            checked = checked.clone().and_then(|()| scope.check(dim));
            dim.clone()
        });
        checked
    }

    /// Defines the sizes that `node` does, and checks its bodies.
    fn verify_definitions(&self, node: &Node, scope: &mut SizeScope) -> Result<()> {
        let verify_body = |body: &Graph, scope: &mut SizeScope| {
            ensure!(body.states.is_empty(), "a body has state");
            let outer = scope.visible.len();
            body.verify_nodes(scope).map(|()| scope.leave(outer))
        };
        let results = node.op.results().unwrap_or_default();
        results.iter().try_for_each(|ty| infer::checked(ty.clone()).map(drop))?;
        match &node.op {
            Op::DefineSize(symbol) => scope.define(symbol),
            Op::If { bodies, .. } => {
                bodies.iter().try_for_each(|body| verify_body(body, scope))?;
                scope.define_passed(
                    &results,
                    bodies.each_ref().map(|body| Passed::outputs(body, 0, Passing::Surely)),
                )
            }
            Op::While(body) => {
                let types = node.operands[1..].iter().map(|&operand| &self[operand].ty).collect();
                let sources = [
                    Passed { types, kind: Passing::Surely },
                    Passed::outputs(body, 1, Passing::Perhaps),
                ];
                scope.define_passed(&results, sources)?;
                verify_body(body, scope)
            }
            Op::Recur(body, _) => {
                verify_body(body, scope)?;
                results.iter().flat_map(|ty| &ty.shape).try_for_each(|size| scope.check(size))
            }
            _ => Ok(()),
        }
    }
}
