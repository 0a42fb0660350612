//! Internal to tensorkiln: running a compiled program.

pub mod wide;
