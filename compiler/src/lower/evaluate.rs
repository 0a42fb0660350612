//! One expression at one point of its loops: a scalar, or a vector where it differs between lanes.

use tensorkiln_ir::graph::{Binary, Reduction, Unary};
use tensorkiln_ir::kernel::{BinaryOp, CompareOp, Inst, Type, Var};
use tensorkiln_ir::{Dim, Index, Op};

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
        let value = match self.context.stored.get(&id).cloned() {
            Some(element) => self.load(&element, false),
            None => self.compute(stage, id),
        };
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
                self.fused_multiply(stage, op, operands).unwrap_or_else(|| {
                    let values: Vec<Var> =
                        operands.iter().map(|&operand| self.value(stage, operand)).collect();
                    self.apply(op, stage.dtype(operands[operands.len() - 1]), &values)
                })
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
        let (position, extent) = (self.b.extract(position, 0), self.dim(&index.extent));
        let sign = self.b.immediate(BinaryOp::Shr, position, 63);
        let wrap = self.b.and(sign, extent);
        let position = self.b.add(position, wrap);
        let outside = self.b.compare(CompareOp::LeUnsigned, extent, position);
        let (status, zero) = (self.b.constant(Type::I32, fault as u64), self.b.int(0));
        self.b.fail_if(outside, status);
        // Pinned, so that no load through it can move above the check.
        let checked = self.b.pinned(Inst::Binary(BinaryOp::Add, position, zero), Type::I64);
        self.sizes.bind(index, checked);
    }

    /// The factors of `id`, if it is a float product that only one expression reads.
    fn factors(&self, stage: &Stage, id: Id) -> Option<[Id; 2]> {
        let Expr::Apply(Op::Binary(Binary::Mul), factors) = stage.expr(id) else { return None };
        let reads = stage.exprs[id..]
            .iter()
            .flat_map(|(expr, _)| expr.operands())
            .filter(|&read| read == id);
        let fuses =
            stage.dtype(id).is_float() && self.target.cpu.isa.has_fma() && reads.count() == 1;
        (fuses && !self.context.stored.contains_key(&id)).then(|| [factors[0], factors[1]])
    }

    fn multiply_add(&mut self, a: Var, b: Var, c: Var) -> Var {
        let [a, b, c] = self.widen([a, b, c]);
        self.b.pure(Inst::Fma(a, b, c), self.b.ty(a))
    }

    fn fused_multiply(&mut self, stage: &Stage, op: &Op, operands: &[Id]) -> Option<Var> {
        let (Op::Binary(function @ (Binary::Add | Binary::Sub)), false) = (op, self.strict) else {
            return None;
        };
        let (side, factors) =
            (0..2).find_map(|side| Some((side, self.factors(stage, operands[side])?)))?;
        let mut values =
            [factors[0], factors[1], operands[1 - side]].map(|id| self.value(stage, id));
        if *function == Binary::Sub {
            let negated = if side == 0 { 2 } else { 1 };
            values[negated] =
                self.apply(&Op::Unary(Unary::Neg), stage.dtype(operands[0]), &[values[negated]]);
        }
        Some(self.multiply_add(values[0], values[1], values[2]))
    }

    /// Evaluates `body`, and combines it into the accumulator if there is one.
    pub fn accumulate(&mut self, stage: &Stage, body: Id, accumulator: Accumulator) -> Accumulator {
        let Some((reduction, so_far)) = accumulator else {
            self.value(stage, body);
            return None;
        };
        let dtype = stage.dtype(body);
        let next = match self.factors(stage, body).filter(|_| reduction == Reduction::Sum) {
            Some(factors) => {
                let [a, b] = factors.map(|id| self.value(stage, id));
                self.multiply_add(a, b, so_far)
            }
            None => {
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
                e.carry(range, 1, start, |e, so_far| {
                    let (_, so_far) = so_far?;
                    let value = e.value(stage, body);
                    let next = e.binary(reduction.binary(), stage.dtype(body), so_far, value);
                    e.store(element, next);
                    Some((reduction, next))
                })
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
        if let ([row], None) = (inner, accumulator)
            && vectorized
            && self.context.independent
            && self.rows_in_strips(stage, body, [range, row])
        {
            return None;
        }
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
