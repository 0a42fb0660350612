//! The kernel of an ensemble of trees. The trees stay data, so the code does not grow with them.
//!
//! ```text
//! parallel for part of the trees, for block of rows:
//!     for chunk of trees in part:
//!         totals = the chunk's votes for the block, by `walk` or `oblivious`
//!         result[block][part] += totals
//! ```
//!
//! There is one part, unless the rows are too few for the threads: each chunk is then a part, and a
//! scan adds them up. Either way the votes are added in the same order.

mod keys;
mod oblivious;
mod tables;
mod walk;

use std::sync::Arc;

use tensorkiln_ir::graph::{Extension, Forest, Resolve, apply};
use tensorkiln_ir::kernel::{Access, CompareOp, Var};
use tensorkiln_ir::{Array, Dim, Index, Op, Result, TensorType, Value};

use self::tables::{Plan, Tables};
use crate::emit::convert::{literal, register};
use crate::emit::{ControlFlow, KernelEmitter, Range};
use crate::fused::{Kind, Operands, Operator, Parts, WithEpilogue};
use crate::rewrite::Rewriter;
use crate::stage::{Storage, Subscript};
use crate::vectorize::cost::Work;

/// Up to this many rows, threads share the trees as well.
const FEW_ROWS: usize = 32;

/// About the instructions of one split, counted as lanes of vector work are.
const SPLIT_COST: usize = 32;

/// Of (rows, tables..): `[rows, targets, parts]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PackedForest {
    forest: Arc<Forest>,
    plan: Plan,
}

/// The votes of `forest` for `x`, from tables that the kernel can walk.
pub fn pack(new: &mut Rewriter, forest: &Arc<Forest>, x: Value) -> Result<Value> {
    let (Tables { plan, arrays }, rows) = (Tables::of(forest), new.shape(x).swap_remove(0));
    let are_few = Dim::from(FEW_ROWS).floor_div(rows.maximum(1)).minimum(1);
    let parts = are_few * (plan.chunks() - 1) + 1;
    let mut operands = vec![x];
    for array in arrays {
        operands.push(new.emit(Op::Constant(array), &[])?);
    }
    let ty = TensorType::new(forest.dtype, [rows, forest.targets.into(), parts.clone()]);
    let shape = ty.shape[..2].to_vec();
    let mut votes = new.private(PackedForest { forest: forest.clone(), plan }, &operands, ty)?;
    if parts != 1 {
        let running = new.emit(Op::Scan(forest.reduction), &[votes])?;
        votes = new.slice(running, 2, parts - 1, Dim::ONE)?;
    }
    new.reshape(votes, shape)
}

impl Extension for PackedForest {
    fn describe(&self) -> String {
        format!("packed forest {:?}", self.forest)
    }

    fn evaluate(&self, operands: &[&Array], ty: &TensorType, resolve: Resolve) -> Result<Array> {
        let (parts, trees) = (resolve(&ty.shape[2]).constant() as usize, self.forest.roots.len());
        let each = if parts == 1 { trees } else { self.plan.chunk_groups * walk::GROUP };
        let part = |part: usize| {
            let votes =
                self.forest.evaluate(operands[0], part * each..trees.min((part + 1) * each));
            votes.reshape([votes.shape(), &[1]].concat())
        };
        let parts = (0..parts).map(part).collect::<Result<Vec<_>>>()?;
        apply(&Op::Concat(2), &Vec::from_iter(&parts))
    }
}

impl Operator for PackedForest {
    fn has_epilogue(&self) -> bool {
        false
    }

    fn kernel(&self, operands: &mut dyn Operands, loops: &[Index]) -> WithEpilogue {
        let (row, parts) = (loops[0].clone(), loops[2].extent.clone());
        let column = operands.fresh(&self.plan.columns.into());
        let is_dense = |offset: &Dim| {
            let along = |index| offset.linear_in(index).map(|(_, stride)| stride);
            (column.extent == 1 || along(&column) == Some(Dim::ONE)) && along(&row).is_some()
        };
        let x = operands.in_place(0, &[Dim::from(&row), Dim::from(&column)], &is_dense);
        let tables = (1..=self.plan.table_count()).map(|at| operands.whole(at)).collect();
        let x = x.with(&column, &Dim::ZERO);
        let kind = ForestKernel { plan: self.plan.clone(), x, row, parts, tables };
        Box::new(|_| Arc::new(kind))
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct ForestKernel {
    plan: Plan,
    /// The first value of the `row`.
    x: Subscript,
    row: Index,
    parts: Dim,
    /// In the order of [`Tables::arrays`].
    tables: Vec<Storage>,
}

/// Some rows, and the groups of trees that vote on them.
struct Block {
    rows: Range,
    /// The most rows of any block.
    capacity: usize,
    groups: std::ops::Range<Var>,
    /// Where the votes go, with [`Plan::padded_targets`] for each row.
    totals: Var,
}

impl ForestKernel {
    /// The most rows of a task, and how many it has here.
    fn block_rows(&self, e: &KernelEmitter) -> (usize, Dim) {
        let rows = &self.row.extent;
        if self.has_rows_in_lanes(e) {
            return (oblivious::width(&e.target), oblivious::width(&e.target).into());
        }
        let most = rows.as_usize().unwrap_or(usize::MAX).clamp(1, self.plan.block_rows);
        let for_threads = rows.ceil_div(4 * e.target.threads).maximum(1).minimum(most);
        (most, if e.target.threads > 1 { for_threads } else { most.into() })
    }

    fn has_rows_in_lanes(&self, e: &KernelEmitter) -> bool {
        let few = oblivious::fewest_rows(&e.target) - 1;
        self.plan.oblivious_depth.is_some() && !self.row.extent.is_at_most(few)
    }

    /// Adds the block's totals to the results of `part`, or for its `first` chunk stores them.
    fn store(&self, e: &mut KernelEmitter, block: &Block, part: &Index, first: Var) {
        let Plan { dtype, targets, reduction, .. } = self.plan;
        e.each(&block.rows, |e| {
            e.repeat(targets, |e, target| {
                let own =
                    (block.rows.position() * self.plan.padded_targets() + &target) * dtype.size();
                let place =
                    (Dim::from(&self.row) * targets + target) * &self.parts + Dim::from(part);
                let (from, to) = (e.at(block.totals, own), e.address(&Storage::RESULT.at(place)));
                let total = e.b.load(register(dtype).by(1), Access::at(from, 0));
                let total = e.branch(first, |e, first| {
                    if first {
                        return total;
                    }
                    let before = e.b.load(register(dtype).by(1), Access::at(to, 0));
                    e.binary(reduction.binary(), dtype, before, total)
                });
                e.b.store(Access::at(to, 0), total);
            });
        });
    }
}

impl Kind for ForestKernel {
    fn name(&self) -> &'static str {
        "forest"
    }

    fn describe(&self) -> String {
        let Plan { groups, votes, oblivious_depth, .. } = &self.plan;
        let (rows, kind) = (&self.row.extent, oblivious_depth.map_or("", |_| " oblivious"));
        format!("  {groups} groups of{kind} trees with {votes:?} votes, for {rows:#} rows\n")
    }

    fn parts(&self) -> Parts<'_> {
        let operands =
            self.tables.iter().map(|table| table.at(0)).chain([self.x.clone()]).collect();
        Parts { operands, indices: vec![&self.row], sizes: vec![&self.parts], ..Parts::default() }
    }

    fn cost(&self) -> Work {
        let steps = self.plan.steps + self.plan.groups * walk::GROUP;
        Work::new(steps, steps * SPLIT_COST + self.plan.columns).times(self.row.extent.clone())
    }

    /// Only rows that fill a good part of a vector go across the lanes.
    fn lower(&self, e: &mut KernelEmitter) -> Dim {
        let (plan, (capacity, size)) = (&self.plan, self.block_rows(e));
        let (part, number) = (e.fresh(&self.parts), e.fresh(self.row.extent.ceil_div(&size)));
        let total_count = capacity * plan.padded_targets();
        let totals = e.reserve(total_count * plan.dtype.size());
        let keys = e.reserve(capacity * plan.key_slots() * plan.dtype.size());
        // Its part has every chunk or just one.
        let chunks = Dim::from(plan.chunks() + 1) - &self.parts;
        e.tasks(&[part.clone(), number.clone()], |e, _| {
            let rows = Range::block(&self.row, &number, &size);
            e.repeat(chunks, |e, chunk| {
                let start = (&chunk + Dim::from(&part)) * plan.chunk_groups;
                let groups = e.dim(&start)..e.dim((start + plan.chunk_groups).minimum(plan.groups));
                let block = Block { rows: rows.clone(), capacity, groups, totals };
                let all = Range::whole(&e.fresh(total_count));
                e.vectors(&all, e.target.lanes, None, |e, vector, _| {
                    let identity =
                        literal(&mut e.b, plan.reduction.identity(plan.dtype), vector.width);
                    let to = plan.part_of(e, vector, totals);
                    e.b.store(to, identity);
                    None
                });
                let fewest =
                    if self.has_rows_in_lanes(e) { oblivious::fewest_rows(&e.target) } else { 0 };
                let count = e.dim(if fewest > 0 { rows.length.clone() } else { Dim::from(-1) });
                let are_few = e.b.compare_to(CompareOp::Lt, count, fewest as i64);
                e.branch(are_few, |e, are_few| match are_few {
                    true if plan.oblivious_depth.is_some() => {
                        oblivious::vote_row_by_row(e, self, &block, keys)
                    }
                    true => walk::vote(e, self, &block, keys),
                    false => oblivious::vote(e, self, &block, keys),
                });
                let chunk = e.dim(chunk);
                let first = e.b.compare_to(CompareOp::Eq, chunk, 0);
                self.store(e, &block, &part, first);
            });
        })
    }
}
