//! Capturing a function: while its callable runs, each operation on this thread joins one graph.
//!
//! The graph is literal, with nothing merged or folded, so that a gradient can be taken with
//! respect to any tensor. What comes from outside it is a leaf. `extract` makes real graphs of it.

mod bodies;
mod extract;
mod read;

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

pub(crate) use extract::Captured;
pub(crate) use read::size_reader;
use rustc_hash::FxHashMap;
use tensorkiln_ir::{self as ir, Op, Symbol, Value, ensure};
use tensorkiln_ops::{Builder, Sizes};

use crate::tensor::Binding;
use crate::tensor::native::Programs;
use crate::tensor::{Kind, Shape};
use crate::{Error, Result, Tensor, Variable};

thread_local!(static ACTIVE: RefCell<Option<Box<Trace>>> = const { RefCell::new(None) });

const ESCAPED: &str =
    "a traced tensor is used outside the `jit`, the branch, the loop or the thread that made it";

/// A value of the graph that is being captured.
pub(crate) struct Traced {
    /// The function or the body that it belongs to.
    scope: u64,
    value: Value,
    pub(crate) ty: ir::TensorType,
    shape: OnceLock<Shape>,
    data: OnceLock<Tensor>,
    /// For an argument of a nested call, the tensor that was passed.
    passed: OnceLock<Tensor>,
}

/// A tensor from outside the graph. Leaf `k` is the node `Op::Input(k)`.
struct Leaf {
    source: Source,
    data: Tensor,
    value: Value,
}

enum Source {
    Argument(String),
    Constant,
    /// A variable, and the value that it has been set to.
    Variable(Variable, Option<Tensor>),
}

/// The function, or a body that is open in it.
struct Scope {
    id: u64,
    /// The nodes and the guards that came before it.
    nodes: usize,
    guards: usize,
}

impl Scope {
    fn after(graph: &ir::Graph) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        Self { id, nodes: graph.nodes().len(), guards: graph.guards.len() }
    }
}

pub(crate) struct Trace {
    builder: Builder,
    scopes: Vec<Scope>,
    leaves: Vec<Leaf>,
    /// The leaf of each constant and each variable, by its identity.
    known_leaves: FxHashMap<usize, usize>,
    functions: Vec<Binding>,
    /// An error in something that has an effect, which no result need carry.
    error: Option<Error>,
    /// The value of each symbolic size in this call, as far as it is known.
    sizes: Sizes,
    /// The sizes that the callable has read as numbers.
    pinned: Vec<Symbol>,
    /// The arguments and the state of the nested calls that are running.
    given: Vec<Value>,
    reading: read::Reading,
    programs: Arc<Programs>,
}

/// Whether this thread is capturing a function.
#[inline]
pub(crate) fn is_active() -> bool {
    ACTIVE.try_with(|active| active.borrow().is_some()).unwrap_or(false)
}

/// Puts back the trace that it holds, also when a panic passes.
struct Restore(Option<Box<Trace>>);

impl Drop for Restore {
    fn drop(&mut self) {
        ACTIVE.set(self.0.take());
    }
}

/// Works on this thread's trace. Meanwhile there is none, so whatever `work` runs is not traced.
pub(crate) fn with<T>(work: impl FnOnce(&mut Trace) -> Result<T>) -> Result<T> {
    let mut taken = Restore(ACTIVE.take());
    work(taken.0.as_mut().ok_or_else(|| Error::new(ESCAPED))?)
}

/// Makes the call that is being captured fail.
pub(crate) fn fail(error: Error) {
    ACTIVE.with_borrow_mut(|active| {
        active.iter_mut().for_each(|trace| _ = trace.error.get_or_insert(error.clone()))
    });
}

impl Trace {
    pub(crate) fn new(programs: Arc<Programs>) -> Box<Self> {
        let builder = Builder::literal();
        Box::new(Self {
            scopes: vec![Scope::after(builder.graph())],
            builder,
            leaves: Vec::new(),
            known_leaves: FxHashMap::default(),
            functions: Vec::new(),
            error: None,
            sizes: Sizes::default(),
            pinned: Vec::new(),
            given: Vec::new(),
            reading: read::Reading::default(),
            programs,
        })
    }

    /// Runs `callable` with this as the thread's trace.
    pub(crate) fn run_active<T>(
        self: Box<Self>,
        callable: impl FnOnce() -> T,
    ) -> Result<(Box<Self>, T)> {
        let (trace, result) = self.run_around(callable);
        Ok((trace?, result))
    }

    /// As [`Trace::run_active`], giving the result even if the trace has failed.
    pub(crate) fn run_around<T>(
        self: Box<Self>,
        callable: impl FnOnce() -> T,
    ) -> (Result<Box<Self>>, T) {
        let _earlier = Restore(ACTIVE.replace(Some(self)));
        let result = callable();
        let trace = ACTIVE.take().ok_or_else(|| Error::new("the trace was lost"));
        (trace.and_then(|trace| trace.error.clone().map_or(Ok(trace), Err)), result)
    }

    /// The traced tensor that stands for an argument, whose axes may have named sizes.
    pub(crate) fn argument(
        &mut self,
        name: &str,
        data: &Tensor,
        ty: ir::TensorType,
    ) -> Result<Tensor> {
        for (size, &given) in ty.shape.iter().zip(data.shape()?) {
            let Some(symbol) = size.as_symbol() else { continue };
            let earlier = self.sizes.entry(symbol.clone()).or_insert(given.into());
            ensure!(
                *earlier == given as i64,
                ArgumentMismatch,
                "input {name:?} sets {symbol} to {given}, but it is {earlier} already"
            );
        }
        let leaf =
            self.add_leaf(Source::Argument(name.to_owned()), data.computed()?.clone(), ty)?;
        Ok(self.wrap(self.leaves[leaf].value))
    }

    /// The traced tensor that stands for an input of which only the type is known.
    pub(crate) fn placeholder(&mut self, name: &str, ty: ir::TensorType) -> Result<Tensor> {
        let data = Tensor::deferred_error(Error::new(format!("input {name:?} has no data yet")));
        let leaf = self.add_leaf(Source::Argument(name.to_owned()), data, ty)?;
        Ok(self.wrap(self.leaves[leaf].value))
    }

    fn add_leaf(&mut self, source: Source, data: Tensor, ty: ir::TensorType) -> Result<usize> {
        let value = self.builder.push(Op::Input(self.leaves.len(), ty), &[])?;
        self.leaves.push(Leaf { source, data, value });
        Ok(self.leaves.len() - 1)
    }

    fn wrap(&mut self, value: Value) -> Tensor {
        let (scope, ty) = (self.scopes[self.scopes.len() - 1].id, self.builder.ty(value).clone());
        let traced = Traced {
            scope,
            value,
            ty,
            shape: OnceLock::new(),
            data: OnceLock::new(),
            passed: OnceLock::new(),
        };
        let tensor = Tensor(Arc::new(Kind::Traced(Box::new(traced))));
        if self.scopes.len() == 1 {
            self.reading.watch(&tensor);
        }
        tensor
    }

    /// The value of a tensor. One that was not traced becomes a constant.
    fn value(&mut self, tensor: &Tensor) -> Result<Value> {
        if let Kind::Traced(traced) = &*tensor.0 {
            if self.scopes.iter().any(|scope| scope.id == traced.scope) {
                return Ok(traced.value);
            }
            ensure!(traced.data.get().is_some(), "{}: {ESCAPED}", self.builder.origin());
        }
        let data = tensor.computed()?;
        let leaf = match self.known_leaves.get(&data.identity()) {
            Some(&leaf) => leaf,
            None => self.add_leaf(Source::Constant, data.clone(), data.ir_type()?)?,
        };
        self.known_leaves.insert(data.identity(), leaf);
        Ok(self.leaves[leaf].value)
    }

    fn values(&mut self, tensors: &[&Tensor]) -> Result<Vec<Value>> {
        tensors.iter().map(|tensor| self.value(tensor)).collect()
    }

    /// Adds what `build` makes of the operands.
    pub(crate) fn apply(
        &mut self,
        origin: ir::Origin,
        operands: &[&Tensor],
        build: impl FnOnce(&mut Builder, &[Value]) -> ir::Result<Vec<Value>>,
    ) -> Result<Vec<Tensor>> {
        self.builder.set_origin(origin);
        let operands = self.values(operands)?;
        let start = self.builder.graph().nodes().len();
        let results = build(&mut self.builder, &operands)?;
        let own = |(position, &value): (usize, &Value)| {
            let is_shared = value.position() < start || results[..position].contains(&value);
            let value = if is_shared { self.builder.duplicate(value)? } else { value };
            Ok(self.wrap(value))
        };
        results.iter().enumerate().map(own).collect()
    }

    /// Notes an `EnvFunc` that the graph calls.
    pub(crate) fn bind(&mut self, function: &Binding) -> Result<()> {
        match self.functions.iter().find(|bound| bound.name() == function.name()) {
            Some(bound) => {
                ensure!(
                    bound.identity() == function.identity(),
                    "two different EnvFuncs are called {:?}",
                    function.name()
                );
            }
            None => self.functions.push(function.clone()),
        }
        Ok(())
    }

    fn variable_leaf(&mut self, variable: &Variable) -> Result<usize> {
        if let Some(&leaf) = self.known_leaves.get(&variable.identity()) {
            return Ok(leaf);
        }
        let data = variable.snapshot()?;
        let leaf =
            self.add_leaf(Source::Variable(variable.clone(), None), data.clone(), data.ir_type()?)?;
        self.known_leaves.insert(variable.identity(), leaf);
        Ok(leaf)
    }

    pub(crate) fn get(&mut self, variable: &Variable) -> Result<Tensor> {
        let leaf = self.variable_leaf(variable)?;
        match &self.leaves[leaf].source {
            Source::Variable(_, Some(current)) => Ok(current.clone()),
            _ => Ok(self.wrap(self.leaves[leaf].value)),
        }
    }

    pub(crate) fn set(
        &mut self,
        variable: &Variable,
        value: &Tensor,
        origin: ir::Origin,
    ) -> Result<()> {
        ensure!(
            self.scopes.len() == 1,
            "{origin}: a variable cannot be set inside a branch or a loop; yield the value, and set it after"
        );
        let leaf = self.variable_leaf(variable)?;
        let ty = self.leaves[leaf].data.ir_type()?;
        let current = self.apply(origin, &[value], |b, values| {
            let given = b.ty(values[0]);
            let clash = given.shape.iter().zip(&ty.shape).any(|(a, b)| a.differs_from(b));
            if clash || (given.dtype, given.rank()) != (ty.dtype, ty.rank()) {
                return Err(b.error(format!("it is {ty}, not {given}")));
            }
            Ok(vec![b.coerce(values[0], &ty.shape)?])
        })?;
        self.leaves[leaf].source = Source::Variable(variable.clone(), current.into_iter().next());
        Ok(())
    }
}
