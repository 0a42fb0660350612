//! What every graph pass shares: copying a graph's live nodes into a new graph, through a rule.
//!
//! Each node that is emitted is first folded, simplified by [`algebra`], and
//! merged with an equal one, so a pass can write its replacement in the plainest way.

mod algebra;
mod constants;
mod private;
mod sink;
mod sink_reshape;

use std::borrow::Cow;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tensorkiln_ir::graph::{Binary, Port};
use tensorkiln_ir::{Array, DType, Dim, Graph, Node, Op, Origin, Result, Scalar, Value};

pub use self::constants::constants;
pub use self::private::{Materialize, chain};

/// A graph under construction.
pub struct Rewriter {
    pub graph: Graph,
    pub origin: Origin,
    /// Whether elementwise work moves below permutations: see [`sink`].
    pub sinks_permutations: bool,
    /// The results of convolutions, with their channels last, and what was made from them below a
    /// permutation.
    pub convolved: FxHashSet<Value>,
    known: FxHashMap<(Op, Vec<Value>), Value>,
    constant: Vec<bool>,
    renamed: Vec<Value>,
}

/// Gives the replacement of an old graph's node from its new operands, or `None` to keep it.
pub type Rule<'a> = dyn FnMut(&mut Rewriter, Value, &[Value]) -> Result<Option<Value>> + 'a;

/// Rewrites `graph` by `rule`, and each nested body by `pass`.
pub fn rewrite(
    graph: &Graph,
    pass: &dyn Fn(&Graph) -> Result<Graph>,
    rule: &mut Rule<'_>,
) -> Result<Graph> {
    let mut new = Graph::default();
    new.guards.clone_from(&graph.guards);
    new.states.clone_from(&graph.states);
    let mut rewriter = Rewriter {
        graph: new,
        origin: "".into(),
        sinks_permutations: false,
        convolved: FxHashSet::default(),
        known: FxHashMap::default(),
        constant: Vec::new(),
        renamed: vec![Value::from_u32(0); graph.nodes().len()],
    };
    for (value, live) in graph.values().zip(live_nodes(graph)) {
        if !live {
            continue;
        }
        let Node { op, operands, origin, .. } = &graph[value];
        let operands: Vec<Value> = operands.iter().map(|&old| rewriter.renamed(old)).collect();
        rewriter.origin = origin.clone();
        rewriter.renamed[value.position()] = match rule(&mut rewriter, value, &operands)? {
            Some(replacement) => replacement,
            None => rewriter.emit(with_bodies(op, pass)?, &operands)?,
        };
    }
    let rename =
        |port: &Port| Port { value: rewriter.renamed[port.value.position()], ..port.clone() };
    rewriter.graph.inputs = graph.inputs.iter().map(rename).collect();
    rewriter.graph.outputs = graph.outputs.iter().map(rename).collect();
    Ok(rewriter.graph)
}

/// `pass` of `graph`, or `graph` itself if `has_work` holds of no node of it or of its bodies.
pub fn if_any_node<'g>(
    graph: &'g Graph,
    has_work: impl Fn(&Graph, &Node) -> bool,
    pass: impl FnOnce(&Graph) -> Result<Graph>,
) -> Result<Cow<'g, Graph>> {
    fn any(graph: &Graph, test: &dyn Fn(&Graph, &Node) -> bool) -> bool {
        let holds =
            |node: &Node| test(graph, node) || node.op.bodies().iter().any(|it| any(it, test));
        graph.nodes().iter().any(holds)
    }
    if any(graph, &has_work) { pass(graph).map(Cow::Owned) } else { Ok(Cow::Borrowed(graph)) }
}

/// `op` with `pass` applied to its bodies.
pub fn with_bodies(op: &Op, pass: &dyn Fn(&Graph) -> Result<Graph>) -> Result<Op> {
    Ok(match op {
        Op::If { bodies: [first, second], results } => {
            let bodies = [Arc::new(pass(first)?), Arc::new(pass(second)?)];
            Op::If { bodies, results: results.clone() }
        }
        Op::While(body) => Op::While(Arc::new(pass(body)?)),
        Op::Recur(body, recurrence) => Op::Recur(Arc::new(pass(body)?), recurrence.clone()),
        _ => op.clone(),
    })
}

/// Whether the node must stay even if no node reads it.
pub fn is_anchor(op: &Op) -> bool {
    let defines_size = || op.results().iter().flatten().flat_map(|ty| &ty.shape).any(Dim::is_late);
    matches!(op, Op::Input(..) | Op::DefineSize(_)) || op.has_effect() || defines_size()
}

fn live_nodes(graph: &Graph) -> Vec<bool> {
    let mut live: Vec<bool> = graph.nodes().iter().map(|node| is_anchor(&node.op)).collect();
    for output in &graph.outputs {
        live[output.value.position()] = true;
    }
    for value in graph.values().rev() {
        if live[value.position()] {
            graph[value].operands.iter().for_each(|operand| live[operand.position()] = true);
        }
    }
    live
}

impl Rewriter {
    /// Adds a node, or finds a simpler or an equal one.
    pub fn emit(&mut self, op: Op, operands: &[Value]) -> Result<Value> {
        if let Some(simpler) = self.apply_algebra(&op, operands)? {
            return Ok(simpler);
        }
        if self.sinks_permutations
            && let Some(sunk) = self.sink(&op, operands)?
        {
            return Ok(sunk);
        }
        if !op.bodies().is_empty() || op.has_effect() {
            return self.append(op, operands);
        }
        let key = (op, operands.to_vec());
        if let Some(&known) = self.known.get(&key) {
            return Ok(known);
        }
        let mut value = self.append(key.0.clone(), operands)?;
        if let Some(folded) = self.fold(value) {
            self.graph.split_off(value.position());
            self.constant.pop();
            value = self.emit(Op::Constant(folded), &[])?;
        }
        self.known.insert(key, value);
        Ok(value)
    }

    /// Adds a node as it is.
    pub fn append(&mut self, op: Op, operands: &[Value]) -> Result<Value> {
        let value = self.graph.push(op, operands, &self.origin)?;
        let constant = constants::is_constant(&self.graph[value], |v| self.is_constant(v));
        self.constant.push(constant);
        Ok(value)
    }

    /// What stands for a value of the old graph that has been passed.
    pub fn renamed(&self, old: Value) -> Value {
        self.renamed[old.position()]
    }

    /// Whether `value` can be computed before the first call.
    pub fn is_constant(&self, value: Value) -> bool {
        self.constant[value.position()]
    }

    pub fn shape(&self, value: Value) -> Vec<Dim> {
        self.graph.shape(value).to_vec()
    }

    pub fn reshape(&mut self, x: Value, shape: impl Into<Vec<Dim>>) -> Result<Value> {
        self.emit(Op::Reshape(shape.into()), &[x])
    }

    pub fn permute(&mut self, x: Value, order: impl IntoIterator<Item = usize>) -> Result<Value> {
        self.emit(Op::Permute(order.into_iter().collect()), &[x])
    }

    pub fn cast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        self.emit(Op::Cast(dtype), &[x])
    }

    pub fn slice(&mut self, x: Value, axis: usize, start: Dim, size: Dim) -> Result<Value> {
        self.emit(Op::Slice { axis, start, step: 1, size }, &[x])
    }

    pub fn broadcast(&mut self, x: Value, shape: impl Into<Vec<Dim>>) -> Result<Value> {
        self.emit(Op::Broadcast(shape.into()), &[x])
    }

    pub fn binary(&mut self, function: Binary, x: Value, y: Value) -> Result<Value> {
        self.emit(Op::Binary(function), &[x, y])
    }

    pub fn pad_with_zeros(
        &mut self,
        x: Value,
        axis: usize,
        before: Dim,
        after: Dim,
    ) -> Result<Value> {
        let zero = self.filled(Scalar::from_i64(self.graph.dtype(x), 0), &[])?;
        self.emit(Op::Pad { axis, before, after, between: 0 }, &[x, zero])
    }

    /// A tensor of `shape` with `value` everywhere.
    pub fn filled(&mut self, value: Scalar, shape: &[Dim]) -> Result<Value> {
        let one =
            self.emit(Op::Constant(Array::scalar(value).reshape(vec![1; shape.len()])?), &[])?;
        self.emit(Op::Broadcast(shape.to_vec()), &[one])
    }

    /// `function` of `x` and a whole number.
    pub fn with_number(&mut self, function: Binary, x: Value, number: i64) -> Result<Value> {
        let number = self.filled(Scalar::from_i64(self.graph.dtype(x), number), &self.shape(x))?;
        self.emit(Op::Binary(function), &[x, number])
    }
}
