//! Small graphs that several tests share. Their values are whole numbers, so results are exact.

use tensorkiln_driver::runtime::Settings;
use tensorkiln_driver::{Backend, Options};
use tensorkiln_ir::graph::{HostCall, State};
use tensorkiln_ir::{Array, DType, Dim, Graph, Result, Scalar, TensorType};
use tensorkiln_ops::Builder;

pub const WIDTH: usize = 192;

pub fn options(backend: Backend, threads: usize) -> Options {
    Options { backend, settings: Settings { threads, ..Settings::default() }, ..Options::default() }
}

pub fn pattern(shape: &[usize], seed: usize) -> Array {
    let value = |at: usize| ((at * 7 + at / 13 + seed) % 9) as i64 - 4;
    Array::from_fn(DType::F32, shape.to_vec(), |at| Scalar::from_i64(DType::F32, value(at)))
}

pub fn graph(build: impl FnOnce(&mut Builder) -> Result<()>) -> Graph {
    let mut builder = Builder::new();
    build(&mut builder).unwrap();
    builder.finish()
}

/// `y = relu(x @ weights)` and `rows = table[ids]`, for `x` and `ids` of one batch.
pub fn dense(seed: usize) -> Graph {
    graph(|b| {
        let x = b.input("x", TensorType::new(DType::F32, [Dim::named("batch"), WIDTH.into()]))?;
        let ids = b.input("ids */ ??/\n", TensorType::new(DType::I64, [Dim::named("batch")]))?;
        let weights = b.constant(pattern(&[WIDTH, WIDTH], seed))?;
        let table = b.constant(pattern(&[10, 4], seed))?;
        let product = b.matmul(x, weights)?;
        let y = b.relu(product)?;
        b.output("y", y);
        b.set_origin("Gather \"lookup\"");
        let rows = b.take(table, ids, 0)?;
        b.output("rows", rows);
        Ok(())
    })
}

pub fn dense_inputs(batch: usize) -> [Array; 2] {
    [pattern(&[batch, WIDTH], 1), Array::vector((0..batch as i64).map(|at| at % 10).collect())]
}

/// Passes `x` through the EnvFunc `twice`, keeps the positive results, and adds all to a state.
pub fn hosted() -> Graph {
    graph(|b| {
        let ty = TensorType::new(DType::F32, [4]);
        let (x, total) = (b.input("x", ty.clone())?, b.input("total", ty.clone())?);
        let call =
            HostCall { name: "twice".into(), attributes: vec![7], results: vec![ty], pure: false };
        let doubled = b.call(call, &[x])?[0];
        let positive = b.gt(doubled, 0.0)?;
        let (kept, next) = (b.compress(doubled, positive, 0)?, b.add(total, doubled)?);
        b.output("kept", kept);
        b.output("next_total", next);
        b.state(State { input: 1, output: 1, append_only: false });
        Ok(())
    })
}

/// `x * factor`, for a vector of any length.
pub fn scale(factor: f64) -> Graph {
    graph(|b| {
        let x = b.input("x", TensorType::new(DType::F32, [Dim::named("length")]))?;
        let y = b.mul(x, factor)?;
        b.output("y", y);
        Ok(())
    })
}

pub fn contents(arrays: &[Array]) -> Vec<(Vec<usize>, Vec<f32>)> {
    arrays.iter().map(|array| (array.shape().to_vec(), array.to_vec().unwrap())).collect()
}

pub fn expected(graph: &Graph, inputs: &[Array]) -> Vec<(Vec<usize>, Vec<f32>)> {
    contents(&tensorkiln_ir::graph::interpret(graph, inputs).unwrap())
}
