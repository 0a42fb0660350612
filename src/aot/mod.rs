//! Compiling ahead of time: building a model's files, and loading them again.

mod built;

use std::env;
use std::path::{Path, PathBuf};

pub use built::BuiltModel;
use tensorkiln_driver::aot::{self, Machine, Request};

use crate::{Error, Graph, Options, Result};

/// Compiles a graph to an object file, a C header and a params file, which need no runtime.
///
/// The graph's named sizes stay symbolic, and its state becomes further inputs and outputs.
///
/// ```
/// use tensorkiln::{Build, Tensor, jit};
/// let f = jit(|x: &Tensor| (x * 2.0).relu());
/// f.call(&Tensor::from([1.0f32, -1.0]))?;
///
/// let folder = tempfile::tempdir()?;
/// let build = Build::new("net").target("aarch64-unknown-linux-gnu");
/// let report = build.write(&f.take_graph()?, folder.path())?;
/// assert_eq!(report.files(), ["net.o", "net.h", "net.params"].map(|name| folder.path().join(name)));
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Build {
    name: String,
    options: Options,
    target: Option<String>,
    cpu: Option<String>,
    embed: bool,
    shared: bool,
    /// Files that the graph came from, which the build must not replace.
    pub(crate) sources: Vec<PathBuf>,
}

/// What a [`Build`] wrote, and for what.
///
/// ```
/// # use tensorkiln::{Build, Tensor, jit};
/// # let (f, folder) = (jit(|x: &Tensor| x + 1), tempfile::tempdir()?);
/// # f.call(&Tensor::from([1i32]))?;
/// # let graph = f.take_graph()?;
/// let report = Build::new("net").target("x86_64-apple-darwin").cpu("haswell").write(&graph, folder.path())?;
/// assert_eq!((report.target(), report.isa()), ("x86_64-apple-darwin", "avx2"));
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct BuildReport {
    files: Vec<PathBuf>,
    target: String,
    isa: &'static str,
    notes: Vec<String>,
}

impl Build {
    /// A build for this machine. `name` starts each file's name and each exported symbol.
    pub fn new(name: &str) -> Self {
        let (name, options) = (name.to_owned(), Options::new());
        Self {
            name,
            options,
            target: None,
            cpu: None,
            embed: false,
            shared: false,
            sources: Vec::new(),
        }
    }

    /// The back end, the bound sizes, `strict` and `max_isa`. Other options do not apply.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// The system to build for, such as `aarch64-unknown-linux-gnu`: x86-64 or aarch64 with ELF or
    /// Mach-O, or x86-64 Windows. Without [`Build::cpu`], the code runs on every processor of that architecture; on
    /// x86-64 the object then has SSE2, AVX2 and AVX-512 code, and runs the best that it can.
    pub fn target(self, triple: &str) -> Self {
        Self { target: Some(triple.to_owned()), ..self }
    }

    /// The processor to build for: `native`, a name such as `haswell`, `znver4` or `neoverse-n1`, or
    /// an instruction set as [`Options::max_isa`] names them.
    pub fn cpu(self, name: &str) -> Self {
        Self { cpu: Some(name.to_owned()), ..self }
    }

    /// Puts params inside the object, in place of a file of their own.
    pub fn embed(self, embed: bool) -> Self {
        Self { embed, ..self }
    }

    /// Also links a shared library, with the C compiler that `CC` names, or else the usual one.
    pub fn shared(self, shared: bool) -> Self {
        Self { shared, ..self }
    }

    /// Writes the files into `folder`. A failure leaves no partial file, and changes no earlier one.
    /// A read-only file is not replaced.
    pub fn write(&self, graph: &Graph, folder: impl AsRef<Path>) -> Result<BuildReport> {
        self.write_files(graph, folder.as_ref(), false)
    }

    /// For a `build.rs`: builds for Cargo's target, embeds params, and links the model into the crate.
    ///
    /// It also writes a safe Rust interface, which the crate takes in with
    /// `mod net { include!(concat!(env!("OUT_DIR"), "/net.rs")); }`. Without [`Build::cpu`], the code
    /// is as for [`Build::target`], unless the crate's own target features include AVX2 or an
    /// extension of aarch64. It is then for those alone.
    pub fn for_cargo(&self, graph: &Graph) -> Result<BuildReport> {
        let outside = || Error::new("`Build::for_cargo` works only in a build script");
        let folder = PathBuf::from(env::var_os("OUT_DIR").ok_or_else(outside)?);
        let target = env::var("TARGET").map_err(|_| outside())?;
        let isa =
            Machine::isa_of_features(&env::var("CARGO_CFG_TARGET_FEATURE").unwrap_or_default());
        let build = Self {
            target: self.target.clone().or(Some(target)),
            cpu: self.cpu.clone().or(isa.map(|isa| isa.name().to_owned())),
            ..self.clone().embed(true)
        };
        let report = build.write_files(graph, &folder, true)?;
        println!("cargo::rustc-link-search=native={}", folder.display());
        println!("cargo::rustc-link-lib=static={}", self.name);
        Ok(report)
    }

    fn write_files(&self, graph: &Graph, folder: &Path, for_rust: bool) -> Result<BuildReport> {
        let (name, options) = (&*self.name, self.options.for_driver()?);
        let machine = Machine::named(self.target.as_deref(), self.cpu.as_deref(), options.max_isa)?;
        let (backend, strict) = (options.backend, options.strict);
        let graph = graph.clone().with_sizes(&self.options.dims)?;
        let request = Request { name, machine: &machine, backend, strict, embed: self.embed };
        let built = aot::build(graph.ir(), &request)?;
        let isa = built.isas[built.isas.len() - 1];

        let mut further =
            Vec::from_iter(built.params.map(|params| (format!("{name}.params"), params)));
        if self.shared {
            further.push(aot::shared_library(name, &built.object, &machine)?);
        }
        if for_rust {
            further.push((format!("{name}.rs"), built.bindings?.into()));
            further.push(aot::archive(name, &built.object, &machine)?);
        }
        let mut files =
            vec![(format!("{name}.o"), built.object), (format!("{name}.h"), built.header.into())];
        files.extend(further);

        let mut notes = Vec::new();
        if self.target.is_none() && self.cpu.is_none() {
            notes.push(format!("built for this processor, so it runs only on those with {isa}"));
        }
        let files = aot::write_files(folder, &files, &self.sources)?;
        Ok(BuildReport { files, target: machine.triple.to_string(), isa: isa.name(), notes })
    }
}

impl BuildReport {
    /// The files, the object first.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// The system that the object is for.
    pub fn target(&self) -> &str {
        &self.target
    }

    /// The least instruction set that the object needs.
    pub fn isa(&self) -> &str {
        self.isa
    }

    /// What a user should be told, such as that the object runs only on some processors.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }
}
