//! Builds the tokenizer that a GGUF header describes: byte-level BPE, or SentencePiece's.

use std::collections::BTreeMap;

use serde_json::{Value, from_value, json};
use tensorkiln_ir::{bail, ensure};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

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
    let tokens: Option<Vec<String>> = take!(keys, "tokens");
    let (Some(model), Some(tokens)) = (model, tokens) else { bail!("the file has none") };
    let kinds: Vec<u8> = take!(keys, "token_type").unwrap_or_default();
    let vocabulary: Vocab = tokens.iter().cloned().zip(0..).collect();
    let (model, [normalizer, splitter, decoder]) = match &*model {
        "gpt2" => {
            let splitting = splitting.unwrap_or_else(|| "default".to_owned());
            let merges: Vec<String> = take!(keys, "merges").unwrap_or_default();
            let pair = |merge: String| match merge.split_once(' ') {
                Some((left, right)) => Ok((left.to_owned(), right.to_owned())),
                None => Err(Error::new(format!("the merge {merge:?} is not a pair"))),
            };
            let merges = merges.into_iter().map(pair).collect::<Result<_>>()?;
            let model = BPE::builder().vocab_and_merges(vocabulary, merges);
            (model.ignore_merges(is_llama3(&splitting)), byte_level(&splitting)?)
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
        other => bail!("its model {other:?} is not supported: gpt2 and llama are"),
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
    let added =
        added.map(|(text, kind)| AddedToken::from(text, kind != USER_DEFINED).normalized(false));
    tokenizer.add_tokens(&added.collect::<Vec<_>>());
    Ok(tokenizer)
}

/// Whether `splitting` is a name of Llama 3's pre-tokenizer.
pub(super) fn is_llama3(splitting: &str) -> bool {
    matches!(splitting, "llama3" | "llama-v3" | "llama-bpe")
}

/// The normalizer, the pre-tokenizer and the decoder of byte-level BPE.
fn byte_level(splitting: &str) -> Result<[Value; 3]> {
    let bytes = |splits_words: bool| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits_words });
    let split = |pattern: &str| json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
    let words = |digits: usize| {
        let alternatives = [
            "(?i:'s|'t|'re|'ve|'m|'ll|'d)",
            r"[^\r\n\p{L}\p{N}]?\p{L}+",
            &format!(r"\p{{N}}{{1,{digits}}}"),
            r" ?[^\s\p{L}\p{N}]+[\r\n]*",
            r"\s*[\r\n]+",
            r"\s+(?!\S)",
            r"\s+",
        ];
        split(&alternatives.join("|"))
    };
    let digits = json!({ "type": "Digits", "individual_digits": true });
    let (normalizer, steps) = match splitting {
        "gpt-2" => (Value::Null, vec![bytes(true)]),
        "smollm" => (Value::Null, vec![digits, bytes(true)]),
        "default" => {
            let words = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";
            let steps = [r"[\p{P}$+<=>^~|]+", words, r"\p{N}+", "[0-9]{3}"].map(split);
            (Value::Null, steps.into_iter().chain([bytes(false)]).collect())
        }
        _ if is_llama3(splitting) => (Value::Null, vec![words(3), bytes(false)]),
        "qwen2" | "deepseek-r1-qwen" => (json!({ "type": "NFC" }), vec![words(1), bytes(false)]),
        _ => bail!(
            "its pre-tokenizer {splitting:?} is not supported: gpt-2, smollm, llama-bpe and qwen2 are"
        ),
    };
    Ok([normalizer, json!({ "type": "Sequence", "pretokenizers": steps }), bytes(false)])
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
