//! What steers an answer, and what ends it.

use serde_json::json;
use tensorkiln::language::{End, Sampling};

use super::models::generated;
use super::prompts::{from_folder, from_gguf};
use super::tiny::END;

/// Makes the model say `ids`, after a prompt of one token.
fn saying(ids: impl IntoIterator<Item = u32>) -> Sampling {
    let ids = Vec::from_iter(ids);
    let settings = Sampling::new().temperature(0.0).max_tokens(ids.len());
    settings.logits_hook(move |so_far, logits| logits[ids[so_far.len() - 1] as usize] = 1e9)
}

#[test]
fn a_stop_string_spans_tokens_and_is_no_part_of_the_text() {
    let mut model = from_gguf(json!({}));
    let sampling = saying("xé ab aé!".bytes().map(u32::from).chain([257, 258, 120]));
    for (stop, text, end) in [
        ("aé", "xé ab ", End::StopText),
        ("bc", "xé ab aé!a", End::StopText),
        ("cxy", "xé ab aé!abcx", End::MaxTokens),
        ("<s>", "xé ab aé!abc", End::StopToken),
    ] {
        let (_, said, ended) = generated(&mut model, &[97], &sampling.clone().stop_text(stop));
        assert_eq!((&*said, ended), (text, Some(end)));
    }
}

#[test]
fn tokens_give_their_bytes() {
    let mut model = from_gguf(json!({}));
    assert!((0..=255).all(|byte| model.token_bytes(byte.into()).unwrap() == [byte]));
    assert_eq!(model.token_bytes(END).unwrap(), b"</s>");
    assert!(crate::failure(model.token_bytes(260)).contains("token 260 is not among"));
    let tokens = model.generate(&[97], &saying([0xc3, 0xa9])).unwrap();
    let tokens = Vec::from_iter(tokens.flatten().map(|token| (token.bytes, token.text)));
    assert_eq!(tokens, [(vec![0xc3], String::new()), (vec![0xa9], "é".to_owned())]);

    let model = from_gguf(json!({
        "ggml.model": "llama", "ggml.tokens": ["<unk>", "<0xC3>", "\u{2581}a"],
        "ggml.token_type": [2, 6, 1], "ggml.scores": vec![0.5; 3],
    }));
    assert_eq!([1, 2].map(|id| model.token_bytes(id).unwrap()), [&b"\xc3"[..], b" a"]);
    assert!(crate::failure(model.decode(&[3])).contains("token 3 is not among"));
}

#[test]
fn biases_and_penalties_add_up_and_bad_ones_are_refused() {
    let mut model = from_gguf(json!({}));
    let biased = Sampling::new().temperature(0.0).logit_bias(1, 900.0).logit_bias(2, 750.0);
    let mut ids = |sampling: Sampling| generated(&mut model, &[1], &sampling.max_tokens(4)).0;
    assert_eq!(ids(biased.clone()), [1; 4]);
    assert_eq!(ids(biased.clone().presence_penalty(200.0)), [1, 2, 1, 1]);
    assert_eq!(ids(biased.clone().frequency_penalty(100.0)), [1, 1, 2, 1]);
    assert_eq!(ids(biased.clone().logit_bias(1, f32::NEG_INFINITY)), [2; 4]);
    for (sampling, words) in [
        (biased.clone().logit_bias(260, 1.0), "a bias: token 260"),
        (biased.clone().logit_bias(1, f32::NAN), "cannot be NaN"),
        (biased.clone().stop_token(260), "a stop token: token 260"),
        (biased.clone().stop_text(""), "is empty"),
        (biased.clone().min_p(2.0), "min p must be"),
        (biased.presence_penalty(f32::INFINITY), "must be finite"),
    ] {
        assert!(crate::failure(model.generate(&[1], &sampling)).contains(words), "{words}");
    }
}

#[test]
fn the_models_settings_are_the_defaults() {
    let answer = |config, sampling: Sampling| {
        let mut model = from_folder(json!({ "generation_config.json": config }));
        generated(&mut model, &[97], &sampling.seed(1)).0
    };
    let short = Sampling::new().max_tokens(9);
    let greedy = answer(json!({}), short.clone().temperature(0.0));
    let hot = answer(json!({}), short.clone().temperature(9.0).top_k(0));
    assert_ne!(greedy, hot);
    let only_the_best = json!({ "do_sample": false, "temperature": 9, "max_new_tokens": 9 });
    assert_eq!(answer(only_the_best.clone(), Sampling::new()), greedy);
    assert_eq!(answer(only_the_best, Sampling::new().temperature(9.0).top_k(0)), hot);
    assert_eq!(answer(json!({ "do_sample": true, "temperature": 9, "top_k": 0 }), short), hot);
}

#[cfg(feature = "json-schema")]
#[test]
fn a_schema_allows_only_its_json() {
    let mut model = from_gguf(json!({}));
    let schema = json!({
        "type": "object", "required": ["b", "a"], "additionalProperties": false,
        "properties": { "b": { "enum": ["é", "abc"] }, "a": { "type": "boolean" } },
    });
    let digit = json!({ "type": "integer", "minimum": 1, "maximum": 12 });
    for seed in 0..6 {
        let mut answer = |schema: &serde_json::Value| {
            let sampling = Sampling::new().temperature(9.0).seed(seed);
            let (_, text, end) =
                generated(&mut model, &[97], &sampling.json_schema(&schema.to_string()).unwrap());
            (serde_json::from_str::<serde_json::Value>(&text).unwrap(), end)
        };
        let (object, end) = answer(&schema);
        assert!((object["b"] == "é" || object["b"] == "abc") && object["a"].is_boolean());
        assert_eq!(end, Some(End::JsonComplete));
        assert!((1..=12).contains(&answer(&digit).0.as_u64().unwrap()));
    }
    for schema in ["{", "[]", r#"{"type": "wobble"}"#, r#"{"type": "array", "uniqueItems": true}"#]
    {
        assert!(crate::failure(Sampling::new().json_schema(schema)).contains("JSON schema"));
    }
}
