//! Tests of the ONNX importer. Results are checked in the interpreter and as compiled code.

mod attributes;
mod control;
mod empty;
mod external;
mod field;
mod folding;
mod growth;
mod loading;
mod operators;
mod ranks;
mod refusals;
mod sequences;
mod text;
mod trees;

use prost::Message;
use tensorkiln_import::onnx::{Model, Options, proto};
use tensorkiln_ir::graph::interpret;
use tensorkiln_ir::{Array, Bytes, Graph, Result};
pub use text::array;
use text::model;

fn open(stored: &proto::Model) -> Model {
    Model::from_bytes(Bytes::from_vec(stored.encode_to_vec())).unwrap()
}

fn import(stored: &proto::Model, options: &Options) -> Result<Graph> {
    open(stored).import(options).inspect(|graph| graph.verify().unwrap())
}

fn load(opset: i64, text: &str) -> Graph {
    import(&model(opset, text), &Options::default()).unwrap()
}

fn refusal(opset: i64, text: &str) -> String {
    import(&model(opset, text), &Options::default()).unwrap_err().to_string()
}

fn arrays(texts: &[&str]) -> Vec<Array> {
    texts.iter().map(|text| array(text)).collect()
}

fn compiled(graph: &Graph, inputs: &[Array]) -> Result<Vec<Array>> {
    tensorkiln_driver::compile(graph, &Default::default())?.call(inputs)
}

/// Floats must agree to four digits; zeros, infinities and integers exactly.
#[track_caller]
fn assert_same(got: &[Array], want: &[Array]) {
    assert_eq!(
        got.iter().map(Array::ty).collect::<Vec<_>>(),
        want.iter().map(Array::ty).collect::<Vec<_>>()
    );
    for (output, (got, want)) in got.iter().zip(want).enumerate() {
        for (at, (x, y)) in got.iter().zip(want.iter()).enumerate() {
            let (a, b) = (x.to_f64(), y.to_f64());
            let near = b.is_finite() && (a - b).abs() < 1e-4 * b.abs() || a.is_nan() && b.is_nan();
            assert!(
                x == y || want.dtype().is_float() && near,
                "output {output} at {at} is {x}, not {y}"
            );
        }
    }
}

/// Runs a model with its sizes symbolic, and again with them bound.
#[track_caller]
fn check_model(stored: &proto::Model, inputs: &[Array], want: &[Array]) {
    let declared = open(stored).inputs().unwrap().into_iter().zip(inputs);
    let shapes = declared.map(|(input, array)| (input.name, array.ty().shape)).collect();
    for options in [Options::default(), Options { shapes, ..Options::default() }] {
        let graph = import(stored, &options).unwrap();
        assert_same(&interpret(&graph, inputs).unwrap(), want);
        assert_same(&compiled(&graph, inputs).unwrap(), want);
    }
}

#[track_caller]
fn check(opset: i64, text: &str, inputs: &[&str], want: &[&str]) {
    check_model(&model(opset, text), &arrays(inputs), &arrays(want));
}

/// The fault of a call, in the interpreter and as compiled code, must have all `parts`.
#[track_caller]
fn check_fault(opset: i64, text: &str, inputs: &[&str], parts: &[&str]) {
    let (graph, inputs) = (load(opset, text), arrays(inputs));
    assert_says(interpret(&graph, &inputs).unwrap_err(), parts);
    assert_says(compiled(&graph, &inputs).unwrap_err(), parts);
}

#[track_caller]
fn assert_says(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} are not all in: {message}");
}

#[test]
fn the_table_in_the_docs_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/onnx.md");
    let (written, heading) = (std::fs::read_to_string(path).unwrap(), "\n## Operators\n");
    let current = written.split(heading).next().unwrap().to_owned()
        + heading
        + &tensorkiln_import::onnx::operator_table();
    if std::env::var_os("TENSORKILN_UPDATE_DOCS").is_some() {
        return std::fs::write(path, current).unwrap();
    }
    assert!(written == current, "run this test with TENSORKILN_UPDATE_DOCS=1 to rewrite {path}");
}
