//! The vocabulary of a GGUF file: which tokens start and end a text, as llama.cpp decides it.

use std::collections::BTreeMap;

use serde_json::Value;
use tensorkiln_ir::bail;
use tokenizers::{AddedToken, Tokenizer};

use super::gguf_tokenizer;
use super::pre_tokenizers::PreTokenizer;
use super::rules::Rules;
use super::vocabulary::{Vocabulary, ids};
use crate::Result;

/// A file often leaves out some of its model's end tokens, or types them as plain ones.
const STOPS: &str = "<|endoftext|> <|end_of_text|> <|im_end|> <|eot_id|> <|eom_id|> <|end|> </s> \
    <end_of_turn> <end_of_utterance> <eos> <turn|> <|tool_response> <EOT> _<EOT> [EOT] [EOS] [e~[ \
    <|return|> <|call|> <|calls|> <|flush|> <｜end▁of▁sentence｜>";

/// Marks of code completion that end a text too: the key of each, and its names if that is absent.
const CODE_STOPS: [(&str, &str); 3] = [
    ("fim_pad", "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]"),
    ("fim_rep", "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>"),
    ("fim_sep", "<|file_sep|>"),
];

impl Vocabulary {
    pub(super) fn from_gguf(mut keys: BTreeMap<String, Value>) -> Result<Self> {
        let mut tokenizer = gguf_tokenizer::build(&mut keys)?;
        let key = |name: &str| keys.get(&format!("tokenizer.ggml.{name}")).unwrap_or(&Value::Null);
        let is_sentence_piece = key("model") == "llama";
        let size = tokenizer.get_vocab_size(true);
        let token = |name: &str| {
            let usual = ["unknown", "bos", "eos"].into_iter().zip(0..).find(|it| it.0 == name);
            let usual = usual.filter(|_| is_sentence_piece).map(|(_, id)| id);
            let stated = ids(key(&format!("{name}_token_id")));
            stated.into_iter().chain(usual).find(|&id| (id as usize) < size)
        };
        let asked = |name: &str, usually: bool| -> Result<Vec<u32>> {
            match (key(&format!("add_{name}_token")), token(name)) {
                (Value::Null, id) => Ok(Vec::from_iter(id.filter(|_| usually))),
                (Value::Bool(false), _) => Ok(Vec::new()),
                (Value::Bool(true), Some(id)) => Ok(vec![id]),
                (Value::Bool(true), None) => {
                    bail!("add_{name}_token is set, but not {name}_token_id")
                }
                (other, _) => bail!("add_{name}_token is {other}, not true or false"),
            }
        };
        let splitting = key("pre").as_str().and_then(|name| PreTokenizer::named(name).ok());
        let adds_start = is_sentence_piece || splitting.is_some_and(|it| it.adds_start);
        let (prefix, suffix) = (asked("bos", adds_start)?, asked("eos", false)?);

        let unnumbered = CODE_STOPS.iter().filter(|(name, _)| token(name).is_none());
        let code = unnumbered.filter_map(|(_, names)| {
            names.split(' ').find(|name| tokenizer.token_to_id(name).is_some())
        });
        let by_name = [named_stops(&tokenizer), code.collect()].concat();
        let special = by_name.iter().map(|&name| AddedToken::from(name, true));
        tokenizer.add_tokens(&Vec::from_iter(special));
        let by_key = ["eos", "eot", "eom"].into_iter().chain(CODE_STOPS.map(|(name, _)| name));
        let by_name = by_name.into_iter().filter_map(|name| tokenizer.token_to_id(name));
        let stops = by_key.filter_map(token).chain(by_name).collect();

        let names = [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")];
        let named = names.map(|(name, key)| {
            let text = token(key).and_then(|id| tokenizer.id_to_token(id));
            (format!("{name}_token"), text.unwrap_or_default())
        });
        let text = |key: &str| keys.get(key).and_then(Value::as_str).map(str::to_owned);
        Ok(Self {
            rules: Ok(Rules::from_gguf(&keys, ids(key("suppress_tokens")))),
            template: text("tokenizer.chat_template"),
            tool_template: text("tokenizer.chat_template.tool_use"),
            prefixes_chats: true,
            named: named.into(),
            tokenizer,
            prefix,
            suffix,
            stops,
        })
    }
}

fn named_stops(tokenizer: &Tokenizer) -> Vec<&'static str> {
    let has = |name: &str| tokenizer.token_to_id(name).is_some();
    // Models with these tokens use the first for something else than the end of an answer.
    let is_stop = |name: &&str| match *name {
        "<|end|>" => {
            !((has("<|call|>") || has("<|calls|>")) && (has("<|return|>") || has("<|flush|>")))
        }
        "</s>" => !has("<|tool_response>"),
        _ => true,
    };
    STOPS.split_whitespace().filter(|name| has(name)).filter(is_stop).collect()
}
