//! Long transforms and causal masks, which must not take quadratic memory.

use std::f64::consts::TAU;

use tensorkiln_ir::{DType, Dim, Scalar};

use super::*;

/// The bytes of the largest buffer or constant, as far as they follow from `n`.
fn largest_bytes(graph: &Graph, n: i64) -> i64 {
    let program = tensorkiln_driver::lower(graph, &Default::default()).unwrap();
    let blobs = program.blobs.iter().filter_map(|blob| match blob {
        tensorkiln_ir::program::Blob::Recipe { graph, .. } => {
            Some(graph[graph.outputs[0].value].ty.bytes())
        }
        _ => None,
    });
    let all = program.buffers.values().map(|buffer| buffer.ty.bytes()).chain(blobs);
    all.filter_map(|bytes: Dim| bytes.upper_bound()?.eval(&|_| Some(n))).max().unwrap()
}

const TRANSFORM: &str = "input x f32[1,n,1]\ny = DFT(x) axis=1\noutput y";

#[test]
fn a_transform_of_any_length_has_the_defined_value() {
    for n in [1, 2, 19, 521, 1042] {
        let value = |at: usize| (at * at % 7) as f64 - 3.0;
        let x =
            Array::from_fn(DType::F32, vec![1, n, 1], |at| Scalar::from_f64(DType::F32, value(at)));
        for text in [TRANSFORM.to_owned(), TRANSFORM.replace(",n,", &format!(",{n},"))] {
            let y = compiled(&load(17, &text), std::slice::from_ref(&x)).unwrap().remove(0);
            for (at, got) in y.iter().enumerate() {
                let wave = |angle: f64| if at % 2 == 0 { angle.cos() } else { -angle.sin() };
                let terms =
                    (0..n).map(|j| value(j) * wave(TAU * (j * (at / 2) % n) as f64 / n as f64));
                assert!((got.to_f64() - terms.sum::<f64>()).abs() < 2e-3, "{at} of {n} is {got}");
            }
        }
    }
}

#[test]
fn a_long_transform_holds_no_square_matrix() {
    for text in [TRANSFORM.to_owned(), TRANSFORM.replace(",n,", ",12007,")] {
        assert!(largest_bytes(&load(17, &text), 12_007) < 100 * 12_007);
    }
}

#[test]
fn a_causal_mask_is_not_stored() {
    let spelled = |mask: &str| {
        format!(
            "length = Shape(x) start=2 end=3
            square = Concat(length, length) axis=0
            turned = Transpose(x) perm=[0,1,3,2]
            scores = MatMul(x, turned)
            {mask}
            masked = Where(seen, scores, low)
            weights = Softmax(masked)
            y = MatMul(weights, x)"
        )
    };
    let bodies = [
        "y = Attention(x, x, x) is_causal=1".to_owned(),
        spelled("all = Expand(yes, square)\nseen = Trilu(all) upper=0"),
        spelled(
            "keys = Range(zero, length, one)\nqueries = Unsqueeze(keys, one)\nseen = LessOrEqual(keys, queries)",
        ),
    ];
    for body in bodies {
        for length in ["n", "4000"] {
            let text = format!(
                "input x f32[1,2,{length},8]
                const low f32[] -1e9
                const yes bool[] 1
                const zero i64[] 0
                const one i64[1] 1
                {body}
                output y"
            );
            assert!(largest_bytes(&load(23, &text), 4000) < 1000 * 4000, "{text}");
        }
    }
}
