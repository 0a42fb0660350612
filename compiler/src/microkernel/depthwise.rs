//! The depthwise tile: for some pixels of one row, every channel's own sum over the taps.
//!
//! Its arithmetic is the float [`tile`](super::tile)'s step. The caller leaves out the taps that
//! fall on padding, so the input is read where it lies.
//!
//! It also serves groups of channels too small to fill a vector. Each tap then has weights for
//! every member of a group, and shuffles repeat that member's input across its group.

/// The name of the routine `void (const Arguments *)` for groups of `members` channels.
pub fn routine(members: usize) -> String {
    format!("depthwise_tile_{members}")
}

/// The pixels that share each load of a weight.
pub const PIXELS: usize = 4;

/// One call of the routine. Channels are consecutive `f32`, and distances are bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Arguments {
    /// The first pixel's first tap.
    pub input: *const u8,
    /// The number of pixels.
    pub pixels: usize,
    /// In the input, from one pixel's taps to the next one's.
    pub pixel_step: isize,
    /// The rows of taps.
    pub rows: usize,
    /// In the input, from one row of taps to the next.
    pub row_step: isize,
    /// The taps of each row.
    pub columns: usize,
    /// In the input, from one tap of a row to the next.
    pub column_step: isize,
    /// The first tap's weights.
    pub weights: *const u8,
    /// In the weights, from one row of taps to the next.
    pub weight_row_step: isize,
    /// The number of channels.
    pub channels: usize,
    /// In the weights from one member or tap of a row to the next, and in the sums from pixel to pixel.
    pub pixel_bytes: usize,
    /// The first pixel's sums.
    pub output: *mut u8,
}
