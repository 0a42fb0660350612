//! Answers for nodes that need not be added as they are.

use tensorkiln_ir::{Op, Result, Value};

use crate::Builder;

impl Builder {
    /// A simpler value that equals `op` of `operands`, which are known to be well typed.
    pub(crate) fn fold(&mut self, op: &Op, operands: &[Value]) -> Result<Option<Value>> {
        match (op, operands) {
            (Op::Reshape(shape), &[x]) if matches!(self.graph()[x].op, Op::Reshape(_)) => {
                let source = self.graph()[x].operands[0];
                self.push(Op::Reshape(shape.clone()), &[source]).map(Some)
            }
            _ => Ok(None),
        }
    }
}
