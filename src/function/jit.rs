//! Functions that are captured from a callable, once for each signature.

use std::sync::{Arc, Mutex, MutexGuard};

use smallvec::SmallVec;
use tensorkiln_ir::{self as ir, ensure};
use tensorkiln_runtime::{Input, Workspace};

use super::captures::{Capture, Captures, Signature};
use super::{CompiledFunction, Source, State, taken};
use crate::exclusive::{Exclusive, lock};
use crate::tensor::native::{Native, Programs, inputs_of};
use crate::tensor::trace::{self, Captured, Trace};
use crate::tree::{Description, Flattener, Key};
use crate::{Arguments, Error, Graph, Options, Parser, Result, Tensor, Tree, flatten};

/// Makes a function of tensors into native code.
///
/// The first call runs `callable` on traced tensors and compiles what it did. Later calls run only
/// that code, until the signature changes: the structure of the arguments, their leaves that are
/// no tensors, and each tensor's type and shape. Tensors that it closes over are constants.
///
/// ```
/// use tensorkiln::{Tensor, jit};
/// let distance = jit(|(a, b): &(Tensor, Tensor)| (a - b).square().sum_all().sqrt());
/// let points = (Tensor::from([3.0f32, 0.0]), Tensor::from([0.0f32, 4.0]));
/// assert_eq!(distance.call(&points)?.item::<f32>()?, 5.0);
/// # Ok::<(), tensorkiln::Error>(())
/// ```
pub fn jit<I: Arguments + ?Sized, O: Tree>(
    callable: impl Fn(&I) -> O + Send + Sync + 'static,
) -> CompiledFunction<I, O> {
    jit_with(callable, Options::new())
}

/// As [`jit`], with [`Options`].
pub fn jit_with<I: Arguments + ?Sized, O: Tree>(
    callable: impl Fn(&I) -> O + Send + Sync + 'static,
    options: Options,
) -> CompiledFunction<I, O> {
    try_jit_with(move |inputs| Ok(callable(inputs)), options)
}

/// As [`jit`], for a callable that may fail. Its error is the call's.
///
/// ```
/// use tensorkiln::{Tensor, try_jit};
/// let f = try_jit(|x: &Tensor| Ok(x * x.rank()?));
/// assert_eq!(f.call(&Tensor::from([[3i32]]))?.item::<i32>()?, 6);
/// # Ok::<(), tensorkiln::Error>(())
/// ```
pub fn try_jit<I: Arguments + ?Sized, O: Tree>(
    callable: impl Fn(&I) -> Result<O> + Send + Sync + 'static,
) -> CompiledFunction<I, O> {
    try_jit_with(callable, Options::new())
}

/// As [`try_jit`], with [`Options`].
pub fn try_jit_with<I: Arguments + ?Sized, O: Tree>(
    callable: impl Fn(&I) -> Result<O> + Send + Sync + 'static,
    options: Options,
) -> CompiledFunction<I, O> {
    let options = options.with_new_series();
    CompiledFunction(Source::Callable(Box::new(Jit {
        callable: Box::new(callable),
        captures: Mutex::new(Captures::new(options.max_capture_bytes)),
        turn: Exclusive::default(),
        programs: Arc::new(Programs::new(options.clone())),
        options,
    })))
}

type Callable<I, O> = dyn Fn(&I) -> Result<O> + Send + Sync;

pub(super) struct Jit<I: ?Sized, O> {
    callable: Box<Callable<I, O>>,
    options: Options,
    captures: Mutex<Captures<O>>,
    /// Held while capturing, so that threads that miss together compile once.
    turn: Exclusive<()>,
    programs: Arc<Programs>,
}

/// One call's arguments.
struct Flat<'a> {
    tensors: SmallVec<[&'a Tensor; 8]>,
    inputs: SmallVec<[Input<'a>; 4]>,
    /// The structure, and then each tensor's type and shape.
    exact: Key,
    structure_words: usize,
}

impl<'a> Flat<'a> {
    #[inline]
    fn of<I: Arguments + ?Sized>(arguments: &'a I) -> Result<Self> {
        let mut flattener = Flattener::new();
        arguments.flatten_arguments(&mut flattener);
        let Flattener { tensors, key: mut exact, .. } = flattener;
        let (inputs, structure_words) = (inputs_of(&tensors)?, exact.len());
        for input in &inputs {
            exact.push((input.shape.len() as u64) << 8 | input.dtype as u64);
            input.shape.iter().for_each(|&size| exact.push(size as u64));
        }
        exact.push(structure_words as u64);
        Ok(Self { tensors, inputs, exact, structure_words })
    }
}

/// What comes of a call that has no capture at hand.
enum Outcome<O> {
    Captured(Arc<Capture<O>>),
    Eager(Box<Trace>, O),
}

impl<I: Arguments + ?Sized, O: Tree> Jit<I, O> {
    #[inline]
    pub(super) fn call(&self, arguments: &I) -> Result<O> {
        if trace::is_active() {
            ensure!(self.captures().state != State::Taken, "{}", taken());
            return crate::transform::call_nested(arguments, &*self.callable);
        }
        let flat = Flat::of(arguments)?;
        let mut captures = self.captures();
        let Some(capture) = captures.find_exact(&flat.exact) else {
            drop(captures);
            return self.call_slowly(arguments, &flat);
        };
        let workspace = captures.workspaces.pop();
        drop(captures);
        self.run(&capture, workspace, &flat)
    }

    #[inline]
    fn run(
        &self,
        capture: &Capture<O>,
        workspace: Option<Box<Workspace>>,
        flat: &Flat,
    ) -> Result<O> {
        let mut workspace = workspace.unwrap_or_default();
        let results = capture.native.call(Some(&mut workspace), flat.inputs.iter().copied(), None);
        let mut captures = self.captures();
        let kept: usize = captures.workspaces.iter().map(|kept| kept.arena_bytes()).sum();
        if kept + workspace.arena_bytes() <= self.options.driver.settings.keep_arena_bytes {
            captures.workspaces.push(workspace);
        }
        drop(captures);
        Parser::over(results?, &flat.tensors).finish_with(&capture.template)
    }

    #[cold]
    fn call_slowly(&self, arguments: &I, flat: &Flat) -> Result<O> {
        loop {
            match self.capture(arguments, flat)? {
                Outcome::Captured(capture) => {
                    let workspace = self.captures().workspaces.pop();
                    return self.run(&capture, workspace, flat);
                }
                Outcome::Eager(trace, template) => {
                    if let Some(results) = trace.conclude(&flatten(&template))? {
                        return Parser::new(results, &flat.tensors).finish_with(&template);
                    }
                }
            }
        }
    }

    pub(super) fn arena_bytes(&self, arguments: &I) -> Result<usize> {
        let flat = Flat::of(arguments)?;
        let is_eager = self.captures().state == State::Eager;
        match if is_eager { None } else { Some(self.capture(arguments, &flat)?) } {
            Some(Outcome::Captured(capture)) => capture.native.arena_bytes(&flat.inputs),
            _ => Err(Error::new("an Eager function has no arena that is planned beforehand")),
        }
    }

    fn capture(&self, arguments: &I, flat: &Flat) -> Result<Outcome<O>> {
        let description = Description::of(arguments, "input");
        let given =
            flat.tensors.iter().map(|tensor| tensor.ir_type()).collect::<Result<Vec<_>>>()?;
        let structure = Key::from_slice(&flat.exact[..flat.structure_words]);
        let signature =
            Signature { structure, types: self.name_sizes(&description, given.clone())? };
        if let Some(capture) = self.captures().find(&flat.exact, &signature, &given) {
            return Ok(Outcome::Captured(capture));
        }
        // This thread has the turn already if an `EnvFunc` of the function calls the function.
        let state = self.captures().state;
        let _turn = (state != State::Eager).then(|| self.turn.hold());
        let mut captures = self.captures();
        ensure!(captures.state != State::Taken, "{}", taken());
        if let Some(capture) = captures.find(&flat.exact, &signature, &given) {
            return Ok(Outcome::Captured(capture));
        }
        drop(captures);

        let (mut trace, mut traced) = (Trace::new(self.programs.clone()), Vec::new());
        for ((name, tensor), ty) in
            description.tensors.iter().zip(&flat.tensors).zip(&signature.types)
        {
            traced.push(trace.argument(name, tensor, ty.clone())?);
        }
        let mut parser = Parser::new(traced, &flat.tensors);
        let traced = arguments.unflatten_arguments(&mut parser)?;
        parser.finish()?;
        let (trace, template) = trace.run_active(|| (self.callable)(&traced))?;
        let template = template?;
        let mut captures = self.captures();
        if let (Some(reason), State::Pending | State::Compiled) =
            (trace.eager_reason(), captures.state)
        {
            captures.retire(State::Eager);
            captures.eager_reason = Some(reason.to_owned());
        }
        if trace.eager_reason().is_some() || captures.state == State::Eager {
            return Ok(Outcome::Eager(trace, template));
        }
        drop(captures);

        let names = Description::of(&template, "output").tensors;
        let Captured { graph, variables, functions, pinned, own_bytes } =
            trace.capture(&flatten(&template), &names)?;
        let native = Native::new(&graph, functions, variables, &self.options)?;
        let (bytes, signature) =
            (native.bytes + own_bytes, Arc::new(signature.pinning(&pinned, &given)));
        let capture = Arc::new(Capture { native, graph, template, signature, description });
        self.captures().add(&flat.exact, capture.clone(), pinned, bytes);
        Ok(Outcome::Captured(capture))
    }

    /// `types`, with a name for each axis that the options declare symbolic.
    fn name_sizes(
        &self,
        description: &Description,
        mut types: Vec<ir::TensorType>,
    ) -> Result<Vec<ir::TensorType>> {
        for (path, axis, name) in &self.options.symbolic {
            let paths = &description.tensors;
            let Some(position) = paths.iter().position(|own| own == path) else {
                return Err(Error::new(format!(
                    "{path:?} is declared symbolic, but the tensors are {paths:?}"
                )));
            };
            let ty = &mut types[position];
            let place = if *axis < 0 { axis + ty.rank() as isize } else { *axis } as usize;
            ensure!(place < ty.rank(), "{path} is {ty}, which has no axis {axis} to be symbolic");
            ty.shape[place] = ir::Dim::named(name);
        }
        Ok(types)
    }
}

impl<I: ?Sized, O> Jit<I, O> {
    #[inline]
    pub(super) fn captures(&self) -> MutexGuard<'_, Captures<O>> {
        lock(&self.captures)
    }

    fn newest(&self) -> Result<Arc<Capture<O>>> {
        let captures = self.captures();
        captures.newest.clone().ok_or_else(|| match (captures.state, &captures.eager_reason) {
            (State::Taken, _) => taken(),
            (_, Some(reason)) => {
                Error::new(format!("the function is Eager, so it has no graph: {reason}"))
            }
            _ => Error::new("the function is Pending: call it once, so that it has a graph"),
        })
    }

    pub(super) fn graph(&self) -> Result<Graph> {
        let Capture { native, graph, .. } = &*self.newest()?;
        Ok(Graph::new(graph.clone(), native.state()?, native.functions.clone()))
    }

    pub(super) fn take_graph(&self) -> Result<Graph> {
        let graph = self.graph()?;
        let mut captures = self.captures();
        ensure!(captures.state != State::Taken, "{}", taken());
        captures.retire(State::Taken);
        Ok(graph)
    }

    pub(super) fn wait_for_final_code(&self) -> Result<()> {
        Ok(self.newest()?.native.compiled.wait()?)
    }
}
