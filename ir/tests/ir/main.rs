//! Tests of the IRs that need no compiler.

mod graph;
