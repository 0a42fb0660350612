//! Values whose gradient is given by a rule, and not by how they were computed.
//!
//! Only a [literal](Builder::literal) builder marks them, so a finished graph has no mark.

use std::sync::Arc;

use tensorkiln_ir::graph::{Compound, Resolve};
use tensorkiln_ir::{Array, Graph, Op, Result, TensorType, Value};

use crate::{Builder, Closure, Sizes};

/// Of (results.., inputs..): the results as they are. They were computed from detached inputs.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Differentiated {
    pub rule: Rule,
    pub results: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Rule {
    /// No gradient passes.
    Zero,
    Solve,
    SolveTriangular {
        lower: bool,
    },
    Cholesky,
    Determinant,
    LogDeterminant,
    /// Maps (inputs.., results.., the results' gradients.., captured..) to the inputs' gradients.
    /// What it captured follows the inputs, and gets none.
    Given(Arc<Graph>),
}

impl Rule {
    pub fn renamed(&self, sizes: &Sizes) -> Result<Self> {
        Ok(match self {
            Self::Given(graph) if !sizes.is_empty() => {
                Self::Given(graph.specialize(&|symbol| sizes.get(symbol).cloned())?.into())
            }
            rule => rule.clone(),
        })
    }
}

impl Compound for Differentiated {
    fn describe(&self) -> String {
        "differentiated".to_owned()
    }

    fn evaluate(&self, operands: &[&Array], _: &[TensorType], _: Resolve) -> Result<Vec<Array>> {
        Ok(operands[..self.results].iter().copied().cloned().collect())
    }
}

impl Builder {
    pub(crate) fn differentiated(
        &mut self,
        rule: Rule,
        results: &[Value],
        inputs: &[Value],
    ) -> Result<Vec<Value>> {
        if !self.is_literal {
            return Ok(results.to_vec());
        }
        let types = results.iter().map(|&x| self.ty(x).clone()).collect();
        let mark = Arc::new(Differentiated { rule, results: results.len() });
        self.push_several(Op::Compound(mark, types), &[results, inputs].concat())
    }

    /// What `compute` makes of `inputs`, with the gradient that `rule` gives.
    pub(crate) fn by_rule(
        &mut self,
        rule: Rule,
        inputs: &[Value],
        compute: impl FnOnce(&mut Self, &[Value]) -> Result<Value>,
    ) -> Result<Value> {
        let detached = self.differentiated(Rule::Zero, inputs, &[])?;
        let result = compute(self, &detached)?;
        Ok(self.differentiated(rule, &[result], inputs)?[0])
    }

    /// `results`, which were computed from `inputs` [detached](Builder::detach). `backward` maps
    /// (inputs.., results.., the results' gradients..) to the inputs' gradients.
    pub fn with_gradient(
        &mut self,
        results: &[Value],
        inputs: &[Value],
        backward: Closure,
    ) -> Result<Vec<Value>> {
        for (&input, port) in inputs.iter().zip(&backward.graph.outputs) {
            let (taken, given) = (self.ty(input), &backward.graph[port.value].ty);
            let clash = taken.shape.iter().zip(&given.shape).any(|(a, b)| a.differs_from(b));
            if taken.dtype.is_float() && (clash || taken.rank() != given.rank()) {
                return Err(self.error(format!("{given} is given as the gradient of {taken}")));
            }
        }
        let inputs = [inputs, &backward.captured].concat();
        self.differentiated(Rule::Given(backward.graph.into()), results, &inputs)
    }

    /// The gradients of the `wanted` operands of a mark that yields `results`.
    pub(super) fn marked_gradients(
        &mut self,
        mark: &Differentiated,
        operands: &[Value],
        results: &[Value],
        of_results: &[(usize, Value)],
        wanted: &[usize],
    ) -> Result<Vec<Value>> {
        if wanted.first().is_some_and(|&at| at < mark.results) {
            let message =
                "its function captures a tensor that needs a gradient: make that an input";
            return Err(self.error(message));
        }
        let (inputs, mut seeds) = (&operands[mark.results..], Vec::new());
        for (position, &y) in results.iter().enumerate() {
            let known = of_results.iter().find(|&&(at, _)| at == position);
            seeds.push(known.map_or_else(|| self.full_like(y, 0.0), |&(_, g)| Ok(g))?);
        }
        let gradients = match &mark.rule {
            Rule::Given(backward) => {
                let (own, captured) = inputs.split_at(backward.outputs.len());
                let operands = [own, results, &seeds, captured].concat();
                self.inline_with(backward, &operands, &mut Sizes::default())?
            }
            rule => self.linalg_gradients(rule, inputs, results[0], seeds[0])?,
        };
        let gradient = |&at: &usize| match gradients.get(at - mark.results) {
            Some(&g) => Ok(g),
            None => self.full_like(operands[at], 0.0),
        };
        wanted.iter().map(gradient).collect()
    }
}
