use serde_json::{Value, json};
use tensorkiln_import::decoder::{Hyperparameters, Mode, NodeList};

use super::assert_refused;
use super::tiny::Tiny;

const SAMPLE: &str = include_str!("sample-v2.json");

fn standard() -> Value {
    let model = Hyperparameters::from_config(&Tiny::new("llama", json!({})).config).unwrap();
    written(&NodeList::standard(&model).unwrap())
}

fn written(list: &NodeList) -> Value {
    serde_json::from_str(&list.to_json().unwrap()).unwrap()
}

#[test]
fn the_stored_sample_is_written_back_with_its_unknown_keys() {
    let sample: Value = serde_json::from_str(SAMPLE).unwrap();
    let list = NodeList::from_json(sample.clone()).unwrap();
    assert_eq!(list.nodes[0].bound("gamma"), Some("ln1_gamma"));
    assert_eq!(written(&list), sample);
}

#[test]
fn lowering_picks_nodes_by_condition_and_flag() {
    let mut json = standard();
    let conditions =
        ["prefill_only", "mode == decode", "inference_only", "training_enabled", "backward_only"];
    for (position, condition) in conditions.into_iter().enumerate() {
        json["nodes"][position]["condition"] = condition.into();
    }
    json["nodes"][5]["flags"] = 3.into();
    let list = NodeList::from_json(json).unwrap();
    let first_layer = |mode| {
        let lowered = list.lower(mode).unwrap();
        assert_eq!(NodeList::from_json(written(&lowered)).unwrap(), lowered);
        let nodes = lowered.nodes.into_iter().filter(|node| node.layer == 0);
        nodes.map(|node| format!("{}:{}", node.op, node.flags)).collect::<Vec<_>>()
    };
    assert_eq!(
        first_layer(Mode::Prefill)[..4],
        ["rmsnorm:2", "rope:2", "residual_add:3", "rmsnorm:2"]
    );
    assert_eq!(first_layer(Mode::Decode)[..3], ["qkv_project:2", "rope:2", "residual_add:3"]);
    assert_eq!(first_layer(Mode::Backward)[4..], ["rmsnorm:0", "attn_proj:0", "attention:0"]);
}

#[test]
fn the_memory_plan_shares_aliases_and_leaves_gradients_to_backward_mode() {
    let list = NodeList::from_json(standard()).unwrap();
    let placed = |mode, name: &str| {
        let plan = list.lower(mode).unwrap().memory_plan.unwrap();
        let found = plan.buffers.into_iter().find(|buffer| buffer.name == name).unwrap();
        found.enabled.then_some((found.offset_bytes, found.size_bytes))
    };
    assert_eq!(placed(Mode::Decode, "lm_head_weight"), Some((0, 260 * 32 * 4)));
    assert_eq!(placed(Mode::Decode, "rope_cos_cache"), Some((128, 16)));
    assert_eq!(placed(Mode::Prefill, "embedded_input"), Some((0, 48 * 128)));
    assert_eq!(placed(Mode::Prefill, "d_token_emb"), None);
    assert_eq!(placed(Mode::Backward, "d_token_emb"), Some((0, 260 * 32 * 4)));
    assert_refused(list.lower(Mode::Backward).unwrap().lower(Mode::Decode), "backward list");
}

#[test]
fn broken_lists_name_the_fault() {
    let binding = json!({ "arg": "a", "buffer": "input" });
    for (pointer, value, words) in [
        ("/version", json!(3), "version 3"),
        ("/nodes/1/bindings/1/buffer", json!("wz"), "node 1 (qkv_project of layer 0)"),
        ("/nodes/1/bindings/1/buffer", json!("wz"), "\"wq\" is bound to \"wz\""),
        ("/nodes/0/bindings", json!(vec![&binding; 25]), "25 bindings, and the limit is 24"),
        ("/nodes/0/bindings", json!(vec![&binding; 2]), "bound twice"),
        ("/nodes/0/condition", json!("sunny"), "\"sunny\" is no condition"),
        ("/nodes/0/condition", json!("has_pos_emb"), "is no condition"),
        ("/nodes/0/layer", json!(2), "only 2 layers"),
        ("/nodes/0/kernel_dtype", json!("iq1_s"), "iq1_s"),
        ("/buffers/0/alias_of", json!("lm_head_weight"), "circle"),
        ("/buffers/0/shape/0/dim", json!("width"), "no dimension \"width\""),
        ("/buffers/1/name", json!("token_emb"), "two buffers"),
        ("/config/hidden_size", json!(64), "the config says 64"),
    ] {
        let mut json = standard();
        *json.pointer_mut(pointer).unwrap() = value;
        assert_refused(NodeList::from_json(json), words);
    }
    for (key, limit) in [("inputs", 8), ("outputs", 4)] {
        let mut json = standard();
        json["nodes"][0][key] = json!(vec![0; limit + 1]);
        assert_refused(NodeList::from_json(json), &format!("{key}, and the limit is {limit}"));
    }
}
