//! The sort kernel: the first positions of each row's stable order, which may be all of them.
//!
//! | Rows | Method |
//! |---|---|
//! | Of bools | [`partition`] |
//! | Short, of which a few positions are wanted | [`insertion`] |
//! | Any other | [`selection`] of candidates, and then a sort of those [`pairs`] |

mod insertion;
mod keys;
mod pairs;
mod partition;
mod selection;

use std::sync::Arc;

use tensorkiln_ir::graph::{Extension, Resolve};
use tensorkiln_ir::kernel::{Access, Builder, CompareOp, Var};
use tensorkiln_ir::{Array, DType, Dim, Graph, Index, Op, Result, TensorType, Value};

use self::keys::Keys;
use crate::emit::{ControlFlow, KernelEmitter};
use crate::fused::{Kind, Operands, Operator, Parts, WithEpilogue};
use crate::rewrite::{Rewriter, chain};
use crate::stage::Storage;
use crate::vectorize::cost::Work;

/// [`Op::ArgSort`], cut off at the length of its result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TopPositions {
    descending: bool,
    dtype: DType,
    count: Dim,
}

impl TopPositions {
    /// All positions of an operand of this type.
    pub fn all(operand: &TensorType, descending: bool) -> Self {
        let count = operand.shape.last().cloned().unwrap_or_default();
        Self { descending, dtype: operand.dtype, count }
    }
}

/// The replacement of `old`, if that is a slice of a sort's positions that nothing else reads.
pub fn sort_partly(
    new: &mut Rewriter,
    (graph, readers): (&Graph, &[usize]),
    old: Value,
    operands: &[Value],
) -> Result<Option<Value>> {
    let slice @ Op::Slice { axis, start, step: 1, size } = &graph[old].op else { return Ok(None) };
    let is_sole = |value: Value| readers[value.position()] == 1;
    let source = graph[old].operands[0];
    let is_permuted = matches!(graph[source].op, Op::Permute(_));
    if *size == 0 || !is_sole(source) || is_permuted && !is_sole(graph[source].operands[0]) {
        return Ok(None);
    }
    let (sorted, order) = match &new.graph[operands[0]].op {
        Op::Permute(order) => (new.graph[operands[0]].operands[0], order.clone()),
        _ => (operands[0], (0..graph[old].ty.rank()).collect()),
    };
    let (Op::ArgSort { descending }, true) =
        (new.graph[sorted].op.clone(), order[*axis] + 1 == order.len())
    else {
        return Ok(None);
    };
    let (x, mut ty) = (new.graph[sorted].operands[0], new.graph[sorted].ty.clone());
    ty.shape[order[*axis]] = start + size;
    let top = TopPositions { descending, dtype: new.graph.dtype(x), count: start + size };
    let first = new.private(top, &[x], ty)?;
    let first = new.permute(first, order)?;
    new.emit(slice.clone(), &[first]).map(Some)
}

impl Extension for TopPositions {
    fn describe(&self) -> String {
        format!("top_positions{}", if self.descending { " descending" } else { "" })
    }

    fn evaluate(&self, operands: &[&Array], ty: &TensorType, resolve: Resolve) -> Result<Array> {
        let (axis, size) = (ty.rank() - 1, resolve(&self.count));
        let first = Op::Slice { axis, start: Dim::ZERO, step: 1, size };
        chain(operands[0], [Op::ArgSort { descending: self.descending }, first])
    }
}

impl Operator for TopPositions {
    fn has_epilogue(&self) -> bool {
        false
    }

    fn kernel(&self, operands: &mut dyn Operands, _: &[Index]) -> WithEpilogue {
        let (values, mut shape) = (operands.whole(0), operands.shape(0));
        let sort = Sort {
            values,
            keys: Keys { dtype: self.dtype, descending: self.descending },
            length: shape.pop().unwrap_or_default(),
            rows: Dim::product(&shape),
            count: self.count.clone(),
        };
        Box::new(|_| Arc::new(sort))
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Sort {
    values: Storage,
    keys: Keys,
    rows: Dim,
    length: Dim,
    /// The positions that are wanted of each row.
    count: Dim,
}

/// Where one row's values and its positions are, and how many there are of each.
#[derive(Clone, Copy)]
struct Row {
    values: Var,
    length: Var,
    positions: Var,
    count: Var,
}

impl Sort {
    fn row(&self, e: &mut KernelEmitter, row: &Dim) -> Row {
        Row {
            values: e.address(&self.values.at(row * &self.length)),
            length: e.dim(&self.length),
            positions: e.address(&Storage::RESULT.at(row * &self.count)),
            count: e.dim(&self.count),
        }
    }

    /// Runs `body` on a row, unless none of its positions is wanted.
    fn in_row(&self, e: &mut KernelEmitter, row: &Dim, body: impl FnOnce(&mut KernelEmitter, Row)) {
        let row = self.row(e, row);
        let wants_any = e.b.compare_to(CompareOp::Ne, row.count, 0);
        e.when(wants_any, |e| body(e, row));
    }
}

impl Kind for Sort {
    fn describe(&self) -> String {
        format!(
            "  the first {:#} of {:#} in order, for {:#} rows\n",
            self.count, self.length, self.rows
        )
    }

    fn name(&self) -> &'static str {
        "sort"
    }

    fn parts(&self) -> Parts<'_> {
        Parts {
            operands: vec![self.values.at(0)],
            sizes: vec![&self.rows, &self.length, &self.count],
            ..Parts::default()
        }
    }

    fn cost(&self) -> Work {
        Work::new(0, &self.length * 16 + &self.count * 400).times(self.rows.clone())
    }

    fn lower(&self, e: &mut KernelEmitter) -> Dim {
        // It is 1 where a task is a block of short rows, and 0 where it is one row.
        let in_blocks = insertion::suits(self, &e.target);
        let tasks = &self.rows + (self.rows.ceil_div(e.target.lanes) - &self.rows) * &in_blocks;
        let task = e.fresh(tasks);
        e.tasks(std::slice::from_ref(&task), |e, _| {
            let (task, in_blocks) = (Dim::from(&task), e.dim(&in_blocks));
            let in_blocks = e.b.compare_to(CompareOp::Ne, in_blocks, 0);
            e.branch(in_blocks, |e, in_blocks| match self.keys.dtype {
                _ if in_blocks => insertion::lower(self, e, &task),
                DType::Bool => self.in_row(e, &task, |e, row| partition::lower(self, e, row)),
                _ => self.in_row(e, &task, |e, row| selection::lower(self, e, row)),
            });
        })
    }
}

/// Element `index` of an array of `size` bytes each.
fn element(b: &mut Builder, array: Var, index: Var, size: usize) -> Access {
    Access::at(b.step(array, index, size as i64), 0)
}
