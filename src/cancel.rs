//! Stopping a running call from another thread.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

thread_local!(static CURRENT: RefCell<Option<CancelToken>> = const { RefCell::new(None) });

/// Lets one thread stop the calls that another is making. Clones are the same token.
///
/// A call looks at the token when it starts, between kernels, every few milliseconds inside a long
/// kernel that threads could share, and each time that a loop goes round. A cancelled call fails,
/// and leaves the state as it was.
///
/// ```
/// use tensorkiln::{CancelToken, Tensor, jit, while_loop};
/// let endless = jit(|x: &Tensor| while_loop(x, |x| x.eq(x), |x| x + 1));
/// let token = CancelToken::new();
/// let remote = token.clone();
/// std::thread::spawn(move || remote.cancel());
/// let error = token.scope(|| endless.call(&Tensor::scalar(0i32))).unwrap_err();
/// assert!(error.to_string().contains("cancel"));
/// ```
#[derive(Clone, Debug, Default)]
pub struct CancelToken(Arc<AtomicI32>);

impl CancelToken {
    /// A token that has not been cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes the calls under this token fail, from now on.
    pub fn cancel(&self) {
        self.0.store(1, Ordering::Relaxed);
    }

    /// Whether [`CancelToken::cancel`] has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed) != 0
    }

    /// Runs `work`. The calls that it makes on this thread are under this token.
    pub fn scope<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<CancelToken>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0.take());
            }
        }
        let _restore = Restore(CURRENT.replace(Some(self.clone())));
        work()
    }

    #[inline]
    pub(crate) fn current() -> Option<Self> {
        CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
    }

    #[inline]
    pub(crate) fn flag(&self) -> &AtomicI32 {
        &self.0
    }
}
