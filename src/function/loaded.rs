//! Functions that are made from a graph.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use tensorkiln_ir::{self as ir, ensure};
use tensorkiln_runtime::{Executable, Timing};

use super::{CompiledFunction, Source, taken};
use crate::exclusive::lock;
use crate::recent::Recent;
use crate::tensor::native::{Native, inputs_of};
use crate::tensor::trace;
use crate::tensor::{apply_many, origin};
use crate::{
    Error, ErrorKind, Graph, Options, OutputBuffer, Port, Result, Tensor, TensorView, Variable,
};

pub(super) struct Loaded {
    /// With the state as it was at first.
    pub(super) graph: Graph,
    native: Arc<Native>,
    is_taken: AtomicBool,
    options: Options,
    /// The programs of calls that override defaults, by the names of those.
    overriding: Mutex<Recent<Vec<String>, Arc<Native>>>,
}

/// `graph` as code that uses `variables` for its state.
fn compile(graph: &Graph, variables: Vec<Variable>, options: &Options) -> Result<Arc<Native>> {
    let native = Native::new(graph.ir(), graph.functions().to_vec(), variables, options)?;
    Ok(Arc::new(Native { is_onnx: graph.is_onnx, ..native }))
}

impl Loaded {
    #[inline]
    pub(super) fn native(&self) -> Result<&Arc<Native>> {
        if self.is_taken.load(Ordering::Relaxed) { Err(taken()) } else { Ok(&self.native) }
    }

    fn call(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let (native, inputs) = (self.native()?, Vec::from_iter(inputs));
        if trace::is_active() {
            return self.inline(&inputs);
        }
        Ok(native.call(None, inputs_of(&inputs)?.into_iter(), None)?.into_vec())
    }

    /// The program in which the defaults called `names` are inputs. It is compiled on first use.
    fn overriding(&self, names: Vec<String>) -> Result<Arc<Native>> {
        let variables = &self.native()?.variables;
        if let Some(native) = lock(&self.overriding).get(&names) {
            return Ok(native.clone());
        }
        let native = compile(&self.graph.overriding(&names)?, variables.clone(), &self.options)?;
        lock(&self.overriding).insert(names, native.clone(), native.bytes);
        Ok(native)
    }

    /// Adds the graph to the function that is being captured.
    fn inline(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let Native { functions, variables, .. } = &*self.native;
        let taken = self.graph.inputs().len();
        ensure!(
            taken == inputs.len(),
            ArgumentMismatch,
            "the function has {taken} inputs, but got {}",
            inputs.len()
        );
        trace::with(|trace| functions.iter().try_for_each(|function| trace.bind(function)))?;
        let state: Vec<Tensor> = variables.iter().map(Variable::get).collect();
        let operands = [inputs, &Vec::from_iter(&state)].concat();
        let mut outputs = apply_many(origin("a graph's call"), &operands, |b, values| {
            b.inline(self.graph.ir(), values)
        })?;
        let state = outputs.split_off(outputs.len() - variables.len());
        variables.iter().zip(state).try_for_each(|(variable, value)| variable.try_set(value))?;
        Ok(outputs)
    }

    pub(super) fn arena_bytes(&self, inputs: &[&Tensor]) -> Result<usize> {
        self.native()?.arena_bytes(&inputs_of(inputs)?)
    }

    pub(super) fn graph(&self) -> Result<Graph> {
        Ok(self.graph.clone().with_state(self.native()?.state()?))
    }

    pub(super) fn take_graph(&self) -> Result<Graph> {
        let graph = self.graph()?;
        if self.is_taken.swap(true, Ordering::Relaxed) { Err(taken()) } else { Ok(graph) }
    }
}

/// The methods of a function that is made from a graph. For one that is made by `jit` they fail,
/// or list nothing: [`CompiledFunction::take_graph`] gives its graph.
///
/// ```
/// use tensorkiln::{CompiledFunction, OutputBuffer, Tensor, TensorView, jit};
/// let f = jit(|x: &Tensor| x.sum(1));
/// f.call(&Tensor::from([[0.0f32; 2]; 2]))?;
/// let f = CompiledFunction::from_graph(f.take_graph()?)?;
/// assert_eq!(f.inputs()[0].to_string(), "input: f32[2, 2]");
///
/// let input = TensorView::new(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2]);
/// assert_eq!(f.call_named(&[("input", input)])?[0].to_vec::<f32>()?, [3.0, 7.0]);
///
/// let mut sums = vec![0.0f32; f.output_shapes(&[input])?[0].iter().product()];
/// f.call_into(&[input], &mut [OutputBuffer::new(&mut sums)])?;
/// assert_eq!(sums, [3.0, 7.0]);
/// # Ok::<(), tensorkiln::Error>(())
/// ```
impl CompiledFunction {
    /// Compiles a graph. The function starts as Compiled and has no callable, so inputs that do not
    /// fit the graph are refused. It has a state of its own, which starts as the graph's.
    pub fn from_graph(graph: Graph) -> Result<Self> {
        Self::from_graph_with(graph, Options::new())
    }

    /// As [`CompiledFunction::from_graph`], with [`Options`].
    pub fn from_graph_with(graph: Graph, options: Options) -> Result<Self> {
        let graph = graph.with_sizes(&options.dims)?;
        let variables =
            graph.states().map(|(name, value)| Variable::new(name, value.clone())).collect();
        let options = options.with_new_series();
        let native = compile(&graph, variables, &options)?;
        let overriding = Mutex::new(Recent::new(options.max_capture_bytes));
        let loaded =
            Loaded { graph, native, is_taken: AtomicBool::new(false), options, overriding };
        Ok(Self(Source::Graph(Box::new(loaded), Loaded::call)))
    }

    #[inline]
    pub(super) fn loaded(&self) -> Result<&Loaded> {
        match &self.0 {
            Source::Graph(loaded, _) => Ok(loaded),
            Source::Callable(_) => {
                Err(Error::new("this needs a function that is made from a graph"))
            }
        }
    }

    /// The inputs, in the order that a call takes them.
    pub fn inputs(&self) -> &[Port] {
        self.loaded().map_or(&[], |loaded| loaded.graph.inputs())
    }

    /// The inputs that have a default: see [`Graph::defaults`].
    pub fn defaults(&self) -> &[Port] {
        self.loaded().map_or(&[], |loaded| loaded.graph.defaults())
    }

    /// The outputs, in the order that a call gives them.
    pub fn outputs(&self) -> &[Port] {
        self.loaded().map_or(&[], |loaded| loaded.graph.outputs())
    }

    /// The keys and values that the model carries.
    pub fn metadata(&self) -> &[(String, String)] {
        self.loaded().map_or(&[], |loaded| loaded.graph.metadata())
    }

    /// Calls the function on borrowed memory, without a copy.
    pub fn call_views(&self, inputs: &[TensorView<'_>]) -> Result<Vec<Tensor>> {
        Ok(self
            .loaded()?
            .native()?
            .call(None, inputs.iter().map(TensorView::input), None)?
            .into_vec())
    }

    /// As [`CompiledFunction::call_views`], with the inputs by name, in any order.
    ///
    /// It may also override [defaults](CompiledFunction::defaults). The first call with each set of
    /// those compiles a program for it.
    pub fn call_named(&self, inputs: &[(&str, TensorView<'_>)]) -> Result<Vec<Tensor>> {
        let loaded = self.loaded()?;
        let names = || loaded.graph.inputs().iter().chain(loaded.graph.defaults()).map(Port::name);
        for (position, (name, _)) in inputs.iter().enumerate() {
            ensure!(
                names().any(|own| own == *name),
                ArgumentMismatch,
                "there is no input {name:?}; the inputs are {:?}",
                Vec::from_iter(names())
            );
            ensure!(
                inputs[..position].iter().all(|(other, _)| other != name),
                ArgumentMismatch,
                "input {name:?} is given twice"
            );
        }
        let given = |name: &str| inputs.iter().find(|(own, _)| *own == name).map(|(_, view)| view);
        let defaults = loaded.graph.defaults().iter().map(Port::name);
        let overridden =
            Vec::from_iter(defaults.filter(|name| given(name).is_some()).map(str::to_owned));
        let other = (!overridden.is_empty()).then(|| loaded.overriding(overridden)).transpose()?;
        let native = other.as_ref().unwrap_or(loaded.native()?);
        let ports = &native.compiled.signature().inputs;
        let find = |(name, _): &(String, _)| {
            let missing =
                || Error::of(ErrorKind::ArgumentMismatch, format!("input {name:?} is missing"));
            given(name).map(TensorView::input).ok_or_else(missing)
        };
        let views = ports[..ports.len() - native.variables.len()].iter().map(find);
        Ok(native.call(None, views.collect::<Result<Vec<_>>>()?.into_iter(), None)?.into_vec())
    }

    /// Calls the function on borrowed memory, into buffers that the caller can reuse. After an
    /// error their contents mean nothing.
    #[inline]
    pub fn call_into(
        &self,
        inputs: &[TensorView<'_>],
        outputs: &mut [OutputBuffer<'_>],
    ) -> Result<()> {
        self.loaded()?.native()?.call_into(inputs.iter().map(TensorView::input), outputs)
    }

    /// The shape of each output for these inputs. It fails if one depends on their data.
    pub fn output_shapes(&self, inputs: &[TensorView<'_>]) -> Result<Vec<Vec<usize>>> {
        let native = self.loaded()?.native()?;
        let executable: &Executable = &native.compiled;
        let prepared = native.prepare(executable, None, inputs.iter().map(TensorView::input))?;
        let shape = |(position, (name, _)): (usize, &(String, ir::TensorType))| {
            let shape = prepared.output_shape(position).map(<[usize]>::to_vec);
            shape.ok_or_else(|| Error::new(format!("the shape of output {name:?} depends on data")))
        };
        native.outputs(executable).iter().enumerate().map(shape).collect()
    }

    /// The part of the function's state that is called `name`.
    pub fn variable(&self, name: &str) -> Result<Variable> {
        let loaded = self.loaded()?;
        loaded
            .native()?
            .variables
            .get(loaded.graph.state_position(name)?)
            .cloned()
            .ok_or_else(taken)
    }

    /// Sets the state back to what the graph had, and restarts any seeded series of random numbers.
    pub fn reset(&self) -> Result<()> {
        let loaded = self.loaded()?;
        let held = Variable::hold_all(&loaded.native()?.variables)?;
        loaded.native.compiled.series().restart();
        held.into_iter()
            .zip(loaded.graph.states())
            .for_each(|(mut own, (_, first))| *own = first.clone());
        Ok(())
    }

    pub(crate) fn executable(&self) -> Result<&Executable> {
        Ok(&self.loaded()?.native()?.compiled)
    }

    pub(crate) fn call_timed(&self, inputs: &[TensorView<'_>], times: &mut [Timing]) -> Result<()> {
        self.loaded()?
            .native()?
            .call(None, inputs.iter().map(TensorView::input), Some(times))
            .map(drop)
    }
}
