//! The choices of one compilation.

use tensorkiln_ir::{Isa, Result, Target};
use tensorkiln_runtime::{Settings, host_cpu};

use crate::backend::Backend;
use crate::cache::Cache;

/// How to compile for this processor, and how calls then run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Options {
    /// The back end.
    pub backend: Backend,
    /// Use no instruction set above this one.
    pub max_isa: Option<Isa>,
    /// Round after each node, and make no rewrite that could change a bit across nodes.
    pub strict: bool,
    /// Give a row the same bits however many rows a call has.
    pub batch_invariant: bool,
    /// Let a call time each kernel.
    pub profile: bool,
    /// Where LLVM's code is kept from one process to the next.
    pub cache: Option<Cache>,
    /// Threads, denormals, fences and limits. Compiling uses as many threads as a call.
    pub settings: Settings,
}

impl Options {
    /// This processor, as the back end of the first code reaches it.
    pub fn target(&self) -> Result<Target> {
        self.backend.check_available()?;
        let target = self.backend.tiers().0.target(host_cpu(self.max_isa)?)?;
        Ok(Target { threads: self.settings.threads.max(1), ..target })
    }

    pub(crate) fn for_compiler(&self) -> tensorkiln_compiler::Options {
        let (strict, profile, fenced) = (self.strict, self.profile, self.settings.fenced);
        tensorkiln_compiler::Options {
            strict,
            batch_invariant: self.batch_invariant,
            profile,
            fenced,
            ..Default::default()
        }
    }
}
