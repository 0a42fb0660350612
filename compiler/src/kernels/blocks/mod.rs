//! Products with block-quantized weights, whose rows may be quantized first.
//!
//! ```text
//! parallel for (rows, PANELS panels): the block tile, then the epilogue
//! ```

mod format;
mod matching;
mod microkernel;
mod quantize;
mod unpack;

use std::sync::Arc;

use tensorkiln_ir::encoding::ACTIVATION_BLOCK;
use tensorkiln_ir::graph::{Extension, Resolve, apply};
use tensorkiln_ir::{Array, DType, Dim, Index, Op, Result, TensorType};

pub use self::format::PANELS;
use self::format::{Format, activations};
pub use self::matching::expand_blocks;
use self::microkernel::{BlockArguments, BlockTile, MAX_ROWS};
pub use self::quantize::QuantizeRows;
use crate::emit::{KernelEmitter, Range};
use crate::fused::{Kind, Operands, Operator, Parts, WithEpilogue};
use crate::kernels::product::direct_output;
use crate::rewrite::chain;
use crate::stage::{Stage, Storage};
use crate::vectorize::cost::Work;
use crate::vectorize::run_epilogue;

/// Of (`f32` rows or [`QuantizeRows`], the panels of weights, those weights as they were stored):
/// the `f32` product. The kernel reads the panels, and the interpreter what was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockMatMul(Format);

impl Extension for BlockMatMul {
    fn describe(&self) -> String {
        let Format { encoding, dot, width } = self.0;
        let by = dot.map_or("f32".to_owned(), |dot| format!("{dot:?}"));
        format!("block_matmul {encoding} by {by}, {width} wide")
    }

    fn evaluate(&self, operands: &[&Array], ty: &TensorType, _: Resolve) -> Result<Array> {
        let weights =
            chain(operands[2], [Op::Dequantize(self.0.encoding), Op::Permute(vec![1, 0])])?;
        let rows = match self.0.dot {
            Some(_) => QuantizeRows::dequantize(operands[0])?,
            None => operands[0].clone(),
        };
        apply(&Op::MatMul { accumulator: ty.dtype }, &[&rows, &weights])
    }
}

impl Operator for BlockMatMul {
    fn kernel(&self, operands: &mut dyn Operands, _: &[Index]) -> WithEpilogue {
        let [a, b] = [0, 1].map(|k| operands.whole(k));
        let (operator, blocks) = (*self, &operands.shape(1)[2] * self.0.blocks());
        Box::new(move |epilogue| Arc::new(BlockProduct { operator, a, b, blocks, epilogue }))
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct BlockProduct {
    operator: BlockMatMul,
    a: Storage,
    b: Storage,
    /// Along `k`.
    blocks: Dim,
    /// Its loops are `m` and `n`.
    epilogue: Stage,
}

impl Kind for BlockProduct {
    fn describe(&self) -> String {
        format!("  {}, over {:#} blocks\n{}", self.operator.describe(), self.blocks, self.epilogue)
    }

    fn name(&self) -> &'static str {
        "block_product"
    }

    fn parts(&self) -> Parts<'_> {
        let (stages, operands) = (vec![&self.epilogue], vec![self.a.at(0), self.b.at(0)]);
        Parts { stages, operands, sizes: vec![&self.blocks], ..Parts::default() }
    }

    fn cost(&self) -> Work {
        let [m, n] = [0, 1].map(|axis| &self.epilogue.indices[axis].extent);
        // Reading a block from outside the core costs as much as several rows do.
        let each_block = Work::new(
            m * (2 * ACTIVATION_BLOCK),
            (m + 4) * if self.operator.0.dot.is_some() { 12 } else { 32 },
        );
        Work::of(&self.epilogue) + each_block.times(n * &self.blocks)
    }

    fn lower(&self, e: &mut KernelEmitter) -> Dim {
        let (BlockMatMul(format), [m, n]) =
            (self.operator, [0, 1].map(|axis| &self.epilogue.indices[axis]));
        let (units, size) = (self.blocks.floor_div(format.blocks()), PANELS * format.width);
        let (block, group) =
            (e.fresh(m.extent.ceil_div(MAX_ROWS)), e.fresh(n.extent.ceil_div(size)));
        let (rows, columns) = (Range::block(m, &block, MAX_ROWS), Range::block(n, &group, size));
        let accumulators = e.reserve(m.extent.minimum(MAX_ROWS) * (4 * size));
        let (direct, panel_bytes) =
            (direct_output(&self.epilogue, [m, n], size), &units * format.unit_bytes());
        let (first_row, a_stride) = match format.dot {
            Some(_) => (&rows.start * activations::BYTES, &m.extent * activations::BYTES),
            None => (
                &rows.start * &self.blocks * ACTIVATION_BLOCK,
                &self.blocks * (4 * ACTIVATION_BLOCK),
            ),
        };
        let has_one = m.extent.as_usize().is_none_or(|rows| rows % MAX_ROWS == 1);
        let tile = BlockTile { format, heights: [has_one, !m.extent.is_at_most(1)] };
        e.tasks(&[block, group.clone()], |e, _| {
            let (c, c_stride) = match &direct {
                Some((to, stride)) => {
                    (e.address(&to.with(m, &rows.start).with(n, &columns.start)), stride * 4)
                }
                None => (accumulators, Dim::from(4 * size)),
            };
            let arguments = BlockArguments {
                a: e.address(&self.a.at(&first_row)),
                a_stride: e.dim(&a_stride),
                rows: e.dim(&rows.length),
                b: e.address(&self.b.at(&panel_bytes * &group)),
                blocks: e.dim(&self.blocks),
                panel_stride: e.dim(&group.extent * &panel_bytes),
                c,
                c_stride: e.dim(c_stride),
            };
            e.call(tile, arguments);
            if direct.is_none() {
                run_epilogue(e, &self.epilogue, (c, DType::F32), &[rows, columns], &[size.into()]);
            }
        })
    }
}
