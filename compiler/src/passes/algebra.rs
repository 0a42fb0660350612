//! Rewrites of one node that never change a bit: folding, and the algebra of views.

use tensorkiln_ir::graph::evaluate;
use tensorkiln_ir::{Array, Dim, Op, Result, Value};

use super::rewriter::Rewriter;

/// The interpreter folds nodes up to this many elements. Above it, a compiled recipe is quicker.
const FOLDED_ELEMENTS: usize = 2048;

impl Rewriter {
    /// The contents of `value`, if it is small and its operands are constants.
    pub(super) fn fold(&self, value: Value) -> Option<Array> {
        let node = &self.graph[value];
        if let Op::Sizes(sizes) = &node.op {
            return sizes.iter().map(Dim::as_const).collect::<Option<_>>().map(Array::vector);
        }
        let shape = node.ty.fixed_shape()?;
        if let (Op::Reshape(_), Some(array)) =
            (&node.op, self.graph.constant(*node.operands.first()?))
        {
            return array.reshape(shape).ok();
        }
        let expands = matches!(node.op, Op::Broadcast(_) | Op::Windows { .. } | Op::Conv(_));
        if !self.is_constant(value) || expands || shape.iter().product::<usize>() > FOLDED_ELEMENTS
        {
            return None;
        }
        let operands = node.operands.iter().map(|&operand| self.small_contents(operand));
        let operands: Vec<Array> = operands.collect::<Option<_>>()?;
        evaluate(&node.op, &operands.iter().collect::<Vec<_>>(), &node.ty).ok()
    }

    fn small_contents(&self, value: Value) -> Option<Array> {
        let node = &self.graph[value];
        let array = self.graph.constant(self.before_broadcast(value))?;
        match &node.op {
            _ if node.ty.count().as_usize()? > FOLDED_ELEMENTS => None,
            Op::Constant(_) => Some(array.clone()),
            op => evaluate(op, &[array], &node.ty).ok(),
        }
    }

    pub(super) fn apply_algebra(&mut self, op: &Op, operands: &[Value]) -> Result<Option<Value>> {
        let Some(&x) = operands.first() else { return Ok(None) };
        let shape = self.shape(x);
        let inner = self.graph[x].operands.first().copied().unwrap_or(x);
        Ok(Some(match (op, &self.graph[x].op) {
            (Op::Reshape(to) | Op::Broadcast(to), _) if *to == shape => x,
            (Op::Cast(to) | Op::Bitcast(to), _) if *to == self.graph.dtype(x) => x,
            (Op::Slice { axis, start, step: 1, size }, _)
                if *start == 0 && *size == shape[*axis] =>
            {
                x
            }
            (Op::Pad { before, after, between: 0, .. }, _) if *before == 0 && *after == 0 => x,
            (Op::Concat(_), _) if operands.len() == 1 => x,
            (Op::Reduce(_, axes), _) if axes.is_empty() => x,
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
            _ if op.is_elementwise() => return self.before_broadcasting(op, operands),
            _ => return Ok(None),
        }))
    }

    /// Does elementwise work before a broadcast that all of its operands share.
    fn before_broadcasting(&mut self, op: &Op, operands: &[Value]) -> Result<Option<Value>> {
        let full = self.shape(operands[0]);
        let sources: Vec<Value> = operands.iter().map(|&x| self.before_broadcast(x)).collect();
        let repeated = |axis: usize| sources.iter().all(|&x| self.graph.shape(x)[axis] == 1);
        let least: Vec<Dim> =
            (0..full.len()).map(|a| if repeated(a) { Dim::ONE } else { full[a].clone() }).collect();
        if least == full {
            return Ok(None);
        }
        let narrow = sources.iter().map(|&x| self.emit(Op::Broadcast(least.clone()), &[x]));
        let narrow: Vec<Value> = narrow.collect::<Result<_>>()?;
        let result = self.emit(op.clone(), &narrow)?;
        self.emit(Op::Broadcast(full), &[result]).map(Some)
    }
}
