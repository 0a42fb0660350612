//! Making a graph from the types of its inputs, with no example data.

use std::sync::Arc;

use tensorkiln_ir::ensure;

use super::Graph;
use crate::tensor::native::Programs;
use crate::tensor::trace::{Captured, Trace};
use crate::{Options, Result, Tensor, TensorType};

impl Graph {
    /// The graph of what `callable` does to `inputs`, whose sizes may be named. Nothing is compiled.
    ///
    /// The outputs are called `output[0]` and so on. Unlike in [`jit`](crate::jit), the inputs have
    /// no data, so reading one, or a named size as a number, is an error.
    ///
    /// ```
    /// use tensorkiln::{DType, Dim, Graph, TensorType};
    /// let x = TensorType::new(DType::F32, (Dim::named("rows"), 3));
    /// let graph = Graph::trace(&[("x", x)], |inputs| Ok(vec![inputs[0].sum(1)]))?;
    /// assert_eq!(graph.outputs()[0].to_string(), "output[0]: f32[rows]");
    /// # Ok::<(), tensorkiln::Error>(())
    /// ```
    pub fn trace(
        inputs: &[(&str, TensorType)],
        callable: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Self> {
        let mut trace = Trace::new(Arc::new(Programs::new(Options::new())));
        let inputs = inputs.iter().map(|(name, ty)| trace.placeholder(name, ty.to_ir()?));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let (trace, outputs) = trace.run_active(|| callable(&inputs))?;
        let outputs = outputs?;
        let reason = trace.eager_reason();
        ensure!(reason.is_none(), "no graph can be traced: {}", reason.unwrap_or_default());
        let names = Vec::from_iter((0..outputs.len()).map(|at| format!("output[{at}]")));
        let Captured { graph, variables, functions, .. } =
            trace.capture(&Vec::from_iter(&outputs), &names)?;
        let state = variables.iter().map(|variable| variable.snapshot());
        Ok(Self::new(graph, state.collect::<Result<_>>()?, functions))
    }
}
