//! Branches and loops.
//!
//! A body is first built in the graph around it, where it can read any earlier value, and is then
//! split off into a closed graph. Its own values mean nothing after that.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tensorkiln_ir::graph::{Condition, Guard};
use tensorkiln_ir::{DType, Dim, Error, Graph, Node, Op, Result, Symbol, TensorType, Value};

use crate::Builder;
use crate::builder::late_number;

/// Where a body starts.
#[derive(Clone, Copy, Debug)]
pub struct Scope {
    nodes: usize,
    guards: usize,
    late_sizes: usize,
}

impl Scope {
    /// Whether `size` depends on a late size that was named since the body started.
    pub fn owns(&self, size: &Dim) -> bool {
        size.symbols().iter().any(|symbol| late_number(symbol) > self.late_sizes)
    }
}

/// The nodes and guards that were split off, still reading values of the graph around them.
#[derive(Debug)]
pub struct Body {
    start: usize,
    /// How many late sizes had been named before it began.
    late_sizes: usize,
    nodes: Vec<Node>,
    guards: Vec<Guard>,
    outputs: Vec<Value>,
    types: Vec<TensorType>,
    /// The outer value that stands for the node at each of some positions.
    hoisted: FxHashMap<usize, Value>,
}

impl Body {
    /// The types of its outputs.
    pub fn types(&self) -> &[TensorType] {
        &self.types
    }

    /// Makes the body read `outer`, which may be newer than it, in the place of its own `inner`.
    pub fn hoist(&mut self, inner: Value, outer: Value) {
        self.hoisted.insert(inner.position(), outer);
    }
}

/// A body as a function of its own.
pub struct Closure {
    /// Takes what the body [carried](Builder::carried), and then what it captured.
    pub graph: Graph,
    /// The values of the graph around it that it reads.
    pub captured: Vec<Value>,
    /// How many late sizes had been named before it began.
    late_sizes: usize,
}

impl Closure {
    /// Whether `size` has a value only inside.
    pub(crate) fn owns(&self, size: &Dim) -> bool {
        size.symbols().iter().any(|symbol| late_number(symbol) > self.late_sizes)
    }
}

/// Where an output of a body comes from.
#[derive(Clone, Copy, Debug)]
pub enum Yield {
    /// The output that it had at this position.
    Own(usize),
    /// A value of the graph around it, which may be newer than the body.
    Outer(Value),
}

/// The outer values that bodies read, each list in the graph's order.
#[derive(Default)]
struct Captures {
    passed: Vec<Value>,
    copied: Vec<Value>,
}

impl Builder {
    /// Starts a body. [`Builder::end_body`] must follow, even after an error.
    pub fn begin_body(&mut self) -> Scope {
        Scope {
            nodes: self.graph.nodes().len(),
            guards: self.graph.guards.len(),
            late_sizes: self.late_sizes,
        }
    }

    /// Splits off all that was added since `scope` began.
    pub fn end_body(&mut self, scope: Scope, outputs: Result<Vec<Value>>) -> Result<Body> {
        let types = outputs.iter().flatten().map(|&value| self.ty(value).clone()).collect();
        let nodes = self.split_off(scope.nodes);
        let guards = self.graph.guards.split_off(scope.guards);
        for guard in &guards {
            self.known_guards.remove(&guard.condition);
        }
        Ok(Body {
            start: scope.nodes,
            late_sizes: scope.late_sizes,
            nodes,
            guards,
            outputs: outputs?,
            types,
            hoisted: FxHashMap::default(),
        })
    }

    /// The body that `build` adds.
    pub fn body(&mut self, build: impl FnOnce(&mut Self) -> Result<Vec<Value>>) -> Result<Body> {
        let scope = self.begin_body();
        let outputs = build(self);
        self.end_body(scope, outputs)
    }

    /// `body`, closed.
    pub fn closure(&self, body: &Body) -> Result<Closure> {
        let captures = self.captures([body]);
        let graph = self.close(body, &captures)?;
        Ok(Closure { graph, captured: captures.passed, late_sizes: body.late_sizes })
    }

    /// The function that `build` makes of values of `types`.
    pub fn function(
        &mut self,
        types: &[TensorType],
        build: impl FnOnce(&mut Self, &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Closure> {
        let origin = self.origin().clone();
        let body = self.body(|b| b.carried(types).and_then(|inputs| build(b, &inputs)));
        self.set_origin(origin);
        self.closure(&body?)
    }

    /// Runs `build`, and takes back all that it added if it fails.
    pub fn attempt<T>(&mut self, build: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let (scope, origin) = (self.begin_body(), self.origin().clone());
        let result = build(self);
        if result.is_err() {
            self.end_body(scope, Ok(Vec::new()))?;
            self.set_origin(origin);
        }
        result
    }

    /// Gives a body other outputs.
    pub fn set_outputs(&self, body: &mut Body, outputs: &[Yield]) {
        let mut output = |from: &Yield| match *from {
            Yield::Own(position) => (body.outputs[position], body.types[position].clone()),
            Yield::Outer(outer) => {
                let (position, ty) = (body.start + body.nodes.len(), self.ty(outer).clone());
                let (op, origin) = (Op::Sizes(Vec::new()), self.origin().clone());
                body.nodes.push(Node { op, operands: Vec::new(), ty: ty.clone(), origin });
                body.hoisted.insert(position, outer);
                (Value::from_u32(position as u32), ty)
            }
        };
        (body.outputs, body.types) = outputs.iter().map(&mut output).unzip();
    }

    /// Runs one of two bodies, by a bool of one element.
    pub fn cond(
        &mut self,
        condition: Value,
        if_true: impl FnOnce(&mut Self) -> Result<Vec<Value>>,
        if_false: impl FnOnce(&mut Self) -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        let origin = self.origin().clone();
        let bodies = [Ok(self.body(if_true)?), Ok(self.body(if_false)?)];
        self.set_origin(origin);
        self.branch(condition, bodies)
    }

    /// Runs the first body if `condition` holds, else the second. One of the two may be an
    /// error, which becomes a fault only if that side is taken.
    pub fn branch(&mut self, condition: Value, bodies: [Result<Body>; 2]) -> Result<Vec<Value>> {
        let results = match &bodies {
            [Err(error), _] | [_, Err(error)] if error.needed_input().is_some() => {
                return Err(error.clone());
            }
            [Err(error), Err(_)] => return Err(error.clone()),
            [Ok(a), Ok(b)] => self.join_types(a, b)?,
            [Ok(only), Err(_)] | [Err(_), Ok(only)] => self.join_types(only, only)?,
        };
        let condition = self.condition(condition)?;
        let captures = self.captures(bodies.iter().flatten());
        let close = |body: &Result<Body>| match body {
            Ok(body) => self.close(body, &captures),
            Err(error) => {
                let inputs = captures.passed.iter().map(|&value| self.ty(value).clone());
                Graph::failing(inputs, &results, &error.to_string())
            }
        };
        let bodies = [Arc::new(close(&bodies[0])?), Arc::new(close(&bodies[1])?)];
        let operands = [vec![condition], captures.passed].concat();
        self.push_several(Op::If { bodies, results }, &operands)
    }

    /// A branch whose sides are what `build` makes of `bodies`. One that always fails still does.
    pub(crate) fn branch_like(
        &mut self,
        condition: Value,
        bodies: &[Arc<Graph>; 2],
        mut build: impl FnMut(&mut Self, &Graph) -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        let origin = self.origin().clone();
        let mut side = |body: &Graph| match body
            .guards
            .iter()
            .find(|guard| guard.condition.decide() == Some(false))
        {
            Some(guard) => Ok(Err(Error::new(&guard.message))),
            None => self.body(|b| build(b, body)).map(Ok),
        };
        let sides = [side(&bodies[0])?, side(&bodies[1])?];
        self.set_origin(origin);
        self.branch(condition, sides)
    }

    /// The types that can hold the outputs of either body.
    fn join_types(&mut self, a: &Body, b: &Body) -> Result<Vec<TensorType>> {
        if a.types.len() != b.types.len() {
            let (a, b) = (a.types.len(), b.types.len());
            return Err(self.error(format!("one branch yields {a} tensors, and the other {b}")));
        }
        let is_own = |symbol: &Symbol| late_number(symbol) > a.late_sizes;
        let mut results = a.types.clone();
        for (result, other) in results.iter_mut().zip(&b.types) {
            if (result.dtype, result.rank()) != (other.dtype, other.rank()) {
                return Err(
                    self.error(format!("one branch yields {result}, and the other {other}"))
                );
            }
            for (size, other) in result.shape.iter_mut().zip(&other.shape) {
                if size != other || size.symbols().iter().any(is_own) {
                    let bound = size.upper_bound().zip(other.upper_bound());
                    *size = self.late_symbol(bound.map(|(a, b)| a.maximum(b))).into();
                }
            }
        }
        Ok(results)
    }

    /// While the condition holds, `step` maps the carried values to the next condition and the
    /// next carried values. `condition` is the first. Gives the last carried values.
    ///
    /// If a size turns out to vary, `step` is called again, with a late size in its place.
    pub fn while_loop(
        &mut self,
        condition: Value,
        carried: &[Value],
        mut step: impl FnMut(&mut Self, &[Value]) -> Result<(Value, Vec<Value>)>,
    ) -> Result<Vec<Value>> {
        let origin = self.origin().clone();
        let mut types: Vec<TensorType> = carried.iter().map(|&x| self.ty(x).clone()).collect();
        loop {
            let body = self.body(|b| {
                let current = b.carried(&types)?;
                let (again, next) = step(b, &current)?;
                Ok([vec![again], next].concat())
            });
            self.set_origin(origin.clone());
            if let Some(results) = self.repeat(condition, carried, &mut types, body?)? {
                return Ok(results);
            }
        }
    }

    /// Values that a loop carries, after any that its body has asked for already.
    pub fn carried(&mut self, types: &[TensorType]) -> Result<Vec<Value>> {
        let inputs = types.iter().enumerate();
        inputs.map(|(position, ty)| self.push(Op::Input(position, ty.clone()), &[])).collect()
    }

    /// The body of a loop that carries `types`, and fails with `error` if it makes a pass.
    pub(crate) fn failing_pass(&mut self, types: &[TensorType], error: &Error) -> Result<Body> {
        let mut body =
            self.body(|b| Ok([vec![b.scalar(DType::Bool, 0.0)?], b.carried(types)?].concat()))?;
        let condition = Condition::Equal(Dim::ZERO, Dim::ONE);
        body.guards.push(Guard { condition, message: error.to_string().into() });
        Ok(body)
    }

    /// Makes the loop whose body took [`Builder::carried`] of `types`, and yields (condition,
    /// carried..). If a size varies, changes `types` and gives `None`: build the body again.
    pub fn repeat(
        &mut self,
        condition: Value,
        initial: &[Value],
        types: &mut [TensorType],
        body: Body,
    ) -> Result<Option<Vec<Value>>> {
        if body.types.len() != types.len() + 1 {
            let (given, taken) = (body.types.len().saturating_sub(1), types.len());
            return Err(self.error(format!("a loop carries {taken} tensors, but yields {given}")));
        }
        let mut settled = true;
        for ((ty, next), &first) in types.iter_mut().zip(&body.types[1..]).zip(initial) {
            if (ty.dtype, ty.rank()) != (next.dtype, next.rank()) {
                return Err(self.error(format!("a loop carries {ty}, but yields {next} for it")));
            }
            for ((size, next), first) in ty.shape.iter_mut().zip(&next.shape).zip(self.shape(first))
            {
                if *size == first && size != next {
                    (*size, settled) = (self.late_symbol(None).into(), false);
                }
            }
        }
        if !settled {
            return Ok(None);
        }
        let condition = self.condition(condition)?;
        let captures = self.captures([&body]);
        let mut graph = self.close(&body, &captures)?;
        let again = graph.outputs[0].value;
        if graph[again].ty.dtype != DType::Bool || graph[again].ty.count() != 1 {
            return Err(
                self.error(format!("a condition must be one bool, not {}", graph[again].ty))
            );
        }
        if graph[again].ty.rank() > 0 {
            graph.outputs[0].value =
                graph.push(Op::Reshape(Vec::new()), &[again], self.origin())?;
        }
        let operands = [&[condition], initial, &captures.passed].concat();
        self.push_several(Op::While(Arc::new(graph)), &operands).map(Some)
    }

    fn condition(&mut self, x: Value) -> Result<Value> {
        if self.dtype(x) != DType::Bool || self.ty(x).count().differs_from(&Dim::ONE) {
            return Err(self.error(format!("a condition must be one bool, not {}", self.ty(x))));
        }
        self.reshape(x, &[])
    }

    /// Sorts what `bodies` read into operands and copies. Constants and rearrangements of them
    /// are copied, since the compiler packs only the weights that it sees to be constant.
    fn captures<'a>(&self, bodies: impl IntoIterator<Item = &'a Body>) -> Captures {
        let mut read = Vec::new();
        for body in bodies {
            let values = body.nodes.iter().flat_map(|node| &node.operands).chain(&body.outputs);
            read.extend(values.filter(|value| value.position() < body.start));
            read.extend(body.hoisted.values());
        }
        let may_copy = |node: &Node| match node.op {
            // A gradient may yet be taken with respect to it.
            _ if self.is_literal && node.ty.dtype.is_float() => false,
            Op::Constant(_) | Op::Sizes(_) | Op::Iota(_) => true,
            Op::Concat(_) | Op::Pad { .. } | Op::Cast(_) => node.ty.fixed_shape().is_some(),
            _ => node.op.is_view(),
        };
        let sources = self.reach(&read, may_copy);
        let mut constants = FxHashSet::default();
        for value in sources {
            let node = &self.graph[value];
            if may_copy(node) && node.operands.iter().all(|operand| constants.contains(operand)) {
                constants.insert(value);
            }
        }
        let (passed, constant): (Vec<_>, Vec<_>) =
            read.into_iter().partition(|value| !constants.contains(value));
        Captures { passed: self.reach(&passed, |_| false), copied: self.reach(&constant, |_| true) }
    }

    /// `roots` and the operands of every node reached that is to be followed, sorted.
    fn reach(&self, roots: &[Value], follow: impl Fn(&Node) -> bool) -> Vec<Value> {
        let (mut found, mut pending) = (FxHashSet::default(), roots.to_vec());
        while let Some(value) = pending.pop() {
            if found.insert(value) && follow(&self.graph[value]) {
                pending.extend(&self.graph[value].operands);
            }
        }
        let mut found: Vec<Value> = found.into_iter().collect();
        found.sort_unstable();
        found
    }

    /// The closed graph of a body. It takes what is carried, and then what is passed.
    fn close(&self, body: &Body, captures: &Captures) -> Result<Graph> {
        let (mut graph, mut outer, mut own) = (Graph::default(), FxHashMap::default(), Vec::new());
        let mut carried = FxHashMap::default();
        for (position, node) in (body.start..).zip(&body.nodes) {
            if matches!(node.op, Op::Input(..)) && !body.hoisted.contains_key(&position) {
                carried.insert(position, graph.input("", node.ty.clone())?);
            }
        }
        for &value in &captures.passed {
            outer.insert(value, graph.input("", self.ty(value).clone())?);
        }
        for &value in &captures.copied {
            let node = &self.graph[value];
            let operands: Vec<Value> = node.operands.iter().map(|x| outer[x]).collect();
            outer.insert(value, graph.push(node.op.clone(), &operands, &node.origin)?);
        }
        let moved = |x: &Value, own: &[Value]| match x.position().checked_sub(body.start) {
            Some(position) => own[position],
            None => outer[x],
        };
        for (position, node) in (body.start..).zip(&body.nodes) {
            let operands: Vec<Value> = node.operands.iter().map(|x| moved(x, &own)).collect();
            own.push(match (body.hoisted.get(&position), carried.get(&position)) {
                (Some(value), _) => outer[value],
                (_, Some(&input)) => input,
                _ => graph.push(node.op.clone(), &operands, &node.origin)?,
            });
        }
        body.outputs.iter().for_each(|value| graph.output("", moved(value, &own)));
        graph.guards = body.guards.clone();
        Ok(graph)
    }
}
