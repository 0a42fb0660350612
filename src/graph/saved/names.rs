//! How the format spells the members of enums. A spelling never changes.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tensorkiln_ir::graph::{Binary, Compare, Reduction, Unary};
use tensorkiln_ir::{DType, Encoding};

/// A member of one of the IR's enums, which is stored as its spelling.
pub(super) struct Name<T>(pub(super) T);

impl<T: Spelled> Serialize for Name<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.spelling().serialize(serializer)
    }
}

impl<'de, T: Spelled> Deserialize<'de> for Name<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let spelling = String::deserialize(deserializer)?;
        let unknown = || D::Error::custom(format!("this release does not know {spelling:?}"));
        T::from_spelling(&spelling).map(Self).ok_or_else(unknown)
    }
}

pub(super) trait Spelled: Copy {
    fn spelling(self) -> String;
    fn from_spelling(spelling: &str) -> Option<Self>;
}

macro_rules! spellings {
    ($($kind:ident: $($member:ident $spelling:literal),*;)*) => {$(
        impl Spelled for $kind {
            fn spelling(self) -> String {
                match self {
                    $(Self::$member => $spelling.to_owned()),*
                }
            }

            fn from_spelling(spelling: &str) -> Option<Self> {
                match spelling {
                    $($spelling => Some(Self::$member),)*
                    _ => None,
                }
            }
        }
    )*};
}

spellings! {
    DType: Bool "bool", I8 "i8", I16 "i16", I32 "i32", I64 "i64", U8 "u8", U16 "u16", U32 "u32",
        U64 "u64", F16 "f16", BF16 "bf16", F32 "f32", F64 "f64";
    Unary: Neg "neg", Abs "abs", Not "not", Sqrt "sqrt", Floor "floor", Ceil "ceil", Round "round",
        Exp "exp", Expm1 "expm1", Log "log", Log1p "log1p", Tanh "tanh", Sigmoid "sigmoid",
        Erf "erf", Sin "sin", Cos "cos", Tan "tan", Asin "asin", Acos "acos", Atan "atan",
        Sinh "sinh", Cosh "cosh", Asinh "asinh", Acosh "acosh", Atanh "atanh";
    Binary: Add "add", Sub "sub", Mul "mul", Div "div", Rem "rem", Min "min", Max "max", Pow "pow",
        And "and", Or "or", Xor "xor", Shl "shl", Shr "shr";
    Compare: Eq "eq", Ne "ne", Lt "lt", Le "le";
    Reduction: Sum "sum", Product "product", Min "min", Max "max";
}

impl Spelled for Encoding {
    fn spelling(self) -> String {
        self.to_string()
    }

    fn from_spelling(spelling: &str) -> Option<Self> {
        spelling.parse().ok()
    }
}
