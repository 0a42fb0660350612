//! Language models, from Rust and from the command line, on tiny seeded checkpoints.

#[cfg(feature = "cli")]
mod commands;
mod models;
#[path = "../../../import/tests/import/decoder/tiny.rs"]
mod tiny;
