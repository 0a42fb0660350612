//! Ahead-of-time builds: a graph as an object file, a header and a params file.
//!
//! The object holds the same program as a compilation in process, with the C interface added as
//! kernel IR. So both back ends and every target get that interface from one definition.

mod bindings;
mod checksum;
mod description;
mod dispatch;
mod files;
mod header;
mod interface;
mod legend;
mod load;
mod machine;
mod params;
mod request;
mod variants;

use tensorkiln_ir::{Graph, Isa, Result, Target, ensure};
use tensorkiln_runtime::pool;

pub use files::{archive, shared_library, write_files};
pub use load::load;
pub use machine::Machine;
pub use params::ParamsFile;
pub use request::Request;

use crate::blobs::Blobs;
use crate::lower::lower_for_each;
use crate::workers::run_jobs;

/// An object does not know how many threads it will be lent, so its work is split for this many.
const OBJECT_THREADS: usize = 8;

/// The contents of a build's files.
#[derive(Debug)]
pub struct Artifacts {
    /// `NAME.o`.
    pub object: Vec<u8>,
    /// `NAME.h`.
    pub header: String,
    /// `NAME.params`, unless they are embedded.
    pub params: Option<Vec<u8>>,
    /// `NAME.rs`, a safe Rust interface for embedded params, or why the model can have none.
    pub bindings: Result<String>,
    /// The instruction sets that it has code for, best first.
    pub isas: Vec<Isa>,
}

/// Compiles `graph` to an object file, and packs its weights.
pub fn build(graph: &Graph, request: &Request) -> Result<Artifacts> {
    let Request { name, machine, backend, strict, embed } = *request;
    let identifier = name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    ensure!(
        identifier,
        "the name {name:?} must be a letter, and then letters, digits or underscores"
    );
    let _span = tracing::info_span!("build").entered();
    let options =
        tensorkiln_compiler::Options { strict, output_queries: true, ..Default::default() };
    let target = |&cpu| Ok(Target { threads: OBJECT_THREADS, ..backend.target(cpu)? });
    let targets = machine.cpus.iter().map(target).collect::<Result<Vec<_>>>()?;
    let threads = pool::default_threads();
    let programs = lower_for_each(threads, graph, &targets, &options, &|_, _| {})?;
    let programs = machine.cpus.iter().map(|cpu| cpu.isa).zip(programs).collect();
    let (mut program, variants) = variants::split(programs)?;
    program.signature.legend = graph.legend.clone();

    let (params, placement) = tracing::info_span!("pack_weights").in_scope(|| {
        let mut blobs = Blobs::plan(&program.blobs, None)?;
        run_jobs(threads, blobs.jobs(threads)?)?;
        params::assemble(request, (&program, &variants), &blobs.finish())
    })?;
    let header = header::text(request, (&program, &variants), &placement);
    let (bindings, isas) =
        (bindings::text(&program, name), variants.iter().map(|it| it.isa).collect());
    let (embedded, params) = if embed { (Some(params), None) } else { (None, Some(params)) };
    let plan = interface::plan(request, (&program, variants), &placement, embedded);
    plan.module.verify()?;
    Ok(Artifacts { object: backend.object(&plan)?, header, params, bindings, isas })
}
