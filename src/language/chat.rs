//! Conversations, rendered by the model's Jinja template.

use minijinja::{Value, context};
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
    ensure!(template.contains('{'), "the chat template {template:?} is not a Jinja template");
    // A special token's name in a message is cut in two by a character that the text lacks, so
    // that a message cannot end its own turn.
    let texts = || messages.iter().flat_map(|it| [&it.role, &it.content]).chain([template]);
    let is_unused = |mark: &char| texts().all(|text| !text.contains(*mark));
    let Some(cut) = ('\u{10000}'..=char::MAX).rev().find(is_unused) else {
        bail!("the messages hold every character that could mark a place in them");
    };
    let added = vocabulary.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
    let plain = |text: &str| -> Result<String> {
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
    };
    let turn =
        |it: &Message| Ok(context!(role => plain(&it.role)?, content => plain(&it.content)?));
    let named = vocabulary.named.iter().map(|(name, text)| (name.clone(), Value::from(&**text)));
    let given = [
        ("messages", Value::from(messages.iter().map(turn).collect::<Result<Vec<_>>>()?)),
        ("add_generation_prompt", true.into()),
        ("tools", ().into()),
        ("documents", ().into()),
    ];
    let variables = named.chain(given.map(|(name, value)| (name.to_owned(), value)));
    let text = render(template, variables.collect(), cut);
    let ids =
        vocabulary.encode_cut(&text.map_err(|e| Error::new(e).at("the chat template"))?, cut)?;
    Ok(if vocabulary.prefixes_chats { vocabulary.with_prefix(ids) } else { ids })
}
