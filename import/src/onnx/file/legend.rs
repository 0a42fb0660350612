//! A model's vocabulary, and the keys of its inputs that are maps. Both follow from the file alone.

use rustc_hash::FxHashSet;
use tensorkiln_ir::limits::MAX_FOREST_WIDTH;
use tensorkiln_ir::{Label, Result, Vocabulary, bail, ensure};

use super::order::subgraphs;
use super::proto;

/// What an encoder gives for an unknown key, unless it names another text.
pub const DEFAULT_TEXT: &str = "_Unused";

/// Every text that a node can compare with or give. Classes come first, so that a label's code is
/// the position of its score.
pub fn vocabulary(graph: &proto::Graph, functions: &[proto::Function]) -> Vocabulary {
    let mut nodes =
        Vec::from_iter(graph.nodes.iter().chain(functions.iter().flat_map(|it| &it.nodes)));
    let (mut tensors, mut seen) = (Vec::from_iter(&graph.initializers), 0);
    while let Some(&node) = nodes.get(seen) {
        for graph in subgraphs(node) {
            nodes.extend(&graph.nodes);
            tensors.extend(&graph.initializers);
        }
        tensors.extend(node.attributes.iter().filter_map(|it| it.tensor.as_deref()));
        seen += 1;
    }
    let attributes = nodes.iter().flat_map(|node| &node.attributes);
    let mut listed = Vec::from_iter(attributes.filter(|it| it.name.contains("_string")));
    listed.sort_by_key(|attribute| !attribute.name.starts_with("classlabels"));
    let listed =
        listed.iter().flat_map(|it| it.texts().map(|text| &text[..]).chain(it.text.as_deref()));
    let stored = tensors.iter().flat_map(|tensor| tensor.string_data.iter().map(Vec::as_slice));
    let mut vocabulary = Vocabulary::default();
    // Whoever reads one that is not UTF-8 refuses it.
    listed.chain(stored).flat_map(str::from_utf8).for_each(|text| vocabulary.add(text));
    let is_encoder =
        |node: &&proto::Node| ["LabelEncoder", "CategoryMapper"].contains(&&*node.op_type);
    if nodes.iter().any(is_encoder) {
        vocabulary.add(DEFAULT_TEXT);
    }
    vocabulary
}

/// The keys that a `DictVectorizer` or a `CastMap` looks for. A dense `CastMap` takes any.
pub fn keys(node: &proto::Node) -> Result<Option<Vec<Label>>> {
    let attribute = |name: &str| node.attributes.iter().find(|attribute| attribute.name == name);
    if node.op_type == "CastMap" {
        if attribute("map_form").and_then(|it| it.text.as_deref()) != Some(b"SPARSE") {
            return Ok(None);
        }
        let count = attribute("max_map").and_then(|it| it.int).unwrap_or(1);
        ensure!((1..=MAX_FOREST_WIDTH as i64).contains(&count), "max_map cannot be {count}");
        return Ok(Some((0..count).map(Label::Integer).collect()));
    }
    let integers = attribute("int64_vocabulary").into_iter().flat_map(|it| it.ints().iter());
    let texts = attribute("string_vocabulary").into_iter().flat_map(|it| it.texts());
    let texts = texts.map(|text| Label::Text(String::from_utf8_lossy(text).into()));
    Ok(Some(integers.map(Label::Integer).chain(texts).collect()))
}

/// The [`keys`] of all nodes that read the map called `name`, each once.
pub fn keys_of_input(graph: &proto::Graph, name: &str) -> Result<Option<Vec<Label>>> {
    let readers = graph.nodes.iter().filter(|node| {
        ["DictVectorizer", "CastMap"].contains(&&*node.op_type)
            && node.inputs.iter().any(|it| it == name)
    });
    let lists = readers.map(keys).collect::<Result<Vec<_>>>()?;
    if lists.is_empty() {
        bail!(Unsupported, "maps are supported only as the input of a DictVectorizer or a CastMap");
    }
    let mut seen = FxHashSet::default();
    let lists = lists.into_iter().collect::<Option<Vec<_>>>();
    Ok(lists
        .map(|lists| lists.into_iter().flatten().filter(|key| seen.insert(key.clone())).collect()))
}
