//! Sliding windows, Gemma 3 and Phi-3.

use serde_json::{Value, json};
use tempfile::tempdir;
use tensorkiln_import::decoder::{Checkpoint, Hyperparameters, Mode, NodeList, Storage};
use tensorkiln_ir::DType;

use super::tiny::{Tiny, VOCABULARY};
use super::{assert_close, assert_refused, logits, logits_of};

const SHORT: [f64; 3] = [1.0, 1.5, 2.0];
const LONG: [f64; 3] = [2.0, 4.0, 8.0];

fn gemma() -> Tiny {
    let config = json!({
        "sliding_window": 3, "sliding_window_pattern": 2, "query_pre_attn_scalar": 8,
        "rope_local_base_freq": 20.0, "rope_scaling": { "rope_type": "linear", "factor": 2.0 },
        "final_logit_softcapping": 3.0,
    });
    let keys = json!({
        "gemma3.attention.sliding_window_pattern": 2, "gemma3.rope.freq_base_swa": 20.0,
        "gemma3.rope.scaling.factor": 2.0, "gemma3.final_logit_softcapping": 3.0,
    });
    Tiny { gguf_keys: keys.as_object().unwrap().clone(), ..Tiny::new("gemma3_text", config) }
}

/// With longrope on three quarters of each head.
fn phi(original: usize) -> Tiny {
    let config = json!({
        "partial_rotary_factor": 0.75, "original_max_position_embeddings": original,
        "rope_scaling": { "type": "longrope", "short_factor": SHORT, "long_factor": LONG },
        "pad_token_id": null,
    });
    let keys = json!({
        "phi3.rope.dimension_count": 6, "phi3.rope.scaling.original_context_length": original,
        "phi3.rope.scaling.attn_factor":
            (1.0 + (48.0 / original as f64).ln() / (original as f64).ln()).sqrt(),
    });
    Tiny {
        gguf_keys: keys.as_object().unwrap().clone(),
        gguf_vectors: vec![
            ("rope_factors_short.weight", SHORT.into()),
            ("rope_factors_long.weight", LONG.into()),
        ],
        ..Tiny::new("phi3", config)
    }
}

#[test]
fn folders_gguf_files_and_written_lists_give_the_logits_of_transformers() {
    // The first logits of the last token, from transformers 5 in float32 on the same folders.
    for (tiny, want) in [
        (
            Tiny::new("phi3", json!({ "sliding_window": 2, "pad_token_id": null })),
            [0.62064, -1.9118, 0.30295],
        ),
        (gemma(), [0.98097, -2.31992, 0.31713]),
        (phi(12), [-0.15695, -1.15799, 0.89172]),
        (phi(4), [-0.19137, -0.90545, 0.76472]),
    ] {
        let folder = tempdir().unwrap();
        let file = tiny.write_gguf(&folder.path().join("a.gguf"), Storage::Plain(DType::F32));
        for path in [tiny.write_folder(folder.path(), DType::F32, 1), file] {
            let checkpoint = Checkpoint::open(&path).unwrap();
            let list = NodeList::of_checkpoint(&checkpoint).unwrap();
            let written = serde_json::from_str(&list.to_json().unwrap()).unwrap();
            assert_eq!(NodeList::from_json(written).unwrap(), list);
            list.lower(Mode::Backward).unwrap().lower(Mode::Backward).unwrap();
            let got = logits_of(&list, &checkpoint, 4).unwrap();
            assert_close(&got[5 * VOCABULARY..][..3], &want, 2e-5);
        }
    }
}

#[test]
fn a_gemma_that_also_sees_pictures_is_read_as_its_text_model() {
    let from_folder = |tiny: &Tiny| {
        let folder = tempdir().unwrap();
        logits(&tiny.write_folder(folder.path(), DType::F32, 1), 6).unwrap()
    };
    for prefix in ["language_model.model.", "model.language_model."] {
        let mut tiny = gemma();
        tiny.config = json!({ "model_type": "gemma3", "text_config": tiny.config,
            "architectures": ["Gemma3ForConditionalGeneration"] });
        tiny.tensors.iter_mut().for_each(|it| it.name = it.name.replacen("model.", prefix, 1));
        tiny.tensors.push(gemma().tensors.remove(1));
        tiny.tensors.last_mut().unwrap().name = "vision_tower.norm.weight".to_owned();
        assert_eq!(from_folder(&tiny), from_folder(&gemma()));
    }
}

#[test]
fn each_family_says_in_its_own_way_which_layers_slide() {
    let read = |architecture, changes: Value| {
        Hyperparameters::from_config(&Tiny::new(architecture, changes).config)
    };
    let mixed = ["full_attention", "sliding_attention"];
    for (architecture, changes, windows) in [
        ("mistral", json!({}), [Some(4096); 2]),
        ("mistral", json!({ "sliding_window": null }), [None; 2]),
        ("mistral", json!({ "sliding_window": 8, "layer_types": mixed }), [None, Some(8)]),
        ("qwen2", json!({ "sliding_window": 8, "max_window_layers": 0 }), [None; 2]),
        (
            "qwen2",
            json!({ "use_sliding_window": true, "max_window_layers": 1 }),
            [None, Some(4096)],
        ),
        ("qwen3", json!({ "use_sliding_window": true, "layer_types": mixed }), [None, Some(4096)]),
        ("gemma3_text", json!({ "sliding_window_pattern": 2 }), [Some(4096), None]),
        ("phi3", json!({ "sliding_window": 8 }), [Some(8); 2]),
    ] {
        let model = read(architecture, changes).unwrap();
        assert_eq!((&model.windows[..], model.context), (&windows[..], 48), "{architecture}");
    }
    assert_refused(read("mistral", json!({ "sliding_window": 0 })), "sees nothing");
    assert_refused(read("mistral", json!({ "layer_types": mixed[..1] })), "lists 1 of 2 layers");
    let rope = json!({ "type": "su", "short_factor": SHORT, "long_factor": LONG });
    assert_refused(read("phi3", json!({ "rope_scaling": rope })), "needs 4 short factors");
    let model = Hyperparameters::from_config(&phi(12).config).unwrap();
    assert_eq!(NodeList::standard(&model).unwrap().default_context(), 12);
}
