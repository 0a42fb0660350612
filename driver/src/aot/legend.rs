//! The codes of a model's texts and the labels of its maps, as source code in C and in Rust.

use tensorkiln_ir::program::Signature;
use tensorkiln_ir::{Label, Meaning};

/// Each input and output that is more than plain numbers, with its kind and position.
fn meanings(signature: &Signature) -> Vec<(&'static str, usize, &Meaning)> {
    let Some(legend) = &signature.legend else { return Vec::new() };
    let sides = [
        ("input", &signature.inputs, &legend.inputs),
        ("output", &signature.outputs, &legend.outputs),
    ];
    let all = sides.into_iter().flat_map(|(kind, ports, meanings)| {
        let ports = ports.iter().enumerate();
        ports.filter_map(move |(position, (name, _))| Some((kind, position, meanings.get(name)?)))
    });
    all.collect()
}

/// The vocabulary, if any port is text, and which ports are.
fn texts(signature: &Signature) -> Option<(&[String], String)> {
    let ports = meanings(signature).into_iter().filter(|(.., meaning)| meaning.is_text);
    let ports = Vec::from_iter(ports.map(|(kind, position, _)| format!("{kind} {position}")));
    let texts = signature.legend.as_ref()?.vocabulary.texts();
    (!ports.is_empty()).then(|| (texts, ports.join(", ")))
}

fn labels(signature: &Signature) -> impl Iterator<Item = (&'static str, usize, &[Label])> {
    let all = meanings(signature).into_iter();
    all.filter_map(|(kind, position, meaning)| Some((kind, position, meaning.labels.as_deref()?)))
}

/// A C string of the UTF-8 of `text`. A question mark could start a trigraph.
fn c_string(text: &str) -> String {
    let byte = |byte: u8| match byte {
        b' '..=b'~' if !b"\"\\?".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{}\"", String::from_iter(text.bytes().map(byte)))
}

/// The header's definitions. Each list is a macro, so that a program pays only for those that it uses.
pub(super) fn in_c(name: &str, signature: &Signature) -> String {
    let (name, mut code) = (name.to_ascii_uppercase(), String::new());
    let list = |entries: Vec<String>| {
        let lines =
            entries.iter().enumerate().map(|(at, entry)| format!("  /* {at} */ {entry}, \\\n"));
        format!("{{ \\\n{}}}\n", String::from_iter(lines))
    };
    if let Some((texts, ports)) = texts(signature) {
        code += &format!(
            "\n/* These are text: {ports}. Each element is a position in this list, or -1 for\n \
             * any other text. NULL ends the list. */\n#define {name}_TEXT_COUNT {}\n#define {name}_TEXTS {}",
            texts.len(),
            list(texts.iter().map(|text| c_string(text)).chain(["NULL".to_owned()]).collect()),
        );
    }
    for (kind, position, labels) in labels(signature) {
        let label = |label: &Label| match label {
            Label::Integer(i64::MIN) => "INT64_MIN".to_owned(),
            Label::Integer(number) => format!("INT64_C({number})"),
            Label::Text(text) => c_string(text),
        };
        code += &format!(
            "\n/* What each position along the last axis of {kind} {position} stands for. */\n\
             #define {name}_{}_{position}_LABELS {}",
            kind.to_ascii_uppercase(),
            list(labels.iter().map(label).collect()),
        );
    }
    code
}

/// The same for a build script's interface.
pub(super) fn in_rust(signature: &Signature) -> String {
    let mut code = String::new();
    if let Some((texts, ports)) = texts(signature) {
        let mut sorted = Vec::from_iter(0..texts.len());
        sorted.sort_by_key(|&code| &texts[code]);
        code += &format!(
            "\n/// The text of each code. These are text: {ports}.\n\
             pub static TEXTS: &[&str] = &{texts:?};\n\n\
             /// The code of `text`, which is -1 if the model does not know it.\n\
             pub fn code(text: &str) -> i64 {{\n    static SORTED: &[usize] = &{sorted:?};\n    \
             SORTED.binary_search_by_key(&text, |&code| TEXTS[code]).map_or(-1, |at| SORTED[at] as i64)\n}}\n"
        );
    }
    for (kind, position, labels) in labels(signature) {
        let ty = if matches!(labels.first(), Some(Label::Text(_))) { "&str" } else { "i64" };
        code += &format!(
            "\n/// What each position along the last axis of {kind} {position} stands for.\n\
             pub static {}_{position}_LABELS: &[{ty}] = &[{}];\n",
            kind.to_ascii_uppercase(),
            Vec::from_iter(labels.iter().map(Label::to_string)).join(", "),
        );
    }
    code
}
