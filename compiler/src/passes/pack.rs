//! Lays out the right side of a product in panels, for the tile that will read it.
//!
//! Packing is written as views, so that on constants it simply becomes part of their recipe. It
//! looks at the processor and the weights alone, so every program of a model shares the result.

use tensorkiln_ir::graph::{Binary, Reduction, Tiled};
use tensorkiln_ir::kernel::Dot;
use tensorkiln_ir::{Array, Cpu, DType, Dim, Graph, Isa, Op, Result, Value};

use super::rewriter::{Rewriter, rewrite};
use crate::microkernel::tile::{Kind, SMALL_WEIGHT, has_only_halves, max_vectors};

/// The columns of one panel, for a product that has `columns` in all.
pub fn panel_width(cpu: &Cpu, columns: &Dim) -> usize {
    let (lanes, most) = (cpu.isa.lanes(), max_vectors(cpu.isa));
    // One vector is bound by latency, and by loads if there are two or three of four.
    let cost = |vectors: usize| {
        let slowness = [150, 104, 102, 100][vectors - 1];
        columns.as_usize().unwrap_or(1 << 20).next_multiple_of(vectors * lanes) * slowness
    };
    (1..=most).min_by_key(|&vectors| cost(vectors)).unwrap_or(1) * lanes
}

/// Whether a product with this many columns fills enough of a panel. Otherwise it is a reduction.
pub fn is_tiled(columns: &Dim) -> bool {
    columns.as_usize().is_some_and(|columns| columns >= 4)
}

/// Whether `value` only rearranges constant `i8` that are all within [`SMALL_WEIGHT`], and zeros.
fn is_small(graph: &Graph, mut value: Value) -> bool {
    let within = |array: &Array| {
        // By chunks, so that the test is vectorized and still ends early.
        let small = |&byte: &u8| (byte as i8).unsigned_abs() <= SMALL_WEIGHT.unsigned_abs();
        array.bytes().chunks(4096).all(|chunk| chunk.iter().fold(true, |all, x| all & small(x)))
    };
    loop {
        match (&graph[value].op, &graph[value].operands[..]) {
            (Op::Constant(array), _) => return within(array),
            (Op::Pad { .. }, &[x, fill]) if graph.constant(fill).is_some_and(within) => value = x,
            (op, &[x]) if op.is_view() => value = x,
            _ => return false,
        }
    }
}

/// The tile that multiplies these integers (left, right) exactly and soonest.
pub fn integer_words(
    graph: &Graph,
    cpu: &Cpu,
    operands: [Value; 2],
    accumulator: DType,
) -> Option<Kind> {
    let [a, b] = operands.map(|operand| graph.dtype(operand));
    let small = |dtype| matches!(dtype, DType::I8 | DType::U8 | DType::I16);
    let bytes = a.size() == 1 && b == DType::I8;
    (accumulator == DType::I32 && small(a) && small(b)).then_some(Kind::Integer(match cpu.isa {
        Isa::Avx2Vnni | Isa::Avx512Vnni if bytes => Dot::U8I8,
        Isa::NeonDot if bytes => Dot::I8,
        isa if bytes && has_only_halves(isa) && is_small(graph, operands[1]) => Dot::U8I8Halves,
        // That instruction would saturate, so bytes are widened.
        _ => Dot::I16,
    }))
}

pub fn pack_weights(graph: &Graph, cpu: &Cpu) -> Result<Graph> {
    rewrite(graph, &|body| pack_weights(body, cpu), &mut |new, old, operands| {
        let (&Op::MatMul { accumulator }, &[a, b]) = (&graph[old].op, operands) else {
            return Ok(None);
        };
        // A product of constants is left to its recipe.
        let tiled = graph.shape(old).last().is_some_and(is_tiled)
            && !(new.is_constant(a) && new.is_constant(b));
        match integer_words(&new.graph, cpu, [a, b], accumulator) {
            Some(kind) if tiled => integer_product(new, cpu, kind, a, b).map(Some),
            _ if accumulator == DType::F32 => {
                let a = new.cast(a, accumulator)?;
                if tiled && new.is_constant(b) {
                    // 16-bit weights keep their size, and the tile widens them.
                    let b =
                        if new.graph.dtype(b).is_half() { b } else { new.cast(b, accumulator)? };
                    return product(new, cpu, Kind::Float, a, b, accumulator).map(Some);
                }
                let b = new.cast(b, accumulator)?;
                new.emit(Op::MatMul { accumulator }, &[a, b]).map(Some)
            }
            _ => Ok(None),
        }
    })
}

fn integer_product(new: &mut Rewriter, cpu: &Cpu, kind: Kind, a: Value, b: Value) -> Result<Value> {
    let (left, right) = match kind {
        Kind::Integer(Dot::U8I8 | Dot::U8I8Halves) => (DType::U8, DType::I8),
        Kind::Integer(Dot::I8) => (DType::I8, DType::I8),
        _ => (DType::I16, DType::I16),
    };
    let b = new.cast(b, right)?;
    if left == DType::I16 || left == new.graph.dtype(a) {
        let a = new.cast(a, left)?;
        return product(new, cpu, kind, a, b, DType::I32);
    }
    // Flipping the top bit moves a byte to the other signedness, 128 away. Column sums undo that.
    let flipped = new.emit(Op::Bitcast(left), &[a])?;
    let flipped = new.with_number(Binary::Xor, flipped, 128)?;
    let sums = product(new, cpu, kind, flipped, b, DType::I32)?;
    let mut shape = new.shape(b);
    let depth_axis = shape.len() - 2;
    shape[depth_axis] = Dim::ONE;
    let wide = new.cast(b, DType::I32)?;
    let columns = new.emit(Op::Reduce(Reduction::Sum, vec![depth_axis]), &[wide])?;
    let columns =
        new.with_number(Binary::Mul, columns, if left == DType::I8 { 128 } else { -128 })?;
    let columns = new.reshape(columns, shape)?;
    let columns = new.emit(Op::Broadcast(new.shape(sums)), &[columns])?;
    new.emit(Op::Binary(Binary::Add), &[sums, columns])
}

fn product(
    new: &mut Rewriter,
    cpu: &Cpu,
    kind: Kind,
    a: Value,
    b: Value,
    accumulator: DType,
) -> Result<Value> {
    let mut shape = new.shape(b);
    let batch = shape.len() - 2;
    // Weights that are broadcast over a batch are packed once.
    let source = new.before_broadcast(b);
    let b = if new.graph.shape(source)[batch..] == shape[batch..] { source } else { b };
    let (depth, columns) = (shape[batch].clone(), shape[batch + 1].clone());
    let width = panel_width(cpu, &columns);
    let (words, panels) = (depth.ceil_div(kind.depth()), columns.ceil_div(width));
    let missing = &words * kind.depth() - &depth;
    let a = new.pad_with_zeros(a, batch + 1, Dim::ZERO, missing.clone())?;
    let b = new.pad_with_zeros(b, batch, Dim::ZERO, missing)?;
    let b = new.pad_with_zeros(b, batch + 1, Dim::ZERO, &panels * width - &columns)?;
    shape = new.shape(b);
    shape.splice(batch.., [words, kind.depth().into(), panels, width.into()]);
    let b = new.reshape(b, shape)?;
    let b = new.permute(b, (0..batch).chain([batch + 2, batch, batch + 3, batch + 1]))?;
    let columns = columns.as_usize().unwrap_or(0);
    new.emit(Op::Tiled(Tiled::MatMul { columns, accumulator }), &[a, b])
}
