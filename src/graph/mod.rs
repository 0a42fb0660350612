//! A model or a captured function, not yet compiled.

mod defaults;
mod load;
mod port;
mod saved;
mod trace;

use std::fmt;
use std::sync::Arc;

pub use load::{LoadOptions, ModelFile};
pub use port::{Label, Port};
use tensorkiln_ir::graph::State;
use tensorkiln_ir::{self as ir, ensure};
use tensorkiln_ops::Builder;

use crate::tensor::Binding;
use crate::{EnvFunc, Error, Result, Tensor};

/// A function from tensors to tensors, with its weights and its state. Cloning one shares them.
///
/// It is loaded from an ONNX file or a saved graph, or taken from a `jit` function.
/// [`CompiledFunction::from_graph`](crate::CompiledFunction::from_graph) makes it callable.
///
/// ```
/// use tensorkiln::{Graph, Tensor, jit};
/// let f = jit(|x: &Tensor| x.exp());
/// f.call(&Tensor::from([0.0f32; 3]))?;
/// let mut graph = f.take_graph()?;
/// graph.set_metadata("about", "three exponentials");
///
/// let graph = Graph::from_bytes(graph.to_bytes()?)?;
/// assert_eq!(graph.outputs()[0].to_string(), "output: f32[3]");
/// assert_eq!(graph.metadata()[0].1, "three exponentials");
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[derive(Clone)]
pub struct Graph {
    /// Its last inputs and outputs are the state, in one order.
    ir: Arc<ir::Graph>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    /// Plain data.
    state: Vec<Tensor>,
    functions: Vec<Binding>,
    defaults: defaults::Defaults,
    /// Whether it was loaded from an ONNX model, to which more [`LoadOptions`] apply.
    pub(crate) is_onnx: bool,
}

impl Graph {
    pub(crate) fn new(graph: ir::Graph, state: Vec<Tensor>, functions: Vec<Binding>) -> Self {
        let ports = |all: &[ir::graph::Port]| {
            let port = |port: &ir::graph::Port| Port::new(&port.name, &graph[port.value].ty);
            all[..all.len() - state.len()].iter().map(port).collect::<Vec<_>>()
        };
        let (mut inputs, mut outputs) = (ports(&graph.inputs), ports(&graph.outputs));
        Port::explain(graph.legend.as_ref(), &mut inputs, &mut outputs);
        Self {
            inputs,
            outputs,
            ir: Arc::new(graph),
            state,
            functions,
            defaults: defaults::Defaults::default(),
            is_onnx: false,
        }
    }

    /// Verifies a graph from outside, and binds the functions that are now registered under the
    /// names that it calls.
    pub(crate) fn bind(graph: ir::Graph, state: Vec<Tensor>) -> Result<Self> {
        graph.verify().map_err(|error| error.at("the graph is not valid"))?;
        let (mut functions, mut pending) = (Vec::<Binding>::new(), vec![&graph]);
        while let Some(graph) = pending.pop() {
            for node in graph.nodes() {
                pending.extend(node.op.bodies().iter().map(|body| &**body));
                if let ir::Op::Call(call) = &node.op
                    && functions.iter().all(|function| function.name() != call.name)
                {
                    functions.push(EnvFunc::get(&call.name)?.binding());
                }
            }
        }
        Ok(Self::new(graph, state, functions))
    }

    pub(crate) fn ir(&self) -> &ir::Graph {
        &self.ir
    }

    pub(crate) fn functions(&self) -> &[Binding] {
        &self.functions
    }

    /// The inputs, in the order that a call takes them. The state is not among them.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The outputs, in the order that a call gives them. The state is not among them.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// The keys and values that the model carries.
    pub fn metadata(&self) -> &[(String, String)] {
        &self.ir.metadata
    }

    /// Adds a key and its value, in the place of any earlier one.
    pub fn set_metadata(&mut self, key: &str, value: &str) {
        let metadata = &mut Arc::make_mut(&mut self.ir).metadata;
        metadata.retain(|(own, _)| own != key);
        metadata.push((key.to_owned(), value.to_owned()));
    }

    /// The name and the value of each part of the state.
    pub fn states(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.ir.inputs[self.inputs.len()..].iter().map(|port| &*port.name).zip(&self.state)
    }

    /// The value of the state called `name`.
    pub fn state(&self, name: &str) -> Result<Tensor> {
        Ok(self.state[self.state_position(name)?].clone())
    }

    pub(crate) fn state_position(&self, name: &str) -> Result<usize> {
        find("state", name, self.states().map(|(name, _)| name))
    }

    /// Makes state of an input and an output, as a streaming model needs: each call reads what the
    /// last one gave. Both leave the lists of ports. The state has the input's name, starts as
    /// `initial`, and fixes any named size in its shape.
    ///
    /// ```
    /// use tensorkiln::{CompiledFunction, Tensor, jit};
    /// let step = jit(|(x, total): &(Tensor, Tensor)| (total * 10, total + x));
    /// step.call(&(Tensor::scalar(0i32), Tensor::scalar(0i32)))?;
    /// let graph = step.take_graph()?.tie_state("1", "1", &Tensor::scalar(0i32))?;
    ///
    /// let f = CompiledFunction::from_graph(graph)?;
    /// f.call(&[Tensor::scalar(4i32)])?;
    /// assert_eq!(f.call(&[Tensor::scalar(1i32)])?[0].item::<i32>()?, 40);
    /// # Ok::<(), tensorkiln::Error>(())
    /// ```
    pub fn tie_state(self, input: &str, output: &str, initial: &Tensor) -> Result<Self> {
        let position = find("input", input, self.inputs.iter().map(Port::name))?;
        let source = find("output", output, self.outputs.iter().map(Port::name))?;
        let (initial, ty) = (initial.computed()?, initial.ir_type()?);
        let tied = (input.to_owned(), output.to_owned(), initial.clone());
        let defaults = self.defaults.then(move |graph| graph.tie_state(&tied.0, &tied.1, &tied.2));
        let graph = self.with_shape(position, initial)?;
        let mut inputs: Vec<usize> =
            (0..graph.ir.inputs.len()).filter(|&at| at != position).collect();
        let mut outputs: Vec<usize> =
            (0..graph.ir.outputs.len()).filter(|&at| at != source).collect();
        inputs.push(position);
        outputs.push(source);
        let state = graph.state.iter().chain([initial]).cloned().collect();
        let tied = graph.rearranged(&inputs, &[], &outputs, state).map_err(|error| {
            error.at(format_args!("output {output:?} cannot be the state {input:?}, {ty}"))
        })?;
        Ok(Self { defaults, is_onnx: graph.is_onnx, ..tied })
    }

    /// The same graph with other values of its state.
    pub(crate) fn with_state(self, state: Vec<Tensor>) -> Self {
        Self { state, ..self }
    }

    /// The graph with the named sizes of an input as `value` has them.
    fn with_shape(self, input: usize, value: &Tensor) -> Result<Self> {
        let (port, shape) = (self.inputs[input].clone(), value.shape()?);
        let named = port
            .shape()
            .iter()
            .zip(shape)
            .filter_map(|(size, &given)| Some((size.name()?.to_owned(), given)));
        let graph = self.with_sizes(&named.collect::<Vec<_>>())?;
        ensure!(
            graph.inputs[input].ty == value.ty()?,
            "input {:?} is {}, not {}",
            port.name,
            port.ty,
            value.ty()?
        );
        Ok(graph)
    }

    /// The graph with some of its named sizes fixed.
    pub(crate) fn with_sizes(self, sizes: &[(String, usize)]) -> Result<Self> {
        if sizes.is_empty() {
            return Ok(self);
        }
        let known = self.ir.input_sizes();
        sizes.iter().try_for_each(|(name, _)| {
            find("size", name, known.iter().map(ir::Symbol::name)).map(drop)
        })?;
        let graph = self.ir.specialize(&|symbol| {
            let given = sizes.iter().rfind(|(name, _)| name == symbol.name() && !symbol.is_late());
            given.map(|&(_, size)| size.into())
        })?;
        let sizes = sizes.to_vec();
        let defaults = self.defaults.then(move |graph| graph.with_sizes(&sizes));
        Ok(Self { defaults, is_onnx: self.is_onnx, ..Self::new(graph, self.state, self.functions) })
    }

    /// The graph with the inputs and the outputs at these positions, the last of which are `state`.
    /// Each other input is one of the `constants`.
    fn rearranged(
        &self,
        inputs: &[usize],
        constants: &[(usize, Tensor)],
        outputs: &[usize],
        state: Vec<Tensor>,
    ) -> Result<Self> {
        let (mut builder, mut operands) = (Builder::new(), Vec::new());
        for &position in inputs {
            let port = &self.ir.inputs[position];
            operands.push((position, builder.input(&port.name, self.ir[port.value].ty.clone())?));
        }
        for (position, value) in constants {
            operands.push((*position, builder.constant(value.to_array()?)?));
        }
        operands.sort_unstable();
        let results = builder
            .inline(&self.ir, &Vec::from_iter(operands.into_iter().map(|(_, value)| value)))?;
        let (own_inputs, own_outputs) = (inputs.len() - state.len(), outputs.len() - state.len());
        for (place, &position) in outputs.iter().enumerate() {
            let (name, mut value) = (&self.ir.outputs[position].name, results[position]);
            if let Some(part) = place.checked_sub(own_outputs) {
                let ty = state[part].ir_type()?;
                ensure!(builder.dtype(value) == ty.dtype, "it is {}", builder.ty(value));
                builder.set_origin(format!("output {name:?}"));
                value = builder.coerce(value, &ty.shape)?;
                builder.state(State {
                    input: own_inputs + part,
                    output: place,
                    append_only: false,
                });
            }
            builder.output(name, value);
        }
        let mut graph = builder.finish();
        (graph.metadata, graph.legend) = (self.ir.metadata.clone(), self.ir.legend.clone());
        Ok(Self::new(graph, state, self.functions.clone()))
    }
}

/// The position of `name`, or an error that lists the names.
fn find<'a>(kind: &str, name: &str, names: impl Iterator<Item = &'a str>) -> Result<usize> {
    let names: Vec<&str> = names.collect();
    let position = names.iter().position(|&own| own == name);
    position.ok_or_else(|| {
        Error::new(format!("there is no {kind} {name:?}; the {kind}s are {names:?}"))
    })
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let texts = |ports: &[Port]| Vec::from_iter(ports.iter().map(Port::to_string));
        (f.debug_struct("Graph")
            .field("inputs", &texts(&self.inputs))
            .field("outputs", &texts(&self.outputs)))
        .field("state", &Vec::from_iter(self.states().map(|(name, _)| name)))
        .finish_non_exhaustive()
    }
}

/// Every node, one on a line. The text is for people, and may change in any release.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ir.fmt(f)
    }
}
