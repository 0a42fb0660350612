//! The process's one pool of threads. [`protocol`] says how a job is shared.

mod cores;
mod protocol;
mod system;

use std::cell::Cell;
use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Mutex, PoisonError};

use tensorkiln_ir::abi::Task;

use self::protocol::Pool;
use crate::denormals::DenormalMode;

/// The most threads that work on one job.
pub const MAX_THREADS: usize = 256;

static POOL: AtomicPtr<Pool> = AtomicPtr::new(ptr::null_mut());
/// 0 until they are counted.
static CORES: AtomicUsize = AtomicUsize::new(0);

/// The threads to use when the user names no number: one for each fast core that the process may use.
pub fn default_threads() -> usize {
    if CORES.load(Relaxed) == 0 {
        forget_after_fork();
        CORES.store(cores::count().clamp(1, MAX_THREADS), Relaxed);
    }
    CORES.load(Relaxed)
}

/// Runs `task` over ranges that cover `0..count`, on at most `threads` threads.
///
/// # Safety
/// `task` must be safe to call with `data`, from several threads at once, for any worker below
/// `threads` and any part of the range.
pub(crate) unsafe fn parallel_for(threads: usize, task: Task, data: *mut c_void, count: i64) {
    thread_local!(static PLACE: Cell<u32> = const { Cell::new(0) });
    let threads = threads.min(MAX_THREADS);
    if threads.min(count.max(0) as usize) <= 1 {
        if count > 0 {
            // SAFETY: the caller vouches for the task.
            unsafe { task(data, 0, 0, count) };
        }
        return;
    }
    let (data, flushes) = (data.expose_provenance(), DenormalMode::flushes());
    let work = |seat: usize, begin: u64, end: u64| {
        let (_mode, data) = (DenormalMode::set(flushes), ptr::with_exposed_provenance_mut(data));
        // SAFETY: the caller vouches for the task, and waits for the job.
        unsafe { task(data, seat as i64, begin as i64, end as i64) }
    };
    let workers = default_threads().max(threads) - 1;
    PLACE.with(|place| pool().run(place, threads, workers, count as u64, &work));
}

/// `work` of each item, on at most `threads` threads. Items start in order, so put large ones first.
pub fn map<T: Send, R: Send>(
    threads: usize,
    items: Vec<T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    unsafe extern "C" fn task(data: *mut c_void, _worker: i64, _begin: i64, _end: i64) {
        // SAFETY: `data` points at `drain` below, which outlives the job.
        unsafe { (*data.cast::<&(dyn Fn() + Sync)>())() }
    }
    let count = items.len();
    let slots: Vec<_> = items.into_iter().map(|item| Mutex::new((Some(item), None))).collect();
    let next = AtomicUsize::new(0);
    let mut drain: &(dyn Fn() + Sync) = &|| {
        while let Some(slot) = slots.get(next.fetch_add(1, Relaxed)) {
            let (item, result) = &mut *slot.lock().unwrap_or_else(PoisonError::into_inner);
            *result = item.take().map(|item| panic::catch_unwind(AssertUnwindSafe(|| work(item))));
        }
    };
    // SAFETY: `drain` is `Sync`, and lets no panic out.
    unsafe {
        parallel_for(threads, task, (&raw mut drain).cast(), count.min(threads.max(1)) as i64)
    };
    let results = slots.into_iter().filter_map(|slot| slot.into_inner().ok()?.1);
    results.map(|result| result.unwrap_or_else(|cause| panic::resume_unwind(cause))).collect()
}

fn pool() -> &'static Pool {
    let mut pool = POOL.load(Acquire);
    if pool.is_null() {
        forget_after_fork();
        let new = Box::into_raw(Box::new(Pool::new(MAX_THREADS - 1)));
        pool = POOL.compare_exchange(pool, new, AcqRel, Acquire).err().unwrap_or(new);
        if pool != new {
            // SAFETY: another thread won, so nothing else has seen this one.
            drop(unsafe { Box::from_raw(new) });
        }
    }
    // SAFETY: a pool that was published is never freed.
    unsafe { &*pool }
}

/// A child of `fork` has none of the workers, and is often given other cores, so it starts afresh.
fn forget_after_fork() {
    #[cfg(unix)]
    {
        use std::sync::atomic::AtomicBool;
        static REGISTERED: AtomicBool = AtomicBool::new(false);
        extern "C" fn forget() {
            POOL.store(ptr::null_mut(), Relaxed);
            CORES.store(0, Relaxed);
        }
        if !REGISTERED.swap(true, Relaxed) {
            // SAFETY: the handler only stores to atomics.
            unsafe { libc::pthread_atfork(None, None, Some(forget)) };
        }
    }
}
