//! The options of an import.

use std::sync::Arc;

use tensorkiln_import::onnx::{Attribute, ForeignNode, Resolver};
use tensorkiln_ir::graph::{HostCall, interpret_with};
use tensorkiln_ir::{Dim, Error};

use super::*;

const TWO_PARTS: &str = "input a f32[n,?,-1]
    input b f32[n]
    inner = Neg(a)
    left = Abs(inner)
    right = vendor.Wobble(b) by=3
    output left right";

#[test]
fn an_axis_with_no_name_is_a_size_of_its_own() {
    let inputs = open(&model(13, TWO_PARTS)).inputs().unwrap();
    assert_eq!(inputs[0].shape, Some(["n", "a.1", "a.2"].map(Dim::named).to_vec()));
}

#[test]
fn only_what_the_chosen_outputs_need_is_imported() {
    let options = Options {
        outputs: Some(vec!["inner".into()]),
        dims: vec![("k".into(), 2)],
        shapes: vec![("a".into(), vec![Dim::named("k")])],
        ..Options::default()
    };
    let graph = import(&model(13, TWO_PARTS), &options).unwrap();
    assert_eq!(graph.input_sizes(), []);
    assert_same(&compiled(&graph, &arrays(&["f32[2] 1 2"])).unwrap(), &arrays(&["f32[2] -1 -2"]));
}

#[test]
fn options_must_name_what_the_model_has() {
    let (stored, none) = (model(13, "input x f32[n]\noutput x"), Options::default);
    let cases = [
        (Options { outputs: Some(vec!["typo".into()]), ..none() }, "\"typo\""),
        (Options { dims: vec![("m".into(), 1)], ..none() }, "no size \"m\"; there are [\"n\"]"),
        (Options { shapes: vec![("y".into(), vec![])], ..none() }, "no input \"y\""),
        (Options { constants: vec![("x".into(), array("i64[1] 0"))], ..none() }, "must be f32[n]"),
    ];
    for (options, cause) in cases {
        assert_says(import(&stored, &options).unwrap_err(), &[cause]);
    }
}

#[test]
fn an_input_that_decides_an_axis_is_asked_for() {
    let stored = model(
        13,
        "input x f32[2,2]
        input axes i32[1]
        wide = Cast(axes) to=7
        y = ReduceSum(x, wide) keepdims=0
        output y",
    );
    assert_eq!(import(&stored, &Options::default()), Err(Error::needs_value("axes")));
    let constants = vec![("axes".into(), array("i32[1] -1"))];
    let graph = import(&stored, &Options { constants, ..Options::default() }).unwrap();
    assert_same(
        &compiled(&graph, &arrays(&["f32[2,2] 1 2 3 4"])).unwrap(),
        &arrays(&["f32[2] 3 7"]),
    );
}

struct Wobble;

impl Resolver for Wobble {
    fn knows(&self, name: &str) -> bool {
        name == "vendor.Wobble"
    }

    fn resolve(&self, node: &ForeignNode) -> Result<HostCall> {
        assert_eq!(node.attributes, [("by".to_owned(), Attribute::Int(3))]);
        let (name, results) = (node.operator.clone(), node.inputs.clone());
        Ok(HostCall { name, attributes: Vec::new(), results, pure: true })
    }
}

#[test]
fn a_resolver_turns_an_unknown_operator_into_a_call() {
    let options = Options { resolver: Some(Arc::new(Wobble)), ..Options::default() };
    let graph = import(&model(13, TWO_PARTS), &options).unwrap();
    let inputs = arrays(&["f32[1,1,1] -2", "f32[1] 5"]);
    let outputs = interpret_with(&graph, &inputs, &mut |call, operands| {
        assert_eq!((&*call.name, operands), ("vendor.Wobble", &[&inputs[1]][..]));
        Ok(arrays(&["f32[1] 15"]))
    });
    assert_same(&outputs.unwrap(), &arrays(&["f32[1,1,1] 2", "f32[1] 15"]));
}

#[test]
fn a_long_chain_stored_backwards_needs_no_deep_stack() {
    let nodes: String = (0..30_000).rev().map(|at| format!("v{} = Neg(v{at})\n", at + 1)).collect();
    assert_eq!(load(13, &format!("input v0 f32[n]\n{nodes}output v30000")).nodes().len(), 30_001);
}
