//! The vocabulary of a Hugging Face folder, read as transformers reads it.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value};
use tensorkiln_import::decoder::{read_json, read_text};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, ModelWrapper, NormalizerWrapper, Tokenizer};

use super::rules::Rules;
use super::vocabulary::{Vocabulary, ids};
use crate::{Error, Result};

pub(super) const TOKENIZER: &str = "tokenizer.json";
/// The other files that are read here, if they exist, besides the config.
pub(super) const OPTIONAL_FILES: [&str; 6] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
    TOOL_TEMPLATE,
];
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
/// In the order in which those that are new get their ids.
const USUAL_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

impl Vocabulary {
    pub(super) fn from_folder(folder: &Path) -> Result<Self> {
        let path = folder.join(TOKENIZER);
        let unreadable = |cause| Error::new(cause).at(path.display());
        let mut tokenizer: Tokenizer = read_text(&path)?.parse().map_err(unreadable)?;
        // Settings left over from training would cut or pad a prompt, or cut it up at random.
        tokenizer.with_padding(None).with_truncation(None).map_err(unreadable)?;
        if let ModelWrapper::BPE(model) = tokenizer.get_model()
            && model.dropout.is_some()
        {
            let mut model = model.clone();
            model.dropout = None;
            tokenizer.with_model(model);
        }

        let present = |name: &str| Some(folder.join(name)).filter(|path| path.exists());
        let json = |name| present(name).map_or(Ok(Value::Null), |path| read_json(&path));
        let object = |name| json(name).map(|it| it.as_object().cloned().unwrap_or_default());
        let (config, generation) = (json("config.json")?, json("generation_config.json")?);
        let (own, map) = (object("tokenizer_config.json")?, object("special_tokens_map.json")?);
        // Where the list of added tokens is in the config, the older files have no say.
        let is_recent = own.contains_key("added_tokens_decoder");
        let (weaker, stronger) = if is_recent { (map, own) } else { (own, map) };
        let mut settings = Value::Object(weaker.into_iter().chain(stronger).collect());
        let older = if is_recent { Map::new() } else { object("added_tokens.json")? };

        if config["model_type"] == "llama" {
            adapt_to_llama(&mut tokenizer, &mut settings);
        }
        let named = add_tokens(&mut tokenizer, &settings, &older);
        tokenizer.set_encode_special_tokens(settings["split_special_tokens"] == true);
        let (prefix, suffix) = surroundings(&tokenizer).map_err(unreadable)?;

        let template = |name: &str, file| match (present(file), &settings["chat_template"]) {
            (Some(path), _) => read_text(&path).map(Some),
            (_, Value::Array(named)) => Ok((named.iter().find(|entry| entry["name"] == name))
                .and_then(|entry| entry["template"].as_str().map(str::to_owned))),
            (_, Value::String(only)) => Ok((name == "default").then(|| only.clone())),
            (_, named) => Ok(named[name].as_str().map(str::to_owned)),
        };
        let tool_template = template("tool_use", TOOL_TEMPLATE)?;
        let template = template("default", "chat_template.jinja")?;
        let listed = [&generation, &config].map(|file| ids(&file["eos_token_id"]));
        let mut stops = listed.into_iter().find(|ids| !ids.is_empty()).unwrap_or_default();
        // A model that was tuned for chat often has its new end token only in the tokenizer.
        if stops.is_empty() || template.is_some() {
            stops.extend(named.get("eos_token").and_then(|text| tokenizer.token_to_id(text)));
        }
        let (file, keys) = match generation {
            Value::Null => ("config.json", config),
            keys => ("generation_config.json", keys),
        };
        let rules =
            Rules::from_config(&keys).map_err(|error| error.at(folder.join(file).display()));
        Ok(Self {
            tokenizer,
            prefix,
            suffix,
            stops,
            rules,
            template,
            tool_template,
            prefixes_chats: false,
            named,
        })
    }
}

/// Llama's SentencePiece tokenizer takes from its settings, and not from `tokenizer.json`, whether
/// a space is put at the start of a text and after each special token. It also has its own names
/// for special tokens that the settings leave out.
fn adapt_to_llama(tokenizer: &mut Tokenizer, settings: &mut Value) {
    let is_llama =
        settings["tokenizer_class"].as_str().is_some_and(|it| it.starts_with("LlamaTokenizer"));
    if is_llama && matches!(tokenizer.get_model(), ModelWrapper::BPE(model) if model.byte_fallback)
    {
        let scheme = match (settings["add_prefix_space"] == false, settings["legacy"] == true) {
            (true, _) => PrependScheme::Never,
            (false, true) => PrependScheme::Always,
            (false, false) => PrependScheme::First,
        };
        tokenizer.with_normalizer(None::<NormalizerWrapper>);
        tokenizer.with_pre_tokenizer(Some(Metaspace::new('\u{2581}', scheme, false)));
        // Added tokens that are normalized must be matched in their new form.
        tokenizer.add_tokens(&[]);
        for (name, text) in [("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")] {
            if settings.get(name).is_none() {
                settings[name] = text.into();
            }
        }
    }
}

/// A token that is given as its text, or as an object with its options.
fn added_token(value: &Value, special: bool) -> Option<AddedToken> {
    let text = value.get("content").unwrap_or(value).as_str()?;
    let (special, is_on) = (special || value["special"] == true, |key: &str| value[key] == true);
    let token = AddedToken::from(text, special).lstrip(is_on("lstrip")).rstrip(is_on("rstrip"));
    let normalized = value["normalized"].as_bool().unwrap_or(!special);
    Some(token.single_word(is_on("single_word")).normalized(normalized))
}

/// Adds the tokens that only the settings or `added_tokens.json` list, and gives the named ones.
fn add_tokens(
    tokenizer: &mut Tokenizer,
    settings: &Value,
    older: &Map<String, Value>,
) -> BTreeMap<String, String> {
    let entries = |value| Value::as_object(value).into_iter().flatten();
    let extras = [&settings["extra_special_tokens"], &settings["additional_special_tokens"]];
    let usual = USUAL_NAMES.into_iter().map(|name| (name, &settings[name]));
    let others =
        entries(settings).filter(|(name, _)| name.ends_with("_token")).chain(entries(extras[0]));
    let named = usual.chain(others.map(|(name, value)| (&**name, value)));
    let named = Vec::from_iter(named.filter_map(|(name, it)| Some((name, added_token(it, true)?))));
    let listed = extras.into_iter().filter_map(Value::as_array).find(|list| !list.is_empty());
    let listed = listed.into_iter().flatten().filter_map(|value| added_token(value, true));
    let special = Vec::from_iter(named.iter().map(|(_, token)| token.clone()).chain(listed));

    let mut numbered = BTreeMap::<u64, AddedToken>::new();
    for (text, id) in older.iter().filter(|(text, _)| !is_added(tokenizer, text)) {
        let is_special = special.iter().any(|token| token.content == *text);
        numbered.extend(id.as_u64().map(|id| (id, AddedToken::from(text, is_special))));
    }
    for (id, value) in entries(&settings["added_tokens_decoder"]) {
        let is_named = named.iter().any(|(_, token)| value["content"] == *token.content);
        numbered.extend(id.parse().ok().zip(added_token(value, is_named)));
    }
    tokenizer.add_tokens(&Vec::from_iter(numbered.into_values()));
    let new = special.into_iter().filter(|token| !is_added(tokenizer, &token.content));
    let new = Vec::from_iter(new);
    tokenizer.add_tokens(&new);
    named.into_iter().map(|(name, token)| (name.to_owned(), token.content)).collect()
}

fn is_added(tokenizer: &Tokenizer, text: &str) -> bool {
    tokenizer.get_added_vocabulary().get_vocab().contains_key(text)
}

/// The tokens that the post-processor puts before a text, and after it.
fn surroundings(tokenizer: &Tokenizer) -> tokenizers::Result<(Vec<u32>, Vec<u32>)> {
    let stand_in = tokenizers::Token::new(u32::MAX, "a".to_owned(), (0, 1));
    let text = tokenizers::Encoding::from_tokens(vec![stand_in], 0);
    let whole = tokenizer.post_process(text, None, true)?;
    let mut sides = whole.get_ids().split(|&id| id == u32::MAX).map(<[u32]>::to_vec);
    Ok((sides.next().unwrap_or_default(), sides.next().unwrap_or_default()))
}
