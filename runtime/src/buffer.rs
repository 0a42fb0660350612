//! Aligned memory, whose allocation may fail without ending the process.

use std::alloc::{self, Layout};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use memmap2::MmapMut;
use tensorkiln_ir::abi::ALIGNMENT;
use tensorkiln_ir::{Error, ErrorKind, Result};

/// From this size on, lasting memory is mapped, so that freeing it gives it back to the system.
const MAPPED_BYTES: usize = 256 << 10;
/// The same for an output. Below it the allocator reuses pages, which saves each call their faults.
const MAPPED_OUTPUT_BYTES: usize = 32 << 20;
/// An output below this size takes the allocator's own alignment, which is several times faster.
const SMALL_OUTPUT_BYTES: usize = 4096;
const HUGE_PAGE: usize = 2 << 20;
/// A multiple of every system's page size.
pub(crate) const PAGE_MULTIPLE: usize = 64 << 10;

/// Owned bytes.
pub struct Buffer {
    start: NonNull<u8>,
    bytes: usize,
    source: Source,
}

enum Source {
    Nothing,
    Heap(Layout),
    Mapped { _map: MmapMut },
}

// SAFETY: a buffer owns its bytes, as a `Vec` does.
unsafe impl Send for Buffer {}
// SAFETY: a shared buffer gives only shared access.
unsafe impl Sync for Buffer {}

fn exhausted(bytes: usize) -> Error {
    Error::of(ErrorKind::OutOfMemory, format!("cannot allocate {bytes} bytes: out of memory"))
}

impl Buffer {
    /// Zeros, aligned to 64 bytes.
    pub fn zeroed(bytes: usize) -> Result<Self> {
        match bytes >= MAPPED_BYTES {
            true => Self::mapped(bytes),
            false => Self::heap(bytes, ALIGNMENT, alloc::alloc_zeroed),
        }
    }

    /// A copy of `contents`, aligned to 64 bytes.
    pub fn copy_of(contents: &[u8]) -> Result<Self> {
        let mut buffer = Self::zeroed(contents.len())?;
        buffer.copy_from_slice(contents);
        Ok(buffer)
    }

    /// Bytes of `0xff` that end where an unreadable page starts, so that an overrun is a crash.
    /// Their alignment is only that of their length.
    pub fn fenced(bytes: usize) -> Result<Self> {
        let padded = bytes.checked_add(2 * PAGE_MULTIPLE).ok_or_else(|| exhausted(bytes))?;
        let fence = padded / PAGE_MULTIPLE * PAGE_MULTIPLE - PAGE_MULTIPLE;
        let mut map = MmapMut::map_anon(fence + PAGE_MULTIPLE).map_err(|_| exhausted(bytes))?;
        map[fence - bytes..fence].fill(0xff);
        #[cfg(unix)]
        // SAFETY: the range is the last pages of the map, which nothing reads.
        if unsafe { libc::mprotect(map[fence..].as_mut_ptr().cast(), PAGE_MULTIPLE, 0) } != 0 {
            return Err(exhausted(bytes));
        }
        let start = NonNull::from(&mut map[fence - bytes..fence]).cast();
        Ok(Self { start, bytes, source: Source::Mapped { _map: map } })
    }

    /// Memory that a program is about to fill.
    ///
    /// # Safety
    /// Every byte must be written through [`Buffer::address`] before the buffer is read.
    #[inline]
    pub(crate) unsafe fn unwritten(bytes: usize) -> Result<Self> {
        match bytes {
            ..SMALL_OUTPUT_BYTES => Self::heap(bytes, 16, alloc::alloc),
            MAPPED_OUTPUT_BYTES.. => Self::mapped(bytes),
            _ => Self::heap(bytes, ALIGNMENT, alloc::alloc),
        }
    }

    #[inline]
    fn heap(
        bytes: usize,
        alignment: usize,
        allocate: unsafe fn(Layout) -> *mut u8,
    ) -> Result<Self> {
        if bytes == 0 {
            return Ok(Self::default());
        }
        let layout = Layout::from_size_align(bytes, alignment).map_err(|_| exhausted(bytes))?;
        // SAFETY: the size is not 0.
        let start = NonNull::new(unsafe { allocate(layout) }).ok_or_else(|| exhausted(bytes))?;
        Ok(Self { start, bytes, source: Source::Heap(layout) })
    }

    fn mapped(bytes: usize) -> Result<Self> {
        let slack = if bytes >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let mut map =
            MmapMut::map_anon(bytes.saturating_add(slack)).map_err(|_| exhausted(bytes))?;
        let skip = if slack == 0 { 0 } else { map.as_ptr().align_offset(HUGE_PAGE) };
        // Only whole huge pages, so that none holds more than was asked for. It is just a hint.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, skip, bytes / HUGE_PAGE * HUGE_PAGE);
        let start = NonNull::from(&mut map[skip..]).cast();
        Ok(Self { start, bytes, source: Source::Mapped { _map: map } })
    }

    /// Where generated code finds the bytes.
    #[inline]
    pub(crate) fn address(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Default for Buffer {
    fn default() -> Self {
        #[repr(align(64))]
        struct Line;
        Self { start: NonNull::<Line>::dangling().cast(), bytes: 0, source: Source::Nothing }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the buffer owns this many bytes, and they have been written.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.bytes) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.bytes) }
    }
}

impl AsRef<[u8]> for Buffer {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        if let Source::Heap(layout) = self.source {
            // SAFETY: it was allocated with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), layout) };
        }
    }
}
