//! The instructions that yield a value, and what each one means. They work lane by lane.

use super::Var;

/// An operation on one operand, of the result's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum UnaryOp {
    Sqrt,
    Floor,
    Ceil,
    /// To the nearest whole number, ties to even.
    Nearest,
}

/// Which bits of a scalar integer are counted. The count has its type; 0 has as many zeros as bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Count {
    Ones,
    LeadingZeros,
    TrailingZeros,
}

/// An operation on two operands, of the result's type. Integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    /// Floats; or scalar integers, unsigned, where a divisor of 0 is read as 1.
    Div,
    /// `if b < a { b } else { a }`, on floats or signed integers. So `a` survives if it is NaN.
    Min,
    /// `if a < b { b } else { a }`, on floats or signed integers.
    Max,
    /// On the bits of any type.
    And,
    Or,
    Xor,
    /// The count is a scalar of the lane's type, even for a vector, taken modulo the width.
    Shl,
    /// As `Shl`, filling with the sign.
    Shr,
    /// As `Shl`, filling with zeros.
    ShrUnsigned,
}

/// A comparison of floats or integers, which yields a mask. Only `Ne` holds of a NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum CompareOp {
    Eq,
    Ne,
    Lt,
    Le,
    LtUnsigned,
    LeUnsigned,
}

/// How a number becomes one of another type, with as many lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Conversion {
    /// By value, with integers signed. To a float it rounds to nearest; from a float to an integer
    /// it truncates, saturates, and gives 0 for NaN; from `i64` to `i32` it wraps.
    Signed,
    /// As `Signed`, with integers unsigned.
    Unsigned,
    /// The same bits, between `i32` and `f32`, or `i64` and `f64`.
    Bits,
    /// From the `f16` in the low half of an `i32` to the `f32` of the same value.
    Half,
    /// From an `f32` to the nearest `f16`, ties to even, zero-extended to an `i32`. A NaN keeps its
    /// sign and its leading bits, and becomes quiet.
    ToHalf,
}

/// How the two `i32` factors of a dot product are split into smaller integers. Only the last
/// of these saturates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dot {
    /// Two `i16` by two `i16`.
    I16,
    /// Four `u8` by four `i8`.
    U8I8,
    /// Four `i8` by four `i8`.
    I8,
    /// Two `u8` by two `i8` in each half, summed apart: the pair saturates to an `i16`, and is then
    /// added to that half of the sum, which wraps. It is exact for small factors.
    U8I8Halves,
}

/// How one lane lies in memory. All but `Whole` go with `i32` lanes: a load extends, and a store
/// keeps the low bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Memory {
    Whole,
    I8,
    U8,
    I16,
    U16,
}

/// The memory that a load or a store touches. It touches no byte outside its first and last lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    /// How each lane is stored.
    pub memory: Memory,
    /// With `offset`, where lane 0 is.
    pub address: Var,
    /// Bytes added to the address.
    pub offset: i32,
    /// Elements from one lane to the next: 1 to 4. With a `count`, it is 1.
    pub stride: u8,
    /// For a vector, an `i64`: only lanes below it are touched. A load gives 0 in the others.
    pub count: Option<Var>,
}

impl Access {
    /// Whole, consecutive lanes at `address + offset`.
    pub fn at(address: Var, offset: i32) -> Self {
        Self { memory: Memory::Whole, address, offset, stride: 1, count: None }
    }
}

/// What a `Let` computes. The result's type is that of its variable.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Inst {
    /// These bits, zero-extended, in every lane. A true mask is 1.
    Constant(u64),
    /// An `i32` vector of the lanes' numbers.
    LaneNumbers,
    /// See [`UnaryOp`].
    Unary(UnaryOp, Var),
    /// See [`Count`].
    Count(Count, Var),
    /// See [`BinaryOp`].
    Binary(BinaryOp, Var, Var),
    /// `a * b + c` on floats, rounded once.
    Fma(Var, Var, Var),
    /// See [`CompareOp`].
    Compare(CompareOp, Var, Var),
    /// Of (mask with as many lanes, if true, if false).
    Select(Var, Var, Var),
    /// The `i64` whose bit `k` is lane `k` of a vector of masks. Its other bits are 0.
    MaskBits(Var),
    /// See [`Conversion`].
    Convert(Conversion, Var),
    /// A scalar in every lane.
    Splat(Var),
    /// One lane of a vector.
    Extract(Var, u8),
    /// Of (vector, scalar, lane): the vector with that lane replaced.
    Insert(Var, Var, u8),
    /// The listed lanes of two vectors of one type, numbered through the first and then the second.
    Shuffle(Var, Var, Box<[u8]>),
    /// Of (sum, a, b), `i32` vectors: the sum plus the products of the parts. See [`Dot`].
    Dot(Dot, Var, Var, Var),
    /// Replaces each byte of a vector of `i32` by the entry of the table at its low four bits.
    LookUp(Var, [u8; 16]),
    /// See [`Access`].
    Load(Access),
    /// Of (address, signed `i32` or `i64` indices): a vector with, in each lane, the element that
    /// its index counts from the address. Every lane is read.
    Gather(Memory, Var, Var),
    /// An `i32` that another thread may be writing, read anew each time.
    LoadVolatile(Var),
    /// The address of a stack slot.
    SlotAddress(usize),
    /// The address of a function of the module.
    FunctionAddress(String),
    /// The address of data of the module.
    DataAddress(String),
}

impl Inst {
    /// Calls `visit` on each operand.
    pub fn for_each_operand(&self, mut visit: impl FnMut(Var)) {
        match *self {
            Self::Unary(_, a)
            | Self::Count(_, a)
            | Self::MaskBits(a)
            | Self::LookUp(a, _)
            | Self::Convert(_, a)
            | Self::Splat(a)
            | Self::Extract(a, _)
            | Self::LoadVolatile(a) => visit(a),
            Self::Binary(_, a, b)
            | Self::Compare(_, a, b)
            | Self::Insert(a, b, _)
            | Self::Gather(_, a, b)
            | Self::Shuffle(a, b, _) => [a, b].into_iter().for_each(visit),
            Self::Fma(a, b, c) | Self::Select(a, b, c) | Self::Dot(_, a, b, c) => {
                [a, b, c].into_iter().for_each(visit);
            }
            Self::Load(access) => access.count.into_iter().chain([access.address]).for_each(visit),
            Self::Constant(_)
            | Self::LaneNumbers
            | Self::SlotAddress(_)
            | Self::FunctionAddress(_)
            | Self::DataAddress(_) => {}
        }
    }
}
