//! Tests of the importers.

#[cfg(feature = "decoder")]
mod decoder;
mod onnx;
mod tensors;
