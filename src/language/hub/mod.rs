//! Downloads a model from the Hugging Face Hub, once.

mod client;
mod repository;
mod transfer;
mod verify;

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt, fs};

use tensorkiln_ir::{bail, ensure};

use self::repository::Repository;
use crate::Result;

/// Told a file's name, the bytes of it that have come, and its length if the server gave that.
type Progress<'a> = dyn FnMut(&str, u64, Option<u64>) + 'a;

/// A Hugging Face Hub, and the folder that keeps what came from it. It needs the feature `hub`.
///
/// ```no_run
/// use tensorkiln::language::{Hub, LanguageModel};
///
/// let path = Hub::from_env().download("HuggingFaceTB/SmolLM2-135M-Instruct", |_, _, _| ())?;
/// let model = LanguageModel::open(path)?;
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[derive(Clone)]
pub struct Hub {
    endpoint: String,
    token: Option<String>,
    folder: Option<PathBuf>,
    /// The cache of Hugging Face's own tools, which is only read.
    shared_cache: Option<PathBuf>,
    offline: bool,
    timeout: Duration,
}

impl Hub {
    /// Follows the variables of Hugging Face's own tools, and uses their cache and their stored
    /// token. It keeps downloads in `tensorkiln` under `HF_HOME`, by default `~/.cache/huggingface`.
    pub fn from_env() -> Self {
        let text = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or(caches.map(|caches| caches.join("huggingface")));
        let in_home = |name| home.as_ref().map(|home| home.join(name));
        let is_on = |name| {
            matches!(&*text(name).unwrap_or_default().to_lowercase(), "1" | "on" | "yes" | "true")
        };
        let stored = path("HF_TOKEN_PATH").or(in_home("token"));
        let stored = stored.filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        let token = text("HF_TOKEN").or_else(|| fs::read_to_string(stored?).ok());
        Self {
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned()),
            token: token.map(|it| it.trim().to_owned()).filter(|it| !it.is_empty()),
            folder: in_home("tensorkiln"),
            shared_cache: path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).or(in_home("hub")),
            offline: is_on("HF_HUB_OFFLINE"),
            timeout: Duration::from_secs(60),
        }
    }

    /// Keeps models in `folder`.
    pub fn folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }

    /// Downloads from the hub at this address, which also gets the token.
    pub fn endpoint(self, address: impl Into<String>) -> Self {
        Self { endpoint: address.into(), ..self }
    }

    /// Gives up when a server has sent nothing for this long. The default is a minute.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Whether `name` has the form `owner/model`, or that and the path of a GGUF or ONNX file.
    ///
    /// ```
    /// use tensorkiln::language::Hub;
    ///
    /// assert!(Hub::is_name("Qwen/Qwen3-0.6B") && !Hub::is_name("../Qwen3-0.6B"));
    /// ```
    pub fn is_name(name: &str) -> bool {
        let parts: Vec<&str> = name.split('/').collect();
        let is_file =
            [".gguf", ".json", ".onnx", ".safetensors"].iter().any(|end| name.ends_with(end));
        let fits = if is_file {
            parts.len() > 2 && (name.ends_with(".gguf") || name.ends_with(".onnx"))
        } else {
            parts.len() == 2
        };
        fits && parts.into_iter().all(is_plain)
    }

    /// The local path of a model, which is downloaded unless that was done before, here or by
    /// Hugging Face's tools. An ONNX file comes with its external data.
    ///
    /// All files are of one commit, and none is kept unless its size and its hash are right.
    ///
    /// `progress` is told a file's name, the bytes of it that have come, and its length if known.
    pub fn download(
        &self,
        name: &str,
        mut progress: impl FnMut(&str, u64, Option<u64>),
    ) -> Result<PathBuf> {
        ensure!(
            Self::is_name(name),
            "{name:?} is not owner/model, owner/model/file.gguf or owner/model/file.onnx"
        );
        let Some(root) = &self.folder else { bail!("there is no home folder: set HF_HOME") };
        let parts: Vec<&str> = name.splitn(3, '/').collect();
        let repository = parts[..2].join("/");
        let mut repository =
            Repository::new(self, root.join(&repository), repository, &mut progress);
        let file = parts.get(2).copied();
        let mut path = repository.get(file).map_err(|error| error.at(name))?;
        path.extend(file);
        Ok(path)
    }
}

impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hub").field("folder", &self.folder).finish_non_exhaustive()
    }
}

/// Whether `part` is safe both in a path and in an address.
fn is_plain(part: &str) -> bool {
    part.starts_with(|first: char| first.is_ascii_alphanumeric())
        && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
}
