//! The choices of one compilation.

use tensorkiln_ir::{Cpu, Isa, Result, Target};
use tensorkiln_runtime::{Settings, host_cpu};

use crate::Cache;

/// What turns kernels into machine code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Backend {
    /// Compiles in milliseconds. Vectors over 128 bits go through the x86 encoder.
    #[default]
    Cranelift,
    /// Cranelift alone, in vectors of 128 bits.
    Cranelift128,
    /// It needs the feature `llvm`.
    Llvm,
    /// Answers from Cranelift's code until a background thread has LLVM's.
    Tiered,
}

impl Backend {
    /// Fails, saying what to do, if this build lacks the back end.
    pub fn check_available(self) -> Result<()> {
        match self {
            Self::Cranelift | Self::Cranelift128 => Ok(()),
            Self::Llvm | Self::Tiered => tensorkiln_codegen_llvm::check_available(),
        }
    }

    pub(crate) fn target(self, cpu: Cpu) -> Result<Target> {
        self.check_available()?;
        Ok(if self == Self::Cranelift128 { Target::narrow(cpu) } else { Target::full(cpu) })
    }
}

/// How to compile for this processor, and how calls then run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Options {
    /// The back end.
    pub backend: Backend,
    /// Use no instruction set above this one.
    pub max_isa: Option<Isa>,
    /// Round after each node, and make no rewrite that could change a bit across nodes.
    pub strict: bool,
    /// Let a call time each kernel.
    pub profile: bool,
    /// Where LLVM's code is kept from one process to the next.
    pub cache: Option<Cache>,
    /// Threads, denormals, fences and limits. Compiling uses as many threads as a call.
    pub settings: Settings,
}

impl Options {
    /// This processor, as the back end reaches it.
    pub fn target(&self) -> Result<Target> {
        self.backend.target(host_cpu(self.max_isa)?)
    }

    pub(crate) fn for_compiler(&self) -> tensorkiln_compiler::Options {
        let (strict, profile, fenced) = (self.strict, self.profile, self.settings.fenced);
        tensorkiln_compiler::Options { strict, profile, fenced, ..Default::default() }
    }
}
