//! The text of each stage after the graph.

use std::cell::OnceCell;
use std::fmt::Display;

use tensorkiln_ir::{Error, Graph, Result};

use crate::backend::Backend;
use crate::lower::lower_observed;
use crate::options::Options;

/// A stage to print.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Listing {
    /// The result of the compiler's pass of this name.
    After(&'static str),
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
    let (target, result) = (options.target()?, OnceCell::new());
    let observe = |pass: &str, yielded: &dyn Display| {
        if matches!(listing, Listing::After(wanted) if wanted == pass) {
            result.get_or_init(|| yielded.to_string());
        }
    };
    let threads = options.settings.threads;
    let program = lower_observed(threads, graph, &target, &options.for_compiler(), &observe)?;
    match listing {
        Listing::After(pass) => {
            result.into_inner().ok_or_else(|| Error::new(format!("no pass is called {pass}")))
        }
        Listing::BackendIr(_) => backend.generator().ir(&program.module, target.cpu.isa),
        Listing::Assembly => backend.generator().assembly(&program.module, target.cpu.isa),
    }
}
