//! Language models, from Rust and from the command line, on tiny seeded checkpoints.

#[cfg(feature = "cli")]
mod commands;
#[cfg(feature = "cli")]
mod hub;
mod models;
mod prompts;
#[path = "../../../import/tests/import/decoder/tiny.rs"]
mod tiny;
