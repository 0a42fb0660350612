//! How a function is compiled, and how its calls run.

use std::path::PathBuf;
use std::sync::Arc;

use tensorkiln_driver as driver;
use tensorkiln_ir as ir;
use tensorkiln_runtime::Series;

use crate::{Error, Result};

/// What turns kernels into machine code.
///
/// ```
/// use tensorkiln::Backend;
/// assert!(Backend::Cranelift.is_available());
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// Compiles a model in milliseconds. Cranelift's vectors stop at 128 bits, so with AVX2 or
    /// AVX-512 each function that has wider ones goes through tensorkiln's own x86 encoder.
    #[default]
    Cranelift,
    /// Cranelift for every function, in vectors of 128 bits. With AVX2 or AVX-512 its code is much
    /// slower than the default's; it serves as a second opinion on a result.
    Cranelift128,
    /// Compiles more slowly, to code that may be faster. It needs the cargo feature `llvm`.
    Llvm,
    /// Answers at once from Cranelift's code, and between calls swaps in LLVM's when a background
    /// thread has it. Results may then change in their last bits. It needs the feature `llvm`.
    Tiered,
}

impl Backend {
    /// Whether this build of the crate has the back end.
    pub fn is_available(self) -> bool {
        self.to_driver().check_available().is_ok()
    }

    /// The name that the command line and the C library use, which [`str::parse`] reads back.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cranelift => "cranelift",
            Self::Cranelift128 => "cranelift-128",
            Self::Llvm => "llvm",
            Self::Tiered => "tiered",
        }
    }

    fn to_driver(self) -> driver::Backend {
        match self {
            Self::Cranelift => driver::Backend::Cranelift,
            Self::Cranelift128 => driver::Backend::Cranelift128,
            Self::Llvm => driver::Backend::Llvm,
            Self::Tiered => driver::Backend::Tiered,
        }
    }
}

impl std::str::FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let all = [Self::Cranelift, Self::Cranelift128, Self::Llvm, Self::Tiered];
        all.into_iter().find(|backend| backend.name() == name).ok_or_else(|| {
            Error::new(format!(
                "{name:?} is not a back end; there are {}",
                all.map(Self::name).join(", ")
            ))
        })
    }
}

/// The options of [`jit_with`](crate::jit_with) and
/// [`from_graph_with`](crate::CompiledFunction::from_graph_with).
///
/// ```
/// use tensorkiln::{Options, Tensor, jit_with};
/// let f = jit_with(|x: &Tensor| x.sum(0), Options::new().threads(1).symbolic("input", 0, "n"));
/// f.call(&Tensor::from([1i32, 2]))?;
/// assert_eq!(f.call(&Tensor::from([1i32, 2, 3]))?.item::<i32>()?, 6);
/// assert_eq!(f.recapture_count(), 0);
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) driver: driver::Options,
    max_isa: Option<String>,
    pub(crate) dims: Vec<(String, usize)>,
    /// A tensor's path, one of its axes, and the name of that axis's size.
    pub(crate) symbolic: Vec<(String, isize, String)>,
    pub(crate) max_capture_bytes: usize,
    /// The random series that all programs of one function continue.
    pub(crate) series: Option<Arc<Series>>,
}

impl Default for Options {
    fn default() -> Self {
        let (dims, symbolic) = (Vec::new(), Vec::new());
        Self {
            driver: driver::Options::default(),
            max_isa: None,
            dims,
            symbolic,
            max_capture_bytes: 64 << 20,
            series: None,
        }
    }
}

impl Options {
    /// Cranelift, with a thread for each fast core, with no disk cache.
    pub fn new() -> Self {
        Self::default()
    }

    /// The back end.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.driver.backend = backend.to_driver();
        self
    }

    /// The most threads that work on one call, the caller's included. Results do not depend on it.
    pub fn threads(mut self, threads: usize) -> Self {
        self.driver.settings.threads = threads.max(1);
        self
    }

    /// Specialises a graph's code to one value of a named size.
    pub fn dim(mut self, name: &str, size: usize) -> Self {
        self.dims.push((name.to_owned(), size));
        self
    }

    /// Declares that an axis of one argument of a `jit` function has the size called `name`, so
    /// that one capture serves all its values.
    ///
    /// `path` is as errors spell it: `input` for a lone tensor, `1` in a tuple, `input[0]` in a
    /// slice, `layers[2].bias` in a struct.
    pub fn symbolic(mut self, path: &str, axis: isize, name: &str) -> Self {
        self.symbolic.push((path.to_owned(), axis, name.to_owned()));
        self
    }

    /// Rounds 16-bit floats after each operation, and does not convolve by Winograd's method.
    pub fn strict(mut self, strict: bool) -> Self {
        self.driver.strict = strict;
        self
    }

    /// Uses no instruction set above this one: `sse2`, `sse4.2`, `avx2`, `avx2-vnni`, `avx512`,
    /// `avx512-vnni`, `neon`, `neon-dot` or `neon-i8mm`.
    pub fn max_isa(mut self, name: &str) -> Self {
        self.max_isa = Some(name.to_owned());
        self
    }

    /// Treats denormal numbers as zero during calls, as audio code does to keep its time steady.
    pub fn flush_denormals(mut self, flush: bool) -> Self {
        self.driver.settings.flush_denormals = flush;
        self
    }

    /// Keeps up to `max_bytes` of LLVM's code in a folder, for later processes. What is there gets
    /// executed, so nobody else may be able to write to it.
    pub fn cache(mut self, directory: impl Into<PathBuf>, max_bytes: u64) -> Self {
        self.driver.cache = Some(driver::Cache { directory: directory.into(), max_bytes });
        self
    }

    /// The memory for a `jit` function's captures, 64 MiB unless set. Past it, those used longest
    /// ago are freed. Tensors that the callable closes over do not count.
    pub fn max_capture_bytes(mut self, bytes: usize) -> Self {
        self.max_capture_bytes = bytes;
        self
    }

    /// Refuses a call that needs more than this for its temporaries.
    pub fn max_arena_bytes(mut self, bytes: usize) -> Self {
        self.driver.settings.max_arena_bytes = bytes;
        self
    }

    /// The most memory for temporaries that is kept between calls, 1 GiB unless set.
    pub fn keep_arena_bytes(mut self, bytes: usize) -> Self {
        self.driver.settings.keep_arena_bytes = bytes;
        self
    }

    /// The options of one new function.
    pub(crate) fn with_new_series(self) -> Self {
        Self { series: Some(Arc::default()), ..self }
    }

    pub(crate) fn for_driver(&self) -> Result<driver::Options> {
        let find = |name: &str| {
            ir::Isa::named(name).ok_or_else(|| {
                let known = ir::Isa::ALL.map(ir::Isa::name).join(", ");
                Error::new(format!("{name:?} is not an instruction set; there are {known}"))
            })
        };
        Ok(driver::Options {
            max_isa: self.max_isa.as_deref().map(find).transpose()?,
            ..self.driver.clone()
        })
    }
}
