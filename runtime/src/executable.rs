//! A program together with its machine code and its weights, ready to be called.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tensorkiln_ir::abi::{self, BytesFn, EntryFn};
use tensorkiln_ir::program::Signature;
use tensorkiln_ir::{Bytes, Dim, Error, ErrorKind, Result, ensure};

use crate::lease::WorkspacePool;
use crate::{Buffer, Code, Metadata, Series, pool};

/// How every call of an [`Executable`] runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Settings {
    /// The threads of one call, the caller's included.
    pub threads: usize,
    /// Treat denormal numbers as zero.
    pub flush_denormals: bool,
    /// Put inputs, new outputs, params, the arena and what the program allocates each against an
    /// unreadable page.
    pub fenced: bool,
    /// A call that needs more for its arena and its allocated temporaries is refused.
    pub max_arena_bytes: usize,
    /// The most bytes of arenas that are kept for later calls.
    pub keep_arena_bytes: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            threads: pool::default_threads(),
            flush_denormals: false,
            fenced: false,
            max_arena_bytes: usize::MAX,
            keep_arena_bytes: 1 << 30,
        }
    }
}

/// See [`abi::OUTPUT_SHAPE`].
type OutputShapeFn = unsafe extern "C" fn(output: i64, dims: *const i64, shape: *mut i64) -> i64;

/// What one axis of an input must be.
#[derive(Clone, Copy)]
pub(crate) enum Axis {
    Fixed(usize),
    /// It gives the size at this position its value.
    Binds(usize),
    /// It equals the size at this position, which an earlier axis gave.
    Repeats(usize),
}

/// A program that can be called, by any number of threads at once.
pub struct Executable {
    pub(crate) id: u64,
    pub(crate) metadata: Metadata,
    pub(crate) settings: Settings,
    pub(crate) axes: Vec<Vec<Axis>>,
    pub(crate) entry: EntryFn,
    pub(crate) params: Buffer,
    pub(crate) blob_table: Vec<usize>,
    pub(crate) workspaces: WorkspacePool,
    pub(crate) series: Arc<Series>,
    /// A loaded object has this in place of the expressions of its outputs' sizes.
    pub(crate) output_shape: Option<OutputShapeFn>,
    arena_bytes: BytesFn,
    worker_bytes: BytesFn,
    blobs: Vec<Bytes>,
    code: Code,
}

impl Executable {
    /// Joins the parts of one program. `code` has it under the names of [`abi`], after `prefix`.
    ///
    /// # Safety
    /// All must come from one program that the compiler made, and `code` must be its module, for
    /// this processor and this system's calling convention. Calls run it with no further check.
    pub unsafe fn new(
        metadata: Metadata,
        (code, prefix): (Code, &str),
        records: &[u8],
        blobs: Vec<Bytes>,
        mut settings: Settings,
    ) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        settings.threads = settings.threads.clamp(1, pool::MAX_THREADS);
        let mut params = match settings.fenced {
            true => Buffer::fenced(records.len().next_multiple_of(abi::ALIGNMENT))?,
            false => Buffer::zeroed(records.len())?,
        };
        params[..records.len()].copy_from_slice(records);
        let find = |name: &str| {
            let missing = || Error::new(format!("the code has no function {prefix}{name}"));
            code.address(&format!("{prefix}{name}")).ok_or_else(missing)
        };
        // SAFETY: the ABI gives these signatures to these names, and `code` is kept with them.
        let (entry, arena_bytes, worker_bytes, output_shape) = unsafe {
            use std::mem::transmute;
            (
                transmute::<*const u8, EntryFn>(find(abi::ENTRY)?),
                transmute::<*const u8, BytesFn>(find(abi::ARENA_BYTES)?),
                transmute::<*const u8, BytesFn>(find(abi::WORKER_BYTES)?),
                find(abi::OUTPUT_SHAPE)
                    .ok()
                    .map(|code| transmute::<*const u8, OutputShapeFn>(code)),
            )
        };
        Ok(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            axes: input_axes(&metadata.signature)?,
            blob_table: blobs.iter().map(|blob| blob.as_ptr() as usize).collect(),
            workspaces: WorkspacePool::default(),
            series: Arc::default(),
            metadata,
            settings,
            entry,
            params,
            output_shape,
            arena_bytes,
            worker_bytes,
            blobs,
            code,
        })
    }

    /// What is known of its program.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The inputs, outputs, sizes and states.
    #[inline]
    pub fn signature(&self) -> &Signature {
        &self.metadata.signature
    }

    /// The series of random numbers that its calls continue.
    pub fn series(&self) -> &Arc<Series> {
        &self.series
    }

    /// Makes its calls continue the series of another program of the same function.
    pub fn continuing(self, series: Arc<Series>) -> Self {
        Self { series, ..self }
    }

    /// How its calls run.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The params, aligned to 64 bytes.
    pub fn params(&self) -> &[u8] {
        &self.params
    }

    /// The table of blobs that a kernel takes among its arguments.
    pub fn blob_table(&self) -> *const *const c_void {
        self.blob_table.as_ptr().cast()
    }

    /// The blobs, in the table's order.
    pub fn blobs(&self) -> &[Bytes] {
        &self.blobs
    }

    /// The native address of a function of the module. It is valid while `self` lives.
    pub fn address(&self, name: &str) -> Option<*const u8> {
        self.code.address(name)
    }

    /// The memory that the machine code takes.
    pub fn code_bytes(&self) -> usize {
        self.code.bytes()
    }

    /// The arena of a call on `threads` threads, with these values for [`Signature::sizes`].
    pub fn arena_bytes(&self, sizes: &[i64], threads: usize) -> Result<usize> {
        let names = &self.signature().sizes;
        ensure!(sizes.len() == names.len(), "expected {} sizes, not {}", names.len(), sizes.len());
        // SAFETY: both read one value for each size.
        let (alone, worker) =
            unsafe { ((self.arena_bytes)(sizes.as_ptr()), (self.worker_bytes)(sizes.as_ptr())) };
        let total = usize::try_from(alone).ok().and_then(|alone| {
            let further = usize::try_from(worker).ok()?.checked_mul(threads.max(1) - 1)?;
            alone.checked_add(further)
        });
        total.ok_or_else(|| {
            let values = names.iter().zip(sizes).map(|(name, n)| format!("{} = {n}", name.name()));
            Error::new(format!("the sizes are too large: {}", Vec::from_iter(values).join(", ")))
        })
    }

    /// The error for a status other than 0.
    pub fn fault(&self, status: i32) -> Error {
        match self.metadata.faults.get((status as usize).wrapping_sub(1)) {
            Some(message) => Error::of(ErrorKind::CheckFailed, message),
            None => {
                Error::of(ErrorKind::Internal, format!("the program failed with status {status}"))
            }
        }
    }
}

fn input_axes(signature: &Signature) -> Result<Vec<Vec<Axis>>> {
    let mut bound = vec![false; signature.sizes.len()];
    let mut axis = |name: &str, dim: &Dim| {
        let position = signature.sizes.iter().position(|size| Some(size) == dim.as_symbol());
        match (dim.as_usize(), position) {
            (Some(size), _) => Ok(Axis::Fixed(size)),
            (_, Some(at)) if std::mem::replace(&mut bound[at], true) => Ok(Axis::Repeats(at)),
            (_, Some(at)) => Ok(Axis::Binds(at)),
            _ => Err(Error::new(format!("input {name:?}: {dim} is neither a number nor a name"))),
        }
    };
    let inputs = signature.inputs.iter();
    inputs.map(|(name, ty)| ty.shape.iter().map(|dim| axis(name, dim)).collect()).collect()
}
