//! Conversations, rendered by the model's Jinja template.

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value, context};
use tensorkiln_ir::bail;

use super::vocabulary::Vocabulary;
use crate::{Error, Result};

/// The steps that a template may take. It comes with the model, so it might never end.
const FUEL: u64 = 50_000_000;

/// One turn of a conversation.
///
/// ```
/// use tensorkiln::language::Message;
///
/// let conversation = [Message::system("Answer briefly."), Message::user("What is a kiln?")];
/// assert_eq!(conversation[1], Message::new("user", "What is a kiln?"));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    role: String,
    content: String,
}

impl Message {
    /// A turn with any role that the model's template knows.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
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
}

pub(super) fn encode(vocabulary: &Vocabulary, messages: &[Message]) -> Result<Vec<u32>> {
    let Some(template) = &vocabulary.template else {
        bail!("the model has no chat template: give it a plain prompt");
    };
    // A special token's name in a message is cut in two by a character that the text lacks. The
    // pieces are encoded apart, so that a message cannot end its own turn.
    let is_unused = |mark: &char| messages.iter().all(|message| !message.content.contains(*mark));
    let Some(cut) = ('\u{10000}'..=char::MAX).rev().find(is_unused) else {
        bail!("the messages hold every character that could mark a place in them");
    };
    let added = vocabulary.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
    let turn = |Message { role, content }: &Message| {
        let mut content = content.clone();
        for name in added.values().filter(|token| token.special).map(|token| &token.content) {
            let (first, rest) = name.split_at(name.ceil_char_boundary(1));
            if content.contains(name) {
                content = content.replace(name, &format!("{first}{cut}{rest}"));
            }
        }
        context!(role => role.clone(), content => content)
    };
    let variables = context!(
        messages => messages.iter().map(turn).collect::<Vec<_>>(),
        add_generation_prompt => true,
        bos_token => vocabulary.bos.clone(),
        eos_token => vocabulary.eos.clone(),
    );
    let text = render(template, variables).map_err(|e| Error::new(e).at("the chat template"))?;
    let pieces = text.split(cut).map(|piece| vocabulary.encode(piece));
    Ok(pieces.collect::<Result<Vec<_>>>()?.concat())
}

/// With the settings and the functions that Hugging Face's templates are written for.
fn render(template: &str, variables: Value) -> Result<String, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_fuel(Some(FUEL));
    environment.add_function("raise_exception", |message: String| -> Result<Value, _> {
        Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.render_str(template, variables)
}
