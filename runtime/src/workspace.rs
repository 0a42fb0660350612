//! What one call needs for itself, kept so that the next call with the same sizes computes nothing.

use tensorkiln_ir::limits::{MAX_RANK, MAX_TENSOR_BYTES};
use tensorkiln_ir::{Dim, Result, Symbol, bail, ensure};

use crate::host::CallbackState;
use crate::{Buffer, Executable};

/// An arena above this size is given back by a call that needs less than an eighth of it.
const SHRINK_BYTES: usize = 64 << 20;

/// An arena, and what follows from the sizes of the last call.
#[derive(Default)]
pub struct Workspace {
    /// The executable that the rest was worked out for.
    pub(crate) owner: u64,
    pub(crate) sizes: Vec<i64>,
    /// Whether `outputs` and `arena` fit `sizes`.
    pub(crate) planned: bool,
    /// Shapes and bytes; `None` where they depend on data.
    pub(crate) outputs: Vec<Option<(Vec<usize>, usize)>>,
    pub(crate) arena: Buffer,
    pub(crate) arena_needed: usize,
    pub(crate) input_addresses: Vec<usize>,
    pub(crate) output_addresses: Vec<usize>,
    /// Calls stay on their own thread, whatever the settings say.
    pub(crate) is_single_threaded: bool,
    /// It is a box that its lease owns.
    pub(crate) is_spare: bool,
    /// Some input of this call waits for the address of its output.
    pub(crate) in_place: bool,
    pub(crate) callback_state: Option<Box<CallbackState>>,
    pub(crate) fenced_inputs: Vec<Buffer>,
}

impl Workspace {
    /// The bytes of the arena and of the other temporaries that it keeps.
    #[inline]
    pub fn arena_bytes(&self) -> usize {
        let recycled = self
            .callback_state
            .as_ref()
            .map(|callback_state| callback_state.temporaries.free_bytes());
        self.arena.bytes() + recycled.unwrap_or(0)
    }

    /// The shape of an output for the last sizes, unless it depends on data.
    #[inline]
    pub fn output_shape(&self, output: usize) -> Option<&[usize]> {
        self.outputs.get(output)?.as_ref().map(|(shape, _)| &**shape)
    }

    #[inline]
    pub(crate) fn threads(&self, executable: &Executable) -> usize {
        if self.is_single_threaded { 1 } else { executable.settings.threads }
    }

    #[cold]
    pub(crate) fn adopt(&mut self, executable: &Executable) {
        let signature = executable.signature();
        (self.owner, self.planned) = (executable.id, false);
        self.sizes = vec![0; signature.sizes.len()];
        self.input_addresses = vec![0; signature.inputs.len()];
        self.output_addresses = vec![0; signature.outputs.len()];
        self.outputs = vec![None; signature.outputs.len()];
    }

    /// Works out the outputs and the arena for `self.sizes`.
    #[inline(never)]
    pub(crate) fn plan(&mut self, executable: &Executable) -> Result<()> {
        let (signature, settings) = (executable.signature(), &executable.settings);
        let needed = executable.arena_bytes(&self.sizes, self.threads(executable))?;
        let value = |symbol: &Symbol| {
            signature.sizes.iter().position(|size| size == symbol).map(|at| self.sizes[at])
        };
        for (position, ((name, ty), output)) in
            (0..).zip(signature.outputs.iter().zip(&mut self.outputs))
        {
            if ty.shape.iter().any(Dim::is_late) {
                continue;
            }
            let (shape, bytes) = output.get_or_insert_default();
            shape.clear();
            let mut sizes = [0; MAX_RANK];
            match executable.output_shape {
                Some(query) => {
                    // SAFETY: it reads one value for each size, and writes one for each axis.
                    unsafe { query(position, self.sizes.as_ptr(), sizes.as_mut_ptr()) };
                }
                None => (sizes.iter_mut().zip(&ty.shape))
                    .for_each(|(size, dim)| *size = dim.eval(&value).unwrap_or(i64::MAX)),
            }
            // A negative size fails a guard, which says more than could be said here.
            shape.extend(sizes.iter().take(ty.rank()).map(|&size| size.max(0) as usize));
            *bytes = shape.iter().fold(ty.dtype.size(), |bytes, &size| bytes.saturating_mul(size));
            if *bytes > MAX_TENSOR_BYTES as usize {
                bail!("output {name:?} would be {}{shape:?}, which is too large", ty.dtype);
            }
        }
        ensure!(
            needed <= settings.max_arena_bytes,
            OutOfMemory,
            "this call needs an arena of {needed} bytes, but the limit is {}",
            settings.max_arena_bytes
        );
        let held = self.arena.bytes();
        let wasteful = !self.is_single_threaded && held > SHRINK_BYTES && needed < held / 8;
        if needed > held || wasteful || settings.fenced {
            self.arena = Buffer::default();
            self.arena = match settings.fenced {
                true => Buffer::fenced(needed.next_multiple_of(64))?,
                false => Buffer::zeroed(needed)?,
            };
        }
        (self.arena_needed, self.planned) = (needed, true);
        Ok(())
    }
}
