use std::path::Path;

use serde_json::{Value, json};
use tempfile::tempdir;
use tensorkiln::language::{End, LanguageModel, LanguageOptions, Message, Sampling};
use tensorkiln::{Backend, CancelToken, Options};
use tensorkiln_import::decoder::{Checkpoint, Inference, Mode, NodeList, Storage, inference_graph};
use tensorkiln_ir::graph::interpret;
use tensorkiln_ir::{Array, DType, Encoding, Scalar};

use super::tiny::{END, START, Tiny, VOCABULARY};

const TOKENS: [u32; 9] = [3, 141, 59, 26, 53, 258, 97, 93, 238];
const F32: Storage = Storage::Plain(DType::F32);

/// The reference interpreter's logits for all of `TOKENS` at once.
fn interpreted(path: &Path) -> Vec<f32> {
    let checkpoint = Checkpoint::open(path).unwrap();
    let wanted = Inference { mode: Mode::Prefill, context: TOKENS.len(), all_logits: true };
    let list = NodeList::of_checkpoint(&checkpoint).unwrap();
    let graph = inference_graph(&list, Some(&checkpoint), wanted).unwrap();
    let zeros = graph.inputs[1..].iter().map(|port| {
        let ty = &graph[port.value].ty;
        Array::from_fn(ty.dtype, ty.fixed_shape().unwrap(), |_| Scalar::from_i64(ty.dtype, 0))
    });
    let inputs: Vec<_> =
        [Array::vector(TOKENS.map(i64::from).to_vec())].into_iter().chain(zeros).collect();
    interpret(&graph, &inputs).unwrap()[0].to_vec().unwrap()
}

#[track_caller]
fn assert_close(got: &[f32], want: &[f32], tolerance: f32) {
    let bound = tolerance * want.iter().fold(0.0, |peak: f32, x| peak.max(x.abs()));
    assert_eq!(got.len(), want.len());
    for (at, (got, want)) in got.iter().zip(want).enumerate() {
        assert!((got - want).abs() <= bound, "logit {at} is {got}, not {want}");
    }
}

/// Prefill from an empty context, decode, and prefill after both, on each back end.
fn check(path: &Path, tolerance: f32) {
    let want = interpreted(path);
    for backend in [Backend::Cranelift, Backend::Llvm].into_iter().filter(|it| it.is_available()) {
        let options =
            LanguageOptions::new().compile(Options::new().backend(backend)).all_logits(true);
        let mut model = LanguageModel::open_with(path, &options).unwrap();
        [0..4, 4..5, 5..6, 6..9].into_iter().for_each(|part| model.feed(&TOKENS[part]).unwrap());
        assert_close(model.logits(), &want, tolerance);
    }
}

pub fn open(tiny: &Tiny) -> (tempfile::TempDir, LanguageModel) {
    let folder = tempdir().unwrap();
    let model = LanguageModel::open(tiny.write_gguf(&folder.path().join("a.gguf"), F32)).unwrap();
    (folder, model)
}

pub fn generated(
    model: &mut LanguageModel,
    prompt: &[u32],
    sampling: &Sampling,
) -> (Vec<u32>, String, Option<End>) {
    let mut tokens = model.generate(prompt, sampling).unwrap();
    let (ids, text) =
        tokens.by_ref().map(|token| token.map(|it| (it.id, it.text)).unwrap()).unzip();
    (ids, text, tokens.end())
}

#[test]
fn each_architecture_and_float_type_agrees_with_the_interpreter() {
    for (architecture, dtype) in
        [("llama", DType::BF16), ("qwen2", DType::F16), ("qwen3", DType::F32)]
    {
        let folder = tempdir().unwrap();
        check(&Tiny::new(architecture, json!({})).write_folder(folder.path(), dtype, 2), 1e-5);
    }
}

#[test]
fn quantized_models_agree_with_the_interpreter() {
    for (encoding, architecture) in
        [(Encoding::Q8_0, "llama"), (Encoding::Q4_1, "qwen2"), (Encoding::Q3K, "qwen3")]
    {
        let width = encoding.block_len();
        let sizes = json!({ "num_hidden_layers": 1, "hidden_size": width, "intermediate_size": width,
            "head_dim": width / 4 });
        let (folder, mut tiny) = (tempdir().unwrap(), Tiny::new(architecture, sizes));
        // Weights of few bits, times embeddings of few bits, would fall exactly between two steps.
        let (norm, weights) = ("blk.0.attn_norm.weight", (0..width).map(|at| (at as f64).sin()));
        tiny.tensors.retain(|tensor| tensor.gguf_name != norm);
        tiny.gguf_vectors.push((norm, weights.map(|it| 1.0 + it / 4.0).collect()));
        // A last bit can move an activation to the next of its 255 steps.
        check(&tiny.write_gguf(&folder.path().join("a.gguf"), Storage::Blocks(encoding)), 1e-2);
    }
}

#[test]
fn rope_is_scaled_alike_from_a_config_and_from_gguf() {
    let plain = || Tiny::new("llama", json!({ "head_dim": 8 }));
    let with_keys = |keys: Value| Tiny { gguf_keys: keys.as_object().unwrap().clone(), ..plain() };
    let linear = json!({ "rope_type": "linear", "factor": 2.5 });
    let yarn =
        json!({ "rope_type": "yarn", "factor": 3.5, "original_max_position_embeddings": 32 });
    let yarn_keys = json!({ "llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 3.5,
        "llama.rope.scaling.original_context_length": 32 });
    let gain = json!({ "rope_type": "yarn", "factor": 1, "attention_factor": 1.5 });
    let (mut both, mut both_keys) = (yarn.clone(), yarn_keys.clone());
    both["attention_factor"] = (1.5 * (1.0 + 0.1 * 3.5f64.ln())).into();
    both_keys["llama.rope.scaling.attn_factor"] = 1.5.into();
    let folder = tempdir().unwrap();
    let from_file = |tiny: &Tiny| interpreted(&tiny.write_gguf(&folder.path().join("a.gguf"), F32));
    let unscaled = from_file(&plain());
    for (scaling, file) in [
        (&linear, with_keys(json!({ "llama.rope.scale_linear": 2.5 }))),
        (&linear, Tiny { gguf_vectors: vec![("rope_freqs.weight", vec![2.5; 4])], ..plain() }),
        (&yarn, with_keys(yarn_keys)),
        (&gain, with_keys(json!({ "llama.rope.scaling.attn_factor": 1.5 }))),
        (&both, with_keys(both_keys)),
    ] {
        let configured = Tiny::new("llama", json!({ "head_dim": 8, "rope_scaling": scaling }));
        let want = interpreted(&configured.write_folder(folder.path(), DType::F32, 1));
        assert_close(&from_file(&file), &want, 1e-5);
        assert!(want.iter().zip(&unscaled).any(|(a, b)| (a - b).abs() > 1e-2));
    }
}

#[test]
fn each_pre_tokenizer_cuts_numbers_and_words_in_its_own_way() {
    for (splitting, pieces) in [
        ("gpt-2", [1, 1]),
        ("default", [3, 1]),
        ("llama-bpe", [2, 1]),
        ("dbrx", [3, 1]),
        ("qwen2", [4, 1]),
        ("smollm", [4, 1]),
        ("seed-coder", [4, 1]),
        ("tekken", [4, 2]),
        ("gpt-4o", [3, 2]),
        ("deepseek-llm", [1, 1]),
        ("deepseek-coder", [4, 1]),
        ("viking", [4, 1]),
    ] {
        let mut tiny = Tiny::new("llama", json!({ "num_hidden_layers": 1 }));
        let keys = json!({
            "tokenizer.ggml.pre": splitting, "tokenizer.ggml.token_type": vec![1; 7],
            "tokenizer.ggml.tokens": ["1", "11", "111", "1111", "a", "B", "aB"],
            "tokenizer.ggml.merges": ["1 1", "11 11", "a B"],
        });
        tiny.gguf_keys = keys.as_object().unwrap().clone();
        let model = open(&tiny).1;
        let found = ["1111", "aB"].map(|text| model.encode_part(text).unwrap().len());
        assert_eq!(found, pieces, "{splitting}");
    }
}

#[test]
fn a_long_prompt_in_blocks_gives_the_logits_of_single_tokens() {
    let (_folder, mut model) = open(&Tiny::new("llama", json!({ "max_position_embeddings": 300 })));
    let prompt: Vec<u32> = (0..300).map(|at| at * 7 % 256).collect();
    model.feed(&prompt).unwrap();
    let at_once = model.logits().to_vec();
    assert!(model.feed(&[1]).unwrap_err().to_string().contains("301 tokens do not fit"));
    model.reset();
    assert!(model.feed(&[260]).unwrap_err().to_string().contains("token 260 is not among"));
    prompt.iter().for_each(|&token| model.feed(&[token]).unwrap());
    assert_eq!(at_once.len(), VOCABULARY);
    assert_eq!(model.logits(), at_once);
}

#[test]
fn generation_repeats_for_a_seed_and_says_why_it_ends() {
    let (_folder, mut model) = open(&Tiny::new("qwen2", json!({})));
    let sampling = Sampling::new().temperature(1.0).max_tokens(12).seed(0);
    let (ids, text, end) = generated(&mut model, &[97, 98], &sampling);
    assert_eq!((ids.len(), end), (12, Some(End::MaxTokens)));
    assert_eq!(text, model.decode(&ids).unwrap());
    assert_ne!(generated(&mut model, &[97, 98], &sampling.clone().seed(1)).0, ids);
    assert_eq!(generated(&mut model, &[97, 98], &sampling).0, ids);

    let stopped = generated(&mut model, &[97, 98], &sampling.clone().stop_token(ids[3]));
    assert_eq!(
        stopped,
        (ids[..4].to_vec(), model.decode(&ids[..3]).unwrap(), Some(End::StopToken))
    );
    let (ids, _, end) = generated(&mut model, &[97; 46], &sampling);
    assert_eq!((ids.len(), end), (3, Some(End::ContextFull)));
    assert_eq!(generated(&mut model, &[97], &sampling.clone().max_tokens(0)).0, [0u32; 0]);
    assert!(model.generate(&[], &sampling).unwrap_err().to_string().contains("no tokens"));
    assert!(model.generate(&[97; 49], &sampling).unwrap_err().to_string().contains("holds 48"));
}

#[test]
fn both_kinds_of_checkpoint_encode_text_and_chats_alike() {
    let tiny = Tiny::new("llama", json!({}));
    let (folder, from_file) = open(&tiny);
    let from_folder = LanguageModel::open(tiny.write_folder(folder.path(), DType::F32, 1)).unwrap();
    for model in [from_file, from_folder] {
        assert_eq!(model.encode("<s>abcab é").unwrap(), [START, 257, 256, 32, 0xc3, 0xa9]);
        let chat = model.encode_chat(&[Message::new("u", " x</s> ")]).unwrap();
        assert_eq!(chat, [&[START], &b"u:x</s>".map(u32::from)[..], &[END, START]].concat());
        assert_eq!(model.decode(&chat).unwrap(), "u:x</s>");
    }
}

#[test]
fn a_sentence_piece_tokenizer_merges_by_score_and_falls_back_to_bytes() {
    let mut tiny = Tiny::new("llama", json!({}));
    let tokens =
        ["<unk>", "<s>", "<0xC3>", "<0xA9>", "\u{2581}", "a", "b", "ab", "\u{2581}a", "\u{2581}b"];
    let keys = json!({
        "tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [2, 3, 6, 6, 1, 1, 1, 1, 1, 1],
        "tokenizer.ggml.scores": [0.5, 0.5, 0.5, 0.5, -9.5, -9.5, -9.5, -1.5, -2.5, -3.5],
    });
    tiny.gguf_keys = keys.as_object().unwrap().clone();
    let (_folder, model) = open(&tiny);
    let ids = model.encode("<s>ab aé").unwrap();
    assert_eq!(ids, [1, 4, 7, 8, 2, 3]);
    assert_eq!(model.decode(&ids).unwrap(), "ab aé");
}

#[test]
fn faults_of_tokenizers_and_templates_are_named() {
    for (key, value, words) in [
        ("tokenizer.ggml.pre", "exotic", "pre-tokenizer \"exotic\" is not supported"),
        (
            "tokenizer.chat_template",
            "{{ raise_exception('roles must alternate') }}",
            "must alternate",
        ),
        ("tokenizer.chat_template", "chatml", "is not a Jinja template"),
        ("tokenizer.chat_template", "{% for", "the chat template: syntax error"),
    ] {
        let mut tiny = Tiny::new("llama", json!({ "num_hidden_layers": 1 }));
        tiny.gguf_keys.insert(key.to_owned(), Value::from(value));
        let message = open(&tiny).1.encode_chat(&[Message::user("a")]).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn a_cancel_stops_the_prompt_and_the_answer_and_the_model_goes_on() {
    let (_folder, mut model) = open(&Tiny::new("llama", json!({})));
    let (token, sampling) = (CancelToken::new(), Sampling::new().temperature(0.0).max_tokens(4));
    let whole = generated(&mut model, &[97, 98], &sampling);
    token.scope(|| {
        let mut tokens = model.generate(&[97, 98], &sampling).unwrap();
        assert!(tokens.next().unwrap().is_ok());
        token.cancel();
        assert!(
            crate::failure(tokens.next().unwrap()).contains("cancel") && tokens.next().is_none()
        );
        assert!(crate::failure(model.generate(&[1, 2, 3], &sampling)).contains("cancel"));
    });
    assert_eq!(generated(&mut model, &[97, 98], &sampling), whole);
    assert!(crate::failure(model.decode(&[97, 999])).contains("token 999 is not among"));
}

#[test]
fn a_model_outlives_its_file() {
    let sizes = json!({ "hidden_size": 256, "intermediate_size": 256 });
    let (folder, mut model) = open(&Tiny::new("llama", sizes));
    model.feed(&TOKENS).unwrap();
    let before = model.logits().to_vec();
    std::fs::write(folder.path().join("a.gguf"), "").unwrap();
    model.reset();
    model.feed(&TOKENS).unwrap();
    assert_eq!(model.logits(), before);
}
