//! The loops of the batch-reduce tile. `tensorkiln_lanes::tile` describes its arguments.

// Indices, not iterators: the sums must unroll into registers even in this generic form.
#![allow(clippy::needless_range_loop)]

use std::arch::asm;
use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};

use tensorkiln_lanes::tile::{Arguments, Kind, next_rows, partial_sums};

use super::vectors::Vectors;

/// Where one tile reads and writes.
#[derive(Clone, Copy)]
struct Corner {
    a_rows: *const *const u8,
    b: *const u8,
    c: *mut u8,
    /// The next line to prefetch.
    ahead: *const u8,
}

/// `value`, with its origin hidden. LLVM would otherwise keep a pointer for each row of each
/// unrolled word, which is more than there are registers.
#[inline(always)]
fn opaque(mut value: isize) -> isize {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags)) };
    value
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
        ahead: args.b,
    };
    // SAFETY: each tile stays inside the rows and panels that the caller vouches for.
    unsafe {
        if args.rows == 1 {
            // One row has too few sums to hide latency, so it takes several panels at once.
            let mut done = 0;
            while done < args.panels {
                let count = (1 << (args.panels - done).ilog2()).min(4);
                let corner = &mut panel(done);
                match count {
                    4 => one_row::<L, V, 4>(l, kind, args, corner),
                    2 => one_row::<L, V, 2>(l, kind, args, corner),
                    _ => one_row::<L, V, 1>(l, kind, args, corner),
                }
                done += count;
            }
            return;
        }
        for index in 0..args.panels {
            let ahead = match index + 1 < args.panels {
                true => args.ahead.wrapping_offset(index as isize * args.ahead_stride),
                false => args.last_ahead,
            };
            let mut corner = Corner { ahead, ..panel(index) };
            let mut left = args.rows;
            while left > 0 {
                let rows = next_rows(left);
                match rows {
                    6 => tile::<L, 6, V, 1, false>(l, kind, args, &mut corner),
                    5 => tile::<L, 5, V, 1, false>(l, kind, args, &mut corner),
                    4 => tile::<L, 4, V, 1, false>(l, kind, args, &mut corner),
                    3 => tile::<L, 3, V, 1, false>(l, kind, args, &mut corner),
                    _ => tile::<L, 2, V, 1, false>(l, kind, args, &mut corner),
                };
                corner.a_rows = corner.a_rows.add(rows);
                corner.c = corner.c.wrapping_offset(rows as isize * args.c_stride);
                left -= rows;
            }
        }
    }
}

#[inline(always)]
unsafe fn one_row<L: Vectors, const V: usize, const P: usize>(
    l: &L,
    kind: Kind,
    args: &Arguments,
    corner: &mut Corner,
) {
    // SAFETY: as for `run`.
    unsafe {
        if const { partial_sums(V * P) == 4 } {
            tile::<L, 4, V, P, true>(l, kind, args, corner);
        } else if const { partial_sums(V * P) == 2 } {
            tile::<L, 2, V, P, true>(l, kind, args, corner);
        } else {
            tile::<L, 1, V, P, true>(l, kind, args, corner);
        }
    }
}

/// `R` rows by `P` panels, with every sum in a register. With `ONE_ROW`, they are that row's
/// partial sums instead.
#[inline(always)]
unsafe fn tile<L: Vectors, const R: usize, const V: usize, const P: usize, const ONE_ROW: bool>(
    l: &L,
    kind: Kind,
    args: &Arguments,
    corner: &mut Corner,
) {
    // SAFETY: as for `run`.
    unsafe {
        let rows =
            if ONE_ROW { [*corner.a_rows; R] } else { corner.a_rows.cast::<[_; R]>().read() };
        let mut sums = [[[l.bits(0); V]; P]; R];
        let (mut b, mut ahead, pace, beside) = (corner.b, corner.ahead, args.pace, args.beside);
        let (a_step, panel_stride) = (args.a_step, args.panel_stride);
        let (read, vector_bytes) = (kind.panel_word().0, L::LANES * kind.panel_word().1);
        let unroll = if ONE_ROW { R } else { kind.unroll(V * L::LANES) };
        macro_rules! word {
            ($offset:ident, $rows:expr) => {
                for p in 0..P {
                    let mut columns = [l.bits(0); V];
                    for v in 0..V {
                        columns[v] =
                            l.read(read, b.offset(p as isize * panel_stride).add(v * vector_bytes));
                    }
                    for r in $rows {
                        let a = l.broadcast(rows[r].wrapping_offset($offset));
                        for v in 0..V {
                            sums[r][p][v] = kind.step(l, sums[r][p][v], a, columns[v]);
                        }
                    }
                }
                b = b.add(V * vector_bytes);
                $offset = opaque($offset + a_step);
            };
        }
        for tap in 0..args.tap_count {
            let mut offset = *args.taps.add(tap) + args.a_offset;
            for _ in 0..args.run / unroll {
                if !ONE_ROW {
                    _mm_prefetch::<_MM_HINT_T1>(ahead.cast());
                    _mm_prefetch::<_MM_HINT_T1>(ahead.wrapping_offset(beside).cast());
                    ahead = ahead.wrapping_add(pace);
                }
                for word in 0..unroll {
                    word!(offset, if ONE_ROW { word..word + 1 } else { 0..R });
                }
            }
            for _ in 0..args.run % unroll {
                word!(offset, 0..if ONE_ROW { 1 } else { R });
            }
        }
        corner.ahead = ahead;
        let (c, c_stride, accumulate) = (corner.c, args.c_stride, args.accumulate != 0);
        for r in (0..R).rev() {
            for p in 0..P {
                for v in 0..V {
                    if ONE_ROW && r > 0 {
                        sums[0][p][v] = kind.add(l, sums[0][p][v], sums[r][p][v]);
                        continue;
                    }
                    let (to, sum) = (
                        c.offset(r as isize * c_stride).add((p * V + v) * L::BYTES),
                        sums[r][p][v],
                    );
                    l.store(to, if accumulate { kind.add(l, l.load(to), sum) } else { sum });
                }
            }
        }
    }
}
