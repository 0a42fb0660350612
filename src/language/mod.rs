//! Language models: open a checkpoint, and read its answer one token at a time.
//!
//! ```no_run
//! use tensorkiln::language::{LanguageModel, Message, Sampling};
//!
//! let mut model = LanguageModel::open("SmolLM2-135M-Instruct")?;
//! let prompt = model.encode_chat(&[Message::user("How does a kiln work?")])?;
//! for token in model.generate(&prompt, &Sampling::new().max_tokens(200))? {
//!     print!("{}", token?.text);
//! }
//! # Ok::<(), tensorkiln::Error>(())
//! ```

mod chat;
mod conversation;
pub(crate) mod engine;
mod folder_vocabulary;
mod generate;
mod gguf_tokenizer;
mod gguf_vocabulary;
#[cfg(feature = "hub")]
mod hub;
mod pre_tokenizers;
mod rules;
mod sampler;
mod sampling;
#[cfg(feature = "json-schema")]
mod schema;
mod template;
mod text;
mod vocabulary;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use chat::{ChatOptions, Message};
pub use conversation::Conversation;
pub use generate::{End, Token, Tokens};
#[cfg(feature = "hub")]
pub use hub::Hub;
pub use sampling::Sampling;
use tensorkiln_import::decoder::{Checkpoint, NodeList};
use tensorkiln_ir::{FileAccess, ensure};

use self::engine::Engine;
use self::vocabulary::Vocabulary;
use crate::{CancelToken, Error, Options, Result};

fn check_cancel() -> Result<()> {
    ensure!(
        !CancelToken::current().is_some_and(|it| it.is_cancelled()),
        Cancelled,
        "the call was cancelled"
    );
    Ok(())
}

/// How a [`LanguageModel`] is opened.
///
/// ```
/// use tensorkiln::{Options, language::LanguageOptions};
///
/// let options = LanguageOptions::new().context(2048).compile(Options::new().threads(4));
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LanguageOptions {
    compile: Options,
    context: Option<usize>,
    node_list: Option<PathBuf>,
    all_logits: bool,
    pub(crate) access: FileAccess,
}

impl LanguageOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the back end, the threads and the rest of how the model is compiled.
    pub fn compile(self, options: Options) -> Self {
        Self { compile: options, ..self }
    }

    /// Sets the most tokens of a prompt and its answer together. The default is the model's own
    /// limit or 8192, whichever is less; with `longrope` scaling, the length before scaling.
    pub fn context(self, tokens: usize) -> Self {
        Self { context: Some(tokens), ..self }
    }

    /// Runs the node list in this JSON file on the checkpoint's weights.
    pub fn node_list(self, path: impl Into<PathBuf>) -> Self {
        Self { node_list: Some(path.into()), ..self }
    }

    /// Whether [`Conversation::logits`] keeps a row for every token, or only for the last.
    pub fn all_logits(self, all_logits: bool) -> Self {
        Self { all_logits, ..self }
    }

    /// Maps the files of weights instead of copying them, which opens a large model sooner.
    ///
    /// # Safety
    /// None of them may be written or cut while the model lives.
    #[allow(unsafe_code)]
    pub unsafe fn mmap(self) -> Self {
        Self { access: FileAccess::Map, ..self }
    }
}

/// What a model's conversations have in common.
struct Shared {
    engine: Engine,
    /// A model whose tokenizer cannot be read can still be fed ids.
    vocabulary: Result<Vocabulary>,
    #[cfg(feature = "json-schema")]
    schemas: schema::Compiler,
}

impl Shared {
    fn vocabulary(&self) -> Result<&Vocabulary> {
        self.vocabulary.as_ref().map_err(Error::clone)
    }
}

/// A compiled decoder, with its tokenizer and one [`Conversation`] of its own, which its
/// `generate`, `feed`, `logits` and `reset` work on.
///
/// ```no_run
/// let mut model = tensorkiln::language::LanguageModel::open("model.gguf")?;
/// model.feed(&model.encode("The capital of France is")?)?;
/// assert_eq!(model.logits().len(), model.vocabulary_size());
/// # Ok::<(), tensorkiln::Error>(())
/// ```
pub struct LanguageModel {
    pub(crate) own: Conversation,
    /// The files that it was made from.
    pub(crate) files: Vec<PathBuf>,
}

impl LanguageModel {
    /// Opens and compiles a Hugging Face folder or a GGUF file. The files may change afterwards.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, &LanguageOptions::default())
    }

    /// As [`LanguageModel::open`], with options.
    pub fn open_with(path: impl AsRef<Path>, options: &LanguageOptions) -> Result<Self> {
        let mut checkpoint = Checkpoint::open_with(path.as_ref(), options.access)?;
        let list = match &options.node_list {
            Some(path) => NodeList::load(path)?,
            None => NodeList::of_checkpoint(&checkpoint)?,
        };
        let vocabulary = match checkpoint.gguf_metadata.as_mut() {
            Some(keys) => Vocabulary::from_gguf(std::mem::take(keys)).map_err(|error| {
                error.at(format_args!("the tokenizer of {}", checkpoint.path.display()))
            }),
            None => Vocabulary::from_folder(&checkpoint.path),
        };
        let context = options.context.unwrap_or(list.default_context());
        let engine = Engine::new(&list, &checkpoint, context, options)?;
        // Reading one tensor maps pages of its neighbours, whose own packing may be long over.
        checkpoint.tensors().values().for_each(|tensor| tensor.bytes.release_pages());
        let mut files = checkpoint.files;
        files.extend(options.node_list.clone());
        if checkpoint.gguf_metadata.is_none() {
            let names =
                folder_vocabulary::OPTIONAL_FILES.iter().chain([&folder_vocabulary::TOKENIZER]);
            files.extend(names.map(|name| checkpoint.path.join(name)));
        }
        let shared = Shared {
            engine,
            vocabulary,
            #[cfg(feature = "json-schema")]
            schemas: schema::Compiler::default(),
        };
        Ok(Self { own: Conversation::new(Arc::new(shared))?, files })
    }

    /// A new conversation with an empty context. It costs only its key-value cache.
    pub fn conversation(&self) -> Result<Conversation> {
        Conversation::new(self.own.model.clone())
    }

    fn vocabulary(&self) -> Result<&Vocabulary> {
        self.own.model.vocabulary()
    }

    /// The number of different tokens, which is the length of a row of logits.
    pub fn vocabulary_size(&self) -> usize {
        self.own.model.engine.vocabulary
    }

    /// The most tokens that the context holds.
    pub fn context(&self) -> usize {
        self.own.model.engine.context
    }

    /// The tokens of a whole text, with the start token if the tokenizer asks for one and the text
    /// does not have it; likewise an end token. Special tokens' names in it are recognized.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.vocabulary()?.encode(text)
    }

    /// As [`LanguageModel::encode`], for a part of a text: no token is added.
    pub fn encode_part(&self, text: &str) -> Result<Vec<u32>> {
        self.vocabulary()?.encode_part(text)
    }

    /// The tokens of a conversation in the model's chat template, up to where its answer starts.
    /// A special token's name inside a message stays plain text.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode_chat_with(messages, &ChatOptions::new())
    }

    /// As [`LanguageModel::encode_chat`], with tools, variables or an answer to continue.
    pub fn encode_chat_with(
        &self,
        messages: &[Message],
        options: &ChatOptions,
    ) -> Result<Vec<u32>> {
        chat::encode(self.vocabulary()?, messages, options)
    }

    /// The text of `tokens`, without the special ones. An unknown token is an error.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        tokens.iter().try_for_each(|&token| self.token_bytes(token).map(drop))?;
        self.vocabulary()?.decode(tokens)
    }

    /// The bytes that a token stands for, which may be a part of a character. A special token
    /// gives its name. An unknown token is an error.
    pub fn token_bytes(&self, token: u32) -> Result<Vec<u8>> {
        let bytes = self.vocabulary()?.bytes(token);
        bytes.ok_or_else(|| Error::new(format!("token {token} is not among the tokenizer's")))
    }

    /// [`Conversation::generate`], in the model's own conversation.
    pub fn generate(&mut self, prompt: &[u32], sampling: &Sampling) -> Result<Tokens<'_>> {
        self.own.generate(prompt, sampling)
    }

    /// [`Conversation::feed`], in the model's own conversation.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        self.own.feed(tokens)
    }

    /// [`Conversation::logits`] of the model's own conversation.
    pub fn logits(&self) -> &[f32] {
        self.own.logits()
    }

    /// Empties the model's own conversation.
    pub fn reset(&mut self) {
        self.own.reset();
    }
}

impl fmt::Debug for LanguageModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("LanguageModel"))
            .field("vocabulary_size", &self.vocabulary_size())
            .field("context", &self.context())
            .finish_non_exhaustive()
    }
}
