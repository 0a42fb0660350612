//! `vmap`: a copy of a graph that works on many examples at once.
//!
//! A value that differs between examples gets them as a new first axis, and any other stays as it
//! is. What has no such form, such as a call to the host, runs for one example after another.

mod control;
mod primitives;

use tensorkiln_ir::{Dim, Graph, Node, Op, Result, Value};

use crate::dependence::marked_nodes;
use crate::{Builder, Closure, Sizes, Steps};

/// What stands for a value of the graph that is mapped.
#[derive(Clone, Copy)]
struct Mapped {
    value: Value,
    is_batched: bool,
}

fn batched(value: Value) -> Mapped {
    Mapped { value, is_batched: true }
}

fn shared(value: Value) -> Mapped {
    Mapped { value, is_batched: false }
}

fn flags(values: &[Mapped]) -> Vec<bool> {
    values.iter().map(|x| x.is_batched).collect()
}

/// Whether a node differs between examples. An effect happens once for each.
fn differs(node: &Node, reads_batched: bool) -> bool {
    reads_batched || node.op.has_effect()
}

/// Whether the node gives a late size its value, for the nodes after it.
fn defines_size(graph: &Graph, node: &Node) -> bool {
    let yields = |body: &Graph, skipped| {
        let types = body.outputs.iter().skip(skipped).map(|port| body[port.value].ty.clone());
        node.op.results().is_some_and(|results| types.eq(results))
    };
    match &node.op {
        Op::DefineSize(_) => true,
        Op::If { bodies, .. } => !bodies.iter().all(|body| yields(body, 0)),
        Op::While(body) => {
            let mut pairs = body.inputs.iter().zip(&node.operands[1..]);
            !yields(body, 1) || pairs.any(|(port, &first)| body[port.value].ty != graph[first].ty)
        }
        _ => false,
    }
}

/// Whether `test` holds of a node in the bodies of `op`, however deep.
fn any_inside(op: &Op, test: &dyn Fn(&Graph, &Node) -> bool) -> bool {
    let holds = |body, node: &Node| test(body, node) || any_inside(&node.op, test);
    op.bodies().iter().any(|body| body.nodes().iter().any(|node| holds(body, node)))
}

struct Mapper<'b> {
    b: &'b mut Builder,
    /// The number of examples.
    count: &'b Dim,
}

impl Builder {
    /// The results of `function` for each element along the first axis of `operands`, stacked.
    pub fn vmap(&mut self, function: &Closure, operands: &[Value]) -> Result<Vec<Value>> {
        self.vmap_sharing(function, operands, 0)
    }

    /// As [`Builder::vmap`], where the first `equal` results are the same for all examples, and
    /// are given once.
    pub(crate) fn vmap_sharing(
        &mut self,
        function: &Closure,
        operands: &[Value],
        equal: usize,
    ) -> Result<Vec<Value>> {
        let Some(&first) = operands.first() else {
            return Err(self.error("there is no tensor to map over"));
        };
        let (count, mut inputs) = (self.size(first, 0)?, Vec::new());
        for &x in operands {
            inputs.push(batched(self.coerce_axis(x, 0, &count)?));
        }
        inputs.extend(function.captured.iter().copied().map(shared));
        let mut mapper = Mapper { b: self, count: &count };
        let results = mapper.function(&function.graph, &inputs)?;
        let each = |(position, x): (usize, Mapped)| match (position < equal, x.is_batched) {
            (true, true) => mapper.b.index_axis(x.value, 0, 0),
            (true, false) => Ok(x.value),
            (false, _) => mapper.batch(x),
        };
        results.into_iter().enumerate().map(each).collect()
    }
}

impl Mapper<'_> {
    /// The outputs of a graph, in which examples may have sizes of their own.
    fn function(&mut self, graph: &Graph, inputs: &[Mapped]) -> Result<Vec<Mapped>> {
        let mut nodes = graph.nodes().iter().zip(marked_nodes(graph, &flags(inputs), &differs));
        match nodes.any(|(node, differs)| differs && defines_size(graph, node)) {
            true => {
                self.one_by_one(inputs, |b, own| b.inline_with(graph, own, &mut Sizes::default()))
            }
            false => self.graph(graph, inputs, &Sizes::default()),
        }
    }

    fn graph(&mut self, graph: &Graph, inputs: &[Mapped], sizes: &Sizes) -> Result<Vec<Mapped>> {
        let count = self.count;
        self.b.replay(graph, inputs, &mut sizes.clone(), &mut |b, value, operands, sizes| {
            let node = &graph[value];
            if !differs(node, flags(operands).contains(&true)) {
                let operands: Vec<Value> = operands.iter().map(|x| x.value).collect();
                return Ok(b
                    .copy_node(graph, node, &operands, sizes)?
                    .into_iter()
                    .map(shared)
                    .collect());
            }
            let mut mapper = Mapper { b, count };
            let results = match &node.op {
                op if op.has_effect() || any_inside(op, &defines_size) => None,
                op if op.has_results() => mapper.control(op, operands, sizes)?,
                op => mapper.primitive(op, operands, sizes)?.map(|value| vec![batched(value)]),
            };
            match results {
                Some(results) => Ok(results),
                None => mapper.one_by_one(operands, |b, own| {
                    b.copy_node(graph, node, own, &mut sizes.clone())
                }),
            }
        })
    }

    /// What `build` makes of each example's operands, in a loop.
    fn one_by_one(
        &mut self,
        operands: &[Mapped],
        build: impl FnOnce(&mut Builder, &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Vec<Mapped>> {
        let scanned: Vec<Value> =
            operands.iter().filter(|x| x.is_batched).map(|x| x.value).collect();
        let stacks = self.b.recur(&Steps::forward(self.count), &[], &scanned, |b, elements| {
            let mut elements = elements.iter().copied();
            let own =
                |x: &Mapped| x.is_batched.then(|| elements.next()).flatten().unwrap_or(x.value);
            build(b, &operands.iter().map(own).collect::<Vec<_>>())
        })?;
        Ok(stacks.into_iter().map(batched).collect())
    }

    /// `shape`, after the axis of the examples.
    fn shape(&self, shape: &[Dim]) -> Vec<Dim> {
        [std::slice::from_ref(self.count), shape].concat()
    }

    /// `x` with the axis of the examples.
    fn batch(&mut self, x: Mapped) -> Result<Value> {
        match x.is_batched {
            true => Ok(x.value),
            false => self.b.broadcast_to(x.value, &self.shape(&self.b.shape(x.value))),
        }
    }

    fn all_batched(&mut self, values: &[Mapped]) -> Result<Vec<Value>> {
        values.iter().map(|&x| self.batch(x)).collect()
    }

    /// One number for each example, with axes of size 1 after that to make `rank`.
    fn leading(&mut self, x: Value, rank: usize) -> Result<Value> {
        self.b.along_axis(x, 0, rank)
    }
}
