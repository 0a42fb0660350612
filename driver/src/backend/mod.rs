//! The back ends, and the one trait through which the rest of the driver uses them.

mod cranelift;
mod llvm;

use tensorkiln_ir::kernel::Module;
use tensorkiln_ir::{Cpu, Isa, ObjectPlan, Result, Target, ensure};
use tensorkiln_runtime::{Code, host_supports};

use crate::cache::Cache;
use crate::workers::{Job, Workers};

/// Turns valid kernel IR into machine code.
pub(crate) trait CodeGenerator: Sync {
    /// Fails, saying what to do, if this build lacks it.
    fn check_available(&self) -> Result<()> {
        Ok(())
    }

    /// The part of `cpu` that it reaches, which kernels are lowered for.
    fn target(&self, cpu: Cpu) -> Target {
        Target::full(cpu)
    }

    /// Compiles and links `module` into this process. Its threads must also do `other_jobs`.
    fn load(
        &self,
        module: &Module,
        isa: Isa,
        resources: Resources,
        other_jobs: Vec<Job>,
    ) -> Result<Code>;

    /// The bytes of an object file.
    fn object(&self, plan: &ObjectPlan, threads: usize) -> Result<Vec<u8>>;

    /// What its own IR is called, as `inspect --emit` spells it.
    fn ir_name(&self) -> &'static str;

    /// `module` in its own IR, as it would be loaded.
    fn ir(&self, module: &Module, isa: Isa) -> Result<String>;

    /// The machine instructions that it would load.
    fn assembly(&self, module: &Module, isa: Isa) -> Result<String>;
}

/// What a back end may use while it compiles into this process.
#[derive(Clone, Copy)]
pub(crate) struct Resources<'a> {
    pub(crate) workers: Workers<'a>,
    pub(crate) cache: Option<&'a Cache>,
}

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
    /// Every back end, the default first.
    pub const ALL: [Self; 4] = [Self::Cranelift, Self::Cranelift128, Self::Llvm, Self::Tiered];

    /// The generator of its final code.
    pub(crate) fn generator(self) -> &'static dyn CodeGenerator {
        match self {
            Self::Cranelift => &cranelift::Cranelift { at_128_bits: false },
            Self::Cranelift128 => &cranelift::Cranelift { at_128_bits: true },
            Self::Llvm | Self::Tiered => &llvm::Llvm,
        }
    }

    /// The back end whose code answers first, and the one whose code then replaces that, if any.
    pub(crate) fn tiers(self) -> (Self, Option<Self>) {
        match self {
            Self::Tiered => (Self::Cranelift, Some(Self::Llvm)),
            single => (single, None),
        }
    }

    /// Fails, saying what to do, if this build lacks the back end.
    pub fn check_available(self) -> Result<()> {
        self.generator().check_available()
    }

    pub(crate) fn target(self, cpu: Cpu) -> Result<Target> {
        self.check_available().map(|()| self.generator().target(cpu))
    }

    /// Compiles a valid module into this process, on the calling thread.
    pub fn load(self, module: &Module, isa: Isa) -> Result<Code> {
        ensure!(host_supports(isa), Unsupported, "this processor cannot run {isa}");
        let resources = Resources { workers: Workers::Pool(1), cache: None };
        self.generator().load(module, isa, resources, Vec::new())
    }

    /// Compiles a valid plan to an object file.
    pub fn object(self, plan: &ObjectPlan) -> Result<Vec<u8>> {
        let _span = tracing::info_span!("generate_object", backend = ?self).entered();
        self.generator().object(plan, tensorkiln_runtime::pool::default_threads())
    }
}
