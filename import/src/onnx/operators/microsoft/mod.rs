//! The `com.microsoft` operators that ONNX Runtime's optimizer and quantizer write into models.

pub(super) mod attention;
pub(super) mod blocks;
pub(super) mod fused;
pub(super) mod grouped;
pub(super) mod quantized;
pub(super) mod rotary;

use tensorkiln_ir::{Result, ensure};

use crate::onnx::convert::node::Node;

/// Refuses the features that these attributes switch on, with anything but 0 or `NONE`.
fn require_off(node: &Node, names: &[&str]) -> Result<()> {
    for name in names {
        let is_off = node.attribute(name).is_none_or(|attribute| match &attribute.text {
            Some(text) => text == b"NONE",
            None => attribute.int.unwrap_or(0) == 0,
        });
        ensure!(is_off, Unsupported, "the attribute {name:?} is not supported");
    }
    Ok(())
}
