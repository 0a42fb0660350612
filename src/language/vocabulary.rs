//! A model's tokenizer, with its stop tokens and what its chat template needs.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;
use tensorkiln_import::decoder::{read_json, read_text};
use tokenizers::Tokenizer;

use super::gguf_tokenizer;
use crate::{Error, Result};

/// The files of a folder that are read here, if they exist.
pub(super) const FILES: [&str; 5] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
];

/// A GGUF file names one end token, and often leaves out the model's others.
const USUAL_STOPS: [&str; 5] =
    ["<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"];

pub(super) struct Vocabulary {
    pub(super) tokenizer: Tokenizer,
    pub(super) stops: Vec<u32>,
    pub(super) template: Option<String>,
    /// The texts of the tokens that start and end a sequence.
    pub(super) bos: String,
    pub(super) eos: String,
}

fn id(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

impl Vocabulary {
    pub(super) fn from_folder(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let unreadable = |cause| Error::new(cause).at(path.display());
        let mut tokenizer: Tokenizer = read_text(&path)?.parse().map_err(unreadable)?;
        // Settings left over from training would cut or pad a prompt without a word.
        tokenizer.with_padding(None).with_truncation(None).map_err(unreadable)?;

        let present = |name: &str| Some(folder.join(name)).filter(|path| path.exists());
        let json = |name| present(name).map_or(Ok(Value::Null), |path| read_json(&path));
        let (settings, special) =
            (json("tokenizer_config.json")?, json("special_tokens_map.json")?);
        let token = |key: &str| {
            let given = [
                &settings[key],
                &settings[key]["content"],
                &special[key],
                &special[key]["content"],
            ];
            given.into_iter().find_map(Value::as_str).unwrap_or_default().to_owned()
        };
        let (bos, eos) = (token("bos_token"), token("eos_token"));
        let mut stops = Vec::from_iter(tokenizer.token_to_id(&eos));
        for config in [json("config.json")?, json("generation_config.json")?] {
            let ids = &config["eos_token_id"];
            stops.extend(ids.as_array().into_iter().flatten().chain([ids]).filter_map(id));
        }
        let template = match (present("chat_template.jinja"), &settings["chat_template"]) {
            (Some(path), _) => Some(read_text(&path)?),
            (_, Value::Array(named)) => (named.iter().find(|entry| entry["name"] == "default"))
                .and_then(|entry| entry["template"].as_str().map(str::to_owned)),
            (_, template) => template.as_str().map(str::to_owned),
        };
        Ok(Self { tokenizer, stops, template, bos, eos })
    }

    pub(super) fn from_gguf(mut keys: BTreeMap<String, Value>) -> Result<Self> {
        let tokenizer = gguf_tokenizer::build(&mut keys)?;
        let token = |name: &str| id(keys.get(&format!("tokenizer.ggml.{name}_token_id"))?);
        let text = |name| token(name).and_then(|id| tokenizer.id_to_token(id)).unwrap_or_default();
        let added = tokenizer.get_added_vocabulary();
        let usual = USUAL_STOPS.into_iter().filter(|name| added.is_special_token(name));
        let usual = usual.filter_map(|name| tokenizer.token_to_id(name));
        Ok(Self {
            stops: ["eos", "eot", "eom"].into_iter().filter_map(token).chain(usual).collect(),
            template: keys
                .get("tokenizer.chat_template")
                .and_then(Value::as_str)
                .map(str::to_owned),
            bos: text("bos"),
            eos: text("eos"),
            tokenizer,
        })
    }

    pub(super) fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode_fast(text, false).map_err(Error::new)?.get_ids().to_vec())
    }

    pub(super) fn decode(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer.decode(ids, true).map_err(Error::new)
    }
}
