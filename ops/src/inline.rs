//! Copying one graph into another.
//!
//! Branches and loops are built anew, so their late sizes get fresh names, and operands that have
//! become constants move into their bodies.

use rustc_hash::FxHashMap;
use tensorkiln_ir::graph::Guard;
use tensorkiln_ir::{Atom, Dim, Graph, Node, Op, Result, Symbol, TensorType, Value};

use crate::gradient::Differentiated;
use crate::{Builder, Steps};

/// The sizes that take the place of a copied graph's named and late sizes. Others stay.
pub type Sizes = FxHashMap<Symbol, Dim>;

/// Gives all that a node yields, from its operands.
type Rule<'a, T> = &'a mut dyn FnMut(&mut Builder, Value, &[T], &mut Sizes) -> Result<Vec<T>>;

pub(crate) fn renamed(size: &Dim, sizes: &Sizes) -> Dim {
    size.substitute(&mut |atom| match atom {
        Atom::Symbol(symbol) => sizes.get(symbol).cloned(),
        _ => None,
    })
}

impl Builder {
    /// Adds the nodes and guards of `graph`, applied to `operands`, and gives its outputs. Its
    /// named sizes are taken from the operands.
    pub fn inline(&mut self, graph: &Graph, operands: &[Value]) -> Result<Vec<Value>> {
        let mut sizes = Sizes::default();
        for (input, &operand) in graph.inputs.iter().zip(operands) {
            for (size, given) in graph.shape(input.value).iter().zip(self.shape(operand)) {
                if let Some(symbol) = size.as_symbol() {
                    sizes.entry(symbol.clone()).or_insert(given);
                }
            }
        }
        self.inline_with(graph, operands, &mut sizes)
    }

    /// As [`Builder::inline`], with the sizes given. The graph's own late sizes are added to them.
    pub fn inline_with(
        &mut self,
        graph: &Graph,
        operands: &[Value],
        sizes: &mut Sizes,
    ) -> Result<Vec<Value>> {
        if operands.len() != graph.inputs.len() {
            let (taken, given) = (graph.inputs.len(), operands.len());
            return Err(self.error(format!("the graph takes {taken} tensors, not {given}")));
        }
        let mut inputs = Vec::new();
        for (input, &operand) in graph.inputs.iter().zip(operands) {
            let (taken, given) = (&graph[input.value].ty, self.ty(operand));
            if taken.dtype != given.dtype {
                return Err(self.error(format!("input {:?} is {taken}, not {given}", input.name)));
            }
            let shape: Vec<Dim> = taken.shape.iter().map(|size| renamed(size, sizes)).collect();
            inputs.push(self.coerce(operand, &shape)?);
        }
        self.replay(graph, &inputs, sizes, &mut |b, value, operands, sizes| {
            b.copy_node(graph, &graph[value], operands, sizes)
        })
    }

    /// Adds the guards of `graph`, and what `rule` makes of each node but inputs and results. A `T`
    /// stands for one of its values.
    pub(crate) fn replay<T: Copy>(
        &mut self,
        graph: &Graph,
        inputs: &[T],
        sizes: &mut Sizes,
        rule: Rule<'_, T>,
    ) -> Result<Vec<T>> {
        let origin = self.origin().clone();
        let outputs = self.replay_nodes(graph, inputs, sizes, rule);
        self.set_origin(origin);
        outputs
    }

    fn replay_nodes<T: Copy>(
        &mut self,
        graph: &Graph,
        inputs: &[T],
        sizes: &mut Sizes,
        rule: Rule<'_, T>,
    ) -> Result<Vec<T>> {
        // Guards go first where they can: their messages are better than those of the nodes.
        let (late, early): (Vec<_>, Vec<_>) = graph
            .guards
            .iter()
            .partition(|guard| guard.condition.dims().into_iter().any(Dim::is_late));
        early.into_iter().try_for_each(|guard| self.copy_guard(guard, sizes))?;
        let mut copies: Vec<Vec<T>> = Vec::new();
        for (value, node) in graph.values().zip(graph.nodes()) {
            copies.push(match node.op {
                Op::Input(position, _) => vec![inputs[position]],
                Op::Result(position) => vec![copies[node.operands[0].position()][position]],
                _ => {
                    let operands: Vec<_> =
                        node.operands.iter().map(|v| copies[v.position()][0]).collect();
                    self.set_origin(node.origin.clone());
                    rule(self, value, &operands, sizes)?
                }
            });
        }
        late.into_iter().try_for_each(|guard| self.copy_guard(guard, sizes))?;
        Ok(graph.outputs.iter().map(|output| copies[output.value.position()][0]).collect())
    }

    /// Adds a guard of another graph.
    pub fn copy_guard(&mut self, guard: &Guard, sizes: &Sizes) -> Result<()> {
        let condition = guard.condition.map(|size| renamed(size, sizes));
        self.guard(condition, || guard.message.to_string())
    }

    /// Adds a node of `graph`, other than an input or a result, and gives all that it yields.
    pub fn copy_node(
        &mut self,
        graph: &Graph,
        node: &Node,
        operands: &[Value],
        sizes: &mut Sizes,
    ) -> Result<Vec<Value>> {
        self.set_origin(node.origin.clone());
        match &node.op {
            Op::DefineSize(symbol) => {
                let bound = symbol.bound().map(|bound| renamed(bound, sizes));
                sizes.insert(symbol.clone(), self.define_size(operands[0], bound)?);
                Ok(vec![operands[0]])
            }
            Op::If { bodies, results } => {
                let mut copy =
                    |body| self.body(|b| b.inline_with(body, &operands[1..], &mut sizes.clone()));
                let copies = [copy(&bodies[0]), copy(&bodies[1])];
                let values = self.branch(operands[0], copies)?;
                for (position, (ty, &value)) in results.iter().zip(&values).enumerate() {
                    let arms =
                        bodies.each_ref().map(|body| body.shape(body.outputs[position].value));
                    for (axis, (size, new)) in ty.shape.iter().zip(self.shape(value)).enumerate() {
                        let is_defined_here = arms.iter().all(|arm| arm[axis] != *size);
                        sizes.extend(
                            size.as_symbol().filter(|_| is_defined_here).map(|s| (s.clone(), new)),
                        );
                    }
                }
                let shapes =
                    results.iter().map(|ty| ty.shape.iter().map(|size| renamed(size, sizes)));
                let pairs = values.into_iter().zip(shapes);
                pairs.map(|(value, shape)| self.coerce(value, &shape.collect::<Vec<_>>())).collect()
            }
            op if let Some(mark) = op.compound::<Differentiated>() => {
                let (results, inputs) = operands.split_at(mark.results);
                self.differentiated(mark.rule.renamed(sizes)?, results, inputs)
            }
            Op::Recur(body, recurrence) => {
                let (initial, scanned, fixed) = recurrence.split(operands);
                let steps = Steps::of(recurrence, sizes);
                self.recur(&steps, initial, scanned, |b, inputs| {
                    b.inline_with(body, &[inputs, fixed].concat(), &mut sizes.clone())
                })
            }
            Op::While(body) => self.copy_loop(graph, node, body, operands, sizes),
            Op::Call(_) => {
                self.push_several(node.op.map_dims(&mut |size| renamed(size, sizes)), operands)
            }
            op => Ok(vec![self.push(op.map_dims(&mut |size| renamed(size, sizes)), operands)?]),
        }
    }

    fn copy_loop(
        &mut self,
        graph: &Graph,
        node: &Node,
        body: &Graph,
        operands: &[Value],
        sizes: &mut Sizes,
    ) -> Result<Vec<Value>> {
        let (initial, fixed) = operands[1..].split_at(body.outputs.len() - 1);
        let mut types: Vec<TensorType> = initial.iter().map(|&x| self.ty(x).clone()).collect();
        for ((ty, input), &first) in types.iter_mut().zip(&body.inputs).zip(&node.operands[1..]) {
            let axes = body.shape(input.value).iter().zip(graph.shape(first));
            for (new, (size, first)) in ty.shape.iter_mut().zip(axes) {
                if let Some(symbol) = size.as_symbol().filter(|_| size != first) {
                    let bound =
                        symbol.bound().and_then(|bound| renamed(bound, sizes).upper_bound());
                    *new = self.late_symbol(bound).into();
                    sizes.insert(symbol.clone(), new.clone());
                }
            }
        }
        let copy = self.body(|b| {
            let inputs = [&b.carried(&types)?, fixed].concat();
            b.inline_with(body, &inputs, &mut sizes.clone())
        });
        let runs = self.as_uniform(operands[0]).is_some_and(|holds| holds.bits() != 0);
        let copy = match copy {
            Err(error) if !runs => self.failing_pass(&types, &error),
            copy => copy,
        }?;
        let results = self.repeat(operands[0], initial, &mut types, copy)?;
        results.ok_or_else(|| self.error("a size that the loop carries varies at these sizes"))
    }
}
