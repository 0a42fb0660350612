//! Cranelift beside LLVM, in compile time and in run time, and the cost of one call.
//!
//!     cargo bench --features llvm

#![allow(missing_docs)]

use std::hint::black_box;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use tensorkiln::*;

/// A graph of one input, with that input.
fn case(
    shape: &[usize],
    function: impl Fn(&Tensor) -> Tensor + Send + Sync + 'static,
) -> (Graph, Tensor) {
    let (f, x) = (jit(function), Tensor::normal(shape, 0));
    f.call(&x).unwrap();
    (f.take_graph().unwrap(), x)
}

/// Seeded weights that keep the size of what they multiply.
fn weights(shape: &[usize], fan_in: usize, seed: u64) -> Tensor {
    let values = Tensor::normal(shape, seed).to_vec::<f32>().unwrap();
    Tensor::from_vec(values.iter().map(|value| value / (fan_in as f32).sqrt()).collect(), shape)
        .unwrap()
}

fn linear(x: &Tensor, columns: usize, seed: u64) -> Tensor {
    let rows = x.dim(-1).fixed().unwrap();
    x.matmul(&weights(&[rows, columns], rows, seed)) + weights(&[columns], rows, seed + 1000)
}

fn encoder_layer(x: Tensor, layer: u64) -> Tensor {
    let heads = |part: Tensor| part.reshape((x.dim(0), 12, 32)).transpose(0, 1);
    let [query, key, value] = [0, 1, 2].map(|part| heads(linear(&x, 384, 10 * layer + part)));
    let mixed = (query.matmul(&key.t()) / 32f32.sqrt()).softmax(-1).matmul(&value);
    let x = (&x + linear(&mixed.transpose(0, 1).flatten_from(1), 384, 10 * layer + 3))
        .layer_norm(-1, 1e-5);
    (&x + linear(&linear(&x, 1536, 10 * layer + 4).gelu(), 384, 10 * layer + 5))
        .layer_norm(-1, 1e-5)
}

fn residual_block(x: Tensor, block: u64) -> Tensor {
    let conv = |x: &Tensor, seed| {
        x.conv(&weights(&[64, 64, 3, 3], 576, seed), &Window::new().padding([1]))
    };
    (conv(&conv(&x, 2 * block).relu(), 2 * block + 1) + x).relu()
}

fn attention(x: &Tensor) -> Tensor {
    (x.matmul(&x.t()) / 8).softmax(-1).matmul(x)
}

/// Widens, filters each channel alone, and narrows again, as mobile models do.
fn inverted_block(x: &Tensor) -> Tensor {
    let plain = Window::new();
    let wide = x.conv(&weights(&[144, 24, 1, 1], 24, 1), &plain).silu();
    let each = Window::new().padding([2]).groups(144);
    let filtered = wide.conv(&weights(&[144, 1, 5, 5], 25, 2), &each).silu();
    filtered.conv(&weights(&[24, 144, 1, 1], 144, 3), &plain) + x
}

/// A quantized layer. Only ONNX spells such a product, so it is built from the primitives.
fn integer_layer() -> Result<(Graph, Tensor)> {
    use tensorkiln_ir::{Array, DType, TensorType};
    let mut b = tensorkiln_ops::Builder::new();
    let x = b.input("x", TensorType::new(DType::F32, [256, 512]))?;
    let (scaled, bytes) = (b.mul(x, 40.0)?, (0..512 * 512).map(|at| (at * 37 % 251) as i8));
    let (x, weights) =
        (b.cast(scaled, DType::U8)?, b.constant(Array::from_vec(bytes.collect(), &[512, 512])?)?);
    let sums = b.matmul_as(x, weights, DType::I32)?;
    let sums = b.cast(sums, DType::F32)?;
    let y = b.mul(sums, 1e-4)?;
    b.output("y", y);
    Ok((internal::graph_from_ir(b.finish())?, Tensor::normal(&[256, 512], 0)))
}

/// 500 trees of depth 6 on 1,000 rows. If they are `oblivious`, each asks one question a level.
fn trees(oblivious: bool) -> Result<(Graph, Tensor)> {
    use tensorkiln_ir::graph::Reduction;
    use tensorkiln_ir::{DType, TensorType};
    let mut forest = tensorkiln_ops::ForestBuilder::new(DType::F32, 1, Reduction::Sum);
    let mut numbers = Tensor::normal(&[500 * 256], 1).to_vec::<f32>()?.into_iter().map(f64::from);
    let mut next = || numbers.next().unwrap_or(0.0);
    let mut tree = |_| {
        let mut nodes = Vec::from_iter((0..64).map(|_| forest.leaf(&mut [(0, next())])));
        while nodes.len() > 1 {
            let of_level = next();
            let mut split = |pair: &[_]| {
                let bound = if oblivious { of_level } else { next() };
                let question = tensorkiln_ops::Question::AtMost(bound);
                forest.split((bound.abs() * 1e4) as u32 % 40, question, false, [pair[0], pair[1]])
            };
            nodes = nodes.chunks(2).map(&mut split).collect();
        }
        nodes[0]
    };
    let (roots, mut b) = ((0..500).map(&mut tree).collect(), tensorkiln_ops::Builder::new());
    let x = b.input("x", TensorType::new(DType::F32, [1000, 40]))?;
    let y = b.forest(forest.finish(roots)?, x)?;
    b.output("y", y);
    Ok((internal::graph_from_ir(b.finish())?, Tensor::normal(&[1000, 40], 0)))
}

fn back_ends(criterion: &mut Criterion) {
    let cases = [
        ("tiny/mlp", case(&[1, 16], |x| linear(&linear(x, 32, 1).tanh(), 4, 2))),
        ("fused/softmax", case(&[256, 1000], |x| x.softmax(-1))),
        ("fused/gelu_norm", case(&[256, 768], |x| (x.gelu() + x).layer_norm(-1, 1e-5))),
        ("fused/short_rows", case(&[20_000, 3], |x| x.rms_norm(-1, 1e-5))),
        ("fused/channels", case(&[224, 224, 3], |x| (x * 0.25 - 1).permute([2, 0, 1]))),
        ("dense/attention", case(&[12, 256, 64], attention)),
        ("dense/integer", integer_layer().unwrap()),
        ("dense/matmul", case(&[256, 512], |x| linear(x, 512, 1))),
        ("dense/matvec", case(&[1, 2048], |x| linear(x, 2048, 1))),
        ("operator/top_k", case(&[4, 150_000], |x| x.top_k(1, 50).0)),
        ("operator/top_k_short", case(&[10_000, 16], |x| x.top_k(1, 2).0)),
        ("operator/sort", case(&[50_000], |x| x.sort(0))),
        ("operator/compress", case(&[500_000], |x| x.compress(0, &x.gt(1.5)).sum_all())),
        ("operator/scan", case(&[4, 1000, 256], |x| x.cumsum(1))),
        ("operator/gather", case(&[500, 1000], |x| x.gather(1, &(x.sin() * 999).cast(DType::I32)))),
        ("operator/half", case(&[1_000_000], |x| x.cast(DType::F16).cast(DType::F32))),
        ("operator/power", case(&[300_000], |x| x.abs().pow(2.2))),
        ("operator/exp_f64", case(&[300_000], |x| x.cast(DType::F64).exp().cast(DType::F32))),
        ("tabular/trees", trees(false).unwrap()),
        ("tabular/oblivious", trees(true).unwrap()),
        ("model/encoder", case(&[128, 384], |x| (0..2).fold(x.clone(), encoder_layer))),
        ("model/mobile", case(&[1, 24, 56, 56], inverted_block)),
        ("model/resnet", case(&[1, 64, 56, 56], |x| (0..2).fold(x.clone(), residual_block))),
    ];
    for (name, (graph, x)) in &cases {
        let mut group = criterion.benchmark_group(*name);
        for (label, backend) in [
            ("cranelift", Backend::Cranelift),
            ("cranelift-128", Backend::Cranelift128),
            ("llvm", Backend::Llvm),
        ] {
            if !backend.is_available() {
                continue;
            }
            let compile = || {
                CompiledFunction::from_graph_with(
                    graph.clone(),
                    Options::new().backend(backend).threads(1),
                )
                .unwrap()
            };
            // Before any function is kept, which would share its packed weights with these.
            group.bench_function(BenchmarkId::new("compile", label), |bencher| {
                bencher.iter(compile)
            });
            let (f, inputs) = (compile(), [x.view().unwrap()]);
            let mut output = vec![0.0f32; f.output_shapes(&inputs).unwrap()[0].iter().product()];
            group.bench_function(BenchmarkId::new("run", label), |bencher| {
                bencher
                    .iter(|| f.call_into(&inputs, &mut [OutputBuffer::new(&mut output)]).unwrap());
            });
        }
    }
}

/// The sum of two tensors of 16 values, by each way of calling it.
#[allow(unsafe_code)]
fn one_call(criterion: &mut Criterion) {
    let (mut group, values) = (criterion.benchmark_group("call"), [1.5f32; 16]);
    let array = ndarray::arr1(&values).into_dyn();
    group.bench_function("ndarray", |bencher| {
        bencher.iter(|| black_box(&array) + black_box(&array))
    });

    let (f, tensors) = (jit(|(a, b): &(Tensor, Tensor)| a + b), (values.into(), values.into()));
    f.call(&tensors).unwrap();
    group.bench_function("jit", |bencher| bencher.iter(|| f.call(black_box(&tensors)).unwrap()));

    let f = CompiledFunction::from_graph(f.take_graph().unwrap()).unwrap();
    let (inputs, mut sums) = ([TensorView::new(&values, &[16]); 2], [0.0f32; 16]);
    group.bench_function("call_into", |bencher| {
        bencher
            .iter(|| f.call_into(black_box(&inputs), &mut [OutputBuffer::new(&mut sums)]).unwrap());
    });
    let mut runner = f.runner(&[]).unwrap();
    group.bench_function("runner", |bencher| {
        bencher
            .iter(|| runner.run(black_box(&inputs), &mut [OutputBuffer::new(&mut sums)]).unwrap());
    });

    let sequence = f.sequence(&[tensors.0, tensors.1]).unwrap();
    let [Action::CallFunction(call)] = &sequence.actions[..] else { panic!("a sum is one kernel") };
    assert!(call.sizes.is_empty() && call.scratch_bytes == 0);
    let (input, mut host) = (values.as_ptr().cast_mut().cast(), [0usize; 16]);
    let args = [
        sums.as_mut_ptr().cast(),
        input,
        input,
        sequence.blob_table.cast_mut().cast(),
        host.as_mut_ptr().cast(),
    ];
    let record = sequence.params[call.param_start_offset..].as_ptr().cast();
    group.bench_function("kernel", |bencher| {
        // SAFETY: this is the kernels' signature, and each argument is as the sequence says.
        bencher.iter(|| unsafe {
            let kernel: KernelFn = std::mem::transmute(call.function);
            kernel(black_box(args.as_ptr()), record, std::ptr::null_mut(), 0, call.tasks as i64)
        });
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1)).sample_size(20);
    targets = one_call, back_ends
}
criterion_main!(benches);
