//! Wide routines: the micro-kernels at AVX2 and AVX-512 width, for a back end that stops at 128 bits.
//!
//! The list is short and closed, and none of them knows an operator: kernels call them on a tile
//! or on a strip of values, and do everything else themselves.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod blocks;
#[cfg(target_arch = "x86_64")]
mod depthwise;
#[cfg(target_arch = "x86_64")]
mod routines;
#[cfg(target_arch = "x86_64")]
mod strips;
#[cfg(target_arch = "x86_64")]
mod tile;
#[cfg(target_arch = "x86_64")]
mod vectors;

use tensorkiln_ir::Isa;

/// Whether this build of the routines is faster than inline 128-bit code.
pub const OPTIMIZED: bool = cfg!(optimized);

/// The address of the routine called `name`, which only a processor with `isa` may run.
pub fn lookup(isa: Isa, name: &str) -> Option<*const u8> {
    #[cfg(target_arch = "x86_64")]
    return routines::lookup(isa, name);
    #[cfg(not(target_arch = "x86_64"))]
    {
        let _ = (isa, name);
        None
    }
}
