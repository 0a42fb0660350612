//! Replacing named sizes throughout a graph.

use std::sync::Arc;

use super::{Condition, Graph, Guard, Op, Port, TensorType};
use crate::{Array, Atom, Dim, Result, Scalar, Symbol, ensure};

impl Graph {
    /// The graph with each size that `bind` answers for replaced. Every value keeps its position.
    ///
    /// A guard that now fails is an error. A branch or a loop's body that the sizes no longer fit
    /// is a fault only if it runs.
    pub fn specialize(&self, bind: &dyn Fn(&Symbol) -> Option<Dim>) -> Result<Graph> {
        let mut change = |dim: &Dim| {
            dim.substitute(&mut |atom| match atom {
                Atom::Symbol(symbol) => bind(symbol),
                _ => None,
            })
        };
        let mut graph = Graph { nodes: Vec::new(), guards: Vec::new(), ..self.clone() };
        for Guard { condition, message } in &self.guards {
            let condition = condition.map(&mut change);
            ensure!(condition.decide() != Some(false), "{message}");
            if condition.decide().is_none() {
                graph.guards.push(Guard { condition, message: message.clone() });
            }
        }
        for node in &self.nodes {
            let mut op = node.op.map_dims(&mut change);
            match &mut op {
                Op::If { bodies, results } => {
                    for body in bodies {
                        *body = Arc::new(body.specialize(bind).or_else(|error| {
                            let inputs = node.operands[1..].iter().map(|&v| graph[v].ty.clone());
                            Graph::failing(inputs, results, &error.to_string())
                        })?);
                    }
                }
                Op::While(body) => {
                    *body = Arc::new(body.specialize(bind).or_else(|error| {
                        let ty = |port: &Port| {
                            let ty = &body[port.value].ty;
                            TensorType::new(ty.dtype, ty.shape.iter().map(&mut change))
                        };
                        let inputs: Vec<TensorType> = body.inputs.iter().map(ty).collect();
                        let again = [body[body.outputs[0].value].ty.clone()];
                        let results = [&again, &inputs[..body.outputs.len() - 1]].concat();
                        Graph::failing(inputs, &results, &error.to_string())
                    })?);
                }
                Op::Recur(body, _) => *body = Arc::new(body.specialize(bind)?),
                _ => {}
            }
            graph.push(op, &node.operands, &node.origin)?;
        }
        Ok(graph)
    }

    /// A body that fails with `message` if it runs, and has the types that its branch needs.
    pub fn failing(
        inputs: impl IntoIterator<Item = TensorType>,
        results: &[TensorType],
        message: &str,
    ) -> Result<Graph> {
        let (mut graph, origin) = (Graph::default(), Arc::from(message));
        for ty in inputs {
            graph.input("", ty)?;
        }
        for ty in results {
            let zero = Array::scalar(Scalar::from_i64(ty.dtype, 0));
            let zero = graph.push(Op::Constant(zero.reshape(vec![1; ty.rank()])?), &[], &origin)?;
            let known = ty.shape.iter().map(|size| match size.as_symbol() {
                Some(symbol) if symbol.is_late() => Dim::ONE,
                _ => size.clone(),
            });
            let result = graph.push(Op::Broadcast(known.collect()), &[zero], &origin)?;
            graph.output("", result);
        }
        let condition = Condition::Equal(Dim::ZERO, Dim::ONE);
        graph.guards.push(Guard { condition, message: origin });
        Ok(graph)
    }
}
