//! The text of kernel IR, which [`Module`]'s `FromStr` reads back.

use std::fmt::{self, Display, Formatter};

use super::{
    Access, BinaryOp, Block, Callee, Carried, CompareOp, Conversion, Count, Dot, Function,
};
use super::{Inst, Lane, Memory, Module, Statement, Type, UnaryOp, Var};

/// An enum whose every variant is one word of the text.
pub(super) trait Word: Copy + PartialEq + 'static {
    const WORDS: &'static [(Self, &'static str)];
}

macro_rules! words {
    ($($ty:ident { $($variant:ident $word:literal),* })*) => {$(
        impl Word for $ty {
            const WORDS: &'static [(Self, &'static str)] = &[$((Self::$variant, $word)),*];
        }

        impl Display for $ty {
            fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => $word),* })
            }
        }
    )*};
}

words! {
    Lane { Mask "mask", I32 "i32", I64 "i64", F32 "f32", F64 "f64" }
    UnaryOp { Sqrt "sqrt", Floor "floor", Ceil "ceil", Nearest "nearest" }
    BinaryOp {
        Add "add", Sub "sub", Mul "mul", Div "div", Min "min", Max "max", And "and", Or "or",
        Xor "xor", Shl "shl", Shr "shr", ShrUnsigned "shr_unsigned"
    }
    CompareOp { Eq "eq", Ne "ne", Lt "lt", Le "le", LtUnsigned "lt_unsigned", LeUnsigned "le_unsigned" }
    Count { Ones "count_ones", LeadingZeros "leading_zeros", TrailingZeros "trailing_zeros" }
    Conversion {
        Signed "convert", Unsigned "convert_unsigned", Bits "bitcast", Half "widen_f16",
        ToHalf "narrow_f16"
    }
    Dot { I16 "dot_i16", U8I8 "dot_u8_i8", I8 "dot_i8", U8I8Halves "dot_u8_i8_halves" }
    Memory { Whole "whole", I8 "i8", U8 "u8", I16 "i16", U16 "u16" }
}

impl Display for Type {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.lanes {
            1 => write!(f, "{}", self.lane),
            lanes => write!(f, "{}x{lanes}", self.lane),
        }
    }
}

impl Display for Access {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.memory != Memory::Whole {
            write!(f, "{} ", self.memory)?;
        }
        match self.offset {
            0 => write!(f, "[{}]", self.address)?,
            offset => write!(f, "[{} {offset:+}]", self.address)?,
        }
        if self.stride != 1 {
            write!(f, " stride {}", self.stride)?;
        }
        self.count.map_or(Ok(()), |count| write!(f, " count {count}"))
    }
}

impl Display for Module {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (name, bytes) in &self.data {
            writeln!(f, "data {name} {{")?;
            for line in bytes.chunks(32) {
                f.write_str("  ")?;
                line.iter().try_for_each(|byte| write!(f, "{byte:02x}"))?;
                writeln!(f)?;
            }
            writeln!(f, "}}\n")?;
        }
        self.functions.iter().try_for_each(|function| writeln!(f, "{function}"))
    }
}

impl Display for Function {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let parameters = list(self.parameters.iter().map(|&var| self.typed(var)));
        writeln!(f, "function {}({parameters}) {{", self.name)?;
        self.slots.iter().try_for_each(|bytes| writeln!(f, "  slot {bytes}"))?;
        self.write_block(f, &self.body, 0)?;
        writeln!(f)
    }
}

fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

impl Function {
    fn typed(&self, var: Var) -> String {
        self.types.get(var).map_or_else(|| format!("{var}: ?"), |ty| format!("{var}: {ty}"))
    }

    /// Writes the statements and the closing brace.
    fn write_block(&self, f: &mut Formatter<'_>, block: &Block, indent: usize) -> fmt::Result {
        let inner = indent + 2;
        for statement in &block.statements {
            write!(f, "{:inner$}{}", "", self.heading(statement))?;
            for (position, block) in statement.blocks().iter().enumerate() {
                if position == 0 || *block != Block::default() {
                    writeln!(f, "{} {{", if position == 0 { "" } else { " else" })?;
                    self.write_block(f, block, inner)?;
                }
            }
            writeln!(f)?;
        }
        if !block.yields.is_empty() {
            writeln!(f, "{:inner$}yield {}", "", list(&block.yields))?;
        }
        write!(f, "{:indent$}}}", "")
    }

    /// A statement without the blocks inside it.
    pub(super) fn heading(&self, statement: &Statement) -> String {
        let defining = |results: &[Var]| match results {
            [] => String::new(),
            _ => list(results.iter().map(|&var| self.typed(var))) + " = ",
        };
        let looping = |carried: &[Carried], head: String| {
            let results: Vec<Var> = carried.iter().map(|carried| carried.result).collect();
            let pairs = list(carried.iter().map(|c| format!("{} = {}", c.current, c.initial)));
            match carried {
                [] => head,
                _ => format!("{}{head} carry({pairs})", defining(&results)),
            }
        };
        match statement {
            Statement::Let(var, inst) => defining(&[*var]) + &self.inst_text(*var, inst),
            Statement::Store(access, value) => format!("store {access}, {value}"),
            Statement::Prefetch(address) => format!("prefetch {address}"),
            Statement::Call { result, callee, arguments } => {
                let callee = match callee {
                    Callee::Local(name) => format!("call {name}"),
                    Callee::External(name) => format!("call_external {name}"),
                    Callee::Indirect(address) => format!("call_indirect {address}"),
                };
                format!("{}{callee}({})", defining(result.as_slice()), list(arguments))
            }
            Statement::For { index, start, end, step, carried, .. } => {
                looping(carried, format!("for {index} = {start} to {end} step {step}"))
            }
            Statement::While { carried, .. } => looping(carried, "while".to_owned()),
            Statement::If { condition, results, .. } => {
                format!("{}if {condition}", defining(results))
            }
            Statement::Fail(status) => format!("fail {status}"),
        }
    }

    fn inst_text(&self, var: Var, inst: &Inst) -> String {
        match inst {
            &Inst::Constant(bits) => {
                let (single, double) = (f32::from_bits(bits as u32), f64::from_bits(bits));
                match self.types.get(var).map(|ty| ty.lane) {
                    Some(Lane::F32) if !single.is_nan() => format!("constant {single:?}"),
                    Some(Lane::F64) if !double.is_nan() => format!("constant {double:?}"),
                    Some(Lane::I32) => format!("constant {}", bits as i32),
                    Some(Lane::I64 | Lane::Mask) => format!("constant {}", bits as i64),
                    _ => format!("constant {bits:#x}"),
                }
            }
            Inst::LaneNumbers => "lane_numbers".to_owned(),
            Inst::Unary(op, a) => format!("{op} {a}"),
            Inst::Count(count, a) => format!("{count} {a}"),
            Inst::MaskBits(a) => format!("mask_bits {a}"),
            Inst::Binary(op, a, b) => format!("{op} {a}, {b}"),
            Inst::Fma(a, b, c) => format!("fma {a}, {b}, {c}"),
            Inst::Compare(op, a, b) => format!("{op} {a}, {b}"),
            Inst::Select(mask, a, b) => format!("select {mask}, {a}, {b}"),
            Inst::Convert(conversion, a) => format!("{conversion} {a}"),
            Inst::Splat(a) => format!("splat {a}"),
            Inst::Extract(a, lane) => format!("extract {a}, {lane}"),
            Inst::Insert(a, b, lane) => format!("insert {a}, {b}, {lane}"),
            Inst::Shuffle(a, b, lanes) => format!("shuffle {a}, {b}, [{}]", list(lanes)),
            Inst::Dot(dot, sum, a, b) => format!("{dot} {sum}, {a}, {b}"),
            Inst::LookUp(a, table) => format!("look_up {a}, [{}]", list(table)),
            Inst::Load(access) => format!("load {access}"),
            Inst::Gather(memory, address, indices) => {
                format!("gather {memory} {address}, {indices}")
            }
            Inst::LoadVolatile(address) => format!("load_volatile {address}"),
            Inst::SlotAddress(slot) => format!("slot_address {slot}"),
            Inst::FunctionAddress(name) => format!("function_address {name}"),
            Inst::DataAddress(name) => format!("data_address {name}"),
        }
    }
}
