//! The parts of a trace that have a scope of their own: bodies of branches and loops, and nested calls.

use tensorkiln_ir::{self as ir, Op, Value};
use tensorkiln_ops::Body;

use super::{Scope, Source, Trace};
use crate::tensor::Kind;
use crate::{Result, Tensor};

impl Trace {
    pub(crate) fn begin_body(&mut self) -> tensorkiln_ops::Scope {
        self.scopes.push(Scope::after(self.builder.graph()));
        self.builder.begin_body()
    }

    /// The tensors that a loop's body gets.
    pub(crate) fn carried(&mut self, types: &[ir::TensorType]) -> Result<Vec<Tensor>> {
        Ok(self.builder.carried(types)?.into_iter().map(|value| self.wrap(value)).collect())
    }

    /// The values at which a gradient stops: the arguments and the state of running nested calls.
    pub(crate) fn given(&mut self) -> &mut Vec<Value> {
        &mut self.given
    }

    /// Splits off a body. The leaves that it was the first to use move out of it.
    pub(crate) fn end_body(
        &mut self,
        scope: tensorkiln_ops::Scope,
        origin: &ir::Origin,
        outputs: &[&Tensor],
    ) -> Result<Body> {
        self.builder.set_origin(origin.clone());
        let outputs = self.values(outputs);
        let start = self.scopes.pop().map_or(0, |scope| scope.nodes);
        let mut body = self.builder.end_body(scope, outputs.map_err(Into::into));
        for (position, leaf) in self.leaves.iter_mut().enumerate() {
            if leaf.value.position() >= start {
                let outer = self.builder.push(Op::Input(position, leaf.data.ir_type()?), &[])?;
                body.iter_mut().for_each(|body| body.hoist(leaf.value, outer));
                leaf.value = outer;
            }
        }
        Ok(body?)
    }

    /// Gives a new tensor for each float of `passed`, and makes gradients stop at those and at the
    /// variables' present values.
    pub(crate) fn enter_call(
        &mut self,
        origin: ir::Origin,
        passed: &[&Tensor],
    ) -> Result<Vec<Tensor>> {
        let mut own = Vec::new();
        for &tensor in passed {
            if !tensor.ir_type()?.dtype.is_float() {
                own.push(tensor.clone());
                continue;
            }
            let copy =
                self.apply(origin.clone(), &[tensor], |_, same| Ok(same.to_vec()))?.remove(0);
            if let Kind::Traced(traced) = &*copy.0 {
                traced.passed.get_or_init(|| tensor.clone());
                self.given.push(traced.value);
            }
            own.push(copy);
        }
        for leaf in &self.leaves {
            if let Source::Variable(_, Some(current)) = &leaf.source
                && let Kind::Traced(traced) = &*current.0
            {
                self.given.push(traced.value);
            }
        }
        Ok(own)
    }
}
