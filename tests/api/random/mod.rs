//! Random well-typed graphs, compiled in every way and held against the reference interpreter.
//!
//! A case is a list of seeds, one for each step, so a failure shrinks by losing steps. All buffers
//! end at an unreadable page. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a longer or another
//! run, and `SHOW_GRAPHS` prints each case before it runs, which finds one that crashes.
//! `SAVE_GRAPHS=FOLDER` writes each case's saved description there, as seeds for the fuzzer.

mod arithmetic;
mod forests;
mod movement;
mod opaque;
mod products;
mod sizes;
mod steps;
pub mod values;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorkiln_driver::{Backend, Options, load};
use tensorkiln_ir::graph::{State, Unary, interpret_with};
use tensorkiln_ir::{Array, Cpu, DType, Graph, Isa, Result, Scalar, Symbol, Target};
use tensorkiln_ops::Builder;
use tensorkiln_runtime::{Buffer, CallOptions, Executable, Input, host_supports};
use values::{Class, Dice, Known, Maker, epsilon};

/// Seeded and short, unless the environment asks for more.
pub fn config(quick_cases: u32) -> ProptestConfig {
    let mut config = ProptestConfig {
        failure_persistence: None,
        max_shrink_iters: 60,
        ..ProptestConfig::default()
    };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = quick_cases;
    }
    if std::env::var_os("PROPTEST_RNG_SEED").is_none() {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

struct Case {
    graph: Graph,
    inputs: Vec<Array>,
    classes: Vec<Class>,
    options: Options,
    target: Target,
}

/// An emulated processor is slow, so its cases all use the instructions that it is there for.
fn widest_only() -> bool {
    std::env::var_os("TENSORKILN_TEST_WIDEST").is_some()
}

fn options(dice: &mut Dice) -> Options {
    let isas: Vec<Isa> = Isa::ALL.into_iter().filter(|&isa| host_supports(isa)).collect();
    // LLVM takes eight times as long, and most of what can go wrong comes before either.
    let backend = match dice.below(8) {
        0 | 1 => Backend::Llvm,
        2 => Backend::Cranelift128,
        _ => Backend::Cranelift,
    };
    let isa = dice.pick(&isas);
    let mut options = Options {
        backend: if backend.check_available().is_ok() { backend } else { Backend::Cranelift },
        max_isa: (dice.one_in(2) && !widest_only()).then_some(isa),
        strict: dice.one_in(2),
        ..Options::default()
    };
    // Without fences, temporaries share the arena, whose plan is under test too.
    options.settings.fenced = !dice.one_in(3);
    // Work is cut otherwise for many threads, and more kernels have a prologue.
    options.settings.threads = dice.pick(&[1, 1, 2, 2, 16]);
    options
}

/// Mostly that of `options`. Any kernel IR runs here, so now and then it is another processor's.
fn target(dice: &mut Dice, options: &Options) -> Target {
    let own = options.target().unwrap();
    if widest_only() || !own.cpu.isa.has_fma() || !dice.one_in(3) {
        return own;
    }
    let cpu = Cpu { clustered: dice.one_in(2), ..Cpu::typical(dice.pick(&Isa::ALL)) };
    if dice.one_in(2) { Target::full(cpu) } else { Target::at_128_bits(cpu) }
}

#[allow(unsafe_code)]
fn compile(Case { graph, options, target, .. }: &Case) -> Result<Executable> {
    let (strict, fenced) = (options.strict, options.settings.fenced);
    let choices = tensorkiln_compiler::Options { strict, fenced, ..Default::default() };
    let layout = tensorkiln_compiler::Layout::for_isa(target.cpu.isa);
    let program =
        tensorkiln_compiler::compile(graph, &layout, &[*target], &choices, Default::default())?
            .remove(0);
    program.verify()?;
    // SAFETY: the compiler made it.
    unsafe { load(program, options) }
}

fn case(setup: u64, steps: &[u64]) -> Case {
    let dice = &mut Dice(setup);
    let options = options(dice);
    let names = if dice.one_in(2) { &["a", "b", "c"][..] } else { &[] };
    let sizes: Vec<_> = names.iter().map(|name| (Symbol::new(name), dice.size().min(65))).collect();
    let b = if dice.one_in(2) { Builder::new() } else { Builder::literal() };
    let mut maker = Maker {
        b,
        strict: options.strict,
        sizes,
        inputs: Vec::new(),
        pool: Vec::new(),
        depth: 0,
        passes: 1,
    };
    for (symbol, size) in maker.sizes.clone() {
        let ty = tensorkiln_ir::TensorType::new(DType::U8, [symbol.clone()]);
        maker.b.input(symbol.name(), ty).unwrap();
        maker.inputs.push(Array::vector(vec![0u8; size]));
    }
    let mut outputs: Vec<Known> = Vec::new();
    for &seed in steps {
        let dice = &mut Dice(seed);
        let is_output = dice.one_in(5);
        let result = maker.step(dice);
        outputs
            .extend(result.filter(|result| is_output || matches!(result.class, Class::Rounded(_))));
    }
    outputs.extend(maker.pool.last());
    outputs.iter().for_each(|output| maker.b.output("y", output.value));
    let mut graph = maker.b.finish();
    // An output that has an input's type may be written over it.
    let mut pairs = (0..graph.inputs.len())
        .flat_map(|input| (0..outputs.len()).rev().map(move |output| (input, output)));
    let pair = pairs.find(|&(input, output)| {
        graph[graph.inputs[input].value].ty == graph[outputs[output].value].ty
    });
    graph.states.extend(pair.filter(|_| dice.one_in(2)).map(|(input, output)| State {
        input,
        output,
        append_only: false,
    }));
    Case {
        graph,
        inputs: maker.inputs,
        classes: outputs.iter().map(|output| output.class).collect(),
        target: target(dice, &options),
        options,
    }
}

fn run(executable: &Executable, inputs: &[Array]) -> Result<Vec<Array>> {
    let options = CallOptions { host: Some(&opaque::reverse_bytes), ..CallOptions::default() };
    let Some(state) = executable.signature().states.first() else {
        return executable.prepare(inputs.iter().map(Input::from))?.run(options);
    };
    let before = &inputs[state.input];
    let mut memory = Buffer::fenced(before.bytes().len())?;
    memory.copy_from_slice(before.bytes());
    let mut views: Vec<Input> = inputs.iter().map(Input::from).collect();
    views[state.input] = Input::in_place(before.dtype(), before.shape());
    let mut buffers: Vec<_> = executable.signature().outputs.iter().map(|_| None).collect();
    buffers[state.output] = Some(&mut *memory);
    let mut outputs = executable.prepare(views)?.run_with(buffers, options)?;
    let after = Array::new(
        before.dtype(),
        before.shape().to_vec(),
        tensorkiln_ir::Bytes::from_owner(memory),
    )?;
    outputs.insert(state.output, after);
    Ok(outputs)
}

fn difference(got: &Array, wanted: &Array, class: Class) -> Option<String> {
    if got.ty() != wanted.ty() {
        return Some(format!("is {}, not {}", got.ty(), wanted.ty()));
    }
    let dtype = got.dtype();
    let least_normal = match dtype {
        DType::F16 => 2f64.powi(-14),
        DType::F64 => f64::MIN_POSITIVE,
        _ => f32::MIN_POSITIVE.into(),
    };
    let (position, (got, wanted)) =
        got.iter().zip(wanted.iter()).enumerate().find(|&(_, (got, wanted))| {
            let (a, b) = (got.to_f64(), wanted.to_f64());
            let is_near = match class {
                Class::Exact | Class::Whole(_) => false,
                Class::Near { error, .. } => (a - b).abs() <= error,
                Class::Rounded(count) => {
                    b.is_finite()
                        && (a - b).abs() <= count * epsilon(dtype) * b.abs().max(least_normal)
                }
            };
            !(got == wanted || (a.is_nan() && b.is_nan()) || is_near)
        })?;
    Some(format!("at {position} is {got}, not {wanted} ({class:?})"))
}

/// What is wrong with the compiled graph, if anything.
fn disagreement(case @ Case { graph, inputs, classes, .. }: &Case) -> Option<String> {
    graph.verify().unwrap();
    let wanted = interpret_with(graph, inputs, &mut opaque::reverse_arrays);
    // The second call finds the memory that the first one left.
    let got = compile(case).and_then(|compiled| run(&compiled, inputs).and(run(&compiled, inputs)));
    match (got, wanted) {
        (Ok(got), Ok(wanted)) => (got.iter().zip(&wanted).zip(classes).enumerate()).find_map(
            |(at, ((got, wanted), &class))| {
                Some(format!("output {at} {}", difference(got, wanted, class)?))
            },
        ),
        // Only a guard on a late size can fail, and no pass may drop one.
        (Err(_), Err(_)) => None,
        (Err(error), Ok(_)) => Some(format!("only the compiled graph fails: {error}")),
        (Ok(_), Err(error)) => Some(format!("only the interpreter fails: {error}")),
    }
}

/// Loading checks a graph anew, and must find nothing wrong with one that a builder has made.
fn save_and_load(graph: &Graph, name: u64) -> tensorkiln::Result<()> {
    let mut graph = graph.clone();
    graph.states.clear();
    // The host's function is not registered.
    let Ok(graph) = tensorkiln::internal::graph_from_ir(graph) else { return Ok(()) };
    let bytes = graph.to_bytes()?;
    if let Some(folder) = std::env::var_os("SAVE_GRAPHS") {
        let length = u64::from_le_bytes(bytes[24..32].try_into().unwrap()) as usize;
        std::fs::write(
            std::path::Path::new(&folder).join(name.to_string()),
            &bytes[32..][..length],
        )?;
    }
    tensorkiln::Graph::from_bytes(bytes).map(drop)
}

fn describe(Case { graph, inputs, options, target, .. }: &Case) -> String {
    let shapes: Vec<_> = inputs.iter().map(Array::shape).collect();
    let Options { backend, max_isa, strict, settings, .. } = options;
    let (threads, fenced, states) = (settings.threads, settings.fenced, &graph.states);
    format!(
        "{backend:?} {max_isa:?} strict {strict} threads {threads} fenced {fenced}\n{target:?}\n{shapes:?} {states:?}\n{graph}"
    )
}

proptest! {
    #![proptest_config(config(400))]

    #[test]
    fn compiled_graphs_agree_with_the_interpreter(
        setup in any::<u64>().no_shrink(),
        steps in prop::collection::vec(any::<u64>().no_shrink(), 1..14),
    ) {
        let case = case(setup, &steps);
        if std::env::var_os("SHOW_GRAPHS").is_some() {
            eprintln!("case {setup} {steps:?}\n{}", describe(&case));
        }
        let refusal = || save_and_load(&case.graph, setup).err().map(|error| error.to_string());
        if let Some(wrong) = disagreement(&case).or_else(refusal) {
            return Err(TestCaseError::fail(format!("{wrong}\n{}", describe(&case))));
        }
    }
}

#[test]
fn the_interpreter_has_no_acosh_below_1() {
    for step in 0..2000 {
        let x = Scalar::from_f64(DType::F64, -(1.01f64.powi(step)));
        assert!(Unary::Acosh.apply(x).to_f64().is_nan(), "{x}");
    }
}
