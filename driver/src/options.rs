//! The choices of one compilation.

use tensorkiln_ir::{Cpu, Isa, Result, Target};
use tensorkiln_runtime::{Settings, host_cpu, wide};

use crate::Cache;

/// What turns kernels into machine code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Backend {
    /// Compiles in milliseconds.
    #[default]
    Cranelift,
    /// Emits the processor's widest vectors. It needs the feature `llvm`.
    Llvm,
    /// Answers from Cranelift's code until a background thread has LLVM's.
    Tiered,
}

impl Backend {
    /// Fails, saying what to do, if this build lacks the back end.
    pub fn check_available(self) -> Result<()> {
        match self {
            Self::Cranelift => Ok(()),
            Self::Llvm | Self::Tiered => tensorkiln_codegen_llvm::check_available(),
        }
    }

    pub(crate) fn target(self, cpu: Cpu, wide_routines: bool) -> Result<Target> {
        self.check_available()?;
        Ok(if self == Self::Llvm { Target::full(cpu) } else { Target::narrow(cpu, wide_routines) })
    }
}

/// How to compile for this processor, and how calls then run.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Options {
    /// The back end.
    pub backend: Backend,
    /// Use no instruction set above this one.
    pub max_isa: Option<Isa>,
    /// Round after each node, and make no rewrite that could change a bit across nodes.
    pub strict: bool,
    /// Let a call time each kernel.
    pub profile: bool,
    /// Let Cranelift's kernels call the runtime's wide routines.
    pub wide_routines: bool,
    /// Where LLVM's code is kept from one process to the next.
    pub cache: Option<Cache>,
    /// Threads, denormals, fences and limits. Compiling uses as many threads as a call.
    pub settings: Settings,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            backend: Backend::default(),
            max_isa: None,
            strict: false,
            profile: false,
            wide_routines: wide::OPTIMIZED,
            cache: None,
            settings: Settings::default(),
        }
    }
}

impl Options {
    /// This processor, as the back end reaches it. For `Tiered` that is Cranelift.
    pub fn target(&self) -> Result<Target> {
        self.backend.target(host_cpu(self.max_isa)?, self.wide_routines)
    }

    pub(crate) fn for_compiler(&self) -> tensorkiln_compiler::Options {
        let (strict, profile, fenced) = (self.strict, self.profile, self.settings.fenced);
        tensorkiln_compiler::Options { strict, profile, fenced, ..Default::default() }
    }
}
