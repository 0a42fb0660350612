//! What the numbers at a graph's edge stand for: text, and the labels of columns.
//!
//! Kernels see text as `i64` codes. Saved graphs and params both store a [`Legend`] as these types
//! serialize, so a field may be added here but never renamed.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};

/// The texts that a model knows. The code of each is its position.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<String>", into = "Vec<String>")]
pub struct Vocabulary {
    texts: Vec<String>,
    codes: HashMap<String, i64>,
}

impl Vocabulary {
    /// The code of every text that the model does not know.
    pub const UNKNOWN: i64 = -1;

    /// Gives `text` the next code, unless it has one.
    pub fn add(&mut self, text: &str) {
        if !self.codes.contains_key(text) {
            self.codes.insert(text.to_owned(), self.texts.len() as i64);
            self.texts.push(text.to_owned());
        }
    }

    /// The code of `text`, or [`Vocabulary::UNKNOWN`].
    pub fn code(&self, text: &str) -> i64 {
        self.codes.get(text).copied().unwrap_or(Self::UNKNOWN)
    }

    /// The text that has `code`.
    pub fn text(&self, code: i64) -> Option<&str> {
        self.texts.get(usize::try_from(code).ok()?).map(String::as_str)
    }

    /// All texts, by code.
    pub fn texts(&self) -> &[String] {
        &self.texts
    }
}

impl From<Vec<String>> for Vocabulary {
    fn from(texts: Vec<String>) -> Self {
        Self { codes: texts.iter().cloned().zip(0..).collect(), texts }
    }
}

impl From<Vocabulary> for Vec<String> {
    fn from(vocabulary: Vocabulary) -> Self {
        vocabulary.texts
    }
}

impl Hash for Vocabulary {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.texts.hash(state);
    }
}

/// The name of a class, or a key of a map.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
#[allow(missing_docs)]
pub enum Label {
    Integer(i64),
    Text(String),
}

/// Text is quoted.
impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(number) => number.fmt(f),
            Self::Text(text) => write!(f, "{text:?}"),
        }
    }
}

/// What one input or output holds. The default is plain numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Meaning {
    /// Whether its elements are codes of the vocabulary.
    pub is_text: bool,
    /// If it stands for maps, the key of each position along its last axis.
    pub labels: Option<Vec<Label>>,
}

/// The inputs and outputs that are more than plain numbers, by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Legend {
    pub vocabulary: Vocabulary,
    pub inputs: BTreeMap<String, Meaning>,
    pub outputs: BTreeMap<String, Meaning>,
}
