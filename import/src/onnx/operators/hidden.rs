//! Empty tensors as the body of a loop sees them.
//!
//! A body that indexes an empty tensor cannot be typed, though it may never run. With a late size
//! for each empty axis it can, and what does not fit is a fault of the pass that meets it.

use rustc_hash::FxHashMap;
use tensorkiln_ir::Result;
use tensorkiln_ops::{Builder, known};

use crate::onnx::convert::Converter;
use crate::onnx::convert::node::Item;
use crate::onnx::file::{order, proto};

fn empty_axes(b: &Builder, item: &Item) -> Vec<usize> {
    let shape = item.tensor().map(|x| b.shape(x)).unwrap_or_default();
    (0..shape.len()).filter(|&axis| shape[axis].is_at_most(0)).collect()
}

fn hidden(b: &mut Builder, item: Item) -> Result<Item> {
    empty_axes(b, &item).into_iter().try_fold(item, |item, axis| {
        known::with_late_size(b, item.tensor()?, axis).map(Item::Tensor)
    })
}

/// The empty tensors that a node or its graphs read.
pub fn empty_tensors<'m>(
    converter: &Converter,
    b: &Builder,
    node: &'m proto::Node,
) -> Vec<(&'m str, Item)> {
    let read = order::reads(node).into_iter();
    let read = read.filter_map(|name| Some((name, converter.item(name).ok()?)));
    read.filter(|(_, item)| !empty_axes(b, item).is_empty()).collect()
}

/// Runs `convert` on `inputs`, with the empty axes hidden in those and in all that `node` reads.
pub fn hiding_empty_axes<'m, T>(
    converter: &mut Converter<'m>,
    b: &mut Builder,
    node: &'m proto::Node,
    inputs: Vec<Item>,
    convert: impl FnOnce(&mut Converter<'m>, &mut Builder, Vec<Item>) -> Result<T>,
) -> Result<T> {
    let mut names = FxHashMap::default();
    for (name, item) in empty_tensors(converter, b, node) {
        names.insert(name, hidden(b, item)?);
    }
    let inputs = inputs.into_iter().map(|item| hidden(b, item)).collect::<Result<_>>()?;
    converter.with_names(names, |converter| convert(converter, b, inputs))
}
