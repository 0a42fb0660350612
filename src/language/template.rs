//! Jinja as transformers sets it up, which is what chat templates are written for.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Rest, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};

/// The steps that a template may take. It comes with the model, so it might never end.
const FUEL: u64 = 50_000_000;
/// Limits on `tojson`, for the same reason.
const MAX_DEPTH: usize = 64;
const MAX_INDENT: usize = 64;

fn failure(message: impl Display) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// `cut` is a character in the variables that must come out as it is.
pub(super) fn render(
    template: &str,
    variables: BTreeMap<String, Value>,
    cut: char,
) -> Result<String, Error> {
    let source = without_generation_tags(&template.replace("\r\n", "\n").replace('\r', "\n"));
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(method);
    environment.set_fuel(Some(FUEL));
    environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
    });
    environment.add_filter("tojson", move |value: &Value, rest: Rest<Value>, keywords: Kwargs| {
        let mut json = Json::new(&rest, &keywords, cut)?;
        json.write(value, 0).map(|()| json.text)
    });
    // MiniJinja answers these otherwise than Python for none, strings and maps.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Map, Seq, String, Undefined};
        matches!(value.kind(), Map | Seq | String | Undefined)
    });
    environment.render_str(&source, variables)
}

/// `{% generation %}` marks the answers for training. All that is left of it here is a scope.
fn without_generation_tags(template: &str) -> String {
    let is_padding = |letter: char| letter.is_whitespace() || "+-".contains(letter);
    let pieces = template.split("{%").enumerate().map(|(position, piece)| {
        match piece.split_once("%}").map(|(tag, _)| tag.trim_matches(is_padding)) {
            Some("generation" | "endgeneration") if position > 0 => {
                piece.replacen("generation", "with", 1)
            }
            _ => piece.to_owned(),
        }
    });
    pieces.collect::<Vec<_>>().join("{%")
}

/// Python's methods.
fn method(
    state: &mut State,
    value: &Value,
    name: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    let parts = |parts: Vec<&str>| Value::from(Vec::from_iter(parts.into_iter().map(Value::from)));
    let first = arguments.first().and_then(Value::as_str);
    Ok(match (name, value.as_str().zip(first)) {
        ("removeprefix", Some((text, part))) => text.strip_prefix(part).unwrap_or(text).into(),
        ("removesuffix", Some((text, part))) => text.strip_suffix(part).unwrap_or(text).into(),
        ("partition", Some((text, mark))) => {
            parts(text.split_once(mark).map_or(vec![text, "", ""], |(a, b)| vec![a, mark, b]))
        }
        ("rpartition", Some((text, mark))) => {
            parts(text.rsplit_once(mark).map_or(vec!["", "", text], |(a, b)| vec![a, mark, b]))
        }
        ("rsplit", Some((text, mark))) => {
            let most = arguments.get(1).and_then(Value::as_usize).unwrap_or(usize::MAX);
            let mut pieces = Vec::from_iter(text.rsplitn(most.saturating_add(1), mark));
            pieces.reverse();
            parts(pieces)
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments)?,
    })
}

/// Python's `json.dumps`. MiniJinja's own filter escapes for HTML, and spaces otherwise.
struct Json {
    text: String,
    ensure_ascii: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
    sort_keys: bool,
    cut: char,
}

impl Json {
    fn new(positional: &[Value], keywords: &Kwargs, cut: char) -> Result<Self, Error> {
        let argument = |position: usize, name| -> Result<Option<Value>, Error> {
            let value = keywords.get::<Option<Value>>(name)?.or(positional.get(position).cloned());
            Ok(value.filter(|value| !value.is_none()))
        };
        let indent = argument(1, "indent")?.map(|indent| match indent.as_str() {
            Some(text) => text.to_owned(),
            None => " ".repeat(indent.as_usize().unwrap_or(0).min(MAX_INDENT)),
        });
        let separators = argument(2, "separators")?;
        let separator = |position, usual: &str| match &separators {
            Some(pair) => pair.get_item_by_index(position).map(|text| text.to_string()),
            None => Ok(usual.to_owned()),
        };
        let json = Self {
            text: String::new(),
            ensure_ascii: argument(0, "ensure_ascii")?.is_some_and(|it| it.is_true()),
            comma: separator(0, if indent.is_some() { "," } else { ", " })?,
            colon: separator(1, ": ")?,
            sort_keys: argument(3, "sort_keys")?.is_some_and(|it| it.is_true()),
            indent,
            cut,
        };
        keywords.assert_all_used().map(|()| json)
    }

    fn write(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            _ if depth > MAX_DEPTH => return Err(failure("the value nests too deeply for JSON")),
            ValueKind::None => self.text += "null",
            ValueKind::Bool => self.text += &value.is_true().to_string(),
            ValueKind::Number => self.text += &value.to_string(),
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.items(value, depth)?,
            kind => return Err(failure(format_args!("a value that is {kind} has no JSON form"))),
        }
        Ok(())
    }

    fn items(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items = Vec::from_iter(value.try_iter()?);
        if is_map && self.sort_keys {
            items.sort();
        }
        self.text.push(if is_map { '{' } else { '[' });
        for (position, item) in items.iter().enumerate() {
            if position > 0 {
                self.text += &self.comma;
            }
            self.new_line(depth + 1);
            if is_map {
                self.string(&item.to_string());
                self.text += &self.colon;
                self.write(&value.get_item(item)?, depth + 1)?;
            } else {
                self.write(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        self.text.extend(self.indent.iter().map(|indent| format!("\n{}", indent.repeat(depth))));
    }

    fn string(&mut self, text: &str) {
        for letter in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && letter > '~' && letter != self.cut {
                for unit in letter.encode_utf16(&mut [0; 2]) {
                    let _ = write!(self.text, "\\u{unit:04x}");
                }
            } else {
                self.text.push(letter);
            }
        }
    }
}
