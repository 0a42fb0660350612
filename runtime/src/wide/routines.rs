//! Each routine compiled for each instruction set, and found by name.

use tensorkiln_ir::kernel::Dot;
use tensorkiln_ir::{Encoding, Isa};
use tensorkiln_lanes::blocks::{self as block_tile, Format};
use tensorkiln_lanes::math::Math;
use tensorkiln_lanes::tile::Kind;
use tensorkiln_lanes::{Several, depthwise as depthwise_tile, tile as product_tile};

use super::vectors::{Avx2, Avx512, Vectors};
use super::{blocks, depthwise, tile};

/// Applies `math` in place to `count` values, rounded up to whole vectors.
#[inline(always)]
unsafe fn strip<L: Vectors>(l: &L, math: Math, values: *mut u8, count: usize) {
    const AT_ONCE: usize = 4;
    let (mut done, vectors) = (0, count.div_ceil(L::LANES));
    // SAFETY: a strip has room for its count rounded up to 16.
    unsafe {
        while done + AT_ONCE <= vectors {
            let group = values.add(done * L::BYTES).cast::<[L::Vector; AT_ONCE]>();
            group.write_unaligned(math.apply(&Several(l), group.read_unaligned()));
            done += AT_ONCE;
        }
        for vector in done..vectors {
            let at = values.add(vector * L::BYTES);
            l.store(at, math.apply(l, l.load(at)));
        }
    }
}

/// The address of a C function with these target features, that runs `$body` on `$lanes`.
macro_rules! routine {
    ($lanes:ty, $features:literal, |$l:ident, $($argument:ident: $ty:ty),*| $body:expr) => {{
        #[target_feature(enable = $features)]
        unsafe extern "C" fn routine($($argument: $ty),*) {
            // SAFETY: generated code calls this only on a processor with the features, and with
            // arguments that describe valid memory.
            unsafe {
                let $l = &<$lanes>::assume();
                $body
            }
        }
        routine as *const u8
    }};
}

/// Returns from the function if `$name` is a tile of this kind and one of these widths.
macro_rules! find_tile {
    ($name:ident, $lanes:ty, $features:literal, $kind:expr, $($vectors:literal)*) => {$(
        if $name == $kind.routine($vectors * <$lanes>::LANES) {
            return Some(routine!($lanes, $features, |l, args: &product_tile::Arguments| {
                tile::run::<$lanes, $vectors>(l, $kind, args)
            }));
        }
    )*};
}

/// Returns from the function if `$name` is the block tile of some encoding, with this product.
macro_rules! find_blocks {
    ($name:ident, $lanes:ty, $features:literal, $dot:ident) => {
        find_blocks!($name, $lanes, $features, $dot, Q8_0 Q4_0 Q5_0 Q4K Q5K Q6K);
    };
    ($name:ident, $lanes:ty, $features:literal, $dot:ident, $($encoding:ident)*) => {$({
        const FORMAT: Format = Format { encoding: Encoding::$encoding, dot: Dot::$dot };
        if $name == FORMAT.routine() {
            return Some(routine!($lanes, $features, |l, args: &block_tile::Arguments| {
                blocks::run(l, FORMAT, args)
            }));
        }
    })*};
}

/// Returns from the function if `$name` is any routine for these lanes.
macro_rules! find {
    ($name:ident, $isa:ident, $lanes:ty, $features:literal, $vnni:literal, $($vectors:literal)*) => {
        find_tile!($name, $lanes, $features, Kind::Float, $($vectors)*);
        find_tile!($name, $lanes, $features, Kind::F16, $($vectors)*);
        find_tile!($name, $lanes, $features, Kind::BF16, $($vectors)*);
        find_blocks!($name, $lanes, $features, U8I8Halves);
        find_tile!($name, $lanes, $features, Kind::Integer(Dot::I16), $($vectors)*);
        find_tile!($name, $lanes, $features, Kind::Integer(Dot::U8I8Halves), $($vectors)*);
        if matches!($isa, Isa::Avx2Vnni | Isa::Avx512Vnni) {
            find_tile!($name, $lanes, $vnni, Kind::Integer(Dot::U8I8), $($vectors)*);
            find_blocks!($name, $lanes, $vnni, U8I8);
        }
        if $name == depthwise_tile::ROUTINE {
            return Some(routine!($lanes, $features, |l, args: &depthwise_tile::Arguments| {
                depthwise::run(l, args)
            }));
        }
        find!(@math $name, $lanes, $features, Exp Expm1 Log Log1p Tanh Sigmoid Erf);
    };
    (@math $name:ident, $lanes:ty, $features:literal, $($math:ident)*) => {$(
        if $name == Math::$math.routine() {
            return Some(routine!($lanes, $features, |l, values: *mut u8, count: usize| {
                strip(l, Math::$math, values, count)
            }));
        }
    )*};
}

pub fn lookup(isa: Isa, name: &str) -> Option<*const u8> {
    if isa.lanes() == Avx2::LANES {
        find!(name, isa, Avx2, "avx2,fma,f16c", "avx2,fma,f16c,avxvnni", 1 2);
    }
    if isa.lanes() == Avx512::LANES {
        find!(name, isa, Avx512, "avx512f,avx512bw,avx512dq,avx512vl", "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni", 1 2 3 4);
    }
    None
}
