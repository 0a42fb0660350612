//! Internal to tensorkiln, with no stable interface: from a graph to something that runs or links.
//!
//! The driver chooses the target, calls the compiler, and then has a back end translate the
//! program's functions while its weights are packed, all on the runtime's pool.

pub mod aot;
mod blobs;
mod cache;
mod inspect;
mod jit;
mod options;
mod private_folder;
mod recipe;
mod staging;
mod tiering;

use std::sync::Arc;

use tensorkiln_ir::{ErrorKind, Graph, Program, Result, Target};

pub use cache::{Cache, DEFAULT_CACHE_BYTES};
pub use inspect::{Listing, explain, listing};
pub use jit::{generate, load};
pub use options::{Backend, Options};
pub use staging::Staging;
pub use tensorkiln_runtime as runtime;
pub use tiering::Compiled;

/// Fewer kernels than this are lowered sooner than a worker wakes.
const PARALLEL_KERNELS: usize = 4;

/// About the memory that compiling a small graph takes, and what each node adds to that.
const SPARE_BYTES: usize = 16 << 20;
const BYTES_PER_NODE: usize = 4 << 10;

/// Compiles `graph` for this processor.
pub fn compile(graph: &Graph, options: &Options) -> Result<Compiled> {
    compile_continuing(graph, options, Arc::default())
}

/// As [`compile`], for one of several programs that share a series of random numbers.
pub fn compile_continuing(
    graph: &Graph,
    options: &Options,
    series: Arc<runtime::Series>,
) -> Result<Compiled> {
    Compiled::new(graph, options, series)
}

/// Fails unless so much more memory can be had than a small graph needs. Most of compiling's
/// allocations abort the process if they fail, so this asks first, while that can be an error.
fn require_memory(bytes: usize) -> Result<()> {
    let reserved = runtime::Buffer::zeroed(SPARE_BYTES.saturating_add(bytes));
    reserved.map(drop).map_err(|error| error.at("there is not enough memory to compile"))
}

/// The program that [`compile`] would start with, without machine code or packed weights.
pub fn lower(graph: &Graph, options: &Options) -> Result<Program> {
    lower_on(options.settings.threads, graph, &options.target()?, &options.for_compiler())
}

fn lower_on(
    threads: usize,
    graph: &Graph,
    target: &Target,
    options: &tensorkiln_compiler::Options,
) -> Result<Program> {
    require_memory(graph.nodes().len() * BYTES_PER_NODE)?;
    let share = |count: usize, work: &(dyn Fn(usize) + Sync)| {
        let threads = if count < PARALLEL_KERNELS { 1 } else { threads };
        runtime::pool::map(threads, (0..count).collect(), work);
    };
    verified(tensorkiln_compiler::compile_on(graph, target, options, &share)?)
}

/// Only builds with debug assertions pay for the verifier.
fn verified(program: Program) -> Result<Program> {
    if cfg!(debug_assertions) {
        program.verify().map_err(|error| {
            error.at("the compiler made an invalid program").with_kind(ErrorKind::Internal)
        })?;
    }
    Ok(program)
}
