//! Steps whose operands the compiler cannot see into: quantized blocks, and calls to the host.

use tensorkiln_ir::graph::HostCall;
use tensorkiln_ir::{Array, DType, Encoding, Op, Result, TensorType};
use tensorkiln_runtime::{HostOutput, Input};

use super::values::{Class, Dice, Known, Maker, skip};

/// Random blocks, whose factors are small and finite.
fn blocks(dice: &mut Dice, encoding: Encoding, rows: usize, count: usize) -> Result<Array> {
    let row = count * encoding.block_bytes();
    let mut bytes: Vec<u8> = (0..rows * row).map(|_| dice.bits() as u8).collect();
    for block in bytes.chunks_mut(encoding.block_bytes()) {
        encoding.fields().tame(block);
    }
    Array::from_vec(bytes, &[rows, row])
}

impl Maker {
    pub fn dequantize(&mut self, dice: &mut Dice, _: Known) -> Result<Known> {
        let (encoding, rows, count) =
            (dice.pick(&Vec::from_iter(Encoding::samples())), dice.below(6), 1 + dice.below(2));
        let bytes = self.b.constant(blocks(dice, encoding, rows, count)?)?;
        Ok(Known::exact(self.b.push(Op::Dequantize(encoding), &[bytes])?))
    }

    /// Rows, quantized or not, times quantized weights.
    pub fn block_product(&mut self, dice: &mut Dice, _: Known) -> Result<Known> {
        let (encoding, columns) =
            (dice.pick(&Vec::from_iter(Encoding::samples())), dice.size().min(65));
        let (count, rows) = (1 + dice.below(2), self.dim(dice));
        let (weights, depth) =
            (blocks(dice, encoding, columns, count)?, count * encoding.block_len());
        let magnitudes = encoding.dequantize(&weights)?;
        let largest = magnitudes.iter().map(|weight| weight.to_f64().abs()).fold(0.0, f64::max);
        if self.most(&rows)? > 33 {
            return skip();
        }
        let x = self.fresh(dice, &TensorType::new(DType::F32, [rows, depth.into()]), true)?;
        let x = if dice.one_in(3) { x.value } else { self.b.push(Op::Quantize, &[x.value])? };
        let weights = self.b.constant(weights)?;
        let weights = self.b.push(Op::Dequantize(encoding), &[weights])?;
        let weights = self.b.transpose(weights, 0, 1)?;
        let class = Class::computed(DType::F32, false, 3.0 * depth as f64 * largest, 0.0, 8.0)?;
        Ok(Known { value: self.b.matmul(x, weights)?, class })
    }

    /// The host gives `x` with its elements in reverse.
    pub fn host_call(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        if !x.class.is_exact() {
            return skip();
        }
        let (name, results) = ("reverse".to_owned(), vec![self.b.ty(x.value).clone()]);
        let call = HostCall { name, attributes: Vec::new(), results, pure: dice.one_in(2) };
        Ok(x.with(self.b.call(call, &[x.value])?[0]))
    }
}

pub fn reverse_arrays(_: &HostCall, operands: &[&Array]) -> Result<Vec<Array>> {
    let x = operands[0];
    Ok(vec![Array::from_fn(x.dtype(), x.shape().to_vec(), |at| x.get(x.len() - 1 - at))])
}

pub fn reverse_bytes(_: usize, inputs: &[Input], outputs: &mut [HostOutput]) -> Result<()> {
    let (size, bytes) = (inputs[0].dtype.size(), inputs[0].bytes.unwrap());
    let pairs = outputs[0].bytes.chunks_mut(size).zip(bytes.rchunks(size));
    pairs.for_each(|(to, from)| to.copy_from_slice(from));
    Ok(())
}
