//! The node list and its JSON: version 2 of C-Kernel-Engine's IR.
//!
//! Keys that mean nothing here are kept in `other`, so a list is written back with all it had.

use std::path::Path;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Number, Value};
use tensorkiln_ir::{Encoding, Error, Result, bail, ensure};

use super::condition::Condition;
use super::{Additions, Mode, RopeScaling, read_json};

pub(super) const VERSION: u32 = 2;
const MAX_BINDINGS: usize = 24;
const MAX_INPUTS: usize = 8;
const MAX_OUTPUTS: usize = 4;

/// The flag of a node that backward mode leaves out. Flag 1 marks a fused node, and is only kept.
pub(super) const INFERENCE_ONLY: u8 = 2;

type Other = Map<String, Value>;

/// A decoder, as the nodes of its layers and the buffers that they are bound to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct NodeList {
    pub version: u32,
    #[serde(flatten)]
    pub other: Other,
    pub config: Config,
    pub dimensions: Vec<Dimension>,
    pub meta: Meta,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lowering: Option<Lowering>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_plan: Option<MemoryPlan>,
    pub buffers: Vec<Buffer>,
    pub nodes: Vec<Node>,
}

/// The hyperparameters. The size of a head is among the dimensions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Config {
    pub num_layers: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_attention_heads: usize,
    pub num_kv_heads: usize,
    pub vocab_size: usize,
    pub context_window: usize,
    pub rms_norm_eps: Number,
    pub rope_theta: Number,
    /// Our addition to the format.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rope_scaling: Option<RopeScaling>,
    #[serde(flatten)]
    pub additions: Additions,
    #[serde(flatten)]
    pub other: Other,
}

/// A named size that shapes refer to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Dimension {
    pub id: usize,
    pub name: String,
    pub value: usize,
    #[serde(flatten)]
    pub other: Other,
}

/// What is known of the weights; null where it is not.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Meta {
    pub has_pos_emb: Option<bool>,
    pub tie_word_embeddings: Option<bool>,
    pub fused_qkv: Option<bool>,
    pub gated_mlp: Option<bool>,
    #[serde(flatten)]
    pub other: Other,
}

/// What a list was lowered for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Lowering {
    pub mode: Mode,
    pub training: bool,
    pub tokens: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base_context_window: Option<usize>,
    #[serde(flatten)]
    pub other: Other,
}

/// The format's own placement of buffers, end to end. The compiler plans its memory anew.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct MemoryPlan {
    pub alignment_bytes: usize,
    pub total_bytes: Map<String, Value>,
    pub buffers: Vec<Placement>,
    #[serde(flatten)]
    pub other: Other,
}

/// One buffer's place in a [`MemoryPlan`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Placement {
    pub name: String,
    pub arena: String,
    pub offset_bytes: usize,
    pub size_bytes: usize,
    pub enabled: bool,
    #[serde(flatten)]
    pub other: Other,
}

/// The type of a buffer, or of the weights that a node reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[allow(missing_docs)]
pub enum WeightType {
    Fp32,
    Bf16,
    Fp16,
    Blocks(Encoding),
}

impl From<WeightType> for String {
    fn from(dtype: WeightType) -> Self {
        match dtype {
            WeightType::Fp32 => "fp32".to_owned(),
            WeightType::Bf16 => "bf16".to_owned(),
            WeightType::Fp16 => "fp16".to_owned(),
            WeightType::Blocks(encoding) => encoding.to_string(),
        }
    }
}

impl TryFrom<String> for WeightType {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        let plain =
            [Self::Fp32, Self::Bf16, Self::Fp16].into_iter().find(|&it| String::from(it) == name);
        plain.map_or_else(|| name.parse().map(Self::Blocks), Ok)
    }
}

/// Whether there is one of a buffer, or one for each layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Scope {
    Global,
    Layer,
}

/// What a buffer holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Role {
    Input,
    Output,
    Activation,
    Weight,
    Scratch,
    Grad,
}

/// A named tensor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Buffer {
    pub name: String,
    pub scope: Scope,
    pub role: Role,
    pub dtype: WeightType,
    pub optional: u8,
    pub shape: Vec<Axis>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resolved_shape: Option<Vec<usize>>,
    pub alias_of: Option<String>,
    pub condition: Option<String>,
    #[serde(flatten)]
    pub other: Other,
}

/// The size `dim * mult / div`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Axis {
    pub dim: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dim_id: Option<usize>,
    pub mult: usize,
    pub div: usize,
    #[serde(flatten)]
    pub other: Other,
}

/// One operation of one layer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Node {
    pub layer: u16,
    pub op: String,
    pub kernel: String,
    #[serde(flatten)]
    pub other: Other,
    pub kernel_dtype: WeightType,
    pub flags: u8,
    pub condition: Option<String>,
    pub bindings: Vec<Binding>,
    /// For attention, how many of the last tokens it sees, if not all. Our addition to the format.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub window: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inputs: Option<Vec<i32>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outputs: Option<Vec<i32>>,
}

/// The buffer that a node's argument stands for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Binding {
    pub arg: String,
    pub buffer: String,
    #[serde(flatten)]
    pub other: Other,
}

impl Binding {
    pub(super) fn new(arg: &str, buffer: &str) -> Self {
        Self { arg: arg.to_owned(), buffer: buffer.to_owned(), other: Map::new() }
    }
}

impl Node {
    /// The name of the buffer that is bound to `arg`.
    pub fn bound(&self, arg: &str) -> Option<&str> {
        self.bindings.iter().find(|binding| binding.arg == arg).map(|binding| &*binding.buffer)
    }

    pub(super) fn required(&self, arg: &str) -> Result<&str> {
        self.bound(arg).ok_or_else(|| Error::new(format!("its argument {arg:?} is not bound")))
    }

    /// How errors name the node at `position`.
    pub(super) fn describe(&self, position: usize) -> String {
        format!("node {position} ({} of layer {})", self.op, self.layer)
    }
}

impl NodeList {
    /// Reads and checks a list.
    pub fn load(path: &Path) -> Result<Self> {
        Self::from_json(read_json(path)?).map_err(|error| error.at(path.display()))
    }

    /// Checks and takes a list's JSON.
    pub fn from_json(json: Value) -> Result<Self> {
        let version = &json["version"];
        ensure!(
            *version == VERSION,
            Unsupported,
            "the node list has version {version}; {VERSION} is supported"
        );
        let list: Self = serde_json::from_value(json).map_err(Error::new)?;
        list.check()?;
        Ok(list)
    }

    /// The list as JSON text.
    pub fn to_json(&self) -> Result<String> {
        serde_json::to_string_pretty(self).map_err(Error::new)
    }

    /// The buffer called `name`.
    pub fn buffer(&self, name: &str) -> Result<&Buffer> {
        let found = self.buffers.iter().find(|buffer| buffer.name == name);
        found.ok_or_else(|| Error::new(format!("there is no buffer {name:?}")))
    }

    /// The buffer that `name` stands for, at the end of its aliases.
    pub(super) fn resolve(&self, name: &str) -> Result<&Buffer> {
        let mut buffer = self.buffer(name)?;
        for _ in 0..self.buffers.len() {
            let Some(target) = &buffer.alias_of else { return Ok(buffer) };
            buffer = self.buffer(target)?;
        }
        bail!("the aliases of buffer {name:?} go round in a circle")
    }

    /// The value of the dimension called `name`.
    pub fn dimension(&self, name: &str) -> Result<usize> {
        let found = self.dimensions.iter().find(|dimension| dimension.name == name);
        Ok(found.ok_or_else(|| Error::new(format!("there is no dimension {name:?}")))?.value)
    }

    /// The elements of a buffer for one token, without padding.
    pub(super) fn width(&self, buffer: &Buffer) -> Result<usize> {
        let mut axes = buffer.shape.iter().filter(|axis| axis.dim != "tokens");
        axes.try_fold(1usize, |width, axis| {
            let size = self.dimension(match &*axis.dim {
                "aligned_head" => "head_dim",
                name => name.strip_prefix("aligned_").unwrap_or(name),
            })?;
            Ok(width.saturating_mul(size.saturating_mul(axis.mult) / axis.div.max(1)))
        })
    }

    /// Checks the format's limits, and that every name refers to something.
    pub fn check(&self) -> Result<()> {
        let stated = self.hyperparameters()?;
        stated.check()?;
        for (name, value) in [
            ("embed", stated.hidden),
            ("intermediate", stated.intermediate),
            ("num_heads", stated.heads),
            ("num_kv_heads", stated.kv_heads),
            ("vocab", stated.vocabulary),
        ] {
            let given = self.dimension(name)?;
            ensure!(given == value, "dimension {name:?} is {given}, but the config says {value}");
        }
        let mut names = FxHashSet::default();
        for buffer in &self.buffers {
            let name = &buffer.name;
            ensure!(names.insert(name), "there are two buffers called {name:?}");
            self.check_buffer(buffer).map_err(|error| error.at(format!("buffer {name:?}")))?;
        }
        for (position, node) in self.nodes.iter().enumerate() {
            self.check_node(node).map_err(|error| error.at(node.describe(position)))?;
        }
        Ok(())
    }

    fn check_buffer(&self, buffer: &Buffer) -> Result<()> {
        for axis in &buffer.shape {
            self.dimension(&axis.dim)?;
            ensure!(axis.div > 0, "its axis {:?} is divided by 0", axis.dim);
        }
        self.resolve(&buffer.name)?;
        Condition::of_buffer(buffer).map(drop)
    }

    fn check_node(&self, node: &Node) -> Result<()> {
        let layers = self.config.num_layers;
        ensure!(usize::from(node.layer) < layers, "the model has only {layers} layers");
        for (what, count, limit) in [
            ("bindings", node.bindings.len(), MAX_BINDINGS),
            ("inputs", node.inputs.as_ref().map_or(0, Vec::len), MAX_INPUTS),
            ("outputs", node.outputs.as_ref().map_or(0, Vec::len), MAX_OUTPUTS),
        ] {
            ensure!(count <= limit, "it has {count} {what}, and the limit is {limit}");
        }
        for (position, Binding { arg, buffer, .. }) in node.bindings.iter().enumerate() {
            ensure!(
                self.buffer(buffer).is_ok(),
                "its argument {arg:?} is bound to {buffer:?}, which is not among the buffers"
            );
            let repeated = node.bindings[..position].iter().any(|earlier| earlier.arg == *arg);
            ensure!(!repeated, "its argument {arg:?} is bound twice");
        }
        ensure!(node.window != Some(0), "a sliding window of 0 tokens sees nothing");
        Condition::of_node(node).map(drop)
    }
}
