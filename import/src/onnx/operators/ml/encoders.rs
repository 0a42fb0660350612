//! The operators that turn categories into numbers, and numbers into labels.

use rustc_hash::FxHashSet;
use tensorkiln_ir::graph::{Condition, Reduction};
use tensorkiln_ir::{Array, DType, Dim, Result, Scalar, Value, bail, ensure};
use tensorkiln_ops::{Builder, known, of};

use super::lookup::look_up;
use crate::onnx::convert::node::{Item, Node, Text};
use crate::onnx::convert::operator::{Operator, item, one};
use crate::onnx::convert::text::codes;
use crate::onnx::file::legend::DEFAULT_TEXT;
use crate::onnx::file::tensor;

const DEFAULTS: &[&str] = &["default_float", "default_int64", "default_string"];

pub const OPERATORS: &[Operator] = &[
    item("CategoryMapper", map_categories).ignoring(DEFAULTS),
    item("LabelEncoder", encode_labels).ignoring(DEFAULTS),
    one("OneHotEncoder", one_hot),
];

/// Numbers, or the codes of strings.
struct List {
    array: Array,
    is_text: bool,
}

impl List {
    fn of_texts(node: &Node, texts: &[&str]) -> Result<Self> {
        Ok(Self { array: Array::vector(codes(node.model, texts)?), is_text: true })
    }

    fn of_numbers(array: Array) -> Self {
        Self { array, is_text: false }
    }

    /// The attribute `name`, of whichever kind it is, unless it is absent or empty.
    fn named(node: &Node, name: &str) -> Result<Option<Self>> {
        let Some(attribute) = node.attribute(name) else { return Ok(None) };
        let list = match attribute.tensor.as_deref() {
            Some(stored) if stored.data_type == tensor::TEXT => {
                Self::of_texts(node, &tensor::texts(stored)?)?
            }
            Some(stored) => Self::of_numbers(node.model.array(stored)?),
            None if name.ends_with("strings") => Self::of_texts(node, &node.texts(name)?)?,
            None if name.ends_with("floats") => {
                Self::of_numbers(Array::vector(attribute.floats.clone()))
            }
            None => Self::of_numbers(Array::vector(Vec::from_iter(attribute.ints().iter()))),
        };
        Ok((!list.array.is_empty()).then_some(list))
    }

    /// The one attribute whose name starts with `stem`.
    fn only(node: &Node, stem: &str) -> Result<Self> {
        let kinds = ["floats", "int64s", "strings", "tensor"];
        let lists = kinds
            .iter()
            .filter_map(|kind| Self::named(node, &format!("{stem}_{kind}")).transpose());
        let mut lists = lists.collect::<Result<Vec<_>>>()?;
        ensure!(lists.len() == 1, "one attribute must list the {stem}, but {} do", lists.len());
        Ok(lists.remove(0))
    }

    /// The first input, which must be of this list's kind.
    fn input(&self, node: &Node) -> Result<Value> {
        match (node.item(0), self.is_text) {
            (Item::Text(text), true) => Ok(text.codes),
            (Item::Text(_), false) => bail!("the input is strings, but the keys are numbers"),
            (_, true) => bail!("the keys are strings, but the input is not"),
            _ => node.input(0),
        }
    }
}

fn translate(b: &mut Builder, node: &Node, keys: &List, values: &List) -> Result<Item> {
    let (x, dtype) = (keys.input(node)?, values.array.dtype());
    let [key_count, value_count] = [keys, values].map(|list| list.array.len());
    ensure!(key_count == value_count, "there are {key_count} keys, but {value_count} values");
    let fits = b.dtype(x).is_float() == keys.array.dtype().is_float();
    ensure!(fits, "the input holds {}, but the keys are {}", b.dtype(x), keys.array.dtype());
    let default = match List::named(node, "default_tensor")? {
        Some(List { array, is_text }) => {
            ensure!(
                is_text == values.is_text && array.len() == 1,
                "default_tensor must be one value of the values' type"
            );
            array.get(0).cast(dtype)
        }
        None if values.is_text => {
            List::of_texts(node, &[node.text("default_string")?.unwrap_or(DEFAULT_TEXT)])?
                .array
                .get(0)
        }
        None if dtype.is_float() => Scalar::from_f64(dtype, node.float("default_float", -0.0)?),
        None => Scalar::from_i64(dtype, node.int("default_int64", -1)?),
    };
    let found = look_up(b, x, &keys.array, &values.array, default)?;
    Ok(if values.is_text {
        Item::Text(Text { codes: found, is_open: false })
    } else {
        found.into()
    })
}

/// From `texts` to `numbers` if the input is strings, and otherwise back.
fn either_way(b: &mut Builder, node: &Node, texts: &List, numbers: &List) -> Result<Item> {
    match node.item(0) {
        Item::Text(_) => translate(b, node, texts, numbers),
        _ => translate(b, node, numbers, texts),
    }
}

fn map_categories(b: &mut Builder, node: &Node) -> Result<Item> {
    let numbers = List::of_numbers(Array::vector(node.required_ints("cats_int64s")?.to_vec()));
    either_way(b, node, &List::of_texts(node, &node.texts("cats_strings")?)?, &numbers)
}

fn encode_labels(b: &mut Builder, node: &Node) -> Result<Item> {
    // The first version numbers its classes.
    if let Some(classes) = List::named(node, "classes_strings")? {
        let positions = Array::vector((0..classes.array.len() as i64).collect());
        return either_way(b, node, &classes, &List::of_numbers(positions));
    }
    translate(b, node, &List::only(node, "keys")?, &List::only(node, "values")?)
}

fn one_hot(b: &mut Builder, node: &Node) -> Result<Value> {
    let categories = List::only(node, "cats")?;
    let (x, count) = (categories.input(node)?, categories.array.len());
    ensure!(
        FxHashSet::from_iter(categories.array.iter()).len() == count,
        "a category is listed twice"
    );
    let x = b.unsqueeze(x, b.rank(x))?;
    let mut is_hot = of(x).cast(DType::I64).eq(b.constant(categories.array)?);
    if b.dtype(x).is_float() {
        is_hot = is_hot & of(x).eq(x);
    }
    let is_hot = is_hot.build(b)?;
    if !node.flag("zeros", true)? {
        let is_listed = b.reduce(Reduction::Max, is_hot, &[b.rank(x) - 1], false)?;
        let axes = Vec::from_iter(0..b.rank(is_listed));
        let all = b
            .reduce(Reduction::Min, is_listed, &axes, false)
            .and_then(|all| known::truth(b, all))?;
        b.require(
            Condition::Equal(all, Dim::ONE),
            "a value is none of the categories that the model knows",
        )?;
    }
    b.cast(is_hot, DType::F32)
}
