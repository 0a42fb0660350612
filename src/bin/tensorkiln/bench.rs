//! `tensorkiln bench`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Args;
use serde_json::json;
use tensorkiln::{CompiledFunction, OutputBuffer, Result, Tensor, TensorView, internal};
use tensorkiln_ir::{Symbol, ensure};
use tensorkiln_runtime::{Buffer, Timing};

use crate::decoder::is_decoder;
use crate::flags::Flags;
use crate::inputs::InputFlags;
use crate::model::{self, Model};
use crate::terminal::{print_line, with_progress};
use crate::throughput::Throughput;

/// Calls are timed in batches of at least this long, so that reading the clock does not count.
const BATCH: Duration = Duration::from_micros(50);
const MIN_SAMPLES: usize = 3;
/// How many of a kernel's source nodes the profile's table names.
const SHOWN_ORIGINS: usize = 4;

/// Time a model: its first result, its compilation and its calls
#[derive(Args)]
pub struct Bench {
    /// An ONNX model, a saved graph or a language model
    model: PathBuf,
    #[command(flatten)]
    inputs: InputFlags,
    #[command(flatten)]
    throughput: Throughput,
    /// How long to keep calling it
    #[arg(long, value_name = "S", default_value = "1", value_parser = seconds)]
    seconds: Duration,
    /// Also give each kernel's time, its GFLOP/s and its source nodes
    #[arg(long)]
    profile: bool,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

fn seconds(text: &str) -> Result<Duration, String> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or_else(|| "expected a number of seconds".to_owned())
}

/// One kernel call's share of a model's call.
pub struct Row {
    pub function: String,
    pub micros: f64,
    /// The pieces that threads can share.
    pub tasks: u64,
    pub gflops: Option<f64>,
    pub origins: Vec<String>,
}

impl Row {
    pub fn to_json(&self) -> serde_json::Value {
        let Self { function, micros, tasks, gflops, origins } = self;
        json!({ "function": function, "us": micros, "tasks": tasks, "gflops": gflops, "origins": origins })
    }
}

impl Bench {
    pub fn execute(&self, flags: &Flags) -> Result<()> {
        if self.throughput.is_asked() || is_decoder(&self.model) {
            ensure!(
                self.inputs.is_empty(),
                "--inputs and --input do not apply to a language model"
            );
            return self.throughput.execute(
                &self.model,
                flags,
                self.seconds,
                self.profile,
                self.json,
            );
        }
        let start = Instant::now();
        let mut model = Model::open(&self.model, flags)?;
        let opening = start.elapsed();
        // A program has its inputs in memory, so reading them is not timed.
        let given = self.inputs.read(&model, flags)?.tensors;
        let copies = given.iter().map(|(_, tensor)| Ok(Buffer::copy_of(tensor.view()?.bytes())?));
        let copies: Vec<Buffer> = copies.collect::<Result<_>>()?;

        let start = Instant::now();
        let graph = model.load(flags, &given, !flags.dynamic)?.graph;
        let (arguments, loading) = (model::arguments(graph.inputs(), &given)?, start.elapsed());
        let mut views = Vec::new();
        for port in graph.inputs() {
            for ((_, tensor), copy) in
                given.iter().zip(&copies).filter(|((name, _), _)| name == port.name()).take(1)
            {
                views.push(TensorView::from_bytes(tensor.dtype()?, copy, tensor.shape()?));
            }
        }
        let function = model::compile(graph.clone(), flags.options())?;
        let compiling = start.elapsed() - loading;
        let results = function.call_views(&views)?;
        let first_result = opening + start.elapsed();

        let median = with_progress("timing", || self.time_calls(&function, &views, results))?;
        let (kernels, arena_bytes) = (
            internal::executable(&function)?.metadata().calls().len(),
            function.arena_bytes(&arguments)?,
        );
        let rows = match self.profile {
            true => {
                self.profile(&model::compile(graph, internal::profiled(flags.options()))?, &views)?
            }
            false => Vec::new(),
        };
        let [first_result_ms, compile_ms] =
            [first_result, compiling].map(|time| time.as_secs_f64() * 1e3);
        if self.json {
            let mut report = json!({
                "first_result_ms": first_result_ms, "compile_ms": compile_ms, "median_us": median,
                "kernels": kernels, "arena_bytes": arena_bytes,
            });
            if self.profile {
                report["profile"] = rows.iter().map(Row::to_json).collect();
            }
            return print_line(report);
        }
        print_rows(&rows)?;
        print_line(format_args!(
            "first result  {first_result_ms:.2} ms\ncompiling     {compile_ms:.2} ms\n\
             median call   {median:.3} us\nkernels       {kernels}\narena         {arena_bytes} bytes"
        ))
    }

    /// The median time of a call in microseconds. `results` are those of an earlier one.
    fn time_calls(
        &self,
        function: &CompiledFunction,
        inputs: &[TensorView],
        results: Vec<Tensor>,
    ) -> Result<f64> {
        if function.output_shapes(inputs).is_err() {
            // An output whose size depends on data cannot go in a reused buffer.
            return median(self.seconds, || function.call_views(inputs).map(drop));
        }
        let memory = results
            .into_iter()
            .map(|result| Ok((result.dtype()?, Buffer::zeroed(result.view()?.bytes().len())?)));
        let mut memory: Vec<_> = memory.collect::<Result<_>>()?;
        let mut outputs: Vec<_> = memory
            .iter_mut()
            .map(|(dtype, bytes)| OutputBuffer::from_bytes(*dtype, bytes))
            .collect();
        median(self.seconds, || function.call_into(inputs, &mut outputs))
    }

    fn profile(&self, function: &CompiledFunction, inputs: &[TensorView]) -> Result<Vec<Row>> {
        let program = internal::executable(function)?.metadata();
        let (calls, start) = (program.calls(), Instant::now());
        let mut samples = vec![Vec::new(); calls.len()];
        for round in 0.. {
            let mut times = vec![Timing::default(); calls.len()];
            internal::call_timed(function, inputs, &mut times)?;
            samples.iter_mut().zip(times).for_each(|(all, time)| all.push(time));
            if round >= MIN_SAMPLES && start.elapsed() >= self.seconds {
                break;
            }
        }
        let declared = program.signature.inputs.iter().flat_map(|(_, ty)| &ty.shape);
        let sizes: Vec<_> = declared.zip(inputs.iter().flat_map(|input| input.shape())).collect();
        let value = |symbol: &Symbol| {
            Some(*sizes.iter().find(|(size, _)| size.as_symbol() == Some(symbol))?.1 as i64)
        };
        let rows = calls.iter().zip(samples).map(|(call, samples)| {
            let micros = middle(samples.iter().map(|it| it.time.as_secs_f64() * 1e6).collect());
            let operations = call.operations.eval(&value).filter(|_| micros > 0.0);
            Row {
                function: call.func_name.clone(),
                micros,
                tasks: samples.iter().map(|it| it.tasks).fold(1, u64::max),
                gflops: operations.map(|operations| operations as f64 / micros / 1e3),
                origins: call.origins.iter().map(|origin| origin.to_string()).collect(),
            }
        });
        Ok(rows.collect())
    }
}

pub fn print_rows(rows: &[Row]) -> Result<()> {
    let total: f64 = rows.iter().map(|row| row.micros).sum();
    let width = rows.iter().map(|row| row.function.len()).max().unwrap_or(0).max("kernel".len());
    if !rows.is_empty() {
        print_line(format_args!(
            "{:>10} {:>6} {:>8}  {:width$}  nodes",
            "us", "%", "GFLOP/s", "kernel"
        ))?;
    }
    rows.iter().try_for_each(|Row { function, micros, gflops, origins, .. }| {
        let mut nodes = origins[..origins.len().min(SHOWN_ORIGINS)].join(", ");
        if origins.len() > SHOWN_ORIGINS {
            nodes += &format!(" and {} more", origins.len() - SHOWN_ORIGINS);
        }
        let (share, rate) =
            (100.0 * micros / total, gflops.map_or("-".to_owned(), |rate| format!("{rate:.1}")));
        print_line(format_args!("{micros:10.2} {share:6.1} {rate:>8}  {function:width$}  {nodes}"))
    })
}

pub fn middle(mut samples: Vec<f64>) -> f64 {
    let middle = samples.len() / 2;
    *samples.select_nth_unstable_by(middle, f64::total_cmp).1
}

fn median(duration: Duration, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut time = |calls: u32| {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call()).map(|()| start.elapsed())
    };
    time(1)?;
    let mut calls = 1;
    while time(calls)? < BATCH {
        calls *= 2;
    }
    let (start, mut samples) = (Instant::now(), Vec::new());
    while samples.len() < MIN_SAMPLES || start.elapsed() < duration {
        samples.push(time(calls)?.as_secs_f64() * 1e6 / f64::from(calls));
    }
    Ok(middle(samples))
}
