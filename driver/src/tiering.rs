//! The result of compiling, whose code a background thread may replace with faster code.
//!
//! The two tiers are whole programs, since each is vectorized for its back end. They have one
//! signature and share their packed weights, so a caller just asks for the current one at each call.

use std::ops::Deref;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::thread;

use tensorkiln_ir::{Error, Graph, Result};
use tensorkiln_runtime::Executable;

use crate::{Backend, Options, jit, lower, lower_on};

/// LLVM recurses deeply.
const STACK_BYTES: usize = 8 << 20;

type Upgrade = OnceLock<Result<Executable>>;

/// A compiled graph. It dereferences to the best [`Executable`] that it has so far.
pub struct Compiled {
    first: Executable,
    backend: Backend,
    upgrade: Option<Arc<Upgrade>>,
}

impl Compiled {
    pub(crate) fn new(graph: &Graph, options: &Options) -> Result<Self> {
        let first = jit::load(lower(graph, options)?, options)?;
        if options.backend != Backend::Tiered {
            return Ok(Self { first, backend: options.backend, upgrade: None });
        }
        let upgrade = Arc::new(Upgrade::new());
        let (wanted, graph) = (Arc::downgrade(&upgrade), graph.clone());
        let options = Options { backend: Backend::Llvm, ..options.clone() };
        let builder =
            thread::Builder::new().name("tensorkiln-llvm".to_owned()).stack_size(STACK_BYTES);
        if let Err(cause) = builder.spawn(move || compile_in_background(&graph, &options, &wanted))
        {
            let _ = upgrade.set(Err(Error::new(format!("cannot start a thread: {cause}"))));
        }
        Ok(Self { first, backend: Backend::Cranelift, upgrade: Some(upgrade) })
    }

    /// The back end whose code a call now runs: never `Tiered`.
    pub fn backend(&self) -> Backend {
        self.upgraded().map_or(self.backend, |_| Backend::Llvm)
    }

    /// Waits until the code is final. If LLVM failed, Cranelift's code stays, and this says why.
    pub fn wait(&self) -> Result<()> {
        match self.upgrade.as_ref().map(|upgrade| upgrade.wait()) {
            Some(Err(error)) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    #[inline]
    fn upgraded(&self) -> Option<&Executable> {
        self.upgrade.as_ref()?.get()?.as_ref().ok()
    }
}

impl Deref for Compiled {
    type Target = Executable;

    #[inline]
    fn deref(&self) -> &Executable {
        self.upgraded().unwrap_or(&self.first)
    }
}

fn compile_in_background(graph: &Graph, options: &Options, wanted: &Weak<Upgrade>) {
    // One at a time and off the pool, so that calls keep their cores.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    if wanted.strong_count() == 0 {
        return;
    }
    let compile = || {
        let program = lower_on(1, graph, &options.target()?, &options.for_compiler())?;
        jit::load_on(1, program, options)
    };
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(compile));
    if let Some(upgrade) = wanted.upgrade() {
        let _ = upgrade
            .set(outcome.unwrap_or_else(|_| Err(Error::new("compiling with LLVM panicked"))));
    }
}
