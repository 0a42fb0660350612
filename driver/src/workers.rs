//! The threads that generate code and pack weights.

use std::cmp::Reverse;
use std::sync::OnceLock;

use tensorkiln_ir::Result;
use tensorkiln_ir::kernel::Module;
use tensorkiln_runtime::pool;

/// One piece of work for the pool.
pub(crate) type Job<'a> = Box<dyn FnOnce() -> Result<()> + Send + 'a>;

/// The statements below which a module compiles sooner than a worker wakes.
pub(crate) const PARALLEL_STATEMENTS: usize = 400;

/// Where the work of loading a program runs.
#[derive(Clone, Copy)]
pub(crate) enum Workers<'a> {
    /// On at most so many threads of the pool.
    Pool(usize),
    /// On this thread, which calls the function before each small piece, and stops if it fails.
    InSteps(&'a (dyn Fn() -> Result<()> + Sync)),
}

impl Workers<'_> {
    pub(crate) fn threads(self) -> usize {
        if let Self::Pool(threads) = self { threads } else { 1 }
    }
}

pub(crate) fn run_jobs(threads: usize, jobs: Vec<Job>) -> Result<()> {
    pool::map(threads, jobs, |job| job()).into_iter().collect()
}

/// `work` of each item, while the same threads also do `other_jobs`.
pub(crate) fn map_with_jobs<T: Send, R: Send + Sync>(
    items: Vec<T>,
    work: impl Fn(T) -> Result<R> + Sync,
    other_jobs: Vec<Job>,
    threads: usize,
) -> Result<Vec<R>> {
    let results: Vec<_> = items.iter().map(|_| OnceLock::new()).collect();
    let work = &work;
    let jobs = items.into_iter().zip(&results).map(|(item, result)| -> Job {
        Box::new(move || work(item).map(|value| drop(result.set(value))))
    });
    run_jobs(threads, jobs.chain(other_jobs.into_iter().map(|job| -> Job { job })).collect())?;
    Ok(results.into_iter().filter_map(OnceLock::into_inner).collect())
}

/// Each function's position and size.
pub(crate) fn largest_first(module: &Module) -> Vec<(usize, usize)> {
    let mut functions: Vec<_> = module.functions.iter().map(|f| f.size()).enumerate().collect();
    functions.sort_by_key(|&(_, size)| Reverse(size));
    functions
}
