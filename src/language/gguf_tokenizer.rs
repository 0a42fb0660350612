//! Builds the tokenizer that a GGUF header describes: byte-level BPE, or SentencePiece's.

use std::collections::BTreeMap;

use serde_json::{Value, from_value, json};
use tensorkiln_ir::{bail, ensure};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

use super::pre_tokenizers::PreTokenizer;
use crate::{Error, Result};

// The values of `token_type` for tokens that are matched whole.
const UNKNOWN: u8 = 2;
const CONTROL: u8 = 3;
const USER_DEFINED: u8 = 4;

/// Moves the value of `tokenizer.ggml.<key>` out of `keys`, as an `Option` of the type wanted.
macro_rules! take {
    ($keys:ident, $key:literal) => {{
        let name = concat!("tokenizer.ggml.", $key);
        let value = $keys.remove(name).map(from_value).transpose();
        value.map_err(|cause| Error::new(cause).at(name))?
    }};
}

pub(super) fn build(keys: &mut BTreeMap<String, Value>) -> Result<Tokenizer> {
    let text = |key| keys.get(key).and_then(Value::as_str).map(str::to_owned);
    let (model, splitting) = (text("tokenizer.ggml.model"), text("tokenizer.ggml.pre"));
    // As in llama.cpp, only its name tells of Phi-3's habit.
    let name = text("general.name").unwrap_or_default().to_lowercase();
    let is_phi3 = name.contains("phi-3") || name.contains("phi3");
    let tokens: Option<Vec<String>> = take!(keys, "tokens");
    let (Some(model), Some(tokens)) = (model, tokens) else { bail!("the file has none") };
    let kinds: Vec<u8> = take!(keys, "token_type").unwrap_or_default();
    let vocabulary: Vocab = tokens.iter().cloned().zip(0..).collect();
    let (model, [normalizer, splitter, decoder]) = match &*model {
        "gpt2" => {
            let splitting = PreTokenizer::named(splitting.as_deref().unwrap_or("default"))?;
            let merges: Vec<String> = take!(keys, "merges").unwrap_or_default();
            let pair = |merge: String| match merge.split_once(' ') {
                Some((left, right)) => Ok((left.to_owned(), right.to_owned())),
                None => Err(Error::new(format!("the merge {merge:?} is not a pair"))),
            };
            let merges = merges.into_iter().map(pair).collect::<Result<_>>()?;
            let model = BPE::builder().vocab_and_merges(vocabulary, merges);
            (model.ignore_merges(splitting.ignores_merges), byte_level(splitting))
        }
        "llama" => {
            let scores: Vec<f32> = take!(keys, "scores").unwrap_or_default();
            ensure!(scores.len() == tokens.len(), "it does not have a score for each token");
            let merges = merges_by_score(&tokens, &scores, &vocabulary);
            let mut model = BPE::builder().vocab_and_merges(vocabulary, merges).byte_fallback(true);
            if let Some((unknown, _)) =
                tokens.iter().zip(&kinds).find(|(_, kind)| **kind == UNKNOWN)
            {
                model = model.unk_token(unknown.clone()).fuse_unk(true);
            }
            (model, sentence_piece(take!(keys, "add_space_prefix").unwrap_or(true)))
        }
        other => bail!(Unsupported, "its model {other:?} is not supported: gpt2 and llama are"),
    };
    let mut tokenizer = Tokenizer::new(model.build().map_err(Error::new)?);
    tokenizer
        .with_normalizer(from_value::<Option<NormalizerWrapper>>(normalizer).map_err(Error::new)?)
        .with_pre_tokenizer(
            from_value::<Option<PreTokenizerWrapper>>(splitter).map_err(Error::new)?,
        )
        .with_decoder(from_value::<Option<DecoderWrapper>>(decoder).map_err(Error::new)?);
    let added = tokens
        .into_iter()
        .zip(kinds)
        .filter(|(_, kind)| matches!(*kind, UNKNOWN | CONTROL | USER_DEFINED));
    let added = added.map(|(text, kind)| {
        let eats_spaces = is_phi3 && !matches!(&*text, "<unk>" | "<s>" | "<|endoftext|>");
        AddedToken::from(text, kind != USER_DEFINED).normalized(false).rstrip(eats_spaces)
    });
    tokenizer.add_tokens(&added.collect::<Vec<_>>());
    Ok(tokenizer)
}

/// The normalizer, the pre-tokenizer and the decoder of byte-level BPE.
fn byte_level(splitting: &PreTokenizer) -> [Value; 3] {
    let bytes = json!({
        "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false,
    });
    let splits = splitting.steps.iter().map(|alternatives| {
        let pattern = json!({ "Regex": alternatives.join("|") });
        json!({ "type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false })
    });
    let steps = Vec::from_iter(splits.chain([bytes.clone()]));
    let normalizer = if splitting.composes { json!({ "type": "NFC" }) } else { Value::Null };
    [normalizer, json!({ "type": "Sequence", "pretokenizers": steps }), bytes]
}

/// As [`byte_level`], for SentencePiece, which writes a space as U+2581.
fn sentence_piece(space_first: bool) -> [Value; 3] {
    let replace =
        |from, to| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let mut normalizers = vec![replace(" ", "\u{2581}")];
    let mut decoders = vec![
        replace("\u{2581}", " "),
        json!({ "type": "ByteFallback" }),
        json!({ "type": "Fuse" }),
    ];
    if space_first {
        normalizers.push(json!({ "type": "Prepend", "prepend": "\u{2581}" }));
        decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    let normalizer = json!({ "type": "Sequence", "normalizers": normalizers });
    [normalizer, Value::Null, json!({ "type": "Sequence", "decoders": decoders })]
}

/// SentencePiece joins the neighbours that make the best scored token, however that is split.
fn merges_by_score(tokens: &[String], scores: &[f32], vocabulary: &Vocab) -> Merges {
    let mut ranked: Vec<_> = tokens.iter().zip(scores).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(a.1));
    let splits = ranked.into_iter().flat_map(|(token, _)| {
        token.char_indices().skip(1).map(|(position, _)| token.split_at(position))
    });
    let known = splits
        .filter(|(left, right)| vocabulary.contains_key(*left) && vocabulary.contains_key(*right));
    known.map(|(left, right)| (left.to_owned(), right.to_owned())).collect()
}
