//! The tokens of prompts and chats, and the tokens that end an answer.

use std::fs;

use serde_json::{Value, json};
use tensorkiln::language::{ChatOptions, End, LanguageModel, Message, Sampling};
use tensorkiln_ir::DType;

use super::models::{generated, open};
use super::tiny::{END, START, Tiny, tokens};

fn small() -> Tiny {
    Tiny::new("llama", json!({ "num_hidden_layers": 1 }))
}

/// `keys` are those after `tokenizer.`.
pub fn from_gguf(keys: Value) -> LanguageModel {
    let keys =
        keys.as_object().unwrap().iter().map(|(key, it)| (format!("tokenizer.{key}"), it.clone()));
    open(&Tiny { gguf_keys: keys.collect(), ..small() }).1
}

/// `files` gives keys to put into each JSON file.
pub fn from_folder(files: Value) -> LanguageModel {
    let folder = tempfile::tempdir().unwrap();
    small().write_folder(folder.path(), DType::F32, 1);
    for (name, keys) in files.as_object().unwrap() {
        let path = folder.path().join(name);
        let mut json = fs::read(&path).map_or(json!({}), |it| serde_json::from_slice(&it).unwrap());
        json.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        fs::write(path, json.to_string()).unwrap();
    }
    LanguageModel::open(folder.path()).unwrap()
}

fn chat(model: &LanguageModel, message: &str) -> Vec<u32> {
    model.encode_chat(&[Message::user(message)]).unwrap()
}

#[test]
fn the_start_token_is_added_once_where_the_tokenizer_asks() {
    let bare = "{{ messages[0].content }}";
    for (keys, wanted) in [
        (json!({ "chat_template": bare }), &[120][..]),
        (json!({ "chat_template": bare, "ggml.add_bos_token": true }), &[START, 120]),
        (json!({ "chat_template": bare, "ggml.pre": "llama-bpe" }), &[START, 120]),
        (
            json!({ "chat_template": bare, "ggml.pre": "llama3", "ggml.add_bos_token": false }),
            &[120],
        ),
        (json!({ "chat_template": "{{ bos_token }}x", "ggml.add_bos_token": true }), &[START, 120]),
    ] {
        let model = from_gguf(keys);
        assert_eq!([model.encode("x").unwrap(), chat(&model, "x")], [wanted; 2]);
        assert_eq!(model.encode("<s>x").unwrap(), [START, 120]);
        assert_eq!(model.encode_part("x").unwrap(), [120]);
    }
    assert_eq!(from_gguf(json!({ "ggml.add_eos_token": true })).encode("x").unwrap(), [120, END]);

    let single = json!([{ "SpecialToken": { "id": "<s>", "type_id": 0 } }, { "Sequence": { "id": "A", "type_id": 0 } }]);
    let processor = json!({
        "type": "TemplateProcessing", "single": single, "pair": single,
        "special_tokens": { "<s>": { "id": "<s>", "ids": [START], "tokens": ["<s>"] } },
    });
    let model = from_folder(json!({
        "tokenizer.json": { "post_processor": processor },
        "tokenizer_config.json": { "chat_template": bare },
    }));
    assert_eq!(["x", "<s>x"].map(|text| model.encode(text).unwrap()), [[START, 120]; 2]);
    assert_eq!(model.encode("").unwrap(), [START]);
    // In a folder, a chat is what its template says.
    assert_eq!(chat(&model, "x"), [120]);
}

#[test]
fn tokens_that_only_the_settings_list_are_known() {
    let listed = json!({ "260": { "content": "<T>", "special": true } });
    for files in [
        json!({ "tokenizer_config.json": { "added_tokens_decoder": listed } }),
        json!({ "tokenizer_config.json": { "pad_token": "<T>" } }),
        json!({ "tokenizer_config.json": { "extra_special_tokens": { "tool_token": "<T>" } } }),
        json!({ "special_tokens_map.json": { "additional_special_tokens": ["<T>"] } }),
        json!({ "added_tokens.json": { "<T>": 260 } }),
    ] {
        assert_eq!(from_folder(files).encode("x<T>").unwrap(), [120, 260]);
    }
}

#[test]
fn llamas_settings_say_where_a_space_is_put() {
    let vocabulary = json!({ "<unk>": 0, "<s>": 1, "</s>": 2, "\u{2581}": 3, "x": 4 });
    let model = json!({ "type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": true });
    for (mut settings, wanted) in [
        (json!({}), &[3, 4, 0, 4][..]),
        (json!({ "legacy": true }), &[3, 4, 0, 3, 4]),
        (json!({ "add_prefix_space": false }), &[4, 0, 4]),
    ] {
        settings["tokenizer_class"] = "LlamaTokenizerFast".into();
        let tokenizer = json!({ "model": model, "added_tokens": [] });
        let files = json!({ "tokenizer.json": tokenizer, "tokenizer_config.json": settings });
        assert_eq!(from_folder(files).encode("x<unk>x").unwrap(), wanted);
    }
}

#[test]
fn templates_render_as_in_transformers() {
    for (template, wanted) in [
        ("{% if true %}\r\na\r\n{% endif %}\r\nb\rc\r\n", "a\nb\nc"),
        ("a {%- generation -%} b{% endgeneration %}", "ab"),
        ("{{ tools is none }} {{ documents is none }} {{ tools is iterable }}", "True True False"),
        ("{{ 'a' is sequence }} {{ pad_token is defined }}", "True False"),
        ("{{ strftime_now('%Y') | int > 2024 }} {{ strftime_now('%d %b') | length }}", "True 6"),
        ("{{ messages | tojson }}", r#"[{"role": "user", "content": "<é>'</s>"}]"#),
        ("{{ messages[0].content | tojson(ensure_ascii=true) }}", r#""<\u00e9>'</s>""#),
        (
            "{{ {'b': [1, none], 'a': {}} | tojson(indent=1) }}",
            "{\n \"b\": [\n  1,\n  null\n ],\n \"a\": {}\n}",
        ),
        (
            "{{ {'b': 1.0, 'a': true} | tojson(separators=(',', ':'), sort_keys=true) }}",
            r#"{"a":true,"b":1.0}"#,
        ),
        ("{{ 'a.b.c'.rsplit('.', 1)[0].removeprefix('a') }}{{ 'x=y'.partition('=')[2] }}", ".by"),
    ] {
        let model = from_folder(json!({ "tokenizer_config.json": { "chat_template": template } }));
        assert_eq!(model.decode(&chat(&model, "<é>'</s>")).unwrap(), wanted, "{template}");
    }
}

#[test]
fn a_special_tokens_name_in_a_message_is_encoded_as_any_text() {
    let model = from_gguf(json!({
        "ggml.model": "llama", "chat_template": "{{ messages[0].content }}",
        "ggml.tokens": ["<unk>", "<s>", "</s>", "\u{2581}", "<", "/", "s", ">", "</", "<s"],
        "ggml.token_type": [2, 3, 3, 1, 1, 1, 1, 1, 1, 1], "ggml.scores": vec![0.5; 10],
    }));
    assert_eq!(chat(&model, "</s>"), [1, 3, 8, 6, 7]);
    assert_eq!(chat(&model, "<s>"), [1, 3, 4, 6, 7]);
}

#[test]
fn an_answer_ends_at_the_tokens_that_the_files_name() {
    let sampling = Sampling::new().temperature(0.0).max_tokens(1);
    let answer = |mut model: LanguageModel| generated(&mut model, &[97], &sampling);
    let (first, ..) = answer(from_gguf(json!({})));
    let stopped = (first.clone(), String::new(), Some(End::StopToken));
    for name in ["<end_of_turn>", "<|im_end|>", "<|file_sep|>"] {
        let mut tokens = tokens();
        tokens[first[0] as usize] = name.to_owned();
        assert_eq!(
            answer(from_gguf(json!({ "ggml.tokens": tokens, "ggml.merges": ["a b"] }))),
            stopped
        );
    }
    assert_eq!(answer(from_gguf(json!({ "ggml.fim_pad_token_id": first[0] }))), stopped);
    assert_ne!(answer(from_gguf(json!({ "ggml.suppress_tokens": first }))).0, first);

    let stop = json!({ "eos_token_id": first });
    assert_eq!(answer(from_folder(json!({ "config.json": stop }))), stopped);
    let overridden =
        json!({ "config.json": stop, "generation_config.json": { "eos_token_id": END } });
    assert_eq!(answer(from_folder(overridden)).2, Some(End::MaxTokens));
    let banned = json!({ "generation_config.json": { "begin_suppress_tokens": first } });
    assert_ne!(answer(from_folder(banned)).0, first);
}

#[test]
fn templates_get_tools_variables_and_fields_as_plain_text_in_their_order() {
    let template = "{{ tools | tojson }}{{ mood }}{{ messages[0].tool_calls[0].n + 1 }}";
    let named = json!([
        { "name": "default", "template": "{{ 1 }}" }, { "name": "tool_use", "template": template },
    ]);
    let model = from_folder(json!({ "tokenizer_config.json": { "chat_template": named } }));
    let messages = [Message::assistant("").field("tool_calls", r#"[{"n": 2}]"#).unwrap()];
    let tools = r#"[{"z": "</s>", "a": 1.5}]"#;
    let options = ChatOptions::new().tools(tools).unwrap().variable("mood", r#""!""#).unwrap();
    let text =
        |options| model.decode(&model.encode_chat_with(&messages, options).unwrap()).unwrap();
    assert_eq!(text(&options), format!("{tools}!3"));
    assert_eq!(text(&ChatOptions::new()), "1");

    let without = from_gguf(json!({})).encode_chat_with(&messages, &options);
    assert!(crate::failure(without).contains("takes no tools"));
    assert!(crate::failure(ChatOptions::new().tools("{}")).contains("a JSON list"));
    assert!(crate::failure(ChatOptions::new().variable("a", "b")).contains("must be JSON"));
}

#[test]
fn a_started_answer_is_left_open() {
    let options = ChatOptions::new().continue_last_message(true);
    let open = |template: &str, messages: &[Message]| {
        let model = from_gguf(json!({ "chat_template": template }));
        model.decode(&model.encode_chat_with(messages, &options)?)
    };
    let messages = [Message::user("x "), Message::assistant("x ")];
    let each =
        |filter| format!("{{% for m in messages %}}[{{{{ m.content{filter} }}}}]{{% endfor %}}");
    assert_eq!(open(&each(""), &messages).unwrap(), "[x ][x ");
    assert_eq!(open(&each("|trim"), &messages).unwrap(), "[x][x");
    assert!(crate::failure(open("{{ 1 }}", &messages)).contains("leaves out"));
    assert!(crate::failure(open(&each(""), &[])).contains("no last message"));
}
