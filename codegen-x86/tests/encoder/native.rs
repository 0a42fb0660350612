//! Links the encoder's functions in this process, and gives them memory between unreadable pages.

use std::collections::HashMap;

use tensorkiln_codegen_x86::{Code, Machine, Reference, Symbol, compile_with_listing};
use tensorkiln_ir::kernel::Module;

pub const PAGE: usize = 4096;

/// Whole pages, with an unreadable one on each side.
pub struct Pages {
    start: *mut u8,
    length: usize,
}

impl Pages {
    pub fn new(contents: &[u8], protection: i32) -> Self {
        let (length, flags) =
            (contents.len().next_multiple_of(PAGE), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the mapping is new, and what is written lies inside it.
        unsafe {
            let mapping =
                libc::mmap(std::ptr::null_mut(), length + 2 * PAGE, libc::PROT_NONE, flags, -1, 0);
            assert_ne!(mapping, libc::MAP_FAILED);
            let start = mapping.cast::<u8>().add(PAGE);
            assert_eq!(libc::mprotect(start.cast(), length, libc::PROT_READ | libc::PROT_WRITE), 0);
            start.copy_from(contents.as_ptr(), contents.len());
            assert_eq!(libc::mprotect(start.cast(), length, protection), 0);
            Self { start, length }
        }
    }

    pub fn address(&self) -> u64 {
        self.start as u64
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the pages are readable, and no code writes to them during the borrow.
        unsafe { std::slice::from_raw_parts(self.start, self.length) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the whole of the mapping that `new` made.
        unsafe { libc::munmap(self.start.sub(PAGE).cast(), self.length + 2 * PAGE) };
    }
}

/// An emulated processor is slow, so it runs only the instructions that it is there for, and leaves
/// the checker to others.
pub fn is_emulated() -> bool {
    std::env::var_os("TENSORKILN_TEST_WIDEST").is_some()
}

/// Each function's code and listing, with the allocator's checker on.
pub fn compile(module: &Module, machine: Machine) -> Vec<(Code, String)> {
    let compiled = module.functions.iter().map(|function| match is_emulated() {
        true => tensorkiln_codegen_x86::compile(function, machine, &mut Default::default())
            .map(|code| (code, String::new())),
        false => compile_with_listing(function, machine),
    });
    compiled.collect::<Result<_, _>>().unwrap_or_else(|error| panic!("{error}\n{module}"))
}

/// The code of a module without data, whose first function is at the start. Every import is `import`.
pub fn link(module: &Module, compiled: &[(Code, String)], import: u64) -> Pages {
    let (mut bytes, mut starts) = (Vec::new(), HashMap::new());
    for (function, (code, _)) in module.functions.iter().zip(compiled) {
        bytes.resize(bytes.len().next_multiple_of(64), 0);
        starts.insert(&function.name, bytes.len());
        bytes.extend(&code.bytes);
    }
    for (function, (code, _)) in module.functions.iter().zip(compiled) {
        for relocation in &code.relocations {
            let field = starts[&function.name] + relocation.offset as usize;
            match (&relocation.symbol, relocation.reference) {
                (Symbol::Function(name), Reference::Call | Reference::Relative) => {
                    let distance = starts[name] as i32 - (field + 4) as i32;
                    bytes[field..][..4].copy_from_slice(&distance.to_le_bytes());
                }
                (Symbol::Import(_), Reference::Absolute) => {
                    bytes[field..][..8].copy_from_slice(&import.to_le_bytes());
                }
                _ => panic!("{relocation:?} was not expected"),
            }
        }
    }
    Pages::new(&bytes, libc::PROT_READ | libc::PROT_EXEC)
}
