//! Operators on weights that are quantized in blocks.

use tensorkiln_ir::encoding::{NBits, ZeroPoint};
use tensorkiln_ir::{Array, DType, Dim, Encoding, Op, Result, Value, ensure};
use tensorkiln_ops::{Builder, of};

use super::fused::plus;
use super::require_off;
use crate::onnx::convert::node::{Item, Node};
use crate::onnx::convert::operator::{Operator, one};
use crate::onnx::operators::product::transposed;
use crate::onnx::operators::quantize::repeat_each;
use crate::onnx::operators::{widen, working_type};

pub const OPERATORS: &[Operator] = &[
    one("GatherBlockQuantized", gather).note("Integers"),
    // It says only which gradients are wanted.
    one("MatMulBnb4", matmul_bnb4)
        .ignoring(&["training_mode"])
        .note("The weights are widened to floats at load"),
    one("MatMulNBits", matmul_bits).note("2, 4 or 8 bits, which stay that size. No `g_idx`"),
];

/// The `accuracy_level` that allows activations of 8 bits.
const INT8_ACCURACY: i64 = 4;

/// The levels of bitsandbytes' two types. FP4's last eight are the negatives of these.
const FP4: [f32; 8] = [0.0, 0.0625 / 12.0, 2.0 / 3.0, 1.0, 1.0 / 3.0, 0.5, 1.0 / 6.0, 0.25];
#[rustfmt::skip]
const NF4: [f32; 16] = [
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
];

/// The fields of `bits` bits in each element of the last axis, lowest first, as `u8`.
fn unpacked(b: &mut Builder, words: Value, bits: usize) -> Result<Value> {
    let (mut shape, size) = (b.shape(words), 8 * b.dtype(words).size());
    let shifts = b.constant(Array::vector((0..size as u8).step_by(bits).collect()))?;
    let (shifts, words) = (b.cast(shifts, b.dtype(words))?, b.unsqueeze(words, shape.len())?);
    let fields = ((of(words) >> shifts) & ((1usize << bits) - 1)).cast(DType::U8).build(b)?;
    shape.last_mut().into_iter().for_each(|last| *last = &*last * (size / bits));
    b.reshape(fields, &shape)
}

/// The bytes of a matrix of `f16` or `f32`.
fn bytes_of(b: &mut Builder, floats: Value) -> Result<Value> {
    let words = if b.dtype(floats) == DType::F16 { DType::U16 } else { DType::U32 };
    b.bitcast(floats, words).and_then(|words| unpacked(b, words, 8))
}

fn matmul_bits(b: &mut Builder, node: &Node) -> Result<Value> {
    require_off(node, &["weight_prepacked"])?;
    ensure!(node.optional(4)?.is_none(), Unsupported, "g_idx is not supported");
    let (x, depth) = (widen(b, node.input(0)?)?, node.count("K", None)?);
    let (weights, mut shape) = (blocks(b, node)?, b.shape(x));
    ensure!(shape.pop().is_some(), "a scalar cannot be multiplied by a matrix");
    let x = b.coerce(x, &[&shape[..], &[depth.into()]].concat())?;
    let rows = b.reshape(x, &[Dim::product(&shape), depth.into()])?;
    let mut rows = b.pad(rows, 1, &Dim::ZERO, &(b.size(weights, 1)? - depth), 0.0)?;
    if node.int("accuracy_level", 0)? == INT8_ACCURACY && !node.options.strict {
        rows = b.push(Op::Quantize, &[rows])?;
    }
    shape.push(b.size(weights, 0)?);
    let sums = b.transpose(weights, 0, 1).and_then(|weights| b.matmul(rows, weights))?;
    let sums = b.reshape(sums, &shape).and_then(|sums| plus(b, sums, node.optional(5)?))?;
    b.cast(sums, b.dtype(node.input(0)?))
}

/// The weights of a `MatMulNBits`, with a row for each column, which is padded to whole blocks.
fn blocks(b: &mut Builder, node: &Node) -> Result<Value> {
    let (bits, block) = (node.count("bits", Some(4))?, node.count("block_size", None)?);
    let (scales, zeros) = (node.input(2)?, node.optional(3)?);
    let zero = match zeros {
        None => ZeroPoint::Middle,
        Some(zeros) if b.dtype(zeros).is_float() => ZeroPoint::Float,
        Some(_) => ZeroPoint::Byte,
    };
    let is_half = b.dtype(scales) == DType::F16;
    let encoding = Encoding::NBits(NBits::new(bits, block, is_half, zero)?);
    let (columns, count) =
        (Dim::from(node.count("N", None)?), node.count("K", None)?.div_ceil(block));
    let by_column = |b: &mut Builder, x, each: Dim| b.reshape(x, &[columns.clone(), each]);
    let floats = |b: &mut Builder, x, dtype| {
        let x = by_column(b, x, count.into())?;
        b.cast(x, dtype).and_then(|x| bytes_of(b, x))
    };
    let mut fields = vec![
        by_column(b, node.input(1)?, Dim::from(count) * (block * bits / 8))?,
        floats(b, scales, if is_half { DType::F16 } else { DType::F32 })?,
    ];
    match zeros {
        Some(zeros) if zero == ZeroPoint::Float => fields.push(floats(b, zeros, DType::F32)?),
        Some(zeros) => {
            let zeros = by_column(b, zeros, (Dim::from(count) * bits).ceil_div(8))?;
            fields.push(unpacked(b, zeros, bits).and_then(|all| b.narrow(all, 1, 0, count))?);
        }
        None => {}
    }
    // Blocks of 16 go in pairs, for which the last may need a partner.
    let together = encoding.block_len() / block;
    let units = Dim::from(count.div_ceil(together));
    for field in &mut fields {
        let each = b.size(*field, 1)?.floor_div(count);
        let padded = b.pad(*field, 1, &Dim::ZERO, &(&each * (count % together)), 0)?;
        *field = b.reshape(padded, &[columns.clone(), units.clone(), each * together])?;
    }
    let bytes =
        b.concat(&fields, 2).and_then(|all| by_column(b, all, units * encoding.block_bytes()))?;
    b.push(Op::Dequantize(encoding), &[bytes])
}

fn matmul_bnb4(b: &mut Builder, node: &Node) -> Result<Value> {
    let levels = match node.flag("quant_type", true)? {
        true => NF4,
        false => std::array::from_fn(|code| if code < 8 { FP4[code] } else { -FP4[code - 8] }),
    };
    let shape = [node.count("N", None)?, node.count("K", None)?].map(Dim::from);
    let (count, block) = (Dim::product(&shape), Dim::from(node.count("block_size", None)?));
    // The first of a byte's two codes is its high half.
    let bytes = of(b.reshape(node.input(1)?, &[count.ceil_div(2)])?);
    let swapped = ((&bytes >> 4) | (&bytes << 4)).build(b)?;
    let codes = of(unpacked(b, swapped, 4).and_then(|codes| b.narrow(codes, 0, 0, &count))?);
    // By choices and not by a gather, which would be left to each call.
    let mut level = b.scalar(DType::F32, levels[0].into())?;
    for (code, &own) in levels.iter().enumerate().skip(1) {
        level = codes.eq(code).select(f64::from(own), level).build(b)?;
    }
    let scales = b.reshape(node.input(2)?, &[count.ceil_div(&block)])?;
    let scales = repeat_each(b, scales, 0, &block).and_then(|all| b.narrow(all, 0, 0, &count))?;
    let (x, dtype) = (node.input(0)?, b.dtype(node.input(0)?));
    let weights = (of(level) * of(scales).cast(DType::F32)).cast(dtype).build(b)?;
    let weights = b.reshape(weights, &shape)?;
    let weights = transposed(b, weights, node.flag("transB", true)?)?;
    b.matmul(x, weights)
}

/// Only the rows that are asked for are unpacked and scaled.
fn gather(b: &mut Builder, node: &Node) -> Result<Value> {
    let integers = |at| match *node.item(at) {
        Item::Nibbles(x, _) => Ok(Some(x)),
        _ => node.optional(at),
    };
    let (data, zeros) = (integers(0)?.map_or_else(|| node.input(0), Ok)?, integers(3)?);
    let (indices, scales) = (node.input(1)?, node.input(2)?);
    let (bits, block) = (node.count("bits", Some(4))?, node.count("block_size", Some(128))?);
    let along = b.axis(data, node.int("gather_axis", 0)?)?;
    let blocked = b.axis(data, node.int("quantize_axis", 1)?)?;
    let (in_bytes, last) = (!matches!(node.item(0), Item::Nibbles(..)), b.rank(data) - 1);
    let packs = in_bytes && bits != 8;
    let is_usual = b.dtype(data) == DType::U8 && matches!(bits, 2 | 4 | 8);
    ensure!(!in_bytes || is_usual, Unsupported, "{bits} bits in {} are not supported", b.ty(data));
    ensure!(!packs || along != last, "the axis that is gathered cannot be the packed one");

    let mut shape = b.shape(data);
    shape[last] = &shape[last] * if packs { 8 / bits } else { 1 };
    let size = shape[blocked].clone();
    shape[blocked] = size.ceil_div(block);
    let scales = b.coerce(scales, &shape)?;
    let take = |b: &mut Builder, x, indices, packs: bool| {
        let taken = b.take(x, indices, along)?;
        if packs { unpacked(b, taken, bits) } else { Ok(taken) }
    };
    let codes = match *node.item(0) {
        // Rows that are whole bytes are taken as they are stored.
        Item::Nibbles(_, pairs) if along != last && b.shape(data)[last].modulo(2) == 0 => {
            let mut stored = b.shape(data);
            stored[last] = stored[last].floor_div(2);
            let pairs = b.reshape(pairs, &stored)?;
            // The shifts spread the sign, where there is one.
            ((of(take(b, pairs, indices, true)?).cast(b.dtype(data)) << 4) >> 4).build(b)?
        }
        _ => take(b, data, indices, packs)?,
    };
    // The scale or the zero point of each code.
    let spread = |b: &mut Builder, x, packs: bool| {
        if along == blocked {
            let indices = of(b.as_indices(indices)?);
            let blocks = (indices.lt(0).select(&indices + &size, &indices) / block).build(b)?;
            let taken = take(b, x, blocks, packs)?;
            return if packs {
                b.narrow(taken, b.rank(taken) - 1, 0, &shape[last])
            } else {
                Ok(taken)
            };
        }
        let mut taken = take(b, x, indices, packs)?;
        if packs {
            taken = b.narrow(taken, b.rank(taken) - 1, 0, &shape[last])?;
        }
        let axis = if blocked < along { blocked } else { blocked + b.rank(indices) - 1 };
        repeat_each(b, taken, axis, &block.into()).and_then(|all| b.narrow(all, axis, 0, &size))
    };
    let (dtype, wide) = (b.dtype(scales), working_type(b.dtype(scales)));
    let zero = match zeros {
        Some(zeros) => of(spread(b, zeros, packs)?).cast(wide),
        None => of(if in_bytes { 1usize << (bits - 1) } else { 0 }),
    };
    ((of(codes).cast(wide) - zero) * of(spread(b, scales, false)?).cast(wide)).cast(dtype).build(b)
}
