//! The process's one pool of threads.
//!
//! The caller of a job works too, and never waits for a worker to wake: each worker has a
//! contiguous share of the range, and whoever runs out takes from the far end of another's. So a
//! task tends to stay on the core that has its data from the kernel before. A caller that finds the
//! pool in use works alone.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tensorkiln_ir::abi::Task;

use crate::denormals::DenormalMode;

/// The most threads that work on one job.
pub const MAX_THREADS: usize = 256;

/// How long a worker looks for the next job before it sleeps. It spans the serial kernels between
/// two parallel ones, after which a wake-up would cost some 50 µs.
const SPIN: Duration = Duration::from_micros(300);
/// A share is taken by halves, down to this fraction of it.
const FINEST_FRACTION: u64 = 16;
/// Workers also compile, and LLVM recurses deeply.
const STACK_BYTES: usize = 8 << 20;

// The fields of `Pool::state`: the workers inside the job, how many it wants, and its number.
const INSIDE: u64 = 0xffff;
const WANTED_SHIFT: u32 = 16;
const WANTED: u64 = 0xffff << WANTED_SHIFT;
const NUMBER_SHIFT: u32 = 32;

#[repr(align(128))]
#[derive(Default)]
struct OwnLine<T>(T);

#[derive(Clone, Copy)]
struct Job {
    task: Task,
    data: *mut c_void,
    count: i64,
    /// Shares count in units of this many tasks, so that a range fits one atomic.
    unit: i64,
    finest: u64,
    workers: usize,
    flush_denormals: bool,
}

struct Pool {
    busy: OwnLine<AtomicBool>,
    state: OwnLine<AtomicU64>,
    /// Written by the holder of `busy`, while no worker is inside or can enter.
    job: UnsafeCell<Option<Job>>,
    /// Used only by the holder of `busy`. Worker `k` is at `k - 1`.
    threads: UnsafeCell<Vec<Thread>>,
    /// What is left of each worker's share: its start in the low half, its end in the high.
    shares: Box<[OwnLine<AtomicU64>]>,
    asleep: Box<[AtomicBool]>,
}

// SAFETY: the two cells are guarded as their comments say.
unsafe impl Sync for Pool {}

static POOL: AtomicPtr<Pool> = AtomicPtr::new(ptr::null_mut());

/// The threads to use when the user names no number.
pub fn default_threads() -> usize {
    static THREADS: OnceLock<usize> = OnceLock::new();
    *THREADS.get_or_init(|| thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS))
}

/// Runs `task` over ranges that cover `0..count`, on at most `threads` threads.
///
/// # Safety
/// `task` must be safe to call with `data`, from several threads at once, for any worker below
/// `threads` and any part of the range.
pub(crate) unsafe fn parallel_for(threads: usize, task: Task, data: *mut c_void, count: i64) {
    let workers = threads.min(MAX_THREADS).min(count.max(0) as usize);
    let pool = (workers > 1).then(Pool::get).filter(|pool| !pool.busy.0.swap(true, Acquire));
    match pool {
        // SAFETY: this thread holds `busy`, and the caller vouches for the task.
        Some(pool) => unsafe { pool.run(workers, task, data, count) },
        // SAFETY: the caller vouches for the task.
        None if count > 0 => unsafe { task(data, 0, 0, count) },
        None => {}
    }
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

impl Pool {
    fn get() -> &'static Self {
        let mut pool = POOL.load(Acquire);
        if pool.is_null() {
            forget_after_fork();
            let new = Box::into_raw(Box::new(Self {
                busy: OwnLine::default(),
                state: OwnLine::default(),
                job: UnsafeCell::new(None),
                threads: UnsafeCell::default(),
                shares: (0..MAX_THREADS).map(|_| OwnLine::default()).collect(),
                asleep: (0..MAX_THREADS).map(|_| AtomicBool::new(false)).collect(),
            }));
            pool = POOL.compare_exchange(pool, new, AcqRel, Acquire).err().unwrap_or(new);
            if pool != new {
                // SAFETY: another thread won, so nothing else has seen this one.
                drop(unsafe { Box::from_raw(new) });
            }
        }
        // SAFETY: a pool that was published is never freed.
        unsafe { &*pool }
    }

    /// Runs a job, then gives up `busy`, which the caller must hold.
    unsafe fn run(&'static self, workers: usize, task: Task, data: *mut c_void, count: i64) {
        // SAFETY: this thread holds `busy`.
        let threads = unsafe { &mut *self.threads.get() };
        while threads.len() + 1 < workers {
            let worker = threads.len() + 1;
            let builder = thread::Builder::new().name(format!("tensorkiln-{worker}"));
            match builder.stack_size(STACK_BYTES).spawn(move || self.serve(worker)) {
                Ok(handle) => threads.push(handle.thread().clone()),
                // The others take the shares of workers that the system refused.
                Err(_) => break,
            }
        }
        let unit = (count >> 30) + 1;
        let (units, parts) = ((count as u64).div_ceil(unit as u64), workers as u64);
        for (share, worker) in self.shares.iter().zip(0..parts) {
            let bound = |worker: u64| (units * worker).div_ceil(parts);
            share.0.store(bound(worker) | bound(worker + 1) << 32, Relaxed);
        }
        let finest = (units / parts / FINEST_FRACTION).max(1);
        let flush_denormals = DenormalMode::flushes();
        let job = Job { task, data, count, unit, finest, workers, flush_denormals };
        // SAFETY: this thread holds `busy`, and the last job is closed and empty.
        unsafe { *self.job.get() = Some(job) };
        let number = (self.state.0.load(Relaxed) >> NUMBER_SHIFT) + 1;
        self.state.0.store(number << NUMBER_SHIFT | parts << WANTED_SHIFT, SeqCst);
        for (thread, asleep) in threads.iter().zip(&self.asleep[1..workers]) {
            if asleep.load(SeqCst) && asleep.swap(false, SeqCst) {
                thread.unpark();
            }
        }
        self.work(&job, 0);
        self.state.0.fetch_and(!WANTED, AcqRel);
        let mut spins = 0_u32;
        while self.state.0.load(Acquire) & INSIDE != 0 {
            spins = spins.saturating_add(1);
            // A worker that lost its core may need this one.
            match spins {
                ..2_000 => std::hint::spin_loop(),
                2_000..20_000 => thread::yield_now(),
                _ => thread::sleep(Duration::from_micros(50)),
            }
        }
        self.busy.0.store(false, Release);
    }

    fn work(&self, job: &Job, worker: usize) {
        for owner in (worker..job.workers).chain(0..worker) {
            while let Some((begin, end)) = take(&self.shares[owner].0, owner == worker, job.finest)
            {
                let (begin, end) = (begin as i64 * job.unit, (end as i64).saturating_mul(job.unit));
                // SAFETY: the job's caller vouches for the task, and waits while this is inside.
                unsafe { (job.task)(job.data, worker as i64, begin, end.min(job.count)) };
            }
        }
    }

    fn serve(&self, worker: usize) {
        let (mut done, mut idle_since) = (None, Instant::now());
        let wants = |state: u64, done| {
            (state & WANTED) >> WANTED_SHIFT > worker as u64 && Some(state >> NUMBER_SHIFT) != done
        };
        for spins in (0..=u8::MAX).cycle() {
            let state = self.state.0.load(Relaxed);
            if wants(state, done) {
                if self.state.0.compare_exchange_weak(state, state + 1, Acquire, Relaxed).is_ok() {
                    // SAFETY: the job does not change while a worker is inside it.
                    if let Some(job) = unsafe { *self.job.get() } {
                        let _mode = DenormalMode::set(job.flush_denormals);
                        self.work(&job, worker);
                    }
                    self.state.0.fetch_sub(1, Release);
                    (done, idle_since) = (Some(state >> NUMBER_SHIFT), Instant::now());
                }
            } else if spins == 0 && idle_since.elapsed() > SPIN {
                self.asleep[worker].store(true, SeqCst);
                if !wants(self.state.0.load(SeqCst), done) {
                    thread::park();
                }
                self.asleep[worker].store(false, SeqCst);
                idle_since = Instant::now();
            } else {
                std::hint::spin_loop();
            }
        }
    }
}

/// Takes half of what is left of a share, from its front or its back.
fn take(share: &AtomicU64, front: bool, finest: u64) -> Option<(u64, u64)> {
    let mut taken = None;
    let update = share.fetch_update(Relaxed, Relaxed, |range| {
        let (begin, end) = (range & 0xffff_ffff, range >> 32);
        let size = ((end - begin) / 2).max(finest).min(end - begin);
        taken = Some(if front { (begin, begin + size) } else { (end - size, end) });
        (size > 0).then(|| if front { range + size } else { range - (size << 32) })
    });
    update.ok().and(taken)
}

/// A child of `fork` has none of the workers, so it starts a pool of its own.
fn forget_after_fork() {
    #[cfg(unix)]
    {
        static REGISTERED: AtomicBool = AtomicBool::new(false);
        extern "C" fn forget() {
            POOL.store(ptr::null_mut(), Relaxed);
        }
        if !REGISTERED.swap(true, Relaxed) {
            // SAFETY: the handler only stores to an atomic.
            unsafe { libc::pthread_atfork(None, None, Some(forget)) };
        }
    }
}
