//! The loops of the depthwise tile. `tensorkiln_lanes::depthwise` describes its arguments.

// Indices, not iterators: the sums must unroll into registers even in this generic form.
#![allow(clippy::needless_range_loop)]

use tensorkiln_lanes::depthwise::{Arguments, PIXELS};

use super::vectors::Vectors;

/// Runs one call, for groups of `M` channels.
///
/// # Safety
/// The arguments must describe valid memory.
#[inline(always)]
pub unsafe fn run<L: Vectors, const M: usize>(l: &L, args: &Arguments) {
    let mut pixel = 0;
    // SAFETY: each block stays inside the pixels and channels that the caller vouches for.
    unsafe {
        while pixel + PIXELS <= args.pixels {
            all_channels::<L, M, PIXELS, 2>(l, args, pixel);
            pixel += PIXELS;
        }
        for pixel in pixel..args.pixels {
            all_channels::<L, M, 1, 4>(l, args, pixel);
        }
    }
}

#[inline(always)]
unsafe fn all_channels<L: Vectors, const M: usize, const P: usize, const V: usize>(
    l: &L,
    args: &Arguments,
    pixel: usize,
) {
    let mut channel = 0;
    // SAFETY: as for `run`.
    unsafe {
        while channel + V * L::LANES <= args.channels {
            block::<L, M, P, V>(l, args, pixel, channel, None);
            channel += V * L::LANES;
        }
        while channel + L::LANES <= args.channels {
            block::<L, M, P, 1>(l, args, pixel, channel, None);
            channel += L::LANES;
        }
        if channel < args.channels {
            block::<L, M, P, 1>(l, args, pixel, channel, Some(args.channels - channel));
        }
    }
}

/// `P` pixels by `V` vectors of channels, or by the first `count` lanes of one.
#[inline(always)]
unsafe fn block<L: Vectors, const M: usize, const P: usize, const V: usize>(
    l: &L,
    args: &Arguments,
    pixel: usize,
    channel: usize,
    count: Option<usize>,
) {
    macro_rules! load {
        ($from:expr) => {
            match count {
                Some(count) => l.load_first($from, count),
                None => l.load($from),
            }
        };
    }
    let Arguments { pixel_step, pixel_bytes, .. } = *args;
    let mut input =
        args.input.wrapping_offset(pixel as isize * pixel_step).wrapping_add(4 * channel);
    let mut weights = args.weights.wrapping_add(4 * channel);
    // SAFETY: as for `run`.
    unsafe {
        let mut sums = [[l.bits(0); V]; P];
        for _ in 0..args.rows {
            let (mut x, mut w) = (input, weights);
            for _ in 0..args.columns {
                for v in 0..V {
                    let mut values = [l.bits(0); P];
                    for p in 0..P {
                        values[p] = load!(x.offset(p as isize * pixel_step).add(v * L::BYTES));
                    }
                    for member in 0..M {
                        let weight = load!(w.add(member * pixel_bytes + v * L::BYTES));
                        for p in 0..P {
                            let value = l.shuffle(values[p], !(M - 1), member);
                            sums[p][v] = l.mul_add(value, weight, sums[p][v]);
                        }
                    }
                }
                (x, w) = (x.wrapping_offset(args.column_step), w.wrapping_add(M * pixel_bytes));
            }
            input = input.wrapping_offset(args.row_step);
            weights = weights.wrapping_offset(args.weight_row_step);
        }
        let output = args.output.add(pixel * pixel_bytes + 4 * channel);
        for p in 0..P {
            for v in 0..V {
                let to = output.add(p * pixel_bytes + v * L::BYTES);
                match count {
                    Some(count) => l.store_first(to, sums[p][v], count),
                    None => l.store(to, sums[p][v]),
                }
            }
        }
    }
}
