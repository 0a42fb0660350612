//! Math functions and reductions of a run of floats, which may have any length and alignment.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_lanes::math::Math;
use tensorkiln_lanes::{Lanes, Several};

use super::vectors::Vectors;

/// The vectors whose steps interleave.
const AT_ONCE: usize = 4;
const LANE_NUMBERS: [f32; 16] =
    [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

/// Stores `math` of each value less `offset`.
///
/// # Safety
/// Both must hold `count` floats, and be the same or apart.
#[inline(always)]
pub unsafe fn map<L: Vectors>(
    l: &L,
    math: Math,
    (to, from): (*mut f32, *const f32),
    count: usize,
    offset: f32,
) {
    let (several, mut done) = (&Several::<L, AT_ONCE>(l), 0);
    // SAFETY: every access ends at `count` or before.
    unsafe {
        while done + AT_ONCE * L::LANES <= count {
            let x = from.add(done).cast::<[L::Vector; AT_ONCE]>().read_unaligned();
            let y = math.apply(several, several.sub(x, several.float(offset)));
            to.add(done).cast::<[L::Vector; AT_ONCE]>().write_unaligned(y);
            done += AT_ONCE * L::LANES;
        }
        while done < count {
            let (to, from, left) = (to.add(done).cast(), from.add(done).cast(), count - done);
            let x = if left < L::LANES { l.load_first(from, left) } else { l.load(from) };
            let y = math.apply(l, l.sub(x, l.float(offset)));
            if left < L::LANES {
                l.store_first(to, y, left)
            } else {
                l.store(to, y)
            }
            done += L::LANES;
        }
    }
}

/// The sum, least or greatest of the values. A NaN among them is the result.
///
/// # Safety
/// `from` must hold `count` floats.
#[inline(always)]
pub unsafe fn reduce<L: Vectors>(
    l: &L,
    reduction: Reduction,
    from: *const f32,
    count: usize,
) -> f32 {
    let identity = match reduction {
        Reduction::Min => f32::INFINITY,
        Reduction::Max => f32::NEG_INFINITY,
        _ => 0.0,
    };
    let (several, mut done) = (&Several::<L, AT_ONCE>(l), 0);
    let mut totals = several.float(identity);
    // SAFETY: every access ends at `count` or before, or inside `LANE_NUMBERS`.
    unsafe {
        while done + AT_ONCE * L::LANES <= count {
            let x = from.add(done).cast::<[L::Vector; AT_ONCE]>().read_unaligned();
            totals = join(several, reduction, totals, x);
            done += AT_ONCE * L::LANES;
        }
        let [a, b, c, d] = totals;
        let mut total = join(l, reduction, join(l, reduction, a, b), join(l, reduction, c, d));
        while done < count {
            let used = (count - done).min(L::LANES);
            let is_used = l.less(l.load(LANE_NUMBERS.as_ptr().cast()), l.float(used as f32));
            let x = l.select(is_used, l.load_first(from.add(done).cast(), used), l.float(identity));
            total = join(l, reduction, total, x);
            done += L::LANES;
        }
        for distance in [8, 4, 2, 1] {
            if distance < L::LANES {
                total = join(l, reduction, total, l.shuffle(total, !0, distance));
            }
        }
        l.first_lane(total)
    }
}

#[inline(always)]
fn join<L: Lanes>(l: &L, reduction: Reduction, a: L::Vector, b: L::Vector) -> L::Vector {
    match reduction {
        Reduction::Min => l.select(l.equal(b, b), l.min(a, b), b),
        Reduction::Max => l.select(l.equal(b, b), l.max(a, b), b),
        _ => l.add(a, b),
    }
}
