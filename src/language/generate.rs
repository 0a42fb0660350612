//! The iterator of generated tokens, and their text.

use std::fmt;
use std::iter::FusedIterator;

use tensorkiln_ir::ensure;

use super::Sampling;
use super::engine::Engine;
use super::rules::Rules;
use super::sampling::Sampler;
use super::vocabulary::Vocabulary;
use crate::Result;

/// One generated token.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// Its number in the vocabulary.
    pub id: u32,
    /// The text that it adds. It is empty for a stop token or a special one, and for the first
    /// bytes of a character, which comes whole with the token that completes it.
    pub text: String,
}

/// Why generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum End {
    /// The last token is a stop token.
    StopToken,
    /// [`Sampling::max_tokens`] was reached.
    MaxTokens,
    /// The context has no room for the last token.
    ContextFull,
}

/// The tokens that follow a prompt, each computed when it is asked for. An error ends them, and so
/// does a cancel, if they are asked for in a [`CancelToken::scope`](crate::CancelToken::scope).
///
/// ```no_run
/// use tensorkiln::language::{End, LanguageModel, Sampling};
///
/// let mut model = LanguageModel::open("model.gguf")?;
/// let mut tokens = model.generate(&model.encode("Once upon a time")?, &Sampling::new())?;
/// let story: String = tokens.by_ref().map(|token| Ok(token?.text)).collect::<tensorkiln::Result<_>>()?;
/// let is_whole = tokens.end() == Some(End::StopToken);
/// # Ok::<(), tensorkiln::Error>(())
/// ```
pub struct Tokens<'a> {
    engine: &'a mut Engine,
    vocabulary: &'a Vocabulary,
    sampler: Sampler,
    rules: Rules,
    stops: Vec<u32>,
    prompt_length: usize,
    left: usize,
    /// The prompt, and the tokens so far.
    ids: Vec<u32>,
    /// The tokens whose text has been given, and the first of those that the next text may depend on.
    shown: usize,
    lead_in: usize,
    end: Option<End>,
    failed: bool,
}

impl<'a> Tokens<'a> {
    pub(super) fn start(
        engine: &'a mut Engine,
        vocabulary: &'a Vocabulary,
        prompt: &[u32],
        sampling: &Sampling,
    ) -> Result<Self> {
        let sampler = Sampler::new(sampling)?;
        let mut rules = vocabulary.rules.clone()?;
        let penalty = sampling.repetition_penalty.or(rules.repetition_penalty).unwrap_or(1.0);
        let usable = penalty > 0.0 && penalty.is_finite();
        ensure!(usable, "the repetition penalty must be finite and above 0, not {penalty}");
        rules.repetition_penalty = Some(penalty).filter(|&penalty| penalty != 1.0);
        ensure!(!prompt.is_empty(), "the prompt has no tokens");
        // The last token is always fed, since its logits are needed.
        let shared = prompt[..prompt.len() - 1].iter().zip(&engine.history);
        let shared = shared.take_while(|(new, old)| new == old).count();
        engine.truncate(shared);
        engine.feed(&prompt[shared..]).map_err(|error| error.at("the prompt"))?;
        Ok(Self {
            engine,
            vocabulary,
            sampler,
            rules,
            prompt_length: prompt.len(),
            stops: [&vocabulary.stops[..], &sampling.stops].concat(),
            left: sampling.max_tokens,
            ids: prompt.to_vec(),
            shown: prompt.len(),
            lead_in: 0,
            end: (sampling.max_tokens == 0).then_some(End::MaxTokens),
            failed: false,
        })
    }

    /// Why there are no more tokens, once the last has been given.
    pub fn end(&self) -> Option<End> {
        self.end
    }

    fn step(&mut self) -> Result<Token> {
        self.engine.feed(&self.ids[self.engine.history.len()..])?;
        let (logits, generated) = (self.engine.last_logits(), self.ids.len() - self.prompt_length);
        let id = match self.rules == Rules::default() {
            true => self.sampler.choose(logits),
            false => {
                self.sampler.choose(&self.rules.apply(logits, &self.ids, generated, &self.stops))
            }
        }?;
        self.left -= 1;
        if self.stops.contains(&id) {
            self.end = Some(End::StopToken);
        } else {
            self.ids.push(id);
            if self.left == 0 {
                self.end = Some(End::MaxTokens);
            } else if self.ids.len() > self.engine.context {
                self.end = Some(End::ContextFull);
            }
        }
        Ok(Token { id, text: self.new_text()? })
    }

    /// Decoded with the tokens before it, since a tokenizer may drop the space that starts a text.
    fn new_text(&mut self) -> Result<String> {
        let all = self.vocabulary.decode(&self.ids[self.lead_in..])?;
        if all.ends_with(char::REPLACEMENT_CHARACTER) && self.end.is_none() {
            return Ok(String::new());
        }
        let text =
            match all.strip_prefix(&self.vocabulary.decode(&self.ids[self.lead_in..self.shown])?) {
                Some(text) => text.to_owned(),
                None => self.vocabulary.decode(&self.ids[self.shown..])?,
            };
        if !text.is_empty() {
            (self.lead_in, self.shown) = (self.shown, self.ids.len());
        }
        Ok(text)
    }
}

impl Iterator for Tokens<'_> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Self::Item> {
        (self.end.is_none() && !self.failed)
            .then(|| self.step().inspect_err(|_| self.failed = true))
    }
}

impl FusedIterator for Tokens<'_> {}

impl fmt::Debug for Tokens<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokens").field("end", &self.end).finish_non_exhaustive()
    }
}
