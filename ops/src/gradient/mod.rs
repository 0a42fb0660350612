//! Reverse-mode gradients. They are ordinary nodes, so they fuse and compile like any others.
//!
//! Each rule takes the gradient of a node's result, `g`, and gives that of one operand. Only
//! floats carry gradients: they stop at comparisons and at casts to integers.
//!
//! A rule is differentiated in turn, with its comparisons held fixed. So where it treats a point
//! apart, such as a zero, each side must be right around that point and not only at it.

mod arithmetic;
mod combining;
mod movement;

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tensorkiln_ir::{Graph, Node, Op, Result, Value};

use crate::{Builder, Sizes};

impl Builder {
    /// `x`, with no gradient through it.
    pub fn detach(&mut self, x: Value) -> Result<Value> {
        // `push` drops a cast to the same type, so one that is there can only mean this.
        let origin = self.origin().clone();
        self.graph.push(Op::Cast(self.dtype(x)), &[x], &origin)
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
        if let Some(&source) = sources.iter().find(|&&source| !self.dtype(source).is_float()) {
            let message = format!("there is no gradient with respect to {}", self.ty(source));
            return Err(self.error(message));
        }
        let (one, origin) = (self.full_like(loss, 1.0)?, self.origin().clone());
        let gradients = self.pull_back(&[(loss, one)], sources, &given.iter().copied().collect());
        self.set_origin(origin);
        gradients
    }

    /// Carries the gradient of each value in `seeds` back to `sources`.
    fn pull_back(
        &mut self,
        seeds: &[(Value, Value)],
        sources: &[Value],
        given: &FxHashSet<Value>,
    ) -> Result<Vec<Value>> {
        let active = self.depending_on(sources, given);
        let mut found = FxHashMap::default();
        // For a node with several results: the position and the gradient of each that has one.
        let mut of_results: FxHashMap<Value, Vec<(usize, Value)>> = FxHashMap::default();
        for &(value, g) in seeds {
            self.add_gradient(&mut found, value, g)?;
        }
        for y in self.graph.values().take(active.len()).rev() {
            let node = &self.graph[y];
            let is_wanted = |x: &Value| active[x.position()] && !self.stops_gradient(node);
            let is_reached = found.contains_key(&y) || of_results.contains_key(&y);
            if !is_reached || given.contains(&y) || !node.operands.iter().any(is_wanted) {
                continue;
            }
            let node = node.clone();
            self.set_origin(format!("gradient of {}", node.origin));
            let carries = |at: &usize| {
                active[node.operands[*at].position()] && self.dtype(node.operands[*at]).is_float()
            };
            let wanted: Vec<usize> = (0..node.operands.len()).filter(carries).collect();
            let gradients = match &node.op {
                &Op::Result(position) => {
                    of_results.entry(node.operands[0]).or_default().push((position, found[&y]));
                    continue;
                }
                Op::If { bodies, .. } if !node.op.has_effect() => {
                    self.branch_gradients(&node, bodies, &of_results[&y], &wanted)?
                }
                Op::If { .. } => return Err(self.error("a branch with effects has no gradient")),
                Op::While(_) => return Err(self.error("a while loop has no gradient")),
                Op::Bitcast(_) => return Err(self.error("a bitcast has no gradient")),
                Op::Call(call) => {
                    return Err(self.error(format!("the EnvFunc {:?} has no gradient", call.name)));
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
        let or_zero = |&x| found.get(&x).map_or_else(|| self.full_like(x, 0.0), |&g| Ok(g));
        sources.iter().map(or_zero).collect()
    }

    /// For each node, whether it changes with `sources`.
    fn depending_on(&self, sources: &[Value], given: &FxHashSet<Value>) -> Vec<bool> {
        let mut active = vec![false; self.graph.nodes().len()];
        sources.iter().for_each(|source| active[source.position()] = true);
        for value in self.graph.values().filter(|value| !given.contains(value)) {
            let (position, node) = (value.position(), &self.graph[value]);
            let reads_active = node.operands.iter().any(|x| active[x.position()]);
            active[position] |= reads_active && !self.stops_gradient(node);
        }
        active
    }

    fn stops_gradient(&self, node: &Node) -> bool {
        use tensorkiln_ir::graph::Unary::{Ceil, Floor, Round};
        match node.op {
            Op::Cast(dtype) => !dtype.is_float() || dtype == self.dtype(node.operands[0]),
            Op::Compare(_)
            | Op::ArgSort { .. }
            | Op::Suppress
            | Op::Forest(_)
            | Op::Unary(Floor | Ceil | Round) => true,
            _ => false,
        }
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

    /// A second branch, in which each side computes its values again and carries gradients back.
    fn branch_gradients(
        &mut self,
        node: &Node,
        bodies: &[Arc<Graph>; 2],
        of_results: &[(usize, Value)],
        wanted: &[usize],
    ) -> Result<Vec<Value>> {
        let mut sides = Vec::new();
        for body in bodies {
            let scope = self.begin_body();
            let forward = self.literally(|b| {
                let inputs: Result<Vec<_>> =
                    node.operands[1..].iter().map(|&x| b.detach(x)).collect();
                let inputs = inputs?;
                Ok((b.inline_with(body, &inputs, &mut Sizes::default())?, inputs))
            });
            // A side that does not fit these sizes is a fault only if taken, here as before.
            let may_fail = forward.is_err();
            let gradients = forward.and_then(|(outputs, inputs)| {
                let seeds: Vec<_> = of_results.iter().map(|&(at, g)| (outputs[at], g)).collect();
                let sources: Vec<_> = wanted.iter().map(|at| inputs[at - 1]).collect();
                self.pull_back(&seeds, &sources, &FxHashSet::default())
            });
            let side = self.end_body(scope, gradients);
            sides.push(if may_fail { side } else { Ok(side?) });
        }
        let if_false = sides.remove(1);
        self.branch(node.operands[0], [sides.remove(0), if_false])
    }
}
