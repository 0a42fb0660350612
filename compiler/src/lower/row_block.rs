//! Row-block kernels: a product, work along each row, and a second product, for a few rows at once.
//!
//! The first product's sums for those rows are the only large scratch. Each row then goes through
//! the epilogue and the stages while it is in level 1 cache, and its result replaces spent sums.

use tensorkiln_ir::abi::ALIGNMENT;
use tensorkiln_ir::kernel::Var;
use tensorkiln_ir::{DType, Dim};

use super::emitter::{Emitter, Range};
use super::product::{GROUP_COLUMNS, even_blocks, plain_output};
use crate::fuse::expr::Memory;
use crate::fuse::index::estimate;
use crate::fuse::kernel::{Loops, Product};
use crate::microkernel::tile::MAX_ROWS;

/// The most rows that pass through at once.
const BLOCK_ROWS: usize = 8 * MAX_ROWS;

/// Short rows go through each step several at a time, up to this many scores. One row is a single
/// chain of reductions, and the processor can overlap the chains of several.
const SCORES_AT_ONCE: f64 = 1024.0;
const MOST_AT_ONCE: usize = 2 * MAX_ROWS;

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
        let at_once = ((SCORES_AT_ONCE / estimate(&n.extent)) as usize).clamp(1, MOST_AT_ONCE);
        // A place for each of those rows, and the distance between two.
        let mut reserve_rows = |bytes: &Dim| {
            let each = bytes.round_up(ALIGNMENT);
            (self.reserve(&each * at_once), each)
        };
        let own_scores = match in_order {
            Some((_, across)) if across == 1 => None,
            _ => Some(reserve_rows(&scores_bytes)),
        };
        let locals: Vec<_> = (loops.locals.iter())
            .map(|(dtype, count)| (*dtype, reserve_rows(&(count * dtype.size()))))
            .collect();
        // The sums start some rows late, so that no result replaces sums that are still needed.
        let result_bytes = &second.k.extent * 4;
        let stride = (n.extent.round_up(first.width) * 4).maximum(&result_bytes);
        let results = self.reserve((&most + at_once) * &stride);
        let sums = self.at(results, &stride * at_once);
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
            let (row, some) = (e.fresh(&most), e.fresh(rows.length.ceil_div(at_once)));
            let all = Range { index: row.clone(), start: Dim::ZERO, length: rows.length.clone() };
            let (part, flat) = (all.part(&some, at_once), &first_row + &row);
            let each_row = |e: &mut Self, step: &dyn Fn(&mut Self, Var)| {
                e.each(&part, |e| {
                    let row_sums = e.at(sums, Dim::from(&row) * &stride);
                    let own = |e: &mut Self, (start, each): &(Var, Dim)| {
                        e.at(*start, part.position() * each)
                    };
                    let row_scores = own_scores.as_ref().map_or(row_sums, |place| own(e, place));
                    e.place(scores, row_scores, &flat * &scores_bytes);
                    for (local, (dtype, place)) in locals.iter().enumerate() {
                        let address = own(e, place);
                        e.memories.insert(Memory::Local(local), (address, *dtype));
                    }
                    step(e, row_sums);
                });
            };
            e.each(&Range::whole(&some), |e| {
                if own_scores.is_some() {
                    each_row(e, &|e, row_sums| {
                        e.bind_digits(batch, &Dim::from(&instance));
                        e.bind_digits(std::slice::from_ref(m), &(&rows.start + &row));
                        let columns = [Range::whole(n)];
                        e.epilogue(&first.epilogue, (row_sums, DType::F32), &columns, &[]);
                    });
                }
                for stage in &loops.stages {
                    each_row(e, &|e, _| {
                        e.bind_digits(&loops.rows, &flat);
                        e.nest(stage, &Vec::from_iter(stage.indices.iter().map(Range::whole)));
                    });
                }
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
