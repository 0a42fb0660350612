//! The text of each stage after the graph.

use tensorkiln_ir::{Error, Graph, Result};

use crate::backend::Backend;
use crate::lower::lower;
use crate::options::Options;

/// A stage to print.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Listing {
    /// The program's actions.
    Sequence,
    /// Kernel IR.
    Kernels,
    /// The IR of this name, such as `clif`, from the options' back end if it has that IR, and else
    /// from the first that does.
    BackendIr(&'static str),
    /// Machine instructions.
    Assembly,
}

/// The text of one stage of compiling `graph`.
pub fn listing(graph: &Graph, options: &Options, listing: Listing) -> Result<String> {
    let backend = match listing {
        Listing::BackendIr(name) => {
            let mut backends = [options.backend].into_iter().chain(Backend::ALL);
            let owner = backends.find(|backend| backend.generator().ir_name() == name);
            owner.ok_or_else(|| Error::new(format!("no back end has an IR called {name}")))?
        }
        _ => options.backend,
    };
    let options = Options { backend, ..options.clone() };
    let (program, isa) = (lower(graph, &options)?, options.target()?.cpu.isa);
    match listing {
        Listing::Sequence => Ok(program.to_string()),
        Listing::Kernels => Ok(program.module.to_string()),
        Listing::BackendIr(_) => backend.generator().ir(&program.module, isa),
        Listing::Assembly => backend.generator().assembly(&program.module, isa),
    }
}

/// The graph after the passes that rewrite it, and the text of the kernels that it is fused into.
pub fn explain(graph: &Graph, options: &Options) -> Result<(Graph, String)> {
    tensorkiln_compiler::explain(graph, &options.target()?, &options.for_compiler())
}
