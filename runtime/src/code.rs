//! Memory for machine code: writable while it is linked, and executable afterwards, never both.

use std::io;
use std::ops::{Deref, DerefMut, Range};

use rustc_hash::FxHashMap;
use tensorkiln_ir::{Error, ErrorKind, Result};

/// Where each symbol starts and ends.
pub type Symbols = FxHashMap<String, Range<usize>>;

/// Zeroed memory that a linker fills. It stays at its address when it becomes [`Code`].
///
/// The thread that made it must finish or drop it before it runs any generated code, since macOS
/// switches between writing and executing for a whole thread.
pub struct WritableCode(system::Writable);

/// Linked machine code and its constants, which are freed when this is dropped.
pub struct Code {
    memory: system::Executable,
    symbols: Symbols,
}

impl WritableCode {
    /// At least `bytes`, starting at a page.
    pub fn new(bytes: usize) -> Result<Self> {
        system::Writable::new(bytes.max(1)).map(Self).map_err(refusal)
    }

    /// Makes the first `code_bytes` executable, and any whole pages after them read-only.
    pub fn finish(self, code_bytes: usize, symbols: Symbols) -> Result<Code> {
        #[cfg(target_arch = "aarch64")]
        use wasmtime_internal_jit_icache_coherence as icache;
        #[cfg(target_arch = "aarch64")]
        // SAFETY: the range is the start of the memory.
        unsafe { icache::clear_cache(self.as_ptr().cast(), self[..code_bytes].len()) }
            .map_err(|cause| refusal(io::Error::other(cause.to_string())))?;
        let memory = self.0.finish(code_bytes).map_err(refusal)?;
        #[cfg(target_arch = "aarch64")]
        icache::pipeline_flush_mt()
            .map_err(|cause| refusal(io::Error::other(cause.to_string())))?;
        #[cfg(target_os = "linux")]
        crate::perf_map::add(&memory[..code_bytes], &symbols);
        Ok(Code { memory, symbols })
    }
}

fn refusal(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::OutOfMemory => Error::from(cause).at("cannot map memory for code"),
        _ => Error::of(ErrorKind::Unsupported, cause)
            .at("this system does not let the process run code that it compiles"),
    }
}

impl Deref for WritableCode {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0.0
    }
}

impl DerefMut for WritableCode {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0.0
    }
}

impl Code {
    /// The bytes of a symbol.
    pub fn contents(&self, name: &str) -> Option<&[u8]> {
        self.memory.get(self.symbols.get(name)?.clone())
    }

    /// The address of a symbol, valid while `self` lives.
    pub fn address(&self, name: &str) -> Option<*const u8> {
        self.contents(name).map(<[u8]>::as_ptr)
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        self.memory.len()
    }
}

/// A multiple of this system's page size.
pub(crate) const PAGE_BYTES: usize =
    if cfg!(target_arch = "x86_64") { 4096 } else { crate::buffer::PAGE_MULTIPLE };

#[cfg(not(target_os = "macos"))]
mod system {
    use std::io;

    pub(super) use memmap2::Mmap as Executable;

    pub(super) struct Writable(pub(super) memmap2::MmapMut);

    impl Writable {
        pub(super) fn new(bytes: usize) -> io::Result<Self> {
            memmap2::MmapMut::map_anon(bytes).map(Self)
        }

        pub(super) fn finish(self, code_bytes: usize) -> io::Result<Executable> {
            let map = self.0.make_exec()?;
            let constants = map.get(code_bytes.next_multiple_of(super::PAGE_BYTES)..);
            if let Some(_constants @ [_, ..]) = constants {
                #[cfg(unix)]
                // SAFETY: this only takes the right to execute from the pages of constants.
                unsafe {
                    libc::mprotect(
                        _constants.as_ptr() as *mut _,
                        _constants.len(),
                        libc::PROT_READ,
                    );
                }
            }
            Ok(map)
        }
    }
}

/// With `MAP_JIT`, a hardened app needs no entitlement but `com.apple.security.cs.allow-jit`.
#[cfg(target_os = "macos")]
mod system {
    use std::io;
    use std::marker::PhantomData;
    use std::ops::{Deref, DerefMut};

    pub(super) struct Executable {
        start: usize,
        bytes: usize,
    }

    pub(super) struct Writable(pub(super) Executable, WritingThread);

    /// While it lives, this thread can write `MAP_JIT` memory, and cannot execute it.
    struct WritingThread(PhantomData<*const ()>);

    fn protect(_is_protected: bool) {
        #[cfg(target_arch = "aarch64")]
        // SAFETY: it only changes this thread's rights to `MAP_JIT` memory.
        unsafe {
            libc::pthread_jit_write_protect_np(_is_protected.into());
        }
    }

    impl Drop for WritingThread {
        fn drop(&mut self) {
            protect(true);
        }
    }

    impl Writable {
        pub(super) fn new(bytes: usize) -> io::Result<Self> {
            let rights = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
            let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_JIT;
            // SAFETY: the mapping is new, and at an address of the system's choice.
            let start = unsafe { libc::mmap(std::ptr::null_mut(), bytes, rights, flags, -1, 0) };
            if start == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            protect(false);
            Ok(Self(Executable { start: start as usize, bytes }, WritingThread(PhantomData)))
        }

        pub(super) fn finish(self, _code_bytes: usize) -> io::Result<Executable> {
            let Self(memory, _writing) = self;
            // Intel's processors have no switch for a thread.
            #[cfg(target_arch = "x86_64")]
            {
                let rights = libc::PROT_READ | libc::PROT_EXEC;
                // SAFETY: the range is the mapping, which nothing writes from here on.
                if unsafe { libc::mprotect(memory.start as *mut _, memory.bytes, rights) } != 0 {
                    return Err(io::Error::last_os_error());
                }
            }
            Ok(memory)
        }
    }

    impl Deref for Executable {
        type Target = [u8];

        fn deref(&self) -> &[u8] {
            // SAFETY: it owns a readable mapping of this length.
            unsafe { std::slice::from_raw_parts(self.start as *const u8, self.bytes) }
        }
    }

    impl DerefMut for Executable {
        fn deref_mut(&mut self) -> &mut [u8] {
            // SAFETY: as for `deref`. Only a `Writable` lends it mutably.
            unsafe { std::slice::from_raw_parts_mut(self.start as *mut u8, self.bytes) }
        }
    }

    impl Drop for Executable {
        fn drop(&mut self) {
            // SAFETY: it owns the mapping.
            unsafe { libc::munmap(self.start as *mut _, self.bytes) };
        }
    }
}
