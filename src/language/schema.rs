//! Holds an answer to a JSON schema. llguidance says which tokens may come next.

use std::fmt::Display;
use std::sync::{Arc, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};
use tensorkiln_ir::bail;

use super::vocabulary::Vocabulary;
use crate::{Error, Result};

/// llguidance goes on for many lines, with its parser's state.
fn failure(cause: impl Display) -> Error {
    Error::new(format!("{cause:#}").lines().next().unwrap_or_default()).at("the JSON schema")
}

/// A schema that is known to be enforceable.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Schema(Arc<Value>);

impl Schema {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let parsed = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(failure)?;
        let mut keys = match parsed {
            Value::Object(keys) => keys,
            Value::Bool(true) => serde_json::Map::new(),
            other => bail!("the JSON schema must be an object, not {other}"),
        };
        // With free white space, a small model may write nothing else.
        let spacing = json!({ "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?" });
        keys.insert("x-guidance".to_owned(), spacing);
        let schema = Self(Arc::new(keys.into()));
        schema.matcher(&factory(&ApproximateTokEnv::single_byte_env())?)?;
        Ok(schema)
    }

    fn matcher(&self, factory: &ParserFactory) -> Result<Matcher> {
        let grammar = TopLevelGrammar::from_json_schema(Value::clone(&self.0));
        Ok(Matcher::new(Ok(factory.create_parser(grammar).map_err(failure)?)))
    }
}

fn factory(tokens: &TokEnv) -> Result<ParserFactory> {
    let mut factory = ParserFactory::new_simple(tokens).map_err(failure)?;
    factory.quiet();
    Ok(factory)
}

/// Turns schemas into constraints on one model's tokens. Its tables are made at the first use.
#[derive(Default)]
pub(super) struct Compiler(OnceLock<Result<ParserFactory>>);

impl Compiler {
    /// `size` is the length of a row of logits.
    pub(super) fn compile(
        &self,
        schema: &Schema,
        vocabulary: &Vocabulary,
        size: usize,
    ) -> Result<Constraint> {
        let factory = self.0.get_or_init(|| {
            // A token without bytes is never allowed. Stop tokens vary from answer to answer, so
            // llguidance gets an end token of its own, past the model's.
            let text = |id| vocabulary.bytes(id).filter(|_| !vocabulary.is_special(id));
            let words = (0..size as u32).map(|id| {
                text(id)
                    .filter(|it| !it.contains(&TokTrie::SPECIAL_TOKEN_MARKER))
                    .unwrap_or_default()
            });
            let end = [&[TokTrie::SPECIAL_TOKEN_MARKER], &b"<end>"[..]].concat();
            let words = Vec::from_iter(words.chain([end]));
            let trie = TokTrie::from(&TokRxInfo::new(size as u32 + 1, size as u32), &words);
            factory(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))
        });
        schema.matcher(factory.as_ref().map_err(Error::clone)?).map(Constraint)
    }
}

/// How far one answer has come in its schema.
pub(super) struct Constraint(Matcher);

impl Constraint {
    /// Forbids the tokens that cannot come next. `stops` can, if the JSON is whole.
    pub(super) fn mask(&mut self, logits: &mut [f32], stops: &[u32]) -> Result<()> {
        let is_whole = self.0.is_accepting().map_err(failure)?;
        let mut allowed = self.0.compute_mask_or_eos().map_err(failure)?;
        let known = stops.iter().filter(|&&id| (id as usize) < logits.len());
        known.for_each(|&id| allowed.set(id as usize, is_whole));
        for (logit, _) in logits.iter_mut().zip(0..).filter(|&(_, id)| !allowed.is_allowed(id)) {
            *logit = f32::NEG_INFINITY;
        }
        Ok(())
    }

    /// Takes the next token, and says whether nothing can follow it.
    pub(super) fn accept(&mut self, id: u32) -> Result<bool> {
        self.0.consume_token(id).map_err(failure)?;
        Ok(self.0.is_stopped())
    }
}
