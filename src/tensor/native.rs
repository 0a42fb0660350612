//! A graph as machine code, and running it on tensors, buffers and variables.

use std::sync::{Arc, Mutex};

use smallvec::SmallVec;
use tensorkiln_driver::{self as driver, Compiled};
use tensorkiln_ir::{self as ir, ensure};
use tensorkiln_runtime::{CallOptions, Executable, HostOutput, Input, Prepared, Timing, Workspace};

use crate::exclusive::lock;
use crate::recent::Recent;
use crate::tensor::{Binding, Data, Shape};
use crate::{CancelToken, Error, ErrorKind, Options, OutputBuffer, Result, Tensor, Variable};

/// What a node is taken to cost in memory. It only steers eviction.
const BYTES_PER_NODE: usize = 512;
/// Machine code is mapped by pages, and the sequence that it came from is kept: together, about
/// this many times its size.
const CODE_FACTOR: usize = 2;
const BYTES_PER_PROGRAM: usize = 16 << 10;

pub(crate) type Tensors = SmallVec<[Tensor; 4]>;

pub(crate) struct Native {
    pub(crate) compiled: Compiled,
    pub(crate) functions: Vec<Binding>,
    /// The graph's last inputs and outputs.
    pub(crate) variables: Vec<Variable>,
    pub(crate) state_types: Vec<(ir::DType, Shape)>,
    pub(crate) bytes: usize,
    /// Whether its graph could be loaded again with a size split.
    pub(crate) is_onnx: bool,
}

impl Native {
    pub(crate) fn new(
        graph: &ir::Graph,
        functions: Vec<Binding>,
        variables: Vec<Variable>,
        options: &Options,
    ) -> Result<Self> {
        let series = options.series.clone().unwrap_or_default();
        let compiled = driver::compile_continuing(graph, &options.for_driver()?, series)?;
        let state_type = |state: &ir::graph::State| {
            let ty = &graph[graph.inputs[state.input].value].ty;
            (ty.dtype, ty.fixed_shape().unwrap_or_default().into())
        };
        let bytes = BYTES_PER_PROGRAM
            + CODE_FACTOR * compiled.code_bytes()
            + compiled.params().len()
            + BYTES_PER_NODE * graph.nodes().len();
        Ok(Self {
            compiled,
            functions,
            variables,
            state_types: graph.states.iter().map(state_type).collect(),
            bytes,
            is_onnx: false,
        })
    }

    /// Checks the caller's inputs, to which the variables are added, and binds the sizes.
    #[inline]
    pub(crate) fn prepare<'a>(
        &'a self,
        executable: &'a Executable,
        workspace: Option<&'a mut Workspace>,
        inputs: impl ExactSizeIterator<Item = Input<'a>>,
    ) -> Result<Prepared<'a>> {
        let ports = &executable.signature().inputs;
        let ports = &ports[..ports.len() - self.state_types.len()];
        if inputs.len() != ports.len() {
            return Err(wrong_count("inputs", ports, inputs.len()));
        }
        let inputs = inputs
            .chain(self.state_types.iter().map(|(dtype, shape)| Input::in_place(*dtype, shape)));
        let prepared = match workspace {
            Some(workspace) => executable.prepare_in(workspace, inputs),
            None => executable.prepare(inputs),
        };
        prepared.map_err(|error| self.with_help(error))
    }

    #[cold]
    fn with_help(&self, error: ir::Error) -> Error {
        match error.conflicting_size() {
            Some(name) if self.is_onnx => Error::of(
                error.kind(),
                format!(
                    "{error}\n  help: if the model uses this name for sizes that may differ, load it with LoadOptions::split_dim({name:?})"
                ),
            ),
            _ => error.into(),
        }
    }

    /// The values of the program's sizes that `inputs` give. No arena is allocated for them.
    pub(crate) fn sizes(&self, inputs: &[Input]) -> Result<Vec<i64>> {
        let signature = self.compiled.signature();
        let ports = &signature.inputs[..signature.inputs.len() - self.state_types.len()];
        if inputs.len() != ports.len() {
            return Err(wrong_count("inputs", ports, inputs.len()));
        }
        let mut sizes = tensorkiln_ops::Sizes::default();
        for ((name, ty), input) in ports.iter().zip(inputs) {
            let mut fits = (ty.dtype, ty.rank()) == (input.dtype, input.shape.len());
            for (size, &given) in ty.shape.iter().zip(input.shape) {
                let bind = |symbol: &ir::Symbol| {
                    sizes.entry(symbol.clone()).or_insert(given.into()).clone()
                };
                fits &= size.as_symbol().map_or(size.clone(), bind) == given as i64;
            }
            ensure!(
                fits,
                ArgumentMismatch,
                "input {name:?} is {}{:?}, but must be {ty}",
                input.dtype,
                input.shape
            );
        }
        Ok(signature.sizes.iter().filter_map(|size| sizes.get(size)?.as_const()).collect())
    }

    pub(crate) fn arena_bytes(&self, inputs: &[Input]) -> Result<usize> {
        Ok(self.compiled.arena_bytes(&self.sizes(inputs)?, self.compiled.settings().threads)?)
    }

    /// The variables as they all are at one moment.
    pub(crate) fn state(&self) -> Result<Vec<Tensor>> {
        let held = Variable::hold_all(&self.variables)?;
        held.iter().map(|value| value.computed().cloned()).collect()
    }

    /// The outputs that a caller sees.
    #[inline]
    pub(crate) fn outputs<'a>(&self, executable: &'a Executable) -> &'a [(String, ir::TensorType)] {
        let ports = &executable.signature().outputs;
        &ports[..ports.len() - self.state_types.len()]
    }

    /// Runs into new tensors.
    #[inline]
    pub(crate) fn call<'a>(
        &'a self,
        workspace: Option<&'a mut Workspace>,
        inputs: impl ExactSizeIterator<Item = Input<'a>>,
        times: Option<&mut [Timing]>,
    ) -> Result<Tensors> {
        let executable: &Executable = &self.compiled;
        let prepared = self.prepare(executable, workspace, inputs)?;
        // Small outputs go straight into their tensors, which saves most of the allocations.
        let mut small = SmallVec::<[Option<Data>; 2]>::new();
        for (position, (_, ty)) in self.outputs(executable).iter().enumerate() {
            let shape =
                prepared.output_shape(position).filter(|shape| Data::is_small(ty.dtype, shape));
            small.push(shape.map(|shape| Data::zeroed(ty.dtype, shape)).transpose()?);
        }
        let buffers = small.iter_mut().map(|data| data.as_mut()?.bytes_mut());
        let mut large = self.run(executable, prepared, buffers, times)?.into_iter();
        let mut tensors = Tensors::new();
        for data in &mut small {
            tensors.push(match data.take() {
                Some(mut data) => {
                    data.normalize();
                    Tensor::from_data(data)
                }
                None => Tensor::from_array(
                    &large.next().ok_or_else(|| Error::new("an output is missing"))?,
                )?,
            });
        }
        Ok(tensors)
    }

    /// Runs into the caller's buffers.
    #[inline]
    pub(crate) fn call_into<'a>(
        &'a self,
        inputs: impl ExactSizeIterator<Item = Input<'a>>,
        outputs: &mut [OutputBuffer<'_>],
    ) -> Result<()> {
        let executable: &Executable = &self.compiled;
        self.check_buffers(executable, outputs)?;
        let prepared = self.prepare(executable, None, inputs)?;
        self.run(
            executable,
            prepared,
            outputs.iter_mut().map(|buffer| Some(&mut *buffer.bytes)),
            None,
        )
        .map(drop)
    }

    #[inline]
    fn check_buffers(&self, executable: &Executable, buffers: &[OutputBuffer<'_>]) -> Result<()> {
        let ports = self.outputs(executable);
        if ports.len() != buffers.len() {
            return Err(wrong_count("outputs", ports, buffers.len()));
        }
        for ((name, ty), buffer) in ports.iter().zip(buffers) {
            ensure!(
                ty.dtype == buffer.dtype.to_ir(),
                ArgumentMismatch,
                "output {name:?} is {ty}, but its buffer holds {}",
                buffer.dtype
            );
        }
        Ok(())
    }

    #[inline]
    fn run<'b>(
        &self,
        executable: &Executable,
        prepared: Prepared<'_>,
        buffers: impl Iterator<Item = Option<&'b mut [u8]>>,
        times: Option<&mut [Timing]>,
    ) -> Result<Vec<ir::Array>> {
        let host = |index: usize, inputs: &[Input], outputs: &mut [HostOutput]| {
            Ok(Binding::dispatch(
                &self.functions,
                &executable.metadata().host_calls[index],
                inputs,
                outputs,
            )?)
        };
        let token = CancelToken::current();
        let options = CallOptions {
            host: Some(&host),
            cancel: token.as_ref().map(CancelToken::flag),
            times: times.map(|times| &mut *times),
        };
        match self.variables.is_empty() {
            true => Ok(prepared.run_with(buffers, options)?),
            false => self.run_with_state(prepared, buffers.collect(), options),
        }
    }

    fn run_with_state(
        &self,
        prepared: Prepared<'_>,
        buffers: Vec<Option<&mut [u8]>>,
        options: CallOptions,
    ) -> Result<Vec<ir::Array>> {
        let mut held = Variable::hold_all(&self.variables)?;
        let mut buffers: Vec<Option<&mut [u8]>> = buffers;
        for ((value, variable), (dtype, shape)) in
            held.iter_mut().zip(&self.variables).zip(&self.state_types)
        {
            let data = value.data()?;
            ensure!(
                data.dtype == *dtype && data.shape == *shape,
                "variable {:?} is no longer {dtype}{shape:?}",
                variable.name()
            );
            buffers.push(Some(value.make_mut()?));
        }
        Ok(prepared.run_with(buffers, options)?)
    }
}

#[cold]
fn wrong_count(kind: &str, ports: &[(String, ir::TensorType)], given: usize) -> Error {
    let names: Vec<_> = ports.iter().map(|(name, _)| name).collect();
    let message = format!("the function has {} {kind}, {names:?}, but got {given}", names.len());
    Error::of(ErrorKind::ArgumentMismatch, message)
}

/// Borrows each tensor as an input, computing it if need be.
#[inline]
pub(crate) fn inputs_of<'a>(tensors: &[&'a Tensor]) -> Result<SmallVec<[Input<'a>; 4]>> {
    let mut inputs = SmallVec::new();
    for tensor in tensors {
        inputs.push(tensor.data()?.input());
    }
    Ok(inputs)
}

/// A graph, and the identity of each `EnvFunc` that it calls, since two may have one name.
type ProgramKey = (ir::Graph, Vec<usize>);

/// Programs that are cached by their graph: those of operations outside `jit`, and of Eager calls.
pub(crate) struct Programs {
    options: Options,
    recent: Mutex<Recent<ProgramKey, Arc<Native>>>,
}

impl Programs {
    pub(crate) fn new(options: Options) -> Self {
        Self { recent: Mutex::new(Recent::new(options.max_capture_bytes)), options }
    }

    pub(crate) fn run(
        &self,
        graph: ir::Graph,
        inputs: &[&Tensor],
        functions: &[Binding],
    ) -> Result<Vec<Tensor>> {
        let key = (graph, functions.iter().map(Binding::identity).collect());
        let found = lock(&self.recent).get(&key).cloned();
        let native = match found {
            Some(native) => native,
            None => {
                key.0
                    .verify()
                    .map_err(|error| error.at("a symbolic `Dim` is used outside its `jit`"))?;
                let native =
                    Arc::new(Native::new(&key.0, functions.to_vec(), Vec::new(), &self.options)?);
                lock(&self.recent).insert(key, native.clone(), native.bytes);
                native
            }
        };
        // A workspace of its own, so that no cached program keeps an arena.
        let (inputs, mut workspace) = (inputs_of(inputs)?, Workspace::default());
        Ok(native.call(Some(&mut workspace), inputs.iter().copied(), None)?.into_vec())
    }
}
