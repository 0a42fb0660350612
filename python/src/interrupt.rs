//! Stopping a call: by Ctrl-C, or by a Python `CancelToken`.
//!
//! Python runs a signal's handler only between its own instructions. So for the length of a call on
//! the main thread, SIGINT has a handler of ours, which cancels the call. The signal is then raised
//! again for its real handler. If that raises no exception, the call starts over, which is safe
//! because a cancelled call changes no state. A call that is known to be brief is just waited for.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;
use pyo3::{intern, pyfunction};
use tensorkiln::{CancelToken, CompiledFunction, ErrorKind, Result, Tensor, TensorView};

use crate::errors::{catching, exception};

thread_local!(static IS_MAIN: Cell<bool> = const { Cell::new(false) });

/// The token of the main thread's calls. None is ever freed, since a handler on another thread may
/// still hold it, so one serves until it is cancelled.
static MAIN_TOKEN: AtomicPtr<CancelToken> = AtomicPtr::new(std::ptr::null_mut());
static WAS_SIGNALLED: AtomicBool = AtomicBool::new(false);
/// What SIGINT did before a call that is running. It is locked only under the GIL.
static DISPLACED: Mutex<Option<system::Action>> = Mutex::new(None);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn main_token() -> Option<&'static CancelToken> {
    // SAFETY: it is null or leaked.
    unsafe { MAIN_TOKEN.load(Ordering::Acquire).as_ref() }
}

extern "C" fn on_signal(_: libc::c_int) {
    WAS_SIGNALLED.store(true, Ordering::SeqCst);
    if let Some(token) = main_token() {
        token.cancel();
    }
}

#[cfg(unix)]
mod system {
    pub type Action = libc::sigaction;

    pub fn install(handler: libc::sighandler_t) -> Action {
        // SAFETY: zeros are a valid `sigaction`, and the handler only stores to atomics.
        unsafe {
            let (mut ours, mut earlier): (Action, Action) = std::mem::zeroed();
            ours.sa_sigaction = handler;
            ours.sa_flags = libc::SA_ONSTACK | libc::SA_RESTART;
            libc::sigaction(libc::SIGINT, &ours, &mut earlier);
            earlier
        }
    }

    pub fn restore(earlier: Action) {
        // SAFETY: the system gave this action.
        unsafe { libc::sigaction(libc::SIGINT, &earlier, std::ptr::null_mut()) };
    }
}

#[cfg(not(unix))]
mod system {
    pub type Action = libc::sighandler_t;

    pub fn install(handler: libc::sighandler_t) -> Action {
        // SAFETY: the handler only stores to atomics, or is one that the system gave.
        unsafe { libc::signal(libc::SIGINT, handler) }
    }

    pub fn restore(earlier: Action) {
        install(earlier);
    }
}

/// Takes over SIGINT, and gives the token that it cancels.
fn intercept() -> &'static CancelToken {
    let token = main_token().filter(|token| !token.is_cancelled()).unwrap_or_else(|| {
        let fresh = Box::leak(Box::default());
        MAIN_TOKEN.store(fresh, Ordering::Release);
        fresh
    });
    *lock(&DISPLACED) = Some(system::install(on_signal as *const () as libc::sighandler_t));
    token
}

/// Gives SIGINT back, with any signal that came meanwhile.
fn release() {
    lock(&DISPLACED).take().into_iter().for_each(system::restore);
    if WAS_SIGNALLED.swap(false, Ordering::SeqCst) {
        // SAFETY: this only delivers a signal that the process was sent.
        unsafe { libc::raise(libc::SIGINT) };
    }
}

/// Says whether this is Python's main thread. A child of `fork` calls it too, since its parent's
/// main thread may have been in a call.
#[pyfunction]
pub fn note_main_thread(is_main: bool) {
    IS_MAIN.set(is_main);
    if is_main {
        lock(&DISPLACED).take().into_iter().for_each(system::restore);
    }
}

/// The state of a Python `CancelToken`.
#[pyclass(frozen, module = "tensorkiln._native")]
#[derive(Default)]
pub struct CancelFlag {
    is_set: AtomicBool,
    /// The calls that are under it now, by a number of their own. It is locked only under the GIL.
    calls: Mutex<Vec<(usize, CancelToken)>>,
}

#[pymethods]
impl CancelFlag {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn set(&self) {
        self.is_set.store(true, Ordering::Relaxed);
        lock(&self.calls).iter().for_each(|(_, token)| token.cancel());
    }

    fn is_set(&self) -> bool {
        self.is_set.load(Ordering::Relaxed)
    }
}

/// The context variable that holds a tuple of the flags which are in force.
#[pyfunction]
pub fn active_flags(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static VARIABLE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let make = || py.import("contextvars")?.call_method1("ContextVar", ("tensorkiln.cancel",));
    Ok(VARIABLE.get_or_try_init(py, || make().map(Bound::unbind))?.bind(py))
}

/// Runs `work` under `token` and without the GIL. Also tells whether a flag in force is set.
fn under_flags<T: Send>(
    py: Python<'_>,
    flags: &Bound<'_, PyTuple>,
    token: &CancelToken,
    work: impl FnOnce() -> Result<T> + Send,
) -> (Result<T>, bool) {
    let flags = Vec::from_iter(flags.iter().filter_map(|it| it.cast_into::<CancelFlag>().ok()));
    let number = std::ptr::from_ref(token).addr();
    let is_set = || flags.iter().any(|flag| flag.get().is_set());
    flags.iter().for_each(|flag| lock(&flag.get().calls).push((number, token.clone())));
    if is_set() {
        token.cancel();
    }
    let result = py.detach(|| token.scope(|| catching(work)));
    flags.iter().for_each(|flag| lock(&flag.get().calls).retain(|call| call.0 != number));
    (result, is_set())
}

/// The flags that are in force.
fn flags_in_force(py: Python<'_>) -> PyResult<Bound<'_, PyTuple>> {
    Ok(active_flags(py)?.call_method1(intern!(py, "get"), (PyTuple::empty(py),))?.cast_into()?)
}

/// Runs `work` without the GIL, until it ends or a token is cancelled. Signals wait.
pub fn cancellable<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    let (result, _) = under_flags(py, &flags_in_force(py)?, &CancelToken::new(), work);
    result.map_err(|error| exception(py, error))
}

/// Runs `work` without the GIL, until it ends, a signal's handler raises or a token is cancelled.
pub fn interruptible<T: Send>(
    py: Python<'_>,
    mut work: impl FnMut() -> Result<T> + Send,
) -> PyResult<T> {
    let flags = flags_in_force(py)?;
    loop {
        let (result, is_set) = if IS_MAIN.get() {
            py.check_signals()?;
            let outcome = under_flags(py, &flags, intercept(), &mut work);
            release();
            outcome
        } else {
            under_flags(py, &flags, &CancelToken::new(), &mut work)
        };
        match result {
            Err(error) if error.kind() == ErrorKind::Cancelled && !is_set => {}
            result => return result.map_err(|error| exception(py, error)),
        }
    }
}

/// What is known of a function's brief calls, to which taking SIGINT would add two system calls.
#[derive(Default)]
pub struct Brevity {
    /// The most elements that a brief call has had in its inputs, plus 1.
    limit: AtomicUsize,
    /// Whether shapes alone decide its work, as they do where it has a fixed sequence of actions.
    is_fixed: OnceLock<bool>,
}

impl Brevity {
    /// Above this, the system calls are lost in the work.
    const TIME: Duration = Duration::from_micros(500);

    /// As [`interruptible`], for `work` that calls `function` on `inputs`.
    pub fn call<T: Send>(
        &self,
        py: Python<'_>,
        function: &CompiledFunction,
        inputs: &[TensorView<'_>],
        work: impl FnMut() -> Result<T> + Send,
    ) -> PyResult<T> {
        // The other axes of an empty tensor may decide the work too.
        let count = |input: &TensorView<'_>| {
            input.shape().iter().fold(1, |all: usize, &size| all.saturating_mul(size.max(1)))
        };
        let elements = inputs.iter().map(count).fold(0, usize::saturating_add);
        if elements < self.limit.load(Ordering::Relaxed) {
            return cancellable(py, work);
        }
        let start = Instant::now();
        let result = interruptible(py, work)?;
        let has_sequence = || {
            let copies = inputs.iter().copied().map(Tensor::from_view);
            catching(|| function.sequence(&copies.collect::<Result<Vec<_>>>()?).map(drop)).is_ok()
        };
        if start.elapsed() < Self::TIME && *self.is_fixed.get_or_init(has_sequence) {
            self.limit.fetch_max(elements.saturating_add(1), Ordering::Relaxed);
        }
        Ok(result)
    }
}
