//! Running out of memory as an error of a whole program, where Rust would abort.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;

/// The system's allocator, for a command. If memory runs out, it says so and exits with status 1.
#[derive(Debug)]
pub struct ExitOnExhaustion;

#[inline]
fn checked(memory: *mut u8, bytes: usize) -> *mut u8 {
    if memory.is_null() { exit(bytes) } else { memory }
}

#[cold]
fn exit(bytes: usize) -> ! {
    // Standard error has no buffer, so this allocates nothing.
    let _ = writeln!(std::io::stderr(), "error: cannot allocate {bytes} bytes: out of memory");
    #[cfg(unix)]
    // SAFETY: it ends the process at once, without the handlers that other threads could race with.
    unsafe {
        libc::_exit(1)
    }
    #[cfg(not(unix))]
    std::process::exit(1)
}

// SAFETY: every call is passed on to the system's allocator as it is.
unsafe impl GlobalAlloc for ExitOnExhaustion {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the ones that it needs.
        checked(unsafe { System.alloc(layout) }, layout.size())
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as for `alloc`.
        checked(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    #[inline]
    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: as for `alloc`.
        checked(unsafe { System.realloc(memory, layout, bytes) }, bytes)
    }

    #[inline]
    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as for `alloc`.
        unsafe { System.dealloc(memory, layout) }
    }
}
