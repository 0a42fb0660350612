//! `tensorkiln inspect`.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Write;
use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use clap::{Args, ValueEnum};
use tensorkiln::{Graph, Result, internal};
use tensorkiln_driver::{self as driver, Listing};
use tensorkiln_ir::{self as ir, Op, bail};

use crate::decoder;
use crate::flags::Flags;
use crate::inputs::Named;
use crate::model::Model;
use crate::terminal::{print, with_progress};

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
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Emit {
    /// Inputs, outputs, state, metadata, and counts of operations and weights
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
    /// The graph, for Graphviz
    Dot,
}

impl Inspect {
    pub fn execute(&self, flags: &Flags) -> Result<()> {
        if let Some(summary) = crate::build::describe_params(&self.model, flags) {
            return print(summary?);
        }
        if self.mode.is_some() || decoder::is_decoder(&self.model) {
            let mode = self.mode.as_deref().map(str::parse).transpose()?;
            return print(decoder::describe(&self.model, self.emit, mode, flags)?);
        }
        let graph = Model::open(&self.model, flags)?.load(flags, &Named::new(), false)?.graph;
        print(with_progress("compiling", || describe(&graph, self.emit, flags))?)
    }
}

pub fn describe(graph: &Graph, emit: Emit, flags: &Flags) -> Result<String> {
    match emit {
        Emit::Summary => Ok(summary(graph)),
        Emit::Graph => Ok(graph.to_string()),
        _ => stage(internal::ir_graph(graph), emit, flags),
    }
}

/// A stage of compiling `nodes`.
pub fn stage(nodes: &ir::Graph, emit: Emit, flags: &Flags) -> Result<String> {
    let options = internal::driver_options(&flags.options())?;
    let listing = match emit {
        Emit::Nodes => bail!("only a language model has a node list"),
        Emit::Summary | Emit::Graph => return Ok(nodes.to_string()),
        Emit::Dot => return Ok(nodes.to_dot()),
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

fn summary(graph: &Graph) -> String {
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
        ("operations", counts.iter().map(|(name, count)| format!("{name}: {count}")).collect()),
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
