//! What nodes and operators are called.

use super::proto;

/// The name of a domain, with the default one as the empty name.
pub fn domain(name: &str) -> &str {
    if name == "ai.onnx" { "" } else { name }
}

/// The name of the `EnvFunc` that would stand in for a node's operator.
pub fn operator_name(node: &proto::Node) -> String {
    match domain(&node.domain) {
        "" => node.op_type.clone(),
        domain => format!("{domain}.{}", node.op_type),
    }
}

/// A node's name, or else that of its first output.
pub fn label(node: &proto::Node) -> &str {
    std::iter::once(&node.name).chain(&node.outputs).find(|name| !name.is_empty()).map_or("", |s| s)
}

pub fn origin(node: &proto::Node) -> String {
    format!("{} {:?}", node.op_type.escape_debug(), label(node))
}
