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

pub(crate) fn run_jobs(threads: usize, jobs: Vec<Job>) -> Result<()> {
    pool::map(threads, jobs, |job| job()).into_iter().collect()
}

/// Makes the code and the blobs of a program that [`lower`](crate::lower) gave for these options.
pub fn load(program: Program, options: &Options) -> Result<Executable> {
    load_on(options.settings.threads, program, options)
}

pub(crate) fn load_on(
    threads: usize,
    mut program: Program,
    options: &Options,
) -> Result<Executable> {
    crate::aot::write_header(&mut program);
    let (isa, cache) = (options.target()?.cpu.isa, options.cache.as_ref());
    let mut blobs = Blobs::plan(&program.blobs, options.max_isa)?;
    let code = generate_beside(
        blobs.jobs(threads)?,
        &program.module,
        isa,
        options.backend,
        cache,
        threads,
    )?;
    let blobs = blobs.finish();
    program.module = Module::default();
    Executable::new(program, code, blobs, options.settings)
}

/// Compiles a valid module into this process, on the calling thread.
pub fn generate(module: &Module, isa: Isa, backend: Backend) -> Result<Box<dyn Code>> {
    ensure!(host_supports(isa), "this processor cannot run {isa}");
    generate_beside(Vec::new(), module, isa, backend, None, 1)
}

fn generate_beside(
    others: Vec<Job>,
    module: &Module,
    isa: Isa,
    backend: Backend,
    cache: Option<&Cache>,
    threads: usize,
) -> Result<Box<dyn Code>> {
    let resolve = |name: &str| resolve_external(isa, name);
    if backend != Backend::Llvm {
        let unit = cranelift::Unit::for_host(module, isa)?;
        let compiled = compile_functions(&unit, module, others, threads)?;
        return Ok(Box::new(Jit(unit.link(&compiled, &resolve)?)));
    }
    let unit = llvm::Unit::for_host(module, isa)?;
    let link = |objects: &[Vec<u8>]| {
        LoadedObjects::load(&objects.iter().map(Vec::as_slice).collect::<Vec<_>>(), &resolve)
    };
    let entry = cache.map(|cache| cache.entry(&(module, isa, unit.fingerprint())));
    if let Some(code) = entry.as_ref().and_then(|entry| link(&entry.read()?).ok()) {
        return run_jobs(threads, others).map(|()| Box::new(code) as _);
    }
    let shares = share_out(module, threads);
    let compile = |(number, share): (usize, &Vec<usize>)| unit.part(share, number == 0);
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
fn share_out(module: &Module, threads: usize) -> Vec<Vec<usize>> {
    let functions = largest_first(module);
    let statements: usize = functions.iter().map(|&(_, size)| size).sum();
    let most = if threads > 1 { (4 * threads).min(functions.len()) } else { 1 };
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
