//! Forward mode: a copy of a graph in which each value has its tangent beside it.
//!
//! Few rules are its own. An elementwise function scales a tangent as it does a gradient, a linear
//! one is applied to the tangents, and for any other the gradient's rule is transposed.

use rustc_hash::FxHashSet;
use tensorkiln_ir::graph::{Recurrence, Reduction};
use tensorkiln_ir::{Dim, Graph, Node, Op, Result, Value};

use super::{Differentiated, is_active, passes_gradient};
use crate::dependence::marked_outputs;
use crate::inline::renamed;
use crate::{Builder, Closure, Sizes, Steps};

#[derive(Clone, Copy)]
struct Dual {
    value: Value,
    /// `None` if the value does not change.
    tangent: Option<Value>,
}

fn values(duals: &[Dual]) -> Vec<Value> {
    duals.iter().map(|dual| dual.value).collect()
}

fn changing(duals: &[Dual]) -> Vec<bool> {
    duals.iter().map(|dual| dual.tangent.is_some()).collect()
}

/// Whether each output of `body` may have a tangent: see [`marked_outputs`].
fn changing_outputs(
    body: &Graph,
    inputs: &mut [bool],
    carried: std::ops::Range<usize>,
) -> Vec<bool> {
    let spread = |node: &Node, reads| {
        is_active(node, reads) && (node.ty.dtype.is_float() || node.op.has_results())
    };
    marked_outputs(body, inputs, &body.outputs[carried], &spread)
}

impl Builder {
    /// The results of `function` at `primals`, and then how they change along `tangents`.
    pub fn jvp(
        &mut self,
        function: &Closure,
        primals: &[Value],
        tangents: &[Value],
    ) -> Result<Vec<Value>> {
        let mut inputs = Vec::new();
        for (&value, &tangent) in primals.iter().zip(tangents) {
            let (ty, given) = (self.ty(value).clone(), self.ty(tangent));
            if ty.dtype.is_float() && ty.dtype != given.dtype {
                return Err(self.error(format!("{given} is given as the tangent of {ty}")));
            }
            let tangent = ty.dtype.is_float().then(|| self.coerce(tangent, &ty.shape));
            inputs.push(Dual { value, tangent: tangent.transpose()? });
        }
        inputs.extend(function.captured.iter().map(|&value| Dual { value, tangent: None }));
        let outputs = self.push_forward(&function.graph, &inputs, &Sizes::default())?;
        let tangents = outputs.iter().map(|&dual| self.tangent_or_zero(dual));
        Ok([values(&outputs), tangents.collect::<Result<_>>()?].concat())
    }

    /// The results of `function` at `x`, and then their Jacobians, with the axes of `x` last.
    pub fn forward_jacobians(&mut self, function: &Closure, x: Value) -> Result<Vec<Value>> {
        let (ty, basis) = (self.ty(x).clone(), self.basis(x)?);
        let column =
            self.function(std::slice::from_ref(&ty), |b, along| b.jvp(function, &[x], along))?;
        let mut results = self.vmap_sharing(&column, &[basis], function.graph.outputs.len())?;
        for columns in &mut results[function.graph.outputs.len()..] {
            let shape = [&self.shape(*columns)[1..], &ty.shape].concat();
            let moved = self.move_axis(*columns, 0, self.rank(*columns) - 1)?;
            *columns = self.reshape(moved, &shape)?;
        }
        Ok(results)
    }

    fn tangent_or_zero(&mut self, dual: Dual) -> Result<Value> {
        dual.tangent.map_or_else(|| self.full_like(dual.value, 0.0), Ok)
    }

    /// Each value, followed by its tangent if it `changes`.
    fn interleave(&mut self, duals: &[Dual], changes: &[bool]) -> Result<Vec<Value>> {
        let mut all = Vec::new();
        for (&dual, &changes) in duals.iter().zip(changes) {
            all.push(dual.value);
            all.extend(changes.then(|| self.tangent_or_zero(dual)).transpose()?);
        }
        Ok(all)
    }

    /// Undoes [`Builder::interleave`].
    fn pair_up(&mut self, all: &[Value], changes: &[bool]) -> Result<Vec<Dual>> {
        let mut next = 0;
        let pair = |&changes: &bool| {
            let (value, rest) = (all[next], &all[next + 1..]);
            next += 1 + usize::from(changes);
            let tangent = changes.then(|| self.coerce(rest[0], &self.shape(value)));
            Ok(Dual { value, tangent: tangent.transpose()? })
        };
        changes.iter().map(pair).collect()
    }

    fn push_forward(&mut self, graph: &Graph, inputs: &[Dual], sizes: &Sizes) -> Result<Vec<Dual>> {
        let outputs = graph.outputs.iter().map(|port| port.value);
        let floats = outputs.filter(|&value| graph.dtype(value).is_float());
        let (matters, mut sizes) = (graph.sources(floats, &[], passes_gradient), sizes.clone());
        let types = graph.inputs.iter().map(|port| graph.shape(port.value));
        for (shape, dual) in types.zip(inputs) {
            self.name_late_sizes(shape, dual.value, &mut sizes);
        }
        self.replay(graph, inputs, &mut sizes, &mut |b, value, operands, sizes| {
            let (node, changes) = (&graph[value], changing(operands).contains(&true));
            if matters[value.position()] && is_active(node, changes) {
                return b.dual_node(graph, node, operands, sizes);
            }
            let results = b.copy_node(graph, node, &values(operands), sizes)?;
            Ok(results.into_iter().map(|value| Dual { value, tangent: None }).collect())
        })
    }

    /// Lets the late sizes of `shape` be those of `value`.
    fn name_late_sizes(&self, shape: &[Dim], value: Value, sizes: &mut Sizes) {
        for (size, new) in shape.iter().zip(self.shape(value)) {
            if let Some(symbol) = size.as_symbol().filter(|symbol| symbol.is_late()) {
                sizes.entry(symbol.clone()).or_insert(new);
            }
        }
    }

    fn dual_node(
        &mut self,
        graph: &Graph,
        node: &Node,
        operands: &[Dual],
        sizes: &mut Sizes,
    ) -> Result<Vec<Dual>> {
        self.require_derivative(&node.op)?;
        let mut inputs = changing(operands);
        let mut results = match &node.op {
            Op::If { bodies, .. } => {
                let [a, b] =
                    bodies.each_ref().map(|it| changing_outputs(it, &mut inputs[1..], 0..0));
                let changes: Vec<bool> = a.into_iter().zip(b).map(|(a, b)| a || b).collect();
                let all = self.branch_like(operands[0].value, bodies, |b, body| {
                    let outputs = b.push_forward(body, &operands[1..], sizes)?;
                    b.interleave(&outputs, &changes)
                })?;
                self.pair_up(&all, &changes)?
            }
            Op::While(body) => {
                let carried = body.outputs.len() - 1;
                changing_outputs(body, &mut inputs[1..], 1..carried + 1);
                let ((initial, fixed), changes) =
                    (operands[1..].split_at(carried), &inputs[1..=carried]);
                let initial = self.interleave(initial, changes)?;
                let all = self.while_loop(operands[0].value, &initial, |b, state| {
                    let inputs = [&b.pair_up(state, changes)?, fixed].concat();
                    let outputs = b.push_forward(body, &inputs, sizes)?;
                    Ok((outputs[0].value, b.interleave(&outputs[1..], changes)?))
                })?;
                self.pair_up(&all, changes)?
            }
            Op::Recur(body, recurrence) => self.dual_recur(body, recurrence, operands, sizes)?,
            op => {
                let primals = values(operands);
                let results = self.copy_node(graph, node, &primals, sizes)?;
                let op = op.map_dims(&mut |size| renamed(size, sizes));
                let node = Node { op, operands: primals, ..node.clone() };
                self.set_origin(format!("tangent of {}", node.origin));
                let tangents = self.tangents(&node, operands, &results, sizes)?;
                let pairs = results.into_iter().zip(tangents);
                let dual = |(value, tangent)| Dual {
                    value,
                    tangent: self.dtype(value).is_float().then_some(tangent),
                };
                return Ok(pairs.map(dual).collect());
            }
        };
        for (ty, dual) in node.op.results().unwrap_or_default().iter().zip(&mut results) {
            self.name_late_sizes(&ty.shape, dual.value, sizes);
            let shape: Vec<Dim> = ty.shape.iter().map(|size| renamed(size, sizes)).collect();
            dual.value = self.coerce(dual.value, &shape)?;
            dual.tangent = dual.tangent.map(|tangent| self.coerce(tangent, &shape)).transpose()?;
        }
        Ok(results)
    }

    fn dual_recur(
        &mut self,
        body: &Graph,
        recurrence: &Recurrence,
        operands: &[Dual],
        sizes: &Sizes,
    ) -> Result<Vec<Dual>> {
        let (mut inputs, carried) = (changing(operands), recurrence.carried);
        let mut outputs = changing_outputs(body, &mut inputs, 0..carried);
        outputs[..carried].copy_from_slice(&inputs[..carried]);
        let (initial, scanned, fixed) = recurrence.split(operands);
        let initial = self.interleave(initial, &inputs)?;
        let scanned = self.interleave(scanned, &inputs[carried..])?;
        let all = self.recur(&Steps::of(recurrence, sizes), &initial, &scanned, |b, taken| {
            let taken = b.pair_up(taken, &inputs[..carried + recurrence.scanned])?;
            let yielded = b.push_forward(body, &[&taken, fixed].concat(), sizes)?;
            b.interleave(&yielded, &outputs)
        })?;
        self.pair_up(&all, &[&outputs, &inputs[..carried]].concat())
    }

    /// The tangents of the `results` of a node that has no body.
    fn tangents(
        &mut self,
        node: &Node,
        operands: &[Dual],
        results: &[Value],
        sizes: &Sizes,
    ) -> Result<Vec<Value>> {
        let known = operands.iter().enumerate().filter_map(|(at, dual)| Some((at, dual.tangent?)));
        let (wanted, tangents): (Vec<usize>, Vec<Value>) = known.unzip();
        let is_product = matches!(node.op, Op::MatMul { .. } | Op::Conv(_));
        if is_linear(&node.op) {
            let each = |&dual: &Dual| match self.dtype(dual.value).is_float() {
                true => self.tangent_or_zero(dual),
                false => Ok(dual.value),
            };
            let operands: Result<Vec<Value>> = operands.iter().map(each).collect();
            return Ok(vec![self.push(node.op.clone(), &operands?)?]);
        } else if is_product || node.op.is_elementwise() {
            let mut sum = None;
            for (at, tangent) in wanted.into_iter().zip(tangents) {
                let mut factors = node.operands.clone();
                factors[at] = tangent;
                let term = match is_product {
                    true => self.push(node.op.clone(), &factors)?,
                    false => self.operand_gradient(node, results[0], tangent, at)?,
                };
                sum = Some(sum.map_or(Ok(term), |sum| self.add(sum, term))?);
            }
            return Ok(Vec::from_iter(sum));
        }
        self.literally(|b| {
            // The gradients are linear in these, so their values are never needed.
            let mut seeds = Vec::new();
            for &y in results {
                seeds.push(b.full_like(y, 0.0).and_then(|zeros| b.duplicate(zeros))?);
            }
            let gradients = match node.op.compound::<Differentiated>() {
                Some(mark) => {
                    let mark = Differentiated { rule: mark.rule.renamed(sizes)?, ..*mark };
                    let given: Vec<_> = seeds.iter().copied().enumerate().collect();
                    b.marked_gradients(&mark, &node.operands, results, &given, &wanted)?
                }
                None => {
                    let each = |&at: &usize| b.operand_gradient(node, results[0], seeds[0], at);
                    wanted.iter().map(each).collect::<Result<_>>()?
                }
            };
            let pairs: Vec<_> = gradients.into_iter().zip(tangents).collect();
            b.pull_back(&pairs, &seeds, &FxHashSet::default())
        })
    }
}

/// Whether `op` is linear in its float operands, taken together.
fn is_linear(op: &Op) -> bool {
    use Op::*;
    use Reduction::Sum;
    op.is_view()
        || matches!(op, Select | Cast(_) | Demote(_) | Pad { .. } | Concat(_) | UpdateSlice(_))
        || matches!(op, Gather | Scatter(None | Some(Sum)) | Reduce(Sum, _) | Scan(Sum))
}
