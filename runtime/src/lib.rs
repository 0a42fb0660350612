//! Internal to tensorkiln: running a compiled program.
