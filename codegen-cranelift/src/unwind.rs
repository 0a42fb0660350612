//! An object's unwind tables, through which debuggers and profilers walk its frames: DWARF's
//! `.eh_frame` for ELF and Mach-O, and `.pdata` with `.xdata` for COFF.

use cranelift_codegen::gimli::write::{
    Address, CallFrameInstruction, EhFrame, EndianVec, Expression, FrameDescriptionEntry,
    FrameTable, RelocateWriter, Relocation, RelocationTarget,
};
use cranelift_codegen::gimli::{self, LittleEndian, Register};
use cranelift_codegen::isa::TargetIsa;
use cranelift_codegen::isa::unwind::UnwindInfo;
use object::write::{self, Object, SectionId, StandardSection, SymbolId};
use object::{BinaryFormat, RelocationEncoding, RelocationFlags, RelocationKind, SectionKind};
use object::{Object as _, ObjectSection};
use tensorkiln_codegen_x86::FrameStep;
use tensorkiln_ir::Result;

use crate::failed;

/// A function's frame, as its compiler describes it.
pub(crate) enum Unwind {
    Cranelift(UnwindInfo),
    Encoder(Vec<(usize, FrameStep)>),
}

/// A function of an object.
pub(crate) struct Frame<'a> {
    pub(crate) symbol: SymbolId,
    pub(crate) bytes: u32,
    pub(crate) unwind: &'a Unwind,
}

/// The bytes of `object`, with tables for `frames`.
pub(crate) fn write_with_tables(
    mut object: Object,
    machine: &dyn TargetIsa,
    frames: &[Frame],
) -> Result<Vec<u8>> {
    if object.format() == BinaryFormat::Coff {
        add_windows_tables(&mut object, frames)?;
        return object.write().map_err(failed);
    }
    let is_mach_o = object.format() == BinaryFormat::MachO;
    let table = dwarf_table(machine, frames, is_mach_o)?;
    let section = object.section_id(StandardSection::EhFrame);
    object.append_section_data(section, table.bytes.slice(), 8);
    let starts = table.relocations.iter().filter_map(|relocation| match relocation.target {
        RelocationTarget::Symbol(position) => Some((relocation.offset, frames[position].symbol)),
        RelocationTarget::Section(_) => None,
    });
    if !is_mach_o {
        for (offset, symbol) in starts {
            // Through its section, since another library could take the place of an exported name.
            let place = object.symbol_section_and_offset(symbol);
            let (text, start) = place.ok_or_else(|| failed("a function has no section"))?;
            relocate(
                &mut object,
                (section, offset as u64),
                RelocationKind::Relative,
                text,
                start as i64,
            )?;
        }
        return object.write().map_err(failed);
    }
    defer_to_dwarf(&mut object, frames)?;
    // Mach-O's linkers find a function by its distance from the entry, with no relocation. That
    // is known once the sections have their addresses.
    let mut bytes = object.write().map_err(failed)?;
    let file = object::File::parse(&*bytes).map_err(failed)?;
    let find = |name| {
        let section = file.section_by_name(name);
        let place = section.and_then(|it| Some((it.address(), it.file_range()?.0 as usize)));
        place.ok_or_else(|| failed(format!("the object has no {name}")))
    };
    let ((text_address, _), (table_address, table_start)) = (find("__text")?, find("__eh_frame")?);
    for (offset, symbol) in starts {
        let function = text_address + object.symbol(symbol).value;
        let distance = function.wrapping_sub(table_address + offset as u64);
        bytes[table_start + offset..][..8].copy_from_slice(&distance.to_le_bytes());
    }
    Ok(bytes)
}

/// Adds Mach-O's compact entries, each of which says to use DWARF. Without them, Apple's linker
/// tries to translate each function's DWARF, and warns of all that it cannot.
fn defer_to_dwarf(object: &mut Object, frames: &[Frame]) -> Result<()> {
    let section =
        object.add_section(b"__LD".into(), b"__compact_unwind".into(), SectionKind::Debug);
    let is_arm = object.architecture() == object::Architecture::Aarch64;
    let dwarf_mode: u32 = if is_arm { 0x0300_0000 } else { 0x0400_0000 };
    let (kind, encoding) = (RelocationKind::Absolute, RelocationEncoding::Generic);
    for frame in frames {
        // The function's address, its length, the mode, and no personality and no handler data.
        let entry = [&[0; 8][..], &frame.bytes.to_le_bytes(), &dwarf_mode.to_le_bytes(), &[0; 16]];
        let offset = object.append_section_data(section, &entry.concat(), 8);
        let flags = RelocationFlags::Generic { kind, encoding, size: 64 };
        let relocation = write::Relocation { offset, symbol: frame.symbol, addend: 0, flags };
        object.add_relocation(section, relocation).map_err(failed)?;
    }
    Ok(())
}

/// Makes the four bytes at `offset` in `section` refer to `symbol`.
fn relocate(
    object: &mut Object,
    (section, offset): (SectionId, u64),
    kind: RelocationKind,
    symbol: SymbolId,
    addend: i64,
) -> Result<()> {
    let flags = RelocationFlags::Generic { kind, encoding: RelocationEncoding::Generic, size: 32 };
    object
        .add_relocation(section, write::Relocation { offset, symbol, addend, flags })
        .map_err(failed)
}

/// `.eh_frame`, and where in it each function's address goes.
struct DwarfTable {
    bytes: EndianVec<LittleEndian>,
    relocations: Vec<Relocation>,
}

impl RelocateWriter for DwarfTable {
    type Writer = EndianVec<LittleEndian>;

    fn writer(&self) -> &Self::Writer {
        &self.bytes
    }

    fn writer_mut(&mut self) -> &mut Self::Writer {
        &mut self.bytes
    }

    fn relocate(&mut self, relocation: Relocation) {
        self.relocations.push(relocation);
    }
}

fn dwarf_table(machine: &dyn TargetIsa, frames: &[Frame], is_mach_o: bool) -> Result<DwarfTable> {
    let mut common = machine.create_systemv_cie().ok_or_else(|| failed("it has no DWARF"))?;
    let width = if is_mach_o { gimli::DW_EH_PE_absptr } else { gimli::DW_EH_PE_sdata4 };
    common.fde_address_encoding = gimli::DW_EH_PE_pcrel | width;
    let mut table = FrameTable::default();
    let common = table.add_cie(common);
    for (position, frame) in frames.iter().enumerate() {
        let address = Address::Symbol { symbol: position, addend: 0 };
        let entry = match frame.unwind {
            Unwind::Cranelift(UnwindInfo::SystemV(info)) => info.to_fde(address),
            Unwind::Cranelift(_) => return Err(failed("a frame is not described in DWARF")),
            Unwind::Encoder(steps) => dwarf_entry(address, frame.bytes, steps),
        };
        table.add_fde(common, entry);
    }
    let mut section =
        EhFrame(DwarfTable { bytes: EndianVec::new(LittleEndian), relocations: Vec::new() });
    table.write_eh_frame(&mut section).map_err(failed)?;
    Ok(section.0)
}

fn dwarf_entry(
    address: Address,
    bytes: u32,
    steps: &[(usize, FrameStep)],
) -> FrameDescriptionEntry {
    use CallFrameInstruction::{
        Cfa, CfaExpression, CfaOffset, Offset, RememberState, RestoreState,
    };
    // DWARF orders the first eight registers differently from the encoding.
    let dwarf = |number: u8| {
        Register(
            [0, 2, 1, 3, 7, 6, 4, 5].get(usize::from(number)).copied().unwrap_or(number.into()),
        )
    };
    let (mut entry, mut depth) = (FrameDescriptionEntry::new(address, bytes), 8);
    for &(at, step) in steps {
        let mut add = |instruction| entry.add_instruction(at as u32, instruction);
        match step {
            FrameStep::Pushed { register } => {
                depth += 8;
                add(CfaOffset(depth));
                add(Offset(dwarf(register), -depth));
            }
            FrameStep::CallerAt { register, offset } => add(Cfa(dwarf(register), offset)),
            FrameStep::CallerStoredAt { offset } => {
                let mut stored = Expression::new();
                stored.op_breg(gimli::X86_64::RSP, offset.into());
                stored.op_deref();
                add(CfaExpression(stored));
            }
            FrameStep::EpilogueStarted => add(RememberState),
            FrameStep::EpilogueEnded => add(RestoreState),
            FrameStep::Allocated { .. }
            | FrameStep::FramePointerSet
            | FrameStep::VectorSaved { .. } => {}
        }
    }
    entry
}

fn add_windows_tables(object: &mut Object, frames: &[Frame]) -> Result<()> {
    let [pdata, xdata] = [".pdata", ".xdata"]
        .map(|name| object.add_section(Vec::new(), name.into(), SectionKind::ReadOnlyData));
    let descriptions = object.section_symbol(xdata);
    for frame in frames {
        let description = match frame.unwind {
            Unwind::Cranelift(UnwindInfo::WindowsX64(info)) => {
                let mut bytes = vec![0; info.emit_size()];
                info.emit(&mut bytes);
                bytes
            }
            Unwind::Cranelift(_) => return Err(failed("a frame is not described for Windows")),
            Unwind::Encoder(steps) => windows_description(steps),
        };
        let described_at = object.append_section_data(xdata, &description, 4) as i64;
        // A `RUNTIME_FUNCTION`: the function's start, its end, and its description.
        for (symbol, addend) in
            [(frame.symbol, 0), (frame.symbol, frame.bytes.into()), (descriptions, described_at)]
        {
            let offset = object.append_section_data(pdata, &[0; 4], 4);
            relocate(object, (pdata, offset), RelocationKind::ImageOffset, symbol, addend)?;
        }
    }
    Ok(())
}

/// An `UNWIND_INFO`: four bytes, and then the prologue's steps from last to first. Windows
/// recognises an epilogue by its instructions.
fn windows_description(steps: &[(usize, FrameStep)]) -> Vec<u8> {
    const VERSION: u8 = 1;
    const RBP: u8 = 5;
    const PUSH_NONVOL: u8 = 0;
    const ALLOC_LARGE: u8 = 1;
    const SET_FPREG: u8 = 3;
    const SAVE_XMM128: u8 = 8;
    let (mut codes, mut prologue_bytes, mut frame_register) = (Vec::new(), 0, 0);
    for &(at, step) in steps.iter().rev() {
        let (operation, register, operand) = match step {
            FrameStep::Pushed { register } => (PUSH_NONVOL, register, None),
            FrameStep::Allocated { bytes } => (ALLOC_LARGE, 0, Some(bytes / 8)),
            FrameStep::VectorSaved { register, offset } => {
                (SAVE_XMM128, register, Some(offset / 16))
            }
            FrameStep::FramePointerSet => {
                frame_register = RBP;
                (SET_FPREG, 0, None)
            }
            FrameStep::CallerAt { .. }
            | FrameStep::CallerStoredAt { .. }
            | FrameStep::EpilogueStarted
            | FrameStep::EpilogueEnded => continue,
        };
        prologue_bytes = prologue_bytes.max(at as u8);
        codes.extend([at as u8, operation | register << 4]);
        codes.extend(operand.into_iter().flat_map(|operand| (operand as u16).to_le_bytes()));
    }
    let header = [VERSION, prologue_bytes, (codes.len() / 2) as u8, frame_register];
    codes.resize(codes.len().next_multiple_of(4), 0);
    [&header[..], &codes].concat()
}
