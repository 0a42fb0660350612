//! What the protocol needs of the operating system. Its test puts loom's models in their place.

use std::sync::OnceLock;
pub use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// How long a worker looks for the next job before it sleeps. It spans the serial kernels between
/// two parallel ones, after which a wake-up would cost some 50 µs.
const SPIN: Duration = Duration::from_micros(300);
/// Workers also compile, and LLVM recurses deeply.
const STACK_BYTES: usize = 8 << 20;

/// Starts a worker. If the system refuses, others do the work that it is offered.
pub fn spawn(number: usize, serve: impl FnOnce() + Send + 'static) {
    let builder = thread::Builder::new().name(format!("tensorkiln-{}", number + 1));
    let _ = builder.stack_size(STACK_BYTES).spawn(serve);
}

/// Spins until `ready` holds, or until it is time to sleep.
pub fn spin_briefly(ready: impl Fn() -> bool) {
    let mut start = None;
    for spins in (0..=u8::MAX).cycle() {
        if ready() || spins == u8::MAX && start.get_or_insert_with(Instant::now).elapsed() > SPIN {
            return;
        }
        std::hint::spin_loop();
    }
}

/// Waits for another thread that is at work.
pub fn wait_until(ready: impl Fn() -> bool) {
    let mut spins = 0_u32;
    while !ready() {
        spins = spins.saturating_add(1);
        // A worker that lost its core may need this one.
        match spins {
            ..2_000 => std::hint::spin_loop(),
            2_000..20_000 => thread::yield_now(),
            _ => thread::sleep(Duration::from_micros(50)),
        }
    }
}

/// Where one worker sleeps.
#[derive(Default)]
pub struct Bed(OnceLock<Thread>);

impl Bed {
    /// The worker calls this before anyone can think it asleep.
    pub fn claim(&self) {
        self.0.get_or_init(thread::current);
    }

    /// Returns after [`Bed::wake`], even an earlier one, or for no reason. Says whether the worker
    /// is still wanted, as a process's always are.
    pub fn sleep(&self) -> bool {
        thread::park();
        true
    }

    pub fn wake(&self) {
        self.0.get().into_iter().for_each(Thread::unpark);
    }
}
