//! Internal to tensorkiln, with no stable interface: the arithmetic of each micro-kernel.
//!
//! It is written once over [`Lanes`], which the compiler implements by emitting kernel IR and
//! the runtime's wide routines implement with intrinsics. Only straight-line code lives here.
//! Everything is `#[inline(always)]`, since one missed inline turns intrinsics into calls.

pub mod blocks;
pub mod depthwise;
pub mod math;
mod several;
pub mod tile;

pub use several::Several;
use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::kernel::Dot;

/// The name of a reduction's wide routine, `float (const float *from, int64_t count)`, if it has one.
pub const fn reduction_routine(reduction: Reduction) -> Option<&'static str> {
    match reduction {
        Reduction::Sum => Some("tk_sum"),
        Reduction::Min => Some("tk_min"),
        Reduction::Max => Some("tk_max"),
        Reduction::Product => None,
    }
}

/// Vectors of 32-bit lanes. Each method reads the bits as it needs them, as floats or integers,
/// and means what the kernel IR instruction of its name means.
#[allow(missing_docs)]
pub trait Lanes {
    type Vector: Copy;
    type Mask: Copy;

    /// `value` in every lane.
    fn float(&self, value: f32) -> Self::Vector;
    /// `bits` in every lane.
    fn bits(&self, bits: u32) -> Self::Vector;

    fn add(&self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(&self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(&self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(&self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, rounded once where the processor can.
    fn mul_add(&self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// Gives `a` if either is NaN.
    fn min(&self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Gives `a` if either is NaN.
    fn max(&self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn less(&self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    fn equal(&self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    fn select(&self, mask: Self::Mask, yes: Self::Vector, no: Self::Vector) -> Self::Vector;

    fn and(&self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn or(&self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn add_integers(&self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub_integers(&self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn shift_left(&self, a: Self::Vector, count: u32) -> Self::Vector;
    /// Fills with the sign.
    fn shift_right(&self, a: Self::Vector, count: u32) -> Self::Vector;
    /// The float nearest to a signed integer.
    fn to_float(&self, a: Self::Vector) -> Self::Vector;
    fn dot(&self, dot: Dot, sum: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
}

/// What is read from memory into the lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Read {
    /// A word for each lane.
    Words,
    /// One word for all lanes.
    Broadcast,
    /// An `f16` for each lane, as an `f32`.
    F16,
    /// A `bf16` for each lane, as an `f32`.
    BF16,
    /// A `u8` for each lane, as an integer.
    U8,
    /// An `i8` for each lane, as an integer.
    I8,
}

/// Lanes that can read memory from some address on.
pub trait Memory<L: Lanes> {
    /// Reads at `offset` bytes from the address.
    fn read(&self, l: &L, read: Read, offset: usize) -> L::Vector;
}
