//! A model's tokenizer, with what generating and its chat template need to know of its tokens.

use std::collections::BTreeMap;

use serde_json::Value;
use tokenizers::{DecoderWrapper, Model, OffsetType, PreTokenizer, Token, Tokenizer};

use super::rules::Rules;
use crate::{Error, Result};

pub(super) struct Vocabulary {
    pub(super) tokenizer: Tokenizer,
    /// The tokens that the tokenizer puts before a text, and after it.
    pub(super) prefix: Vec<u32>,
    pub(super) suffix: Vec<u32>,
    pub(super) stops: Vec<u32>,
    /// A model whose rules cannot be followed can still encode and be fed.
    pub(super) rules: Result<Rules>,
    pub(super) template: Option<String>,
    /// The template for a chat with tools, if that is another one.
    pub(super) tool_template: Option<String>,
    /// Whether a conversation gets `prefix` too, if the template has not written it.
    pub(super) prefixes_chats: bool,
    /// The texts of special tokens, by names such as `bos_token`.
    pub(super) named: BTreeMap<String, String>,
}

/// The token ids in `value`, which is one or a list.
pub(super) fn ids(value: &Value) -> Vec<u32> {
    let all = value.as_array().into_iter().flatten().chain([value]);
    all.filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}

impl Vocabulary {
    /// The tokens of a whole text.
    pub(super) fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.with_prefix(self.encode_part(text)?);
        if !ids.ends_with(&self.suffix) {
            ids.extend(&self.suffix);
        }
        Ok(ids)
    }

    pub(super) fn with_prefix(&self, ids: Vec<u32>) -> Vec<u32> {
        if ids.starts_with(&self.prefix) { ids } else { [&self.prefix[..], &ids].concat() }
    }

    pub(super) fn encode_part(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode_fast(text, false).map_err(Error::new)?.get_ids().to_vec())
    }

    /// The tokens of `text` without its `cut`s, where a special token's name with a `cut` in it
    /// is plain text. These are the tokenizer's own steps, with the cuts taken out after the first.
    pub(super) fn encode_cut(&self, text: &str, cut: char) -> Result<Vec<u32>> {
        let tokenizer = &self.tokenizer;
        let added = tokenizer.get_added_vocabulary();
        let encode = || -> tokenizers::Result<_> {
            let mut pieces = added.extract_and_normalize(tokenizer.get_normalizer(), text);
            pieces.normalize(|piece| piece.replace(cut, ""))?;
            tokenizer.get_pre_tokenizer().map_or(Ok(()), |it| it.pre_tokenize(&mut pieces))?;
            pieces.tokenize(|piece| self.plain_tokens(piece.get()))?;
            pieces.into_encoding(None, 0, OffsetType::None)
        };
        Ok(encode().map_err(Error::new)?.get_ids().to_vec())
    }

    /// The model's tokens for `word`. Where merges would spell a special one, its parts are kept.
    fn plain_tokens(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let (model, added) = (self.tokenizer.get_model(), self.tokenizer.get_added_vocabulary());
        let mut plain = Vec::new();
        for token in model.tokenize(word)? {
            let (first, rest) = token.value.split_at(token.value.ceil_char_boundary(1));
            if added.is_special_token(&token.value)
                && word.contains(&token.value)
                && !rest.is_empty()
            {
                plain.extend([self.plain_tokens(first)?, self.plain_tokens(rest)?].concat());
            } else {
                plain.push(token);
            }
        }
        Ok(plain)
    }

    pub(super) fn decode(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer.decode(ids, true).map_err(Error::new)
    }

    pub(super) fn is_special(&self, id: u32) -> bool {
        let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        added.get(&id).is_some_and(|token| token.special)
    }

    /// What a token stands for in the middle of a text, if the tokenizer knows it.
    pub(super) fn bytes(&self, id: u32) -> Option<Vec<u8>> {
        let name = self.tokenizer.id_to_token(id)?;
        if self.is_special(id) {
            return Some(name.into_bytes());
        }
        if self.tokenizer.get_decoder().is_some_and(is_byte_level) {
            let bytes = name.chars().map(byte_of).collect::<Option<_>>();
            return Some(bytes.unwrap_or(name.into_bytes()));
        }
        let digits = name.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        Some(match digits.filter(|it| it.len() == 2).map(|it| u8::from_str_radix(it, 16)) {
            Some(Ok(byte)) => vec![byte],
            _ => name.replace('\u{2581}', " ").into_bytes(),
        })
    }
}

fn is_byte_level(decoder: &DecoderWrapper) -> bool {
    match decoder {
        DecoderWrapper::Sequence(steps) => steps.get_decoders().iter().any(is_byte_level),
        _ => matches!(decoder, DecoderWrapper::ByteLevel(_)),
    }
}

/// Byte-level BPE writes a printable byte as itself, and the others in order from U+0100 on.
fn byte_of(letter: char) -> Option<u8> {
    match u32::from(letter) {
        code @ (33..=126 | 161..=172 | 174..=255) => Some(code as u8),
        code => (0..=32).chain(127..=160).chain([173]).nth(code.checked_sub(256)? as usize),
    }
}
