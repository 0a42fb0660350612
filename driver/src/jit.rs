//! From a program to an [`Executable`]: machine code and packed weights, made side by side.

use std::cmp::Reverse;
use std::sync::OnceLock;

use tensorkiln_codegen_cranelift as cranelift;
use tensorkiln_codegen_llvm as llvm;
use tensorkiln_ir::kernel::Module;
use tensorkiln_ir::{Isa, Program, Result, ensure};
use tensorkiln_runtime::{Code, Executable, LoadedObjects, host_supports, pool, resolve_external};

use crate::blobs::Blobs;
use crate::{Backend, Cache, Options};

/// One piece of work for the pool.
pub(crate) type Job<'a> = Box<dyn FnOnce() -> Result<()> + Send + 'a>;

/// The statements below which a module compiles sooner than a worker wakes.
const PARALLEL_STATEMENTS: usize = 400;

/// About the memory that a back end takes for each statement.
const BYTES_PER_STATEMENT: usize = 128;

pub(crate) fn run_jobs(threads: usize, jobs: Vec<Job>) -> Result<()> {
    pool::map(threads, jobs, |job| job()).into_iter().collect()
}

/// Where the work of loading a program runs.
#[derive(Clone, Copy)]
pub(crate) enum Workers<'a> {
    /// On at most so many threads of the pool.
    Pool(usize),
    /// On this thread, which calls the function before each small piece, and stops if it fails.
    InSteps(&'a (dyn Fn() -> Result<()> + Sync)),
}

impl Workers<'_> {
    fn threads(self) -> usize {
        if let Self::Pool(threads) = self { threads } else { 1 }
    }
}

/// Makes the code and the blobs of a program that [`lower`](crate::lower) gave for these options.
pub fn load(program: Program, options: &Options) -> Result<Executable> {
    load_on(Workers::Pool(options.settings.threads), program, options)
}

pub(crate) fn load_on(
    workers: Workers,
    mut program: Program,
    options: &Options,
) -> Result<Executable> {
    crate::aot::write_header(&mut program);
    let (isa, cache) = (options.target()?.cpu.isa, options.cache.as_ref());
    let mut blobs = Blobs::plan(&program.blobs, options.max_isa)?;
    let statements: usize = program.module.functions.iter().map(|function| function.size()).sum();
    crate::require_memory(statements * BYTES_PER_STATEMENT)?;
    let code = generate_beside(
        blobs.jobs(workers.threads())?,
        &program.module,
        isa,
        options.backend,
        cache,
        workers,
    )?;
    let blobs = blobs.finish();
    program.module = Module::default();
    Executable::new(program, code, blobs, options.settings)
}

/// Compiles a valid module into this process, on the calling thread.
pub fn generate(module: &Module, isa: Isa, backend: Backend) -> Result<Box<dyn Code>> {
    ensure!(host_supports(isa), "this processor cannot run {isa}");
    generate_beside(Vec::new(), module, isa, backend, None, Workers::Pool(1))
}

fn generate_beside(
    others: Vec<Job>,
    module: &Module,
    isa: Isa,
    backend: Backend,
    cache: Option<&Cache>,
    workers: Workers,
) -> Result<Box<dyn Code>> {
    let threads = workers.threads();
    if backend != Backend::Llvm {
        let unit = cranelift::Unit::for_host(module, isa)?.narrow(backend == Backend::Cranelift128);
        let compiled = compile_functions(&unit, module, others, threads)?;
        return Ok(Box::new(Jit(unit.link(&compiled, &resolve_external)?)));
    }
    let unit = llvm::Unit::for_host(module, isa)?;
    let link = |objects: &[Vec<u8>]| {
        LoadedObjects::load(
            &objects.iter().map(Vec::as_slice).collect::<Vec<_>>(),
            &resolve_external,
        )
    };
    let entry = cache.map(|cache| cache.entry(&(module, isa, unit.fingerprint())));
    if let Some(code) = entry.as_ref().and_then(|entry| link(&entry.read()?).ok()) {
        return run_jobs(threads, others).map(|()| Box::new(code) as _);
    }
    let shares = share_out(module, workers);
    let compile = |(number, share): (usize, &Vec<usize>)| {
        if let Workers::InSteps(next_step) = workers {
            next_step()?;
        }
        unit.part(share, number == 0)
    };
    let objects = map_beside(shares.iter().enumerate().collect(), compile, others, threads)?;
    let code = link(&objects)?;
    if let Some(entry) = entry {
        entry.write(&objects);
    }
    Ok(Box::new(code))
}

/// Every function of `module` through Cranelift, in the module's order.
pub(crate) fn compile_functions(
    unit: &cranelift::Unit,
    module: &Module,
    others: Vec<Job>,
    threads: usize,
) -> Result<Vec<cranelift::Compiled>> {
    let functions = largest_first(module);
    let statements: usize = functions.iter().map(|&(_, size)| size).sum();
    let threads = if statements < PARALLEL_STATEMENTS && others.len() < 2 { 1 } else { threads };
    let compile = |(position, _)| Ok((position, unit.compile(position)?));
    let mut compiled = map_beside(functions, compile, others, threads)?;
    compiled.sort_by_key(|&(position, _)| position);
    Ok(compiled.into_iter().map(|(_, code)| code).collect())
}

/// `work` of each item, while the same threads also do `others`.
fn map_beside<T: Send, R: Send + Sync>(
    items: Vec<T>,
    work: impl Fn(T) -> Result<R> + Sync,
    others: Vec<Job>,
    threads: usize,
) -> Result<Vec<R>> {
    let results: Vec<_> = items.iter().map(|_| OnceLock::new()).collect();
    let work = &work;
    let jobs = items.into_iter().zip(&results).map(|(item, result)| -> Job {
        Box::new(move || work(item).map(|value| drop(result.set(value))))
    });
    run_jobs(threads, jobs.chain(others.into_iter().map(|job| -> Job { job })).collect())?;
    Ok(results.into_iter().filter_map(OnceLock::into_inner).collect())
}

/// Each function's position and size.
fn largest_first(module: &Module) -> Vec<(usize, usize)> {
    let mut functions: Vec<_> = module.functions.iter().map(|f| f.size()).enumerate().collect();
    functions.sort_by_key(|&(_, size)| Reverse(size));
    functions
}

/// Splits the functions into modules for LLVM. Each costs a few milliseconds to set up, and a few
/// for each thread even out what sizes fail to predict.
fn share_out(module: &Module, workers: Workers) -> Vec<Vec<usize>> {
    let functions = largest_first(module);
    let statements: usize = functions.iter().map(|&(_, size)| size).sum();
    let most = match workers {
        Workers::Pool(..=1) => 1,
        Workers::Pool(threads) => (4 * threads).min(functions.len()),
        Workers::InSteps(_) => functions.len(),
    };
    let mut shares = vec![(0, Vec::new()); (statements / PARALLEL_STATEMENTS).min(most).max(1)];
    for (position, size) in functions {
        if let Some((load, share)) = shares.iter_mut().min_by_key(|(load, _)| *load) {
            *load += size;
            share.push(position);
        }
    }
    shares.into_iter().map(|(_, share)| share).collect()
}

struct Jit(cranelift::Jit);

impl Code for Jit {
    fn address(&self, name: &str) -> Option<*const u8> {
        self.0.address(name)
    }

    fn bytes(&self) -> usize {
        self.0.bytes()
    }
}
