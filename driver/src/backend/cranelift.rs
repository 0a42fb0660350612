//! The default back end: each function is compiled on its own, by Cranelift or the x86 encoder.

use tensorkiln_codegen_cranelift::{Compiled, Unit};
use tensorkiln_ir::kernel::Module;
use tensorkiln_ir::{Cpu, Isa, ObjectPlan, Result, Target};
use tensorkiln_runtime::{Code, resolve_external};

use super::{CodeGenerator, Resources};
use crate::workers::{Job, PARALLEL_STATEMENTS, largest_first, map_with_jobs};

pub(super) struct Cranelift {
    /// Leaves the x86 encoder out.
    pub(super) at_128_bits: bool,
}

impl Cranelift {
    fn unit<'a>(&self, module: &'a Module, isa: Isa) -> Result<Unit<'a>> {
        Ok(Unit::for_host(module, isa)?.at_128_bits(self.at_128_bits))
    }
}

impl CodeGenerator for Cranelift {
    fn target(&self, cpu: Cpu) -> Target {
        if self.at_128_bits { Target::at_128_bits(cpu) } else { Target::full(cpu) }
    }

    fn load(
        &self,
        module: &Module,
        isa: Isa,
        resources: Resources,
        other_jobs: Vec<Job>,
    ) -> Result<Code> {
        let unit = self.unit(module, isa)?;
        let compiled = compile_functions(&unit, module, other_jobs, resources.workers.threads())?;
        tracing::info_span!("link").in_scope(|| unit.link(&compiled, &resolve_external))
    }

    fn object(&self, plan: &ObjectPlan, threads: usize) -> Result<Vec<u8>> {
        let unit = Unit::for_object(plan)?.at_128_bits(self.at_128_bits);
        unit.object(&compile_functions(&unit, &plan.module, Vec::new(), threads)?)
    }

    fn ir_name(&self) -> &'static str {
        "clif"
    }

    fn ir(&self, module: &Module, isa: Isa) -> Result<String> {
        Ok(self.unit(module, isa)?.clif())
    }

    fn assembly(&self, module: &Module, isa: Isa) -> Result<String> {
        self.unit(module, isa)?.assembly()
    }
}

/// Every function of `module`, in the module's order.
fn compile_functions(
    unit: &Unit,
    module: &Module,
    other_jobs: Vec<Job>,
    threads: usize,
) -> Result<Vec<Compiled>> {
    let functions = largest_first(module);
    let statements: usize = functions.iter().map(|&(_, size)| size).sum();
    let is_small = statements < PARALLEL_STATEMENTS && other_jobs.len() < 2;
    let compile = |(position, statements): (usize, usize)| {
        let name = &*module.functions[position].name;
        let _span = tracing::debug_span!("function", name, statements).entered();
        Ok((position, unit.compile(position)?))
    };
    let mut compiled =
        map_with_jobs(functions, compile, other_jobs, if is_small { 1 } else { threads })?;
    compiled.sort_by_key(|&(position, _)| position);
    Ok(compiled.into_iter().map(|(_, code)| code).collect())
}
