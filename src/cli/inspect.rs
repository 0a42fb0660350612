//! `tensorkiln inspect`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::fmt::Write;
use std::path::PathBuf;
use std::time::Duration;

use crate::{Graph, Result, Tensor, internal};
use clap::builder::PossibleValuesParser;
use clap::{Args, ValueEnum};
use tensorkiln_driver::{self as driver, Listing};
use tensorkiln_ir::{self as ir, Op, bail, ensure};

use crate::cli::flags::Flags;
use crate::cli::inputs::{InputFlags, Named};
use crate::cli::model::{self, Model};
use crate::cli::profile::{self, Profile};
use crate::cli::terminal::{print, with_progress};
use crate::cli::{decoder, dot};

/// How long `--profile` calls the model.
const PROFILED: Duration = Duration::from_millis(300);

/// Show a model, or a stage of compiling it
#[derive(Args)]
pub struct Inspect {
    /// An ONNX model, a saved graph, a language model, its config.json, or a node list
    model: PathBuf,
    /// What to show
    #[arg(long, value_enum, default_value = "summary")]
    emit: Emit,
    /// For a language model, what its nodes are lowered for
    #[arg(long, value_parser = PossibleValuesParser::new(["prefill", "decode", "backward"]))]
    mode: Option<String>,
    #[command(flatten)]
    inputs: InputFlags,
    /// With --emit dot: run the model, and shade each kernel by its time
    #[arg(long)]
    profile: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Emit {
    /// Inputs, outputs, state, metadata, and counts of operators and weights
    Summary,
    /// A language model's node list, as JSON
    Nodes,
    /// The graph of primitives, as imported
    Graph,
    /// The graph after the passes that simplify it and lay out its operands
    Optimized,
    /// The graph's nodes, grouped into kernels
    Fused,
    /// Which kernels share a function, and where each finds its constants
    Bound,
    /// The kernel IR
    Kernels,
    /// Each call with its origin, function, buffers and offset in params
    Sequence,
    /// Cranelift's IR
    Clif,
    /// LLVM's IR
    Llvm,
    /// The back end's machine instructions
    Asm,
    /// The fused kernels and the tensors between them, for Graphviz
    Dot,
    /// The graph of primitives, for Graphviz
    GraphDot,
}

impl Inspect {
    pub fn execute(&self, flags: &Flags) -> Result<()> {
        if let Some(summary) = crate::cli::build::describe_params(&self.model, flags) {
            return print(summary?);
        }
        ensure!(!self.profile || self.emit == Emit::Dot, "--profile goes with --emit dot");
        if self.mode.is_some() || decoder::is_decoder(&self.model) {
            ensure!(
                self.inputs.is_empty() && !self.profile,
                "--inputs, --input and --profile do not apply to a language model"
            );
            let mode = self.mode.as_deref().map(str::parse).transpose()?;
            return print(decoder::describe(&self.model, self.emit, mode, flags)?);
        }
        let mut model = Model::open(&self.model, flags)?;
        let has_inputs = self.profile || !self.inputs.is_empty();
        let given =
            if has_inputs { self.inputs.read(&model, flags)?.tensors } else { Named::new() };
        let graph = model.load(flags, &given, has_inputs && !flags.dynamic)?.graph;
        print(with_progress("compiling", || match self.emit {
            Emit::Summary => Ok(summary(&graph, model.operator_counts())),
            Emit::Dot if self.profile => {
                let arguments = model::arguments(graph.inputs(), &given)?;
                let views = arguments.iter().map(Tensor::view).collect::<Result<Vec<_>>>()?;
                let Profile { function, rows } = profile::measure(&graph, flags, &views, PROFILED)?;
                Ok(dot::draw(internal::executable(&function)?.metadata(), &rows))
            }
            emit => stage(internal::ir_graph(&graph), emit, flags),
        })?)
    }
}

/// A stage of compiling `nodes`.
pub fn stage(nodes: &ir::Graph, emit: Emit, flags: &Flags) -> Result<String> {
    let options = internal::driver_options(&flags.options())?;
    let listing = match emit {
        Emit::Nodes => bail!("only a language model has a node list"),
        Emit::Summary | Emit::Graph => return Ok(nodes.to_string()),
        Emit::GraphDot => return Ok(nodes.to_dot()),
        Emit::Dot => return Ok(dot::draw(&driver::lower(nodes, &options)?.into(), &[])),
        Emit::Optimized => Listing::After("optimize"),
        Emit::Fused => Listing::After("fuse"),
        Emit::Bound => Listing::After("bind"),
        Emit::Kernels => Listing::After("entry"),
        Emit::Sequence => Listing::After("schedule"),
        Emit::Clif => Listing::BackendIr("clif"),
        Emit::Llvm => Listing::BackendIr("llvm"),
        Emit::Asm => Listing::Assembly,
    };
    Ok(driver::listing(nodes, &options, listing)?)
}

/// `operators` are those of the model's file, if it has others than the primitives.
fn summary(graph: &Graph, operators: Option<BTreeMap<String, usize>>) -> String {
    let (mut counts, mut weights) = (BTreeMap::<String, usize>::new(), HashSet::new());
    let mut pending = vec![internal::ir_graph(graph)];
    while let Some(graph) = pending.pop() {
        for node in graph.nodes() {
            pending.extend(node.op.bodies().iter().map(|body| &**body));
            match &node.op {
                Op::Constant(array) => _ = weights.insert(array.bytes().identity()),
                Op::Input(..) | Op::Result(_) => {}
                op => {
                    *counts
                        .entry(op.to_string().split(' ').next().unwrap_or_default().to_owned())
                        .or_default() += 1
                }
            }
        }
    }
    let mut counts = Vec::from_iter(operators.unwrap_or(counts));
    counts.sort_by_key(|&(_, count)| Reverse(count));
    let state = graph
        .states()
        .filter_map(|(name, value)| Some(format!("{}: {}", name.escape_debug(), value.ty().ok()?)));
    let metadata =
        graph.metadata().iter().map(|(key, value)| format!("{}: {value:?}", key.escape_debug()));
    let sections: [(&str, Vec<String>); 6] = [
        ("inputs", graph.inputs().iter().map(ToString::to_string).collect()),
        ("outputs", graph.outputs().iter().map(ToString::to_string).collect()),
        ("state", state.collect()),
        ("metadata", metadata.collect()),
        (
            "operators",
            counts
                .iter()
                .map(|(name, count)| format!("{}: {count}", name.escape_debug()))
                .collect(),
        ),
        (
            "constants",
            vec![format!("{} bytes", weights.iter().map(|(_, bytes)| bytes).sum::<usize>())],
        ),
    ];
    let mut text = String::new();
    for (title, lines) in sections.iter().filter(|(_, lines)| !lines.is_empty()) {
        let _ = writeln!(text, "{title}\n  {}", lines.join("\n  "));
    }
    text
}
