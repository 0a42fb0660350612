//! The real-time path.

use std::fmt;
use std::sync::Arc;

use tensorkiln_ir::program::Place;
use tensorkiln_ir::{self as ir, ensure};
use tensorkiln_runtime::{Executable, FixedCall, Metadata};

use super::CompiledFunction;
use crate::tensor::native::Native;
use crate::{CancelToken, DType, Error, Graph, OutputBuffer, Result, TensorView};

/// Calls a function at fixed sizes, on the calling thread, into the caller's buffers.
///
/// A runner owns its arena and its state, and has touched all the memory that it uses. A call that
/// succeeds makes no allocation, takes no lock, and makes no system call, so it suits an audio
/// callback or a control loop. Making a runner, dropping it and an error do allocate.
///
/// ```
/// use tensorkiln::{CompiledFunction, OutputBuffer, Tensor, TensorView, Variable, jit};
/// let level = Variable::new("level", Tensor::from([0.0f32]));
/// let smooth = jit(move |x: &Tensor| {
///     level.set((level.get() + x) / 2);
///     level.get()
/// });
/// smooth.call(&Tensor::from([0.0f32]))?;
/// let mut runner = CompiledFunction::from_graph(smooth.take_graph()?)?.runner(&[])?;
///
/// let mut output = [0.0f32];
/// for expected in [4.0, 6.0, 7.0] {
///     runner.run(&[TensorView::new(&[8.0f32], &[1])], &mut [OutputBuffer::new(&mut output)])?;
///     assert_eq!(output, [expected]);
/// }
/// runner.reset();
/// assert_eq!(runner.state("level")?.bytes(), [0; 4]);
/// # Ok::<(), tensorkiln::Error>(())
/// ```
pub struct Runner {
    native: Arc<Native>,
    /// With the state that a reset goes back to.
    graph: Graph,
    call: FixedCall,
    token: Option<CancelToken>,
}

impl CompiledFunction {
    /// A runner for these values of the function's named sizes, with the graph's first state.
    ///
    /// It refuses a graph that calls an `EnvFunc`, or that has a size which depends on data and is
    /// unbounded or reaches an output. With tiering, it waits for the final code.
    pub fn runner(&self, sizes: &[(&str, usize)]) -> Result<Runner> {
        let loaded = self.loaded()?;
        let native = loaded.native()?.clone();
        // If LLVM failed, Cranelift's code is final, and as good for this.
        let _ = native.compiled.wait();
        let executable: &Executable = &native.compiled;
        refuse_unbounded(executable.metadata())?;
        let signature = executable.signature();
        let names = Vec::from_iter(signature.sizes.iter().map(ir::Symbol::name));
        for (name, _) in sizes {
            ensure!(names.contains(name), "there is no size {name:?}; the sizes are {names:?}");
        }
        let value = |name: &&str| {
            let given = sizes.iter().rfind(|(given, _)| given == name);
            let value = given.map(|&(_, value)| i64::try_from(value).unwrap_or(i64::MAX));
            value.ok_or_else(|| Error::new(format!("a runner needs a value for the size {name}")))
        };
        let values = names.iter().map(value).collect::<Result<Vec<_>>>()?;
        let (call, graph) = (FixedCall::new(executable, &values)?, loaded.graph.clone());
        graph.states().try_for_each(|(_, value)| value.data().map(drop))?;
        let mut runner = Runner { native, graph, call, token: None };
        runner.reset();
        Ok(runner)
    }
}

fn refuse_unbounded(metadata: &Metadata) -> Result<()> {
    if let Some(call) = metadata.host_calls.first() {
        return Err(Error::new(format!("a runner cannot call the EnvFunc {:?}", call.name)));
    }
    for (name, ty) in &metadata.signature.outputs {
        ensure!(
            !ty.shape.iter().any(ir::Dim::is_late),
            "a runner cannot give output {name:?}, whose size depends on data"
        );
    }
    if let Some((buffer, data)) = metadata
        .schedule
        .iter()
        .flat_map(|schedule| &schedule.buffers)
        .find(|(_, data)| matches!(data.place, Place::Allocated(_)))
    {
        let writer = metadata.calls().into_iter().find(|call| call.outputs.contains(&buffer));
        let origin =
            writer.and_then(|call| call.origins.last().cloned()).unwrap_or("a loop".into());
        ir::bail!("a runner cannot hold the {} of {origin}, whose size has no bound", data.ty);
    }
    Ok(())
}

impl Runner {
    /// Runs the function once. If it fails, the state is as it was.
    #[inline]
    pub fn run(
        &mut self,
        inputs: &[TensorView<'_>],
        outputs: &mut [OutputBuffer<'_>],
    ) -> Result<()> {
        let inputs = inputs.iter().map(TensorView::input);
        let outputs = outputs.iter_mut().map(|buffer| (buffer.dtype.to_ir(), &mut *buffer.bytes));
        let cancel = self.token.as_ref().map(CancelToken::flag);
        Ok(self.call.run(&self.native.compiled, inputs, outputs, cancel)?)
    }

    /// Sets the state back to what the graph had, and restarts any seeded series of random numbers.
    /// This is as fit for real time as a call.
    pub fn reset(&mut self) {
        self.call.restart_series();
        for (buffer, (_, first)) in self.call.state_mut().zip(self.graph.states()) {
            first.data().into_iter().for_each(|data| buffer.copy_from_slice(data.bytes()));
        }
    }

    /// The current value of the state called `name`.
    pub fn state(&self, name: &str) -> Result<TensorView<'_>> {
        let position = self.graph.state_position(name)?;
        let (dtype, shape) = &self.native.state_types[position];
        Ok(TensorView::from_bytes(DType::from_ir(*dtype), &self.call.state()[position], shape))
    }

    /// The shape of the output at `position`.
    pub fn output_shape(&self, position: usize) -> Option<&[usize]> {
        self.call.output_shape(position)
    }

    /// Puts the runner's calls under `token`. It does not look at [`CancelToken::scope`].
    pub fn set_cancel_token(&mut self, token: CancelToken) {
        self.token = Some(token);
    }
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner").field("graph", &self.graph).finish_non_exhaustive()
    }
}
