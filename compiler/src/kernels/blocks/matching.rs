//! Removes [`Op::Quantize`] and [`Op::Dequantize`].
//!
//! A product of the two becomes the block tile, and its weights are repacked into panels of about
//! their own size: [`format`](super::format) has the layout. Anywhere else each is spelled out in
//! primitives, which is how the rows that an embedding gathers are decoded.

use std::borrow::Cow;

use rustc_hash::FxHashMap;
use tensorkiln_ir::encoding::ACTIVATION_BLOCK;
use tensorkiln_ir::graph::{Binary, Reduction, Unary};
use tensorkiln_ir::{DType, Dim, Encoding, Graph, Op, Result, Scalar, Value};

use super::format::{Format, PANELS};
use super::{BlockMatMul, QuantizeRows};
use crate::layout::Layout;
use crate::rewrite::{Rewriter, has_node, rewrite};

/// `graph` without quantized blocks as primitives.
pub fn expand_blocks<'a>(graph: &'a Graph, layout: &Layout) -> Result<Cow<'a, Graph>> {
    if !has_node(graph, &|_, node| matches!(node.op, Op::Quantize | Op::Dequantize(_))) {
        return Ok(Cow::Borrowed(graph));
    }
    // For each old node of the two kinds, its new operand.
    let mut sources: FxHashMap<Value, Value> = FxHashMap::default();
    let of_body = |body: &Graph| expand_blocks(body, layout).map(Cow::into_owned);
    let expanded = rewrite(graph, &of_body, &mut |new, old, operands| match graph[old].op {
        Op::Quantize => {
            sources.insert(old, operands[0]);
            quantize(new, operands[0]).map(Some)
        }
        Op::Dequantize(encoding) => {
            sources.insert(old, operands[0]);
            dequantize(new, encoding, operands[0]).map(Some)
        }
        _ => match block_product(graph, old) {
            Some((left, right, encoding)) if new.is_constant(sources[&right]) => {
                let (format, width) = (Format { encoding, dot: layout.block_dot }, layout.lanes);
                let panels = pack(new, format, width, sources[&right])?;
                let rows = new.private(
                    QuantizeRows,
                    &[sources[&left]],
                    QuantizeRows::ty(graph.shape(left)),
                )?;
                let operands = [rows, panels, sources[&right]];
                new.private(BlockMatMul { format, width }, &operands, graph[old].ty.clone())
                    .map(Some)
            }
            _ => Ok(None),
        },
    });
    expanded.map(Cow::Owned)
}

/// The two nodes, if `value` is quantized rows times the transpose of a dequantized matrix.
fn block_product(graph: &Graph, value: Value) -> Option<(Value, Value, Encoding)> {
    let (Op::MatMul { accumulator: DType::F32 }, &[left, right]) =
        (&graph[value].op, &graph[value].operands[..])
    else {
        return None;
    };
    let matrix = *graph[right].operands.first()?;
    match (&graph[left].op, &graph[right].op, &graph[matrix].op) {
        (Op::Quantize, Op::Permute(order), &Op::Dequantize(encoding)) if order == &[1, 0] => {
            (graph[matrix].ty.count().as_usize()? > 0).then_some((left, matrix, encoding))
        }
        _ => None,
    }
}

fn quantize(new: &mut Rewriter, x: Value) -> Result<Value> {
    let shape = new.shape(x);
    let count = Dim::product(&shape).floor_div(ACTIVATION_BLOCK);
    let blocks = new.reshape(x, [count, ACTIVATION_BLOCK.into()])?;
    let magnitudes = new.emit(Op::Unary(Unary::Abs), &[blocks])?;
    let peaks = new.emit(Op::Reduce(Reduction::Max, vec![1]), &[magnitudes])?;
    let scales = new.with_number(Binary::Div, peaks, 127)?;
    let least =
        new.filled(Scalar::from_f64(DType::F32, f32::MIN_POSITIVE.into()), &new.shape(scales))?;
    let scales = new.binary(Binary::Max, scales, least)?;
    let steps = combine(new, Binary::Div, blocks, scales)?;
    let steps = new.emit(Op::Unary(Unary::Round), &[steps])?;
    let rounded = combine(new, Binary::Mul, steps, scales)?;
    new.reshape(rounded, shape)
}

fn dequantize(new: &mut Rewriter, encoding: Encoding, bytes: Value) -> Result<Value> {
    let mut shape = new.shape(bytes);
    let last = shape.len() - 1;
    shape[last] = shape[last].floor_div(encoding.block_bytes()) * encoding.block_len();
    let fields = unpack(new, encoding, bytes)?;
    let factor = |new: &mut Rewriter, which: usize| {
        let [low, high] = [0, 1].map(|byte| {
            let byte = part(new, fields.factors, 2 * which + byte, 1)?;
            new.cast(byte, DType::U16)
        });
        let high = new.with_number(Binary::Shl, high?, 8)?;
        let bits = new.binary(Binary::Or, low?, high)?;
        let half = new.emit(Op::Bitcast(DType::F16), &[bits])?;
        new.cast(half, DType::F32)
    };
    let float = |new: &mut Rewriter, bytes: Value, dtype: DType| {
        let numbers = new.emit(Op::Bitcast(dtype), &[bytes])?;
        new.cast(numbers, DType::F32)
    };
    let (middle, stored) = match encoding {
        Encoding::Q8_0 => (0, DType::I8),
        Encoding::Q4K | Encoding::Q5K => (0, DType::U8),
        Encoding::Q4_0 => (8, DType::U8),
        Encoding::Q5_0 => (16, DType::U8),
        Encoding::Q6K => (32, DType::U8),
    };
    let values = float(new, fields.values, stored)?;
    let values = new.with_number(Binary::Sub, values, middle)?;
    let scale = factor(new, 0)?;
    let result = match fields.small {
        None => combine(new, Binary::Mul, values, scale)?,
        Some(small) if encoding == Encoding::Q6K => {
            let (small, values) = (float(new, small, DType::I8)?, split(new, values, &[16, 16])?);
            let scales = combine(new, Binary::Mul, small, scale)?;
            combine(new, Binary::Mul, values, scales)?
        }
        Some(small) => {
            let (small, values) = (float(new, small, DType::U8)?, split(new, values, &[8, 32])?);
            let small = split(new, small, &[8, 2])?;
            let [scales, minimums] = [0, 1].map(|which| {
                let (own, factor) = (part(new, small, which, 1)?, factor(new, which)?);
                combine(new, Binary::Mul, own, factor)
            });
            let scaled = combine(new, Binary::Mul, values, scales?)?;
            combine(new, Binary::Sub, scaled, minimums?)?
        }
    };
    new.reshape(result, shape)
}

/// The panels `[plane, group, unit, byte]` of a matrix whose rows are the product's columns.
fn pack(new: &mut Rewriter, format: Format, width: usize, matrix: Value) -> Result<Value> {
    let (shape, bits) = (new.shape(matrix), format.bits());
    let (groups, units) =
        (shape[0].ceil_div(PANELS * width), shape[1].floor_div(format.encoding.block_bytes()));
    let matrix =
        new.pad_with_zeros(matrix, 0, Dim::ZERO, &groups * (PANELS * width) - &shape[0])?;
    let fields = unpack(new, format.encoding, matrix)?;
    let words = match bits {
        8 if format.is_signed() => fields.values,
        8 => new.with_number(Binary::Xor, fields.values, 128)?,
        _ => {
            let halves = split(new, fields.values, &[format.blocks(), 2, 16])?;
            let low = new.with_number(Binary::And, halves, 15)?;
            let mut words = vec![merge_bits(new, low, 4)?];
            if let extra @ 1.. = bits - 4 {
                let steps = split(new, fields.values, &[format.blocks() * extra, 8 / extra, 4])?;
                let high = new.with_number(Binary::Shr, steps, 4)?;
                let high = merge_bits(new, high, extra)?;
                words.push(split(new, high, &[format.blocks(), 4 * extra])?);
            }
            new.emit(Op::Concat(2), &words)?
        }
    };
    let mut parts = Vec::new();
    for (field, item) in [(Some(fields.factors), 2usize), (fields.small, 1), (Some(words), 4)] {
        let Some(field) = field else { continue };
        let items = Dim::product(&new.shape(field)[1..]).floor_div(item);
        let by_column = [
            groups.clone(),
            PANELS.into(),
            width.into(),
            units.clone(),
            items.clone(),
            item.into(),
        ];
        let by_column = new.reshape(field, by_column)?;
        let by_item = new.permute(by_column, [1, 0, 3, 4, 2, 5])?;
        parts.push(new.reshape(
            by_item,
            [PANELS.into(), groups.clone(), units.clone(), items * (width * item)],
        )?);
    }
    new.emit(Op::Concat(3), &parts)
}

/// The fields of blocks, each a `u8` matrix with a row for each block.
struct Fields {
    /// The bytes of the `f16` factors.
    factors: Value,
    /// For the K encodings, two bytes for each 32 values: a scale and a minimum, or two scales.
    small: Option<Value>,
    /// One byte for each value.
    values: Value,
}

fn unpack(new: &mut Rewriter, encoding: Encoding, bytes: Value) -> Result<Fields> {
    let count = new.graph[bytes].ty.count().floor_div(encoding.block_bytes());
    let blocks = new.reshape(bytes, [count, encoding.block_bytes().into()])?;
    // From `start` on, each of `runs` of `run` bytes gives its lowest bits first, then the next.
    let field = |new: &mut Rewriter, start: usize, [runs, run]: [usize; 2], bits: usize| {
        let bytes = part(new, blocks, start, runs * run)?;
        let bytes = split(new, bytes, &[runs, 1, run])?;
        let planes = (0..8).step_by(bits).map(|shift| extract(new, bytes, shift, bits));
        let planes = planes.collect::<Result<Vec<_>>>()?;
        let planes = new.emit(Op::Concat(2), &planes)?;
        split(new, planes, &[runs * run * 8 / bits])
    };
    let (low, high) = match encoding {
        Encoding::Q8_0 => (part(new, blocks, 2, 32)?, None),
        Encoding::Q4_0 => (field(new, 2, [1, 16], 4)?, None),
        Encoding::Q5_0 => (field(new, 6, [1, 16], 4)?, Some(field(new, 2, [4, 1], 1)?)),
        Encoding::Q4K => (field(new, 16, [4, 32], 4)?, None),
        Encoding::Q5K => (field(new, 48, [4, 32], 4)?, Some(field(new, 16, [1, 32], 1)?)),
        Encoding::Q6K => (field(new, 0, [2, 64], 4)?, Some(field(new, 128, [2, 32], 2)?)),
    };
    let small = match encoding {
        Encoding::Q6K => Some(part(new, blocks, 192, 16)?),
        Encoding::Q4K | Encoding::Q5K => {
            // The first four scales and minimums have a byte each. The others have a nibble each,
            // and the top two bits of those bytes.
            let (own, nibbles) = (part(new, blocks, 4, 8)?, field(new, 12, [1, 4], 4)?);
            let (first, tops) = (extract(new, own, 0, 6)?, extract(new, own, 6, 2)?);
            let rest = above_nibbles(new, nibbles, tops)?;
            let all = new.emit(Op::Concat(1), &[first, rest])?;
            let all = split(new, all, &[2, 2, 4])?;
            let pairs = new.permute(all, [0, 1, 3, 2])?;
            Some(split(new, pairs, &[16])?)
        }
        _ => None,
    };
    let factors = encoding.factor_offsets();
    Ok(Fields {
        factors: part(new, blocks, factors[0], 2 * factors.len())?,
        small,
        values: high.map_or(Ok(low), |high| above_nibbles(new, low, high))?,
    })
}

/// Some of the last axis.
fn part(new: &mut Rewriter, x: Value, start: usize, size: usize) -> Result<Value> {
    new.slice(x, new.graph[x].ty.rank() - 1, start.into(), size.into())
}

/// `x` with all axes but the first reshaped to `sizes`.
fn split(new: &mut Rewriter, x: Value, sizes: &[usize]) -> Result<Value> {
    let rows = new.graph.shape(x)[0].clone();
    new.reshape(
        x,
        [rows].into_iter().chain(sizes.iter().map(|&size| size.into())).collect::<Vec<_>>(),
    )
}

fn extract(new: &mut Rewriter, bytes: Value, shift: usize, bits: usize) -> Result<Value> {
    let moved = new.with_number(Binary::Shr, bytes, shift as i64)?;
    new.with_number(Binary::And, moved, (1 << bits) - 1)
}

fn above_nibbles(new: &mut Rewriter, low: Value, high: Value) -> Result<Value> {
    let high = new.with_number(Binary::Shl, high, 4)?;
    new.binary(Binary::Or, low, high)
}

/// Joins the planes of `[block, group, plane, byte]`, of `bits` each, into whole bytes.
fn merge_bits(new: &mut Rewriter, planes: Value, bits: usize) -> Result<Value> {
    let mut shape = new.shape(planes);
    shape.remove(2);
    let mut merged = new.slice(planes, 2, Dim::ZERO, Dim::ONE)?;
    for plane in 1..8 / bits {
        let next = new.slice(planes, 2, plane.into(), Dim::ONE)?;
        let next = new.with_number(Binary::Shl, next, (plane * bits) as i64)?;
        merged = new.binary(Binary::Or, merged, next)?;
    }
    new.reshape(merged, shape)
}

/// `function` of `x` and of `each`, which is repeated along the last axes.
fn combine(new: &mut Rewriter, function: Binary, x: Value, each: Value) -> Result<Value> {
    let (shape, mut padded) = (new.shape(x), new.shape(each));
    padded.resize(shape.len(), Dim::ONE);
    let each = new.reshape(each, padded)?;
    let each = new.emit(Op::Broadcast(shape), &[each])?;
    new.binary(function, x, each)
}
