//! Operators that only the compiler's passes make. Each kind of kernel defines its own.

use std::sync::Arc;

use tensorkiln_ir::graph::{Extension, Resolve, apply};
use tensorkiln_ir::{Array, Op, Result, TensorType, Value};

use super::Rewriter;

/// The operand, stored in row-major order. Fusion stops at it.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Materialize;

impl Materialize {
    pub fn op(ty: &TensorType) -> Op {
        Op::Extension(Arc::new(Self), ty.clone())
    }
}

impl Extension for Materialize {
    fn describe(&self) -> String {
        "materialize".to_owned()
    }

    fn evaluate(&self, operands: &[&Array], _: &TensorType, _: Resolve) -> Result<Array> {
        Ok(operands[0].clone())
    }
}

impl Rewriter {
    pub fn private(
        &mut self,
        operator: impl Extension,
        operands: &[Value],
        ty: TensorType,
    ) -> Result<Value> {
        self.emit(Op::Extension(Arc::new(operator), ty), operands)
    }

    pub fn materialize(&mut self, x: Value) -> Result<Value> {
        self.emit(Materialize::op(&self.graph[x].ty), &[x])
    }
}

/// `x` after each of `ops` in turn, for an operator's reference meaning.
pub fn chain(x: &Array, ops: impl IntoIterator<Item = Op>) -> Result<Array> {
    ops.into_iter().try_fold(x.clone(), |x, op| apply(&op, &[&x]))
}
