//! Compiles a graph that was loaded, and calls it with every buffer against an unreadable page.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use tensorkiln_driver::runtime::{CallOptions, Input, Settings};
use tensorkiln_driver::{Options, compile};
use tensorkiln_ir::{Array, Graph, Scalar};

/// A model may rightly ask for much memory and time, which is not what is looked for.
const MOST_BYTES: usize = 16 << 20;
const PATIENCE: Duration = Duration::from_millis(300);

/// Each named size is one of these, and each element is one of the small numbers after them.
const SIZES: [usize; 5] = [0, 1, 2, 5, 33];
const ELEMENTS: [i64; 8] = [0, 1, 1, 2, 3, 7, -1, 1 << 40];

/// Set every so often, and cleared before each call.
static CANCEL: LazyLock<AtomicI32> = LazyLock::new(|| {
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(PATIENCE);
            CANCEL.store(1, Ordering::Relaxed);
        }
    });
    AtomicI32::new(0)
});

/// Gives random numbers below its argument.
pub fn dice(seed: u32) -> impl FnMut(usize) -> usize {
    let mut state = u64::from(seed);
    move |count| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % count
    }
}

/// The file's bytes also choose the sizes and the inputs.
pub fn compile_and_run(graph: &Graph, file: &[u8]) {
    let mut below = dice(crc32fast::hash(file));
    let symbols = graph.input_sizes();
    let sizes: Vec<usize> = symbols.iter().map(|_| SIZES[below(SIZES.len())]).collect();
    let size = |symbol: &_| symbols.iter().position(|own| own == symbol).map(|at| sizes[at] as i64);
    let is_large = |ty: &tensorkiln_ir::TensorType| {
        let bytes =
            ty.shape.iter().map(|dim| dim.eval(&size).map_or(1.0, |size| size.max(1) as f64));
        8.0 * bytes.product::<f64>() > MOST_BYTES as f64
    };
    let mut pending = vec![graph];
    while let Some(body) = pending.pop() {
        if body.nodes().iter().any(|node| is_large(&node.ty)) {
            return;
        }
        pending.extend(body.nodes().iter().flat_map(|node| node.op.bodies()).map(|body| &**body));
    }
    let settings = Settings {
        threads: 1,
        fenced: below(4) > 0,
        max_arena_bytes: MOST_BYTES,
        ..Settings::default()
    };
    let compiled = match compile(graph, &Options { settings, ..Options::default() }) {
        Ok(compiled) => compiled,
        Err(error) => return assert!(!error.to_string().contains("invalid program"), "{error}"),
    };
    let input = |port: &tensorkiln_ir::graph::Port| {
        let ty = &graph[port.value].ty;
        let shape = ty.shape.iter().map(|dim| dim.eval(&size).unwrap() as usize).collect();
        let (first, kinds) = (below(ELEMENTS.len()), 1 + below(ELEMENTS.len()));
        Array::from_fn(ty.dtype, shape, |at| {
            Scalar::from_i64(ty.dtype, ELEMENTS[(first + at) % kinds])
        })
    };
    let inputs: Vec<Array> = graph.inputs.iter().map(input).collect();
    CANCEL.store(0, Ordering::Relaxed);
    let options = CallOptions { cancel: Some(&CANCEL), ..CallOptions::default() };
    let _ = compiled.prepare(inputs.iter().map(Input::from)).and_then(|call| call.run(options));
}
