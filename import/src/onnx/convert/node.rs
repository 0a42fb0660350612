//! A node as an operator's conversion sees it: its inputs, and its attributes by type.

use std::rc::Rc;

use tensorkiln_ir::{Array, DType, Dim, Error, Label, Result, Value, bail, ensure};
use tensorkiln_ops::{Builder, known};

use super::sequence::Sequence;
use super::tracked::Tracked;
use crate::onnx::file::proto::kind;
use crate::onnx::file::{Model, Options, proto, tensor};

/// What a name in an ONNX graph stands for.
#[derive(Clone)]
pub enum Item {
    /// An input that is left out, or an empty optional.
    Absent,
    Tensor(Value),
    /// A weight of 4-bit integers, widened to 8 bits, and the bytes that it is stored in.
    Nibbles(Value, Value),
    Sequence(Sequence),
    Text(Text),
    /// Maps, as a row of values for each, with the key of each column.
    Maps(Rc<Item>, Rc<[Label]>),
}

/// Strings, as their codes in the model's vocabulary.
#[derive(Clone, Copy)]
pub struct Text {
    pub codes: Value,
    /// Whether some may come from an input, and so may have no code.
    pub is_open: bool,
}

impl Item {
    pub fn tensor(&self) -> Result<Value> {
        match *self {
            Self::Tensor(value) => Ok(value),
            Self::Absent => bail!("a tensor is missing"),
            Self::Nibbles(..) => {
                bail!(Unsupported, "4-bit integers are supported only as weights to dequantize")
            }
            Self::Text(_) => {
                bail!(Unsupported, "strings are supported only as categories and labels")
            }
            Self::Maps(..) => bail!(Unsupported, "a map is not supported here"),
            Self::Sequence(_) => bail!(Unsupported, "a sequence is not supported here"),
        }
    }
}

impl From<Value> for Item {
    fn from(value: Value) -> Self {
        Self::Tensor(value)
    }
}

pub fn items(values: impl IntoIterator<Item = Value>) -> Vec<Item> {
    values.into_iter().map(Item::Tensor).collect()
}

pub fn tensors(items: &[Item]) -> Result<Vec<Value>> {
    items.iter().map(Item::tensor).collect()
}

pub struct Node<'m> {
    pub stored: &'m proto::Node,
    /// The version of the default domain that gives the operator its meaning.
    pub opset: i64,
    pub items: Tracked<Item>,
    /// With each reference to an attribute of a function's call resolved.
    pub attributes: Tracked<(&'m str, &'m proto::Attribute)>,
    /// For each output, whether anything reads it.
    pub wanted: Vec<bool>,
    pub model: &'m Model,
    pub options: &'m Options,
    /// A number that no other node of the import has.
    pub serial: u64,
    /// The number of the current pass of each loop around the node.
    pub passes: Vec<Dim>,
}

impl<'m> Node<'m> {
    pub fn item(&self, position: usize) -> &Item {
        self.items.get(position).unwrap_or(&Item::Absent)
    }

    pub fn input(&self, position: usize) -> Result<Value> {
        self.item(position).tensor().map_err(|error| error.at(format!("input {position}")))
    }

    pub fn optional(&self, position: usize) -> Result<Option<Value>> {
        match self.item(position) {
            Item::Absent => Ok(None),
            _ => self.input(position).map(Some),
        }
    }

    /// An optional input, for which some exporters write an empty vector when they mean none.
    pub fn filled(&self, b: &Builder, position: usize) -> Result<Option<Value>> {
        Ok(self.optional(position)?.filter(|&x| b.ty(x).count() != 0))
    }

    /// All inputs, of which there must be one or more.
    pub fn inputs(&self) -> Result<Vec<Value>> {
        (0..self.items.len().max(1)).map(|position| self.input(position)).collect()
    }

    pub fn wants(&self, output: usize) -> bool {
        self.wanted.get(output) == Some(&true) && !self.stored.outputs[output].is_empty()
    }

    pub fn attribute(&self, name: &str) -> Option<&'m proto::Attribute> {
        self.attributes.find(|(own, _)| *own == name).map(|&(_, attribute)| attribute)
    }

    /// Says that these attributes cannot change the result.
    pub fn ignore(&self, names: &[&str]) {
        names.iter().for_each(|name| _ = self.attribute(name));
    }

    /// Says that the inputs at these positions cannot change the result.
    pub fn ignore_inputs(&self, positions: &[usize]) {
        positions.iter().for_each(|&position| _ = self.item(position));
    }

    /// Refuses the node if it has an input or an attribute that was neither read nor ignored.
    pub fn require_all_read(&self) -> Result<()> {
        if let Some((at, _)) = self.items.unread().find(|(_, item)| !matches!(item, Item::Absent)) {
            bail!(Unsupported, "input {at}, {:?}, is not supported", self.stored.inputs[at]);
        }
        // ONNX keeps the first kind for tools' own notes. The second was a hint about memory.
        let is_note = |name: &str| name.starts_with("__") || name == "consumed_inputs";
        if let Some((_, (name, _))) = self.attributes.unread().find(|(_, (name, _))| !is_note(name))
        {
            let count = self.attributes.read_all().iter().filter(|(own, _)| own == name).count();
            ensure!(count <= 1, "the attribute {name:?} is given twice");
            bail!(Unsupported, "the attribute {name:?} is not supported");
        }
        Ok(())
    }

    /// An attribute of the given kind. Files of the first IR version leave the kind out.
    fn typed(&self, name: &str, kind: i32, what: &str) -> Result<Option<&'m proto::Attribute>> {
        let attribute = self.attribute(name);
        let fits = attribute.is_none_or(|attribute| [0, kind].contains(&attribute.kind));
        ensure!(fits, "the attribute {name} must be {what}");
        Ok(attribute)
    }

    pub fn optional_int(&self, name: &str) -> Result<Option<i64>> {
        Ok(self.typed(name, kind::INT, "an integer")?.map(|a| a.int.unwrap_or(0)))
    }

    pub fn int(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.optional_int(name)?.unwrap_or(default))
    }

    pub fn required_int(&self, name: &str) -> Result<i64> {
        self.optional_int(name)?.ok_or_else(|| missing(name))
    }

    /// Runtimes disagree on what any number but 0 and 1 means.
    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        let number = self.int(name, default.into())?;
        ensure!(matches!(number, 0 | 1), "{name} is {number}, but must be 0 or 1");
        Ok(number == 1)
    }

    /// A flag that is off by default, and for which any number but 0 is defined to be on.
    pub fn is_nonzero(&self, name: &str) -> Result<bool> {
        Ok(self.int(name, 0)? != 0)
    }

    /// An attribute that counts something. It is required if there is no default.
    pub fn count(&self, name: &str, default: Option<usize>) -> Result<usize> {
        match self.optional_int(name)? {
            Some(number) => count(name, number),
            None => default.ok_or_else(|| missing(name)),
        }
    }

    /// `length` counts, each 1 if the attribute is not there.
    pub fn counts(&self, name: &str, length: usize) -> Result<Vec<usize>> {
        self.ints_for(name, length, 1)?.into_iter().map(|number| count(name, number)).collect()
    }

    pub fn ints(&self, name: &str) -> Result<Option<&'m [i64]>> {
        Ok(self.long_ints(name)?.map(proto::Ints::as_slice))
    }

    /// As [`Node::ints`], without the memory that a slice takes.
    pub fn long_ints(&self, name: &str) -> Result<Option<&'m proto::Ints>> {
        Ok(self.typed(name, kind::INTS, "a list of integers")?.map(proto::Attribute::ints))
    }

    pub fn required_ints(&self, name: &str) -> Result<&'m [i64]> {
        self.ints(name)?.ok_or_else(|| missing(name))
    }

    /// `length` integers, each `default` if the attribute is not there.
    pub fn ints_for(&self, name: &str, length: usize, default: i64) -> Result<Vec<i64>> {
        let Some(ints) = self.ints(name)?.filter(|ints| !ints.is_empty()) else {
            return Ok(vec![default; length]);
        };
        ensure!(
            ints.len() == length,
            "the attribute {name} is {ints:?}, but needs {length} values"
        );
        Ok(ints.to_vec())
    }

    pub fn optional_float(&self, name: &str) -> Result<Option<f64>> {
        Ok(self.typed(name, kind::FLOAT, "a float")?.map(|a| a.float.unwrap_or(0.0).into()))
    }

    /// The default is an `f32`, as it would be if the file held it.
    pub fn float(&self, name: &str, default: f32) -> Result<f64> {
        Ok(self.optional_float(name)?.unwrap_or(default.into()))
    }

    pub fn floats(&self, name: &str) -> Result<Option<&'m [f32]>> {
        Ok(self.typed(name, kind::FLOATS, "a list of floats")?.map(|a| &a.floats[..]))
    }

    pub fn text(&self, name: &str) -> Result<Option<&'m str>> {
        let attribute = self.typed(name, kind::TEXT, "a string")?;
        attribute.map(|a| utf8(name, a.text.as_deref().unwrap_or_default())).transpose()
    }

    pub fn texts(&self, name: &str) -> Result<Vec<&'m str>> {
        self.raw_texts(name)?.map(|text| utf8(name, text)).collect()
    }

    pub fn raw_texts(
        &self,
        name: &str,
    ) -> Result<impl Iterator<Item = &'m bytes::Bytes> + use<'m>> {
        let attribute = self.typed(name, kind::TEXTS, "a list of strings")?;
        Ok(attribute.into_iter().flat_map(proto::Attribute::texts))
    }

    /// One of `choices`, of which the first is the default.
    pub fn choice(&self, name: &str, choices: &[&'static str]) -> Result<&'static str> {
        let text = self.text(name)?.filter(|text| !text.is_empty()).unwrap_or(choices[0]);
        let chosen = choices.iter().find(|choice| **choice == text).copied();
        chosen.ok_or_else(|| Error::new(format!("{name} is {text:?}, not one of {choices:?}")))
    }

    /// An attribute that names an element type; 0 names none.
    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        self.optional_int(name)?.filter(|&code| code != 0).map(tensor::dtype).transpose()
    }

    /// The axis of `x` that the attribute `axis` names.
    pub fn axis(&self, b: &Builder, x: Value, default: i64) -> Result<usize> {
        b.axis(x, self.int("axis", default)?)
    }

    pub fn graph(&self, name: &str) -> Result<&'m proto::Graph> {
        self.attribute(name).and_then(|a| a.graph.as_deref()).ok_or_else(|| missing(name))
    }

    /// A list that was the attribute `name` in older opsets, and is the input at `position` now.
    pub fn list(&self, b: &mut Builder, name: &str, position: usize) -> Result<Option<Value>> {
        match self.ints(name)? {
            Some(ints) => b.constant(Array::vector(ints.to_vec())).map(Some),
            None => self.optional(position),
        }
    }

    /// As [`Node::list`], for a list that must be known.
    pub fn known_list(
        &self,
        b: &mut Builder,
        name: &str,
        position: usize,
    ) -> Result<Option<Vec<i64>>> {
        self.list(b, name, position)?.map(|list| known::ints(b, list)).transpose()
    }
}

pub fn missing(name: &str) -> Error {
    Error::new(format!("the attribute {name} is missing"))
}

/// Counts are kept small enough for products of two not to overflow.
pub fn count(name: &str, number: i64) -> Result<usize> {
    ensure!((1..=i64::from(i32::MAX)).contains(&number), "{name} cannot be {number}");
    Ok(number as usize)
}

fn utf8<'a>(name: &str, bytes: &'a [u8]) -> Result<&'a str> {
    str::from_utf8(bytes).map_err(|_| Error::new(format!("the attribute {name} is not UTF-8")))
}

/// `axes` of a tensor of `rank`, counted from 0. None may occur twice.
pub fn distinct_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut found = Vec::new();
    for &axis in axes {
        ensure!((-(rank as i64)..rank as i64).contains(&axis), "rank {rank} has no axis {axis}");
        let axis = axis.rem_euclid(rank as i64) as usize;
        ensure!(!found.contains(&axis), "axis {axis} occurs twice in {axes:?}");
        found.push(axis);
    }
    Ok(found)
}

/// The shape of `x`, which must have `RANK` axes.
pub fn shape_of<const RANK: usize>(b: &Builder, x: Value) -> Result<[Dim; RANK]> {
    b.shape(x).try_into().map_err(|_| Error::new(format!("{} must have {RANK} axes", b.ty(x))))
}
