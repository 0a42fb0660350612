//! One ONNX `TensorProto` in a file, as ONNX's test cases store their data.

use std::io::Write;

use prost::Message;
use tensorkiln_ir::{Array, Bytes, Error, Result, bail, ensure};

use super::Contents;
use crate::onnx::file::{proto, tensor};

/// The tensor in `bytes`, and its name.
pub fn read(bytes: &Bytes) -> Result<(String, Contents)> {
    if let Some(cause) = crate::download::failed_download(bytes) {
        bail!("{cause}");
    }
    let stored: proto::Tensor = proto::decode(bytes, "an ONNX tensor")?;
    ensure!(!stored.is_external(), "the tensor's data is in another file");
    let contents = if stored.data_type == tensor::TEXT {
        let texts = tensor::texts(&stored)?.into_iter().map(str::to_owned).collect();
        Contents::Texts { shape: tensor::shape(&stored.dims)?, texts }
    } else {
        Contents::Numbers(tensor::inline(&stored, bytes)?)
    };
    Ok((stored.name, contents))
}

/// Writes `array` under `name`.
pub fn write(name: &str, array: &Array, out: &mut dyn Write) -> Result<()> {
    let stored = proto::Tensor {
        dims: array.shape().iter().map(|&size| size as i64).collect(),
        data_type: tensor::code(array.dtype()),
        name: name.to_owned(),
        ..proto::Tensor::default()
    };
    // The elements follow as a last field, so that they are not copied.
    let mut head = stored.encode_to_vec();
    prost::encoding::encode_key(9, prost::encoding::WireType::LengthDelimited, &mut head);
    prost::encoding::encode_varint(array.bytes().len() as u64, &mut head);
    out.write_all(&head).and_then(|()| out.write_all(array.bytes())).map_err(Error::new)
}

/// Writes a tensor of strings under `name`.
pub fn write_texts(name: &str, shape: &[usize], texts: &[&str], out: &mut dyn Write) -> Result<()> {
    let stored = proto::Tensor {
        dims: shape.iter().map(|&size| size as i64).collect(),
        data_type: tensor::TEXT,
        name: name.to_owned(),
        string_data: texts.iter().map(|text| text.as_bytes().to_vec()).collect(),
        ..proto::Tensor::default()
    };
    out.write_all(&stored.encode_to_vec()).map_err(Error::new)
}
