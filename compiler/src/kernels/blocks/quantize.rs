//! The kernel that quantizes a product's rows, a block at a time.

use std::sync::Arc;

use tensorkiln_ir::encoding::{ACTIVATION_BLOCK, activation_scale};
use tensorkiln_ir::graph::{Extension, Reduction, Resolve, apply};
use tensorkiln_ir::kernel::{Access, BinaryOp, Conversion, Lane, Memory, Var};
use tensorkiln_ir::{Array, DType, Dim, Index, Op, Result, TensorType};

use super::format::activations::{BYTES, HALF_SUMS, SCALE, SUM};
use crate::emit::KernelEmitter;
use crate::fused::{Kind, Operands, Operator, Parts, WithEpilogue};
use crate::stage::Storage;
use crate::vectorize::cost::Work;

/// Adding 1.5 * 2^23 rounds a small float to a whole number, which is then its low bits.
const ROUNDER: f32 = 12_582_912.0;
const HALF: usize = ACTIVATION_BLOCK / 2;

/// Of `f32` rows `[m, k]`: their quantized blocks `[k / 32, m, bytes]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct QuantizeRows;

impl QuantizeRows {
    pub fn ty(shape: &[Dim]) -> TensorType {
        TensorType::new(
            DType::U8,
            [shape[1].floor_div(ACTIVATION_BLOCK), shape[0].clone(), BYTES.into()],
        )
    }

    /// The `f32` rows that its result stands for.
    pub fn dequantize(blocks: &Array) -> Result<Array> {
        let by_row = apply(&Op::Permute(vec![1, 0, 2]), &[blocks])?;
        let values = by_row.bytes().chunks(BYTES).flat_map(|block| {
            let scale = f32::from_le_bytes(std::array::from_fn(|byte| block[SCALE + byte]));
            block[..ACTIVATION_BLOCK].iter().map(move |&step| f32::from(step as i8) * scale)
        });
        Array::from_vec(
            values.collect(),
            &[blocks.shape()[1], blocks.shape()[0] * ACTIVATION_BLOCK],
        )
    }
}

impl Extension for QuantizeRows {
    fn describe(&self) -> String {
        "quantize_rows".to_owned()
    }

    fn evaluate(&self, operands: &[&Array], _: &TensorType, _: Resolve) -> Result<Array> {
        let (shape, mut bytes) = (operands[0].shape(), Vec::new());
        for block in operands[0].to_vec::<f32>()?.chunks(ACTIVATION_BLOCK) {
            let scale = activation_scale(block);
            let steps: Vec<i8> =
                block.iter().map(|x| (x / scale).round_ties_even() as i8).collect();
            let sums = [&steps[..], &steps[..HALF], &steps[HALF..]]
                .map(|steps| steps.iter().map(|&step| f32::from(step)).sum::<f32>() * scale);
            bytes.extend(steps.iter().map(|&step| step as u8));
            bytes.extend([scale].iter().chain(&sums).flat_map(|it| it.to_le_bytes()));
        }
        let by_row = Array::from_vec(bytes, &[shape[0], shape[1] / ACTIVATION_BLOCK, BYTES])?;
        apply(&Op::Permute(vec![1, 0, 2]), &[&by_row])
    }
}

impl Operator for QuantizeRows {
    fn has_epilogue(&self) -> bool {
        false
    }

    fn kernel(&self, operands: &mut dyn Operands, loops: &[Index]) -> WithEpilogue {
        let [blocks, rows] = [0, 1].map(|axis| loops[axis].extent.clone());
        let kind = Quantize { input: operands.whole(0), rows, blocks };
        Box::new(|_| Arc::new(kind))
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Quantize {
    input: Storage,
    rows: Dim,
    blocks: Dim,
}

impl Kind for Quantize {
    fn describe(&self) -> String {
        format!("  quantize {:#} rows of {:#} blocks\n", self.rows, self.blocks)
    }

    fn name(&self) -> &'static str {
        "quantize"
    }

    fn parts(&self) -> Parts<'_> {
        Parts {
            operands: vec![self.input.at(0)],
            sizes: vec![&self.rows, &self.blocks],
            ..Parts::default()
        }
    }

    fn cost(&self) -> Work {
        Work::new(96, 600).times(&self.rows * &self.blocks)
    }

    fn lower(&self, e: &mut KernelEmitter) -> Dim {
        let row = e.fresh(&self.rows);
        e.tasks(std::slice::from_ref(&row), |e, _| {
            e.repeat(&self.blocks, |e, block| {
                let to = e.address(&Storage::RESULT.at((&block * &self.rows + &row) * BYTES));
                let from =
                    e.address(&self.input.at((&self.blocks * &row + block) * ACTIVATION_BLOCK));
                quantize_block(e, from, to);
            });
        })
    }
}

fn quantize_block(e: &mut KernelEmitter, from: Var, to: Var) {
    let (floats, float) = (Lane::F32.by(HALF), Lane::F32.by(1));
    let halves = [0, 1].map(|half| e.b.load(floats, Access::at(from, (4 * HALF * half) as i32)));
    // Compared as integers, where a NaN is the greatest and so reaches the scale.
    let [first, second] = halves.map(|half| {
        let bits = e.b.convert(Conversion::Bits, half, Lane::I32);
        e.b.immediate(BinaryOp::And, bits, i32::MAX.into())
    });
    let greater = e.b.max(first, second);
    let peak = e.reduce_words(Reduction::Max, greater);
    let (peak, limit) = (e.b.convert(Conversion::Bits, peak, Lane::F32), e.b.number(float, 127.0));
    let (scale, least) = (e.b.div(peak, limit), e.b.number(float, f32::MIN_POSITIVE.into()));
    let scale = e.b.max(scale, least);
    let (scales, rounder) = (e.b.splat(scale, HALF), e.b.number(floats, ROUNDER.into()));
    let sums = [0, 1].map(|half| {
        let steps = e.b.div(halves[half], scales);
        let steps = e.b.add(steps, rounder);
        let steps = e.b.convert(Conversion::Bits, steps, Lane::I32);
        let steps = e.b.plus(steps, -i64::from(ROUNDER.to_bits()));
        e.b.store(Access { memory: Memory::I8, ..Access::at(to, (HALF * half) as i32) }, steps);
        e.reduce_words(Reduction::Sum, steps)
    });
    e.b.store(Access::at(to, SCALE as i32), scale);
    let whole = (SUM, e.b.add(sums[0], sums[1]));
    for (offset, sum) in HALF_SUMS.into_iter().zip(sums).chain([whole]) {
        let sum = e.b.convert(Conversion::Signed, sum, Lane::F32);
        let scaled = e.b.mul(sum, scale);
        e.b.store(Access::at(to, offset as i32), scaled);
    }
}
