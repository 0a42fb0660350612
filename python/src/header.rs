//! What an ONNX file declares about itself, which ONNX Runtime's interface reports as it is written.
//!
//! These messages have only the fields for that, so decoding skips the nodes and the weights.

use prost::Message;
use pyo3::prelude::*;
use tensorkiln::Error;

use crate::errors::detached;

#[derive(Message, IntoPyObject)]
pub struct Model {
    #[prost(bytes = "vec", tag = "2")]
    producer_name: Vec<u8>,
    #[prost(bytes = "vec", tag = "4")]
    domain: Vec<u8>,
    #[prost(int64, optional, tag = "5")]
    version: Option<i64>,
    #[prost(bytes = "vec", tag = "6")]
    description: Vec<u8>,
    #[prost(message, optional, tag = "7")]
    graph: Option<Graph>,
    #[prost(message, repeated, tag = "14")]
    metadata: Vec<Entry>,
}

#[derive(Message, IntoPyObject)]
struct Entry {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    value: Vec<u8>,
}

#[derive(Message, IntoPyObject)]
struct Graph {
    #[prost(bytes = "vec", tag = "2")]
    name: Vec<u8>,
    #[prost(message, repeated, tag = "5")]
    initializers: Vec<Initializer>,
    #[prost(bytes = "vec", tag = "10")]
    description: Vec<u8>,
    #[prost(message, repeated, tag = "11")]
    inputs: Vec<Value>,
    #[prost(message, repeated, tag = "12")]
    outputs: Vec<Value>,
}

#[derive(Message, IntoPyObject)]
struct Initializer {
    #[prost(string, tag = "8")]
    name: String,
    #[prost(message, repeated, tag = "13")]
    external_data: Vec<Entry>,
}

#[derive(Message, IntoPyObject)]
struct Value {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, optional, tag = "2")]
    kind: Option<Type>,
}

#[derive(Message, IntoPyObject)]
struct Type {
    #[prost(message, optional, tag = "1")]
    tensor: Option<TensorType>,
    #[prost(message, optional, tag = "4")]
    sequence: Option<Sequence>,
    #[prost(message, optional, tag = "5")]
    map: Option<Map>,
}

#[derive(Message, IntoPyObject)]
struct Sequence {
    #[prost(message, optional, tag = "1")]
    element: Option<Element>,
}

/// The type of a sequence's elements.
#[derive(Message, IntoPyObject)]
struct Element {
    #[prost(message, optional, tag = "1")]
    tensor: Option<TensorType>,
    #[prost(message, optional, tag = "5")]
    map: Option<Map>,
}

#[derive(Message, IntoPyObject)]
struct Map {
    #[prost(int32, tag = "1")]
    key: i32,
    #[prost(message, optional, tag = "2")]
    value: Option<MapValue>,
}

#[derive(Message, IntoPyObject)]
struct MapValue {
    #[prost(message, optional, tag = "1")]
    tensor: Option<TensorType>,
}

#[derive(Message, IntoPyObject)]
struct TensorType {
    #[prost(int32, tag = "1")]
    element: i32,
    #[prost(message, optional, tag = "2")]
    shape: Option<Shape>,
}

#[derive(Message, IntoPyObject)]
struct Shape {
    #[prost(message, repeated, tag = "1")]
    axes: Vec<Axis>,
}

#[derive(Message, IntoPyObject)]
struct Axis {
    #[prost(int64, optional, tag = "1")]
    size: Option<i64>,
    #[prost(string, tag = "2")]
    name: String,
}

/// The declarations of the model in `bytes`, as nested dicts.
#[pyfunction]
pub fn read_header(py: Python<'_>, bytes: &[u8]) -> PyResult<Model> {
    let wrong = |cause| Error::new(format!("this is not an ONNX model: {cause}"));
    detached(py, || Model::decode(bytes).map_err(wrong))
}
