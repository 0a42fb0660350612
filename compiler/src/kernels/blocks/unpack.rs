//! An encoding's [`Fields`] as nodes of a graph: a block's values, and its place in a panel.
//!
//! Each field becomes a `u8` matrix with a row for each block.

use tensorkiln_ir::encoding::{Factor, Fields, Numbers, Offset};
use tensorkiln_ir::graph::Binary;
use tensorkiln_ir::{DType, Dim, Op, Result, Scalar, Value};

use super::format::{Format, PANELS, STEPS, Section};
use crate::rewrite::Rewriter;

/// The `f32` values of the blocks along the last axis of `bytes`.
pub fn dequantize(new: &mut Rewriter, fields: Fields, bytes: Value) -> Result<Value> {
    let mut shape = new.shape(bytes);
    let last = shape.len() - 1;
    shape[last] = shape[last].floor_div(fields.bytes) * fields.codes.count;
    let (blocks, groups) = (by_block(new, fields, bytes)?, fields.scale.groups());
    let codes = numbers(new, blocks, fields.codes)?;
    let levels = match fields.table {
        Some(table) => look_up(new, codes, table)?,
        None => centred(new, codes, fields.codes)?,
    };
    let levels = split(new, levels, &[groups, fields.codes.count / groups])?;
    let (mut steps, scale) = (Vec::new(), factor(new, blocks, fields.scale)?);
    steps.push((Binary::Mul, scale));
    if let Some((kind, offset)) = fields.offset {
        let offset = factor(new, blocks, offset)?;
        match kind {
            Offset::Added => steps.push((Binary::Add, offset)),
            Offset::Subtracted => steps.push((Binary::Sub, offset)),
            Offset::ZeroPoint => steps.insert(0, (Binary::Sub, offset)),
        }
    }
    let values =
        steps.into_iter().try_fold(levels, |x, (step, each)| combine(new, step, x, each))?;
    new.reshape(values, shape)
}

/// The panels `[plane, group, unit, byte]` of a matrix whose rows are the product's columns.
pub fn pack(new: &mut Rewriter, format: Format, matrix: Value) -> Result<Value> {
    let (shape, fields, width) = (new.shape(matrix), format.fields(), format.width);
    let (groups, units) = (shape[0].ceil_div(PANELS * width), shape[1].floor_div(fields.bytes));
    let matrix =
        new.pad_with_zeros(matrix, 0, Dim::ZERO, &groups * (PANELS * width) - &shape[0])?;
    let (blocks, factors) = (by_block(new, fields, matrix)?, Vec::from_iter(fields.factors()));
    let multipliers = |new: &mut Rewriter, which: usize| {
        let all = factors[which].multipliers.expect("a section is for what the encoding has");
        numbers(new, blocks, all).and_then(|it| new.with_number(Binary::Sub, it, all.middle.into()))
    };
    let mut sections = Vec::new();
    for (section, items, size) in format.sections() {
        let field = match section {
            Section::Factor(which) => part(new, blocks, factors[which].start, items * size)?,
            Section::Multipliers(which) => multipliers(new, which)?,
            Section::SharedMultipliers => {
                let (low, high) = (multipliers(new, 0)?, multipliers(new, 1)?);
                above(new, low, high, 4)?
            }
            Section::Codes => {
                numbers(new, blocks, fields.codes).and_then(|it| words(new, format, it))?
            }
        };
        let by_column =
            [groups.clone(), PANELS.into(), width.into(), units.clone(), items.into(), size.into()];
        let by_column = new.reshape(field, by_column)?;
        let by_item = new.permute(by_column, [1, 0, 3, 4, 2, 5])?;
        let by_unit = [PANELS.into(), groups.clone(), units.clone(), (items * width * size).into()];
        sections.push(new.reshape(by_item, by_unit)?);
    }
    new.emit(Op::Concat(3), &sections)
}

/// The words of each block of 32 `codes`.
fn words(new: &mut Rewriter, format: Format, mut codes: Value) -> Result<Value> {
    if format.is_signed() && format.fields().table.is_none() {
        codes = new.with_number(Binary::Xor, codes, 128)?;
    }
    let (blocks, bits) = (format.blocks(), format.fields().codes.bits());
    let (whole, steps) = (8 / bits, split(new, codes, &[blocks, STEPS, 4])?);
    let first = new.slice(steps, 2, Dim::ZERO, (bits * whole).into())?;
    let first = split(new, first, &[blocks, bits, whole, 4])?;
    let mut words = new.slice(first, 3, Dim::ZERO, Dim::ONE)?;
    for step in 1..whole {
        let next = new.slice(first, 3, step.into(), Dim::ONE)?;
        words = above(new, words, next, step * bits)?;
    }
    let (words, mut spares) = (split(new, words, &[blocks, bits, 4])?, Vec::new());
    for pieces in format.pieces()[bits * whole..].chunk_by(|a, b| a.word == b.word) {
        let mut spare = new.filled(
            Scalar::from_i64(DType::U8, 0),
            &[new.shape(words)[0].clone(), blocks.into(), Dim::ONE, 4.into()],
        )?;
        for piece in pieces {
            let step = new.slice(steps, 2, piece.step.into(), Dim::ONE)?;
            let own = extract(new, step, piece.to, piece.bits)?;
            spare = above(new, spare, own, piece.from)?;
        }
        spares.push(spare);
    }
    if spares.is_empty() {
        return Ok(words);
    }
    new.emit(Op::Concat(2), &spares).and_then(|spares| new.binary(Binary::Or, words, spares))
}

fn by_block(new: &mut Rewriter, fields: Fields, bytes: Value) -> Result<Value> {
    let count = new.graph[bytes].ty.count().floor_div(fields.bytes);
    new.reshape(bytes, [count, fields.bytes.into()])
}

/// A byte for each number, from which its middle has not been taken.
fn numbers(new: &mut Rewriter, blocks: Value, numbers: Numbers) -> Result<Value> {
    let (count, mut parts) = (numbers.count / numbers.parts.len(), Vec::new());
    for pieces in numbers.parts {
        let (mut joined, mut below) = (None, 0);
        for bits in *pieces {
            let planes = bits.planes().min(count / bits.run);
            let bytes = part(new, blocks, bits.start, count / planes)?;
            let bytes = split(new, bytes, &[count / planes / bits.run, 1, bits.run])?;
            let each =
                (0..planes).map(|it| extract(new, bytes, bits.skip + it * bits.width, bits.width));
            let each = each.collect::<Result<Vec<_>>>()?;
            let piece = new.emit(Op::Concat(2), &each).and_then(|all| split(new, all, &[count]))?;
            joined = Some(joined.map_or(Ok(piece), |low| above(new, low, piece, below))?);
            below += bits.width;
        }
        parts.extend(joined);
    }
    let all = new.emit(Op::Concat(1), &parts)?;
    if numbers.signed { new.with_number(Binary::Xor, all, 128) } else { Ok(all) }
}

/// The floats that `bytes` from [`numbers`] stand for.
fn centred(new: &mut Rewriter, bytes: Value, numbers: Numbers) -> Result<Value> {
    let floats = new.cast(bytes, DType::F32)?;
    new.with_number(Binary::Sub, floats, numbers.middle.into())
}

/// By choices and not by a gather, which could not be part of a recipe.
fn look_up(new: &mut Rewriter, codes: Value, table: &[i8; 16]) -> Result<Value> {
    let shape = new.shape(codes);
    let levels =
        table.iter().map(|&it| new.filled(Scalar::from_i64(DType::F32, it.into()), &shape));
    let mut levels = levels.collect::<Result<Vec<_>>>()?;
    for bit in 0..4 {
        let is_odd = extract(new, codes, bit, 1).and_then(|bit| new.cast(bit, DType::Bool))?;
        let chosen = levels.chunks(2).map(|pair| new.emit(Op::Select, &[is_odd, pair[1], pair[0]]));
        levels = chosen.collect::<Result<_>>()?;
    }
    Ok(levels[0])
}

/// A factor's float for each group of each block.
fn factor(new: &mut Rewriter, blocks: Value, factor: Factor) -> Result<Value> {
    let size = factor.dtype.size();
    let bytes = part(new, blocks, factor.start, factor.count * size)?;
    let bytes = split(new, bytes, &[factor.count, size])?;
    let word = [DType::U8, DType::U16, DType::U32][size / 2];
    let byte = |new: &mut Rewriter, at| part(new, bytes, at, 1).and_then(|it| new.cast(it, word));
    let mut bits = byte(new, 0)?;
    for at in 1..size {
        bits = byte(new, at).and_then(|next| above(new, bits, next, 8 * at))?;
    }
    let stored = new.emit(Op::Bitcast(factor.dtype), &[bits])?;
    let stored = new.cast(stored, DType::F32).and_then(|it| split(new, it, &[factor.count]))?;
    let Some(all) = factor.multipliers else { return Ok(stored) };
    let multipliers = numbers(new, blocks, all).and_then(|bytes| centred(new, bytes, all))?;
    combine(new, Binary::Mul, multipliers, stored)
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
    let moved = if shift == 0 { bytes } else { new.with_number(Binary::Shr, bytes, shift as i64)? };
    if shift + bits == 8 { Ok(moved) } else { new.with_number(Binary::And, moved, (1 << bits) - 1) }
}

/// `high` above the `bits` of `low`.
fn above(new: &mut Rewriter, low: Value, high: Value, bits: usize) -> Result<Value> {
    let high = new.with_number(Binary::Shl, high, bits as i64)?;
    new.binary(Binary::Or, low, high)
}

/// `function` of `x` and of `each`, which is repeated along the last axes.
pub fn combine(new: &mut Rewriter, function: Binary, x: Value, each: Value) -> Result<Value> {
    let (shape, mut padded) = (new.shape(x), new.shape(each));
    padded.resize(shape.len(), Dim::ONE);
    let each = new.reshape(each, padded)?;
    let each = new.emit(Op::Broadcast(shape), &[each])?;
    new.binary(function, x, each)
}
