//! Finds the work on constants that can be done once, and writes it down as recipes.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tensorkiln_ir::program::Blob;
use tensorkiln_ir::{Graph, Node, Op, Result, Value};

/// A precomputed value may have this many times the elements of the constants that it comes from.
/// One that grows more, such as a mask made from two ranges, is cheaper to compute in place.
const GROWTH: usize = 4;

/// No step of a recipe that a model asks for has more elements than this, which bounds the work
/// that loading does. Anything larger is left to the call.
const MAX_RECIPE_ELEMENTS: usize = 1 << 31;

/// A constant up to this size is copied into a recipe, so that it can be folded or shared.
const INLINE_BYTES: usize = 8;

/// Whether `node` depends on nothing but constants, given which of its operands do.
pub fn is_constant(node: &Node, operand_is_constant: impl Fn(Value) -> bool) -> bool {
    let at_run_time = match &node.op {
        Op::Input(..) | Op::DefineSize(_) | Op::Contiguous | Op::Sizes(_) => true,
        Op::RandomKey { .. } => true,
        // A fault must come from the call that meets it.
        Op::Gather | Op::Scatter(_) => true,
        Op::If { .. } | Op::While(_) | Op::Call(_) | Op::Tiled(_) => true,
        op => {
            let mut symbolic = false;
            if !matches!(op, Op::Constant(_)) && !op.is_elementwise() {
                op.map_dims(&mut |dim| {
                    symbolic |= dim.as_const().is_none();
                    dim.clone()
                });
            }
            symbolic
        }
    };
    !at_run_time && node.operands.iter().all(|&operand| operand_is_constant(operand))
}

/// [`is_constant`] of each node.
pub fn constants(graph: &Graph) -> Vec<bool> {
    let mut constant = Vec::with_capacity(graph.nodes().len());
    for node in graph.nodes() {
        constant.push(is_constant(node, |operand| constant[operand.position()]));
    }
    constant
}

/// The value that `value` is a reshape of, or itself. The two have the same bytes.
pub fn before_reshapes(graph: &Graph, mut value: Value) -> Value {
    while let Op::Reshape(_) = graph[value].op {
        value = graph[value].operands[0];
    }
    value
}

/// For each node, whether kernels read it from params rather than compute it.
pub fn precomputed(graph: &Graph, recipes: bool) -> Vec<bool> {
    let constant = constants(graph);
    // The elements of the constants under each node, counting a shared one at each use.
    let mut sources = vec![0usize; constant.len()];
    let mut largest = vec![0usize; constant.len()];
    let mut stored = vec![false; constant.len()];
    for value in graph.values() {
        let (node, at) = (&graph[value], value.position());
        let count = node.ty.count().as_usize().unwrap_or(0);
        let under = node.operands.iter().map(|operand| sources[operand.position()]);
        sources[at] = under.fold(0, usize::saturating_add);
        largest[at] =
            node.operands.iter().map(|operand| largest[operand.position()]).fold(count, usize::max);
        match node.op {
            Op::Constant(_) => (sources[at], stored[at]) = (count, true),
            Op::Tiled(_) if recipes && node.operands.len() > 1 => {
                let packed = before_reshapes(graph, node.operands[1]).position();
                stored[packed] |= constant[packed];
            }
            _ if recipes && constant[at] && !node.op.is_view() => {
                let modest = count <= sources[at].saturating_mul(GROWTH);
                stored[at] = count > 0 && modest && largest[at] <= MAX_RECIPE_ELEMENTS;
            }
            _ => {}
        }
    }
    stored
}

/// The blob that holds the constant `value`.
pub fn blob(graph: &Graph, value: Value) -> Result<Blob> {
    if let Some(array) = graph.constant(value) {
        return Ok(Blob::Original(array.bytes().clone()));
    }
    // In the order of a walk from the result, which equal layers have in common.
    let (mut recipe, mut sources) = (Graph::default(), Vec::new());
    let mut renamed: FxHashMap<Value, Value> = FxHashMap::default();
    let (origin, mut pending) = ("a weight's recipe".into(), vec![value]);
    while let Some(&next) = pending.last() {
        let node = &graph[next];
        if let Some(&operand) = node.operands.iter().find(|operand| !renamed.contains_key(operand))
        {
            pending.push(operand);
            continue;
        }
        let operands: Vec<Value> = node.operands.iter().map(|operand| renamed[operand]).collect();
        let new = match &node.op {
            Op::Constant(array) if array.bytes().len() > INLINE_BYTES => {
                sources.push(array.clone());
                recipe.input("", array.ty())?
            }
            op => recipe.push(op.clone(), &operands, &origin)?,
        };
        renamed.insert(next, new);
        pending.pop();
    }
    recipe.output("", renamed[&value]);
    Ok(Blob::Recipe { graph: Arc::new(recipe), sources })
}
