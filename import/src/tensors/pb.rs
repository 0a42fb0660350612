//! One ONNX `TensorProto` in a file, as ONNX's test cases store their data.

use std::io::Write;

use prost::Message;
use tensorkiln_ir::{Array, Bytes, Error, Result, bail, ensure};

use crate::onnx::file::{proto, tensor};

/// The tensor in `bytes`, and its name.
pub fn read(bytes: &Bytes) -> Result<(String, Array)> {
    if let Some(cause) = crate::download::failed_download(bytes) {
        bail!("{cause}");
    }
    let stored: proto::Tensor = proto::decode(bytes, "an ONNX tensor")?;
    ensure!(!stored.is_external(), "the tensor's data is in another file");
    Ok((stored.name.clone(), tensor::inline(&stored, bytes)?))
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
