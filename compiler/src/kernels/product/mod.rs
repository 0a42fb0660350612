//! Matrix products, and convolutions as products: loops around a tile, then an epilogue.

mod convolution;
mod lower;
mod matching;
mod microkernel;
mod packing;
mod prefetch;
mod tasks;
mod tile;

use tensorkiln_ir::{Dim, Index, Target};

pub use self::convolution::{convolve, convolve_in_planes, convolve_to_few};
pub use self::lower::{Workspace, lower_several};
pub use self::matching::{TiledMatMul, integer_dot, pack, packed_at_each_call};
pub use self::microkernel::{TileArguments, TileCall};
pub use self::prefetch::Prefetch;
pub use self::tasks::{GROUP_COLUMNS, even_blocks};
pub use self::tile::{Factors, MAX_ROWS, Tile};
use crate::emit::KernelEmitter;
use crate::fused::{Kind, Parts, Prologue};
use crate::stage::index::{count, fewest, is_multiple};
use crate::stage::{Stage, Subscript, ranges};
use crate::vectorize::cost::Work;

/// A right side of up to this many words is too small for threads to share one row of the product.
const SMALL_WORDS: usize = 1 << 15;

/// `[batch.., m, k]` times `[batch.., k, n]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub tile: Tile,
    /// Counts words, not elements.
    pub k: Index,
    /// In elements, a function of batch and `m` plus a function of `k`.
    pub a: Subscript,
    /// If packed, the first panel of the batch. Otherwise any function of batch, `k` and `n`.
    pub b: Subscript,
    pub packed: bool,
    /// Its loops are batch, `m` and `n`.
    pub epilogue: Stage,
}

impl Product {
    /// The variables of batch, `m` and `n`.
    pub fn axes(&self) -> (&[Index], &Index, &Index) {
        let (batch, last) = self.epilogue.indices.split_at(self.epilogue.indices.len() - 2);
        (batch, &last[0], &last[1])
    }

    /// Whether it may have one row, and is so small that latency would then bound it. Such a row's
    /// sums are split among several accumulators.
    fn splits_sums(&self) -> bool {
        let (_, m, n) = self.axes();
        let is_narrow = n.extent.is_at_most(4 * self.tile.width - 1);
        fewest(&m.extent) <= 1.0
            && (is_narrow || (&n.extent * &self.k.extent).is_at_most(SMALL_WORDS))
    }
}

impl Kind for Product {
    fn describe(&self) -> String {
        let Self { tile, k, a, b, packed, epilogue } = self;
        let form = if *packed { "packed" } else { "to pack" };
        format!("  sum over ({}) of {a} x {b}, {form} for {tile}\n{epilogue}", ranges([k]))
    }

    fn name(&self) -> &'static str {
        "product"
    }

    fn parts(&self) -> Parts<'_> {
        let (stages, operands) = (vec![&self.epilogue], vec![self.a.clone(), self.b.clone()]);
        Parts { stages, operands, indices: vec![&self.k], ..Parts::default() }
    }

    fn cost(&self) -> Work {
        let (batch, m, n) = self.axes();
        // Reading a word of B from outside the core costs as much as several rows do.
        let each_word = Work::new(&m.extent * (2 * self.tile.factors.depth()), &m.extent + 4);
        Work::of(&self.epilogue) + each_word.times(count(batch) * &n.extent * &self.k.extent)
    }

    fn lower(&self, e: &mut KernelEmitter) -> Dim {
        let only = e.fresh(1);
        lower_several(e, self, &only, &|_| {})
    }

    fn prologue(&self, target: &Target) -> Option<Prologue<'_>> {
        lower::prologue(self, target)
    }
}

/// If an epilogue over `m` and `n` only stores its rows, and they are a multiple of `width` long,
/// where to and how far apart. A tile can then write there itself.
pub fn direct_output(
    epilogue: &Stage,
    [m, n]: [&Index; 2],
    width: usize,
) -> Option<(Subscript, Dim)> {
    let (_, output) = epilogue.as_copy()?;
    let (rest, across) = output.offset.linear_in(n)?;
    let whole = across == 1 && is_multiple(&n.extent, width);
    Some((output.clone(), rest.linear_in(m).filter(|_| whole)?.1))
}
