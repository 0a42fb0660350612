//! Maps relocatable ELF objects into this process and links them to each other.
//!
//! The memory is writable while it is linked and executable afterwards, never both. Objects have
//! no writable data, so one mapping holds code, a jump stub for each import, and constants.

use memmap2::{Mmap, MmapMut};
use object::read::elf::ElfFile64;
use object::{Architecture, Endianness, Object, ObjectKind, ObjectSection, ObjectSymbol};
use object::{RelocationFlags, RelocationTarget, SectionFlags, SectionIndex, elf};
use rustc_hash::FxHashMap;
use tensorkiln_ir::{Error, Result, bail, ensure};

use crate::Code;

/// An indirect jump, padded to eight bytes, and then its target, which is also the symbol's entry
/// in the global offset table.
const STUB_BYTES: usize = 16;
const STUB: [u8; 8] = match cfg!(target_arch = "x86_64") {
    // jmp [rip + 2]
    true => [0xff, 0x25, 2, 0, 0, 0, 0xcc, 0xcc],
    // ldr x16, +8; br x16
    false => [0x50, 0, 0, 0x58, 0, 0x02, 0x1f, 0xd6],
};

/// Objects that are mapped and linked.
pub struct LoadedObjects {
    map: Mmap,
    /// Where each symbol starts and ends in the map.
    symbols: FxHashMap<String, std::ops::Range<usize>>,
}

fn damaged(cause: object::Error) -> Error {
    Error::new(format!("not a valid ELF object: {cause}"))
}

impl LoadedObjects {
    /// Links `objects`, asking `resolve` for each name that none of them defines.
    pub fn load(objects: &[&[u8]], resolve: &dyn Fn(&str) -> Option<*const u8>) -> Result<Self> {
        let files = objects.iter().map(|&bytes| ElfFile64::<Endianness>::parse(bytes));
        let files = files.collect::<Result<Vec<_>, _>>().map_err(damaged)?;
        let here =
            if cfg!(target_arch = "x86_64") { Architecture::X86_64 } else { Architecture::Aarch64 };
        for file in &files {
            let built = file.architecture();
            ensure!(file.kind() == ObjectKind::Relocatable, "not a relocatable object");
            ensure!(
                built == here,
                Unsupported,
                "the object is for {built:?}, but this processor is {here:?}"
            );
        }

        // Every symbol has room for a stub. Code follows the stubs, and constants start a page.
        let stub_count: usize = files.iter().map(|file| file.elf_symbol_table().len()).sum();
        let (mut end, mut code_end) = (stub_count * STUB_BYTES, 0);
        let mut places = FxHashMap::<(usize, SectionIndex), (usize, &[u8])>::default();
        for wanted in [elf::SHF_ALLOC | elf::SHF_EXECINSTR, elf::SHF_ALLOC] {
            for (number, file) in files.iter().enumerate() {
                for section in file.sections() {
                    let SectionFlags::Elf { sh_flags } = section.flags() else { continue };
                    if sh_flags as u32 & (elf::SHF_ALLOC | elf::SHF_EXECINSTR) == wanted {
                        let contents = section.data().map_err(damaged)?;
                        end = end.next_multiple_of((section.align() as usize).clamp(64, 4096));
                        places.insert((number, section.index()), (end, contents));
                        end += contents.len();
                    }
                }
            }
            if code_end == 0 {
                end = end.max(1).next_multiple_of(page_bytes());
                code_end = end;
            }
        }
        let unmappable = |cause| Error::new(format!("cannot map memory for code: {cause}"));
        let mut map = MmapMut::map_anon(end).map_err(unmappable)?;
        for &(place, contents) in places.values() {
            map[place..][..contents.len()].copy_from_slice(contents);
        }

        let mut symbols = FxHashMap::default();
        let defined = |number, section: Option<SectionIndex>, offset: u64, size: u64| {
            let &(place, contents) = places.get(&(number, section?))?;
            contents.get(offset as usize..offset.checked_add(size)? as usize)?;
            Some(place + offset as usize..place + (offset + size) as usize)
        };
        for (number, file) in files.iter().enumerate() {
            for symbol in file.symbols() {
                let range =
                    defined(number, symbol.section_index(), symbol.address(), symbol.size());
                if let Some(range) = range {
                    symbols.insert(symbol.name().map_err(damaged)?.to_owned(), range);
                }
            }
        }

        let (base, mut first_stub) = (map.as_ptr() as usize, 0);
        for (number, file) in files.iter().enumerate() {
            for section in file.sections() {
                let Some(&(place, contents)) = places.get(&(number, section.index())) else {
                    continue;
                };
                for (offset, relocation) in section.relocations() {
                    let (RelocationTarget::Symbol(index), RelocationFlags::Elf { r_type }) =
                        (relocation.target(), relocation.flags())
                    else {
                        bail!("the object has a relocation without a symbol");
                    };
                    let symbol = file.symbol_by_index(index).map_err(damaged)?;
                    let name = symbol.name().map_err(damaged)?;
                    let inside = defined(number, symbol.section_index(), symbol.address(), 0)
                        .or_else(|| symbols.get(name).cloned())
                        .map(|range| base + range.start);
                    let target =
                        inside.or_else(|| Some(resolve(name)? as usize)).ok_or_else(|| {
                            Error::new(format!("the code calls {name:?}, which is not defined"))
                        })?;
                    let stub = first_stub + index.0 * STUB_BYTES;
                    map[stub..][..8].copy_from_slice(&STUB);
                    map[stub + 8..][..8].copy_from_slice(&target.to_le_bytes());
                    let offset = contents.len().min(offset as usize);
                    let site = Site {
                        address: (base + place + offset) as i64,
                        target: inside.unwrap_or(base + stub) as i64,
                        table_entry: (base + stub + 8) as i64,
                        addend: relocation.addend(),
                    };
                    site.patch(r_type, &mut map[place + offset..place + contents.len()])
                        .ok_or_else(|| {
                            Error::new(format!("cannot apply relocation {r_type} of {name:?}"))
                        })?;
                }
            }
            first_stub += file.elf_symbol_table().len() * STUB_BYTES;
        }

        #[cfg(target_arch = "aarch64")]
        {
            use wasmtime_internal_jit_icache_coherence::{clear_cache, pipeline_flush_mt};
            // SAFETY: the range is the start of the map.
            let flushed = unsafe { clear_cache(map.as_ptr().cast(), code_end) };
            flushed.and_then(|()| pipeline_flush_mt()).map_err(Error::new)?;
        }
        let map = map.make_exec().map_err(unmappable)?;
        #[cfg(unix)]
        // SAFETY: this only takes the right to execute from the pages of constants.
        unsafe {
            libc::mprotect((base + code_end) as *mut _, end - code_end, libc::PROT_READ);
        }
        Ok(Self { map, symbols })
    }

    /// The bytes of a symbol.
    pub fn contents(&self, name: &str) -> Option<&[u8]> {
        self.map.get(self.symbols.get(name)?.clone())
    }
}

impl Code for LoadedObjects {
    fn address(&self, name: &str) -> Option<*const u8> {
        self.contents(name).map(<[u8]>::as_ptr)
    }

    fn bytes(&self) -> usize {
        self.map.len()
    }
}

fn page_bytes() -> usize {
    if cfg!(target_arch = "x86_64") { 4096 } else { crate::buffer::PAGE_MULTIPLE }
}

/// The addresses that one relocation is computed from.
struct Site {
    address: i64,
    target: i64,
    table_entry: i64,
    addend: i64,
}

impl Site {
    /// Rewrites the start of `bytes`. Fails for an unknown kind, or a target out of its reach.
    fn patch(&self, kind: u32, bytes: &mut [u8]) -> Option<()> {
        let word = bytes.first_chunk_mut::<4>()?;
        let old = u32::from_le_bytes(*word);
        let target = self.target.wrapping_add(self.addend);
        let entry = self.table_entry.wrapping_add(self.addend);
        let signed = |value: i64, bits: u32| {
            (-1 << (bits - 1)..1 << (bits - 1)).contains(&value).then_some(value as u32)
        };
        let relative = |to: i64| signed(to.wrapping_sub(self.address), 32);
        let page = |to: i64| {
            let pages = signed((to >> 12) - (self.address >> 12), 21)?;
            Some(old & 0x9f00_001f | (pages & 3) << 29 | (pages >> 2 & 0x7_ffff) << 5)
        };
        let low = |to: i64, scale: u32| old & !(0xfff << 10) | (to as u32 & 0xfff) >> scale << 10;
        // The two architectures' numbers do not overlap.
        let new = match kind {
            elf::R_X86_64_PC32 | elf::R_X86_64_PLT32 | elf::R_AARCH64_PREL32 => relative(target)?,
            elf::R_X86_64_GOTPCREL | elf::R_X86_64_GOTPCRELX | elf::R_X86_64_REX_GOTPCRELX => {
                relative(entry)?
            }
            elf::R_AARCH64_CALL26 | elf::R_AARCH64_JUMP26 => {
                old & 0xfc00_0000
                    | signed(target.wrapping_sub(self.address), 28)? >> 2 & 0x03ff_ffff
            }
            elf::R_AARCH64_ADR_PREL_PG_HI21 => page(target)?,
            elf::R_AARCH64_ADR_GOT_PAGE => page(entry)?,
            elf::R_AARCH64_LD64_GOT_LO12_NC => low(entry, 3),
            elf::R_AARCH64_ADD_ABS_LO12_NC | elf::R_AARCH64_LDST8_ABS_LO12_NC => low(target, 0),
            elf::R_AARCH64_LDST16_ABS_LO12_NC => low(target, 1),
            elf::R_AARCH64_LDST32_ABS_LO12_NC => low(target, 2),
            elf::R_AARCH64_LDST64_ABS_LO12_NC => low(target, 3),
            elf::R_AARCH64_LDST128_ABS_LO12_NC => low(target, 4),
            _ => return None,
        };
        *word = new.to_le_bytes();
        Some(())
    }
}
