//! The loops of the block tile. `tensorkiln_lanes::blocks` describes its arguments.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::mem::MaybeUninit;

use tensorkiln_lanes::blocks::{Arguments, Format, MAX_ROWS, PREFETCH_BYTES, record};
use tensorkiln_lanes::{Memory, Read};

use super::vectors::Vectors;

/// Made only in [`run`], from addresses that its caller vouches for.
struct At(*const u8);

impl<L: Vectors> Memory<L> for At {
    #[inline(always)]
    fn read(&self, l: &L, read: Read, offset: usize) -> L::Vector {
        // SAFETY: a format reads only inside the unit or the record that it is given.
        unsafe { l.read(read, self.0.add(offset)) }
    }
}

/// Runs one call.
///
/// # Safety
/// The arguments must describe valid memory.
#[inline(always)]
pub unsafe fn run<L: Vectors>(l: &L, format: Format, args: &Arguments) {
    let &Arguments { records, block_stride, rows, mut b, units, panels, c, c_stride } = args;
    let (width, block_bytes) = (L::LANES, format.block_bytes(L::LANES));
    let mut sums = MaybeUninit::<[L::Vector; MAX_ROWS]>::uninit();
    let sums = sums.as_mut_ptr().cast::<L::Vector>();
    macro_rules! each_block {
        (|$block:ident, $first:ident| $body:expr) => {
            let mut $first = records;
            for _ in 0..units {
                for index in 0..format.blocks() {
                    let words = b.add(format.words(width) + index * block_bytes);
                    for line in 0..=block_bytes / 64 {
                        _mm_prefetch::<_MM_HINT_T0>(
                            words.wrapping_add(PREFETCH_BYTES + 64 * line).cast(),
                        );
                    }
                    let small = b.add(format.small_scales(width) + 2 * width * index);
                    let $block = format.decode(l, width, &[At(b), At(small), At(words)]);
                    $body;
                    $first = $first.wrapping_add(block_stride);
                }
                b = b.add(format.unit_bytes(width));
            }
        };
    }
    // SAFETY: the loops stay inside the rows and panels that the caller vouches for, and each of
    // the rows' sums is written before it is read.
    unsafe {
        for panel in 0..panels {
            let c = c.add(panel * L::BYTES);
            if rows == 1 {
                let mut sum = l.bits(0);
                each_block!(|block, first| sum = format.accumulate(l, &block, &At(first), sum));
                l.store(c, sum);
                continue;
            }
            for row in 0..rows {
                sums.add(row).write(l.bits(0));
            }
            each_block!(|block, first| for row in 0..rows {
                let (record, sum) = (At(first.add(row * record::BYTES)), sums.add(row));
                *sum = format.accumulate(l, &block, &record, *sum);
            });
            for row in 0..rows {
                l.store(c.offset(row as isize * c_stride), *sums.add(row));
            }
        }
    }
}
