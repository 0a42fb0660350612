//! The flags that every command takes.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use crate::{Backend, Options, Result};
use clap::builder::PossibleValuesParser;
use clap::{Args, ValueEnum};
use etcetera::base_strategy::{BaseStrategy, choose_native_strategy};
use tensorkiln_driver::Cache;
use tensorkiln_ir::{FileAccess, Isa, bail, ensure};

use crate::cli::terminal::tell;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum BackendName {
    Cranelift,
    #[value(name = "cranelift-128")]
    Cranelift128,
    Llvm,
}

#[derive(Args)]
#[command(next_help_heading = "Compiling")]
pub struct Flags {
    /// What generates the machine code
    #[arg(long, global = true, value_enum, default_value = "cranelift")]
    pub backend: BackendName,
    /// The most threads that work on one call [default: one for each fast core]
    #[arg(long, global = true, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// Fix a named size
    #[arg(long = "dim", global = true, value_name = "NAME=SIZE", value_parser = named_size)]
    pub dims: Vec<(String, usize)>,
    /// Make an input a constant, with the tensor in a file
    #[arg(long = "const", global = true, value_name = "NAME=FILE", value_parser = named_file)]
    pub constants: Vec<NamedFile>,
    /// Keep an input that has a default as an input, as giving it a file does
    #[arg(long, global = true, value_name = "NAME")]
    pub overridable: Vec<String>,
    /// Let the axes of this name have different sizes, as inputs in which they do are taken to mean
    #[arg(long = "split-dim", global = true, value_name = "NAME")]
    pub split_dims: Vec<String>,
    /// The seed of random operators and of sampling [default: a new one each time]
    #[arg(long, global = true, value_name = "N")]
    pub seed: Option<u64>,
    /// Compile for all sizes, not only for those of the inputs
    #[arg(long, global = true)]
    pub dynamic: bool,
    /// Use no instruction set above this one
    #[arg(long, global = true, value_name = "ISA", value_parser = PossibleValuesParser::new(Isa::ALL.map(Isa::name)))]
    pub max_isa: Option<String>,
    /// Round 16-bit floats after each node, keep quantization as written, and do not use Winograd's method
    #[arg(long, global = true)]
    pub strict: bool,
    /// Treat denormal floats as zero during calls, where they can be very slow
    #[arg(long, global = true)]
    pub flush_denormals: bool,
    /// Neither read nor write the disk cache of LLVM's code
    #[arg(long, global = true)]
    pub no_cache: bool,
    /// Map the model's files instead of copying them; they must not change until the command ends
    #[arg(long, global = true)]
    pub mmap: bool,
}

impl Flags {
    /// Refuses flags that contradict each other, and says if the cache cannot be used.
    pub fn check(&self) -> Result<()> {
        for (name, size) in &self.dims {
            if let Some((_, other)) = self.dims.iter().find(|it| it.0 == *name && it.1 != *size) {
                bail!("--dim sets {name} to both {size} and {other}");
            }
        }
        let is_used = self.backend == BackendName::Llvm && !self.no_cache;
        if let Some(cause) = user_cache().filter(|_| is_used).and_then(|it| it.refusal()) {
            tell(format_args!("note: the code cache is not used: {cause}"));
        }
        Ok(())
    }

    /// How a model's files are held.
    pub fn access(&self) -> FileAccess {
        if self.mmap { FileAccess::Map } else { FileAccess::Snapshot }
    }

    /// How to compile. Sizes and constants are not here, since they are bound when loading.
    pub fn options(&self) -> Options {
        let backend = match self.backend {
            BackendName::Cranelift => Backend::Cranelift,
            BackendName::Cranelift128 => Backend::Cranelift128,
            BackendName::Llvm => Backend::Llvm,
        };
        let mut options = Options::new().backend(backend).strict(self.strict);
        options = options.flush_denormals(self.flush_denormals);
        if let Some(threads) = self.threads {
            options = options.threads(threads.get());
        }
        if let Some(isa) = &self.max_isa {
            options = options.max_isa(isa);
        }
        match user_cache().filter(|_| !self.no_cache) {
            Some(cache) => options.cache(cache.directory, cache.max_bytes),
            None => options,
        }
    }
}

/// The cache in `$TENSORKILN_CACHE_DIR`, or else in the user's folder for caches, if there is one.
fn user_cache() -> Option<Cache> {
    let named = std::env::var_os("TENSORKILN_CACHE_DIR").filter(|path| !path.is_empty());
    let usual = || Some(choose_native_strategy().ok()?.cache_dir().join("tensorkiln"));
    named.map(PathBuf::from).or_else(usual).map(Cache::at)
}

fn named_size(text: &str) -> Result<(String, usize), String> {
    let (name, size) = text.rsplit_once('=').ok_or("expected NAME=SIZE")?;
    Ok((name.to_owned(), size.parse().map_err(|_| format!("{size:?} is not a size"))?))
}

/// `NAME=FILE`. Either part may hold `=`, so only the model's inputs tell where the name ends.
#[derive(Clone)]
pub struct NamedFile(String);

pub fn named_file(text: &str) -> Result<NamedFile, &'static str> {
    text.contains('=').then(|| NamedFile(text.to_owned())).ok_or("expected NAME=FILE")
}

impl NamedFile {
    fn split(&self, names: &[&str]) -> Result<(String, PathBuf)> {
        let text = &self.0;
        let all = text.match_indices('=').map(|(at, _)| (&text[..at], Path::new(&text[at + 1..])));
        let all = Vec::from_iter(all);
        let mut known = Vec::from_iter(all.iter().filter(|(name, _)| names.contains(name)));
        if known.iter().any(|(_, path)| path.exists()) {
            known.retain(|(_, path)| path.exists());
        }
        match known[..] {
            [] => {
                let (name, _) = all.iter().find(|(_, path)| path.exists()).unwrap_or(&all[0]);
                bail!("there is no input {name:?}; the inputs are {names:?}")
            }
            [(one, path), (other, _), ..] if path.exists() => {
                bail!("{text:?} could give a file to input {one:?} or to input {other:?}")
            }
            [.., &(name, path)] => Ok((name.to_owned(), path.to_owned())),
        }
    }

    /// Each input that the uses of `flag` name, with its file.
    pub fn resolve(all: &[Self], flag: &str, names: &[&str]) -> Result<Vec<(String, PathBuf)>> {
        let mut files: Vec<(String, PathBuf)> = Vec::new();
        for given in all {
            let (name, path) = given.split(names)?;
            match files.iter().find(|(earlier, _)| *earlier == name) {
                Some((_, earlier)) => {
                    let (one, other) = (earlier.display(), path.display());
                    ensure!(*earlier == path, "{flag} gives {name:?} both {one} and {other}");
                }
                None => files.push((name, path)),
            }
        }
        Ok(files)
    }
}
