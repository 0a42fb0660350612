//! Bad models get a message that names the cause.

use super::*;

const SCALED: &str = "input x f32[n]\nconst w f32[64] 2\ny = Mul(x, w)\noutput y";

#[test]
fn a_file_that_is_no_model_is_told_for_what_it_is() {
    let whole = model(13, SCALED).encode_to_vec();
    let cases: [(&[u8], &str); 6] = [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (b"\xEF\xBB\xBF\r\n<!DOCTYPE html><title>404</title>", "web page"),
        (b"PK\x03\x04archive/data.pkl", "zip"),
        (b"\x08\x07", "no graph"),
        (&whole[..whole.len() / 2], "truncated"),
    ];
    for (bytes, cause) in cases {
        assert_says(Model::from_bytes(Bytes::from_vec(bytes.to_vec())).err().unwrap(), &[cause]);
    }
}

#[test]
fn no_prefix_of_a_model_is_a_model() {
    let whole = model(13, SCALED).encode_to_vec();
    for length in 0..whole.len() {
        let cut = Model::from_bytes(Bytes::from_vec(whole[..length].to_vec()));
        assert!(cut.and_then(|model| model.import(&Options::default())).is_err(), "{length} bytes");
    }
}

#[test]
fn every_unknown_operator_is_listed_at_once() {
    let message = refusal(
        13,
        "input x f32[1]
        input flag bool[]
        a = com.example.Wobble(x)
        b = com.example.Wobble(a)
        c = local.Wrapper(b)
        y = If(flag) then_branch=@side else_branch=@side
        output y
        graph side
        d = ai.onnx.ml.Blender(c)
        output d
        function Wrapper
        input p
        q = StringSplit(p)
        output q",
    );
    let names = ["com.example:Wobble (node \"a\" and 1 more)", "ai.onnx.ml:Blender", "StringSplit"];
    assert_says(message, &[&["3 operators are not supported"], &names[..]].concat());
}

#[test]
fn a_broken_graph_names_its_node() {
    let cases = [
        ("y = Add(x, z)\nz = Relu(y)", "cycle"),
        ("y = Add(x, lost)", "Add \"y\": no input, weight or node defines the tensor \"lost\""),
        ("y = Relu(x)\ny = Neg(x)", "two nodes define \"y\""),
        ("y = Add(x)", "Add \"y\": input 1"),
        ("y = Softmax(x) axis=5", "Softmax \"y\": f32[2, 3] has no axis 5"),
        ("y = Softmax(x) axis=0.5", "axis must be an integer"),
        ("y = MatMul(x, x)", "cannot be multiplied"),
        ("y = Cast(x) to=8", "strings"),
        ("y = Cast(x) to=17", "8-bit floats"),
        ("y = Gelu(x) approximate='fast'", "\"fast\""),
        ("other y = Relu(x)", "output 1"),
        ("y = com.microsoft.SkipLayerNormalization(x, x, x) novelty=1", "\"novelty\""),
    ];
    for (nodes, cause) in cases {
        assert_says(refusal(20, &format!("input x f32[2,3]\n{nodes}\noutput y")), &[cause]);
    }
    assert_says(refusal(1000, SCALED), &["opset 1000"]);
}

#[test]
fn a_weight_of_the_wrong_length_is_named() {
    let mut stored = model(13, SCALED);
    stored.graph.as_mut().unwrap().initializers[0].raw_data.truncate(128);
    assert_says(
        import(&stored, &Options::default()).unwrap_err(),
        &["\"w\"", "256 bytes, not 128"],
    );
}

#[test]
fn faults_at_run_time_name_their_node() {
    let lookup = load(13, "input at i64[n]\nconst table f32[3] 1\ny = Gather(table, at)\noutput y");
    let paint = load(13, "input size i64[2]\nconst one f32[] 1\ny = Expand(one, size)\noutput y");
    for run in [interpret, compiled] {
        assert_says(run(&lookup, &arrays(&["i64[2] -3 3"])).unwrap_err(), &["Gather \"y\""]);
        assert_says(run(&paint, &arrays(&["i64[2] 1 -1"])).unwrap_err(), &["Expand \"y\""]);
        assert!(run(&paint, &arrays(&["i64[2] 4294967296"])).is_err());
    }
}

#[test]
fn limits_are_named() {
    let endless = "input x f32[1]\ny = local.Own(x)\noutput y\nfunction Own\ninput a\nb = local.Own(a)\noutput b";
    assert_says(refusal(13, endless), &["limit of 32"]);
    let level = |at: usize| {
        format!(
            "graph g{at}\nv{at} = If(flag) then_branch=@g{} else_branch=@leaf\noutput v{at}\n",
            at + 1
        )
    };
    let levels: String = (0..40).map(level).collect();
    let nested =
        format!("y = If(flag) then_branch=@g0\n{levels}graph g40\ngraph leaf\noutput flag");
    let deep = Model::from_bytes(Bytes::from_vec(model(13, &nested).encode_to_vec()));
    assert_says(deep.err().unwrap(), &["nested", "limit"]);
    let costly = "input x f32[1]
        const size i64[1] 100000000000
        const zero i64[] 0
        zeros = Expand(zero, size)
        axes = ReduceMax(zeros)
        y = Unsqueeze(x, axes)
        output y";
    assert_says(refusal(13, costly), &["Unsqueeze \"y\"", "limit"]);
}
