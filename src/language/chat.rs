//! Conversations, rendered by the model's Jinja template.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};
use tensorkiln_ir::{bail, ensure};

use super::template::render;
use super::vocabulary::Vocabulary;
use crate::{Error, Result};

/// One turn of a conversation.
///
/// ```
/// use tensorkiln::language::Message;
///
/// let conversation = [Message::system("Answer briefly."), Message::user("What is a kiln?")];
/// assert_eq!(conversation[1], Message::new("user", "What is a kiln?"));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message(Map<String, Value>);

fn parse(json: &str, what: impl std::fmt::Display) -> Result<Value> {
    let parsed = serde_json::from_str(json.trim_start_matches('\u{feff}'));
    parsed.map_err(|cause| Error::new(format!("{what} must be JSON: {cause}")))
}

impl Message {
    /// A turn with any role that the model's template knows.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        let fields = [("role", role.into()), ("content", content.into())];
        Self(fields.into_iter().map(|(name, text)| (name.to_owned(), text.into())).collect())
    }

    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// What the model said.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// What a tool gave back.
    pub fn tool(content: impl Into<String>) -> Self {
        Self::new("tool", content)
    }

    /// Sets a field that the template reads, such as `tool_calls` or `tool_call_id`, from JSON.
    ///
    /// ```
    /// let calls = r#"[{"type": "function", "function": {"name": "now", "arguments": {}}}]"#;
    /// let turn = tensorkiln::language::Message::assistant("").field("tool_calls", calls)?;
    /// # Ok::<(), tensorkiln::Error>(())
    /// ```
    pub fn field(mut self, name: &str, json: &str) -> Result<Self> {
        self.0.insert(name.to_owned(), parse(json, format_args!("the field {name}"))?);
        Ok(self)
    }
}

/// What a chat template gets besides the messages.
///
/// ```
/// use tensorkiln::language::ChatOptions;
///
/// let tools = r#"[{"type": "function", "function": {"name": "now", "parameters": {}}}]"#;
/// let options = ChatOptions::new().tools(tools)?.variable("enable_thinking", "false")?;
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct ChatOptions {
    variables: Map<String, Value>,
    continues: bool,
}

impl ChatOptions {
    /// No tools and no variables, and the model starts a new answer.
    pub fn new() -> Self {
        Self::default()
    }

    /// Offers the model these tools: a JSON list, as OpenAI's API and transformers take it.
    pub fn tools(self, json: &str) -> Result<Self> {
        self.variable("tools", json)
    }

    /// Gives the template a variable, from JSON.
    pub fn variable(mut self, name: &str, json: &str) -> Result<Self> {
        let value = parse(json, format_args!("the value of {name}"))?;
        ensure!(name != "messages", "the messages cannot be given as a variable");
        ensure!(name != "tools" || value.is_array(), "the tools must be a JSON list");
        self.variables.insert(name.to_owned(), value);
        Ok(self)
    }

    /// Whether the last message is left open, so that the model goes on with it.
    pub fn continue_last_message(self, continues: bool) -> Self {
        Self { continues, ..self }
    }
}

pub(super) fn encode(
    vocabulary: &Vocabulary,
    messages: &[Message],
    options: &ChatOptions,
) -> Result<Vec<u32>> {
    let template = template(vocabulary, options)?;
    let mut given = Map::from_iter([
        ("messages".to_owned(), messages.iter().map(|it| Value::from(it.0.clone())).collect()),
        ("add_generation_prompt".to_owned(), (!options.continues).into()),
        ("tools".to_owned(), Value::Null),
        ("documents".to_owned(), Value::Null),
    ]);
    given.extend(options.variables.clone());
    let mut given = Value::from(given);
    let [cut, end] = unused_characters(&format!("{given}{template}"))?;
    if options.continues {
        let last = given["messages"].as_array_mut().and_then(|all| all.last_mut());
        let Some(Value::String(text)) = last.map(|last| &mut last["content"]) else {
            bail!("there is no last message with a text to continue");
        };
        // The space shows whether the template trims the message.
        text.extend([end, ' ']);
    }
    let named = vocabulary.named.iter().map(|(name, text)| (name.clone(), text.as_str().into()));
    let mut variables = BTreeMap::from_iter(named);
    for (name, value) in given.as_object().into_iter().flatten() {
        variables.insert(name.clone(), to_jinja(value, &|text| plain(vocabulary, text, cut))?);
    }
    let whole = render(template, variables, cut);
    let whole = whole.map_err(|cause| Error::new(cause).at("the chat template"))?;
    let text = match whole.rsplit_once(end) {
        Some((open, rest)) if rest.starts_with(' ') => open,
        Some((open, _)) => open.trim_end(),
        None if options.continues => bail!("the chat template leaves out the message to continue"),
        None => &whole,
    };
    let ids = vocabulary.encode_cut(&text.replace(end, ""), cut)?;
    Ok(if vocabulary.prefixes_chats { vocabulary.with_prefix(ids) } else { ids })
}

fn template<'a>(vocabulary: &'a Vocabulary, options: &ChatOptions) -> Result<&'a str> {
    let has_tools = options.variables.get("tools").is_some_and(|it| it.get(0).is_some());
    let for_tools = vocabulary.tool_template.as_ref().filter(|_| has_tools);
    let Some(template) = for_tools.or(vocabulary.template.as_ref()) else {
        bail!("the model has no chat template: give it a plain prompt");
    };
    ensure!(template.contains('{'), "the chat template {template:?} is not a Jinja template");
    ensure!(!has_tools || template.contains("tools"), "the model's chat template takes no tools");
    Ok(template)
}

/// Two characters that `text` lacks, to mark places in it.
fn unused_characters(text: &str) -> Result<[char; 2]> {
    const FIRST: char = '\u{10000}';
    let used = BTreeSet::from_iter(text.chars().filter(|&letter| letter >= FIRST));
    let mut unused = (FIRST..=char::MAX).rev().filter(|mark| !used.contains(mark));
    match (unused.next(), unused.next()) {
        (Some(first), Some(second)) => Ok([first, second]),
        _ => bail!("the messages hold every character that could mark a place in them"),
    }
}

/// `text` with each special token's name in it cut in two, so that a message cannot end its turn.
fn plain(vocabulary: &Vocabulary, text: &str, cut: char) -> Result<String> {
    let added = vocabulary.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
    let mut text = text.to_owned();
    for name in added.values().filter(|token| token.special).map(|token| &token.content) {
        let (first, rest) = name.split_at(name.ceil_char_boundary(1));
        // Again, since two uses of a name may overlap.
        while !name.is_empty() && text.contains(name) {
            ensure!(!rest.is_empty(), "a message holds {name:?}, which is a special token");
            text = text.replace(name, &format!("{first}{cut}{rest}"));
        }
    }
    Ok(text)
}

/// `value` for a template, with `change` applied to each of its texts and keys.
fn to_jinja(value: &Value, change: &dyn Fn(&str) -> Result<String>) -> Result<minijinja::Value> {
    Ok(match value {
        Value::Null => ().into(),
        Value::Bool(flag) => (*flag).into(),
        Value::Number(number) => match number.as_i128() {
            Some(whole) => whole.into(),
            None => number.as_f64().unwrap_or(f64::NAN).into(),
        },
        Value::String(text) => change(text)?.into(),
        Value::Array(items) => {
            items.iter().map(|it| to_jinja(it, change)).collect::<Result<Vec<_>>>()?.into()
        }
        Value::Object(fields) => {
            let pairs = fields.iter().map(|(key, it)| Ok((change(key)?, to_jinja(it, change)?)));
            minijinja::Value::from_pairs(pairs.collect::<Result<Vec<_>>>()?)
        }
    })
}
