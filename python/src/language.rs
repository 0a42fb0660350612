//! Language models, and the iterator of their tokens.

use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use tensorkiln::Result;
use tensorkiln::language::{self, ChatOptions, Conversation, Hub, LanguageOptions, Message};

use crate::errors::detached;
use crate::graph::Compiling;
use crate::interrupt::{cancellable, interruptible, lock};

/// `tensorkiln._language.Sampling`.
#[derive(FromPyObject)]
struct Sampling {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    seed: Option<u64>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    stop: Vec<String>,
    json_schema: Option<String>,
}

impl Sampling {
    fn settings(&self) -> Result<language::Sampling> {
        let mut all = language::Sampling::new();
        macro_rules! set {
            ($($name:ident),*) => {$(
                all = self.$name.into_iter().fold(all, language::Sampling::$name);
            )*};
        }
        set!(max_tokens, temperature, top_k, top_p, min_p, seed);
        set!(repetition_penalty, presence_penalty, frequency_penalty);
        all = self.stop.iter().fold(all, language::Sampling::stop_text);
        self.json_schema.iter().try_fold(all, |all, schema| all.json_schema(schema))
    }
}

/// The conversation that ended last, whose cache serves a prompt that starts as its tokens do.
/// It is locked only under the GIL.
type Idle = Arc<Mutex<Option<Box<Conversation>>>>;

#[pyclass(frozen, module = "tensorkiln._native")]
pub struct LanguageModel {
    model: language::LanguageModel,
    idle: Idle,
}

#[pymethods]
impl LanguageModel {
    #[new]
    fn open(
        py: Python<'_>,
        path: PathBuf,
        context: Option<usize>,
        options: Compiling,
    ) -> PyResult<Self> {
        let model = interruptible(py, || {
            let is_local = path.iter().next().is_some_and(|first| PathBuf::from(first).exists());
            let path = match path.to_str().filter(|name| !is_local && Hub::is_name(name)) {
                Some(name) => Hub::from_env().download(name, |_, _, _| {})?,
                None => path.clone(),
            };
            let options = LanguageOptions::new().compile(options.options()?);
            let options = context.into_iter().fold(options, LanguageOptions::context);
            language::LanguageModel::open_with(path, &options)
        })?;
        Ok(Self { model, idle: Idle::default() })
    }

    fn context(&self) -> usize {
        self.model.context()
    }

    fn encode(&self, py: Python<'_>, text: &str) -> PyResult<Vec<u32>> {
        detached(py, || self.model.encode(text))
    }

    /// Each message's fields, and the template's variables, are names with values in JSON.
    fn encode_chat(
        &self,
        py: Python<'_>,
        messages: Vec<Vec<(String, String)>>,
        variables: Vec<(String, String)>,
    ) -> PyResult<Vec<u32>> {
        let message = |fields: &Vec<(String, String)>| {
            fields.iter().try_fold(Message::user(""), |all, (name, json)| all.field(name, json))
        };
        detached(py, || {
            let messages = messages.iter().map(message).collect::<Result<Vec<_>>>()?;
            let add = |all: ChatOptions, (name, json): &(String, String)| all.variable(name, json);
            self.model
                .encode_chat_with(&messages, &variables.iter().try_fold(ChatOptions::new(), add)?)
        })
    }

    fn decode(&self, py: Python<'_>, tokens: Vec<u32>) -> PyResult<String> {
        detached(py, || self.model.decode(&tokens))
    }

    fn generate(&self, py: Python<'_>, prompt: Vec<u32>, sampling: Sampling) -> PyResult<Tokens> {
        let idle = lock(&self.idle).take();
        let conversation =
            idle.map_or_else(|| detached(py, || self.model.conversation().map(Box::new)), Ok)?;
        let lent = Lent { conversation: Box::leak(conversation).into(), idle: self.idle.clone() };
        // SAFETY: a failed attempt keeps no borrow, and `Tokens` drops the last before `lent`.
        let start = || unsafe { lent.borrow() }.generate(&prompt, &sampling.settings()?);
        Ok(Tokens { tokens: Mutex::new(interruptible(py, start)?), _lent: lent })
    }
}

/// A conversation that an iterator is borrowing. Dropping this gives it back to its model.
struct Lent {
    conversation: NonNull<Conversation>,
    idle: Idle,
}

// SAFETY: it stands for a box of a conversation, which may move between threads.
unsafe impl Send for Lent where Conversation: Send {}
// SAFETY: only the one borrower reaches the conversation.
unsafe impl Sync for Lent {}

impl Lent {
    /// # Safety
    /// There may be only one borrow at a time, which must end before this is dropped.
    unsafe fn borrow(&self) -> &'static mut Conversation {
        // SAFETY: the caller says so.
        unsafe { &mut *self.conversation.as_ptr() }
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and its borrow has ended.
        *lock(&self.idle) = Some(unsafe { Box::from_raw(self.conversation.as_ptr()) });
    }
}

#[pyclass(frozen, module = "tensorkiln._native")]
pub struct Tokens {
    /// Before `_lent`, so that it is dropped first.
    tokens: Mutex<language::Tokens<'static>>,
    _lent: Lent,
}

#[pymethods]
impl Tokens {
    /// The next token's number and text. A step cannot start over, so Ctrl-C waits for its end.
    fn next(&self, py: Python<'_>) -> PyResult<Option<(u32, String)>> {
        let token = cancellable(py, || lock(&self.tokens).next().transpose())?;
        Ok(token.map(|token| (token.id, token.text)))
    }

    fn end(&self, py: Python<'_>) -> Option<String> {
        py.detach(|| lock(&self.tokens).end()).map(|end| format!("{end:?}"))
    }
}
