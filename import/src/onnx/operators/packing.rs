//! Small codes packed into words, and blocks of quantized weights.

use tensorkiln_ir::encoding::Encoding;
use tensorkiln_ir::{Array, DType, Dim, Op, Result, Value, bail, ensure};
use tensorkiln_ops::{Builder, known, of};

use crate::onnx::convert::node::{Node, missing};
use crate::onnx::convert::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("DequantizePacked", dequantize)
        .note("The GGUF formats that [language models](language-models.md) may have"),
    one("Pack", pack),
    one("Unpack", unpack),
];

/// A way to write one number as several digits, the least first.
struct Digits {
    radix: i64,
    count: usize,
}

impl Digits {
    fn bits(count: usize) -> Self {
        Self { radix: 2, count }
    }

    /// The codes of one group, and the bits that the group takes.
    fn of(node: &Node) -> Result<(Self, Self)> {
        let codes = match node.optional_int("bits")? {
            Some(bits @ 1..=8) => Self { radix: 1 << bits, count: 1 },
            Some(bits) => bail!("a code cannot have {bits} bits"),
            None => {
                Self { radix: node.required_int("radix")?, count: node.count("group_size", None)? }
            }
        };
        let values = codes
            .radix
            .checked_pow(codes.count as u32)
            .filter(|_| (2..=256).contains(&codes.radix));
        let Some(values) = values else { bail!("radix and group_size are out of range") };
        Ok((codes, Self::bits((values - 1).ilog2() as usize + 1)))
    }

    fn weights(&self, b: &mut Builder) -> Result<Value> {
        b.constant(Array::vector(
            (0..self.count as u32).map(|place| self.radix.pow(place)).collect(),
        ))
    }

    /// The digits of each number of the last axis, one number after another.
    fn split(&self, b: &mut Builder, numbers: Value) -> Result<Value> {
        let (mut shape, last) = (b.shape(numbers), b.rank(numbers) - 1);
        shape[last] = &shape[last] * self.count;
        let digits =
            (of(b.unsqueeze(numbers, last + 1)?) / self.weights(b)? % self.radix).build(b)?;
        b.reshape(digits, &shape)
    }

    /// The numbers that the last axis spells, with zeros for any missing digits.
    fn join(&self, b: &mut Builder, digits: Value) -> Result<Value> {
        let (mut shape, last) = (b.shape(digits), b.rank(digits) - 1);
        let padded =
            b.pad(digits, last, &Dim::ZERO, &(shape[last].round_up(self.count) - &shape[last]), 0)?;
        shape[last] = shape[last].ceil_div(self.count);
        shape.push(self.count.into());
        let terms = (of(b.reshape(padded, &shape)?) * self.weights(b)?).build(b)?;
        b.sum(terms, &[last + 1], false)
    }
}

/// `work` on the node's axis as the last one, in `i64`, with the result cast to `dtype`.
fn along_axis(
    b: &mut Builder,
    node: &Node,
    dtype: DType,
    work: impl FnOnce(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let x = b.cast(node.input(0)?, DType::I64)?;
    let (axis, last) = (node.axis(b, x, -1)?, b.rank(x) - 1);
    let result = b.move_axis(x, axis, last).and_then(|x| work(b, x))?;
    b.move_axis(result, last, axis).and_then(|result| b.cast(result, dtype))
}

fn word(dtype: DType) -> Result<Digits> {
    ensure!(matches!(dtype, DType::U8 | DType::U32), "words must be u8 or u32, not {dtype}");
    Ok(Digits::bits(8 * dtype.size()))
}

fn pack(b: &mut Builder, node: &Node) -> Result<Value> {
    let ((codes, group), dtype) =
        (Digits::of(node)?, node.dtype("output_type")?.unwrap_or(DType::U8));
    along_axis(b, node, dtype, |b, x| {
        let bits = codes.join(b, x).and_then(|groups| group.split(b, groups))?;
        word(dtype)?.join(b, bits)
    })
}

fn unpack(b: &mut Builder, node: &Node) -> Result<Value> {
    let ((codes, group), word) = (Digits::of(node)?, word(b.dtype(node.input(0)?))?);
    let count = known::size(b, node.input(1)?, None)?;
    along_axis(b, node, DType::U8, |b, x| {
        let last = b.rank(x) - 1;
        let groups = word.split(b, x).and_then(|bits| group.join(b, bits))?;
        codes.split(b, groups).and_then(|all| b.narrow(all, last, 0, count))
    })
}

fn dequantize(b: &mut Builder, node: &Node) -> Result<Value> {
    let format = node.text("format")?.ok_or_else(|| missing("format"))?;
    let named = |encoding: &Encoding| format == format!("gguf:{encoding}");
    let Some(encoding) = Encoding::GGUF.iter().copied().find(named) else {
        bail!(Unsupported, "the format {format:?} is not supported");
    };
    let shape: Vec<Dim> = node.required_ints("shape")?.iter().map(|&size| size.into()).collect();
    let Some((columns, rows)) = shape.split_last() else { bail!("the shape must have an axis") };
    let row_bytes = columns.floor_div(encoding.block_len()) * encoding.block_bytes();
    let blocks = b.reshape(node.input(0)?, &[Dim::product(rows), row_bytes])?;
    let values = b.push(Op::Dequantize(encoding), &[blocks]).and_then(|x| b.reshape(x, &shape))?;
    b.cast(values, node.dtype("output_dtype")?.unwrap_or(DType::F32))
}
