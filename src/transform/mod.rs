//! What works on whole functions of trees: control flow, derivatives, `vmap` and nested calls.

mod capture;
mod control;
mod forward;
mod gradient;
mod nested;
mod scan;
mod vmap;

pub use control::{cond, while_loop};
pub use forward::{jacobian, jvp};
pub use gradient::custom_gradient;
pub(crate) use nested::call_nested;
pub use scan::{ScanOptions, scan, scan_with};
pub use vmap::vmap;
