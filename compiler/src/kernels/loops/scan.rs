//! A scan along an axis that is not the last, whose neighbouring rows then go across the lanes.

use tensorkiln_ir::graph::{Extension, Reduction, Resolve};
use tensorkiln_ir::{Array, Node, Op, Result, TensorType, Value};

use crate::rewrite::{Rewriter, chain};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AxisScan {
    pub reduction: Reduction,
    pub axis: usize,
}

impl AxisScan {
    /// The scan that `node` is, along whichever axis.
    pub fn of(node: &Node) -> Option<Self> {
        match node.op {
            Op::Scan(reduction) => Some(Self { reduction, axis: node.ty.rank() - 1 }),
            _ => node.op.extension().copied(),
        }
    }
}

/// The scan of `x`, if that is a permutation, as a permutation of a scan. Usually the next node undoes it.
pub fn scan_in_place(new: &mut Rewriter, reduction: Reduction, x: Value) -> Result<Option<Value>> {
    let Op::Permute(order) = new.graph[x].op.clone() else { return Ok(None) };
    let (source, axis) = (new.graph[x].operands[0], order[order.len() - 1]);
    let scanned =
        new.private(AxisScan { reduction, axis }, &[source], new.graph[source].ty.clone())?;
    new.permute(scanned, order).map(Some)
}

impl Extension for AxisScan {
    fn describe(&self) -> String {
        format!("scan {:?} along {}", self.reduction, self.axis)
    }

    fn evaluate(&self, operands: &[&Array], ty: &TensorType, _: Resolve) -> Result<Array> {
        let mut order: Vec<usize> = (0..ty.rank()).collect();
        order.swap(self.axis, ty.rank() - 1);
        let swap = Op::Permute(order);
        chain(operands[0], [swap.clone(), Op::Scan(self.reduction), swap])
    }
}
