//! `tk_language_model`, `tk_conversation` and `tk_sampling`.

use std::ffi::{c_char, c_void};
use std::str::FromStr;

use tensorkiln::language::{Conversation, End, LanguageModel, LanguageOptions, Message, Sampling};
use tensorkiln::{Error, Options, Result, Tensor};

use crate::boundary::{Out, Status, answer, array, free, give, guard, required, text};
use crate::graph::path;

/// `tk_message`.
#[repr(C)]
struct CMessage {
    role: *const c_char,
    content: *const c_char,
}

/// `tk_token_callback`.
type Callback =
    unsafe extern "C" fn(context: *mut c_void, id: u32, text: *const c_char, length: usize) -> i32;

/// `tk_end`, from 1. The callback's own stop is 0.
const ENDS: [End; 5] =
    [End::StopToken, End::MaxTokens, End::ContextFull, End::StopText, End::JsonComplete];

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_language_model_open(
    name: *const c_char,
    context: usize,
    options: Option<&Options>,
    out: Out<Option<Box<LanguageModel>>>,
) -> Status {
    give(out, || {
        let options = LanguageOptions::new().compile(options.cloned().unwrap_or_default());
        let options = if context > 0 { options.context(context) } else { options };
        // SAFETY: the header asks for text.
        LanguageModel::open_with(unsafe { path(name) }?, &options)
    })
}

fn vector(tokens: Vec<u32>) -> Result<Tensor> {
    let count = tokens.len();
    Tensor::from_vec(tokens, &[count])
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_language_model_encode(
    model: Option<&LanguageModel>,
    prompt: *const c_char,
    out: Out<Option<Box<Tensor>>>,
) -> Status {
    // SAFETY: the header asks for text.
    give(out, || vector(required(model, "model")?.encode(unsafe { text(prompt, "text") }?)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_language_model_encode_chat(
    model: Option<&LanguageModel>,
    messages: *const CMessage,
    count: usize,
    out: Out<Option<Box<Tensor>>>,
) -> Status {
    give(out, || {
        // SAFETY: the header asks for this many messages, each of two texts.
        let messages = unsafe {
            let read = |it: &CMessage| {
                Ok(Message::new(text(it.role, "a role")?, text(it.content, "a content")?))
            };
            array(messages, count, "messages")?.iter().map(read).collect::<Result<Vec<_>>>()
        };
        vector(required(model, "model")?.encode_chat(&messages?)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tk_language_model_free(model: Option<Box<LanguageModel>>) {
    free(model);
}

fn with(sampling: Sampling, key: &str, value: &str) -> Result<Sampling> {
    fn number<T: FromStr>(key: &str, value: &str) -> Result<T> {
        value.parse().map_err(|_| Error::new(format!("{value:?} is not a number that {key} takes")))
    }
    Ok(match key {
        "temperature" => sampling.temperature(number(key, value)?),
        "top_k" => sampling.top_k(number(key, value)?),
        "top_p" => sampling.top_p(number(key, value)?),
        "min_p" => sampling.min_p(number(key, value)?),
        "seed" => sampling.seed(number(key, value)?),
        "repetition_penalty" => sampling.repetition_penalty(number(key, value)?),
        "presence_penalty" => sampling.presence_penalty(number(key, value)?),
        "frequency_penalty" => sampling.frequency_penalty(number(key, value)?),
        "max_tokens" => sampling.max_tokens(number(key, value)?),
        "stop_token" => sampling.stop_token(number(key, value)?),
        "stop_text" => sampling.stop_text(value),
        "json_schema" => sampling.json_schema(value)?,
        _ if let Some(id) = key.strip_prefix("logit_bias.") => {
            sampling.logit_bias(number(key, id)?, number(key, value)?)
        }
        _ => bail!("there is no setting {key:?}; tensorkiln.h lists them"),
    })
}

#[unsafe(no_mangle)]
extern "C" fn tk_sampling_new(out: Out<Option<Box<Sampling>>>) -> Status {
    give(out, || Ok(Sampling::new()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_sampling_set(
    sampling: Option<&mut Sampling>,
    key: *const c_char,
    value: *const c_char,
) -> Status {
    guard(|| {
        let sampling = required(sampling, "sampling")?;
        // SAFETY: the header asks for text.
        let (key, value) = unsafe { (text(key, "key")?, text(value, "value")?) };
        *sampling = with(sampling.clone(), key, value)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tk_sampling_free(sampling: Option<Box<Sampling>>) {
    free(sampling);
}

#[unsafe(no_mangle)]
extern "C" fn tk_conversation_new(
    model: Option<&LanguageModel>,
    out: Out<Option<Box<Conversation>>>,
) -> Status {
    give(out, || required(model, "model")?.conversation())
}

#[unsafe(no_mangle)]
extern "C" fn tk_conversation_fork(
    conversation: Option<&Conversation>,
    out: Out<Option<Box<Conversation>>>,
) -> Status {
    give(out, || required(conversation, "conversation")?.fork())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_conversation_generate(
    conversation: Option<&mut Conversation>,
    prompt: *const u32,
    count: usize,
    sampling: Option<&Sampling>,
    callback: Option<Callback>,
    context: *mut c_void,
    out: Out<i32>,
) -> Status {
    let mut unasked = std::mem::MaybeUninit::uninit();
    answer(out.or(Some(&mut unasked)), || {
        // SAFETY: the header asks for this many tokens.
        let (prompt, callback) =
            (unsafe { array(prompt, count, "prompt") }?, required(callback, "callback")?);
        let sampling = sampling.cloned().unwrap_or_default();
        let mut tokens = required(conversation, "conversation")?.generate(prompt, &sampling)?;
        for token in tokens.by_ref() {
            let token = token?;
            let text = token.text + "\0";
            // SAFETY: C gave the two together, and the text outlives the call.
            if unsafe { callback(context, token.id, text.as_ptr().cast(), text.len() - 1) } != 0 {
                return Ok(0);
            }
        }
        Ok(ENDS.iter().position(|&end| tokens.end() == Some(end)).map_or(0, |at| at as i32 + 1))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_conversation_feed(
    conversation: Option<&mut Conversation>,
    tokens: *const u32,
    count: usize,
) -> Status {
    guard(|| {
        // SAFETY: the header asks for this many tokens.
        let tokens = unsafe { array(tokens, count, "tokens") }?;
        required(conversation, "conversation")?.feed(tokens)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tk_conversation_logits(
    conversation: Option<&Conversation>,
    out: Out<*const f32>,
    count: Out<usize>,
) -> Status {
    answer(out, || {
        let logits = required(conversation, "conversation")?.logits();
        required(count, "count")?.write(logits.len());
        Ok(logits.as_ptr())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tk_conversation_rewind(
    conversation: Option<&mut Conversation>,
    length: usize,
) -> Status {
    guard(|| required(conversation, "conversation")?.rewind(length))
}

#[unsafe(no_mangle)]
extern "C" fn tk_conversation_free(conversation: Option<Box<Conversation>>) {
    free(conversation);
}
