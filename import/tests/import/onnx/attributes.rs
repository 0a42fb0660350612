//! Every attribute and input is read or refused, and is read as ONNX Runtime reads it.

use super::*;

fn one_node(node: &str) -> String {
    format!("input x f32[1,1,4]\nconst w f32[1,1,2] 1\ny = {node}\noutput y")
}

#[test]
fn what_an_operator_does_not_read_is_refused() {
    let cases = [
        ("Relu(x) alpha=0.5", "\"alpha\" is not supported"),
        ("Relu(x, w)", "input 1, \"w\", is not supported"),
        ("Softmax(x) axis=1 axis=2", "\"axis\" is given twice"),
        ("com.microsoft.Gelu(x) approximate='tanh'", "\"approximate\" is not supported"),
        ("ReduceSum(x) keepdims=2", "must be 0 or 1"),
        ("Conv(x, w) kernel_shape=[3]", "kernel_shape is [3]"),
        ("Split(x) axis=2 num_outputs=2", "num_outputs is 2"),
    ];
    for (node, cause) in cases {
        assert_says(refusal(18, &one_node(node)), &["\"y\"", cause]);
    }
}

#[test]
fn what_cannot_change_a_result_is_accepted() {
    for node in ["Cast(x) to=1 saturate=1", "Dropout(x) seed=3", "Identity(x, ,) __note='a'"] {
        check(19, &one_node(node), &["f32[1,1,4] 2"], &["f32[1,1,4] 2"]);
    }
}

#[test]
fn the_last_version_of_a_domain_counts() {
    let mut stored = model(11, "input x f32[1,2,2]\ny = Softmax(x) axis=1\noutput y");
    stored.opsets.push(proto::Opset { domain: "ai.onnx".into(), version: 13 });
    check_model(&stored, &arrays(&["f32[1,2,2] 3"]), &arrays(&["f32[1,2,2] 0.5"]));
}

#[test]
fn an_old_batch_norm_trains_if_it_has_the_outputs() {
    let text = "input x f32[2,1]
        const one f32[1] 1
        const zero f32[1] 0
        y mean variance = BatchNormalization(x, one, zero, zero, one)
        output y";
    check(9, text, &["f32[2,1] 10 30"], &["f32[2,1] -1 1"]);
}

#[test]
fn a_sequence_of_no_steps_ends_in_zeros() {
    let text = "input x f32[1,2,1]
        const w f32[1,1,1] 1
        const lengths i32[2] 1 0
        const first f32[1,2,1] 1
        all last = RNN(x, w, w, , lengths, first) hidden_size=1 clip=-1.0
        output last";
    check(14, text, &["f32[1,2,1] 20"], &["f32[1,2,1] 1 0"]);
}

#[test]
fn the_last_query_of_a_causal_cross_attention_sees_every_key() {
    let text = "input q f32[1,n,1]
        const k f32[1,3,1] 0
        const v f32[1,3,1] 1 2 6
        y = com.microsoft.MultiHeadAttention(q, k, v) num_heads=1 unidirectional=1
        output y";
    check(21, text, &["f32[1,1,1] 0"], &["f32[1,1,1] 3"]);
    check(21, text, &["f32[1,2,1] 0"], &["f32[1,2,1] 1 3"]);
}

#[test]
fn wide_tables_are_read_in_rows_of_the_features_that_turn() {
    let text = "input at i64[1,1]
        const x f32[1,1,4] 1
        const cos f32[2,2] 2 3 4 5
        const sin f32[2,2] 0
        y = com.microsoft.RotaryEmbedding(x, at, cos, sin) num_heads=1 rotary_embedding_dim=2
        output y";
    check(21, text, &["i64[1,1] 1"], &["f32[1,1,4] 3 3 1 1"]);
    check_fault(21, text, &["i64[1,1] -1"], &["out of range"]);
}

#[test]
fn a_layer_that_shares_a_cache_adds_nothing_to_it() {
    let text = "input new f32[1,n,1]
        input last i32[1]
        const q f32[1,1,1] 0
        const past f32[1,1,3,1] 1 3 8
        const total i32[] 2
        y keys = com.microsoft.GroupQueryAttention(q, new, new, past, past, last, total) num_heads=1 kv_num_heads=1
        output y keys";
    check(21, text, &["f32[1,0,1]", "i32[1] 1"], &["f32[1,1,1] 2", "f32[1,1,3,1] 1 3 0"]);
    check(21, text, &["f32[1,1,1] 7", "i32[1] 1"], &["f32[1,1,1] 4", "f32[1,1,3,1] 1 7 0"]);
    check_fault(21, text, &["f32[1,1,1] 7", "i32[1] 2"], &["seqlens_k"]);
}

#[test]
fn a_prompt_counts_on_from_its_first_position() {
    let text = "input at i64[1,2]
        const x f32[1,2,2] 1
        const last i32[1] 1
        const total i32[] 2
        const cos f32[4,1] 10 11 12 13
        const sin f32[4,1] 0
        y keys = com.microsoft.GroupQueryAttention(x, x, x, , , last, total, cos, sin, at) num_heads=1 kv_num_heads=1 do_rotary=1
        output keys";
    check(21, text, &["i64[1,2] 2 0"], &["f32[1,1,2,2] 12 12 13 13"]);
}
