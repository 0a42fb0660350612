//! Nodes whose operator the importer does not know, as calls to the host.

use tensorkiln_ir::{Dim, Result, TensorType, Value, bail};
use tensorkiln_ops::Builder;

use super::Converter;
use super::node::Node;
use crate::onnx::file::names::operator_name;
use crate::onnx::file::proto::kind;
use crate::onnx::file::{Attribute, ForeignNode, Resolver, proto, tensor};

pub fn call(
    converter: &Converter,
    b: &mut Builder,
    resolver: &dyn Resolver,
    node: &Node,
) -> Result<Vec<Value>> {
    let present = (0..node.items.len()).filter_map(|at| node.optional(at).transpose());
    let operands = present.collect::<Result<Vec<_>>>()?;
    let attributes = node.attributes.read_all().iter().map(|&(name, stored)| {
        let value = match (stored.kind, &stored.tensor) {
            (kind::FLOAT, _) => Attribute::Float(stored.float.unwrap_or_default()),
            (kind::INT, _) => Attribute::Int(stored.int.unwrap_or_default()),
            (kind::TEXT, _) => Attribute::Text(stored.text.clone().unwrap_or_default()),
            (kind::FLOATS, _) => Attribute::Floats(stored.floats.clone()),
            (kind::INTS, _) => Attribute::Ints(stored.ints().iter().collect()),
            (kind::TEXTS, _) => {
                Attribute::Texts(stored.texts().map(|text| text.to_vec()).collect())
            }
            (_, Some(tensor)) => Attribute::Tensor(node.model.array(tensor)?),
            _ => bail!("the attribute {name:?} is of a kind that cannot be passed to the host"),
        };
        Ok((name.to_owned(), value))
    });
    let declared = |name: &String| declared_type(b, converter.declared.get(&**name)?);
    let call = resolver.resolve(&ForeignNode {
        operator: operator_name(node.stored),
        name: node.stored.name.clone(),
        attributes: attributes.collect::<Result<_>>()?,
        inputs: operands.iter().map(|&operand| b.ty(operand).clone()).collect(),
        outputs: node.stored.outputs.iter().map(declared).collect(),
    })?;
    b.call(call, &operands)
}

/// The declared type, if each of its axes is a number or a named size of the inputs.
fn declared_type(b: &Builder, ty: &proto::Type) -> Option<TensorType> {
    let tensor = ty.tensor.as_ref()?;
    let size = |axis: &proto::Axis| match axis.size {
        Some(size @ 0..) => Some(Dim::from(size)),
        _ => b.graph().input_sizes().into_iter().find(|s| s.name() == axis.name).map(Dim::from),
    };
    let shape = tensor.shape.as_ref()?.axes.iter().map(size).collect::<Option<_>>()?;
    Some(TensorType { dtype: tensor::dtype(tensor.element.into()).ok()?, shape })
}
