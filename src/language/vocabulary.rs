//! A model's tokenizer, with what generating and its chat template need to know of its tokens.

use std::collections::BTreeMap;

use serde_json::Value;
use tokenizers::{Model, OffsetType, PreTokenizer, Token, Tokenizer};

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
}
