//! Internal to tensorkiln, with no stable interface: from a graph to something that runs or links.
//!
//! The driver chooses the target, calls the compiler, and then has a back end translate the
//! program's functions while its weights are packed, all on the runtime's pool.

pub mod aot;
mod backend;
mod blobs;
mod cache;
mod inspect;
mod jit;
mod lower;
mod options;
mod private_folder;
mod recipe;
mod staging;
mod tiering;
mod workers;

pub use backend::Backend;
pub use cache::{Cache, DEFAULT_CACHE_BYTES};
pub use inspect::{Listing, listing};
pub use jit::load;
pub use lower::lower;
pub use options::Options;
pub use staging::Staging;
pub use tensorkiln_runtime as runtime;
pub use tiering::{Compiled, compile, compile_continuing};
