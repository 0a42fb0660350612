//! From a graph to a program: the compiler, run on the runtime's pool.

use std::fmt::Display;

use tensorkiln_compiler::{Hooks, Layout, Share};
use tensorkiln_ir::{ErrorKind, Graph, Program, Result, Target};
use tensorkiln_runtime as runtime;

use crate::options::Options;

/// Fewer kernels than this are lowered sooner than a worker wakes.
const PARALLEL_KERNELS: usize = 4;

/// About the memory that compiling a small graph takes, and what each node adds to that.
const SPARE_BYTES: usize = 16 << 20;
const BYTES_PER_NODE: usize = 4 << 10;

/// Fails unless so much more memory can be had than a small graph needs. Most of compiling's
/// allocations abort the process if they fail, so this asks first, while that can be an error.
pub(crate) fn require_memory(bytes: usize) -> Result<()> {
    let reserved = runtime::Buffer::zeroed(SPARE_BYTES.saturating_add(bytes));
    reserved.map(drop).map_err(|error| error.at("there is not enough memory to compile"))
}

/// The program that [`compile`](crate::compile) would start with, without machine code or packed weights.
pub fn lower(graph: &Graph, options: &Options) -> Result<Program> {
    lower_on(options.settings.threads, graph, &options.target()?, &options.for_compiler())
}

pub(crate) fn lower_on(
    threads: usize,
    graph: &Graph,
    target: &Target,
    options: &tensorkiln_compiler::Options,
) -> Result<Program> {
    lower_observed(threads, graph, target, options, &|_, _| {})
}

/// As [`lower_on`]. `observe` gets each pass's name and result.
pub(crate) fn lower_observed(
    threads: usize,
    graph: &Graph,
    target: &Target,
    options: &tensorkiln_compiler::Options,
    observe: &dyn Fn(&str, &dyn Display),
) -> Result<Program> {
    Ok(lower_for_each(threads, graph, &[*target], options, observe)?.remove(0))
}

/// A program for each of `targets`, all over the same weights.
pub(crate) fn lower_for_each(
    threads: usize,
    graph: &Graph,
    targets: &[Target],
    options: &tensorkiln_compiler::Options,
    observe: &dyn Fn(&str, &dyn Display),
) -> Result<Vec<Program>> {
    let _span = tracing::info_span!("graph_to_program", nodes = graph.nodes().len()).entered();
    require_memory(graph.nodes().len() * BYTES_PER_NODE)?;
    let layout = Layout::for_all(&Vec::from_iter(targets.iter().map(|target| target.cpu.isa)));
    let share: Share = &|count, work| {
        let threads = if count < PARALLEL_KERNELS { 1 } else { threads };
        runtime::pool::map(threads, (0..count).collect(), work);
    };
    let hooks = Hooks { share, observe };
    let programs = tensorkiln_compiler::compile(graph, &layout, targets, options, hooks)?;
    programs.into_iter().map(verified).collect()
}

/// Only builds with debug assertions pay for the verifier.
pub(crate) fn verified(program: Program) -> Result<Program> {
    if cfg!(debug_assertions) {
        program.verify().map_err(|error| {
            error.at("the compiler made an invalid program").with_kind(ErrorKind::Internal)
        })?;
    }
    Ok(program)
}
