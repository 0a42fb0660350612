//! What works on whole functions of trees: branches, loops, gradients and nested calls.

mod control;
mod gradient;
mod nested;

pub use control::{cond, while_loop};
pub(crate) use nested::call_nested;
