//! Copies floats that lie along one variable to where they lie along another, by shuffles.

use tensorkiln_ir::kernel::{Access, Builder, Lane, Var};
use tensorkiln_ir::{Dim, Index};

use super::{KernelEmitter, Range};
use crate::stage::Subscript;

/// `from` has neighbours along `depth`, whose length is a multiple of 4, and `to` along `columns`.
/// Copies the columns that fill whole vectors, and gives their number.
pub fn transpose(
    e: &mut KernelEmitter,
    [from, to]: [&Subscript; 2],
    depth: &Range,
    columns: &Range,
) -> Dim {
    let lanes = e.target.lanes;
    let length = columns.whole_steps(lanes);
    let moved = |e: &mut KernelEmitter, at: &Subscript, index: &Index, by: usize| {
        Access::at(e.address(&at.with(index, &(Dim::from(index) + by))), 0)
    };
    e.fold(&columns.first(length.clone()), lanes, (), |e, ()| {
        e.fold(depth, 4, (), |e, ()| {
            let rows = [0, 1, 2, 3].map(|first| {
                let load = |column| {
                    let access = moved(e, from, &columns.index, column);
                    e.b.load(Lane::F32.by(4), access)
                };
                let quarters: Vec<Var> = (first..lanes).step_by(4).map(load).collect();
                join(&mut e.b, &quarters)
            });
            for (step, row) in transpose_squares(&mut e.b, rows).into_iter().enumerate() {
                let access = moved(e, to, &depth.index, step);
                e.b.store(access, row);
            }
        })
    });
    length
}

/// One vector of all the lanes of `parts`, whose number is a power of two.
fn join(b: &mut Builder, parts: &[Var]) -> Var {
    if let &[only] = parts {
        return only;
    }
    let (low, high) = parts.split_at(parts.len() / 2);
    let (low, high) = (join(b, low), join(b, high));
    b.shuffle(low, high, 0..2 * b.ty(low).lanes)
}

/// Transposes each square that four lanes of the four vectors make.
fn transpose_squares(b: &mut Builder, [w, x, y, z]: [Var; 4]) -> [Var; 4] {
    let lanes = b.ty(w).lanes;
    // Picks from 4 on are of the second vector.
    let mut mix = |first: Var, second: Var, picks: [usize; 4]| {
        let lane = |at: usize| at / 4 * 4 + picks[at % 4] % 4 + picks[at % 4] / 4 * lanes;
        b.shuffle(first, second, (0..lanes).map(lane))
    };
    let [low, high] =
        [[0, 4, 1, 5], [2, 6, 3, 7]].map(|picks| (mix(w, x, picks), mix(y, z, picks)));
    let [front, back] = [[0, 1, 4, 5], [2, 3, 6, 7]];
    [(low, front), (low, back), (high, front), (high, back)].map(|((a, b), picks)| mix(a, b, picks))
}
