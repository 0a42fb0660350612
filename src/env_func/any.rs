//! The values that `EnvFunc`s take and give.

use std::collections::BTreeMap;

use crate::{Error, Result, Tensor, TensorType};

/// An argument or a result of an [`EnvFunc`](crate::EnvFunc).
///
/// ```
/// use tensorkiln::Any;
/// assert_eq!(i64::try_from(&Any::from(7i64))?, 7);
/// assert_eq!(i64::try_from(&Any::from("7")).unwrap_err().to_string(), "expected an integer, not text");
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Any {
    /// Nothing.
    #[default]
    None,
    /// A bool.
    Bool(bool),
    /// An integer.
    Int(i64),
    /// A float.
    Float(f64),
    /// Text.
    Text(String),
    /// A tensor.
    Tensor(Tensor),
    /// What a rule for results sees in the place of a tensor.
    Type(TensorType),
    /// Values in order, such as the tensors of a function that has several results.
    List(Vec<Any>),
    /// Values by name, such as the attributes of an ONNX node.
    Map(BTreeMap<String, Any>),
}

impl Any {
    /// The value called `name` in a map.
    pub fn get(&self, name: &str) -> Option<&Any> {
        <&BTreeMap<_, _>>::try_from(self).ok()?.get(name)
    }

    pub(super) fn unexpected(&self, expected: &str) -> Error {
        let kind = match self {
            Self::None => "nothing",
            Self::Bool(_) => "a bool",
            Self::Int(_) => "an integer",
            Self::Float(_) => "a float",
            Self::Text(_) => "text",
            Self::Tensor(_) => "a tensor",
            Self::Type(_) => "a tensor's type",
            Self::List(_) => "a list",
            Self::Map(_) => "a map",
        };
        Error::new(format!("expected {expected}, not {kind}"))
    }
}

macro_rules! from {
    ($($variant:ident $source:ty),*) => {$(
        impl From<$source> for Any {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

from!(Bool bool, Int i64, Int i32, Float f64, Float f32, Text String, Text &str, Tensor Tensor);
from!(Type TensorType, Map BTreeMap<String, Any>);

impl From<()> for Any {
    fn from((): ()) -> Self {
        Self::None
    }
}

impl From<&Tensor> for Any {
    fn from(tensor: &Tensor) -> Self {
        Self::Tensor(tensor.clone())
    }
}

impl<T: Into<Any>> From<Vec<T>> for Any {
    fn from(values: Vec<T>) -> Self {
        Self::List(values.into_iter().map(Into::into).collect())
    }
}

macro_rules! try_from {
    ($($target:ty, $expected:literal, $($pattern:pat => $value:expr),+;)*) => {$(
        impl<'a> TryFrom<&'a Any> for $target {
            type Error = Error;

            fn try_from(any: &'a Any) -> Result<Self> {
                match any {
                    $($pattern => Ok($value),)+
                    _ => Err(any.unexpected($expected)),
                }
            }
        }
    )*};
}

try_from! {
    bool, "a bool", Any::Bool(value) => *value;
    i64, "an integer", Any::Int(value) => *value;
    f64, "a float", Any::Float(value) => *value, Any::Int(value) => *value as f64;
    &'a str, "text", Any::Text(text) => text;
    Tensor, "a tensor", Any::Tensor(tensor) => tensor.clone();
    TensorType, "a tensor's type", Any::Type(ty) => ty.clone();
    &'a [Any], "a list", Any::List(values) => values;
    &'a BTreeMap<String, Any>, "a map", Any::Map(values) => values;
}
