//! The pool's protocol under loom, which tries the orders in which threads can see each other's
//! writes. `LOOM_MAX_PREEMPTIONS` widens the search.

#[path = "../src/pool/protocol.rs"]
mod protocol;

use std::cell::Cell;
use std::sync::Arc;

use loom::cell::UnsafeCell;
use protocol::Pool;

/// Stands for the module of that name beside the protocol.
mod system {
    use std::cell::{Cell, RefCell};
    use std::sync::Arc;
    use std::sync::atomic::Ordering;

    pub use loom::sync::atomic::AtomicBool;
    use loom::sync::{Condvar, Mutex};
    use loom::thread::{self, JoinHandle};

    // Loom runs a model's threads on one of the system's, so they all see these.
    thread_local! {
        static WORKERS: RefCell<Vec<JoinHandle<()>>> = const { RefCell::new(Vec::new()) };
        static BEDS: RefCell<Vec<Bed>> = const { RefCell::new(Vec::new()) };
        /// The number of a worker that the system refuses to start.
        pub static REFUSED: Cell<Option<usize>> = const { Cell::new(None) };
        /// Whether a load may give any old value that the memory model allows. That multiplies the
        /// cases so much that only small ones can have it. Orderings are checked either way.
        pub static STALE_LOADS: Cell<bool> = const { Cell::new(false) };
    }

    macro_rules! atomic {
        ($name:ident $(<$t:ident>)?, $value:ty) => {
            pub struct $name $(<$t>)? (loom::sync::atomic::$name $(<$t>)?);

            impl $(<$t>)? std::ops::Deref for $name $(<$t>)? {
                type Target = loom::sync::atomic::$name $(<$t>)?;

                fn deref(&self) -> &Self::Target {
                    &self.0
                }
            }

            impl $(<$t>)? From<$value> for $name $(<$t>)? {
                fn from(value: $value) -> Self {
                    Self(value.into())
                }
            }

            impl $(<$t>)? $name $(<$t>)? {
                pub fn load(&self, order: Ordering) -> $value {
                    if STALE_LOADS.get() {
                        return self.0.load(order);
                    }
                    // No value is ever this, and an exchange that fails reads the latest.
                    let never = !0_usize as $value;
                    self.0.compare_exchange(never, never, order, order).unwrap_err()
                }

                pub fn fetch_update(
                    &self,
                    set: Ordering,
                    fetch: Ordering,
                    mut update: impl FnMut($value) -> Option<$value>,
                ) -> Result<$value, $value> {
                    let mut found = self.load(fetch);
                    loop {
                        match self.0.compare_exchange(found, update(found).ok_or(found)?, set, fetch) {
                            Err(other) => found = other,
                            done => return done,
                        }
                    }
                }
            }
        };
    }

    atomic!(AtomicU64, u64);
    atomic!(AtomicPtr<T>, *mut T);

    impl<T> Default for AtomicPtr<T> {
        fn default() -> Self {
            std::ptr::null_mut::<T>().into()
        }
    }

    pub fn spawn(number: usize, serve: impl FnOnce() + Send + 'static) {
        if REFUSED.get() != Some(number) {
            let worker = thread::spawn(serve);
            WORKERS.with_borrow_mut(|workers| workers.push(worker));
        }
    }

    pub fn spin_briefly(_: impl Fn() -> bool) {}

    pub fn wait_until(ready: impl Fn() -> bool) {
        while !ready() {
            thread::yield_now();
        }
    }

    /// Whether its worker has been woken, and whether it has been dismissed.
    #[derive(Clone)]
    pub struct Bed(Arc<(Mutex<[bool; 2]>, Condvar)>);

    impl Default for Bed {
        fn default() -> Self {
            let bed = Self(Arc::default());
            BEDS.with_borrow_mut(|beds| beds.push(bed.clone()));
            bed
        }
    }

    impl Bed {
        pub fn claim(&self) {}

        pub fn sleep(&self) -> bool {
            let mut state = self.0.0.lock().unwrap();
            while *state == [false; 2] {
                state = self.0.1.wait(state).unwrap();
            }
            std::mem::take(&mut state[0])
        }

        pub fn wake(&self) {
            self.signal(0);
        }

        fn signal(&self, which: usize) {
            self.0.0.lock().unwrap()[which] = true;
            self.0.1.notify_one();
        }
    }

    pub fn dismiss_workers() {
        BEDS.take().iter().for_each(|bed| bed.signal(1));
        WORKERS.take().into_iter().for_each(|worker| worker.join().unwrap());
    }
}

/// Counters with no synchronization of their own, so that loom reports any race on one.
struct Counters(Vec<UnsafeCell<usize>>);

// SAFETY: loom checks each access.
unsafe impl Sync for Counters {}

impl Counters {
    fn new(count: usize) -> Self {
        Self((0..count).map(|_| UnsafeCell::new(0)).collect())
    }

    /// Gives the count before.
    fn raise(&self, at: usize) -> usize {
        // SAFETY: loom checks that no other access is concurrent.
        self.0[at].with_mut(|count| unsafe { count.replace(*count + 1) })
    }
}

/// Runs a job, and checks that each task ran once, that no seat had two threads at once, and that
/// the caller then sees what they wrote.
fn job(pool: &'static Pool, threads: usize, workers: usize, count: usize) {
    let (tasks, seats) = (Counters::new(count), Counters::new(threads));
    pool.run(&Cell::new(0), threads, workers, count as u64, &|seat, begin, end| {
        seats.raise(seat);
        (begin..end).for_each(|task| _ = tasks.raise(task as usize));
    });
    assert!((0..count).all(|task| tasks.raise(task) == 1));
    assert!((0..threads).map(|seat| seats.raise(seat)).sum::<usize>() > 0);
}

fn model(preemptions: usize, workers: usize, body: impl Fn(&'static Pool) + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(move || {
        let pool = Box::into_raw(Box::new(Pool::new(workers)));
        // SAFETY: it is freed only when the body is over and its workers have ended.
        body(unsafe { &*pool });
        system::dismiss_workers();
        // SAFETY: as above.
        drop(unsafe { Box::from_raw(pool) });
    });
}

#[test]
fn one_job_follows_another() {
    model(2, 1, |pool| [3, 2].into_iter().for_each(|count| job(pool, 2, 1, count)));
}

#[test]
fn stale_values_do_no_harm() {
    system::STALE_LOADS.set(true);
    model(1, 1, |pool| [3, 2].into_iter().for_each(|count| job(pool, 2, 1, count)));
}

#[test]
fn a_worker_recruits_another() {
    model(2, 3, |pool| job(pool, 4, 3, 4));
}

#[test]
fn the_seats_below_a_missing_worker_are_filled() {
    system::REFUSED.set(Some(1));
    model(2, 3, |pool| job(pool, 4, 3, 5));
}

#[test]
fn two_callers_share_a_worker() {
    model(2, 1, |pool| {
        let other = loom::thread::spawn(move || job(pool, 2, 1, 3));
        job(pool, 2, 1, 2);
        other.join().unwrap();
    });
}

#[test]
fn a_task_may_start_a_job() {
    model(2, 1, |pool| pool.run(&Cell::new(0), 2, 1, 2, &|_, _, _| job(pool, 2, 1, 2)));
}

/// The caller's task waits for the other, so a wake-up that was lost would hang it.
#[test]
fn a_sleeping_worker_is_woken() {
    model(2, 1, |pool| {
        job(pool, 2, 1, 2);
        let met = Arc::new((loom::sync::Mutex::new(false), loom::sync::Condvar::new()));
        pool.run(&Cell::new(0), 2, 1, 2, &|_, begin, _| {
            let mut has_met = met.0.lock().unwrap();
            *has_met |= begin == 1;
            met.1.notify_one();
            while !*has_met {
                has_met = met.1.wait(has_met).unwrap();
            }
        });
    });
}
