//! The flags that every command takes.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use clap::{Args, ValueEnum};
use tensorkiln::{Backend, Options};
use tensorkiln_driver::Cache;
use tensorkiln_ir::Isa;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum BackendName {
    Cranelift,
    Llvm,
}

#[derive(Args)]
#[command(next_help_heading = "Compiling")]
pub struct Flags {
    /// What generates the machine code
    #[arg(long, global = true, value_enum, default_value = "cranelift")]
    pub backend: BackendName,
    /// The most threads that work on one call [default: all cores]
    #[arg(long, global = true, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// Fix a named size
    #[arg(long = "dim", global = true, value_name = "NAME=SIZE", value_parser = named_size)]
    pub dims: Vec<(String, usize)>,
    /// Make an input a constant, with the tensor in a file
    #[arg(long = "const", global = true, value_name = "NAME=FILE", value_parser = named_file)]
    pub constants: Vec<(String, PathBuf)>,
    /// Compile for all sizes, not only for those of the inputs
    #[arg(long, global = true)]
    pub dynamic: bool,
    /// Use no instruction set above this one
    #[arg(long, global = true, value_name = "ISA", value_parser = PossibleValuesParser::new(Isa::ALL.map(Isa::name)))]
    pub max_isa: Option<String>,
    /// Round after each node, and make no rewrite that could change a bit across nodes
    #[arg(long, global = true)]
    pub strict: bool,
    /// Neither read nor write the disk cache of LLVM's code
    #[arg(long, global = true)]
    pub no_cache: bool,
}

impl Flags {
    /// How to compile. Sizes and constants are not here, since they are bound when loading.
    pub fn options(&self) -> Options {
        let backend =
            if self.backend == BackendName::Llvm { Backend::Llvm } else { Backend::Cranelift };
        let mut options = Options::new().backend(backend).strict(self.strict);
        if let Some(threads) = self.threads {
            options = options.threads(threads.get());
        }
        if let Some(isa) = &self.max_isa {
            options = options.max_isa(isa);
        }
        match Cache::of_user().filter(|_| !self.no_cache) {
            Some(cache) => options.cache(cache.directory, cache.max_bytes),
            None => options,
        }
    }
}

fn named_size(text: &str) -> Result<(String, usize), String> {
    let (name, size) = text.rsplit_once('=').ok_or("expected NAME=SIZE")?;
    Ok((name.to_owned(), size.parse().map_err(|_| format!("{size:?} is not a size"))?))
}

pub fn named_file(text: &str) -> Result<(String, PathBuf), String> {
    let (name, file) = text.split_once('=').ok_or("expected NAME=FILE")?;
    Ok((name.to_owned(), file.into()))
}
