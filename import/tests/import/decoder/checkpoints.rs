use std::fs;

use serde_json::json;
use tempfile::tempdir;
use tensorkiln_import::decoder::gguf::Gguf;
use tensorkiln_import::decoder::{Checkpoint, Hyperparameters, NodeList, Storage, WeightType};
use tensorkiln_ir::{Bytes, DType, Encoding};

use super::tiny::Tiny;
use super::{assert_refused, logits};

const F32: Storage = Storage::Plain(DType::F32);

#[test]
fn weights_are_mapped_and_keep_their_type() {
    let (folder, tiny) = (tempdir().unwrap(), Tiny::new("llama", json!({})));
    let file = tiny.write_gguf(&folder.path().join("a.gguf"), Storage::Blocks(Encoding::Q5_0));
    let shards = tiny.write_folder(folder.path(), DType::BF16, 2);
    for (path, dtype) in [(file, WeightType::Blocks(Encoding::Q5_0)), (shards, WeightType::Bf16)] {
        let checkpoint = Checkpoint::open_with(&path, tensorkiln_ir::FileAccess::Map).unwrap();
        assert!(checkpoint.tensors().values().all(|tensor| tensor.bytes.is_mapped()));
        let list = NodeList::of_checkpoint(&checkpoint).unwrap();
        assert_eq!((list.nodes[1].kernel_dtype, list.buffer("w2").unwrap().dtype), (dtype, dtype));
    }
}

#[test]
fn configs_that_would_give_wrong_answers_are_refused_by_name() {
    for (changes, words) in [
        (json!({ "model_type": "gemma" }), "architecture \"gemma\""),
        (json!({ "architectures": ["LlamaForSequenceClassification"] }), "SequenceClassification"),
        (json!({ "hidden_act": "gelu" }), "activation \"gelu\""),
        (json!({ "rope_scaling": { "type": "axial" } }), "\"axial\""),
        (json!({ "rope_scaling": { "type": "linear" } }), "factor"),
        (json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        (json!({ "quantization_config": { "quant_method": "awq" } }), "\"awq\""),
        (json!({ "is_causal": false }), "is_causal"),
        (json!({ "per_layer_config": { "1": { "rms_norm_eps": 1 } } }), "per_layer_config"),
        (json!({ "layer_types": ["chunked_attention"] }), "\"chunked_attention\""),
        (json!({ "rope_parameters": { "full_attention": {} } }), "one type of layer"),
        (json!({ "num_key_value_heads": 3 }), "4 heads cannot share 3"),
        (json!({ "num_attention_heads": 0 }), "number of heads is 0"),
        (json!({ "vocab_size": null }), "vocab_size is missing"),
        (json!({ "vocab_size": "many" }), "vocab_size: invalid type"),
    ] {
        assert_refused(Hyperparameters::from_config(&Tiny::new("llama", changes).config), words);
    }
}

#[test]
fn inconsistent_folders_name_the_tensor_or_the_file() {
    let refused = |edit: &dyn Fn(&mut Tiny), words| {
        let (folder, mut tiny) = (tempdir().unwrap(), Tiny::new("qwen2", json!({})));
        edit(&mut tiny);
        assert_refused(logits(&tiny.write_folder(folder.path(), DType::F32, 1), 1), words);
    };
    refused(&|tiny| drop(tiny.tensors.pop()), "no tensor \"model.layers.1.mlp.down_proj.weight\"");
    refused(&|tiny| drop(tiny.tensors.remove(2)), "no tensor \"lm_head.weight\"");
    refused(&|tiny| tiny.config["intermediate_size"] = 48.into(), "[64, 32], where [48, 32]");
    refused(
        &|tiny| tiny.config["num_hidden_layers"] = 1.into(),
        "\"model.layers.1.input_layernorm",
    );

    let (folder, tiny) = (tempdir().unwrap(), Tiny::new("llama", json!({})));
    assert_refused(logits(&tiny.write_folder(folder.path(), DType::I8, 2), 1), "weight type i8");
    let shard = tiny.write_folder(folder.path(), DType::F32, 2).join("model-2-of-2.safetensors");
    let bytes = fs::read(&shard).unwrap();
    fs::write(&shard, &bytes[..bytes.len() - 1]).unwrap();
    assert_refused(logits(folder.path(), 1), "model-2-of-2.safetensors");
    let outside = json!({ "weight_map": { "a": "../model.safetensors" } }).to_string();
    fs::write(folder.path().join("model.safetensors.index.json"), outside).unwrap();
    assert_refused(logits(folder.path(), 1), "not the name of a file in its folder");
}

#[test]
fn a_config_with_a_byte_order_mark_is_read() {
    let (folder, tiny) = (tempdir().unwrap(), Tiny::new("llama", json!({})));
    let config = tiny.write_folder(folder.path(), DType::F32, 1).join("config.json");
    fs::write(&config, format!("\u{feff}{:#}\r\n", tiny.config)).unwrap();
    assert_eq!(Checkpoint::open(&config).unwrap().hyperparameters.layers, 2);
}

#[test]
fn damaged_gguf_files_are_refused() {
    let (folder, mut tiny) = (tempdir().unwrap(), Tiny::new("llama", json!({})));
    let path = tiny.write_gguf(&folder.path().join("a.gguf"), F32);
    let whole = fs::read(&path).unwrap();
    let parse = |bytes: &[u8]| Gguf::parse(&Bytes::from_vec(bytes.to_vec()));
    for length in (4..6000).step_by(37) {
        assert_refused(parse(&whole[..length]), "cut short");
    }
    assert_refused(parse(&whole[..whole.len() - 1]), "tensor \"blk.1.ffn_down.weight\" ends at");
    let patched = |at: usize, bytes: &[u8]| {
        parse(&[&whole[..at], bytes, &whole[at + bytes.len()..]].concat())
    };
    assert_refused(patched(0, b"ggjt"), "not a GGUF file");
    assert_refused(patched(4, &[9]), "version 9");
    assert_refused(patched(24, &[255; 8]), "cut short");
    let name = b"token_embd.weight";
    let entry = whole.windows(name.len()).position(|bytes| bytes == name).unwrap() + name.len();
    assert_refused(patched(entry + 4, &[255; 16]), "cut short");
    assert_refused(patched(entry + 20, &[16]), "\"token_embd.weight\": the weight type iq2_xxs");
    assert_refused(patched(entry + 20, &[12]), "a row of 32 is not made of q4_k blocks");

    tiny.gguf_keys.insert("general.architecture".into(), "mamba".into());
    assert_refused(Checkpoint::open(&tiny.write_gguf(&path, F32)), "architecture \"mamba\"");
}

#[test]
fn a_split_gguf_file_is_read_from_its_first_part() {
    let (folder, mut first) = (tempdir().unwrap(), Tiny::new("llama", json!({})));
    let want = logits(&first.write_gguf(&folder.path().join("a.gguf"), F32), 6).unwrap();
    first.gguf_keys.insert("split.count".into(), 2.into());
    let tensors = first.tensors.split_off(9);
    let second =
        Tiny { tensors, gguf_keys: first.gguf_keys.clone(), ..Tiny::new("llama", json!({})) };
    let first = first.write_gguf(&folder.path().join("a-00001-of-00002.gguf"), F32);
    assert_refused(logits(&first, 6), "a-00002-of-00002.gguf");
    let second = second.write_gguf(&folder.path().join("a-00002-of-00002.gguf"), F32);
    assert_eq!(logits(&first, 6).unwrap(), want);
    assert_refused(logits(&second, 6), "one of 2 parts");
}

#[test]
fn configs_that_say_the_same_in_other_ways_are_read_alike() {
    let read = |changes| Hyperparameters::from_config(&Tiny::new("llama", changes).config).unwrap();
    let yarn = |more: serde_json::Value| {
        let mut rope =
            json!({ "type": "yarn", "factor": 4, "original_max_position_embeddings": 12 });
        rope.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        rope
    };
    let plain = json!({ "rope_scaling": yarn(json!({})) });
    for (one, other) in [
        (json!({ "hidden_act": "swish", "sliding_window": 2 }), json!({})),
        (
            json!({ "rope_scaling": {}, "rope_parameters": { "rope_theta": 7 } }),
            json!({ "rope_theta": 7 }),
        ),
        (json!({ "rope_scaling": {}, "rope_parameters": yarn(json!({})) }), plain.clone()),
        (json!({ "rope_scaling": yarn(json!({ "factor": null, "beta_fast": 0 })) }), plain.clone()),
        (
            json!({ "rope_scaling": yarn(json!({ "original_max_position_embeddings": 5 })),
                "original_max_position_embeddings": 12 }),
            plain,
        ),
        (
            json!({ "rope_scaling": yarn(json!({ "mscale": 2, "mscale_all_dim": 2 })) }),
            json!({ "rope_scaling": yarn(json!({ "attention_factor": 1 })) }),
        ),
    ] {
        assert_eq!(read(one), read(other));
    }
}

#[test]
fn heads_and_biases_count_as_in_transformers() {
    let from_folder = |tiny: &Tiny| {
        let folder = tempdir().unwrap();
        logits(&tiny.write_folder(folder.path(), DType::F32, 1), 4).unwrap()
    };
    let mut tied = Tiny::new("llama", json!({}));
    let want = from_folder(&tied);
    tied.tensors[0].name = "lm_head.weight".into();
    assert_eq!(from_folder(&tied), want);

    let mut tiny = Tiny::new("qwen2", json!({}));
    let with_biases = from_folder(&tiny);
    tiny.config["tie_word_embeddings"] = true.into();
    assert_eq!(from_folder(&tiny), with_biases);
    tiny.config["model_type"] = "llama".into();
    let without = from_folder(&tiny);
    tiny.config["attention_bias"] = true.into();
    assert!(from_folder(&tiny) == with_biases && without != with_biases);
    tiny.tensors.retain(|tensor| !tensor.name.ends_with(".bias"));
    assert_eq!(from_folder(&tiny), without);
}

#[test]
fn fused_queries_keys_and_values_are_taken_apart() {
    let (folder, mut tiny) = (tempdir().unwrap(), Tiny::new("qwen2", json!({})));
    tiny.tensors.retain(|it| !it.name.contains("k_proj") && !it.name.contains("v_proj"));
    for tensor in tiny.tensors.iter_mut().filter(|it| it.name.contains("q_proj")) {
        (tensor.gguf_name, tensor.shape[0]) = (tensor.gguf_name.replace("_q.", "_qkv."), 64);
    }
    let path = tiny.write_gguf(&folder.path().join("a.gguf"), Storage::Blocks(Encoding::Q8_0));
    let file = Gguf::parse(&Bytes::from_vec(fs::read(&path).unwrap())).unwrap();
    let checkpoint = Checkpoint::open(&path).unwrap();
    for kind in ["weight", "bias"] {
        let parts =
            ["q", "k", "v"].map(|it| &checkpoint.tensors()[&format!("blk.1.attn_{it}.{kind}")]);
        assert_eq!(parts.map(|part| part.shape[0]), [32, 16, 16]);
        let fused = &file.tensors[&format!("blk.1.attn_qkv.{kind}")];
        assert!(parts.map(|part| &part.bytes[..]).concat() == fused.bytes[..]);
    }
}

#[test]
fn gguf_keys_of_another_computation_are_refused() {
    let folder = tempdir().unwrap();
    let open = |key: &str, value| {
        let mut tiny = Tiny::new("llama", json!({}));
        tiny.gguf_keys.insert(format!("llama.{key}"), value);
        Checkpoint::open(&tiny.write_gguf(&folder.path().join("a.gguf"), F32))
    };
    for (key, usual, other) in [
        ("attention.causal", json!(true), json!(false)),
        ("attention.scale", json!(8f64.sqrt().recip()), json!(0.5)),
        ("final_logit_softcapping", json!(0.0), json!(30.0)),
        ("attention.head_count_kv", json!([2, 2]), json!([2, 1])),
    ] {
        open(key, usual).unwrap();
        assert_refused(open(key, other), key);
    }
}
