//! Maps relocatable ELF or COFF objects into this process and links them to each other.
//!
//! One mapping holds a jump stub for each import, the code, and the constants. Data that an object
//! declares writable is mapped read-only too: only its exported functions write any.

use object::{Architecture, BinaryFormat, File, Object, ObjectKind, ObjectSection, ObjectSymbol};
use object::{Relocation, RelocationFlags, RelocationKind, RelocationTarget};
use object::{SectionIndex, SectionKind, elf};
use rustc_hash::FxHashMap;
use tensorkiln_ir::{Error, Result, bail, ensure};

use crate::code::{Code, PAGE_BYTES, Symbols, WritableCode};

/// An indirect jump, padded to eight bytes, and then its target, which is also the symbol's entry
/// in the global offset table.
const STUB_BYTES: usize = 16;
const STUB: [u8; 8] = match cfg!(target_arch = "x86_64") {
    // jmp [rip + 2]
    true => [0xff, 0x25, 2, 0, 0, 0, 0xcc, 0xcc],
    // ldr x16, +8; br x16
    false => [0x50, 0, 0, 0x58, 0, 0x02, 0x1f, 0xd6],
};

/// Nothing unwinds through generated code in process.
const UNWIND_SECTIONS: [&str; 3] = [".eh_frame", ".pdata", ".xdata"];

/// The offset in the mapping and the contents of each section that is loaded, by its file's number.
type Places<'a> = FxHashMap<(usize, SectionIndex), (usize, &'a [u8])>;

fn damaged(cause: object::Error) -> Error {
    Error::new(format!("not a valid object file: {cause}"))
}

fn parse(bytes: &[u8]) -> Result<File<'_>> {
    let file = File::parse(bytes).map_err(damaged)?;
    let here =
        if cfg!(target_arch = "x86_64") { Architecture::X86_64 } else { Architecture::Aarch64 };
    let (built, format) = (file.architecture(), file.format());
    let is_known = matches!(format, BinaryFormat::Elf | BinaryFormat::Coff);
    ensure!(is_known, Unsupported, "only ELF and COFF objects can be loaded, not {format:?}");
    ensure!(file.kind() == ObjectKind::Relocatable, "not a relocatable object");
    ensure!(
        built == here,
        Unsupported,
        "the object is for {built:?}, but this processor is {here:?}"
    );
    Ok(file)
}

/// Each symbol has room for a stub.
fn stub_bytes(file: &File) -> usize {
    STUB_BYTES * file.symbols().last().map_or(0, |symbol| symbol.index().0 + 1)
}

/// Places the sections of these kinds from `end` on, and moves that past them.
fn place<'a>(
    files: &[File<'a>],
    kinds: &[SectionKind],
    places: &mut Places<'a>,
    end: &mut usize,
) -> Result<()> {
    for (number, file) in files.iter().enumerate() {
        for section in file.sections().filter(|section| kinds.contains(&section.kind())) {
            if !UNWIND_SECTIONS.contains(&section.name().map_err(damaged)?) {
                let contents = section.data().map_err(damaged)?;
                *end = end.next_multiple_of((section.align() as usize).clamp(64, 4096));
                places.insert((number, section.index()), (*end, contents));
                *end += contents.len();
            }
        }
    }
    Ok(())
}

/// Links `objects`, asking `resolve` for each name that none of them defines.
///
/// COFF gives symbols no size, so there each is taken to reach the end of its section.
pub fn load_objects(
    objects: &[&[u8]],
    resolve: &dyn Fn(&str) -> Option<*const u8>,
) -> Result<Code> {
    use SectionKind::{Data, ReadOnlyData, ReadOnlyString, Text};
    let files = objects.iter().map(|bytes| parse(bytes)).collect::<Result<Vec<_>>>()?;
    let (mut places, mut end) = (Places::default(), files.iter().map(stub_bytes).sum());
    place(&files, &[Text], &mut places, &mut end)?;
    end = end.max(1).next_multiple_of(PAGE_BYTES);
    let code_end = end;
    place(&files, &[ReadOnlyData, ReadOnlyString, Data], &mut places, &mut end)?;
    let mut memory = WritableCode::new(end)?;
    for &(place, contents) in places.values() {
        memory[place..][..contents.len()].copy_from_slice(contents);
    }

    let defined = |number: usize, symbol: &object::Symbol| {
        let &(place, contents) = places.get(&(number, symbol.section_index()?))?;
        let rest = contents.get(symbol.address() as usize..)?;
        let is_sized = files[number].format() == BinaryFormat::Elf;
        let own = if is_sized { rest.get(..symbol.size() as usize)? } else { rest };
        let start = place + symbol.address() as usize;
        Some(start..start + own.len())
    };
    let mut symbols = Symbols::default();
    for (number, file) in files.iter().enumerate() {
        for symbol in file.symbols() {
            if let Some(range) = defined(number, &symbol) {
                symbols.insert(symbol.name().map_err(damaged)?.to_owned(), range);
            }
        }
    }

    let (base, mut first_stub) = (memory.as_ptr() as usize, 0);
    for (number, file) in files.iter().enumerate() {
        for section in file.sections() {
            let Some(&(place, contents)) = places.get(&(number, section.index())) else { continue };
            for (offset, relocation) in section.relocations() {
                let RelocationTarget::Symbol(index) = relocation.target() else {
                    bail!("the object has a relocation without a symbol");
                };
                let symbol = file.symbol_by_index(index).map_err(damaged)?;
                let name = symbol.name().map_err(damaged)?;
                let inside = defined(number, &symbol).or_else(|| symbols.get(name).cloned());
                let inside = inside.map(|range| base + range.start);
                let Some(target) = inside.or_else(|| Some(resolve(name)? as usize)) else {
                    bail!("the code calls {name:?}, which is not defined");
                };
                let stub = first_stub + index.0 * STUB_BYTES;
                ensure!(stub + STUB_BYTES <= code_end, "the object's symbols are damaged");
                memory[stub..][..8].copy_from_slice(&STUB);
                memory[stub + 8..][..8].copy_from_slice(&target.to_le_bytes());
                let offset = contents.len().min(offset as usize);
                let field = &mut memory[place + offset..place + contents.len()];
                let patched = as_elf(&relocation, field).and_then(|(kind, addend)| {
                    let site = Site {
                        address: (base + place + offset) as i64,
                        target: inside.unwrap_or(base + stub) as i64,
                        table_entry: (base + stub + 8) as i64,
                        addend,
                    };
                    site.patch(kind, field)
                });
                ensure!(patched.is_some(), "cannot apply {:?} to {name:?}", relocation.flags());
            }
        }
        first_stub += stub_bytes(file);
    }
    memory.finish(code_end, symbols)
}

/// A relocation's ELF type and its addend, which COFF keeps in the `field` itself.
fn as_elf(relocation: &Relocation, field: &[u8]) -> Option<(u32, i64)> {
    match (relocation.flags(), relocation.kind(), relocation.size()) {
        (RelocationFlags::Elf { r_type }, ..) => Some((r_type, relocation.addend())),
        (RelocationFlags::Coff { .. }, RelocationKind::Relative, 32) => {
            let stored = i32::from_le_bytes(*field.first_chunk()?);
            Some((elf::R_X86_64_PC32, relocation.addend() + i64::from(stored)))
        }
        _ => None,
    }
}

/// The addresses that one relocation is computed from.
pub struct Site {
    /// Of the field that is rewritten.
    pub address: i64,
    /// Of the symbol, or of a stub that jumps to it.
    pub target: i64,
    /// Of a word that holds the symbol's address.
    pub table_entry: i64,
    /// Added to either of the last two.
    pub addend: i64,
}

impl Site {
    /// Rewrites the start of `bytes`, for a `kind` that ELF names. Fails for an unknown kind, or a
    /// target out of its reach.
    pub fn patch(&self, kind: u32, bytes: &mut [u8]) -> Option<()> {
        if matches!(kind, elf::R_X86_64_64 | elf::R_AARCH64_ABS64) {
            *bytes.first_chunk_mut()? = self.target.wrapping_add(self.addend).to_le_bytes();
            return Some(());
        }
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
