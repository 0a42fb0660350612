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
    for (path, dtype) in [(file, WeightType::Q5_0), (shards, WeightType::Bf16)] {
        let checkpoint = Checkpoint::open_with(&path, tensorkiln_ir::Access::Map).unwrap();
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
        (json!({ "rope_scaling": { "type": "longrope" } }), "\"longrope\""),
        (json!({ "rope_scaling": { "type": "linear" } }), "factor"),
        (json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        (json!({ "quantization_config": { "quant_method": "awq" } }), "\"awq\""),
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
    assert_refused(patched(entry + 20, &[11]), "\"token_embd.weight\": the weight type q3_k");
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
