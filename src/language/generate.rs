//! The iterator of generated tokens.

use std::fmt;
use std::iter::FusedIterator;

use tensorkiln_ir::ensure;

use super::rules::Rules;
use super::sampler::Sampler;
#[cfg(feature = "json-schema")]
use super::schema::Constraint;
use super::text::Text;
use super::{Conversation, Sampling};
use crate::Result;

/// One generated token.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// Its number in the vocabulary.
    pub id: u32,
    /// The text that it adds. It is empty for a stop token or a special one. The first bytes of a
    /// character, and text that may start a stop string, come with the token that settles them.
    pub text: String,
    /// Its own bytes, as [`token_bytes`](super::LanguageModel::token_bytes) gives them.
    pub bytes: Vec<u8>,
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
    /// The last token completes a [stop string](Sampling::stop_text).
    StopText,
    /// The last token completes the JSON that a schema asks for.
    JsonComplete,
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
    conversation: &'a mut Conversation,
    sampler: Sampler,
    rules: Rules,
    #[cfg(feature = "json-schema")]
    constraint: Option<Constraint>,
    stops: Vec<u32>,
    text: Text,
    prompt_length: usize,
    /// The prompt, and the tokens so far.
    ids: Vec<u32>,
    end: Option<End>,
    failed: bool,
}

impl<'a> Tokens<'a> {
    pub(super) fn start(
        conversation: &'a mut Conversation,
        prompt: &[u32],
        sampling: &Sampling,
    ) -> Result<Self> {
        let model = conversation.model.clone();
        let (engine, vocabulary) = (&model.engine, model.vocabulary()?);
        let rules = vocabulary.rules.clone()?.with(sampling)?;
        let (sampling, sampler) = (&rules.sampling, Sampler::new(&rules.sampling)?);
        engine.check_known(&sampling.stop_tokens).map_err(|error| error.at("a stop token"))?;
        let biased = Vec::from_iter(sampling.biases.iter().map(|&(id, _)| id));
        engine.check_known(&biased).map_err(|error| error.at("a bias"))?;
        ensure!(!sampling.stop_texts.iter().any(String::is_empty), "a stop string is empty");
        // A special token has no text, so a stop string that names one stands for the token.
        let named =
            sampling.stop_texts.iter().filter_map(|it| vocabulary.tokenizer.token_to_id(it));
        let named = Vec::from_iter(named.filter(|&id| vocabulary.is_special(id)));
        #[cfg(feature = "json-schema")]
        let constraint = (sampling.schema.as_ref())
            .map(|schema| model.schemas.compile(schema, vocabulary, engine.vocabulary))
            .transpose()?;
        ensure!(!prompt.is_empty(), "the prompt has no tokens");
        conversation.replace(prompt).map_err(|error| error.at("the prompt"))?;
        Ok(Self {
            conversation,
            sampler,
            #[cfg(feature = "json-schema")]
            constraint,
            stops: [&vocabulary.stops[..], &sampling.stop_tokens, &named].concat(),
            text: Text::new(prompt.len(), sampling.stop_texts.clone()),
            prompt_length: prompt.len(),
            ids: prompt.to_vec(),
            end: (sampling.max_tokens == Some(0)).then_some(End::MaxTokens),
            failed: false,
            rules,
        })
    }

    /// Why there are no more tokens, once the last has been given.
    pub fn end(&self) -> Option<End> {
        self.end
    }

    fn step(&mut self) -> Result<Token> {
        self.conversation.feed(&self.ids[self.conversation.tokens().len()..])?;
        let id = self.draw()?;
        self.end = self.take(id)?;
        let vocabulary = self.conversation.model.vocabulary()?;
        let (text, is_stopped) = self.text.next(vocabulary, &self.ids, self.end.is_some())?;
        if is_stopped {
            self.end = Some(End::StopText);
        }
        Ok(Token { id, text, bytes: vocabulary.bytes(id).unwrap_or_default() })
    }

    fn draw(&mut self) -> Result<u32> {
        let (logits, generated) =
            (self.conversation.last_logits(), self.ids.len() - self.prompt_length);
        let logits = self.rules.apply(logits, &self.ids, generated, &self.stops);
        #[cfg(feature = "json-schema")]
        if let Some(constraint) = &mut self.constraint {
            let mut logits = logits.into_owned();
            constraint.mask(&mut logits, &self.stops)?;
            return self.sampler.choose(&logits);
        }
        self.sampler.choose(&logits)
    }

    /// Adds a drawn token to the answer, and says if that ends it.
    fn take(&mut self, id: u32) -> Result<Option<End>> {
        if self.stops.contains(&id) {
            return Ok(Some(End::StopToken));
        }
        self.ids.push(id);
        #[cfg(feature = "json-schema")]
        if let Some(constraint) = &mut self.constraint
            && constraint.accept(id)?
        {
            return Ok(Some(End::JsonComplete));
        }
        if self.rules.sampling.max_tokens == Some(self.ids.len() - self.prompt_length) {
            return Ok(Some(End::MaxTokens));
        }
        Ok((self.ids.len() > self.conversation.model.engine.context).then_some(End::ContextFull))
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
