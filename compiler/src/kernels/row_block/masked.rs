//! Skips the parts of both products that a mask makes useless, such as half of causal attention.
//!
//! No bit changes. Infinity or NaN in a hidden place would reach the result through IEEE arithmetic, so
//! what is to be skipped is first checked to be moderate, and is otherwise multiplied after all.

use tensorkiln_ir::graph::{Binary, Compare, Unary};
use tensorkiln_ir::kernel::{Access, BinaryOp, CompareOp, Conversion, Lane, Type, Var};
use tensorkiln_ir::{DType, Dim, Index, Op};

use crate::emit::{ControlFlow, Emitter, KernelEmitter, Range, Routine, arguments};
use crate::kernels::product::Product;
use crate::stage::index::estimate;
use crate::stage::{Expr, ExprId, Stage, Storage};

/// Shorter rows have too little to skip.
const SHORTEST_ROW: usize = 192;

/// The zeros at the end of rows are looked for in steps of so many columns.
const ZERO_STEP: i64 = 32;

/// The bits of 2^24. Factors up to this cannot make a score overflow.
const MODERATE: i64 = (127 + 24) << 23;

/// The columns of the `first` product that any of `rows` can see. The others' scores are set to 0.
pub fn visible_columns(
    e: &mut KernelEmitter,
    first: &Product,
    rows: &Range,
    panels: Var,
    (scores, stride): (Var, &Dim),
) -> Range {
    let ((_, m, n), width) = (first.axes(), first.tile.width);
    let a_strides = [m, &first.k].map(|index| first.a.offset.linear_in(index).map(|it| it.1));
    let (Some(mask), [Some(row_stride), Some(step)]) = (Mask::of(&first.epilogue, m, n), a_strides)
    else {
        return Range::whole(n);
    };
    if step != 1 || n.extent.is_at_most(SHORTEST_ROW) {
        return Range::whole(n);
    }
    let last_row = &rows.start + &rows.length - 1;
    let needed = mask.visible.with(m, &last_row).maximum(1).ceil_div(width).minimum(first.panels());
    let hidden = (
        e.at(panels, &needed * first.panel_bytes()),
        (first.panels() - &needed) * &first.k.extent * width,
    );
    let queries = e.address(&first.a.with(m, &rows.start).with(&first.k, &Dim::ZERO));
    let mut bits = largest_bits(e, hidden.0, [Dim::ONE, Dim::ZERO, hidden.1]);
    let own =
        largest_bits(e, queries, [rows.length.clone(), row_stride * 4, first.k.extent.clone()]);
    bits = e.b.max(bits, own);
    if let Some((function, id)) = mask.scale {
        let (float, one) = (Lane::F32.by(1), e.b.number(Lane::F32.by(1), 1.0));
        let scale = match first.epilogue.expr(id) {
            Expr::Literal(scalar) => e.b.number(float, scalar.to_f64()),
            load => load.subscript().map_or(one, |at| {
                let from = Access::at(e.address(at), 0);
                e.b.load(float, from)
            }),
        };
        let gain = e.binary(function, DType::F32, one, scale);
        let gain = e.b.convert(Conversion::Bits, gain, Lane::I32);
        let gain = e.b.immediate(BinaryOp::And, gain, i32::MAX.into());
        bits = e.b.max(bits, gain);
    }
    let (moderate, needed, all) =
        (e.b.compare_to(CompareOp::Le, bits, MODERATE), e.dim(needed), e.dim(first.panels()));
    let panels = e.b.select(moderate, needed, all);
    let panels = e.fresh_below(panels).extent;
    e.repeat(&rows.length, |e, row| {
        let start = e.at(scores, row * stride + &panels * (4 * width));
        e.clear(start, (first.panels() - &panels) * (4 * width));
    });
    Range::whole(n).first(panels * width)
}

/// How much of `k` the `second` product needs, whose left side is so many rows at `weights`.
pub fn used_depth(
    e: &mut KernelEmitter,
    second: &Product,
    (weights, rows): (Var, &Dim),
    panels: Var,
) -> Option<Dim> {
    let (k, width) = (&second.k.extent, second.tile.width);
    let is_dense = second.a.offset.linear_in(&second.k).is_some_and(|it| it.1 == 1);
    // With few rows, the check would cost as much as the product.
    if !is_dense || k.is_at_most(SHORTEST_ROW) || estimate(&second.axes().1.extent) < 16.0 {
        return None;
    }
    let all = e.dim(k);
    let is_long = e.b.compare_to(CompareOp::Ne, all, 0);
    let used = e.while_loop(is_long, all, |e, end| {
        let (last, zero) = (e.b.plus(end, -1), e.b.int(0));
        let start = e.b.immediate(BinaryOp::And, last, -ZERO_STEP);
        let (first, length) = (e.b.step(weights, start, 4), e.b.sub(end, start));
        let length = e.fresh_below(length).extent;
        let bits = largest_bits(e, first, [rows.clone(), k * 4, length]);
        let (is_zero, more) =
            (e.b.compare_to(CompareOp::Eq, bits, 0), e.b.compare(CompareOp::Lt, zero, start));
        (e.b.and(is_zero, more), e.b.select(is_zero, start, end))
    });
    let depth = e.fresh_below(used).extent;
    let skipped = e.at(panels, &depth * (4 * width));
    let bits =
        largest_bits(e, skipped, [second.panels(), second.panel_bytes(), (k - depth) * width]);
    let finite = e.b.compare_to(CompareOp::Lt, bits, f32::INFINITY.to_bits().into());
    let used = e.b.select(finite, used, all);
    Some(e.fresh_below(used).extent)
}

/// What an epilogue that masks by position hides.
struct Mask {
    /// From this column on, the result is the same for any finite score. It rises with the row.
    visible: Dim,
    /// The scalar that scores are multiplied or divided by first.
    scale: Option<(Binary, ExprId)>,
}

impl Mask {
    /// Recognizes `select(visible, score, other)` and `score + select(visible, other, -inf)`, where the
    /// score is read nowhere else, and either way round.
    fn of(stage: &Stage, m: &Index, n: &Index) -> Option<Self> {
        let only_reader = |id: ExprId| {
            let mut readers = stage.exprs.iter().filter(|(_, it)| it.0.operands().contains(&id));
            readers.next().filter(|_| readers.next().is_none()).map(|(id, it)| (id, &it.0))
        };
        let is_scalar = |id: ExprId| match stage.expr(id) {
            Expr::Load(at) => at.storage != Storage::Accumulators && at.offset.as_const().is_some(),
            other => matches!(other, Expr::Literal(_)),
        };
        let is_score =
            |expr: &Expr| matches!(expr, Expr::Load(at) if at.storage == Storage::Accumulators);
        let (mut score, mut scale) = (stage.exprs.iter().find(|(_, it)| is_score(&it.0))?.0, None);
        if let (scaled, Expr::Apply(Op::Binary(function @ (Binary::Mul | Binary::Div)), both)) =
            only_reader(score)?
        {
            let by = if both[0] == score {
                both[1]
            } else {
                (*function == Binary::Mul).then_some(both[0])?
            };
            (score, scale) = (scaled, Some(is_scalar(by).then_some((*function, by))?));
        }
        let is_minus_infinity = |id: ExprId| matches!(stage.expr(id), Expr::Literal(it) if it.to_f64() == f64::NEG_INFINITY);
        let (condition, holds) = match only_reader(score)?.1 {
            Expr::Apply(Op::Select, parts) if parts[1] != parts[2] => (parts[0], parts[1] == score),
            Expr::Apply(Op::Binary(Binary::Add), both) => {
                match stage.expr(both[usize::from(both[0] == score)]) {
                    Expr::Apply(Op::Select, parts)
                        if parts[1..].iter().any(|&it| is_minus_infinity(it)) =>
                    {
                        (parts[0], is_minus_infinity(parts[2]))
                    }
                    _ => return None,
                }
            }
            _ => return None,
        };
        let rises = |visible: &Dim| {
            let bound = visible.indices().iter().all(|it| stage.indices.contains(it));
            bound && visible.linear_in(m).is_some_and(|it| it.1.is_non_negative())
        };
        Some(Self { visible: first_hidden(stage, condition, holds, n).filter(rises)?, scale })
    }
}

/// A column from which on `condition` is never `wanted`.
fn first_hidden(stage: &Stage, condition: ExprId, wanted: bool, n: &Index) -> Option<Dim> {
    let Expr::Apply(op, operands) = stage.expr(condition) else { return None };
    match (op, &operands[..]) {
        (Op::Binary(function @ (Binary::And | Binary::Or)), _)
            if wanted == (*function == Binary::And) =>
        {
            operands.iter().find_map(|&part| first_hidden(stage, part, wanted, n))
        }
        (Op::Unary(Unary::Not), &[inner]) => first_hidden(stage, inner, !wanted, n),
        (Op::Compare(relation @ (Compare::Lt | Compare::Le)), &[low, high]) => {
            // It is as wanted where this is positive.
            let margin = as_index(stage, high)? - as_index(stage, low)?
                + i64::from(*relation == Compare::Le);
            let margin = if wanted { margin } else { Dim::ONE - margin };
            margin.linear_in(n).filter(|it| it.1 == -1).map(|it| it.0)
        }
        _ => None,
    }
}

/// The expression as index arithmetic, if it is no more than that and cannot wrap.
fn as_index(stage: &Stage, id: ExprId) -> Option<Dim> {
    let leaf = |id: ExprId| match stage.expr(id) {
        Expr::Index(dim) => Some(dim.clone()),
        Expr::Literal(it) if it.dtype() == DType::I64 => {
            i32::try_from(it.to_i128()).ok().map(|it| i64::from(it).into())
        }
        _ => None,
    };
    match stage.expr(id) {
        Expr::Apply(Op::Binary(Binary::Add), both) => Some(leaf(both[0])? + leaf(both[1])?),
        Expr::Apply(Op::Binary(Binary::Sub), both) => Some(leaf(both[0])? - leaf(both[1])?),
        _ => leaf(id),
    }
}

arguments! {
    MatrixArguments {
        start,
        rows,
        /// In bytes.
        stride,
        /// The `f32` values of each row.
        length,
        /// Where the `i32` result goes.
        result,
    }
}

/// The bits of the largest magnitude in a matrix. Those of NaN are above infinity's.
fn largest_bits(e: &mut KernelEmitter, start: Var, [rows, stride, length]: [Dim; 3]) -> Var {
    let (result, [rows, stride, length]) =
        (e.b.slot(8), [rows, stride, length].map(|it| e.dim(it)));
    e.call(LargestBits, MatrixArguments { start, rows, stride, length, result });
    e.b.load(Type::I32, Access::at(result, 0))
}

struct LargestBits;

impl Routine for LargestBits {
    type Arguments = MatrixArguments;

    fn name(&self) -> String {
        "largest_bits".to_owned()
    }

    fn emit(&self, e: &mut Emitter, at: MatrixArguments, _: u32) {
        let largest = e.largest_bits(at.start, (at.rows, at.stride), at.length);
        e.b.store(Access::at(at.result, 0), largest);
    }
}
