//! One expression at one point of its loops: a scalar, or a vector where it differs between lanes.
//! A reduction is a loop nest in turn.

use rustc_hash::FxHashMap;
use tensorkiln_ir::graph::{Binary, Reduction};
use tensorkiln_ir::kernel::{CompareOp, Inst, Var};
use tensorkiln_ir::{DType, Dim, Index, Op};

use super::access::LoopVersion;
use super::cost::plan;
use super::positions::{checked, checked_in_lanes};
use super::vector_loop::vector_loop;
use crate::emit::convert::{cast, literal};
use crate::emit::{Accumulator, Carry, ControlFlow, KernelEmitter, Range, Vector};
use crate::stage::index::count;
use crate::stage::{Expr, ExprId, Stage, Subscript};

/// A reduction is written out if its iterations times its expressions are at most this.
const UNROLLED_EXPRESSIONS: usize = 72;

/// A long sum is added up in blocks of the first size, made of blocks of the second. Rounding errors
/// then grow with the longest run of additions into one accumulator, not with the whole length.
const SUM_BLOCKS: [usize; 2] = [32768, 256];

/// What is known at the point being emitted. A nested block works on a copy.
#[derive(Clone)]
pub struct Evaluator<'a> {
    stage: &'a Stage,
    version: LoopVersion,
    values: FxHashMap<ExprId, Var>,
}

impl<'a> Evaluator<'a> {
    pub fn new(stage: &'a Stage) -> Self {
        Self { stage, version: LoopVersion::default(), values: FxHashMap::default() }
    }

    fn value(&mut self, e: &mut KernelEmitter, id: ExprId) -> Var {
        if let Some(&known) = self.values.get(&id) {
            return known;
        }
        let value = self.compute(e, id);
        self.values.insert(id, value);
        value
    }

    fn compute(&mut self, e: &mut KernelEmitter, id: ExprId) -> Var {
        let stage = self.stage;
        match stage.expr(id) {
            Expr::Literal(scalar) => literal(&mut e.b, *scalar, 1),
            Expr::Index(dim) => self.version.index_value(e, dim),
            Expr::Load(from) => {
                let mut stores = stage.all().filter_map(Expr::stored);
                self.version.load(e, from, stores.all(|to| to.storage != from.storage))
            }
            Expr::Store(to, inner) => {
                let value = self.value(e, *inner);
                // A store rounds a 16-bit float anyway, so it need not wait for the cast to.
                let stored = match stage.expr(*inner) {
                    Expr::Apply(Op::Cast(half), operands) if half.is_half() => {
                        let unrounded = self.value(e, operands[0]);
                        cast(&mut e.b, unrounded, stage.dtype(operands[0]), DType::F32)
                    }
                    _ => value,
                };
                self.version.store(e, to, stored);
                value
            }
            Expr::Apply(op, operands) => {
                let values: Vec<Var> = operands.iter().map(|&id| self.value(e, id)).collect();
                e.apply(op, stage.dtype(operands[operands.len() - 1]), &values)
            }
            Expr::Term(factors) => {
                let [a, b] = factors.map(|factor| self.value(e, factor));
                e.binary(Binary::Mul, stage.dtype(id), a, b)
            }
            Expr::If { test, arms } => {
                if let Some(&(_, holds)) = self.version.decided.iter().find(|it| it.0 == *test) {
                    return self.value(e, arms[usize::from(!holds)]);
                }
                let test = e.dim(test);
                let fails = e.b.compare_to(CompareOp::Lt, test, 0);
                e.branch(fails, |e, fails| {
                    let value = self.clone().value(e, arms[usize::from(fails)]);
                    e.b.splat(value, self.version.lanes())
                })
            }
            Expr::Gather { index, fault, operands: [position, body] } => {
                let position = self.value(e, *position);
                let varies = |it: &&Vector| stage.dependents(&it.index).1.contains(index);
                match self
                    .version
                    .vector
                    .as_ref()
                    .filter(|_| e.b.ty(position).lanes > 1)
                    .filter(varies)
                {
                    Some(vector) => {
                        let positions = checked_in_lanes(e, vector, index, position, *fault);
                        self.version.gathered.push((index.clone(), positions));
                    }
                    None => {
                        let given = e.b.extract(position, 0);
                        let position = checked(e, index, given, *fault);
                        e.sizes.bind(index, position);
                    }
                }
                // No other expression binds this variable, so what is found under it stays true.
                self.value(e, *body)
            }
            Expr::Reduce { reduction, indices, body, scan } => {
                let start = e.identity(*reduction, stage.dtype(*body));
                let start = start.with(e.b.splat(start.value, self.version.lanes()));
                let total = match (scan, &Range::all(indices)[..]) {
                    (Some(to), ranges @ [range]) => unless_empty(e, ranges, Some(start), |e| {
                        self.scan(e, (*body, to), range, sum_blocks(start), &[], start)
                    }),
                    _ => self.reduce(e, indices, *body, start),
                };
                total.unwrap_or(start).value
            }
        }
    }

    /// Evaluates `body`, and combines it into the accumulator if there is one.
    fn pass(mut self, e: &mut KernelEmitter, body: ExprId, so_far: Carry) -> Carry {
        if let (Expr::Term(factors), Some(sum)) = (self.stage.expr(body), so_far)
            && sum.dtype.is_float()
            && e.target.cpu.isa.has_fma()
        {
            let [a, b] = factors.map(|id| self.value(e, id));
            let [a, b, c] = e.widen([a, b, sum.value]);
            return Some(sum.with(e.b.pure(Inst::Fma(a, b, c), e.b.ty(a))));
        }
        let value = self.value(e, body);
        so_far.map(|so_far| e.accumulate(so_far, value))
    }

    fn reduce(
        &self,
        e: &mut KernelEmitter,
        indices: &[Index],
        body: ExprId,
        start: Accumulator,
    ) -> Carry {
        let ranges = Range::all(indices);
        let lane = match self.version.vector {
            Some(_) => None,
            None => plan(&e.target, self.stage, body, &ranges, true).lane,
        };
        let short = count(indices).as_usize().filter(|&count| lane.is_none() && count <= 9);
        match short.filter(|count| count * self.stage.subtree(body).len() <= UNROLLED_EXPRESSIONS) {
            Some(count) => (0..count).try_fold(start, |so_far, step| {
                e.bind_digits(indices, &step.into());
                self.clone().pass(e, body, Some(so_far))
            }),
            None => self.nest(e, body, &ranges, lane, Some(start)),
        }
    }

    /// Stores each running result of `body`. A sum starts afresh in nested blocks of these `sizes`,
    /// and adds the `totals` of the blocks before, outermost first.
    ///
    /// A block's last result is the next one's total, so a sum of positive terms never falls.
    fn scan(
        &self,
        e: &mut KernelEmitter,
        (body, to): (ExprId, &Subscript),
        range: &Range,
        sizes: &[usize],
        totals: &[Var],
        start: Accumulator,
    ) -> Carry {
        let Some((&size, smaller)) = sizes.split_first() else {
            return e.fold(range, 1, Some(start), |e, so_far| {
                let next = self.clone().pass(e, body, so_far)?;
                let result = totals.iter().rfold(next.value, |sum, &total| e.b.add(total, sum));
                self.version.store(e, to, result);
                Some(next)
            });
        };
        if range.length.is_at_most(size) {
            return self.scan(e, (body, to), range, smaller, totals, start);
        }
        let block = e.fresh(range.length.ceil_div(size));
        e.fold(&Range::whole(&block), 1, Some(start), |e, total| {
            let totals = [totals, &[total?.value]].concat();
            let own =
                self.scan(e, (body, to), &range.part(&block, size), smaller, &totals, start)?;
            Some(e.accumulate(total?, own.value))
        })
    }

    /// Loops over `ranges` in order, but for the one at `lane`, which goes innermost.
    pub fn nest(
        &self,
        e: &mut KernelEmitter,
        body: ExprId,
        ranges: &[Range],
        lane: Option<usize>,
        accumulator: Carry,
    ) -> Carry {
        let mut ranges = ranges.to_vec();
        if let Some(lane) = lane {
            ranges[lane..].rotate_left(1);
        }
        unless_empty(e, &ranges, accumulator, |e| {
            self.descend(e, body, &ranges, lane.is_some(), accumulator)
        })
    }

    fn descend(
        &self,
        e: &mut KernelEmitter,
        body: ExprId,
        ranges: &[Range],
        vectorized: bool,
        accumulator: Carry,
    ) -> Carry {
        let Some((range, inner)) = ranges.split_first() else {
            return self.clone().pass(e, body, accumulator);
        };
        let in_lanes = vectorized && inner.is_empty();
        let is_blocked = !(in_lanes && e.keeps_order(range, accumulator));
        let sizes = accumulator.filter(|_| is_blocked).map_or(&[][..], sum_blocks).iter();
        let sizes: Vec<usize> = sizes.map(|size| size * if in_lanes { 16 } else { 1 }).collect();
        in_blocks(e, range, &sizes, accumulator, &|e, range, so_far| match in_lanes {
            true => vector_loop(
                e,
                &self.version,
                (self.stage, body),
                range,
                so_far,
                &|e, version, so_far| {
                    Self { version, values: self.values.clone(), ..*self }.pass(e, body, so_far)
                },
            ),
            false => e.fold(range, 1, so_far, |e, so_far| {
                self.descend(e, body, inner, vectorized, so_far)
            }),
        })
    }
}

fn sum_blocks(accumulator: Accumulator) -> &'static [usize] {
    let rounds = accumulator.reduction == Reduction::Sum && accumulator.dtype.is_float();
    if rounds { &SUM_BLOCKS } else { &[] }
}

/// Runs the loops of `body` only if each has a pass. A load that does not depend on a loop is
/// moved out of it, and its tensor may be as empty as the loop.
fn unless_empty(
    e: &mut KernelEmitter,
    ranges: &[Range],
    accumulator: Carry,
    body: impl Fn(&mut KernelEmitter) -> Carry,
) -> Carry {
    let extents = ranges.iter().map(|range| &range.index.extent);
    let least = e.dim(extents.fold(Dim::ONE, |least, extent| least.minimum(extent)));
    let empty = e.b.compare_to(CompareOp::Lt, least, 1);
    e.branch(empty, |e, empty| if empty { accumulator } else { body(e) })
}

/// Runs over `range`. A sum does so in nested blocks of these sizes, each summed on its own.
fn in_blocks(
    e: &mut KernelEmitter,
    range: &Range,
    sizes: &[usize],
    accumulator: Carry,
    run: &dyn Fn(&mut KernelEmitter, &Range, Carry) -> Carry,
) -> Carry {
    let (Some(total), &[size, ref smaller @ ..]) = (accumulator, sizes) else {
        return run(e, range, accumulator);
    };
    if range.length.is_at_most(size) {
        return in_blocks(e, range, smaller, accumulator, run);
    }
    let block = e.fresh(range.length.ceil_div(size));
    let zero = total.with(e.b.constant(e.b.ty(total.value), 0));
    e.fold(&Range::whole(&block), 1, accumulator, |e, so_far| {
        let part = in_blocks(e, &range.part(&block, size), smaller, Some(zero), run)?;
        Some(e.accumulate(so_far?, part.value))
    })
}
