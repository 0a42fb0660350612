//! Row-block kernels: a product, work along each row, and a second product, for a few rows at once.
//!
//! The first product's sums for those rows are the only large scratch. Each row then goes through
//! the epilogue and the stages while it is in level 1 cache, and its result replaces spent sums.

use tensorkiln_ir::kernel::Var;
use tensorkiln_ir::{DType, Dim};
use tensorkiln_lanes::tile::MAX_ROWS;

use super::emitter::{Emitter, Range};
use super::product::{GROUP_COLUMNS, even_blocks, plain_output};
use crate::fuse::expr::Memory;
use crate::fuse::kernel::{Loops, Product};

/// The most rows that pass through at once.
const BLOCK_ROWS: usize = 8 * MAX_ROWS;

impl Emitter<'_> {
    /// `passed` tells the tensors that exist only for the rows at hand.
    pub fn row_block(
        &mut self,
        (first, loops, second): &(Product, Loops, Product),
        passed: &dyn Fn(Memory) -> bool,
    ) -> Dim {
        let (batch, m, n) = first.axes();
        let (size, blocks) = even_blocks(&m.extent, BLOCK_ROWS);
        let most = m.extent.minimum(BLOCK_ROWS);
        let batches = Dim::product(batch.iter().map(|index| &index.extent));
        let (instance, block) = (self.fresh(batches), self.fresh(blocks));

        let mut written = first.epilogue.elements().map(|element| element.memory);
        let scores = written.find(|&memory| passed(memory)).unwrap_or(second.a.memory);
        let scores_bytes = &n.extent * self.memories[&scores].1.size();
        let in_order = plain_output(first).and_then(|output| output.offset.linear_in(n));
        let own_scores = match in_order {
            Some((_, across)) if across == 1 => None,
            _ => Some(self.reserve(&scores_bytes)),
        };
        // The sums start one row late, so that a row's result ends before its own sums begin.
        let result_bytes = &second.k.extent * 4;
        let stride = (n.extent.round_up(first.width) * 4).maximum(&result_bytes);
        let results = self.reserve((&most + 1) * &stride);
        let sums = self.at(results, &stride);
        self.reserve_locals(loops);
        let [(left, left_panels), (right, right_panels)] = [first, second].map(|product| {
            let space = self.workspace(product, &most, GROUP_COLUMNS[1]);
            let count = product.axes().2.extent.ceil_div(product.width);
            let panels = self.reserve(space.panel_bytes() * count);
            (space, panels)
        });
        let last_sums = self.reserve(&most * (4 * right.columns));

        self.tasks(&[instance.clone(), block.clone()], |e, starts| {
            let rows = Range::block(m, &block, &size);
            let first_row = Dim::from(&instance) * &m.extent + &rows.start;
            e.bind_digits(batch, &Dim::from(&instance));
            e.when(starts, |e| e.pack(first, &Range::whole(n), left_panels));
            e.find_rows(&left, &rows);
            e.sum(&left, &rows, &Range::whole(n), left_panels, (sums, stride.clone()));

            e.place(second.a.memory, results, &first_row * &result_bytes);
            e.repeat(&rows.length, |e, row| {
                let row_sums = e.at(sums, &row * &stride);
                let flat = &first_row + &row;
                e.place(scores, own_scores.unwrap_or(row_sums), &flat * &scores_bytes);
                if own_scores.is_some() {
                    e.bind_digits(batch, &Dim::from(&instance));
                    e.bind_digits(std::slice::from_ref(m), &(&rows.start + &row));
                    e.epilogue(&first.epilogue, (row_sums, DType::F32), &[Range::whole(n)], &[]);
                }
                e.bind_digits(&loops.rows, &flat);
                e.row(loops, &[]);
            });

            let (batch, m, n) = second.axes();
            e.bind_digits(batch, &Dim::from(&instance));
            e.when(starts, |e| e.pack(second, &Range::whole(n), right_panels));
            let rows = Range::block(m, &block, &size);
            let group = e.fresh(n.extent.ceil_div(right.columns));
            e.find_rows(&right, &rows);
            e.each(&Range::whole(&group), |e| {
                let before = Dim::from(&group) * (right.columns / second.width);
                let panels = e.at(right_panels, before * right.panel_bytes());
                let columns = Range::block(n, &group, right.columns);
                e.multiply(&right, &rows, &columns, panels, last_sums);
            });
        })
    }

    /// Moves `memory` so that its byte at `offset` lies at `address`.
    fn place(&mut self, memory: Memory, address: Var, offset: Dim) {
        let start = self.at(address, -offset);
        self.memories.entry(memory).and_modify(|(address, _)| *address = start);
    }
}
