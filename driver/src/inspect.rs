//! The text of each stage after the graph.

use tensorkiln_codegen_cranelift as cranelift;
use tensorkiln_codegen_llvm as llvm;
use tensorkiln_ir::{Graph, Result};

use crate::{Backend, Options, lower};

/// A stage to print.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Listing {
    /// The program's actions.
    Sequence,
    /// Kernel IR.
    Kernels,
    /// Cranelift's IR, whatever back end the options name.
    Clif,
    /// LLVM's IR, whatever back end the options name.
    Llvm,
    /// Machine instructions.
    Assembly,
}

/// The text of one stage of compiling `graph`.
pub fn listing(graph: &Graph, options: &Options, listing: Listing) -> Result<String> {
    let backend = match listing {
        Listing::Clif if options.backend != Backend::Cranelift128 => Backend::Cranelift,
        Listing::Llvm => Backend::Llvm,
        _ => options.backend,
    };
    let options = Options { backend, ..options.clone() };
    let (program, isa) = (lower(graph, &options)?, options.target()?.cpu.isa);
    let module = &program.module;
    let unit = || {
        cranelift::Unit::for_host(module, isa).map(|it| it.narrow(backend == Backend::Cranelift128))
    };
    match (listing, backend) {
        (Listing::Sequence, _) => Ok(program.to_string()),
        (Listing::Kernels, _) => Ok(module.to_string()),
        (Listing::Clif, _) => Ok(unit()?.clif()),
        (Listing::Llvm, _) => llvm::Unit::for_host(module, isa)?.optimized_text(),
        (Listing::Assembly, Backend::Llvm) => llvm::Unit::for_host(module, isa)?.assembly(),
        (Listing::Assembly, _) => unit()?.assembly(),
    }
}

/// The graph after the passes that rewrite it, and the text of the kernels that it is fused into.
pub fn explain(graph: &Graph, options: &Options) -> Result<(Graph, String)> {
    tensorkiln_compiler::explain(graph, &options.target()?, &options.for_compiler())
}
