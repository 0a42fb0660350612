//! Downloads a model from the Hugging Face Hub, once.

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt};

use tensorkiln_import::decoder::{Hyperparameters, read_json, shard_names};
use tensorkiln_ir::{bail, ensure};
use ureq::Agent;
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};

use crate::{Error, Result};

/// Written last, so that a folder that has it is whole.
const COMPLETE: &str = ".complete";
const INDEX: &str = "model.safetensors.index.json";
const OPTIONAL_FILES: [&str; 4] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
];
/// How long a server may take to accept a connection, and again to start its answer.
const PATIENCE: Duration = Duration::from_secs(120);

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
    offline: bool,
}

impl Hub {
    /// Follows `HF_ENDPOINT`, `HF_TOKEN` and `HF_HUB_OFFLINE`, and keeps models in `tensorkiln`
    /// under `HF_HOME`, which is by default `~/.cache/huggingface`.
    pub fn from_env() -> Self {
        let text = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or(caches.map(|caches| caches.join("huggingface")));
        let offline = text("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        Self {
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned()),
            token: text("HF_TOKEN"),
            folder: home.map(|home| home.join("tensorkiln")),
            offline: matches!(&*offline, "1" | "on" | "yes" | "true"),
        }
    }

    /// Keeps models in `folder`.
    pub fn folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }

    /// Whether `name` has the form `owner/model` or `owner/model/file.gguf`.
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
        let fits =
            if is_file { parts.len() > 2 && name.ends_with(".gguf") } else { parts.len() == 2 };
        fits && parts.into_iter().all(is_plain)
    }

    /// The local path of a model, which is downloaded unless that was done before.
    ///
    /// `progress` is told a file's name, the bytes of it that have come, and its length if known.
    pub fn download(
        &self,
        name: &str,
        mut progress: impl FnMut(&str, u64, Option<u64>),
    ) -> Result<PathBuf> {
        ensure!(Self::is_name(name), "{name:?} is neither owner/model nor owner/model/file.gguf");
        let Some(root) = &self.folder else { bail!("there is no home folder: set HF_HOME") };
        let parts: Vec<&str> = name.splitn(3, '/').collect();
        let repository = parts[..2].join("/");
        let source =
            Source { hub: self, folder: root.join(&repository), repository, agent: agent() };
        let downloaded = match parts.get(2) {
            Some(file) => source.gguf(file, &mut progress),
            None => source.checkpoint(&mut progress),
        };
        downloaded.map(|()| root.join(name)).map_err(|error| error.at(name))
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

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds far sooner")]
fn agent() -> Agent {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .http_status_as_error(false)
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(PATIENCE))
        .timeout_recv_response(Some(PATIENCE));
    config.build().into()
}

/// One repository of a hub, and its local folder.
struct Source<'a> {
    hub: &'a Hub,
    repository: String,
    folder: PathBuf,
    agent: Agent,
}

impl Source<'_> {
    fn gguf(&self, file: &str, progress: &mut Progress) -> Result<()> {
        self.required(file, progress)?;
        let split = file.strip_suffix(".gguf").and_then(|stem| stem.rsplit_once("-00001-of-"));
        let Some((stem, count)) = split else { return Ok(()) };
        (2..=count.parse().unwrap_or(0u32)).try_for_each(|part| {
            self.required(&format!("{stem}-{part:05}-of-{count}.gguf"), progress)
        })
    }

    fn checkpoint(&self, progress: &mut Progress) -> Result<()> {
        if self.folder.join(COMPLETE).exists() {
            return Ok(());
        }
        ensure!(
            self.fetch("config.json", progress)?,
            "the hub has no config.json for it; to get a GGUF file, add /FILE.gguf to the name"
        );
        // Before the weights, so that an unsupported model costs no long download.
        Hyperparameters::from_config(&read_json(&self.folder.join("config.json"))?)?;
        self.required("tokenizer.json", progress)?;
        OPTIONAL_FILES.iter().try_for_each(|file| self.fetch(file, progress).map(drop))?;
        if !self.fetch("model.safetensors", progress)? {
            ensure!(self.fetch(INDEX, progress)?, "the hub has no safetensors weights for it");
            let index = read_json(&self.folder.join(INDEX))?;
            for shard in shard_names(&index).map_err(|error| error.at(INDEX))? {
                ensure!(is_plain(shard), "{INDEX} lists the unusual file name {shard:?}");
                self.required(shard, progress)?;
            }
        }
        Ok(fs::write(self.folder.join(COMPLETE), "")?)
    }

    fn required(&self, file: &str, progress: &mut Progress) -> Result<()> {
        ensure!(self.fetch(file, progress)?, "the hub has no {file} for it");
        Ok(())
    }

    /// Whether the file exists. It appears under its name only once it is whole.
    fn fetch(&self, file: &str, progress: &mut Progress) -> Result<bool> {
        let path = self.folder.join(file);
        if path.exists() {
            return Ok(true);
        }
        ensure!(!self.hub.offline, "{file} has not been downloaded, and HF_HUB_OFFLINE is set");
        let endpoint = self.hub.endpoint.trim_end_matches('/');
        let mut request =
            self.agent.get(format!("{endpoint}/{}/resolve/main/{file}", self.repository));
        if let Some(token) = &self.hub.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let failed = |error: Error| error.at(format_args!("cannot download {file}"));
        let response = request.call().map_err(|cause| failed(Error::new(cause)))?;
        match response.status().as_u16() {
            200 => {}
            404 => return Ok(false),
            status @ (401 | 403) => bail!(
                "the hub refuses {file} with status {status}: the name is wrong, or the model \
                 needs a token in HF_TOKEN"
            ),
            status => bail!("the hub answers the request for {file} with status {status}"),
        }
        let (length, body) = (response.body().content_length(), response.into_body().into_reader());
        save(body, &path, &mut |done| progress(file, done, length)).map_err(failed)?;
        Ok(true)
    }
}

fn save(mut body: impl Read, path: &Path, progress: &mut dyn FnMut(u64)) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).map_err(|cause| Error::new(cause).at(folder.display()))?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    let (mut buffer, mut done) = (vec![0; 1 << 20], 0);
    loop {
        progress(done);
        match body.read(&mut buffer)? {
            0 => break,
            count => {
                file.write_all(&buffer[..count])?;
                done += count as u64;
            }
        }
    }
    file.as_file().sync_all()?;
    file.persist(path).map(drop).map_err(Error::new)
}
