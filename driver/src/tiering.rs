//! The result of compiling, whose code a background thread may replace with faster code.
//!
//! The two tiers are whole programs, since each is vectorized for its back end. They have one
//! signature and share their packed weights, so a caller just asks for the current one at each call.

use std::ops::Deref;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use tensorkiln_ir::{Error, ErrorKind, Graph, Result, ensure};
use tensorkiln_runtime::{Executable, Series, fork};

use crate::backend::Backend;
use crate::jit::compile_on;
use crate::options::Options;
use crate::workers::Workers;

/// LLVM recurses deeply.
const STACK_BYTES: usize = 8 << 20;

/// A compiled graph. It dereferences to the best [`Executable`] that it has so far.
pub struct Compiled {
    first: Executable,
    backend: Backend,
    upgrade: Option<Arc<Upgrade>>,
    /// The thread that makes the upgrade, and the process that it is in.
    thread: Option<(AssertUnwindSafe<JoinHandle<()>>, u32)>,
}

/// LLVM's code, and what it is made from.
struct Upgrade {
    graph: AssertUnwindSafe<Graph>,
    options: Options,
    series: Arc<Series>,
    is_abandoned: AtomicBool,
    result: OnceLock<Result<Executable>>,
}

/// Compiles `graph` for this processor.
pub fn compile(graph: &Graph, options: &Options) -> Result<Compiled> {
    compile_continuing(graph, options, Arc::default())
}

/// As [`compile`], for one of several programs that share a series of random numbers.
pub fn compile_continuing(
    graph: &Graph,
    options: &Options,
    series: Arc<Series>,
) -> Result<Compiled> {
    let first = compile_on(Workers::Pool(options.settings.threads), graph, options)?;
    let (first, (backend, later)) = (first.continuing(series.clone()), options.backend.tiers());
    let upgrade = later.map(|backend| {
        Arc::new(Upgrade {
            graph: AssertUnwindSafe(graph.clone()),
            options: Options { backend, ..options.clone() },
            series,
            is_abandoned: AtomicBool::new(false),
            result: OnceLock::new(),
        })
    });
    let thread = upgrade.as_ref().and_then(Upgrade::start);
    let thread = thread.map(|thread| (AssertUnwindSafe(thread), std::process::id()));
    Ok(Compiled { first, backend, upgrade, thread })
}

impl Compiled {
    /// The back end whose code a call now runs: never `Tiered`.
    pub fn backend(&self) -> Backend {
        self.upgraded().and(self.upgrade.as_ref()).map_or(self.backend, |it| it.options.backend)
    }

    /// Waits until the code is final. If LLVM failed, Cranelift's code stays, and this says why.
    pub fn wait(&self) -> Result<()> {
        let Some(upgrade) = &self.upgrade else { return Ok(()) };
        // A child of `fork` does not have the thread, so it starts one of its own.
        let is_forked = self.thread.as_ref().is_some_and(|(_, owner)| *owner != std::process::id());
        if is_forked && upgrade.result.get().is_none() {
            let _ = upgrade.start().map(JoinHandle::join);
        }
        upgrade.result.wait().as_ref().map(drop).map_err(Error::clone)
    }

    #[inline]
    fn upgraded(&self) -> Option<&Executable> {
        self.upgrade.as_ref()?.result.get()?.as_ref().ok()
    }
}

impl Drop for Compiled {
    fn drop(&mut self) {
        self.upgrade.iter().for_each(|upgrade| upgrade.is_abandoned.store(true, Ordering::Relaxed));
        match self.thread.take() {
            Some((thread, owner)) if owner == std::process::id() => _ = thread.0.join(),
            // Even detaching a thread of another process is undefined.
            inherited => std::mem::forget(inherited),
        }
    }
}

impl Deref for Compiled {
    type Target = Executable;

    #[inline]
    fn deref(&self) -> &Executable {
        self.upgraded().unwrap_or(&self.first)
    }
}

impl Upgrade {
    fn start(self: &Arc<Self>) -> Option<JoinHandle<()>> {
        fork::watch_forks();
        let builder =
            thread::Builder::new().name("tensorkiln-llvm".to_owned()).stack_size(STACK_BYTES);
        let upgrade = self.clone();
        // One step at a time and off the pool, so that calls keep their cores.
        let started = builder.spawn(move || {
            fork::in_steps(|| {
                let outcome = panic::catch_unwind(AssertUnwindSafe(|| upgrade.compile()));
                let panicked =
                    |_| Err(Error::of(ErrorKind::Internal, "compiling with LLVM panicked"));
                _ = upgrade.result.set(outcome.unwrap_or_else(panicked));
            })
        });
        if let Err(cause) = &started {
            _ = self.result.set(Err(Error::new(format!("cannot start a thread: {cause}"))));
        }
        started.ok()
    }

    fn compile(&self) -> Result<Executable> {
        let next_step = || {
            fork::next_step();
            ensure!(!self.is_abandoned.load(Ordering::Relaxed), "the function was dropped");
            Ok(())
        };
        next_step()?;
        let executable = compile_on(Workers::InSteps(&next_step), &self.graph, &self.options)?;
        Ok(executable.continuing(self.series.clone()))
    }
}
