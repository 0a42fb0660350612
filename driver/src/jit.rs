//! From a program to an [`Executable`]: machine code and packed weights, made at the same time.

#![allow(unsafe_code)]

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use tensorkiln_ir::params::Header;
use tensorkiln_ir::{Graph, Program, Result};
use tensorkiln_runtime::Executable;

use crate::backend::Resources;
use crate::blobs::Blobs;
use crate::lower::{lower_on, require_memory};
use crate::options::Options;
use crate::workers::Workers;

/// About the memory that a back end takes for each statement.
const BYTES_PER_STATEMENT: usize = 128;

/// Compiles `graph` with the first tier of the options' back end.
pub(crate) fn compile_on(workers: Workers, graph: &Graph, options: &Options) -> Result<Executable> {
    let _span = tracing::info_span!("compile").entered();
    let program = lower_on(workers.threads(), graph, &options.target()?, &options.for_compiler())?;
    // SAFETY: the compiler has just made it.
    unsafe { load_on(workers, program, options) }
}

/// Makes the code and the blobs of a program.
///
/// # Safety
/// `program` must be as the compiler made it, since its kernels reach memory unchecked.
pub unsafe fn load(program: Program, options: &Options) -> Result<Executable> {
    // SAFETY: the caller says so.
    unsafe { load_on(Workers::Pool(options.settings.threads), program, options) }
}

/// # Safety
/// As for [`load`].
unsafe fn load_on(workers: Workers, mut program: Program, options: &Options) -> Result<Executable> {
    let (backend, isa) = (options.backend.tiers().0, options.target()?.cpu.isa);
    let (functions, weights) = (program.module.functions.len(), program.blobs.len());
    let _span =
        tracing::info_span!("generate_and_pack", ?backend, %isa, functions, weights).entered();
    let mut params = std::mem::take(&mut program.params);
    let program_hash = FxBuildHasher.hash_one((&program.module, params.len()));
    Header { length: params.len() as u64, program_hash, ..Header::default() }.write(&mut params);

    let mut blobs = Blobs::plan(&program.blobs, options.max_isa)?;
    let statements: usize = program.module.functions.iter().map(|function| function.size()).sum();
    require_memory(statements * BYTES_PER_STATEMENT)?;
    let resources = Resources { workers, cache: options.cache.as_ref() };
    let code = backend.generator().load(
        &program.module,
        isa,
        resources,
        blobs.jobs(workers.threads())?,
    )?;
    let blobs = blobs.finish();
    // SAFETY: the caller vouches for the program, and all the rest was just made from it.
    unsafe { Executable::new(program.into(), (code, ""), &params, blobs, options.settings) }
}
