//! A stage that reads along one variable and writes along another, through a block of scratch.
//!
//! ```text
//! parallel for (other variables, block of `read`, block of `written`):
//!     for written: for vector in read: scratch[written][vector] = the stage's value
//!     for four of read: for vector in written: transpose in registers, and store
//! ```

use tensorkiln_ir::{Dim, Index};

use crate::emit::{KernelEmitter, Range, transpose};
use crate::stage::index::{count, estimate};
use crate::stage::{Expr, Stage, Storage};
use crate::vectorize::cost::plan;
use crate::vectorize::run_stage;

/// The sides of a block. It stays in level 1 cache, and whole lines are read and written.
const READ: usize = 128;
const WRITTEN: usize = 32;

/// What the second step costs for each element, in the units of [`plan`].
const TRANSPOSING: f64 = 0.5;

/// Fewer elements do not repay the larger code.
const FEWEST_ELEMENTS: f64 = 4096.0;

/// Lowers `stage` so, and gives its tasks, if that costs less than `cost` in all.
pub fn lower(e: &mut KernelEmitter, stage: &Stage, cost: f64) -> Option<Dim> {
    let (root, elements) = (stage.root(), estimate(&count(&stage.indices)));
    let (Expr::Store(to, _), dtype) = (stage.expr(root), stage.dtype(root)) else { return None };
    if dtype.size() != 4
        || stage.all().filter_map(Expr::stored).count() > 1
        || elements < FEWEST_ELEMENTS
    {
        return None;
    }
    let is_long = |index: &&Index| estimate(&index.extent) >= e.target.lanes.max(8) as f64;
    let lies_along = |offset: &Dim, index| offset.linear_in(index).is_some_and(|it| it.1 == 1);
    let written = stage.indices.iter().filter(is_long).find(|it| lies_along(&to.offset, it))?;
    let is_read = |index| stage.subscripts().any(|at| lies_along(&at.offset, index));
    let read = stage.indices.iter().filter(is_long).rfind(|&it| it != written && is_read(it))?;

    let blocks = [e.fresh(read.extent.ceil_div(READ)), e.fresh(written.extent.ceil_div(WRITTEN))];
    let (depth, columns) =
        (Range::block(read, &blocks[0], READ), Range::block(written, &blocks[1], WRITTEN));
    let (staged, mut first) =
        (Storage::Scratch.at(columns.position() * READ + depth.position()), stage.clone());
    *first.exprs[root].0.subscript_mut()? = staged.clone();
    let ranges = [columns.clone(), depth.clone()];
    let each = plan(&e.target, &first, root, &ranges, false).cost
        / estimate(&(&depth.length * &columns.length));
    if each + TRANSPOSING >= cost / elements {
        return None;
    }
    let (scratch, copy) =
        (e.reserve(4 * READ * WRITTEN), Stage::copy(staged.clone(), to.clone(), dtype));
    e.place(Storage::Scratch, scratch, dtype);
    let others = stage.indices.iter().filter(|&it| it != read && it != written).cloned();
    Some(e.tasks(&Vec::from_iter(others.chain(blocks)), |e, _| {
        run_stage(e, &first, &ranges);
        let (squares, vectors) = (depth.whole_steps(4), columns.whole_steps(e.target.lanes));
        e.repeat(depth.length.floor_div(4), |e, square| {
            transpose(e, [&staged, to], &depth.after(square * 4).first(4.into()), &columns);
        });
        let rests = [
            [depth.after(squares), columns.first(vectors.clone())],
            [depth.clone(), columns.after(vectors)],
        ];
        for rest in rests.iter().filter(|rest| rest.iter().all(|range| range.length != 0)) {
            run_stage(e, &copy, rest);
        }
    }))
}
