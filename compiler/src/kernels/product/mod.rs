//! Matrix products, and convolutions as products: loops around a tile, then an epilogue.

mod convolution;
mod lower;
mod matching;
mod microkernel;
mod prefetch;
mod tile;

use tensorkiln_ir::{Dim, Index};

pub use self::convolution::{convolve, convolve_to_few};
pub use self::lower::{GROUP_COLUMNS, Workspace, even_blocks};
pub use self::matching::{TiledMatMul, integer_dot, pack, packed_at_each_call};
pub use self::microkernel::{TileArguments, TileCall};
pub use self::prefetch::Prefetch;
pub use self::tile::{Factors, MAX_ROWS, Tile};
use crate::emit::KernelEmitter;
use crate::fused::{Kind, Parts};
use crate::stage::index::{count, is_multiple};
use crate::stage::{Stage, Subscript, ranges};
use crate::vectorize::cost::Work;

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
        lower::lower(e, self)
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
