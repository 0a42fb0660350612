//! The tensors that a file stores, as values of the graph.

use tensorkiln_ir::{Array, DType, Dim, Result, ensure};
use tensorkiln_ops::{Builder, of};

use super::node::Item;
use super::text;
use crate::onnx::file::{Model, proto, tensor};

/// An initializer, or the value of a `Constant`.
pub fn stored_tensor(b: &mut Builder, model: &Model, stored: &proto::Tensor) -> Result<Item> {
    let dtype = match stored.data_type {
        tensor::TEXT => {
            return text::constant(
                b,
                model,
                &tensor::texts(stored)?,
                &tensor::shape(&stored.dims)?,
            );
        }
        21 => DType::U8,
        22 => DType::I8,
        _ => return b.constant(model.array(stored)?).map(Item::Tensor),
    };
    // Two 4-bit integers share a byte, the first in its low half.
    let mut bytes = model.raw(stored, 4)?;
    if bytes.is_empty() {
        let packed = stored.int32_data.iter().map(|&pair| pair as u8).collect::<Vec<_>>();
        bytes = tensorkiln_ir::Bytes::from_vec(packed);
    }
    let shape: Vec<Dim> = tensor::shape(&stored.dims)?.into_iter().map(Dim::from).collect();
    let (count, length) = (Dim::product(&shape), bytes.len());
    ensure!(count.ceil_div(2) == length as i64, "tensor {:?} has the wrong length", stored.name);
    let pairs = b.constant(Array::new(dtype, vec![length, 1], bytes)?)?;
    let shifts = b.constant(Array::vector(vec![4u8, 0]))?;
    let halves = ((of(pairs) << of(shifts).cast(dtype)) >> 4).build(b)?;
    let flat = b.reshape(halves, &[(2 * length).into()])?;
    let flat = b.narrow(flat, 0, 0, count)?;
    Ok(Item::Nibbles(b.reshape(flat, &shape)?, pairs))
}
