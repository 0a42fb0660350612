//! Writes the work on constants down as recipes, which are run once when a program is loaded.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tensorkiln_ir::program::Blob;
use tensorkiln_ir::{Graph, Op, Result, Value};

/// A constant up to this size is copied into a recipe, so that it can be folded or shared.
const INLINE_BYTES: usize = 8;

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
