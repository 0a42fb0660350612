//! A row of the table of operators.

use tensorkiln_ir::{Result, Value};
use tensorkiln_ops::Builder;

use super::Converter;
use super::node::{Item, Node};

/// The newest version of the default domain whose meanings are known.
pub const NEWEST_OPSET: i64 = 29;

/// The same for `ai.onnx.ml`.
pub const NEWEST_ML_OPSET: i64 = 5;

/// Gives the row for a domain and a name.
pub type Table = fn(&str, &str) -> Option<&'static Operator>;

pub type One = fn(&mut Builder, &Node) -> Result<Value>;
type Many = fn(&mut Builder, &Node) -> Result<Vec<Value>>;
type AnyItem = fn(&mut Builder, &Node) -> Result<Item>;
type Nested = for<'m> fn(&mut Converter<'m>, &mut Builder, &Node<'m>) -> Result<Vec<Item>>;

/// An operator's conversion, by what it yields.
#[derive(Clone, Copy)]
pub enum Convert {
    One(One),
    Many(Many),
    /// One result that may be other than a plain tensor.
    Item(AnyItem),
    /// For operators that hold graphs.
    Nested(Nested),
}

pub struct Operator {
    pub name: &'static str,
    pub convert: Convert,
    /// The attributes that can never change its result.
    pub ignored: &'static [&'static str],
    /// What a user should know, for the table in the docs.
    pub note: &'static str,
}

pub const fn one(name: &'static str, convert: One) -> Operator {
    Operator { name, convert: Convert::One(convert), ignored: &[], note: "" }
}

pub const fn many(name: &'static str, convert: Many) -> Operator {
    Operator { name, convert: Convert::Many(convert), ignored: &[], note: "" }
}

pub const fn item(name: &'static str, convert: AnyItem) -> Operator {
    Operator { name, convert: Convert::Item(convert), ignored: &[], note: "" }
}

pub const fn nested(name: &'static str, convert: Nested) -> Operator {
    Operator { name, convert: Convert::Nested(convert), ignored: &[], note: "" }
}

impl Operator {
    pub const fn ignoring(self, ignored: &'static [&'static str]) -> Self {
        Self { ignored, ..self }
    }

    pub const fn note(self, note: &'static str) -> Self {
        Self { note, ..self }
    }
}
