//! Calls that fail or are cancelled, and saved graphs whose sizes cannot be trusted.

use serde_json::{Value as Json, json};
use tensorkiln::*;

use crate::onnx::function;
use crate::{failure, floats, vector};

#[test]
fn a_fault_gives_its_numbers() -> Result<()> {
    let model = "input x f32[length]\nconst table f32[4] 1\ny = Add(x, table)\noutput y";
    let sizes = failure(function(model, LoadOptions::new())?.call(&[vector(&[0.0; 600])]));
    assert!(sizes.ends_with("600 is neither 1 nor 4 (length = 600)"), "{sizes}");

    // On two threads, the first of several bad indices is still the one that is named.
    let table = Tensor::from_vec(vec![0.0f32; 10 * 512], &[10, 512])?;
    let lookup = jit_with(move |ids: &Tensor| table.take(0, ids).exp(), Options::new().threads(2));
    let ids = Vec::from_iter((0..1000).map(|at| if at < 400 { 3 } else { 30_000 + at as i64 }));
    let index = failure(lookup.call(&Tensor::from_vec(ids, &[1000])?));
    assert!(index.ends_with("out of range: it is 30400, and the axis has size 10"), "{index}");

    let picked = jit(|x: &Tensor| x.compress(0, &x.gt(0)).tile([256]) + Tensor::from([0.0f32; 3]));
    let late = failure(picked.call(&vector(&[1.0, -1.0, 1.0])));
    assert!(late.contains("[?]") && late.contains("512 is") && !late.contains('#'), "{late}");
    Ok(())
}

#[test]
fn errors_have_kinds() -> Result<()> {
    use ErrorKind::*;
    let load = |text: &str| function(text, LoadOptions::new());
    let refusal = |text: &str| load(text).unwrap_err().kind();
    assert_eq!(Graph::load("no such model.onnx").unwrap_err().kind(), NotFound);
    assert_eq!(Graph::load(".").unwrap_err().kind(), Io);
    assert_eq!(Graph::from_bytes(b"no model").unwrap_err().kind(), Invalid);
    assert_eq!(refusal("input x f32[2]\ny = Wobble(x)\noutput y"), Unsupported);
    assert_eq!(refusal("input x f32[2]\ny = Relu(x) wobble=1\noutput y"), Unsupported);
    assert_eq!(refusal("input x f32[2]\ninput z f32[3]\ny = Add(x, z)\noutput y"), Invalid);
    let axis = "input x f32[2,3]\ninput axes i64[1]\ny = Unsqueeze(x, axes)\noutput y";
    assert_eq!(refusal(axis), NeedsValue);

    let add = load("input x f32[length]\nconst table f32[4] 1\ny = Add(x, table)\noutput y")?;
    let fault = |inputs: &[Tensor]| add.call(inputs).unwrap_err().kind();
    assert_eq!(fault(&[]), ArgumentMismatch);
    assert_eq!(fault(&[Tensor::from([1i32])]), ArgumentMismatch);
    assert_eq!(fault(&[vector(&[0.0; 3])]), CheckFailed);
    let token = CancelToken::new();
    token.cancel();
    assert_eq!(token.scope(|| fault(&[vector(&[0.0; 4])])), Cancelled);

    let lookup = jit(|ids: &Tensor| vector(&[1.0, 2.0]).take(0, ids));
    assert_eq!(lookup.call(&Tensor::from([2i64])).unwrap_err().kind(), IndexOutOfRange);
    let square = Tensor::from_vec(vec![0.0f32; 64 * 64], &[64, 64])?;
    let chain = |x: &Tensor| x.matmul(x).matmul(x).matmul(x);
    let limited = jit_with(chain, Options::new().max_arena_bytes(64));
    assert_eq!(limited.call(&square).unwrap_err().kind(), OutOfMemory);
    let failing = tensorkiln::EnvFunc::define("kinds.failing", |_| Err(Error::new("no")));
    let failing = failing.results(|args| Ok(vec![TensorType::try_from(&args[0])?])).register()?;
    assert_eq!(failing.call(&[]).unwrap_err().kind(), EnvFunc);
    let caller = jit(move |x: &Tensor| failing.apply(&[x.into()]));
    assert_eq!(caller.call(&square).unwrap_err().kind(), EnvFunc);
    Ok(())
}

#[test]
fn a_cancel_stops_a_call_with_no_loop_and_spares_the_state() -> Result<()> {
    let (token, calls) = (CancelToken::new(), Variable::new("calls", Tensor::scalar(0i32)));
    let (remote, counter) = (token.clone(), calls.clone());
    let cancel = EnvFunc::define("faults.cancel", move |args| {
        remote.cancel();
        Ok(Tensor::try_from(&args[0])?.into())
    });
    let cancel = cancel.results(|args| Ok(vec![TensorType::try_from(&args[0])?])).register()?;
    let f = jit(move |x: &Tensor| {
        let x = cancel.apply(&[x.clone().into()]);
        counter.set(counter.get() + 1);
        (0..4).fold(x, |x, _| x.matmul(&x).tanh())
    });
    let x = Tensor::from_vec(vec![0.0f32; 256 * 256], &[256, 256])?;
    assert!(failure(token.scope(|| f.call(&x))).contains("cancelled"));
    assert_eq!(calls.get().item::<i32>()?, 0);
    assert!(failure(token.scope(|| jit(|x: &Tensor| x + 1).call(&x))).contains("cancelled"));
    // A token that is not cancelled cuts long kernels in slices, and changes nothing.
    let (long, x) = (jit(|x: &Tensor| x.matmul(x)), Tensor::uniform(&[900, 900], 1));
    assert_eq!(floats(&CancelToken::new().scope(|| long.call(&x))?), floats(&long.call(&x)?));
    Ok(())
}

/// A saved graph of these nodes, whose inputs come first and whose last node is the output.
fn saved(nodes: &[Json]) -> Result<Graph> {
    let description =
        json!({"metadata": [], "state": [], "graph": body(nodes, &[nodes.len() - 1])});
    let mut text = description.to_string().into_bytes();
    let own = text.len();
    text.resize((32 + own).next_multiple_of(64) - 32, 0);
    let rest =
        [&(32 + text.len() as u64).to_le_bytes()[..], &(own as u64).to_le_bytes(), &text].concat();
    Graph::from_bytes(
        [b"TKGRAPH\0\x01\0\0\0", &crc32fast::hash(&rest).to_le_bytes()[..], &rest].concat(),
    )
}

fn body(nodes: &[Json], outputs: &[usize]) -> Json {
    let inputs = (0..nodes.len()).filter(|&at| nodes[at][0][0] == "input");
    let ports =
        |all: Vec<usize>| Json::from_iter(all.into_iter().map(|at| json!([at.to_string(), at])));
    json!({"nodes": nodes, "inputs": ports(inputs.collect()), "outputs": ports(outputs.into()), "guards": []})
}

fn input(position: usize, dtype: &str, shape: Json) -> Json {
    json!([["input", position, [dtype, shape]], [], "input"])
}

/// The sum of a vector of `size` that has passed through a branch which says that it has `claimed`.
fn through_a_branch(size: Json, claimed: Json) -> Result<Graph> {
    let arm = body(&[input(0, "f32", json!([size]))], &[0]);
    saved(&[
        input(0, "bool", json!([])),
        input(1, "f32", json!([size])),
        json!([["if", arm, arm, [["f32", [claimed]]]], [0, 1], "if"]),
        json!([["result", 0], [2], "result"]),
        json!([["reduce", "sum", [0]], [3], "sum"]),
    ])
}

#[test]
fn no_bound_on_a_late_size_is_taken_on_trust() -> Result<()> {
    let bounded = json!(["late", "n", 4]);
    assert!(
        failure(through_a_branch(json!(9), bounded.clone())).contains("more than its bound of 4")
    );
    let f = CompiledFunction::from_graph(through_a_branch(json!("m"), bounded.clone())?)?;
    assert_eq!(floats(&f.call(&[Tensor::scalar(true), vector(&[1.0; 4])])?[0]), [4.0]);
    assert!(
        failure(f.call(&[Tensor::scalar(true), vector(&[1.0; 5])])).contains("5 is more than 4")
    );

    let define =
        [input(0, "i64", json!([])), json!([["define_size", ["late", "n", 9]], [0], "size"])];
    let other_bound = [&define[..], &[json!([["iota", bounded], [], "iota"])]].concat();
    assert!(failure(saved(&other_bound)).contains("two different bounds"));

    // A loop that doubles its vector, and says that it has the size which it had before.
    let size = json!([["late", "n", 9]]);
    let pass = [
        input(0, "i64", size.clone()),
        input(1, "bool", json!([])),
        json!([["concat", 0], [0, 0], "twice"]),
    ];
    let growing = [
        define[0].clone(),
        input(1, "bool", json!([])),
        define[1].clone(),
        json!([["iota", size[0]], [], "iota"]),
        json!([["while", body(&pass, &[1, 2])], [1, 3, 1], "loop"]),
        json!([["result", 0], [4], "result"]),
    ];
    assert!(failure(saved(&growing)).contains("defined twice"));
    Ok(())
}

#[test]
fn a_branch_that_cannot_run_defines_no_size() -> Result<()> {
    let f = |(x, y): &(Tensor, Tensor)| {
        let kept = x.compress(0, &x.gt(0));
        cond(&x.sum_all().gt(0), || &kept * 2, || &kept + y.narrow(0, 0, 3).sum_all())
    };
    let f = jit_with(f, Options::new().symbolic("1", 0, "n"));
    let inputs = [vector(&[1.0, -0.5]), vector(&[1.0])];
    f.call(&inputs.clone().into())?;
    let short =
        Graph::from_bytes_with(f.take_graph()?.to_bytes()?, LoadOptions::new().dim("n", 1))?;
    let again = CompiledFunction::from_graph(Graph::from_bytes(short.to_bytes()?)?)?;
    assert_eq!(floats(&again.call(&inputs)?[0]), [2.0]);
    Ok(())
}

#[test]
fn a_guard_does_not_pass_by_overflowing() -> Result<()> {
    // With n = 2, the start wraps round to far below the vector, and would pass for small.
    let start = json!(["sum", 0, [[(1_i64 << 62) + (1 << 61) - 1, ["n"]]]]);
    let nodes = [input(0, "u8", json!(["n"])), json!([["slice", 0, start, 1, 1], [0], "slice"])];
    let call = |graph| CompiledFunction::from_graph(graph)?.call(&[Tensor::from([1u8, 2])]);
    assert!(failure(saved(&nodes).and_then(call)).contains("slice"));
    Ok(())
}

#[test]
fn a_huge_stride_gives_the_first_element_or_an_error() -> Result<()> {
    let call = |op: Json, width: usize| {
        let graph = saved(&[input(0, "f32", json!(["n", width])), json!([op, [0], "view"])])?;
        CompiledFunction::from_graph(graph)?.call(&[Tensor::ones([1, width], DType::F32)])
    };
    let size = json!(["min", "n", 1]);
    assert_eq!(
        floats(&call(json!(["slice", 0, 0, 1_i64 << 46, size]), 1 << 18)?[0]),
        [1.0; 1 << 18]
    );
    assert_eq!(floats(&call(json!(["windows", 0, [1, 1_i64 << 31, 1]]), 2)?[0]), [1.0; 2]);
    assert!(
        failure(call(json!(["windows", 0, [1, 1_i64 << 62, 1]]), 1)).contains("over the limit")
    );
    Ok(())
}
