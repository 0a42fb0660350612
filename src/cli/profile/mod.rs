//! Where a call's time goes: measuring each kernel call, and the reports made of that.

mod table;
mod trace;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::{CompiledFunction, Graph, Result, TensorView, internal};
use serde::Serialize;
use tensorkiln_ir::program::{Buffer, Call};
use tensorkiln_ir::{self as ir, Dim, Op, Symbol, TensorType};
use tensorkiln_runtime::{Schedule, Timing};

pub use self::table::{print_rows, print_totals, totals};
pub use self::trace::write_trace;
use crate::cli::flags::Flags;
use crate::cli::model;

/// The fewest calls whose median is taken.
pub const MIN_SAMPLES: usize = 3;

/// One kernel call's share of a model's call. Its fields are the keys of `bench --json`.
#[derive(Default, Serialize)]
pub struct Row {
    pub function: String,
    #[serde(rename = "us")]
    pub micros: f64,
    /// The pieces that threads can share.
    pub tasks: u64,
    pub gflops: Option<f64>,
    /// The gigabytes of tensors and weights that it reads and writes in a second.
    pub gbps: Option<f64>,
    /// The operator of the model that does most of its work.
    pub operator: String,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub origins: Vec<String>,
    /// When it ran in the last call, and for how long.
    #[serde(skip)]
    pub runs: Vec<(Instant, Duration)>,
}

/// A function that times its kernel calls, and a row for each, in the order of its schedule.
pub struct Profile {
    pub function: CompiledFunction,
    pub rows: Vec<Row>,
}

pub fn middle(mut samples: Vec<f64>) -> f64 {
    let middle = samples.len() / 2;
    *samples.select_nth_unstable_by(middle, f64::total_cmp).1
}

/// Compiles `graph` for profiling, and calls it on `inputs` for about `duration`.
pub fn measure(
    graph: &Graph,
    flags: &Flags,
    inputs: &[TensorView],
    duration: Duration,
) -> Result<Profile> {
    let function = model::compile(graph.clone(), internal::profiled(flags.options()))?;
    let metadata = internal::executable(&function)?.metadata();
    let (calls, start) = (metadata.calls(), Instant::now());
    let (mut samples, mut last) = (vec![Vec::new(); calls.len()], Vec::new());
    for round in 0.. {
        last = vec![Timing::default(); calls.len()];
        internal::call_timed(&function, inputs, &mut last)?;
        samples.iter_mut().zip(&last).for_each(|(all, it)| all.push(it.time.as_secs_f64() * 1e6));
        if round >= MIN_SAMPLES && start.elapsed() >= duration {
            break;
        }
    }
    let declared = metadata.signature.inputs.iter().flat_map(|(_, ty)| &ty.shape);
    let given = declared.zip(inputs.iter().flat_map(|input| input.shape()));
    let given = given.filter_map(|(size, &value)| Some((size.as_symbol()?.clone(), value as i64)));
    let (mut sizes, weights) = (HashMap::from_iter(given), weights(internal::ir_graph(graph)));
    let rows = metadata
        .schedule
        .iter()
        .flat_map(|schedule| calls.iter().map(move |call| (schedule, call)));
    let rows = rows.zip(samples).zip(last).map(|(((schedule, call), samples), timing)| {
        sizes.extend(call.sizes.iter().cloned().zip(timing.sizes.iter().copied()));
        Row {
            operator: main_operator(call, &weights),
            ..row(schedule, call, &sizes, middle(samples), timing)
        }
    });
    let rows = rows.collect();
    Ok(Profile { function, rows })
}

/// `sizes` are those known when `call` ran.
fn row(
    schedule: &Schedule,
    call: &Call,
    sizes: &HashMap<Symbol, i64>,
    micros: f64,
    timing: Timing,
) -> Row {
    let value = |size: &Dim| size.eval(&|symbol| sizes.get(symbol).copied());
    let ty = |buffer: &Buffer| &schedule.buffers[*buffer].ty;
    let shape = |buffer| {
        let TensorType { dtype, shape } = ty(buffer);
        let known = shape.iter().map(|size| value(size).map_or(size.clone(), Dim::from));
        TensorType::new(*dtype, Vec::from_iter(known)).to_string()
    };
    let bytes = || {
        let written: i64 =
            call.outputs.iter().map(|it| value(&ty(it).bytes())).sum::<Option<_>>()?;
        // A kernel that checks indices looks rows up, and so reads little of its table.
        let most = if call.faults > 0 { written } else { i64::MAX };
        let read = call.inputs.iter().map(|it| ty(it).bytes()).chain([call.constant_bytes.clone()]);
        Some(written + read.map(|bytes| Some(value(&bytes)?.min(most))).sum::<Option<i64>>()?)
    };
    let rate = |amount: Option<i64>| {
        Some(amount.filter(|_| micros > 0.0)? as f64 * timing.count as f64 / micros / 1e3)
    };
    Row {
        function: call.func_name.clone(),
        micros,
        tasks: timing.tasks,
        gflops: rate(value(&call.operations)),
        gbps: rate(bytes()),
        operator: String::new(),
        inputs: call.inputs.iter().map(shape).collect(),
        outputs: call.outputs.iter().map(shape).collect(),
        origins: call.origins.iter().map(|origin| origin.to_string()).collect(),
        runs: timing.runs,
    }
}

/// For each origin, a rank of how costly the costliest of its primitives is.
fn weights(graph: &ir::Graph) -> HashMap<&str, u8> {
    let (mut weights, mut pending) = (HashMap::new(), vec![graph]);
    while let Some(graph) = pending.pop() {
        for node in graph.nodes() {
            pending.extend(node.op.bodies().iter().map(|body| &**body));
            let own = match &node.op {
                Op::MatMul { .. } | Op::Conv(_) => 4,
                Op::Reduce(..) | Op::Scan(_) | Op::ArgSort { .. } | Op::Scatter(_) => 3,
                Op::Gather | Op::Unary(_) => 2,
                Op::Constant(_) | Op::Input(..) => 0,
                op => u8::from(!op.is_view()),
            };
            let weight = weights.entry(&*node.origin).or_default();
            *weight = own.max(*weight);
        }
    }
    weights
}

/// An origin starts with its operator, as in `Conv "stem"` or `matmul at src/main.rs:7`.
fn main_operator(call: &Call, weights: &HashMap<&str, u8>) -> String {
    let main = call.origins.iter().rev().max_by_key(|origin| weights.get(&***origin));
    main.and_then(|origin| origin.split(' ').next()).unwrap_or_default().to_owned()
}
