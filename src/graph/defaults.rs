//! Inputs that have a default.
//!
//! A default is a constant of the graph, so that it folds and packs as any weight does. For a call
//! that overrides some, the graph is made again from its model, with those as inputs.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use super::{Graph, Port};
use crate::Result;

type Remake = dyn Fn(&[String]) -> Result<Graph> + Send + Sync;

#[derive(Clone, Default)]
pub(crate) struct Defaults(Option<Arc<Listed>>);

struct Listed {
    ports: Vec<Port>,
    remake: AssertUnwindSafe<Box<Remake>>,
}

impl Defaults {
    /// `remake` gives the graph in which the named ones of `ports` are inputs.
    pub(super) fn new(
        ports: Vec<Port>,
        remake: impl Fn(&[String]) -> Result<Graph> + Send + Sync + 'static,
    ) -> Self {
        let listed = Listed { ports, remake: AssertUnwindSafe(Box::new(remake)) };
        Self((!listed.ports.is_empty()).then(|| Arc::new(listed)))
    }

    /// The defaults of a graph that `change` has made of this one's.
    pub(super) fn then(
        &self,
        change: impl Fn(Graph) -> Result<Graph> + Send + Sync + 'static,
    ) -> Self {
        let Some(before) = self.0.clone() else { return Self::default() };
        Self::new(before.ports.clone(), move |names| change((before.remake.0)(names)?))
    }
}

impl Graph {
    /// The inputs of an ONNX model that have a default, and so are not among [`Graph::inputs`].
    ///
    /// [`call_named`](crate::CompiledFunction::call_named) may give any of them a value. A saved
    /// graph has only the defaults' values, as constants.
    pub fn defaults(&self) -> &[Port] {
        self.defaults.0.as_ref().map_or(&[], |defaults| &defaults.ports)
    }

    /// The same graph, with these of its defaults as inputs.
    pub(crate) fn overriding(&self, names: &[String]) -> Result<Self> {
        self.defaults
            .0
            .as_ref()
            .map_or_else(|| Ok(self.clone()), |defaults| (defaults.remake.0)(names))
    }
}
