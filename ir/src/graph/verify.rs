//! The graph's verifier. In the graph and in each nested body, it checks that:
//!
//! - every operand precedes its use, and every node has the type that its rule gives;
//! - the input ports and the `Input` nodes match one to one, and each output is one tensor;
//! - each axis of the outermost inputs is a number or a plain named size;
//! - every size in a node or a guard is defined, and for a node, defined before it;
//! - no `DefineSize` names a size that is already defined;
//! - each state joins an input and an output of one type, once, in the outermost graph.

use rustc_hash::FxHashSet;

use super::{Graph, Op, TensorType, infer};
use crate::{Atom, Dim, Result, Symbol, bail, ensure};

/// The sizes in scope. A late one is told by its name, since passes may rewrite its bound.
#[derive(Clone, Default)]
struct Scope(FxHashSet<(bool, Box<str>)>);

impl Scope {
    fn define(&mut self, symbol: &Symbol) -> bool {
        self.0.insert((symbol.is_late(), symbol.name().into()))
    }

    fn define_late<'a>(&mut self, types: impl IntoIterator<Item = &'a TensorType>) {
        for symbol in types.into_iter().flat_map(|ty| &ty.shape).filter_map(Dim::as_symbol) {
            if symbol.is_late() {
                self.define(symbol);
            }
        }
    }

    fn check(&self, dim: &Dim) -> Result<()> {
        let undefined = dim.any_atom(&mut |atom| match atom {
            Atom::Symbol(symbol) => !self.0.contains(&(symbol.is_late(), symbol.name().into())),
            other => matches!(other, Atom::Index(_)),
        });
        ensure!(!undefined, "the size {dim} is used where it is not defined");
        Ok(())
    }
}

impl Graph {
    /// Checks the rules that every pass may rely on.
    pub fn verify(&self) -> Result<()> {
        let mut scope = Scope::default();
        self.verify_ports()?;
        for port in &self.inputs {
            for dim in self.shape(port.value) {
                match dim.as_symbol() {
                    Some(symbol) if !symbol.is_late() => _ = scope.define(symbol),
                    None if dim.as_const().is_some() => {}
                    _ => bail!("input {:?} has the computed size {dim}", port.name),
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
        self.verify_nodes(scope)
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
            let fits = op(port).is_some_and(|op| op.results().is_none());
            ensure!(fits, "output {:?} is not a tensor", port.name);
        }
        Ok(())
    }

    fn verify_nodes(&self, mut scope: Scope) -> Result<()> {
        for value in self.values() {
            let place = || format!("{value} ({})", self[value].origin);
            self.verify_node(value, &mut scope).map_err(|error| error.at(place()))?;
        }
        self.guards.iter().flat_map(|guard| guard.condition.dims()).try_for_each(|d| scope.check(d))
    }

    fn verify_node(&self, value: super::Value, scope: &mut Scope) -> Result<()> {
        let node = &self[value];
        ensure!(node.operands.iter().all(|&operand| operand < value), "an operand comes later");
        let ty = infer::infer(self, &node.op, &node.operands)?;
        ensure!(ty == node.ty, "the type is {}, but should be {ty}", node.ty);
        let results = node.op.results().unwrap_or_default();
        if let Op::While(_) = node.op {
            scope.define_late(&results);
        }
        for body in node.op.bodies() {
            ensure!(body.states.is_empty(), "a body has state");
            body.verify_ports()?;
            body.verify_nodes(scope.clone())?;
        }
        match &node.op {
            Op::If { .. } => scope.define_late(&results),
            Op::DefineSize(symbol) => {
                ensure!(scope.define(symbol), "the size {symbol} is defined twice");
            }
            _ => {}
        }
        let mut checked = Ok(());
        node.op.map_dims(&mut |dim| {
            checked = checked.clone().and_then(|()| scope.check(dim));
            dim.clone()
        });
        checked
    }
}
