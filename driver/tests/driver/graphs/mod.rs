//! Compiled graphs against the reference interpreter, on every back end and instruction set here.

mod control;
mod exact;
mod forests;
mod fusion;
mod layouts;
mod loops;
mod masked;
mod math;
mod ordered;
mod outliers;
mod products;
mod shapes;
mod splitting;

use tensorkiln_driver::runtime::{Settings, host_supports};
use tensorkiln_driver::{Backend, Options, compile, load};
use tensorkiln_ir::graph::interpret;
use tensorkiln_ir::{
    Array, Cpu, DType, Dim, Graph, Isa, Result, Scalar, Target, TensorType, Value,
};
use tensorkiln_ops::Builder;

pub fn on(threads: usize) -> Options {
    Options { settings: Settings { threads, ..Settings::default() }, ..Options::default() }
}

/// Each distinct way in which this machine can run a graph.
pub fn configurations() -> Vec<Options> {
    let on = |threads, fenced| Settings {
        threads,
        fenced: fenced && crate::fences(),
        ..Settings::default()
    };
    let mut all = vec![Options { settings: on(2, false), ..Options::default() }];
    if host_supports(Isa::Avx2) {
        all.push(Options { settings: on(1, true), ..Options::default() });
    }
    let oldest = [Isa::Sse2, Isa::Neon].into_iter().find(|&isa| host_supports(isa));
    all.push(Options { max_isa: oldest, settings: on(1, true), ..Options::default() });
    if host_supports(Isa::Avx512) {
        all.push(Options { max_isa: Some(Isa::Avx2), ..Options::default() });
    }
    if cfg!(feature = "llvm") {
        all.push(Options { backend: Backend::Llvm, settings: on(2, true), ..Options::default() });
    }
    all
}

/// Seeded values: floats in -1 to 1, and integers over most of a byte.
pub fn noise(dtype: DType, shape: &[usize], seed: u64) -> Array {
    Array::from_fn(dtype, shape.to_vec(), |position| {
        let mut bits = (position as u64 + (seed << 32) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        bits = (bits ^ (bits >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40;
        match dtype {
            DType::Bool => Scalar::from_i64(dtype, (bits & 1) as i64),
            _ if dtype.is_float() => {
                Scalar::from_f64(dtype, bits as f64 / f64::from(1 << 23) - 1.0)
            }
            _ => Scalar::from_i64(dtype, (bits & 255) as i64 - 128),
        }
    })
}

/// Builds a graph, and remembers an array for each of its inputs.
pub struct Case {
    pub b: Builder,
    inputs: Vec<Array>,
    weights: u64,
    symbolic: bool,
}

impl Case {
    /// An input. In the symbolic run, its first `open` axes are sizes named after their values.
    pub fn given(&mut self, array: Array, open: usize) -> Result<Value> {
        let size = |(axis, &size): (usize, &usize)| match self.symbolic && axis < open {
            true => Dim::named(&format!("n{size}")),
            false => size.into(),
        };
        let ty = TensorType::new(array.dtype(), array.shape().iter().enumerate().map(size));
        self.inputs.push(array);
        self.b.input(&format!("x{}", self.inputs.len()), ty)
    }

    pub fn input(&mut self, dtype: DType, shape: &[usize], open: usize) -> Result<Value> {
        self.given(noise(dtype, shape, self.inputs.len() as u64), open)
    }

    pub fn floats(&mut self, shape: &[usize]) -> Result<Value> {
        self.input(DType::F32, shape, shape.len())
    }

    pub fn weights(&mut self, dtype: DType, shape: &[usize]) -> Result<Value> {
        self.weights += 1;
        self.b.constant(noise(dtype, shape, 100 + self.weights))
    }
}

pub fn build(
    symbolic: bool,
    body: &dyn Fn(&mut Case) -> Result<Vec<Value>>,
) -> (Graph, Vec<Array>) {
    let mut case = Case { b: Builder::new(), inputs: Vec::new(), weights: 0, symbolic };
    for (position, value) in body(&mut case).unwrap().into_iter().enumerate() {
        case.b.output(&format!("y{position}"), value);
    }
    (case.b.finish(), case.inputs)
}

/// Floats must be within `1e-5` of the largest result, and everything else equal.
pub fn assert_close(got: &[Array], want: &[Array], context: &str) {
    assert_eq!(got.len(), want.len());
    for (output, (got, want)) in got.iter().zip(want).enumerate() {
        assert_eq!(got.ty(), want.ty(), "output {output} of {context}");
        let finite = want.iter().map(|x| x.to_f64().abs()).filter(|x| x.is_finite());
        let precision = if want.dtype().is_half() { 1e-2 } else { 1e-5 };
        let tolerance =
            if want.dtype().is_float() { precision * finite.fold(1.0, f64::max) } else { -1.0 };
        for (at, (x, y)) in got.iter().zip(want.iter()).enumerate() {
            let (a, b) = (x.to_f64(), y.to_f64());
            let close = x == y || (a - b).abs() <= tolerance || (a.is_nan() && b.is_nan());
            assert!(close, "element {at} of output {output} is {x}, not {y}: {context}");
        }
    }
}

/// Checks the graph that `body` builds, with its sizes known and with them symbolic.
pub fn check(body: impl Fn(&mut Case) -> Result<Vec<Value>>) {
    let (graph, inputs) = build(false, &body);
    let want = interpret(&graph, &inputs).unwrap();
    for graph in [graph, build(true, &body).0] {
        for options in configurations() {
            let context = format!("{:?} up to {:?}\n{graph}", options.backend, options.max_isa);
            let got = compile(&graph, &options).and_then(|compiled| compiled.call(&inputs));
            assert_close(
                &got.unwrap_or_else(|error| panic!("{error}: {context}")),
                &want,
                &context,
            );
        }
    }
}

/// As [`check`], with the layouts, tiles and integer instructions of other processors. The back
/// ends can translate any kernel IR for this one.
pub fn check_for_other_processors(body: impl Fn(&mut Case) -> Result<Vec<Value>>) {
    let (graph, inputs) = build(false, &body);
    let want = interpret(&graph, &inputs).unwrap();
    let [wide, arm] = [Isa::Avx512Vnni, Isa::NeonDot].map(Cpu::typical);
    let own =
        [Target::full(wide), Target::at_128_bits(wide), Target::full(arm)].map(|it| (it.cpu, it));
    // Weights that were packed for VNNI, read by code that has only the saturating instruction.
    for (packed_for, target) in
        own.into_iter().chain([(wide, Target::full(Cpu::typical(Isa::Avx2)))])
    {
        let layout = tensorkiln_compiler::Layout::for_isa(packed_for.isa);
        let (options, hooks) = Default::default();
        let program = tensorkiln_compiler::compile(&graph, &layout, &[target], &options, hooks)
            .unwrap()
            .remove(0);
        // SAFETY: the compiler made it.
        let got = unsafe { load(program, &Options::default()) }.unwrap().call(&inputs).unwrap();
        assert_close(&got, &want, &format!("{target:?}\n{graph}"));
    }
}
