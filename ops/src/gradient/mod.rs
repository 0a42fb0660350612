//! Derivatives, in reverse mode and in [`forward`] mode. They are ordinary nodes, so they fuse and compile like any others.
//!
//! Each rule takes the gradient of a node's result, `g`, and gives that of one operand. Only
//! floats carry gradients: they stop at comparisons and at casts to integers.
//!
//! A rule is differentiated in turn, with its comparisons held fixed. So where it treats a point
//! apart, such as a zero, each side must be right around that point and not only at it.

mod arithmetic;
mod combining;
mod control;
mod custom;
mod forward;
mod linalg;
mod movement;

use rustc_hash::{FxHashMap, FxHashSet};
use tensorkiln_ir::{Node, Op, Result, Value};

pub(crate) use self::custom::{Differentiated, Rule};
use crate::Builder;

/// Whether a change of the node's operands can change it smoothly.
fn passes_gradient(node: &Node) -> bool {
    use tensorkiln_ir::graph::Unary::{Ceil, Floor, Round};
    match &node.op {
        Op::Cast(_) | Op::Result(_) => node.ty.dtype.is_float(),
        Op::Compare(_)
        | Op::ArgSort { .. }
        | Op::Suppress
        | Op::Forest(_)
        | Op::Unary(Floor | Ceil | Round) => false,
        op => op.compound::<Differentiated>().is_none_or(|mark| mark.rule != Rule::Zero),
    }
}

/// Whether a node changes with the sources, given whether an operand does.
fn is_active(node: &Node, reads_active: bool) -> bool {
    reads_active && passes_gradient(node)
}

impl Builder {
    /// `x`, with no gradient through it.
    pub fn detach(&mut self, x: Value) -> Result<Value> {
        Ok(self.differentiated(Rule::Zero, &[x], &[])?[0])
    }

    /// The gradient of `loss`, one float, with respect to each of `sources`.
    ///
    /// Unless the builder is [literal](Builder::literal), the sources should be inputs: any other
    /// value may have been merged with an equal one, or folded into its readers.
    pub fn gradients(&mut self, loss: Value, sources: &[Value]) -> Result<Vec<Value>> {
        self.gradients_given(loss, sources, &[])
    }

    /// As [`Builder::gradients`], with the `given` values as inputs, however they were computed.
    pub fn gradients_given(
        &mut self,
        loss: Value,
        sources: &[Value],
        given: &[Value],
    ) -> Result<Vec<Value>> {
        if !self.dtype(loss).is_float() || self.ty(loss).count() != 1 {
            let message = format!("a gradient is taken of one float, not of {}", self.ty(loss));
            return Err(self.error(message));
        }
        let one = self.full_like(loss, 1.0)?;
        self.seeded_gradients((loss, one), sources, given)
    }

    /// For each of `sources`, the derivative of each element of `y` with respect to each of its own.
    pub fn jacobians(
        &mut self,
        y: Value,
        sources: &[Value],
        given: &[Value],
    ) -> Result<Vec<Value>> {
        let (ty, basis) = (self.ty(y).clone(), self.basis(y)?);
        let row = self.function(std::slice::from_ref(&ty), |b, seed| {
            b.seeded_gradients((y, seed[0]), sources, given)
        })?;
        let rows = self.vmap(&row, &[basis])?.into_iter();
        rows.map(|x| self.reshape(x, &[&ty.shape, &self.shape(x)[1..]].concat())).collect()
    }

    /// For each element of `x`, a tensor like `x` that is 1 there and 0 elsewhere.
    fn basis(&mut self, x: Value) -> Result<Value> {
        let ty = self.ty(x).clone();
        if !ty.dtype.is_float() {
            return Err(self.error(format!("only floats have derivatives, and not {ty}")));
        }
        let identity = self.identity_matrix(&ty.count(), ty.dtype)?;
        self.reshape(identity, &[vec![ty.count()], ty.shape].concat())
    }

    fn seeded_gradients(
        &mut self,
        seed: (Value, Value),
        sources: &[Value],
        given: &[Value],
    ) -> Result<Vec<Value>> {
        if let Some(&source) = sources.iter().find(|&&source| !self.dtype(source).is_float()) {
            let message = format!("there is no gradient with respect to {}", self.ty(source));
            return Err(self.error(message));
        }
        self.pull_back(&[seed], sources, &given.iter().copied().collect())
    }

    /// Carries the gradient of each value in `seeds` back to `sources`.
    fn pull_back(
        &mut self,
        seeds: &[(Value, Value)],
        sources: &[Value],
        given: &FxHashSet<Value>,
    ) -> Result<Vec<Value>> {
        let (origin, active) = (self.origin().clone(), self.depending_on(sources, given));
        let is_active = |x: &Value| active.binary_search(x).is_ok();
        let mut found = FxHashMap::default();
        // For a node with several results: the gradient of each that has one.
        let mut of_results: FxHashMap<Value, Vec<(usize, Value)>> = FxHashMap::default();
        for &(value, g) in seeds {
            self.add_gradient(&mut found, value, g)?;
        }
        for &y in active.iter().rev() {
            let node = &self.graph[y];
            let is_reached = found.contains_key(&y) || of_results.contains_key(&y);
            let passes = passes_gradient(node) && node.operands.iter().any(is_active);
            if !is_reached || given.contains(&y) || !passes {
                continue;
            }
            let node = node.clone();
            self.set_origin(format!("gradient of {}", node.origin));
            let carries = |at: &usize| {
                is_active(&node.operands[*at]) && self.dtype(node.operands[*at]).is_float()
            };
            let wanted: Vec<usize> = (0..node.operands.len()).filter(carries).collect();
            self.require_derivative(&node.op)?;
            let gradients = match &node.op {
                &Op::Result(position) => {
                    of_results.entry(node.operands[0]).or_default().push((position, found[&y]));
                    continue;
                }
                Op::While(_) => {
                    let help = "use `scan`, forward mode, or `custom_gradient`";
                    return Err(self.error(format!("a while loop has no gradient: {help}")));
                }
                op if !op.bodies().is_empty() && op.has_effect() => {
                    return Err(self.error("a branch or a scan with effects has no gradient"));
                }
                Op::If { bodies, .. } => {
                    self.branch_gradients(&node, bodies, &of_results[&y], &wanted)?
                }
                Op::Recur(body, recurrence) => {
                    self.recur_gradients(y, body, recurrence, &of_results[&y], &wanted)?
                }
                op if let Some(mark) = op.compound::<Differentiated>() => {
                    let results: Vec<Value> = (0..mark.results).map(|at| result(y, at)).collect();
                    self.marked_gradients(mark, &node.operands, &results, &of_results[&y], &wanted)?
                }
                _ => {
                    let each =
                        wanted.iter().map(|&at| self.operand_gradient(&node, y, found[&y], at));
                    each.collect::<Result<_>>()?
                }
            };
            for (at, g) in wanted.into_iter().zip(gradients) {
                self.add_gradient(&mut found, node.operands[at], g)?;
            }
        }
        self.set_origin(origin);
        let or_zero = |&x| found.get(&x).map_or_else(|| self.full_like(x, 0.0), |&g| Ok(g));
        sources.iter().map(or_zero).collect()
    }

    /// Refuses an operation that has a derivative in neither mode.
    fn require_derivative(&self, op: &Op) -> Result<()> {
        match op {
            Op::Bitcast(_) => Err(self.error("a bitcast has no gradient")),
            Op::Call(call) => {
                Err(self.error(format!("the EnvFunc {:?} has no gradient", call.name)))
            }
            _ => Ok(()),
        }
    }

    /// `sources` and the values that change with them, in order.
    fn depending_on(&self, sources: &[Value], given: &FxHashSet<Value>) -> Vec<Value> {
        let mut active: FxHashSet<Value> = sources.iter().copied().collect();
        let first = sources.iter().min().map_or(u32::MAX, |first| first.as_u32());
        let later = (first..self.graph.nodes().len() as u32).map(Value::from_u32);
        let changes = |&value: &Value| {
            let node = &self.graph[value];
            let reads_active = node.operands.iter().any(|x| active.contains(x));
            if !given.contains(&value) && is_active(node, reads_active) {
                active.insert(value);
            }
            active.contains(&value)
        };
        later.filter(changes).collect()
    }

    fn add_gradient(
        &mut self,
        found: &mut FxHashMap<Value, Value>,
        x: Value,
        g: Value,
    ) -> Result<()> {
        let g = self.coerce(g, &self.shape(x))?;
        let g = self.cast(g, self.dtype(x))?;
        let sum = found.get(&x).map_or(Ok(g), |&earlier| self.add(earlier, g))?;
        found.insert(x, sum);
        Ok(())
    }

    /// The gradient of operand `at` of `node`, whose result is `y`.
    fn operand_gradient(&mut self, node: &Node, y: Value, g: Value, at: usize) -> Result<Value> {
        let operands = &node.operands[..];
        match &node.op {
            &Op::Unary(function) => self.unary_gradient(function, operands[0], y, g),
            &Op::Binary(function) => self.binary_gradient(function, operands, y, g, at),
            Op::Select if at == 1 => self.select(operands[0], g, 0.0),
            Op::Select => self.select(operands[0], 0.0, g),
            Op::Cast(_) | Op::Demote(_) => Ok(g),
            Op::Reduce(reduction, axes) => {
                self.reduce_gradient(*reduction, axes, operands[0], y, g)
            }
            &Op::Scan(reduction) => self.scan_gradient(reduction, operands[0], y, g),
            &Op::Scatter(reduction) => self.scatter_gradient(reduction, operands, y, g, at),
            Op::MatMul { .. } => self.matmul_gradient(operands, g, at),
            Op::Conv(conv) => self.conv_gradient(conv, operands, g, at),
            op => self.movement_gradient(op, operands, g, at),
        }
    }
}

/// A result of `node`: see [`Builder::push_several`].
fn result(node: Value, position: usize) -> Value {
    Value::from_u32(node.as_u32() + 1 + position as u32)
}
