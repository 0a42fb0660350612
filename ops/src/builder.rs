//! The graph under construction: nodes, guards and late sizes.

use rustc_hash::{FxHashMap, FxHashSet};
use tensorkiln_ir::graph::{Condition, Guard, HostCall, State};
use tensorkiln_ir::{
    Array, DType, Dim, Error, Graph, Node, Op, Origin, Result, Scalar, Symbol, TensorType, Value,
};

/// Builds a [`Graph`], adding the broadcasts and guards that its primitives leave to the caller.
///
/// Errors start with the current [origin](Builder::set_origin).
#[derive(Clone, Debug)]
pub struct Builder {
    pub(crate) graph: Graph,
    origin: Origin,
    known_nodes: FxHashMap<(Op, Vec<Value>), Value>,
    pub(crate) known_guards: FxHashSet<Condition>,
    /// The size that each scalar has defined, with the node that defines it.
    known_sizes: FxHashMap<(Value, Option<Dim>), Value>,
    pub(crate) late_sizes: usize,
    pub(crate) is_literal: bool,
}

impl Default for Builder {
    fn default() -> Self {
        Self::new()
    }
}

impl Builder {
    /// A builder of an empty graph.
    pub fn new() -> Self {
        Self {
            graph: Graph::default(),
            origin: "graph".into(),
            known_nodes: FxHashMap::default(),
            known_guards: FxHashSet::default(),
            known_sizes: FxHashMap::default(),
            late_sizes: 0,
            is_literal: false,
        }
    }

    /// A builder that merges and folds nothing, so that a gradient can be taken with respect to
    /// any value. Copying its graph into another builder does both later.
    pub fn literal() -> Self {
        Self { is_literal: true, ..Self::new() }
    }

    /// Runs `build` as a [literal](Builder::literal) builder would.
    pub(crate) fn literally<T>(&mut self, build: impl FnOnce(&mut Self) -> T) -> T {
        let was_literal = std::mem::replace(&mut self.is_literal, true);
        let result = build(self);
        self.is_literal = was_literal;
        result
    }

    /// A new value that equals `x`, and has a gradient of its own.
    pub fn duplicate(&mut self, x: Value) -> Result<Value> {
        self.graph.push(Op::Reshape(self.shape(x)), &[x], &self.origin)
    }

    /// The graph so far.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Declares that a caller may point an input and an output at the same memory.
    pub fn state(&mut self, state: State) {
        self.graph.states.push(state);
    }

    /// The finished graph. It may hold nodes that nothing reads.
    pub fn finish(self) -> Graph {
        self.graph
    }

    /// Where the next nodes come from.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// Sets where the next nodes come from, and returns the earlier origin.
    pub fn set_origin(&mut self, origin: impl Into<Origin>) -> Origin {
        std::mem::replace(&mut self.origin, origin.into())
    }

    /// An error at the current origin.
    pub fn error(&self, message: impl std::fmt::Display) -> Error {
        Error::new(message).at(&self.origin)
    }

    /// The type of `x`.
    pub fn ty(&self, x: Value) -> &TensorType {
        &self.graph[x].ty
    }

    /// The element type of `x`.
    pub fn dtype(&self, x: Value) -> DType {
        self.graph.dtype(x)
    }

    /// A copy of the shape of `x`.
    pub fn shape(&self, x: Value) -> Vec<Dim> {
        self.graph.shape(x).to_vec()
    }

    /// The number of axes of `x`.
    pub fn rank(&self, x: Value) -> usize {
        self.ty(x).rank()
    }

    /// The size of one axis of `x`.
    pub fn size(&self, x: Value, axis: usize) -> Result<Dim> {
        let size = self.graph.shape(x).get(axis).cloned();
        size.ok_or_else(|| self.error(format!("{} has no axis {axis}", self.ty(x))))
    }

    /// An axis of `x`, where a negative one counts from the end.
    pub fn axis(&self, x: Value, axis: i64) -> Result<usize> {
        let rank = self.rank(x) as i64;
        match (-rank..rank).contains(&axis) {
            true => Ok(axis.rem_euclid(rank) as usize),
            false => Err(self.error(format!("{} has no axis {axis}", self.ty(x)))),
        }
    }

    /// Appends an input. Not for use inside a body.
    pub fn input(&mut self, name: &str, ty: TensorType) -> Result<Value> {
        self.graph.input(name, ty)
    }

    /// Appends an output.
    pub fn output(&mut self, name: &str, value: Value) {
        self.graph.output(name, value);
    }

    /// Adds a primitive as it is, with no broadcasting and no guard. Every node comes through here.
    pub fn push(&mut self, op: Op, operands: &[Value]) -> Result<Value> {
        let mergeable = is_mergeable(&op) && !self.is_literal;
        let key = (op, operands.to_vec());
        if mergeable && let Some(&value) = self.known_nodes.get(&key) {
            return Ok(value);
        }
        // Added on trial, so that the shortcuts below see only well-typed nodes.
        let trial = self.graph.push(key.0.clone(), operands, &self.origin)?;
        let ty = self.graph.split_off(trial.position()).remove(0).ty;
        if self.graph.is_identity(&key.0, operands) {
            return Ok(operands[0]);
        }
        if !self.is_literal
            && let Some(value) = self.fold(&key.0, operands, &ty)?
        {
            return Ok(value);
        }
        let value = self.graph.push(key.0.clone(), operands, &self.origin)?;
        if mergeable {
            self.known_nodes.insert(key, value);
        }
        Ok(value)
    }

    /// Removes and returns the nodes from position `start` on.
    pub(crate) fn split_off(&mut self, start: usize) -> Vec<Node> {
        let nodes = self.graph.split_off(start);
        for node in nodes.iter().filter(|node| is_mergeable(&node.op)) {
            self.known_nodes.remove(&(node.op.clone(), node.operands.clone()));
        }
        self.known_sizes.retain(|_, definition| definition.position() < start);
        nodes
    }

    /// Makes `condition` a guard, unless it is known to hold. It is an error if it cannot hold.
    pub fn require(&mut self, condition: Condition, message: impl std::fmt::Display) -> Result<()> {
        let origin = self.origin.clone();
        self.guard(condition, || format!("{origin}: {message}")).map_err(|_| self.error(message))
    }

    /// As [`Builder::require`], with a message that already names its origin.
    pub fn guard(&mut self, condition: Condition, message: impl FnOnce() -> String) -> Result<()> {
        match condition.decide() {
            Some(true) => {}
            Some(false) => return Err(Error::new(message())),
            None => {
                let condition = match condition {
                    Condition::Equal(a, b) if b < a => Condition::Equal(b, a),
                    other => other,
                };
                if self.known_guards.insert(condition.clone()) {
                    self.graph.guards.push(Guard { condition, message: message().into() });
                }
            }
        }
        Ok(())
    }

    /// Requires that no size of `shape` is negative.
    pub fn require_sizes(&mut self, shape: &[Dim]) -> Result<()> {
        shape.iter().try_for_each(|size| {
            let condition = Condition::AtMost(Dim::ZERO, size.clone());
            self.require(condition, format_args!("the size {size} is negative"))
        })
    }

    /// A late size that no other has the name of. Some node must go on to define it.
    pub fn late_symbol(&mut self, bound: Option<Dim>) -> Symbol {
        self.late_sizes += 1;
        Symbol::late(&format!("#{}", self.late_sizes), bound)
    }

    /// The size that an integer tensor of one element holds when the program runs. A value that
    /// is negative or above `bound` is a fault.
    pub fn define_size(&mut self, x: Value, bound: Option<Dim>) -> Result<Dim> {
        let x = self.reshape(x, &[])?;
        let x = self.as_indices(x)?;
        let key = (x, bound.and_then(|bound| bound.upper_bound()));
        let known = self.known_sizes.get(&key).map(|&definition| &self.graph[definition].op);
        if let Some(Op::DefineSize(symbol)) = known {
            return Ok(symbol.clone().into());
        }
        let symbol = self.late_symbol(key.1.clone());
        let definition = self.graph.push(Op::DefineSize(symbol.clone()), &[x], &self.origin)?;
        self.known_sizes.insert(key, definition);
        Ok(symbol.into())
    }

    /// A constant.
    pub fn constant(&mut self, array: Array) -> Result<Value> {
        self.push(Op::Constant(array), &[])
    }

    /// A constant of no axes: `value` converted to `dtype`.
    pub fn scalar(&mut self, dtype: DType, value: f64) -> Result<Value> {
        self.constant(Array::scalar(Scalar::from_f64(dtype, value)))
    }

    /// `value` in every element of `shape`.
    pub fn full(&mut self, value: Scalar, shape: &[Dim]) -> Result<Value> {
        let value = self.constant(Array::scalar(value))?;
        self.broadcast_to(value, shape)
    }

    /// 0 in every element of `shape`.
    pub fn zeros(&mut self, dtype: DType, shape: &[Dim]) -> Result<Value> {
        self.full(Scalar::from_i64(dtype, 0), shape)
    }

    /// `value` in every element of a tensor of the type of `x`.
    pub fn full_like(&mut self, x: Value, value: f64) -> Result<Value> {
        self.full(Scalar::from_f64(self.dtype(x), value), &self.shape(x))
    }

    /// An `i64` vector of sizes.
    pub fn sizes(&mut self, sizes: &[Dim]) -> Result<Value> {
        self.push(Op::Sizes(sizes.to_vec()), &[])
    }

    /// A size, as a `dtype` tensor of no axes.
    pub fn size_value(&mut self, size: &Dim, dtype: DType) -> Result<Value> {
        if let Some(size) = size.as_const() {
            return self.constant(Array::scalar(Scalar::from_i64(dtype, size)));
        }
        let vector = self.sizes(std::slice::from_ref(size))?;
        let scalar = self.reshape(vector, &[])?;
        self.cast(scalar, dtype)
    }

    /// The `i64` vector `0..size`.
    pub fn iota(&mut self, size: &Dim) -> Result<Value> {
        self.require_sizes(std::slice::from_ref(size))?;
        self.push(Op::Iota(size.clone()), &[])
    }

    /// The `i64` tensor of `shape` that holds each element's position along `axis`.
    pub fn iota_along(&mut self, shape: &[Dim], axis: usize) -> Result<Value> {
        let Some(size) = shape.get(axis) else {
            return Err(self.error(format!("the shape {shape:?} has no axis {axis}")));
        };
        let positions = self.iota(size)?;
        let positions = self.along_axis(positions, axis, shape.len())?;
        self.broadcast_to(positions, shape)
    }

    /// Calls an `EnvFunc`, and gives its results.
    pub fn call(&mut self, call: HostCall, operands: &[Value]) -> Result<Vec<Value>> {
        call.results.iter().try_for_each(|ty| self.require_sizes(&ty.shape))?;
        self.push_several(Op::Call(call.into()), operands)
    }

    /// Adds a node that has several results, and gives them. They follow it in the graph.
    pub fn push_several(&mut self, op: Op, operands: &[Value]) -> Result<Vec<Value>> {
        let count = op.results().map_or(0, |results| results.len());
        let node = self.push(op, operands)?;
        (0..count).map(|position| self.push(Op::Result(position), &[node])).collect()
    }
}

/// Bodies are left out because hashing them costs more than merging them could save.
fn is_mergeable(op: &Op) -> bool {
    match op {
        Op::Input(..) | Op::DefineSize(_) => false,
        op => op.bodies().is_empty() && !op.has_effect(),
    }
}

/// The number that [`Builder::late_symbol`] gave a size; 0 for any other.
pub(crate) fn late_number(symbol: &Symbol) -> usize {
    let number = symbol.name().strip_prefix('#').filter(|_| symbol.is_late());
    number.and_then(|number| number.parse().ok()).unwrap_or(0)
}
