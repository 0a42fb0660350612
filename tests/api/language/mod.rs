//! Language models, from Rust and from the command line, on tiny seeded checkpoints.

#[cfg(feature = "cli")]
mod commands;
mod conversations;
#[cfg(feature = "cli")]
mod hub;
mod models;
mod prompts;
mod sampling;
#[path = "../../../import/tests/import/decoder/tiny.rs"]
mod tiny;
