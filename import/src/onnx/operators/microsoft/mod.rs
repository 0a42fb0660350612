//! The `com.microsoft` operators that ONNX Runtime's optimizer and quantizer write into models.
//!
//! That domain gains attributes and inputs without a new version, so each operator that has done
//! so refuses any that it does not know.

pub(super) mod attention;
pub(super) mod fused;
pub(super) mod quantized;

use tensorkiln_ir::{Result, ensure};

use crate::onnx::node::{Item, Node};

/// Refuses inputs from position `inputs` on, and attributes that are not `known`, unless they
/// are 0 or `NONE`, which is how each further feature is switched off.
fn only(node: &Node, inputs: usize, known: &[&str]) -> Result<()> {
    for at in inputs..node.items.len() {
        let name = &node.stored.inputs[at];
        ensure!(matches!(node.item(at), Item::Absent), "input {at}, {name:?}, is not supported");
    }
    for (name, attribute) in &node.attributes {
        let is_off = attribute.int == Some(0) || attribute.text.as_deref() == Some(b"NONE");
        ensure!(is_off || known.contains(name), "the attribute {name:?} is not supported");
    }
    Ok(())
}
