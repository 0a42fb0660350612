//! Work in the background that a `fork` must not catch halfway.
//!
//! A child has only the thread that forked. Any lock that another thread held, ours or LLVM's, would
//! stay held there for ever. So such work goes in steps, and a `fork` waits for the end of a step.

use std::cell::RefCell;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Held by whoever is next, so that a thread that ends a step cannot take the turn straight back.
static QUEUE: Mutex<()> = Mutex::new(());
static TURN: Mutex<()> = Mutex::new(());

type Held = MutexGuard<'static, ()>;

thread_local!(static HELD: RefCell<Vec<Held>> = const { RefCell::new(Vec::new()) });

fn wait_for_turn() -> [Held; 2] {
    [&QUEUE, &TURN].map(|mutex| mutex.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Runs `work` as a step, or as several if it calls [`next_step`]. One step runs at a time.
pub fn in_steps<T>(work: impl FnOnce() -> T) -> T {
    struct End;
    impl Drop for End {
        fn drop(&mut self) {
            HELD.take();
        }
    }
    let _end = End;
    next_step();
    work()
}

/// Inside [`in_steps`], lets a waiting `fork` or another thread's step go first.
pub fn next_step() {
    HELD.take();
    let [_queue, turn] = wait_for_turn();
    HELD.set(vec![turn]);
}

/// Makes each `fork` wait for the step that is running. Call it before starting the thread.
pub fn watch_forks() {
    #[cfg(unix)]
    {
        static REGISTERED: std::sync::Once = std::sync::Once::new();
        extern "C" fn before() {
            let _ = HELD.try_with(|held| held.borrow_mut().extend(wait_for_turn()));
        }
        extern "C" fn after() {
            let _ = HELD.try_with(RefCell::take);
        }
        REGISTERED.call_once(|| {
            // SAFETY: the handlers only take and release two locks, on the thread that forks.
            unsafe { libc::pthread_atfork(Some(before), Some(after), Some(after)) };
        });
    }
}
