//! Internal to tensorkiln, with no stable interface: files to graphs and tensors.

#[cfg(feature = "decoder")]
pub mod decoder;
pub mod download;
pub mod onnx;
pub mod tensors;
