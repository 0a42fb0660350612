//! What a tile prefetches while it multiplies: the next weights, or else what the epilogue needs.

use tensorkiln_ir::Dim;
use tensorkiln_ir::abi::ALIGNMENT;
use tensorkiln_ir::kernel::Var;

use super::emitter::{Emitter, Range};
use crate::fuse::expr::{Element, Memory};
use crate::fuse::kernel::Product;
use crate::microkernel::tile::{Kind, MAX_ROWS};

/// The fields of these names in a tile's arguments.
pub struct Prefetch {
    pub ahead: Var,
    pub ahead_stride: Var,
    pub last_ahead: Var,
    pub pace: Var,
    pub beside: Var,
}

impl Emitter<'_> {
    /// Together, a panel's tiles prefetch all of the next one, and the last's what is `upcoming`.
    pub fn prefetch_panels(
        &mut self,
        (kind, width): (Kind, usize),
        (b, panel_stride): (Var, &Dim),
        rows: &Dim,
        upcoming: Var,
    ) -> Prefetch {
        let bytes = Dim::from(kind.unroll(width) * width * kind.panel_word().1);
        let pace = bytes.ceil_div(rows.ceil_div(MAX_ROWS).maximum(1));
        Prefetch {
            ahead: self.at(b, panel_stride),
            ahead_stride: self.dim(panel_stride),
            last_ahead: upcoming,
            pace: self.dim(pace.minimum(ALIGNMENT)),
            beside: self.dim(0),
        }
    }

    /// Prefetches whole `rows` of the first and the last array that the epilogue goes through in
    /// order, such as a residual and the output. `None` if there is no such array.
    pub fn prefetch_epilogue(&mut self, product: &Product, rows: &Range) -> Option<Prefetch> {
        let ((_, m, n), width) = (product.axes(), product.width);
        let in_order = |element: &&Element| {
            let step = |index| element.offset.linear_in(index).map(|(_, step)| step);
            element.memory != Memory::Block
                && self.memories[&element.memory].1.size() == 4
                && (step(m), step(n)) == (Some(n.extent.clone()), Some(Dim::ONE))
                && element.offset.indices().iter().all(|it| product.epilogue.indices.contains(it))
        };
        let arrays: Vec<&Element> = product.epilogue.elements().filter(in_order).collect();
        let [first, last] = [arrays.first()?, arrays.last()?].map(|&element| {
            let offset = element.offset.with(m, &rows.start).with(n, &Dim::ZERO);
            self.address(&Element { offset, ..*element })
        });
        // The rows are one run of memory, of which each panel's tiles take an equal part.
        let part = &rows.length * (4 * width);
        let passes = product.k.extent.floor_div(product.kind.unroll(width)).maximum(1);
        let pace = Dim::from(4 * width * MAX_ROWS).ceil_div(passes);
        Some(Prefetch {
            ahead: first,
            last_ahead: self.at(first, &part * (n.extent.ceil_div(width) - 1)),
            ahead_stride: self.dim(part),
            pace: self.dim(pace.minimum(ALIGNMENT)),
            beside: self.b.sub(last, first),
        })
    }
}
