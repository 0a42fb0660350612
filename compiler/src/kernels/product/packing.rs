//! Packs a right side that is no constant into panels, at each call.

use tensorkiln_ir::kernel::{CompareOp, Var};
use tensorkiln_ir::{DType, Dim, Index};

use super::Product;
use crate::emit::{ControlFlow, KernelEmitter, Range, transpose};
use crate::stage::index::{count, flatten, is_multiple};
use crate::stage::{Stage, Storage};
use crate::vectorize::run_stage;

impl Product {
    pub fn panels(&self) -> Dim {
        self.axes().2.extent.ceil_div(self.tile.width)
    }

    pub fn panel_bytes(&self) -> Dim {
        &self.k.extent * self.tile.panel_row()
    }

    /// The bytes of the panels of the whole batch.
    pub fn packed_bytes(&self) -> Dim {
        count(self.axes().0) * self.panels() * self.panel_bytes()
    }

    /// Among those, where the panels start that the batch's variables are at.
    pub fn batch_offset(&self) -> Dim {
        let (at, sizes): (Vec<_>, Vec<_>) =
            self.axes().0.iter().map(|it| (it.into(), it.extent.clone())).unzip();
        flatten(&at, &sizes) * self.panels() * self.panel_bytes()
    }

    /// Packs one `panel` to its place among all of them, which start at `all`.
    pub fn pack_one(&self, e: &mut KernelEmitter, panel: &Index, all: Var) {
        let to = e.at(all, self.batch_offset() + self.panel_bytes() * panel);
        self.pack_panel(e, &Range::block(self.axes().2, panel, self.tile.width), to);
    }

    /// Packs `columns`, which start at a panel's edge.
    pub fn pack(&self, e: &mut KernelEmitter, columns: &Range, panels: Var) {
        let panel = e.fresh(columns.length.ceil_div(self.tile.width));
        e.each(&Range::whole(&panel), |e| {
            let to = e.at(panels, self.panel_bytes() * &panel);
            self.pack_panel(e, &columns.part(&panel, self.tile.width), to);
        });
    }

    fn pack_panel(&self, e: &mut KernelEmitter, columns: &Range, to: Var) {
        let (Self { k, b, tile, .. }, dtype) = (self, self.tile.factors.accumulator());
        let packed = Storage::Scratch.at(Dim::from(k) * tile.width + columns.position());
        e.place(Storage::Scratch, to, dtype);
        // The tile multiplies the unused columns too, and denormals there would slow it.
        let used = e.dim(&columns.length);
        let short = e.b.compare_to(CompareOp::Lt, used, tile.width as i64);
        e.when(short, |e| e.clear(to, self.panel_bytes()));
        // Where B lies along k, whole squares are transposed in registers.
        let (along_k, mut rest) =
            (b.offset.linear_in(k).is_some_and(|it| it.1 == 1), columns.clone());
        if along_k && is_multiple(&k.extent, 4) && dtype == DType::F32 {
            rest = columns.after(transpose(e, [b, &packed], &Range::whole(k), columns));
        }
        if rest.length != 0 {
            run_stage(e, &Stage::copy(b.clone(), packed, dtype), &[Range::whole(k), rest]);
        }
    }
}
