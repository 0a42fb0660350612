//! What a graph needs of the functions that it calls by name. `EnvFunc` provides it.

use std::sync::Arc;

use tensorkiln_ir::graph::HostCall;
use tensorkiln_runtime::{HostOutput, Input};

use crate::{Error, Result};

pub(crate) trait Callback: Send + Sync {
    fn name(&self) -> &str;

    /// Runs one call from a graph.
    fn run(&self, call: &HostCall, inputs: &[Input], outputs: &mut [HostOutput]) -> Result<()>;
}

/// The function that a name meant when a graph was made. Two may have one name.
#[derive(Clone)]
pub(crate) struct Binding(pub(crate) Arc<dyn Callback>);

impl Binding {
    pub(crate) fn name(&self) -> &str {
        self.0.name()
    }

    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Runs `call` by the one of `bindings` that has its name.
    pub(crate) fn dispatch(
        bindings: &[Self],
        call: &HostCall,
        inputs: &[Input],
        outputs: &mut [HostOutput],
    ) -> Result<()> {
        let binding = bindings.iter().find(|binding| binding.name() == call.name);
        binding
            .ok_or_else(|| Error::new("the graph is not bound to it"))?
            .0
            .run(call, inputs, outputs)
    }
}
