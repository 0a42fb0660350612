//! The keys from which a function's calls make their random numbers.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};

/// Counts the calls of one function, whichever of its programs runs them.
#[derive(Debug, Default)]
pub struct Series(AtomicU64);

impl Series {
    /// The next call's [key](tensorkiln_ir::abi::Host::key).
    pub(crate) fn next(&self) -> [u64; 2] {
        [self.0.fetch_add(1, Ordering::Relaxed), fresh_seed()]
    }

    /// Makes the next call the first again.
    pub fn restart(&self) {
        self.0.store(0, Ordering::Relaxed);
    }
}

/// A child of `fork` has its parent's `RandomState`, so the process's id goes in too.
pub(crate) fn fresh_seed() -> u64 {
    RandomState::new().hash_one(std::process::id())
}
