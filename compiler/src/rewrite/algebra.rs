//! Rewrites of one node that never change a bit: folding, and the algebra of views.

use tensorkiln_ir::{Array, Dim, Op, Result, Value};

use super::Rewriter;

/// The interpreter folds nodes up to this many elements. Above it, a compiled recipe is quicker.
const FOLDED_ELEMENTS: usize = 2048;

impl Rewriter {
    /// The contents of `value`, if it is small and its operands are constants.
    pub(super) fn fold(&self, value: Value) -> Option<Array> {
        let node = &self.graph[value];
        if let Op::Sizes(sizes) = &node.op {
            return sizes.iter().map(Dim::as_const).collect::<Option<_>>().map(Array::vector);
        }
        if let (Op::Reshape(_), Some(array)) =
            (&node.op, self.graph.constant(*node.operands.first()?))
        {
            return array.reshape(node.ty.fixed_shape()?).ok();
        }
        let expands = matches!(node.op, Op::Broadcast(_) | Op::Windows { .. } | Op::Conv(_));
        // Fusion makes more of an iota than of its elements.
        let is_known = |&x: &Value| self.graph.constant(self.graph.before_broadcast(x)).is_some();
        let folds = self.is_constant(value) && !expands && node.operands.iter().all(is_known);
        folds.then(|| self.graph.fold(&node.op, &node.operands, &node.ty, FOLDED_ELEMENTS))?
    }

    pub(super) fn apply_algebra(&mut self, op: &Op, operands: &[Value]) -> Result<Option<Value>> {
        let Some(&x) = operands.first() else { return Ok(None) };
        let shape = self.shape(x);
        let inner = self.graph[x].operands.first().copied().unwrap_or(x);
        Ok(Some(match (op, &self.graph[x].op) {
            _ if self.graph.is_identity(op, operands) => x,
            (Op::Reshape(_), Op::Reshape(_)) | (Op::Broadcast(_), Op::Broadcast(_)) => {
                self.emit(op.clone(), &[inner])?
            }
            (Op::Reshape(to), Op::Broadcast(_)) if self.graph[inner].ty.count() == 1 => {
                let one = self.reshape(inner, vec![Dim::ONE; to.len()])?;
                self.emit(Op::Broadcast(to.clone()), &[one])?
            }
            (Op::Permute(order), Op::Permute(first)) => {
                let both: Vec<usize> = order.iter().map(|&axis| first[axis]).collect();
                self.permute(inner, both)?
            }
            (Op::Permute(order), source) => {
                let permuted = order.iter().map(|&axis| shape[axis].clone()).collect::<Vec<_>>();
                if order.iter().filter(|&&axis| shape[axis] != 1).is_sorted() {
                    self.reshape(x, permuted)?
                } else if let Op::Broadcast(_) = source {
                    let small = self.emit(op.clone(), &[inner])?;
                    self.emit(Op::Broadcast(permuted), &[small])?
                } else {
                    return Ok(None);
                }
            }
            (Op::Slice { axis, start, step: 1, size }, Op::Concat(along)) if axis == along => {
                let mut end = Dim::ZERO;
                return Ok(self.graph[x].operands.iter().copied().find(|&part| {
                    let own = &self.graph.shape(part)[*axis];
                    let next = &end + own;
                    std::mem::replace(&mut end, next) == *start && own == size
                }));
            }
            _ if op.is_elementwise() => return self.before_broadcasting(op, operands),
            _ => return Ok(None),
        }))
    }

    /// Does elementwise work before a broadcast that all of its operands share.
    fn before_broadcasting(&mut self, op: &Op, operands: &[Value]) -> Result<Option<Value>> {
        let full = self.shape(operands[0]);
        let sources: Vec<Value> =
            operands.iter().map(|&x| self.graph.before_broadcast(x)).collect();
        let repeated = |axis: usize| sources.iter().all(|&x| self.graph.shape(x)[axis] == 1);
        let least: Vec<Dim> =
            (0..full.len()).map(|a| if repeated(a) { Dim::ONE } else { full[a].clone() }).collect();
        if least == full {
            return Ok(None);
        }
        let small = sources.iter().map(|&x| self.emit(Op::Broadcast(least.clone()), &[x]));
        let small: Vec<Value> = small.collect::<Result<_>>()?;
        let result = self.emit(op.clone(), &small)?;
        self.emit(Op::Broadcast(full), &[result]).map(Some)
    }
}
