//! What the micro-kernels compute, and how their operands lie in memory.
//!
//! Passes and fusion read the layouts here, and lowering puts loops around the arithmetic, which is
//! all straight-line code over [`Lanes`].

pub mod blocks;
pub mod depthwise;
mod lanes;
pub mod math;
pub mod tile;

pub use lanes::{Lanes, Read};
