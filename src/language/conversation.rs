//! One context of a model: its tokens, their keys and values, and the logits that follow them.

use std::fmt;
use std::sync::Arc;

use tensorkiln_ir::ensure;

use super::engine::{Cache, Record};
use super::{Sampling, Shared, Tokens};
use crate::Result;

/// A context of its own for a [`LanguageModel`](super::LanguageModel), whose weights and code it
/// shares and keeps alive. Conversations of one model can run at once, on any threads.
///
/// ```no_run
/// let model = tensorkiln::language::LanguageModel::open("model.gguf")?;
/// let mut first = model.conversation()?;
/// first.feed(&model.encode("The capital of")?)?;
/// let mut second = first.fork()?;
/// first.feed(&model.encode_part(" France is")?)?;
/// second.feed(&model.encode_part(" Peru is")?)?;
/// assert_ne!(first.logits(), second.logits());
/// # Ok::<(), tensorkiln::Error>(())
/// ```
pub struct Conversation {
    pub(super) model: Arc<Shared>,
    cache: Cache,
    tokens: Vec<u32>,
    logits: Vec<f32>,
}

impl Conversation {
    pub(super) fn new(model: Arc<Shared>) -> Result<Self> {
        let cache = model.engine.empty_cache()?;
        Ok(Self { model, cache, tokens: Vec::new(), logits: Vec::new() })
    }

    /// Makes `prompt` the context, and gives the tokens that follow it.
    ///
    /// What the prompt shares with the start of the context so far is not computed again, so each
    /// turn of a chat costs only its new tokens.
    pub fn generate(&mut self, prompt: &[u32], sampling: &Sampling) -> Result<Tokens<'_>> {
        Tokens::start(self, prompt, sampling)
    }

    /// Appends `tokens` to the context. If that fails or is cancelled, nothing changes.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        self.feed_recording(tokens, None)
    }

    pub(crate) fn feed_recording(
        &mut self,
        tokens: &[u32],
        record: Option<&mut Record>,
    ) -> Result<()> {
        let engine = &self.model.engine;
        let logits = engine.run(&mut self.cache, self.tokens.len(), tokens, record)?;
        self.tokens.extend(tokens);
        if engine.all_logits {
            self.logits.extend(logits);
        } else if !tokens.is_empty() {
            self.logits = logits;
        }
        Ok(())
    }

    /// The tokens of the context. A generated token joins it when the next one is asked for.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The logits that follow the last token, or with
    /// [`all_logits`](super::LanguageOptions::all_logits) one row after another for each token.
    /// Empty while the context is, and after `generate` has failed in its prompt.
    pub fn logits(&self) -> &[f32] {
        &self.logits
    }

    pub(super) fn last_logits(&self) -> &[f32] {
        &self.logits[self.logits.len().saturating_sub(self.model.engine.vocabulary)..]
    }

    /// A copy that goes its own way.
    pub fn fork(&self) -> Result<Self> {
        Ok(Self {
            model: self.model.clone(),
            cache: self.model.engine.copy_cache(&self.cache, self.tokens.len())?,
            tokens: self.tokens.clone(),
            logits: self.logits.clone(),
        })
    }

    /// Goes back to when the context had `length` tokens. It costs what feeding one token does.
    pub fn rewind(&mut self, length: usize) -> Result<()> {
        let (engine, count) = (&self.model.engine, self.tokens.len());
        ensure!(length <= count, "cannot rewind to {length} tokens: the context has {count}");
        let is_known = engine.all_logits || (length == count && !self.logits.is_empty());
        if length == 0 || is_known {
            self.truncate(length);
            return Ok(());
        }
        // The last token's keys and values are written again, with the same bits.
        let last = &self.tokens[length - 1..length];
        self.logits = engine.run(&mut self.cache, length - 1, last, None)?;
        self.tokens.truncate(length);
        Ok(())
    }

    /// Empties the context.
    pub fn reset(&mut self) {
        self.truncate(0);
    }

    /// Forgets all but the first `length` tokens, and the logits that followed the others.
    fn truncate(&mut self, length: usize) {
        let engine = &self.model.engine;
        if length < self.tokens.len() {
            self.tokens.truncate(length);
            self.logits.truncate(if engine.all_logits { length * engine.vocabulary } else { 0 });
        }
    }

    /// Makes `prompt` the context, by the least work.
    pub(super) fn replace(&mut self, prompt: &[u32]) -> Result<()> {
        self.model.engine.check_fit(0, prompt)?;
        let shared = prompt.iter().zip(&self.tokens).take_while(|(new, old)| new == old).count();
        if shared == prompt.len() {
            self.rewind(shared)?;
        }
        self.truncate(shared);
        self.feed(&prompt[shared..])
    }
}

impl fmt::Debug for Conversation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conversation").field("tokens", &self.tokens.len()).finish_non_exhaustive()
    }
}
