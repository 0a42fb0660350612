//! The LLVM back end: groups of functions become objects, which are cached on disk and then loaded.

use tensorkiln_codegen_llvm::{Unit, check_available};
use tensorkiln_ir::kernel::Module;
use tensorkiln_ir::{Isa, ObjectPlan, Result};
use tensorkiln_runtime::{Code, load_objects, resolve_external};

use super::{CodeGenerator, Resources};
use crate::workers::{Job, PARALLEL_STATEMENTS, Workers, largest_first, map_with_jobs, run_jobs};

pub(super) struct Llvm;

impl CodeGenerator for Llvm {
    fn check_available(&self) -> Result<()> {
        check_available()
    }

    fn load(
        &self,
        module: &Module,
        isa: Isa,
        resources: Resources,
        other_jobs: Vec<Job>,
    ) -> Result<Code> {
        let (Resources { workers, cache }, unit) = (resources, Unit::for_host(module, isa)?);
        let entry = cache.map(|cache| cache.entry(&(module, isa, unit.fingerprint())));
        if let Some(code) = entry.as_ref().and_then(|entry| link(&entry.read()?).ok()) {
            tracing::info!("the code is in the disk cache");
            return run_jobs(workers.threads(), other_jobs).map(|()| code);
        }
        let compile = |(number, functions): (usize, Vec<usize>)| {
            if let Workers::InSteps(next_step) = workers {
                next_step()?;
            }
            let _span = tracing::debug_span!("llvm_module", functions = functions.len()).entered();
            unit.part(&functions, number == 0)
        };
        let groups = partition(module, workers).into_iter().enumerate().collect();
        let objects = map_with_jobs(groups, compile, other_jobs, workers.threads())?;
        let code = link(&objects)?;
        if let Some(entry) = entry {
            entry.write(&objects);
        }
        Ok(code)
    }

    fn object(&self, plan: &ObjectPlan, _threads: usize) -> Result<Vec<u8>> {
        Unit::for_object(plan)?.object()
    }

    fn ir_name(&self) -> &'static str {
        "llvm"
    }

    fn ir(&self, module: &Module, isa: Isa) -> Result<String> {
        Unit::for_host(module, isa)?.optimized_text()
    }

    fn assembly(&self, module: &Module, isa: Isa) -> Result<String> {
        Unit::for_host(module, isa)?.assembly()
    }
}

fn link(objects: &[Vec<u8>]) -> Result<Code> {
    let _span = tracing::info_span!("link").entered();
    load_objects(&Vec::from_iter(objects.iter().map(Vec::as_slice)), &resolve_external)
}

/// Splits the functions into modules for LLVM. Each costs a few milliseconds to set up, and a few
/// for each thread even out what sizes fail to predict.
fn partition(module: &Module, workers: Workers) -> Vec<Vec<usize>> {
    let functions = largest_first(module);
    let statements: usize = functions.iter().map(|&(_, size)| size).sum();
    let most = match workers {
        Workers::Pool(..=1) => 1,
        Workers::Pool(threads) => (4 * threads).min(functions.len()),
        Workers::InSteps(_) => functions.len(),
    };
    let mut groups = vec![(0, Vec::new()); (statements / PARALLEL_STATEMENTS).min(most).max(1)];
    for (position, size) in functions {
        if let Some((load, group)) = groups.iter_mut().min_by_key(|(load, _)| *load) {
            *load += size;
            group.push(position);
        }
    }
    groups.into_iter().map(|(_, group)| group).collect()
}
