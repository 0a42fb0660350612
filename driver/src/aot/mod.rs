//! Ahead-of-time builds: a graph as an object file, a header and a params file.
//!
//! The object holds the same program as a compilation in process, with the C interface added as
//! kernel IR. So both back ends and every target get that interface from one definition.

mod bindings;
mod files;
mod header;
mod interface;
mod load;
mod machine;
mod params;
mod supported;

use target_lexicon::Triple;
use tensorkiln_codegen_cranelift as cranelift;
use tensorkiln_codegen_llvm as llvm;
use tensorkiln_ir::kernel::Module;
use tensorkiln_ir::{Graph, Isa, Result, ensure};
use tensorkiln_runtime::pool;

pub use files::{archive, shared_library, write_files};
pub use load::load;
pub use machine::Machine;
pub use params::ParamsFile;
pub(crate) use params::write_header;

use crate::blobs::Blobs;
use crate::jit::{compile_functions, run_jobs};
use crate::{Backend, lower_on};

/// What to build.
#[derive(Clone, Debug)]
pub struct Request<'a> {
    /// The prefix of each exported name.
    pub name: &'a str,
    /// Where the code will run.
    pub machine: &'a Machine,
    /// `Tiered` is taken as `Llvm`.
    pub backend: Backend,
    /// Round after each node, and make no rewrite that could change a bit across nodes.
    pub strict: bool,
    /// Put params inside the object.
    pub embed: bool,
}

/// The contents of a build's files.
#[derive(Debug)]
pub struct Artifacts {
    /// `NAME.o`.
    pub object: Vec<u8>,
    /// `NAME.h`.
    pub header: String,
    /// `NAME.params`, unless they are embedded.
    pub params: Option<Vec<u8>>,
    /// `NAME.rs`, a safe Rust interface, if params are embedded.
    pub bindings: Option<String>,
}

/// Compiles `graph` to an object file, and packs its weights.
pub fn build(graph: &Graph, request: &Request) -> Result<Artifacts> {
    let Request { name, machine, strict, embed, .. } = *request;
    let identifier = name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    ensure!(
        identifier,
        "the name {name:?} must be a letter, and then letters, digits or underscores"
    );
    let backend = if request.backend == Backend::Tiered { Backend::Llvm } else { request.backend };
    let options =
        tensorkiln_compiler::Options { strict, output_queries: true, ..Default::default() };
    let target = backend.target(machine.cpu)?;
    let threads = pool::default_threads();
    let mut program = lower_on(threads, graph, &target, &options)?;

    let mut blobs = Blobs::plan(&program.blobs, None)?;
    run_jobs(threads, blobs.jobs(threads)?)?;
    let (params, layout) = params::assemble(&program, &blobs.finish(), request);

    let header = header::text(&program, &layout, request);
    let bindings = embed.then(|| bindings::text(&program, name));
    let (embedded, params) = if embed { (Some(params), None) } else { (None, Some(params)) };
    interface::add(&mut program, name, &layout, embedded);
    let stubs = supported::add(&mut program.module, &format!("{name}_supported"), machine);
    program.module.verify()?;
    let exports = interface::EXPORTS.map(|suffix| format!("{name}_{suffix}"));
    let exported = |symbol: &str| exports.iter().any(|export| export == symbol);
    let object =
        object(&program.module, machine.cpu.isa, &machine.triple, backend, &stubs, &exported)?;
    Ok(Artifacts { object, header, params, bindings })
}

/// Compiles a valid module to an object file, with `stubs`: exported functions given as machine
/// code. Other names are local unless `exported` accepts them.
pub fn object(
    module: &Module,
    isa: Isa,
    triple: &Triple,
    backend: Backend,
    stubs: &[(String, Vec<u8>)],
    exported: &dyn Fn(&str) -> bool,
) -> Result<Vec<u8>> {
    if let Backend::Llvm | Backend::Tiered = backend {
        return llvm::Unit::for_object(module, isa, triple)?.object(stubs, exported);
    }
    let unit =
        cranelift::Unit::for_object(module, isa, triple)?.narrow(backend == Backend::Cranelift128);
    let compiled = compile_functions(&unit, module, Vec::new(), pool::default_threads())?;
    unit.object(&compiled, stubs, exported)
}
