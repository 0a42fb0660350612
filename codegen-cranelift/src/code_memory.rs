//! The memory of a module's code and data in this process: writable, and then executable.
//!
//! Cranelift's own arena panics if the system refuses to make memory executable.

use std::io;

use cranelift_jit::{BranchProtection, JITMemoryKind, JITMemoryProvider};
use cranelift_module::{ModuleError, ModuleResult};
use memmap2::{Mmap, MmapMut};
use wasmtime_internal_jit_icache_coherence as icache;

/// One mapping, which keeps all calls within reach. A module has no writable data.
pub(crate) enum CodeMemory {
    Filling { map: MmapMut, used: usize },
    Executable { _map: Mmap },
    Freed,
}

impl CodeMemory {
    pub(crate) fn new(bytes: usize) -> io::Result<Self> {
        Ok(Self::Filling { map: MmapMut::map_anon(bytes)?, used: 0 })
    }
}

#[allow(unsafe_code)]
impl JITMemoryProvider for CodeMemory {
    fn allocate(&mut self, size: usize, align: u64, _: JITMemoryKind) -> io::Result<*mut u8> {
        let Self::Filling { map, used } = self else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        let start = used.next_multiple_of(align as usize);
        *used = start + size;
        Ok(map.get_mut(start..*used).ok_or(io::ErrorKind::OutOfMemory)?.as_mut_ptr())
    }

    unsafe fn free_memory(&mut self) {
        *self = Self::Freed;
    }

    fn finalize(&mut self, _: BranchProtection) -> ModuleResult<()> {
        let Self::Filling { map, .. } = std::mem::replace(self, Self::Freed) else { return Ok(()) };
        let refused = |cause: &dyn std::fmt::Display| {
            let message =
                format!("this system does not let the process run code that it compiles: {cause}");
            ModuleError::Backend(io::Error::other(message).into())
        };
        // SAFETY: the range is the map.
        let cleared = unsafe { icache::clear_cache(map.as_ptr().cast(), map.len()) };
        cleared.map_err(|cause| refused(&cause))?;
        *self = Self::Executable { _map: map.make_exec().map_err(|cause| refused(&cause))? };
        icache::pipeline_flush_mt().map_err(|cause| refused(&cause))
    }
}
