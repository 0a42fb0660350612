//! A model on disk: a Hugging Face folder or a GGUF file.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Component, Path, PathBuf};

use serde_json::Value;
use tensorkiln_ir::{
    Array, Bytes, DType, Encoding, Error, FileAccess, FileVersion, Result, bail, ensure,
};

use super::config_json::has_bias;
use super::gguf::Gguf;
use super::names::{in_text_model, split_fused};
use super::{Hyperparameters, WeightType};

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
            Self::Blocks(encoding) => WeightType::Blocks(encoding),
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
    /// Whether the norms' weights are stored less 1, as in a folder of Gemma.
    pub(super) norms_less_one: bool,
    tensors: BTreeMap<String, Stored>,
}

impl Checkpoint {
    /// Opens a GGUF file, a Hugging Face folder, or the folder of a `config.json`.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, FileAccess::Snapshot)
    }

    /// As [`Checkpoint::open`], with a choice of how the weights are held.
    pub fn open_with(path: &Path, access: FileAccess) -> Result<Self> {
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

    fn open_gguf(path: &Path, access: FileAccess) -> Result<Self> {
        let mut file = Gguf::open(path, access)?;
        let in_file = |error: Error| error.at(path.display());
        let hyperparameters = Hyperparameters::from_gguf(&file).map_err(in_file)?;
        let is_phi3 = file.get("general.architecture") == "phi3";
        split_fused(&mut file.tensors, &hyperparameters, is_phi3).map_err(in_file)?;
        Ok(Self {
            path: path.to_owned(),
            hyperparameters,
            interleaved: matches!(
                file.get("general.architecture").as_str(),
                Some("llama" | "mistral")
            ),
            norms_less_one: false,
            gguf_metadata: Some(file.metadata),
            tensors: file.tensors,
            files: file.paths,
        })
    }

    fn open_folder(folder: &Path, access: FileAccess) -> Result<Self> {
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
                let name =
                    if json["model_type"] == "gemma3" { in_text_model(&name) } else { Some(name) };
                let Some(name) = name else { continue };
                let array = array?;
                let (shard, dtype) = (shard.display(), array.dtype());
                ensure!(
                    matches!(dtype, DType::F32 | DType::F16 | DType::BF16),
                    Unsupported,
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
        split_fused(&mut tensors, &hyperparameters, false).map_err(|it| it.at(folder.display()))?;
        // As in transformers, the config decides which biases count.
        let is_bias = |name: &str| name.ends_with("_proj.bias") || name == "model.norm.bias";
        tensors.retain(|name, _| !is_bias(name) || has_bias(&json, name));
        hyperparameters.tied = hyperparameters.tied && tie(&mut tensors);
        Ok(Self {
            path: folder.to_owned(),
            files,
            norms_less_one: hyperparameters.post_norms,
            hyperparameters,
            gguf_metadata: None,
            interleaved: false,
            tensors,
        })
    }

    /// The tensor called `name`.
    pub fn tensor(&self, name: &str) -> Option<&Stored> {
        self.tensors.get(name)
    }

    /// All tensors, by name.
    pub fn tensors(&self) -> &BTreeMap<String, Stored> {
        &self.tensors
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
    let bytes = Bytes::load(path, FileAccess::Read)?;
    let text = str::from_utf8(&bytes).map_err(|cause| Error::new(cause).at(path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Reads a JSON file.
pub fn read_json(path: &Path) -> Result<Value> {
    serde_json::from_str(&read_text(path)?).map_err(|cause| Error::new(cause).at(path.display()))
}
