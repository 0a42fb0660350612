//! The loops of the block tile. `tensorkiln_lanes::blocks` describes its arguments.

use std::mem::MaybeUninit;

use tensorkiln_lanes::blocks::{Arguments, Format, MAX_ROWS, PANELS, record};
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
    let &Arguments { records, block_stride, rows, b, units, panel_stride, c, c_stride } = args;
    let (width, mut sums) = (L::LANES, MaybeUninit::<[[L::Vector; PANELS]; MAX_ROWS]>::uninit());
    let sums = sums.as_mut_ptr().cast::<L::Vector>();
    macro_rules! multiply {
        ($rows:expr) => {
            for block in 0..units * format.blocks() {
                let (unit, index) = (block / format.blocks(), block % format.blocks());
                let first = records.add(block * block_stride);
                for panel in 0..PANELS {
                    let unit = b.add(panel * panel_stride + unit * format.unit_bytes(width));
                    let small = unit.add(format.small_scales(width) + 2 * width * index);
                    let words = unit.add(format.words(width) + format.block_bytes(width) * index);
                    let decoded = format.decode(l, width, &[At(unit), At(small), At(words)]);
                    for row in 0..$rows {
                        let (record, sum) =
                            (At(first.add(row * record::BYTES)), sums.add(panel * $rows + row));
                        *sum = format.accumulate(l, &decoded, &record, *sum);
                    }
                }
            }
        };
    }
    // SAFETY: the loops stay inside the rows and panels that the caller vouches for, and each of
    // their sums is written before it is read.
    unsafe {
        for sum in 0..PANELS * rows {
            sums.add(sum).write(l.bits(0));
        }
        // Without a loop over rows, each decoded step is used at once and none is spilled.
        if rows == 1 {
            multiply!(1);
        } else {
            multiply!(rows);
        }
        for row in 0..rows {
            for panel in 0..PANELS {
                l.store(
                    c.offset(row as isize * c_stride).add(panel * L::BYTES),
                    *sums.add(panel * rows + row),
                );
            }
        }
    }
}
