//! The loops of the batch-reduce tile. `tensorkiln_lanes::tile` describes its arguments.

// Indices, not iterators: the sums must unroll into registers even in this generic form.
#![allow(clippy::needless_range_loop)]

use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};

use tensorkiln_lanes::tile::{Arguments, Kind, UNROLL, next_rows};

use super::vectors::Vectors;

/// Where one tile reads and writes.
#[derive(Clone, Copy)]
struct Corner {
    a_rows: *const *const u8,
    b: *const u8,
    c: *mut u8,
    /// The next line to prefetch, and the distance to the one after.
    ahead: (*const u8, usize),
}

/// Runs one call, for panels `V` vectors wide.
///
/// # Safety
/// The arguments must describe valid memory.
#[inline(always)]
pub unsafe fn run<L: Vectors, const V: usize>(l: &L, kind: Kind, args: &Arguments) {
    let panel = |panel: usize| Corner {
        a_rows: args.a_rows,
        b: args.b.wrapping_offset(panel as isize * args.panel_stride),
        c: args.c.wrapping_add(panel * V * L::BYTES),
        ahead: (args.b, 0),
    };
    // SAFETY: each tile stays inside the rows and panels that the caller vouches for.
    unsafe {
        if args.rows == 1 {
            // One row has too few sums to hide latency, so it takes several panels at once.
            let mut done = 0;
            while done < args.panels {
                done += match args.panels - done {
                    4.. => tile::<L, 1, V, 4>(l, kind, args, &mut panel(done)),
                    2.. => tile::<L, 1, V, 2>(l, kind, args, &mut panel(done)),
                    _ => tile::<L, 1, V, 1>(l, kind, args, &mut panel(done)),
                };
            }
            return;
        }
        // Together, a panel's tiles prefetch all of the next one.
        let pace =
            (UNROLL * V * L::LANES * kind.panel_word().1).div_ceil(args.rows.div_ceil(6)).min(64);
        for index in 0..args.panels {
            let next = if index + 1 < args.panels { panel(index + 1).b } else { args.upcoming };
            let mut corner = Corner { ahead: (next, pace), ..panel(index) };
            let mut left = args.rows;
            while left > 0 {
                let rows = next_rows(left);
                match rows {
                    6 => tile::<L, 6, V, 1>(l, kind, args, &mut corner),
                    5 => tile::<L, 5, V, 1>(l, kind, args, &mut corner),
                    4 => tile::<L, 4, V, 1>(l, kind, args, &mut corner),
                    3 => tile::<L, 3, V, 1>(l, kind, args, &mut corner),
                    _ => tile::<L, 2, V, 1>(l, kind, args, &mut corner),
                };
                corner.a_rows = corner.a_rows.add(rows);
                corner.c = corner.c.wrapping_offset(rows as isize * args.c_stride);
                left -= rows;
            }
        }
    }
}

/// `R` rows by `P` panels, with every sum in a register. Returns `P`.
#[inline(always)]
unsafe fn tile<L: Vectors, const R: usize, const V: usize, const P: usize>(
    l: &L,
    kind: Kind,
    args: &Arguments,
    corner: &mut Corner,
) -> usize {
    // SAFETY: as for `run`.
    unsafe {
        let rows = corner.a_rows.cast::<[*const u8; R]>().read();
        let mut sums = [[[l.bits(0); V]; P]; R];
        let (mut b, (mut ahead, pace)) = (corner.b, corner.ahead);
        let (a_step, panel_stride) = (args.a_step, args.panel_stride);
        let (read, vector_bytes) = (kind.panel_word().0, L::LANES * kind.panel_word().1);
        macro_rules! word {
            ($offset:ident) => {
                for p in 0..P {
                    let mut columns = [l.bits(0); V];
                    for v in 0..V {
                        columns[v] =
                            l.read(read, b.offset(p as isize * panel_stride).add(v * vector_bytes));
                    }
                    for r in 0..R {
                        let a = l.broadcast(rows[r].wrapping_offset($offset));
                        for v in 0..V {
                            sums[r][p][v] = kind.step(l, sums[r][p][v], a, columns[v]);
                        }
                    }
                }
                b = b.add(V * vector_bytes);
                $offset += a_step;
            };
        }
        for tap in 0..args.tap_count {
            let mut offset = *args.taps.add(tap) + args.a_offset;
            for _ in 0..args.run / UNROLL {
                if R > 1 {
                    _mm_prefetch::<_MM_HINT_T1>(ahead.cast());
                    ahead = ahead.wrapping_add(pace);
                }
                word!(offset);
                word!(offset);
                word!(offset);
                word!(offset);
            }
            for _ in 0..args.run % UNROLL {
                word!(offset);
            }
        }
        corner.ahead.0 = ahead;
        let (c, c_stride, accumulate) = (corner.c, args.c_stride, args.accumulate != 0);
        macro_rules! each_sum {
            (|$to:ident, $sum:ident| $value:expr) => {
                for r in 0..R {
                    for p in 0..P {
                        for v in 0..V {
                            let $to = c.offset(r as isize * c_stride).add((p * V + v) * L::BYTES);
                            let $sum = sums[r][p][v];
                            l.store($to, $value);
                        }
                    }
                }
            };
        }
        match (accumulate, kind) {
            (false, _) => each_sum!(|to, sum| sum),
            (true, Kind::Integer(_)) => each_sum!(|to, sum| l.add_integers(l.load(to), sum)),
            (true, _) => each_sum!(|to, sum| l.add(l.load(to), sum)),
        }
    }
    P
}
