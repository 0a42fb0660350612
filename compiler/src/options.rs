//! What a caller chooses, and what it can do while a graph is compiled.

use std::fmt::Display;

/// Choices that change the program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Options {
    /// Round 16-bit floats after each node, and do not use Winograd's method.
    pub strict: bool,
    /// Give a row the same bits however many rows a call has, and a sum of symbolic length the same
    /// bits whatever zeros follow it, or precede it in multiples of
    /// [`SUM_ALIGNMENT`](tensorkiln_ir::limits::SUM_ALIGNMENT).
    pub batch_invariant: bool,
    /// Tell the host's `mark` when each call starts and ends.
    pub profile: bool,
    /// Ask the host for each temporary, so that a test can fence it.
    pub fenced: bool,
    /// Add the functions that give the outputs' shapes and bytes, as an object file needs.
    pub output_queries: bool,
}

/// Calls its second argument once with each number below its first, on any threads.
pub type Share<'a> = &'a dyn Fn(usize, &(dyn Fn(usize) + Sync));

/// What a caller can do while a graph is compiled.
#[derive(Clone, Copy)]
pub struct Hooks<'a> {
    /// Kernels are lowered through this.
    pub share: Share<'a>,
    /// Gets each pass's name and result.
    pub observe: &'a dyn Fn(&str, &dyn Display),
}

impl Default for Hooks<'_> {
    fn default() -> Self {
        Self { share: &|count, work| (0..count).for_each(work), observe: &|_, _| {} }
    }
}
