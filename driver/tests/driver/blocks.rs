//! Quantized and 16-bit weights, compiled every way and compared with the interpreter.

use tensorkiln_driver::runtime::{Executable, Settings, host_cpu};
use tensorkiln_driver::{Backend, Options, load, lower};
use tensorkiln_ir::graph::interpret;
use tensorkiln_ir::program::Blob;
use tensorkiln_ir::{Array, Cpu, DType, Dim, Encoding, Graph, Isa, Op, Scalar, Target, TensorType};

use crate::backends;

/// No multiple of any panel's width.
const COLUMNS: usize = 37;

fn noise(position: usize) -> u64 {
    let mixed = (position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32
}

/// Rows of two blocks. The first has every bit set and the second only top bits, which are the
/// values at which a 16-bit sum would overflow. Some factors are subnormal.
fn blocks(encoding: Encoding) -> Array {
    let row = 2 * encoding.block_bytes();
    let byte = |at: usize| [0xff, 0x80, 0x7f].get(at / row).copied().unwrap_or(noise(at) as u8);
    let mut bytes: Vec<u8> = (0..COLUMNS * row).map(byte).collect();
    for block in bytes.chunks_mut(encoding.block_bytes()) {
        encoding.fields().tame(block);
    }
    Array::from_vec(bytes, &[COLUMNS, row]).unwrap()
}

/// The first row is all at the limit, and the second all zeros.
fn rows(count: usize, depth: usize) -> Array {
    let value =
        |at: usize| [3.0, 0.0].get(at / depth).copied().unwrap_or(noise(at) as f64 / 2e9 - 1.0);
    Array::from_fn(DType::F32, vec![count, depth], |at| Scalar::from_f64(DType::F32, value(at)))
}

/// Rows of `depth` through `left`, times the transpose of `weights` through `right`.
fn product(depth: usize, left: Option<Op>, weights: Array, right: Option<Op>) -> Graph {
    let mut graph = Graph::default();
    let x =
        graph.input("x", TensorType::new(DType::F32, [Dim::named("rows"), depth.into()])).unwrap();
    let mut push = |op, operands: &[_]| graph.push(op, operands, &"test".into()).unwrap();
    let (x, weights) = (left.map_or(x, |op| push(op, &[x])), push(Op::Constant(weights), &[]));
    let weights = right.map_or(weights, |op| push(op, &[weights]));
    let weights = push(Op::Permute(vec![1, 0]), &[weights]);
    let y = push(Op::MatMul { accumulator: DType::F32 }, &[x, weights]);
    graph.output("y", y);
    graph
}

/// Each back end on this processor. Then the layouts and the kernels of other
/// processors, which kernel IR lets this one run.
fn every_way(graph: &Graph) -> Vec<(String, Executable)> {
    let (host, settings) =
        (host_cpu(None).unwrap(), Settings { fenced: true, ..Settings::default() });
    let own = backends().into_iter().map(|backend| match backend {
        Backend::Cranelift128 => (backend, Target::at_128_bits(host)),
        _ => (backend, Target::full(host)),
    });
    let others =
        [Isa::Sse2, Isa::Avx512Vnni, Isa::NeonDot].map(|isa| Target::full(Cpu::typical(isa)));
    let others = others.into_iter().filter(|_| host.isa.has_fma());
    let build = |(backend, target): (Backend, Target)| {
        let fenced = tensorkiln_compiler::Options { fenced: true, ..Default::default() };
        let program = crate::compile_for(graph, &target, &fenced).unwrap();
        program.verify().unwrap();
        let options = Options { backend, settings, ..Options::default() };
        // SAFETY: the compiler made it.
        (format!("{backend:?} {target:?}"), unsafe { load(program, &options) }.unwrap())
    };
    own.chain(others.map(|target| (Backend::Cranelift, target))).map(build).collect()
}

/// Each result must be within `tolerance` of the greatest of its row.
fn check(graph: &Graph, inputs: &[Array], tolerance: f64) {
    let wanted: Vec<_> = inputs
        .iter()
        .map(|x| interpret(graph, std::slice::from_ref(x)).unwrap().remove(0))
        .collect();
    for (way, compiled) in every_way(graph) {
        for (input, want) in inputs.iter().zip(&wanted) {
            let got = compiled.call(std::slice::from_ref(input)).unwrap().remove(0);
            assert_eq!(got.shape(), want.shape());
            let [got, all] =
                [&got, want].map(|array| array.iter().map(Scalar::to_f64).collect::<Vec<_>>());
            for (got, want) in got.chunks(want.shape()[1]).zip(all.chunks(want.shape()[1])) {
                let bound = tolerance * want.iter().fold(0.0, |peak: f64, x| peak.max(x.abs()));
                let close =
                    |(a, b): (&f64, &f64)| (a - b).abs() <= bound || a.is_nan() && b.is_nan();
                assert!(got.iter().zip(want).all(close), "{graph}{way}\n{got:?}\n{want:?}");
            }
        }
    }
}

fn blob_bytes(graph: &Graph) -> usize {
    let bytes = |blob: &Blob| match blob {
        Blob::Original(bytes) => bytes.len(),
        Blob::Recipe { graph, .. } => graph[graph.outputs[0].value].ty.bytes().as_usize().unwrap(),
    };
    lower(graph, &Options::default()).unwrap().blobs.iter().map(bytes).sum()
}

fn block_product(encoding: Encoding) -> Graph {
    product(
        2 * encoding.block_len(),
        Some(Op::Quantize),
        blocks(encoding),
        Some(Op::Dequantize(encoding)),
    )
}

#[test]
fn block_products_agree_with_the_interpreter() {
    for encoding in Encoding::samples() {
        let depth = 2 * encoding.block_len();
        let mut broken = rows(3, depth).to_vec::<f32>().unwrap();
        (broken[5], broken[depth + 40]) = (f32::NAN, f32::INFINITY);
        let broken = Array::from_vec(broken, &[3, depth]).unwrap();
        let inputs = [rows(0, depth), rows(1, depth), rows(71, depth), broken];
        check(&block_product(encoding), &inputs, 1e-5);
    }
}

#[test]
fn rows_that_are_not_quantized_meet_weights_that_are_widened_inside_the_tile() {
    for encoding in Encoding::samples().step_by(2) {
        let depth = 2 * encoding.block_len();
        let graph = product(depth, None, blocks(encoding), Some(Op::Dequantize(encoding)));
        assert_eq!(blob_bytes(&graph), blob_bytes(&block_product(encoding)));
        check(&graph, &[rows(1, depth), rows(11, depth)], 1e-5);
    }
}

#[test]
fn packed_weights_keep_their_size() {
    let padded = COLUMNS
        .next_multiple_of(tensorkiln_compiler::BLOCK_PANELS * host_cpu(None).unwrap().isa.lanes());
    for encoding in Encoding::samples() {
        let graph = block_product(encoding);
        assert_eq!(lower(&graph, &Options::default()).unwrap().calls().len(), 2);
        assert!(
            blob_bytes(&graph) * 100 <= padded * 2 * encoding.block_bytes() * 105,
            "{encoding}"
        );
    }
    let halves =
        Array::from_fn(DType::BF16, vec![128, 128], |at| Scalar::from_i64(DType::BF16, at as i64));
    assert_eq!(blob_bytes(&product(128, None, halves, None)), 128 * 128 * 2);
}

#[test]
fn gathered_rows_are_dequantized_exactly() {
    for encoding in Encoding::samples() {
        let mut graph = Graph::default();
        let indices =
            graph.input("indices", TensorType::new(DType::I64, [Dim::named("rows")])).unwrap();
        let mut push = |op, operands: &[_]| graph.push(op, operands, &"test".into()).unwrap();
        let table = push(Op::Constant(blocks(encoding)), &[]);
        let rows = push(Op::Gather, &[table, indices]);
        let values = push(Op::Dequantize(encoding), &[rows]);
        graph.output("values", values);
        check(&graph, &[Array::vector(vec![36i64, 0, 7, 1, 2])], 0.0);
    }
}

#[test]
fn activations_are_quantized_exactly_outside_a_product() {
    let mut graph = Graph::default();
    let x = graph.input("x", TensorType::new(DType::F32, [5, 64])).unwrap();
    let rounded = graph.push(Op::Quantize, &[x], &"test".into()).unwrap();
    graph.output("rounded", rounded);
    check(&graph, &[rows(5, 64)], 0.0);
}

#[test]
fn half_weights_are_widened_inside_the_tile() {
    for dtype in [DType::F16, DType::BF16] {
        let weights = rows(COLUMNS, 401);
        let weights = Array::from_fn(dtype, vec![COLUMNS, 401], |at| weights.get(at).cast(dtype));
        check(&product(401, None, weights, None), &[rows(1, 401), rows(9, 401)], 1e-5);
    }
}
