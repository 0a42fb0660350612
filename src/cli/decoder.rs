//! What the commands share for language models: telling one, opening it, and showing it.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use crate::language::{LanguageModel, LanguageOptions};
use crate::{Result, internal};
use tensorkiln_import::decoder::{Checkpoint, Hyperparameters, Inference, Mode, NodeList};
use tensorkiln_import::decoder::{gguf, inference_graph, read_json, training_graph};
use tensorkiln_import::tensors::extension;
use tensorkiln_ir::{DType, bail, ensure};

use crate::cli::flags::Flags;
use crate::cli::hub::{hub_name, locate};
use crate::cli::inspect::{Emit, stage};
use crate::cli::model::starts_with;
use crate::cli::terminal::with_progress;

/// Whether `model` is a checkpoint, a config or a node list.
pub fn is_decoder(model: &Path) -> bool {
    starts_with(model, gguf::MAGIC)
        || matches!(&*extension(model), "gguf" | "json" | "safetensors")
        || model.join("config.json").exists()
        || (hub_name(model).is_some() && extension(model) != "onnx")
}

pub fn open(model: &Path, flags: &Flags, options: &LanguageOptions) -> Result<LanguageModel> {
    let unused = flags.dims.is_empty() && flags.constants.is_empty();
    ensure!(unused, "--dim and --const do not apply to running a language model");
    let path = locate(model)?;
    let options = internal::with_access(options.clone(), flags.access());
    with_progress("compiling", || LanguageModel::open_with(path, &options))
}

pub fn describe(model: &Path, emit: Emit, mode: Option<Mode>, flags: &Flags) -> Result<String> {
    let (list, checkpoint) = if extension(model) == "json" {
        let json = read_json(model)?;
        let list = match json.get("nodes").or(json.get("buffers")) {
            Some(_) => NodeList::from_json(json),
            None => Hyperparameters::from_config(&json).and_then(|it| NodeList::standard(&it)),
        };
        (list.map_err(|error| error.at(model.display()))?, None)
    } else {
        let checkpoint = Checkpoint::open_with(&locate(model)?, flags.access())?;
        (NodeList::of_checkpoint(&checkpoint)?, Some(checkpoint))
    };
    let lowered = mode.map_or(Ok(list.clone()), |mode| list.lower(mode))?;
    if emit == Emit::Nodes {
        return Ok(lowered.to_json()? + "\n");
    }
    let mode = lowered.mode().unwrap_or(Mode::Prefill);
    let context = list.default_context();
    let graph = match mode {
        Mode::Backward => training_graph(&list, checkpoint.as_ref(), DType::F32),
        _ => inference_graph(
            &list,
            checkpoint.as_ref(),
            Inference { mode, context, all_logits: false },
        ),
    }?;
    if emit == Emit::Summary {
        return summary(&lowered, checkpoint.as_ref());
    }
    ensure!(flags.constants.is_empty(), "--const does not apply to a language model");
    let sizes = graph.input_sizes();
    if let Some((name, _)) =
        flags.dims.iter().find(|(name, _)| sizes.iter().all(|it| it.name() != name))
    {
        bail!("the graph for {mode} has no size called {name:?}");
    }
    let bound =
        |name: &str| flags.dims.iter().rfind(|(own, _)| own == name).map(|&(_, size)| size.into());
    stage(&graph.specialize(&|symbol| bound(symbol.name()))?, emit, flags)
}

fn summary(list: &NodeList, checkpoint: Option<&Checkpoint>) -> Result<String> {
    let Hyperparameters {
        layers,
        hidden,
        intermediate,
        heads,
        kv_heads,
        head_dim,
        vocabulary,
        context,
        ..
    } = list.hyperparameters()?;
    let mut text = format!(
        "decoder\n  layers: {layers}\n  hidden size: {hidden}\n  intermediate size: {intermediate}\n  \
         heads: {heads} of {head_dim}, with {kv_heads} for keys and values\n  \
         vocabulary: {vocabulary}\n  context: {context}\nnodes"
    );
    text.extend(list.mode().map(|mode| format!(" for {mode}")));
    let mut counts = BTreeMap::<&str, usize>::new();
    list.nodes.iter().for_each(|node| *counts.entry(&node.op).or_default() += 1);
    for (op, count) in counts {
        let _ = write!(text, "\n  {}: {count}", op.escape_debug());
    }
    if let Some(checkpoint) = checkpoint {
        let mut bytes = BTreeMap::<String, usize>::new();
        for tensor in checkpoint.tensors().values() {
            *bytes.entry(tensor.storage.to_string()).or_default() += tensor.bytes.len();
        }
        text += "\nweights";
        text.extend(bytes.iter().map(|(storage, bytes)| format!("\n  {storage}: {bytes} bytes")));
    }
    Ok(text + "\n")
}
