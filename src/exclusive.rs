//! A lock that refuses the thread that already holds it, where a `Mutex` would hang.
//!
//! That happens when an `EnvFunc` reaches for the state or the function whose call runs it.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

#[derive(Default)]
pub(crate) struct Exclusive<T> {
    value: Mutex<T>,
    holder: AtomicUsize,
}

pub(crate) struct Held<'a, T> {
    value: MutexGuard<'a, T>,
    holder: &'a AtomicUsize,
}

/// Locks a mutex whose contents a panic cannot leave half changed.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<T> Exclusive<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: Mutex::new(value), holder: AtomicUsize::new(0) }
    }

    /// Waits for other threads; `None` if this one holds the lock.
    pub(crate) fn hold(&self) -> Option<Held<'_, T>> {
        thread_local!(static THREAD: u8 = const { 0 });
        let thread = THREAD.with(|byte| std::ptr::from_ref(byte).addr());
        if self.holder.load(Ordering::Relaxed) == thread {
            return None;
        }
        let value = lock(&self.value);
        self.holder.store(thread, Ordering::Relaxed);
        Some(Held { value, holder: &self.holder })
    }
}

impl<T> Deref for Held<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Held<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for Held<'_, T> {
    fn drop(&mut self) {
        self.holder.store(0, Ordering::Relaxed);
    }
}
