//! Decoders: their node lists, their checkpoints, and what their graphs compute.

mod checkpoints;
mod families;
mod graphs;
mod lists;
mod tiny;

use tensorkiln_import::decoder::{Checkpoint, Inference, Mode, NodeList, inference_graph};
use tensorkiln_ir::graph::interpret;
use tensorkiln_ir::{Array, DType, Result, Scalar};

const TOKENS: [i64; 6] = [3, 141, 59, 26, 53, 258];

/// The interpreter's logits for `TOKENS`: `prefilled` at once, and the rest one by one.
fn logits_of(list: &NodeList, checkpoint: &Checkpoint, prefilled: usize) -> Result<Vec<f32>> {
    let (mut logits, mut caches, mut position) = (Vec::new(), Vec::new(), 0);
    for block in [&TOKENS[..prefilled]].into_iter().chain(TOKENS[prefilled..].chunks(1)) {
        let mode = if position == 0 { Mode::Prefill } else { Mode::Decode };
        let wanted = Inference { mode, context: TOKENS.len(), all_logits: true };
        let graph = inference_graph(list, Some(checkpoint), wanted)?;
        graph.verify()?;
        for port in &graph.inputs[2 + caches.len()..] {
            let shape = graph[port.value].ty.fixed_shape().unwrap();
            caches.push(Array::from_fn(DType::F32, shape, |_| {
                Scalar::from_f64(DType::F32, f64::NAN)
            }));
        }
        let start = Array::scalar(Scalar::from_i64(DType::I64, position));
        caches = interpret(&graph, &[vec![Array::vector(block.to_vec()), start], caches].concat())?;
        logits.extend(caches.remove(0).to_vec::<f32>()?);
        position += block.len() as i64;
    }
    Ok(logits)
}

fn logits(path: &std::path::Path, prefilled: usize) -> Result<Vec<f32>> {
    let checkpoint = Checkpoint::open(path)?;
    logits_of(&NodeList::of_checkpoint(&checkpoint)?, &checkpoint, prefilled)
}

#[track_caller]
fn assert_close(got: &[f32], want: &[f32], tolerance: f32) {
    assert_eq!(got.len(), want.len());
    for (at, (got, want)) in got.iter().zip(want).enumerate() {
        assert!((got - want).abs() <= tolerance, "element {at} is {got}, not {want}");
    }
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &str) {
    let message = result.err().expect("it should be refused").to_string();
    assert!(message.contains(words), "{message:?} does not say {words:?}");
}
