//! One instruction at a time into bytes, through `iced-x86`.

use iced_x86::{Encoder, Instruction, OpKind, Register};

use crate::Reference;
use crate::opcode::{COPIES, Opcode};

/// What four or eight bytes of an instruction will refer to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Pool(u32),
    Symbol(u32, Reference),
}

/// An operand with its registers chosen, each by its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    Register(u8),
    Memory {
        base: u8,
        index: Option<(u8, u8)>,
        displacement: i32,
    },
    /// Memory at a distance from the instruction.
    Relative(Target),
}

impl Operand {
    pub fn at(base: u8, displacement: i32) -> Self {
        Self::Memory { base, index: None, displacement }
    }
}

/// What an instruction may have besides its operands.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extras {
    pub immediate: Option<i64>,
    pub mask: Option<u8>,
    pub broadcast: bool,
}

/// A field that is filled when its target has a place.
#[derive(Clone, Copy)]
pub struct Fixup {
    pub field: usize,
    /// The end of the instruction, which a distance counts from.
    pub end: usize,
    pub target: Target,
}

pub struct Assembler {
    encoder: Encoder,
    has_avx512: bool,
    /// The bytes so far.
    pub position: usize,
    pub fixups: Vec<Fixup>,
    /// If a listing is wanted, each instruction with its position.
    pub listing: Option<Vec<(usize, Instruction)>>,
    error: Option<String>,
}

fn register(letter: u8, width: u8, number: u8) -> Register {
    let first = match (letter, width) {
        (b'V', 64) => Register::ZMM0,
        (b'V', 32) | (b'H', 64) => Register::YMM0,
        (b'V' | b'H' | b'X', _) => Register::XMM0,
        (b'K', _) => Register::K0,
        // iced has the four high bytes after the first four low ones.
        (b'B', _) if number >= 4 => Register::AH,
        (b'B', _) => Register::AL,
        (b'W', _) => Register::AX,
        (b'D', _) | (b'G', 4) => Register::EAX,
        _ => Register::RAX,
    };
    first + u32::from(number)
}

/// The opcode that suits these operands, and the kind of its immediate.
fn refine(opcode: Opcode, width: u8, operands: &[Operand], immediate: i64) -> (Opcode, OpKind) {
    use Opcode::*;
    let long = usize::from(width == 8);
    let full = [OpKind::Immediate32, OpKind::Immediate32to64][long];
    let short = match opcode {
        AddImm | AddImm8 => AddImm8,
        SubImm | SubImm8 => SubImm8,
        AndImm | AndImm8 => AndImm8,
        OrImm | OrImm8 => OrImm8,
        XorImm | XorImm8 => XorImm8,
        CmpImm | CmpImm8 => CmpImm8,
        ImulImm | TestImm | MovStoreImm | MovNegative => return (opcode, full),
        MovImm => return (opcode, [OpKind::Immediate32, OpKind::Immediate64][long]),
        Vbroadcastss if !matches!(operands[1], Operand::Register(_)) => {
            return (VbroadcastssLoad, full);
        }
        _ => return (opcode, OpKind::Immediate8),
    };
    match i8::try_from(immediate) {
        Ok(_) => (short, [OpKind::Immediate8to32, OpKind::Immediate8to64][long]),
        Err(_) => (opcode, full),
    }
}

impl Assembler {
    pub fn new(has_avx512: bool, listed: bool) -> Self {
        let (encoder, listing) = (Encoder::new(64), listed.then(Vec::new));
        Self { encoder, has_avx512, position: 0, fixups: Vec::new(), listing, error: None }
    }

    /// The bytes, or the first instruction that has no encoding.
    pub fn finish(&mut self) -> Result<Vec<u8>, String> {
        self.error.take().map_or_else(|| Ok(self.encoder.take_buffer()), Err)
    }

    /// Adds an instruction whose distances count from position 0.
    pub fn raw(&mut self, instruction: Instruction, target: Option<Target>) {
        let start = self.position;
        match self.encoder.encode(&instruction, start as u64) {
            Ok(length) => self.position += length,
            Err(error) => {
                _ = self.error.get_or_insert(format!("{:?}: {error}", instruction.code()))
            }
        }
        if let Some(target) = target {
            let offsets = self.encoder.get_constant_offsets();
            let is_displacement = offsets.has_displacement();
            let field = if is_displacement {
                offsets.displacement_offset()
            } else {
                offsets.immediate_offset()
            };
            self.fixups.push(Fixup { field: start + field, end: self.position, target });
        }
        if let Some(listing) = &mut self.listing {
            listing.push((start, instruction));
        }
    }

    pub fn op(&mut self, opcode: Opcode, width: u8, operands: &[Operand]) {
        self.op_with(opcode, width, operands, Extras::default());
    }

    pub fn op_immediate(&mut self, opcode: Opcode, width: u8, operands: &[Operand], value: i64) {
        self.op_with(
            opcode,
            width,
            operands,
            Extras { immediate: Some(value), ..Extras::default() },
        );
    }

    /// `operands` are those of [`Opcode::operands`].
    pub fn op_with(&mut self, opcode: Opcode, width: u8, operands: &[Operand], extras: Extras) {
        let (opcode, immediate_kind) =
            refine(opcode, width, operands, extras.immediate.unwrap_or(0));
        let [has_vex, has_evex] = opcode.encodings();
        let is_high = |operand: &Operand| matches!(operand, Operand::Register(16..));
        // VEX is shorter. Its dot products, though, are an extension that AVX-512 does not bring.
        let is_dot = matches!(opcode, Opcode::Vpdpbusd | Opcode::Vpdpwssd);
        let evex = has_evex
            && (!has_vex || width == 64 || extras.mask.is_some() || extras.broadcast)
            || operands.iter().any(is_high)
            || is_dot && self.has_avx512;
        if evex && !self.has_avx512 {
            self.error.get_or_insert(format!("{opcode:?} needs AVX-512"));
        }
        let (mut instruction, mut target) = (Instruction::new(), None);
        instruction.set_code(opcode.code(width, evex));
        for ((letter, &operand), at) in opcode.operands().zip(operands).zip(0..) {
            // The mask of this blend comes last in the encoding, after what may be memory.
            let at = if opcode == Opcode::Vblendvps && at >= 2 { 5 - at } else { at };
            instruction.set_op_kind(at, OpKind::Memory);
            match operand {
                Operand::Register(number) => {
                    instruction.set_op_kind(at, OpKind::Register);
                    instruction.set_op_register(at, register(letter, width, number));
                }
                Operand::Memory { base, index, displacement } => {
                    instruction.set_memory_base(register(b'Q', 8, base));
                    if let Some((index, scale)) = index {
                        instruction.set_memory_index(register(b'Q', 8, index));
                        instruction.set_memory_index_scale(scale.into());
                    }
                    instruction.set_memory_displacement64(i64::from(displacement) as u64);
                    // iced widens a displacement that does not fit one byte.
                    instruction.set_memory_displ_size((displacement != 0).into());
                }
                Operand::Relative(own) => {
                    instruction.set_memory_base(Register::RIP);
                    instruction.set_memory_displ_size(8);
                    target = Some(own);
                }
            }
        }
        if let Some(value) = extras.immediate {
            instruction.set_op_kind(operands.len() as u32, immediate_kind);
            instruction.set_immediate_i64(operands.len() as u32, value);
        }
        if let Some(mask) = extras.mask {
            instruction.set_op_mask(register(b'K', 0, mask));
            instruction.set_zeroing_masking(opcode.has(COPIES));
        }
        instruction.set_is_broadcast(extras.broadcast);
        self.raw(instruction, target);
    }
}
