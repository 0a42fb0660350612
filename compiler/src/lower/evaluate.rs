//! One expression at one point of its loops: a scalar, or a vector where it differs between lanes.

use tensorkiln_ir::abi::Finding;
use tensorkiln_ir::graph::{Binary, Reduction};
use tensorkiln_ir::kernel::{BinaryOp, CompareOp, Inst, Type, Var};
use tensorkiln_ir::{Dim, Index};

use super::convert::literal;
use super::cost::{Plan, plan};
use super::emitter::{Emitter, Range};
use crate::fuse::expr::{Element, Expr, Id, Stage};

/// A reduction is written out if its iterations times its expressions are at most this.
const UNROLLED_EXPRESSIONS: usize = 72;

/// A long sum is added up in blocks of the first size, made of blocks of the second. Rounding errors
/// then grow with the longest run of additions into one accumulator, not with the whole length.
const SUM_BLOCKS: [usize; 2] = [32768, 256];

/// A running reduction: how it combines, and its value so far.
pub type Accumulator = Option<(Reduction, Var)>;

impl Emitter<'_> {
    pub fn value(&mut self, stage: &Stage, id: Id) -> Var {
        if let Some(&known) = self.context.values.get(&id) {
            return known;
        }
        let value = self.compute(stage, id);
        self.context.values.insert(id, value);
        value
    }

    /// `value` in every lane of the current vector.
    pub fn spread(&mut self, value: Var) -> Var {
        self.b.splat(value, self.context.vector.as_ref().map_or(1, |vector| vector.width))
    }

    fn compute(&mut self, stage: &Stage, id: Id) -> Var {
        match stage.expr(id) {
            Expr::Literal(scalar) => literal(&mut self.b, *scalar, 1),
            Expr::Index(dim) => self.index_value(dim),
            Expr::Same(other) => self.value(stage, *other),
            Expr::Load(element) => {
                let writes = |(expr, _): &(Expr, _)| matches!(expr, Expr::Keep(to, _) if to.memory == element.memory);
                self.load(element, !stage.exprs.iter().any(writes))
            }
            Expr::Keep(element, inner) => {
                let value = self.value(stage, *inner);
                self.store(element, value);
                value
            }
            Expr::Apply(op, operands) => {
                let values: Vec<Var> =
                    operands.iter().map(|&operand| self.value(stage, operand)).collect();
                self.apply(op, stage.dtype(operands[operands.len() - 1]), &values)
            }
            Expr::Term(factors) => {
                let [a, b] = factors.map(|factor| self.value(stage, factor));
                self.binary(Binary::Mul, stage.dtype(id), a, b)
            }
            Expr::Choose { test, arms } => {
                if let Some(&(_, holds)) =
                    self.context.decided.iter().find(|(known, _)| known == test)
                {
                    return self.value(stage, arms[usize::from(!holds)]);
                }
                let test = self.dim(test);
                let fails = self.b.compare_to(CompareOp::Lt, test, 0);
                self.branch(fails, |e, fails| {
                    let value = e.value(stage, arms[usize::from(fails)]);
                    vec![e.spread(value)]
                })[0]
            }
            Expr::Lookup { index, position, fault, body } => {
                let position = self.value(stage, *position);
                self.check_position(index, position, *fault);
                self.scoped(|e| e.value(stage, *body))
            }
            Expr::Reduce { reduction, indices, body, trace } => {
                self.reduce(stage, *reduction, indices, *body, trace.as_ref())
            }
        }
    }

    /// Binds `index` to `position`, which counts from the end if it is negative.
    fn check_position(&mut self, index: &Index, position: Var, fault: usize) {
        let (given, extent) = (self.b.extract(position, 0), self.dim(&index.extent));
        let sign = self.b.immediate(BinaryOp::Shr, given, 63);
        let wrap = self.b.and(sign, extent);
        let position = self.b.add(given, wrap);
        let outside = self.b.compare(CompareOp::LeUnsigned, extent, position);
        let (status, zero) = (self.b.constant(Type::I32, fault as u64), self.b.int(0));
        let host = self.host;
        self.b.when(outside, |b| {
            let host = b.load(Type::I64, host);
            crate::evidence::leave_if_asked(b, host, Finding::Index, [given, extent]);
            b.fail(status);
        });
        // Pinned, so that no load through it can move above the check.
        let checked = self.b.pinned(Inst::Binary(BinaryOp::Add, position, zero), Type::I64);
        self.sizes.bind(index, checked);
    }

    /// Evaluates `body`, and combines it into the accumulator if there is one.
    pub fn accumulate(&mut self, stage: &Stage, body: Id, accumulator: Accumulator) -> Accumulator {
        let Some((reduction, so_far)) = accumulator else {
            self.value(stage, body);
            return None;
        };
        let dtype = stage.dtype(body);
        let next = match stage.expr(body) {
            Expr::Term(factors) if dtype.is_float() && self.target.cpu.isa.has_fma() => {
                let [a, b] = factors.map(|id| self.value(stage, id));
                let [a, b, so_far] = self.widen([a, b, so_far]);
                self.b.pure(Inst::Fma(a, b, so_far), self.b.ty(a))
            }
            _ => {
                let value = self.value(stage, body);
                self.binary(reduction.binary(), dtype, so_far, value)
            }
        };
        Some((reduction, next))
    }

    fn reduce(
        &mut self,
        stage: &Stage,
        reduction: Reduction,
        indices: &[Index],
        body: Id,
        trace: Option<&Element>,
    ) -> Var {
        let identity = literal(&mut self.b, reduction.identity(stage.dtype(body)), 1);
        let identity = self.spread(identity);
        let ranges: Vec<Range> = indices.iter().map(Range::whole).collect();
        if let (Some(element), [range]) = (trace, &ranges[..]) {
            let start = Some((reduction, identity));
            let total = self.unless_empty(&ranges, start, |e| {
                let blocked = reduction == Reduction::Sum && stage.dtype(body).is_float();
                let blocks = if blocked { &SUM_BLOCKS[..] } else { &[] };
                e.scan(stage, (body, element), range, blocks, &[], start)
            });
            return total.map_or(identity, |(_, total)| total);
        }
        let lane = match self.context.vector {
            Some(_) => None,
            None => plan(self.target, stage, body, &ranges, true).lane,
        };
        let count = indices
            .iter()
            .try_fold(1usize, |count, index| count.checked_mul(index.extent.as_usize()?));
        let small =
            |count: &usize| count.saturating_mul(stage.cone(body).len()) <= UNROLLED_EXPRESSIONS;
        let mut accumulator = Some((reduction, identity));
        match count.filter(small).filter(|&count| lane.is_none() && count <= 9) {
            Some(count) => (0..count).for_each(|step| {
                self.bind_digits(indices, &step.into());
                accumulator = self.scoped(|e| e.accumulate(stage, body, accumulator));
            }),
            None => {
                accumulator =
                    self.nest_with(stage, body, &ranges, Plan { lane, cost: 0.0 }, accumulator)
            }
        }
        accumulator.map_or(identity, |(_, total)| total)
    }

    /// Stores each running result of `body` to `trace`. A sum starts afresh in nested blocks of
    /// these `sizes`, and adds the `totals` of the blocks before, outermost first.
    ///
    /// A block's last result is the next one's total, so a sum of positive terms never falls.
    fn scan(
        &mut self,
        stage: &Stage,
        (body, trace): (Id, &Element),
        range: &Range,
        sizes: &[usize],
        totals: &[Var],
        start: Accumulator,
    ) -> Accumulator {
        let Some((&size, smaller)) = sizes.split_first() else {
            return self.carry(range, 1, start, |e, so_far| {
                let (reduction, next) = e.accumulate(stage, body, so_far)?;
                let result = totals.iter().rfold(next, |sum, &total| e.b.add(total, sum));
                e.store(trace, result);
                Some((reduction, next))
            });
        };
        if range.length.is_at_most(size) {
            return self.scan(stage, (body, trace), range, smaller, totals, start);
        }
        let block = self.fresh(range.length.ceil_div(size));
        self.carry(&Range::whole(&block), 1, start, |e, so_far| {
            let ((sum, total), part) = (so_far?, range.part(&block, size));
            let totals = [totals, &[total]].concat();
            let (_, own) = e.scan(stage, (body, trace), &part, smaller, &totals, start)?;
            Some((sum, e.b.add(total, own)))
        })
    }

    /// Runs a stage over `ranges`, in the way that costs least.
    pub fn nest(&mut self, stage: &Stage, ranges: &[Range]) {
        self.b.barrier();
        let plan = plan(self.target, stage, stage.root(), ranges, false);
        self.scoped(|e| e.nest_with(stage, stage.root(), ranges, plan, None));
    }

    /// Loops over `ranges` in order, but for the one that `plan` puts innermost, across the lanes.
    pub fn nest_with(
        &mut self,
        stage: &Stage,
        body: Id,
        ranges: &[Range],
        plan: Plan,
        accumulator: Accumulator,
    ) -> Accumulator {
        let mut ranges = ranges.to_vec();
        if let Some(lane) = plan.lane {
            ranges[lane..].rotate_left(1);
        }
        self.unless_empty(&ranges, accumulator, |e| {
            e.descend(stage, body, &ranges, plan.lane.is_some(), accumulator)
        })
    }

    /// Runs the loops of `body` only if each has a pass. A load that does not depend on a loop is
    /// moved out of it, and its tensor may be as empty as the loop.
    fn unless_empty(
        &mut self,
        ranges: &[Range],
        accumulator: Accumulator,
        body: impl Fn(&mut Self) -> Accumulator,
    ) -> Accumulator {
        let extents = ranges.iter().map(|range| &range.index.extent);
        let least = self.dim(extents.fold(Dim::ONE, |least, extent| least.minimum(extent)));
        let empty = self.b.compare_to(CompareOp::Lt, least, 1);
        let results = self.branch(empty, |e, empty| {
            let result = if empty { accumulator } else { body(e) };
            result.iter().map(|&(_, value)| value).collect()
        });
        accumulator.map(|(reduction, _)| (reduction, results[0]))
    }

    fn descend(
        &mut self,
        stage: &Stage,
        body: Id,
        ranges: &[Range],
        vectorized: bool,
        accumulator: Accumulator,
    ) -> Accumulator {
        let Some((range, inner)) = ranges.split_first() else {
            return self.accumulate(stage, body, accumulator);
        };
        let sweeps = vectorized && inner.is_empty();
        let run = |e: &mut Self, range: &Range, accumulator: Accumulator| match sweeps {
            true => e.sweep(stage, body, range, accumulator),
            false => e.carry(range, 1, accumulator, |e, so_far| {
                e.descend(stage, body, inner, vectorized, so_far)
            }),
        };
        let lanes = if sweeps { 16 } else { 1 };
        let blocks = if stage.dtype(body).is_float() {
            &SUM_BLOCKS.map(|block| block * lanes)[..]
        } else {
            &[]
        };
        self.in_blocks(range, blocks, accumulator, &run)
    }

    /// Runs over `range`. A sum does so in nested blocks of these sizes, each summed on its own.
    fn in_blocks(
        &mut self,
        range: &Range,
        sizes: &[usize],
        accumulator: Accumulator,
        run: &dyn Fn(&mut Self, &Range, Accumulator) -> Accumulator,
    ) -> Accumulator {
        let (Some((Reduction::Sum, total)), [size, smaller @ ..]) = (accumulator, sizes) else {
            return run(self, range, accumulator);
        };
        if range.length.is_at_most(*size) {
            return self.in_blocks(range, smaller, accumulator, run);
        }
        let (block, zero) =
            (self.fresh(range.length.ceil_div(*size)), self.b.constant(self.b.ty(total), 0));
        self.carry(&Range::whole(&block), 1, accumulator, |e, so_far| {
            let part =
                e.in_blocks(&range.part(&block, *size), smaller, Some((Reduction::Sum, zero)), run);
            so_far.zip(part).map(|((sum, so_far), (_, part))| (sum, e.b.add(so_far, part)))
        })
    }

    /// A loop that carries the accumulator, if there is one.
    pub fn carry(
        &mut self,
        range: &Range,
        step: usize,
        accumulator: Accumulator,
        body: impl FnOnce(&mut Self, Accumulator) -> Accumulator,
    ) -> Accumulator {
        let with = |values: Vec<Var>| accumulator.map(|(reduction, _)| (reduction, values[0]));
        let values = |accumulator: Accumulator| {
            accumulator.iter().map(|&(_, value)| value).collect::<Vec<_>>()
        };
        with(self.fold_over(range, step, &values(accumulator), |e, current| {
            values(body(e, with(current)))
        }))
    }
}
