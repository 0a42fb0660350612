//! Each routine compiled for each instruction set, and found by name.

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::kernel::Dot;
use tensorkiln_ir::{Encoding, Isa};
use tensorkiln_lanes::blocks::{self as block_tile, Format};
use tensorkiln_lanes::math::Math;
use tensorkiln_lanes::tile::Kind;
use tensorkiln_lanes::{depthwise as depthwise_tile, reduction_routine, tile as product_tile};

use super::vectors::{Avx2, Avx512, Vectors};
use super::{blocks, depthwise, strips, tile};

/// The address of a C function with these target features, that runs `$body` on `$lanes`.
macro_rules! routine {
    ($lanes:ty, $features:literal, |$l:ident, $($argument:ident: $ty:ty),*| $body:expr) => {
        routine!($lanes, $features, -> (), |$l, $($argument: $ty),*| $body)
    };
    ($lanes:ty, $features:literal, -> $result:ty, |$l:ident, $($argument:ident: $ty:ty),*| $body:expr) => {{
        #[target_feature(enable = $features)]
        unsafe extern "C" fn routine($($argument: $ty),*) -> $result {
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
        find!(@depthwise $name, $lanes, $features, 1 2 4 8);
        find!(@math $name, $lanes, $features, Exp Expm1 Log Log1p Tanh Sigmoid Erf);
        find!(@reduce $name, $lanes, $features, Sum Min Max);
    };
    (@depthwise $name:ident, $lanes:ty, $features:literal, $($members:literal)*) => {$(
        if $name == depthwise_tile::routine($members) {
            return Some(routine!($lanes, $features, |l, args: &depthwise_tile::Arguments| {
                depthwise::run::<$lanes, $members>(l, args)
            }));
        }
    )*};
    (@math $name:ident, $lanes:ty, $features:literal, $($math:ident)*) => {$(
        if $name == Math::$math.routine() {
            return Some(routine!($lanes, $features, |l, to: *mut f32, from: *const f32, count: usize, offset: f32| {
                strips::map(l, Math::$math, (to, from), count, offset)
            }));
        }
    )*};
    (@reduce $name:ident, $lanes:ty, $features:literal, $($reduction:ident)*) => {$(
        if reduction_routine(Reduction::$reduction) == Some($name) {
            return Some(routine!($lanes, $features, -> f32, |l, from: *const f32, count: usize| {
                strips::reduce(l, Reduction::$reduction, from, count)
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
