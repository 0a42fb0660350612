//! Tests of the importers.

mod decoder;
mod onnx;
mod tensors;
