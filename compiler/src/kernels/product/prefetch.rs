//! What a tile prefetches while it multiplies: the next weights, or else what the epilogue needs.

use tensorkiln_ir::Dim;
use tensorkiln_ir::abi::ALIGNMENT;
use tensorkiln_ir::kernel::Var;

use super::Product;
use super::tile::{MAX_ROWS, Tile};
use crate::emit::{KernelEmitter, Range};
use crate::stage::{Storage, Subscript};

/// The last five of a tile's [arguments](super::TileArguments).
pub struct Prefetch {
    pub first: Var,
    pub stride: Var,
    pub last: Var,
    pub step: Var,
    pub second: Var,
}

impl Prefetch {
    /// Together, a panel's tiles prefetch all of the next one, and the last's what is `upcoming`.
    pub fn panels(
        e: &mut KernelEmitter,
        tile: Tile,
        (b, stride): (Var, &Dim),
        rows: &Dim,
        upcoming: Var,
    ) -> Self {
        let bytes = Dim::from(tile.unroll() * tile.panel_row());
        let step = bytes.ceil_div(rows.ceil_div(MAX_ROWS).maximum(1)).minimum(ALIGNMENT);
        Self {
            first: e.at(b, stride),
            stride: e.dim(stride),
            last: upcoming,
            step: e.dim(step),
            second: e.dim(0),
        }
    }

    /// Prefetches whole `rows` of the first and the last array that the epilogue goes through in
    /// order, such as a residual and the output. `None` if there is no such array.
    pub fn epilogue(e: &mut KernelEmitter, product: &Product, rows: &Range) -> Option<Self> {
        let ((_, m, n), width) = (product.axes(), product.tile.width);
        let size = product.tile.factors.accumulator().size();
        let in_order = |at: &&Subscript| {
            let step = |index| at.offset.linear_in(index).map(|(_, step)| step);
            at.storage != Storage::Accumulators
                && e.dtype(at.storage).size() == size
                && (step(m), step(n)) == (Some(n.extent.clone()), Some(Dim::ONE))
                && at.offset.indices().iter().all(|it| product.epilogue.indices.contains(it))
        };
        let arrays: Vec<&Subscript> = product.epilogue.subscripts().filter(in_order).collect();
        let [first, second] = [arrays.first()?, arrays.last()?]
            .map(|at| e.address(&at.with(m, &rows.start).with(n, &Dim::ZERO)));
        // The rows are one run of memory, of which each panel's tiles take an equal part.
        let part = &rows.length * (size * width);
        let passes = product.k.extent.floor_div(product.tile.unroll()).maximum(1);
        Some(Self {
            first,
            last: e.at(first, &part * (n.extent.ceil_div(width) - 1)),
            stride: e.dim(part),
            step: e.dim(Dim::from(size * width * MAX_ROWS).ceil_div(passes).minimum(ALIGNMENT)),
            second: e.b.sub(second, first),
        })
    }
}
