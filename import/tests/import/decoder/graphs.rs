use serde_json::{Value, json};
use tempfile::tempdir;
use tensorkiln_import::decoder::{Checkpoint, Hyperparameters, Inference, Mode, NodeList, Storage};
use tensorkiln_import::decoder::{inference_graph, training_graph};
use tensorkiln_ir::graph::interpret;
use tensorkiln_ir::{Array, DType, Encoding, Scalar};

use super::tiny::{Tiny, VOCABULARY, seeded, seeded_blocks};
use super::{TOKENS, assert_close, assert_refused, logits, logits_of};

#[test]
fn each_architecture_gives_the_logits_of_transformers() {
    let llama3 = json!({ "rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0,
        "high_freq_factor": 4.0, "original_max_position_embeddings": 32 });
    let yarn = json!({ "type": "yarn", "factor": 3.0, "original_max_position_embeddings": 16 });
    let linear = json!({ "rope_type": "linear", "factor": 2.0, "rope_theta": 50.0 });
    // The first logits of the last token, from transformers 5 in float32 on the same folders.
    let cases: [(&str, Value, [f32; 3]); 7] = [
        ("llama", json!({}), [0.53784, -0.70409, -1.04086]),
        (
            "llama",
            json!({ "rope_scaling": llama3, "tie_word_embeddings": false }),
            [0.24434, 0.49305, -0.06608],
        ),
        (
            "llama",
            json!({ "rope_parameters": linear, "num_key_value_heads": 4 }),
            [0.03784, -0.32031, -0.41107],
        ),
        (
            "mistral",
            json!({ "sliding_window": 16, "num_key_value_heads": 1 }),
            [0.10212, -0.09902, 0.76554],
        ),
        ("qwen2", json!({}), [-0.35282, -0.70050, 0.89382]),
        ("qwen2", json!({ "rope_scaling": yarn }), [-0.34586, -0.59527, 0.85831]),
        ("qwen3", json!({}), [-0.52484, 0.06127, 1.92596]),
    ];
    for (architecture, changes, want) in cases {
        let folder = tempdir().unwrap();
        Tiny::new(architecture, changes).write_folder(folder.path(), DType::F32, 1);
        let got = logits(folder.path(), 4).unwrap();
        assert_close(&got[5 * VOCABULARY..][..3], &want, 2e-5);
    }
}

#[test]
fn shards_and_gguf_files_give_the_same_logits() {
    for architecture in ["llama", "qwen2", "qwen3"] {
        let (folder, tiny) = (tempdir().unwrap(), Tiny::new(architecture, json!({})));
        let want =
            logits(&tiny.write_folder(&folder.path().join("one"), DType::F32, 1), 3).unwrap();
        // The seeded weights are exact in f16.
        let shards = tiny.write_folder(&folder.path().join("three"), DType::F16, 3);
        assert_close(&logits(&shards, 1).unwrap(), &want, 1e-5);
        let file = tiny.write_gguf(&folder.path().join("a.gguf"), Storage::Plain(DType::BF16));
        assert_close(&logits(&file, 6).unwrap(), &want, 1e-5);
    }
}

#[test]
fn blocks_decode_as_the_gguf_package_decodes_them() {
    // The sum of each value times its position plus one, from gguf.dequantize on the same bytes.
    let sums = [
        -147.300274,
        225.906715,
        -563.400307,
        -2410.078300,
        2292.715741,
        -346.334335,
        -472.949825,
        -1389.973831,
        2517.215195,
        204.294365,
        797.928460,
        -70.284777,
    ];
    assert_eq!(sums.len(), Encoding::GGUF.len());
    for (encoding, want) in Encoding::GGUF.iter().copied().zip(sums) {
        let values = encoding.dequantize(&Array::vector(seeded_blocks(encoding, 512, 7))).unwrap();
        let sum: f64 =
            values.iter().zip(1..).map(|(x, weight)| x.to_f64() * f64::from(weight)).sum();
        assert!((sum - want).abs() < 1e-5, "{encoding}: {sum} is not {want}");
    }
}

#[test]
fn f32_weights_become_bf16_only_if_no_bit_is_lost() {
    for (gguf_scale, narrows) in [(1.0, true), (1.0 + f64::from(f32::EPSILON), false)] {
        let (folder, tiny) =
            (tempdir().unwrap(), Tiny { gguf_scale, ..Tiny::new("llama", json!({})) });
        let path = tiny.write_gguf(&folder.path().join("a.gguf"), Storage::Plain(DType::F32));
        let checkpoint = Checkpoint::open(&path).unwrap();
        let wanted = Inference { mode: Mode::Prefill, context: 8, all_logits: false };
        let list = NodeList::of_checkpoint(&checkpoint).unwrap();
        let graph = inference_graph(&list, Some(&checkpoint), wanted).unwrap();
        assert_eq!(graph.nodes().iter().any(|node| node.ty.dtype == DType::BF16), narrows);
    }
}

#[test]
fn editing_a_node_changes_what_is_computed() {
    let folder = tempdir().unwrap();
    Tiny::new("llama", json!({})).write_folder(folder.path(), DType::F32, 1);
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let list = NodeList::of_checkpoint(&checkpoint).unwrap();
    let run = |edit: &dyn Fn(&mut NodeList)| {
        let mut list = list.clone();
        edit(&mut list);
        logits_of(&list, &checkpoint, 6)
    };
    let plain = run(&|_| ()).unwrap();
    let without_rope = run(&|list| list.nodes.retain(|node| node.op != "rope")).unwrap();
    assert_ne!(without_rope, plain);
    assert_eq!(run(&|list| list.config.rope_theta = 0.into()).unwrap(), without_rope);
    let decode_only = |list: &mut NodeList| {
        let ropes = list.nodes.iter_mut().filter(|node| node.op == "rope");
        ropes.for_each(|node| node.condition = Some("mode == decode".into()));
    };
    assert_eq!(run(&decode_only).unwrap(), without_rope);
    assert_ne!(run(&|list| list.nodes[0].bindings[1].buffer = "ln2_gamma".into()).unwrap(), plain);

    assert_refused(run(&|list| list.nodes.swap(0, 1)), "\"ln1_out\" is read before");
    assert_refused(run(&|list| list.nodes[3].op = "wobble".into()), "\"wobble\" is no op");
    assert_refused(run(&|list| list.nodes[0].bindings.truncate(1)), "\"gamma\" is not bound");
    assert_refused(run(&|list| list.nodes[0].bindings[2].buffer = "k".into()), "holds 16 values");
    assert_refused(run(&|list| list.nodes[0].bindings[1].buffer = "q".into()), "not a weight");
}

#[test]
fn the_last_token_alone_gets_the_same_logits_and_the_context_ends() {
    let folder = tempdir().unwrap();
    Tiny::new("qwen2", json!({})).write_folder(folder.path(), DType::F32, 1);
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let list = NodeList::of_checkpoint(&checkpoint).unwrap();
    let wanted = Inference { mode: Mode::Prefill, context: 8, all_logits: false };
    let graph = inference_graph(&list, Some(&checkpoint), wanted).unwrap();
    let run = |position| {
        let position = Array::scalar(Scalar::from_i64(DType::I64, position));
        let cache = Array::from_vec(vec![0f32; 128], &[2, 8, 8]).unwrap();
        interpret(
            &graph,
            &[vec![Array::vector(TOKENS.to_vec()), position], vec![cache; 4]].concat(),
        )
    };
    let all = logits(folder.path(), 6).unwrap();
    assert_close(&run(0).unwrap()[0].to_vec().unwrap(), &all[5 * VOCABULARY..], 1e-6);
    assert_refused(run(3), "only 8 tokens");
}

#[test]
fn backward_mode_agrees_with_finite_differences() {
    let sizes = json!({ "hidden_size": 6, "intermediate_size": 5, "head_dim": 4, "vocab_size": 7,
        "tie_word_embeddings": true });
    let model = Hyperparameters::from_config(&Tiny::new("qwen3", sizes).config).unwrap();
    let graph = training_graph(&NodeList::standard(&model).unwrap(), None, DType::F64).unwrap();
    let mut next = seeded(1);
    let mut draw = |shape: &[usize]| {
        let value = |_| Scalar::from_f64(DType::F64, f64::from(next() % 1000) / 500.0 - 1.0);
        Array::from_fn(DType::F64, shape.to_vec(), value)
    };
    let mut inputs = vec![Array::vector(vec![1i64, 5, 1]), Array::vector(vec![5i64, 1, 6])];
    inputs.extend(
        graph.inputs[2..].iter().map(|it| draw(&graph[it.value].ty.fixed_shape().unwrap())),
    );
    let outputs = interpret(&graph, &inputs).unwrap();
    assert_eq!(outputs.len(), inputs.len() - 1);
    for (at, gradient) in (2..).zip(&outputs[1..]) {
        let (name, direction) = (&graph.inputs[at].name, draw(gradient.shape()));
        assert_eq!(graph.outputs[at - 1].name, format!("d_{name}"));
        let loss = |step: f64| {
            let moved = |i| inputs[at].get(i).to_f64() + step * direction.get(i).to_f64();
            let mut changed = inputs.clone();
            changed[at] =
                Array::from_vec((0..gradient.len()).map(moved).collect(), gradient.shape())
                    .unwrap();
            interpret(&graph, &changed).unwrap()[0].get(0).to_f64()
        };
        let slope = (loss(1e-6) - loss(-1e-6)) / 2e-6;
        let along: f64 =
            gradient.iter().zip(direction.iter()).map(|(a, b)| a.to_f64() * b.to_f64()).sum();
        assert!((slope - along).abs() < 1e-7, "{name}: {along} is not {slope}");
    }
}

#[test]
fn backward_mode_of_a_checkpoint_gives_its_next_token_loss() {
    let folder = tempdir().unwrap();
    Tiny::new("llama", json!({})).write_folder(folder.path(), DType::BF16, 1);
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let list = NodeList::of_checkpoint(&checkpoint).unwrap().lower(Mode::Backward).unwrap();
    let graph = training_graph(&list, Some(&checkpoint), DType::F32).unwrap();
    let inputs = [&TOKENS[..5], &TOKENS[1..]].map(|ids| Array::vector(ids.to_vec()));
    let surprise = |(row, &next): (&[f32], &i64)| {
        row.iter().map(|logit| logit.exp()).sum::<f32>().ln() - row[next as usize]
    };
    let all = logits(folder.path(), 6).unwrap();
    let want = all.chunks(VOCABULARY).zip(&TOKENS[1..]).map(surprise).sum::<f32>() / 5.0;
    assert_close(&interpret(&graph, &inputs).unwrap()[0].to_vec().unwrap(), &[want], 1e-5);
}
