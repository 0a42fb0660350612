//! Capturing a closure as a body, and making trees of the results.

use tensorkiln_ir::{self as ir, Value};
use tensorkiln_ops::{Body, Builder, Closure};

use crate::tensor::lazy::programs;
use crate::tensor::trace::{Trace, fail, is_active, with};
use crate::tree::Flattener;
use crate::{Error, Parser, Result, Tensor, Tree, flatten, map_tensors};

/// Runs `work` in this thread's trace. If there is none, it gets its own, which runs at once.
pub(super) fn traced<T: Tree>(work: impl FnOnce() -> T) -> T {
    if is_active() {
        return work();
    }
    let (trace, tree) = Trace::new(programs()).run_around(work);
    let tensors = trace.and_then(|mut trace| trace.compute(&flatten(&tree)));
    rebuild(tree, tensors)
}

/// The type of each tensor of `tree`.
pub(super) fn types<T: Tree>(tree: &T) -> Result<Vec<ir::TensorType>> {
    flatten(tree).into_iter().map(Tensor::ir_type).collect()
}

/// The type of one element along the first axis of each tensor of `tree`.
pub(super) fn element_types<T: Tree>(origin: &ir::Origin, tree: &T) -> Result<Vec<ir::TensorType>> {
    let element = |ty: ir::TensorType| match &ty.shape[..] {
        [_, rest @ ..] => Ok(ir::TensorType::new(ty.dtype, rest)),
        [] => Err(Error::new(format!("{origin}: {ty} has no axis to go along"))),
    };
    types(tree)?.into_iter().map(element).collect()
}

/// Captures `function` on a tree like `argument` whose tensors have `types`, and gives its result.
pub(super) fn capture<A: Tree + Clone, R: Tree>(
    origin: &ir::Origin,
    argument: &A,
    types: Result<Vec<ir::TensorType>>,
    function: impl FnOnce(&A) -> R,
) -> (R, Result<Body>) {
    let (result, body) = capture_body(origin, types.as_deref().unwrap_or_default(), |inputs| {
        (function(&rebuild(argument.clone(), types.clone().and(inputs))), None)
    });
    (result, types.and(body))
}

/// What `build` makes of a captured function and some operands.
pub(super) fn apply_closure(
    origin: ir::Origin,
    body: Result<Body>,
    operands: &[&Tensor],
    build: impl FnOnce(&mut Builder, Closure, &[Value]) -> ir::Result<Vec<Value>>,
) -> Result<Vec<Tensor>> {
    let body = body?;
    with(|trace| trace.apply(origin, operands, |b, values| build(b, b.closure(&body)?, values)))
}

/// Captures a closure, which gets the carried tensors and gives a tree and perhaps a condition.
pub(super) fn capture_body<T: Tree>(
    origin: &ir::Origin,
    carried: &[ir::TensorType],
    closure: impl FnOnce(Result<Vec<Tensor>>) -> (T, Option<Tensor>),
) -> (T, Result<Body>) {
    let mut scope = None;
    let (tree, condition) = closure(with(|trace| {
        scope = Some(trace.begin_body());
        trace.carried(carried)
    }));
    let body = with(|trace| {
        let scope = scope.ok_or_else(|| Error::new("the body never began"))?;
        trace.end_body(scope, origin, &Vec::from_iter(condition.iter().chain(flatten(&tree))))
    });
    (tree, body)
}

pub(super) fn structure<T: Tree>(tree: &T) -> (crate::tree::Key, usize) {
    let mut flattener = Flattener::new();
    tree.flatten(&mut flattener);
    (flattener.key, flattener.tensors.len())
}

/// A tree like `template` that holds `tensors`, or else their error.
pub(super) fn rebuild<T: Tree>(template: T, tensors: Result<Vec<Tensor>>) -> T {
    let tree = tensors.and_then(|tensors| Parser::new(tensors, &[]).finish_with(&template));
    tree.unwrap_or_else(|error| with_error(template, error))
}

/// Puts `error` in the place of each tensor. The tree may have none, so the call fails too.
pub(super) fn with_error<T: Tree>(tree: T, error: Error) -> T {
    fail(error.clone());
    map_tensors(&tree, |_| Tensor::deferred_error(error.clone())).unwrap_or(tree)
}
