//! The reference interpreter: what a graph means, written as plainly as possible.
//!
//! Tests hold compiled code against it, and constant folding borrows its single nodes. It shares
//! no code with the compiler, and no part of a compiled model runs in it.

mod elements;
mod movement;
mod node;
mod recur;
mod sums;
mod suppress;

use rustc_hash::FxHashMap;

pub use node::{apply, evaluate};

use super::{Graph, Guard, HostCall, Node, Op, Recurrence, TensorType};
use crate::{Array, Dim, Error, Result, Symbol, bail, ensure};

/// Answers an [`Op::Call`], given its operands and the fixed types of its results.
pub type HostFn<'a> = dyn FnMut(&HostCall, &[&Array]) -> Result<Vec<Array>> + 'a;

/// Runs a graph that calls no host function.
pub fn interpret(graph: &Graph, inputs: &[Array]) -> Result<Vec<Array>> {
    interpret_with(graph, inputs, &mut |call, _| bail!("no function is named {:?}", call.name))
}

/// Runs a graph, passing each [`Op::Call`] to `host`. Every [`Op::RandomKey`] is zeros.
pub fn interpret_with(graph: &Graph, inputs: &[Array], host: &mut HostFn) -> Result<Vec<Array>> {
    let expected = graph.inputs.len();
    ensure!(inputs.len() == expected, "{} inputs are given for {expected}", inputs.len());
    let mut sizes = SizeValues::default();
    for (port, array) in graph.inputs.iter().zip(inputs) {
        for (dim, &size) in graph.shape(port.value).iter().zip(array.shape()) {
            if let Some(symbol) = dim.as_symbol() {
                sizes.0.entry(key(symbol)).or_insert(size as i64);
            }
        }
    }
    run(graph, inputs, sizes, host)
}

/// The values of the named sizes. A late size is told by its name, whatever its bound has become.
#[derive(Clone, Default)]
struct SizeValues(FxHashMap<(bool, Box<str>), i64>);

fn key(symbol: &Symbol) -> (bool, Box<str>) {
    (symbol.is_late(), symbol.name().into())
}

impl SizeValues {
    /// The number that `dim` is, or `dim` itself while one of its sizes is unknown.
    fn resolve(&self, dim: &Dim) -> Dim {
        dim.eval(&|symbol| self.0.get(&key(symbol)).copied()).map_or_else(|| dim.clone(), Dim::from)
    }

    fn resolve_type(&self, ty: &TensorType) -> TensorType {
        TensorType::new(ty.dtype, ty.shape.iter().map(|dim| self.resolve(dim)))
    }

    fn define(&mut self, symbol: &Symbol, size: i64) -> Result<()> {
        ensure!(size >= 0, "the size {size} is negative");
        if let Some(bound) = symbol.bound().and_then(|bound| self.resolve(bound).as_const()) {
            ensure!(size <= bound, "the size {size} is more than its bound of {bound}");
        }
        self.0.insert(key(symbol), size);
        Ok(())
    }

    /// Gives the late sizes of `types` the values that they have in `arrays`.
    fn define_from(&mut self, types: &[TensorType], arrays: &[Array]) -> Result<()> {
        let axes = types.iter().zip(arrays).flat_map(|(ty, x)| ty.shape.iter().zip(x.shape()));
        for (dim, &size) in axes {
            if let Some(symbol) = dim.as_symbol().filter(|symbol| symbol.is_late()) {
                self.define(symbol, size as i64)?;
            }
        }
        Ok(())
    }

    /// Checks the guards whose sizes are known, and returns the others.
    fn check<'a>(&self, guards: impl IntoIterator<Item = &'a Guard>) -> Result<Vec<&'a Guard>> {
        let mut open = Vec::new();
        for guard in guards {
            let condition = guard.condition.map(|dim| self.resolve(dim));
            if condition.dims().iter().all(|dim| dim.as_const().is_some()) {
                ensure!(condition.decide() == Some(true), "{}", guard.message);
            } else {
                open.push(guard);
            }
        }
        Ok(open)
    }
}

fn run(
    graph: &Graph,
    inputs: &[Array],
    mut sizes: SizeValues,
    host: &mut HostFn,
) -> Result<Vec<Array>> {
    for (port, array) in graph.inputs.iter().zip(inputs) {
        let ty = sizes.resolve_type(&graph[port.value].ty);
        ensure!(array.ty() == ty, "input {:?} is {}, but must be {ty}", port.name, array.ty());
    }
    let mut open_guards = sizes.check(&graph.guards)?;
    let mut uses = vec![0usize; graph.nodes().len()];
    let operands = graph.nodes().iter().flat_map(|node| &node.operands);
    for value in operands.chain(graph.outputs.iter().map(|port| &port.value)) {
        uses[value.position()] += 1;
    }
    let mut values: Vec<Vec<Array>> = Vec::with_capacity(uses.len());
    for node in graph.nodes() {
        let known = sizes.0.len();
        let results = match node.op {
            Op::Input(position, _) => vec![inputs[position].clone()],
            Op::Result(position) => vec![values[node.operands[0].position()][position].clone()],
            _ => {
                let operands: Vec<_> =
                    node.operands.iter().map(|value| &values[value.position()][0]).collect();
                step(node, &operands, &mut sizes, host)?
            }
        };
        values.push(results);
        if sizes.0.len() > known {
            open_guards = sizes.check(open_guards)?;
        }
        for operand in &node.operands {
            uses[operand.position()] -= 1;
            if uses[operand.position()] == 0 {
                values[operand.position()].clear();
            }
        }
    }
    if let Some(guard) = open_guards.first() {
        bail!("{}", guard.message);
    }
    Ok(graph.outputs.iter().map(|port| values[port.value.position()][0].clone()).collect())
}

fn step(
    node: &Node,
    operands: &[&Array],
    sizes: &mut SizeValues,
    host: &mut HostFn,
) -> Result<Vec<Array>> {
    let here = |error: Error| error.at(&node.origin);
    let owned = |arrays: &[&Array]| arrays.iter().copied().cloned().collect::<Vec<_>>();
    let is_true = |condition: &Array| condition.get(0).bits() != 0;
    match &node.op {
        Op::DefineSize(symbol) => {
            sizes.define(symbol, operands[0].get(0).to_i128() as i64).map_err(here)?;
            Ok(owned(operands))
        }
        Op::RandomKey { .. } => Ok(vec![Array::vector(vec![0u64; 3])]),
        Op::If { bodies, results } => {
            let body = &bodies[usize::from(!is_true(operands[0]))];
            let outputs = run(body, &owned(&operands[1..]), sizes.clone(), host)?;
            sizes.define_from(results, &outputs).map_err(here)?;
            Ok(outputs)
        }
        Op::While(body) => {
            let types = node.op.results().unwrap_or_default();
            let (mut again, mut inputs) = (is_true(operands[0]), owned(&operands[1..]));
            sizes.define_from(&types, &inputs).map_err(here)?;
            while again {
                let outputs = run(body, &inputs, sizes.clone(), host)?;
                again = is_true(&outputs[0]);
                inputs[..types.len()].clone_from_slice(&outputs[1..]);
                sizes.define_from(&types, &inputs).map_err(here)?;
            }
            inputs.truncate(types.len());
            Ok(inputs)
        }
        Op::Recur(body, recurrence) => {
            let types = node.op.results().unwrap_or_default();
            let types: Vec<_> = types.iter().map(|ty| sizes.resolve_type(ty)).collect();
            let steps = sizes.resolve(&recurrence.steps);
            let step = &mut |inputs: &[Array]| run(body, inputs, sizes.clone(), host);
            recur::recur(&Recurrence { steps, ..*recurrence }, operands, &types, step)
        }
        Op::Compound(operator, types) => {
            let types: Vec<_> = types.iter().map(|ty| sizes.resolve_type(ty)).collect();
            operator.evaluate(operands, &types, &|dim| sizes.resolve(dim)).map_err(here)
        }
        Op::Call(call) => {
            let results = call.results.iter().map(|ty| sizes.resolve_type(ty)).collect();
            let call = HostCall { results, ..HostCall::clone(call) };
            let outputs = host(&call, operands).map_err(here)?;
            let types: Vec<TensorType> = outputs.iter().map(Array::ty).collect();
            ensure!(types == call.results, "{}: the results have the wrong types", node.origin);
            Ok(outputs)
        }
        Op::Extension(operator, ty) => {
            let ty = sizes.resolve_type(ty);
            let result =
                operator.evaluate(operands, &ty, &|dim| sizes.resolve(dim)).map_err(here)?;
            ensure!(result.ty() == ty, "{}: the result is {}, not {ty}", node.origin, result.ty());
            Ok(vec![result])
        }
        op => {
            let op = op.map_dims(&mut |dim| sizes.resolve(dim));
            Ok(vec![evaluate(&op, operands, &sizes.resolve_type(&node.ty)).map_err(here)?])
        }
    }
}
