//! The machine's instructions, and what selection, allocation and encoding must know of each.

/// Defines [`Opcode`] and the table of its forms.
macro_rules! opcodes {
    ($($name:ident $narrowest:literal $shape:literal [$($property:ident)*] $vex:ident $evex:ident;)*) => {
        /// An instruction, at any of its widths.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Opcode {
            $($name),*
        }

        pub static ALL: &[Opcode] = &[$(Opcode::$name),*];

        pub(super) static FORMS: &[Form] = &[$(Form {
            narrowest: $narrowest,
            shape: $shape.as_bytes(),
            properties: 0 $(| $property)*,
            vex: iced_x86::Code::$vex,
            evex: iced_x86::Code::$evex,
        }),*];
    };
}

mod table;

use iced_x86::{Code, Instruction};
use regalloc2::RegClass;
pub use table::{ALL, Opcode};

pub const GENERAL: RegClass = RegClass::Int;
/// Scalar floats are here too.
pub const VECTOR: RegClass = RegClass::Float;
/// AVX-512's k1 to k7.
pub const MASK: RegClass = RegClass::Vector;

/// The last source may be in memory.
pub const FOLDS: u8 = 1;
/// The last two sources may change places.
pub const COMMUTES: u8 = 2;
/// The result overwrites the first source, and the two are one operand of the encoding.
pub const TIED: u8 = 4;
/// From memory, it only brings those bytes to the low end of a register.
pub const COPIES: u8 = 8;

/// One row of the table.
pub struct Form {
    /// The width that the codes are for. iced numbers the form of twice that width next.
    pub narrowest: u8,
    /// The result, if any, a colon, and the sources. Each is a letter:
    ///
    /// - `V`, `H`, `X`: a vector register of the instruction's width, of half that, or of 16 bytes;
    /// - `G`: a general register of the instruction's width; `B`, `W`, `D`, `Q`: of 1 to 8 bytes;
    /// - `K`: a mask register; `M`: memory.
    shape: &'static [u8],
    properties: u8,
    vex: Code,
    evex: Code,
}

/// The registers that a letter of a shape stands for; none for memory.
pub fn class_of(letter: u8) -> Option<RegClass> {
    match letter {
        b'V' | b'H' | b'X' => Some(VECTOR),
        b'K' => Some(MASK),
        b'M' => None,
        _ => Some(GENERAL),
    }
}

impl Opcode {
    pub fn form(self) -> &'static Form {
        &table::FORMS[self as usize]
    }

    /// Whether it has a property such as [`FOLDS`].
    pub fn has(self, property: u8) -> bool {
        self.form().properties & property != 0
    }

    /// The letter of the result.
    pub fn result(self) -> Option<u8> {
        Some(self.form().shape[0]).filter(|&letter| letter != b':')
    }

    /// The letter of each operand of the encoding.
    pub fn operands(self) -> impl Iterator<Item = u8> {
        let letters = self.form().shape.iter().copied().filter(|&letter| letter != b':');
        letters.skip(self.has(TIED).into())
    }

    /// Whether it has a legacy or VEX encoding, and whether it has an EVEX one.
    pub fn encodings(self) -> [bool; 2] {
        [self.form().vex, self.form().evex].map(|code| code != Code::INVALID)
    }

    /// iced's name for one width and encoding.
    pub fn code(self, width: u8, evex: bool) -> Code {
        let form = self.form();
        let first = if evex { form.evex } else { form.vex };
        let step = (width.ilog2() - form.narrowest.ilog2()) as usize;
        // Between the widths of this one lies its form for a 64-bit result.
        let step = if self == Self::Vmovmskps { 2 * step } else { step };
        Code::try_from(first as usize + step).unwrap_or(Code::INVALID)
    }

    /// The bytes that it reads from memory; or with `broadcast` those of the one element that
    /// AVX-512 can repeat in their place, and 0 if it cannot.
    pub fn memory_bytes(self, width: u8, broadcast: bool) -> usize {
        let mut instruction = Instruction::new();
        instruction.set_code(self.code(width, self.encodings()[1]));
        instruction.set_is_broadcast(broadcast);
        instruction.memory_size().size()
    }

    /// For a fused multiply-add, its forms 132, 213 and 231: the digits number the operands that
    /// are the two factors and the addend.
    pub fn fused_forms(self) -> Option<[Self; 3]> {
        let fused = Self::Vfmadd132ps as usize..=Self::Vfnmadd231sd as usize;
        let first = fused
            .contains(&(self as usize))
            .then(|| self as usize - (self as usize - fused.start()) % 3)?;
        Some([0, 1, 2].map(|form| ALL[first + form]))
    }
}

/// What a branch, a conditional move or a `set` asks of the flags. Opposites are neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Condition {
    Equal,
    NotEqual,
    Less,
    GreaterOrEqual,
    LessOrEqual,
    Greater,
    Below,
    AboveOrEqual,
    BelowOrEqual,
    Above,
}

impl Condition {
    const ALL: [Self; 10] = {
        use Condition::*;
        [
            Equal,
            NotEqual,
            Less,
            GreaterOrEqual,
            LessOrEqual,
            Greater,
            Below,
            AboveOrEqual,
            BelowOrEqual,
            Above,
        ]
    };

    pub fn opposite(self) -> Self {
        Self::ALL[self as usize ^ 1]
    }

    /// The same relation, with the operands exchanged.
    pub fn mirrored(self) -> Self {
        Self::ALL[[0, 1, 5, 4, 3, 2, 9, 8, 7, 6][self as usize]]
    }

    pub fn cmov(self) -> Opcode {
        use Opcode::*;
        [Cmove, Cmovne, Cmovl, Cmovge, Cmovle, Cmovg, Cmovb, Cmovae, Cmovbe, Cmova][self as usize]
    }

    pub fn set(self) -> Opcode {
        use Opcode::*;
        [Sete, Setne, Setl, Setge, Setle, Setg, Setb, Setae, Setbe, Seta][self as usize]
    }

    /// The jump with a displacement of one byte.
    pub fn short_jump(self) -> Code {
        use Code::*;
        [
            Je_rel8_64,
            Jne_rel8_64,
            Jl_rel8_64,
            Jge_rel8_64,
            Jle_rel8_64,
            Jg_rel8_64,
            Jb_rel8_64,
            Jae_rel8_64,
            Jbe_rel8_64,
            Ja_rel8_64,
        ][self as usize]
    }
}
