//! A few rows times a large matrix that is no constant. Packing that matrix would cost more than the
//! product, so it is read once, in the order in which it lies.
//!
//! ```text
//! parallel for (batch, group of columns):
//!     if B lies along its columns:
//!         for some k: for vector in columns: accumulators[row][vector] += a[row][k] * b[k][vector]
//!     else:
//!         for column in group: for vector in k: accumulators[row] += a[row][vector] * b[vector][column]
//!     epilogue
//! ```

use std::sync::Arc;

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::kernel::{Access, Lane, Var};
use tensorkiln_ir::{DType, Dim, Graph, Index, Op, Value};

use crate::emit::{Accumulator, KernelEmitter, Range};
use crate::fused::{Kind, Operands, Operator, Parts, WithEpilogue};
use crate::kernels::product::MAX_ROWS;
use crate::stage::index::count;
use crate::stage::{Stage, Subscript, ranges};
use crate::vectorize::cost::Work;
use crate::vectorize::run_epilogue;

/// A smaller matrix stays in cache, and is better fused with the loops around it.
const FEWEST_ELEMENTS: usize = 1 << 15;
/// The fewest rows and columns of the matrix.
const SHORTEST_SIDE: usize = 64;
/// The most columns of a task, whose accumulators stay in level 1 cache.
const GROUP_COLUMNS: usize = 1024;

/// Whether the [`Op::MatMul`] of `value` is one for this kind.
pub fn takes(graph: &Graph, value: Value) -> bool {
    let (node, rank) = (&graph[value], graph[value].ty.rank());
    let (b, source) =
        (node.operands[1], |&x: &Value| graph[x].op.is_view().then(|| graph[x].operands[0]));
    let sizes = [&node.ty.shape[rank - 2], &graph.shape(b)[rank - 2], &node.ty.shape[rank - 1]];
    let [Some(1..MAX_ROWS), Some(k), Some(n)] = sizes.map(Dim::as_usize) else { return false };
    let overlaps = std::iter::successors(Some(b), source)
        .take(8)
        .any(|x| matches!(graph[x].op, Op::Windows { .. }));
    let floats = node.operands.iter().chain([&value]).all(|&x| graph.dtype(x) == DType::F32);
    floats && !overlaps && k.min(n) >= SHORTEST_SIDE && k * n >= FEWEST_ELEMENTS
}

pub struct FewRowsMatMul;

fn lies_along(offset: &Dim, index: &Index) -> bool {
    offset.linear_in(index).is_some_and(|(_, stride)| stride == 1)
}

impl Operator for FewRowsMatMul {
    fn kernel(&self, operands: &mut dyn Operands, loops: &[Index]) -> WithEpilogue {
        let (batch, index) = (loops.len() - 2, Vec::from_iter(loops.iter().map(Dim::from)));
        let k = operands.fresh(&operands.shape(1)[batch]);
        let a_index = [&index[..=batch], &[Dim::from(&k)]].concat();
        let b_index = [&index[..batch], &[Dim::from(&k), index[batch + 1].clone()]].concat();
        let a = operands.in_place(0, &a_index, &|at| lies_along(at, &k));
        let b = operands
            .in_place(1, &b_index, &|at| lies_along(at, &k) || lies_along(at, &loops[batch + 1]));
        Box::new(move |epilogue| Arc::new(FewRows { k, a, b, epilogue }))
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct FewRows {
    k: Index,
    /// It lies along `k`.
    a: Subscript,
    /// It lies along `k` or `n`.
    b: Subscript,
    /// Its loops are batch, `m` and `n`.
    epilogue: Stage,
}

impl Kind for FewRows {
    fn name(&self) -> &'static str {
        "few_rows"
    }

    fn describe(&self) -> String {
        format!(
            "  sum over ({}) of {} x {}, in place\n{}",
            ranges([&self.k]),
            self.a,
            self.b,
            self.epilogue
        )
    }

    fn parts(&self) -> Parts<'_> {
        let (stages, operands) = (vec![&self.epilogue], vec![self.a.clone(), self.b.clone()]);
        Parts { stages, operands, indices: vec![&self.k], ..Parts::default() }
    }

    fn cost(&self) -> Work {
        Work::of(&self.epilogue)
            + Work::new(2, 4).times(count(&self.epilogue.indices) * &self.k.extent)
    }

    fn lower(&self, e: &mut KernelEmitter) -> Dim {
        let [batch @ .., m, n] = &self.epilogue.indices[..] else {
            unreachable!("a product has two axes")
        };
        let [rows, all] =
            [m, n].map(|it| it.extent.as_usize().expect("matching checked the sizes"));
        let groups = all.div_ceil(GROUP_COLUMNS).next_multiple_of(e.target.threads);
        let size = all.div_ceil(groups).next_multiple_of(SHORTEST_SIDE);
        let (group, accumulators) = (e.fresh(all.div_ceil(size)), e.reserve(4 * rows * size));
        let columns = Range::block(n, &group, size);
        let a: Vec<Subscript> = (0..rows).map(|row| self.a.with(m, &row.into())).collect();
        e.tasks(&[batch, std::slice::from_ref(&group)].concat(), |e, _| {
            let place = |e: &mut KernelEmitter, row: usize| {
                Access::at(e.at(accumulators, (columns.position() + row * size) * 4), 0)
            };
            if lies_along(&self.b.offset, n) {
                e.clear(accumulators, 4 * rows * size);
                self.add_rows_of_b(e, &a, &columns, &place);
            } else {
                e.each(&columns, |e| self.dot_products(e, &a, &place));
            }
            let ranges = [Range::whole(m), columns.clone()];
            run_epilogue(e, &self.epilogue, (accumulators, DType::F32), &ranges, &[size.into()]);
        })
    }
}

/// Gives the accumulator of a row, at the column that is being emitted.
type AccumulatorOf<'a> = &'a dyn Fn(&mut KernelEmitter, usize) -> Access;

fn load(e: &mut KernelEmitter, from: &Subscript, lanes: usize, count: Option<Var>) -> Var {
    let access = Access { count, ..Access::at(e.address(from), 0) };
    e.b.load(Lane::F32.by(lanes), access)
}

impl FewRows {
    fn add_rows_of_b(
        &self,
        e: &mut KernelEmitter,
        a: &[Subscript],
        columns: &Range,
        place: AccumulatorOf,
    ) {
        let (all, most, k) = (Range::whole(&self.k), if a.len() == 1 { 8 } else { 4 }, &self.k);
        let (whole, lanes) = (all.whole_steps(most), e.target.lanes);
        let parts = [(all.first(whole.clone()), most), (all.after(whole), 1)];
        for (range, steps) in parts.iter().filter(|(range, _)| range.length != 0) {
            let at = |from: &Subscript, step: usize| from.with(k, &(Dim::from(k) + step));
            e.fold(range, *steps, (), |e, ()| {
                let mut factors =
                    |row| (0..*steps).map(|step| load(e, &at(row, step), 1, None)).collect();
                let factors: Vec<Vec<Var>> = a.iter().map(&mut factors).collect();
                e.vectors(columns, lanes, None, |e, vector, _| {
                    let (width, count) = (vector.width, vector.count);
                    let b: Vec<Var> =
                        (0..*steps).map(|step| load(e, &at(&self.b, step), width, count)).collect();
                    for (row, factors) in factors.iter().enumerate() {
                        let to = Access { count, ..place(e, row) };
                        let factors: Vec<Var> =
                            factors.iter().map(|&it| e.b.splat(it, width)).collect();
                        let (before, l) = (e.b.load(Lane::F32.by(width), to), e.lanes(width));
                        // Summed apart, so that rounding errors grow more slowly with k.
                        let terms = (1..*steps).fold(l.mul(factors[0], b[0]), |sum, at| {
                            l.mul_add(factors[at], b[at], sum)
                        });
                        let after = l.add(before, terms);
                        e.b.store(to, after);
                    }
                    None
                });
            });
        }
    }

    fn dot_products(&self, e: &mut KernelEmitter, a: &[Subscript], place: AccumulatorOf) {
        let (all, width) =
            (Range::whole(&self.k), e.target.lanes * if a.len() <= 2 { 4 } else { 2 });
        let (whole, zeros) = (all.whole_steps(width), e.b.constant(Lane::F32.by(width), 0));
        let mut sums = vec![zeros; a.len()];
        for range in [all.first(whole.clone()), all.after(whole)].iter().filter(|it| it.length != 0)
        {
            // The lanes beyond a count are 0.
            let count = range.length.is_at_most(width - 1).then(|| e.dim(&range.length));
            sums = e.fold(range, width, sums, |e, mut sums| {
                let b = load(e, &self.b, width, count);
                for (sum, row) in sums.iter_mut().zip(a) {
                    let a = load(e, row, width, count);
                    *sum = e.lanes(width).mul_add(a, b, *sum);
                }
                sums
            });
        }
        for (row, value) in sums.into_iter().enumerate() {
            let total = e.reduce_lanes(
                Accumulator { reduction: Reduction::Sum, dtype: DType::F32, value },
                1,
            );
            let to = place(e, row);
            e.b.store(to, total);
        }
    }
}
