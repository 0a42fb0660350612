//! Tiny seeded decoders, written as Hugging Face folders and as GGUF files.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use tensorkiln_import::decoder::Storage;
use tensorkiln_import::decoder::gguf::{MAGIC, types};
use tensorkiln_import::tensors::safetensors;
use tensorkiln_ir::{Array, DType, Encoding, Scalar};

pub const VOCABULARY: usize = 260;
pub const START: u32 = 258;
pub const END: u32 = 259;
const TEMPLATE: &str = "{% for m in messages %}{{ bos_token + m.role + ':' + m.content.strip() }}\
    {{ eos_token }}{% endfor %}{% if add_generation_prompt %}{{ bos_token }}{% endif %}";

/// The same numbers in `0..2^32` on every run.
pub fn seeded(seed: usize) -> impl FnMut() -> u32 {
    let mut state = seed as u64 + 1;
    move || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 32) as u32
    }
}

/// Any bits are valid blocks, once their factors are finite. These give values of about 0.1.
pub fn seeded_blocks(encoding: Encoding, values: usize, seed: usize) -> Vec<u8> {
    let mut next = seeded(seed);
    let length = values / encoding.block_len() * encoding.block_bytes();
    let mut bytes: Vec<u8> = (0..length).map(|_| next() as u8).collect();
    let factors: &[f64] = match encoding {
        Encoding::Q8_0 => &[1e-3],
        Encoding::Q4_0 | Encoding::Q5_0 => &[1e-2],
        Encoding::Q4K => &[2e-4, 1.5e-3],
        Encoding::Q5K => &[1e-4, 1.5e-3],
        Encoding::Q6K | Encoding::IQ4XS => &[5e-5],
        Encoding::Q4_1 | Encoding::Q5_1 => &[8e-3, -9e-2],
        Encoding::Q2K => &[8e-3, 1.2e-2],
        _ => &[2e-3],
    };
    for block in bytes.chunks_mut(encoding.block_bytes()) {
        let jitter =
            (f64::from(next() % 64) + 32.0) / if next().is_multiple_of(2) { 64.0 } else { -64.0 };
        for (field, factor) in encoding.fields().factors().zip(factors) {
            let bits = Scalar::from_f64(DType::F16, factor * jitter).bits() as u16;
            block[field.start..][..2].copy_from_slice(&bits.to_le_bytes());
        }
    }
    bytes
}

pub struct Tensor {
    pub name: String,
    pub gguf_name: String,
    pub shape: Vec<usize>,
    seed: usize,
}

impl Tensor {
    fn values(&self) -> Vec<f64> {
        let (mut next, centre) = (seeded(self.seed), f64::from(self.name.ends_with("norm.weight")));
        let value = |_| centre + (f64::from(next() % 256) - 128.0) / 512.0;
        (0..self.shape.iter().product()).map(value).collect()
    }
}

pub struct Tiny {
    pub config: Value,
    pub tensors: Vec<Tensor>,
    /// Replace or add to the keys of the GGUF file.
    pub gguf_keys: Map<String, Value>,
    /// Multiplies the GGUF file's floats, which otherwise all fit `bf16`.
    pub gguf_scale: f64,
    /// Further tensors of the GGUF file, by name.
    pub gguf_vectors: Vec<(&'static str, Vec<f64>)>,
}

impl Tiny {
    /// A model of `architecture`, with `changes` made to its config.
    pub fn new(architecture: &str, changes: Value) -> Self {
        let (is_gemma, is_phi) = (architecture == "gemma3_text", architecture == "phi3");
        let mut config = json!({
            "model_type": architecture, "num_hidden_layers": 2, "hidden_size": 32,
            "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2,
            "head_dim": if architecture == "qwen3" { 16 } else { 8 }, "vocab_size": VOCABULARY,
            "max_position_embeddings": 48, "rms_norm_eps": 1e-5, "rope_theta": 100.0,
            "tie_word_embeddings": architecture == "llama" || is_gemma, "eos_token_id": END,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().cloned().unwrap_or_default());
        let size = |key: &str| config[key].as_u64().unwrap() as usize;
        let (hidden, inner, head) =
            (size("hidden_size"), size("intermediate_size"), size("head_dim"));
        let (queries, keys) =
            (size("num_attention_heads") * head, size("num_key_value_heads") * head);

        let mut tensors = Vec::new();
        let mut add = |name: String, gguf_name: String, shape: &[usize]| {
            tensors.push(Tensor { name, gguf_name, shape: shape.to_vec(), seed: tensors.len() });
        };
        add("model.embed_tokens.weight".into(), "token_embd.weight".into(), &[VOCABULARY, hidden]);
        add("model.norm.weight".into(), "output_norm.weight".into(), &[hidden]);
        if config["tie_word_embeddings"] == false {
            add("lm_head.weight".into(), "output.weight".into(), &[VOCABULARY, hidden]);
        }
        for layer in 0..size("num_hidden_layers") {
            let mut add = |name: &str, gguf_name: &str, kind: &str, shape: &[usize]| {
                let name = format!("model.layers.{layer}.{name}.{kind}");
                add(name, format!("blk.{layer}.{gguf_name}.{kind}"), shape);
            };
            add("input_layernorm", "attn_norm", "weight", &[hidden]);
            let (apart, fused) =
                ([("q", queries), ("k", keys), ("v", keys)], [("qkv", queries + 2 * keys)]);
            for &(letter, rows) in if is_phi { &fused[..] } else { &apart } {
                let (name, short) = (format!("self_attn.{letter}"), format!("attn_{letter}"));
                add(&format!("{name}_proj"), &short, "weight", &[rows, hidden]);
                if architecture == "qwen2" {
                    add(&format!("{name}_proj"), &short, "bias", &[rows]);
                }
                if (architecture == "qwen3" || is_gemma) && letter != "v" {
                    add(&format!("{name}_norm"), &format!("{short}_norm"), "weight", &[head]);
                }
            }
            add("self_attn.o_proj", "attn_output", "weight", &[hidden, queries]);
            if is_gemma {
                add("post_attention_layernorm", "post_attention_norm", "weight", &[hidden]);
                add("pre_feedforward_layernorm", "ffn_norm", "weight", &[hidden]);
                add("post_feedforward_layernorm", "post_ffw_norm", "weight", &[hidden]);
            } else {
                add("post_attention_layernorm", "ffn_norm", "weight", &[hidden]);
            }
            if is_phi {
                add("mlp.gate_up_proj", "ffn_up", "weight", &[2 * inner, hidden]);
            } else {
                add("mlp.gate_proj", "ffn_gate", "weight", &[inner, hidden]);
                add("mlp.up_proj", "ffn_up", "weight", &[inner, hidden]);
            }
            add("mlp.down_proj", "ffn_down", "weight", &[hidden, inner]);
        }
        Self { config, tensors, gguf_keys: Map::new(), gguf_scale: 1.0, gguf_vectors: Vec::new() }
    }

    /// Writes the model to the folder `folder`, in `shards` files.
    pub fn write_folder(&self, folder: &Path, dtype: DType, shards: usize) -> PathBuf {
        fs::create_dir_all(folder).unwrap();
        let write =
            |name: &str, json: &Value| fs::write(folder.join(name), json.to_string()).unwrap();
        write("config.json", &self.config);
        let mut index = Map::new();
        for (shard, tensors) in self.tensors.chunks(self.tensors.len().div_ceil(shards)).enumerate()
        {
            let part =
                if shards == 1 { String::new() } else { format!("-{}-of-{shards}", shard + 1) };
            let (file, mut arrays) = (format!("model{part}.safetensors"), Vec::new());
            for tensor in tensors {
                index.insert(tensor.name.clone(), file.clone().into());
                arrays.push((tensor.name.clone(), array(dtype, &tensor.shape, &tensor.values())));
            }
            safetensors::write(&arrays, &mut fs::File::create(folder.join(file)).unwrap()).unwrap();
        }
        if shards > 1 {
            write("model.safetensors.index.json", &json!({ "weight_map": index }));
        }
        let vocabulary: Map<_, _> = tokens().into_iter().zip((0..).map(Value::from)).collect();
        let special = |id: u32| {
            json!({ "id": id, "content": tokens()[id as usize], "special": true, "lstrip": false,
                "rstrip": false, "single_word": false, "normalized": false })
        };
        let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true });
        let tokenizer = json!({
            "added_tokens": [special(START), special(END)], "pre_tokenizer": bytes, "decoder": bytes,
            "model": { "type": "BPE", "vocab": vocabulary, "merges": ["a b", "ab c"] },
        });
        write("tokenizer.json", &tokenizer);
        let chat = json!({ "chat_template": TEMPLATE, "bos_token": "<s>", "eos_token": { "content": "</s>" } });
        write("tokenizer_config.json", &chat);
        folder.to_owned()
    }

    /// Writes the model to the file `path`, with matrices stored as `storage`.
    pub fn write_gguf(&self, path: &Path, storage: Storage) -> PathBuf {
        let architecture = self.config["model_type"].as_str().unwrap().trim_end_matches("_text");
        let kinds: Vec<u32> =
            (0..VOCABULARY as u32).map(|id| if id < START { 1 } else { 3 }).collect();
        let keys = json!({
            "general.architecture": architecture, "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "gpt-2", "tokenizer.ggml.tokens": tokens(),
            "tokenizer.ggml.token_type": kinds, "tokenizer.ggml.merges": ["a b", "ab c"],
            "tokenizer.ggml.bos_token_id": START, "tokenizer.ggml.eos_token_id": END,
            "tokenizer.chat_template": TEMPLATE,
        });
        let mut keys = keys.as_object().unwrap().clone();
        for (key, source) in [
            ("block_count", "num_hidden_layers"),
            ("context_length", "max_position_embeddings"),
            ("embedding_length", "hidden_size"),
            ("feed_forward_length", "intermediate_size"),
            ("attention.head_count", "num_attention_heads"),
            ("attention.head_count_kv", "num_key_value_heads"),
            ("attention.key_length", "head_dim"),
            ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
            ("rope.freq_base", "rope_theta"),
        ] {
            keys.insert(format!("{architecture}.{key}"), self.config[source].clone());
        }
        if let Some(window) = self.config["sliding_window"].as_u64() {
            keys.insert(format!("{architecture}.attention.sliding_window"), window.into());
        }
        keys.extend(self.gguf_keys.clone());

        let (mut file, mut data) = ([*MAGIC, 3u32.to_le_bytes()].concat(), Vec::new());
        let vectors = Vec::from_iter(self.gguf_vectors.iter().map(|(name, values)| Tensor {
            name: String::new(),
            gguf_name: (*name).to_owned(),
            shape: vec![values.len()],
            seed: 0,
        }));
        let tensors: Vec<_> = self.tensors.iter().chain(&vectors).collect();
        file.extend([tensors.len(), keys.len()].map(|n| (n as u64).to_le_bytes()).concat());
        for (key, value) in &keys {
            let (kind, bytes) = encode(value);
            file.extend([encode(&key[..].into()).1, kind.to_le_bytes().to_vec(), bytes].concat());
        }
        for tensor in tensors {
            let storage =
                if tensor.shape.len() == 1 { Storage::Plain(DType::F32) } else { storage };
            file.extend(encode(&tensor.gguf_name[..].into()).1);
            file.extend((tensor.shape.len() as u32).to_le_bytes());
            file.extend(tensor.shape.iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
            file.extend(types().find(|row| row.1 == storage).unwrap().0.to_le_bytes());
            data.resize(data.len().next_multiple_of(32), 0);
            file.extend((data.len() as u64).to_le_bytes());
            let values =
                Vec::from_iter(self.gguf_values(tensor).iter().map(|it| it * self.gguf_scale));
            data.extend(match storage {
                Storage::Plain(dtype) => array(dtype, &tensor.shape, &values).bytes().to_vec(),
                Storage::Blocks(encoding) => seeded_blocks(encoding, values.len(), tensor.seed),
            });
        }
        file.resize(file.len().next_multiple_of(32), 0);
        fs::write(path, [file, data].concat()).unwrap();
        path.to_owned()
    }

    /// A Llama's GGUF file interleaves the halves of each head of queries and keys, and a
    /// Gemma's has 1 added to its norms.
    fn gguf_values(&self, tensor: &Tensor) -> Vec<f64> {
        if let Some((_, values)) = self.gguf_vectors.iter().find(|it| it.0 == tensor.gguf_name) {
            return values.clone();
        }
        if self.config["model_type"] == "gemma3_text" && tensor.name.ends_with("norm.weight") {
            return tensor.values().iter().map(|value| value + 1.0).collect();
        }
        let (values, head) = (tensor.values(), self.config["head_dim"].as_u64().unwrap() as usize);
        let turned = tensor.name.contains("q_proj") || tensor.name.contains("k_proj");
        if self.config["model_type"] != "llama" || !turned {
            return values;
        }
        let rows: Vec<_> = values.chunks(values.len() / tensor.shape[0]).collect();
        let source = |row: usize| row / head * head + row % 2 * head / 2 + row % head / 2;
        (0..rows.len()).flat_map(|row| rows[source(row)].to_vec()).collect()
    }
}

fn array(dtype: DType, shape: &[usize], values: &[f64]) -> Array {
    Array::from_fn(dtype, shape.to_vec(), |at| Scalar::from_f64(dtype, values[at]))
}

/// A token for each byte, in byte-level BPE's alphabet, then two merged and two special ones.
pub fn tokens() -> Vec<String> {
    let mut stand_ins = '\u{100}'..;
    let letter = |byte: u8| match byte {
        33..=126 | 161..=172 | 174.. => char::from(byte).to_string(),
        _ => stand_ins.next().unwrap().to_string(),
    };
    (0..=255).map(letter).chain(["ab", "abc", "<s>", "</s>"].map(String::from)).collect()
}

/// A GGUF value's type and bytes.
fn encode(value: &Value) -> (u32, Vec<u8>) {
    let count = |count: usize| (count as u64).to_le_bytes();
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(text) => (8, [&count(text.len()), text.as_bytes()].concat()),
        Value::Array(items) => {
            let (kinds, bytes): (Vec<u32>, Vec<Vec<u8>>) = items.iter().map(encode).unzip();
            (9, [&kinds[0].to_le_bytes()[..], &count(items.len()), &bytes.concat()].concat())
        }
        _ if value.is_u64() => (4, (value.as_u64().unwrap() as u32).to_le_bytes().to_vec()),
        _ => (6, (value.as_f64().unwrap() as f32).to_le_bytes().to_vec()),
    }
}
