//! The batch-reduce tile as kernel IR. `microkernel::tile` describes its arguments.

use tensorkiln_ir::kernel::{Access, BinaryOp, Builder, CompareOp, Function, Lane, Type, Var};
use tensorkiln_ir::{Dim, Target};

use super::emitter::load_fields;
use crate::microkernel::Lanes;
use crate::microkernel::tile::{Arguments, Kind, MAX_ROWS, next_rows, partial_sums};

/// The most blocks of rows that are looked at, one by one, for the heights that they need.
const MOST_BLOCKS: usize = 32;

/// The numbers of rows that a routine has a tile for, as bits. Each tile takes time to compile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heights(u8);

impl Heights {
    const ALL: Self = Self((2 << MAX_ROWS) - 2);

    /// Those that a call with so many `rows` may need, whatever the loops around it are at.
    pub fn of(rows: &Dim) -> Self {
        Self::within(rows, MOST_BLOCKS).unwrap_or(Self::ALL)
    }

    fn within(rows: &Dim, blocks: usize) -> Option<Self> {
        if let Some(rows) = rows.as_const() {
            // Until the last dozen, all are full tiles.
            let mut left = rows.max(1) as usize;
            left -= left.saturating_sub(2 * MAX_ROWS) / MAX_ROWS * MAX_ROWS;
            let mut bits = 0;
            while left > 0 {
                bits |= 1 << next_rows(left);
                left -= next_rows(left);
            }
            return Some(Self(bits));
        }
        let index = rows.indices().first().cloned()?;
        let count = index.extent.as_usize().filter(|count| (1..=blocks).contains(count))?;
        (0..count).try_fold(Self(0), |found, at| {
            Some(found.with(Self::within(&rows.with(&index, &at.into()), blocks / count)?))
        })
    }

    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    fn has(self, height: usize) -> bool {
        self.0 >> height & 1 == 1
    }
}

/// What all tiles of a call have in common.
struct Tiles<'a> {
    target: &'a Target,
    kind: Kind,
    unroll: usize,
    /// The bytes of one word of every column of a panel.
    panel_row: i64,
    taps: Var,
    tap_count: Var,
    a_offset: Var,
    run: Var,
    a_step: Var,
    panel_stride: Var,
    c_stride: Var,
    accumulate: Var,
    pace: Var,
    beside: Var,
}

/// Where one tile reads and writes.
#[derive(Clone, Copy)]
struct Corner {
    a_rows: Var,
    b: Var,
    c: Var,
    /// The next line to prefetch.
    ahead: Option<Var>,
}

pub fn generate(
    name: &str,
    target: &Target,
    kind: Kind,
    width: usize,
    dense: bool,
    heights: Heights,
) -> Function {
    let (mut builder, [arguments]) = Builder::new(name, [Type::I64]);
    let f = &mut builder;
    load_fields!(
        f,
        arguments,
        Arguments {
            a_rows,
            rows,
            taps,
            tap_count,
            a_offset,
            run,
            a_step,
            b,
            panels,
            panel_stride,
            c,
            c_stride,
            accumulate,
            ahead,
            ahead_stride,
            last_ahead,
            pace,
            beside
        }
    );
    let a_step = if dense { f.int(4) } else { a_step };
    let (panel_row, zero) = ((kind.panel_word().1 * width) as i64, f.int(0));
    let unroll = kind.unroll(width);
    let tiles = Tiles {
        unroll,
        target,
        kind,
        panel_row,
        taps,
        tap_count,
        a_offset,
        run,
        a_step,
        panel_stride,
        c_stride,
        accumulate,
        pace,
        beside,
    };
    let panel = |f: &mut Builder, index: Var| {
        let distance = f.mul(index, panel_stride);
        Corner { a_rows, b: f.add(b, distance), c: f.step(c, index, 4 * width as i64), ahead: None }
    };
    let across = width / target.lanes;
    // One row has too few sums to hide latency, so it takes several panels at once if they fit.
    let at_once: Vec<usize> = [4, 2, 1]
        .into_iter()
        .filter(|count| heights.has(1) && count * across <= target.registers / 2)
        .collect();
    let one_row = f.compare_to(CompareOp::Eq, rows, if at_once.is_empty() { 0 } else { 1 });
    let mut open = f.open_if(one_row);
    let mut done = zero;
    for &count in &at_once {
        let end = f.immediate(BinaryOp::And, panels, -(count as i64));
        f.each(done, end, count as i64, |f, index| {
            let corner = panel(f, index);
            tiles.tile(f, corner, 1, count, across);
        });
        done = end;
    }
    f.otherwise(&mut open, &[]);
    let vectors = (1..=target.registers / 8)
        .rev()
        .find(|&vectors| across.is_multiple_of(vectors))
        .unwrap_or(1);
    let fewest = if at_once.is_empty() { 1 } else { 2 };
    let heights: Vec<usize> = (fewest..=MAX_ROWS).filter(|&height| heights.has(height)).collect();
    f.each(zero, panels, 1, |f, index| {
        let (whole, following) = (panel(f, index), f.plus(index, 1));
        let (more, passed) =
            (f.compare(CompareOp::Lt, following, panels), f.mul(index, ahead_stride));
        let next = f.add(ahead, passed);
        let (ahead, end) = (f.select(more, next, last_ahead), f.int(width as i64));
        // A tile may be narrower than its panel.
        f.each(zero, end, (vectors * target.lanes) as i64, |f, column| {
            let corner = Corner {
                a_rows,
                b: f.step(whole.b, column, kind.panel_word().1 as i64),
                c: f.step(whole.c, column, 4),
                ahead: Some(ahead),
            };
            tiles.all_rows(f, corner, rows, vectors, &heights);
        });
    });
    f.end(open, &[]);
    builder.finish(None)
}

impl Tiles<'_> {
    fn all_rows(
        &self,
        f: &mut Builder,
        corner: Corner,
        rows: Var,
        vectors: usize,
        heights: &[usize],
    ) {
        let (yes, ahead) = (f.constant(Lane::Mask.by(1), 1), corner.ahead.unwrap_or(rows));
        let (open, state) = f.open_while(&[yes, rows, corner.a_rows, corner.c, ahead]);
        let [_, left, a_rows, c, ahead] = state[..] else {
            unreachable!("five values are carried")
        };
        let mut count = left;
        for some in (MAX_ROWS + 1..=MAX_ROWS + 3).rev() {
            let relation = if some == MAX_ROWS + 3 { CompareOp::Le } else { CompareOp::Eq };
            let (some_rows, taken) = (f.int(some as i64), f.int(next_rows(some) as i64));
            let applies = f.compare(relation, some_rows, left);
            count = f.select(applies, taken, count);
        }
        let corner = Corner { a_rows, c, ahead: Some(ahead), ..corner };
        let ahead = self.dispatch(f, corner, count, vectors, heights);
        let (left, a_rows, distance) =
            (f.sub(left, count), f.step(a_rows, count, 8), f.mul(count, self.c_stride));
        let (more, c) = (f.compare_to(CompareOp::Ne, left, 0), f.add(c, distance));
        f.end(open, &[more, left, a_rows, c, ahead]);
    }

    /// The tile for `count` rows, which is one of `heights`. With none, this is never reached.
    fn dispatch(
        &self,
        f: &mut Builder,
        corner: Corner,
        count: Var,
        vectors: usize,
        heights: &[usize],
    ) -> Var {
        let (most, others) = match *heights {
            [] => return count,
            [only] => return self.tile(f, corner, only, 1, vectors),
            [ref others @ .., most] => (most, others),
        };
        let is_most = f.compare_to(CompareOp::Eq, count, most as i64);
        let mut open = f.open_if(is_most);
        let ahead = self.tile(f, corner, most, 1, vectors);
        f.otherwise(&mut open, &[ahead]);
        let ahead = self.dispatch(f, corner, count, vectors, others);
        f.end(open, &[ahead])[0]
    }

    /// `rows` by `vectors` of each of `panels`, with every sum in a register. Gives the next line
    /// to prefetch.
    fn tile(
        &self,
        f: &mut Builder,
        corner: Corner,
        rows: usize,
        panels: usize,
        vectors: usize,
    ) -> Var {
        let lane = if let Kind::Integer(_) = self.kind { Lane::I32 } else { Lane::F32 };
        let (ty, bytes) = (lane.by(self.target.lanes), 4 * self.target.lanes);
        let (zero, columns) = (f.int(0), panels * vectors);
        let starts: Vec<Var> = (0..rows)
            .map(|row| f.load(Type::I64, Access::at(corner.a_rows, 8 * row as i32)))
            .collect();
        // The state is the place in B, the line to prefetch, and the sums; then the place in A.
        let mut state = vec![corner.b, corner.ahead.unwrap_or(zero)];
        let sets = if rows == 1 { partial_sums(columns) } else { rows };
        state.resize(2 + sets * columns, f.constant(ty, 0));
        let word = |f: &mut Builder, state: &mut [Var], first_set: usize| {
            let (b, offset) = (state[0], state[state.len() - 1]);
            let load = |column: usize| {
                let panel = f.times(self.panel_stride, (column / vectors) as i64);
                let address = f.add(panel, b);
                let (read, size) = self.kind.panel_word();
                let l = Lanes::new(f, self.target, ty.lanes);
                l.cast(l.read(read, address, column % vectors * ty.lanes * size), lane)
            };
            let weights: Vec<Var> = (0..columns).map(load).collect();
            for (row, &start) in starts.iter().enumerate() {
                let address = f.add(start, offset);
                let a = f.load(lane.by(1), Access::at(address, 0));
                let a = f.splat(a, ty.lanes);
                for (sum, &weight) in
                    state[2 + (first_set + row) * columns..].iter_mut().zip(&weights)
                {
                    *sum = self.kind.step(&Lanes::new(f, self.target, ty.lanes), *sum, a, weight);
                }
            }
            (state[0], state[state.len() - 1]) =
                (f.plus(b, self.panel_row), f.add(offset, self.a_step));
        };
        let (each_tap, tap, mut state) = f.open_for(zero, self.tap_count, 1, &state);
        let entry = f.step(self.taps, tap, 8);
        let offset = f.load(Type::I64, Access::at(entry, 0));
        state.push(f.add(offset, self.a_offset));
        let unroll = if rows == 1 { sets } else { self.unroll };
        let unrolled = f.immediate(BinaryOp::And, self.run, -(unroll as i64));
        let passes = [(zero, unrolled, unroll), (unrolled, self.run, 1)];
        for (start, end, words) in passes.into_iter().take(unroll.min(2)) {
            let (open, _, mut inner) = f.open_for(start, end, words as i64, &state);
            if corner.ahead.is_some() && words == unroll {
                let second = f.add(inner[1], self.beside);
                f.prefetch(inner[1]);
                f.prefetch(second);
                inner[1] = f.add(inner[1], self.pace);
            }
            (0..words).for_each(|nth| word(f, &mut inner, if rows == 1 { nth } else { 0 }));
            state = f.end(open, &inner);
        }
        state.pop();
        let mut state = f.end(each_tap, &state);
        for (at, partial) in state.split_off(2 + rows * columns).into_iter().enumerate() {
            state[2 + at % columns] = f.add(state[2 + at % columns], partial);
        }

        let store = |f: &mut Builder, adding: bool| {
            for (at, &sum) in state[2..].iter().enumerate() {
                let row = f.times(self.c_stride, (at / columns) as i64);
                let place = Access::at(f.add(corner.c, row), (at % columns * bytes) as i32);
                let before = adding.then(|| f.load(ty, place));
                let total = before.map_or(sum, |before| f.add(before, sum));
                f.store(place, total);
            }
        };
        let adding = f.compare_to(CompareOp::Ne, self.accumulate, 0);
        let mut open = f.open_if(adding);
        store(f, true);
        f.otherwise(&mut open, &[]);
        store(f, false);
        f.end(open, &[]);
        state[1]
    }
}
