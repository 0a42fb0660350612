//! A model on disk: a Hugging Face folder or a GGUF file.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Component, Path, PathBuf};

use serde_json::Value;
use tensorkiln_ir::{
    Access, Array, Bytes, DType, Encoding, Error, FileVersion, Result, bail, ensure,
};

use super::config_json::has_bias;
use super::gguf::Gguf;
use super::{Hyperparameters, WeightType};

/// For each weight buffer, its tensors in a Hugging Face checkpoint and in a GGUF file. Several
/// tensors are stacked.
type NameRow = (&'static str, &'static str, &'static str);

const GLOBAL_NAMES: &[NameRow] = &[
    ("token_emb", "model.embed_tokens.weight", "token_embd.weight"),
    ("pos_emb", "model.embed_positions.weight", "position_embd.weight"),
    ("final_ln_weight", "model.norm.weight", "output_norm.weight"),
    ("final_ln_bias", "model.norm.bias", "output_norm.bias"),
    ("lm_head_weight", "lm_head.weight", "output.weight"),
];

const LAYER_NAMES: &[NameRow] = &[
    ("ln1_gamma", "input_layernorm.weight", "attn_norm.weight"),
    ("wq", "self_attn.q_proj.weight", "attn_q.weight"),
    ("bq", "self_attn.q_proj.bias", "attn_q.bias"),
    ("wk", "self_attn.k_proj.weight", "attn_k.weight"),
    ("bk", "self_attn.k_proj.bias", "attn_k.bias"),
    ("wv", "self_attn.v_proj.weight", "attn_v.weight"),
    ("bv", "self_attn.v_proj.bias", "attn_v.bias"),
    ("q_gamma", "self_attn.q_norm.weight", "attn_q_norm.weight"),
    ("k_gamma", "self_attn.k_norm.weight", "attn_k_norm.weight"),
    ("wo", "self_attn.o_proj.weight", "attn_output.weight"),
    ("bo", "self_attn.o_proj.bias", "attn_output.bias"),
    ("ln2_gamma", "post_attention_layernorm.weight", "ffn_norm.weight"),
    ("w1", "mlp.gate_proj.weight mlp.up_proj.weight", "ffn_gate.weight ffn_up.weight"),
    ("b1", "mlp.gate_proj.bias mlp.up_proj.bias", "ffn_gate.bias ffn_up.bias"),
    ("w2", "mlp.down_proj.weight", "ffn_down.weight"),
    ("b2", "mlp.down_proj.bias", "ffn_down.bias"),
];

/// GGUF stores Llama 3's rope scaling as a divisor for each frequency.
pub(super) const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// How a tensor's values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// As `f32`, `f16` or `bf16`.
    Plain(DType),
    /// In blocks along the last axis.
    Blocks(Encoding),
}

impl Storage {
    /// The bytes of a tensor of `shape`.
    pub fn bytes(self, shape: &[usize]) -> Result<usize> {
        let count = shape.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
        Ok(match self {
            Self::Plain(dtype) => count.saturating_mul(dtype.size()),
            Self::Blocks(encoding) => {
                let (row, block) = (shape.last().copied().unwrap_or(1), encoding.block_len());
                ensure!(row % block == 0, "a row of {row} is not made of {self} blocks of {block}");
                (count / block).saturating_mul(encoding.block_bytes())
            }
        })
    }

    pub(super) fn weight_type(self) -> WeightType {
        match self {
            Self::Plain(DType::F16) => WeightType::Fp16,
            Self::Plain(DType::BF16) => WeightType::Bf16,
            Self::Plain(_) => WeightType::Fp32,
            Self::Blocks(Encoding::Q8_0) => WeightType::Q8_0,
            Self::Blocks(Encoding::Q4_0) => WeightType::Q4_0,
            Self::Blocks(Encoding::Q5_0) => WeightType::Q5_0,
            Self::Blocks(Encoding::Q4K) => WeightType::Q4K,
            Self::Blocks(Encoding::Q5K) => WeightType::Q5K,
            Self::Blocks(Encoding::Q6K) => WeightType::Q6K,
        }
    }
}

impl fmt::Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(dtype) => dtype.fmt(f),
            Self::Blocks(encoding) => encoding.fmt(f),
        }
    }
}

/// One tensor of a checkpoint.
#[derive(Clone, Debug)]
pub struct Stored {
    /// How its values are stored.
    pub storage: Storage,
    /// Counted in values, outermost axis first.
    pub shape: Vec<usize>,
    /// A range of the loaded file.
    pub bytes: Bytes,
}

impl Stored {
    /// The tensor as it is stored: for blocks, `u8` with bytes along the last axis.
    pub fn array(&self) -> Result<Array> {
        let mut shape = self.shape.clone();
        let dtype = match (self.storage, shape.last_mut()) {
            (Storage::Plain(dtype), _) => dtype,
            (Storage::Blocks(_), last) => {
                last.map(|row| self.storage.bytes(&[*row]).map(|bytes| *row = bytes))
                    .transpose()?;
                DType::U8
            }
        };
        Array::new(dtype, shape, self.bytes.clone())
    }
}

/// A decoder's hyperparameters and weights.
#[derive(Debug)]
pub struct Checkpoint {
    /// The folder or the GGUF file.
    pub path: PathBuf,
    /// The files of its config and its weights.
    pub files: Vec<PathBuf>,
    /// Its sizes and constants.
    pub hyperparameters: Hyperparameters,
    /// The keys of a GGUF file, which hold its tokenizer; none for a folder.
    pub gguf_metadata: Option<BTreeMap<String, Value>>,
    /// Whether rows of queries and keys are stored so that rope turns neighbours, not halves.
    pub(super) interleaved: bool,
    tensors: BTreeMap<String, Stored>,
}

impl Checkpoint {
    /// Opens a GGUF file, a Hugging Face folder, or the folder of a `config.json`.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, Access::Snapshot)
    }

    /// As [`Checkpoint::open`], with a choice of how the weights are held.
    pub fn open_with(path: &Path, access: Access) -> Result<Self> {
        let checkpoint = if path.is_dir() {
            Self::open_folder(path, access)?
        } else if path.is_file()
            && matches!(&*crate::tensors::extension(path), "json" | "safetensors")
        {
            let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
            Self::open_folder(folder.unwrap_or(Path::new(".")), access)?
        } else {
            Self::open_gguf(path, access)?
        };
        checkpoint.check_all_used().map_err(|error| error.at(path.display()))?;
        Ok(checkpoint)
    }

    fn open_gguf(path: &Path, access: Access) -> Result<Self> {
        let mut file = Gguf::open(path, access)?;
        let in_file = |error: Error| error.at(path.display());
        let hyperparameters = Hyperparameters::from_gguf(&file).map_err(in_file)?;
        split_fused(&mut file.tensors, &hyperparameters).map_err(in_file)?;
        Ok(Self {
            path: path.to_owned(),
            hyperparameters,
            interleaved: matches!(
                file.get("general.architecture").as_str(),
                Some("llama" | "mistral")
            ),
            gguf_metadata: Some(file.metadata),
            tensors: file.tensors,
            files: file.paths,
        })
    }

    fn open_folder(folder: &Path, access: Access) -> Result<Self> {
        let config = folder.join("config.json");
        let mut versions = vec![FileVersion::of(&config)];
        let json = read_json(&config)?;
        let mut hyperparameters =
            Hyperparameters::from_config(&json).map_err(|error| error.at(config.display()))?;
        let mut tensors = BTreeMap::new();
        let files = [vec![config], shards(folder)?].concat();
        versions.extend(files[1..].iter().map(|shard| FileVersion::of(shard)));
        for shard in &files[1..] {
            for (name, array) in crate::tensors::read(shard, access)? {
                let array = array?;
                let (shard, dtype) = (shard.display(), array.dtype());
                ensure!(
                    matches!(dtype, DType::F32 | DType::F16 | DType::BF16),
                    "{shard}: tensor {name:?} has the weight type {dtype}, which is not \
                     supported: f32, f16 and bf16 are"
                );
                ensure!(!tensors.contains_key(&name), "{shard}: tensor {name:?} is in two shards");
                let (shape, bytes) = (array.shape().to_vec(), array.bytes().clone());
                tensors.insert(name, Stored { storage: Storage::Plain(dtype), shape, bytes });
            }
        }
        // The files must be of one export.
        files.iter().zip(versions).try_for_each(|(file, version)| version.check(file))?;
        // As in transformers, the config decides which biases count.
        let is_bias = |name: &str| name.ends_with("_proj.bias") || name == "model.norm.bias";
        tensors.retain(|name, _| !is_bias(name) || has_bias(&json, name));
        hyperparameters.tied = hyperparameters.tied && tie(&mut tensors);
        let path = folder.to_owned();
        Ok(Self { path, files, hyperparameters, gguf_metadata: None, interleaved: false, tensors })
    }

    /// A tensor that no buffer stands for means that the model is not what its config says.
    fn check_all_used(&self) -> Result<()> {
        let model = &self.hyperparameters;
        let mut known = BTreeSet::from([ROPE_DIVISORS.to_owned()]);
        known.extend(GLOBAL_NAMES.iter().flat_map(|row| self.tensor_names(row.0, 0)));
        for (buffer, ..) in LAYER_NAMES {
            if model.qk_norm || !matches!(*buffer, "q_gamma" | "k_gamma") {
                known.extend((0..model.layers).flat_map(|layer| self.tensor_names(buffer, layer)));
            }
        }
        // Older checkpoints carry the rotary frequencies, which follow from the config.
        let unknown = |name: &&String| !known.contains(*name) && !name.ends_with(".inv_freq");
        match self.tensors.keys().find(unknown) {
            Some(name) => {
                bail!("tensor {name:?} is no part of a decoder of {} layers", model.layers)
            }
            None => Ok(()),
        }
    }

    /// The tensor called `name`.
    pub fn tensor(&self, name: &str) -> Option<&Stored> {
        self.tensors.get(name)
    }

    /// All tensors, by name.
    pub fn tensors(&self) -> &BTreeMap<String, Stored> {
        &self.tensors
    }

    /// The tensors that a weight buffer stands for in this kind of checkpoint.
    pub(super) fn tensor_names(&self, buffer: &str, layer: usize) -> Vec<String> {
        let is_gguf = self.gguf_metadata.is_some();
        let names = |table: &[NameRow]| {
            let row = table.iter().find(|row| row.0 == buffer);
            row.map_or("", |row| if is_gguf { row.2 } else { row.1 }).split_whitespace()
        };
        let prefix = if is_gguf { "blk" } else { "model.layers" };
        let in_layer = names(LAYER_NAMES).map(|name| format!("{prefix}.{layer}.{name}"));
        names(GLOBAL_NAMES).map(str::to_owned).chain(in_layer).collect()
    }
}

/// For a config that ties the head to the embedding: whether the tensors do too. A file may hold
/// either of the two, and if it holds two that differ, both count.
fn tie(tensors: &mut BTreeMap<String, Stored>) -> bool {
    let Some(head) = tensors.get("lm_head.weight").cloned() else { return true };
    let table = tensors.entry("model.embed_tokens.weight".to_owned()).or_insert(head.clone());
    let (own, other) = (&table.bytes, &head.bytes);
    let is_same = own.identity() == other.identity() || own[..] == other[..];
    [own, other].into_iter().for_each(Bytes::release_pages);
    is_same && (table.storage, &table.shape) == (head.storage, &head.shape)
}

/// Replaces each `attn_qkv` of a GGUF file by its queries, keys and values.
fn split_fused(tensors: &mut BTreeMap<String, Stored>, model: &Hyperparameters) -> Result<()> {
    let [queries, keys] = [model.heads, model.kv_heads].map(|heads| heads * model.head_dim);
    let fused = Vec::from_iter(tensors.extract_if(.., |name, _| name.contains(".attn_qkv.")));
    for (name, Stored { storage, shape, bytes }) in fused {
        let (rows, mut start) = (queries + 2 * keys, 0);
        ensure!(
            shape.first() == Some(&rows),
            "tensor {name:?} is {shape:?}, but needs {rows} rows"
        );
        for (part, rows) in [(".attn_q.", queries), (".attn_k.", keys), (".attn_v.", keys)] {
            let (part, shape) = (name.replace(".attn_qkv.", part), [&[rows], &shape[1..]].concat());
            let end = start + storage.bytes(&shape)?;
            let Some(bytes) = bytes.slice(start..end) else {
                bail!("tensor {name:?} is too short")
            };
            ensure!(!tensors.contains_key(&part), "there is both a tensor {name:?} and {part:?}");
            tensors.insert(part, Stored { storage, shape, bytes });
            start = end;
        }
    }
    Ok(())
}

/// The names of the files that a `model.safetensors.index.json` lists.
pub fn shard_names(index: &Value) -> Result<BTreeSet<&str>> {
    let Some(map) = index["weight_map"].as_object() else { bail!("it has no weight_map") };
    let is_plain = |name: &&str| {
        matches!(Path::new(name).components().collect::<Vec<_>>()[..], [Component::Normal(_)])
    };
    let names = map.values().map(|file| {
        let name = file.as_str().filter(is_plain);
        name.ok_or_else(|| Error::new(format!("{file} is not the name of a file in its folder")))
    });
    names.collect()
}

fn shards(folder: &Path) -> Result<Vec<PathBuf>> {
    let (single, index) =
        (folder.join("model.safetensors"), folder.join("model.safetensors.index.json"));
    if single.exists() {
        return Ok(vec![single]);
    }
    ensure!(
        index.exists(),
        "{} has neither model.safetensors nor model.safetensors.index.json",
        folder.display()
    );
    let json = read_json(&index)?;
    let names = shard_names(&json).map_err(|error| error.at(index.display()))?;
    Ok(names.into_iter().map(|name| folder.join(name)).collect())
}

/// Reads a UTF-8 file, without the byte order mark that some editors put first.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = Bytes::load(path, Access::Read)?;
    let text = str::from_utf8(&bytes).map_err(|cause| Error::new(cause).at(path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Reads a JSON file.
pub fn read_json(path: &Path) -> Result<Value> {
    serde_json::from_str(&read_text(path)?).map_err(|cause| Error::new(cause).at(path.display()))
}
