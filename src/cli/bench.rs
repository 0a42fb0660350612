//! `tensorkiln bench`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::{CompiledFunction, OutputBuffer, Result, Tensor, TensorView, internal};
use clap::Args;
use serde_json::json;
use tensorkiln_ir::ensure;
use tensorkiln_runtime::Buffer;

use crate::cli::decoder::is_decoder;
use crate::cli::flags::Flags;
use crate::cli::input_files::Given;
use crate::cli::inputs::InputFlags;
use crate::cli::model::{self, Model};
use crate::cli::profile::{self, MIN_SAMPLES, middle, print_rows, print_totals, totals};
use crate::cli::terminal::{print_line, with_progress};
use crate::cli::throughput::Throughput;

/// Calls are timed in batches of at least this long, so that reading the clock does not count.
const BATCH: Duration = Duration::from_micros(50);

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
    /// Also show where the time goes: by kernel call, by kernel and by operator
    #[arg(long)]
    profile: bool,
    /// Write the timeline of one call to this file, for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

fn seconds(text: &str) -> Result<Duration, String> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or_else(|| "expected a number of seconds".to_owned())
}

impl Bench {
    pub fn execute(&self, flags: &Flags) -> Result<()> {
        if self.throughput.is_asked() || is_decoder(&self.model) {
            ensure!(
                self.inputs.is_empty(),
                "--inputs and --input do not apply to a language model"
            );
            ensure!(self.trace.is_none(), "--trace does not apply to a language model");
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
        let Given { tensors: given, files } = self.inputs.read(&model, flags)?;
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
        let rows = match self.profile || self.trace.is_some() {
            true => profile::measure(&graph, flags, &views, self.seconds)?.rows,
            false => Vec::new(),
        };
        if let Some(path) = &self.trace {
            profile::write_trace(&rows, path, &[model.files(), files].concat())?;
        }
        let totals = [
            ("kernel", totals(&rows, |row| &row.function)),
            ("operator", totals(&rows, |row| &row.operator)),
        ];
        let [first_result_ms, compile_ms] =
            [first_result, compiling].map(|time| time.as_secs_f64() * 1e3);
        if self.json {
            let mut report = json!({
                "first_result_ms": first_result_ms, "compile_ms": compile_ms, "median_us": median,
                "kernels": kernels, "arena_bytes": arena_bytes,
            });
            if self.profile {
                report["profile"] = json!(rows);
                totals
                    .iter()
                    .for_each(|(kind, totals)| report[format!("by_{kind}")] = json!(totals));
            }
            return print_line(report);
        }
        if self.profile {
            print_rows(&rows)?;
            totals.iter().try_for_each(|(kind, totals)| print_totals(kind, totals))?;
        }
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
