//! The JSON of a decoder: a configuration, an index of shards, or a list of nodes.

#![no_main]

use tensorkiln_import::decoder::{
    Hyperparameters, Inference, Mode, NodeList, inference_graph, shard_names,
};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(json) = serde_json::from_slice(data) else { return };
    let _ = (Hyperparameters::from_config(&json), shard_names(&json));
    let Ok(list) = NodeList::from_json(json) else { return };
    list.to_json().unwrap();
    let inference = Inference { mode: Mode::Decode, context: 1, all_logits: false };
    if let Ok(graph) = inference_graph(&list, None, inference) {
        graph.verify().unwrap();
    }
});
