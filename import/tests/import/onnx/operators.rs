//! Behaviour of operators that ONNX's own node tests do not reach.

use super::*;

#[test]
fn integer_powers_are_exact() {
    let text = "input a i64[n]\ninput b i64[n]\ny = Pow(a, b)\noutput y";
    let inputs = ["i64[6] 3 -1 -1 2 0 7", "i64[6] 39 -3 1000 -1 0 1"];
    check(15, text, &inputs, &["i64[6] 4052555153018976267 -1 1 0 1 7"]);
}

#[test]
fn a_transposed_convolution_interleaves_its_phases() {
    let text = "input x f32[1,1,n]
        const w f32[1,1,3] 1 10 100
        y = ConvTranspose(x, w) strides=[2] pads=[1,0] output_padding=[1]
        output y";
    check(11, text, &["f32[1,1,3] 1 2 3"], &["f32[1,1,7] 10 102 20 203 30 300 0"]);
}

#[test]
fn a_long_transform_is_split_by_its_factors() {
    let stored = model(17, "input x f64[1,1030,1]\ny = DFT(x) onesided=1\noutput y");
    let mut impulse = vec![0.0f64; 1030];
    impulse[37] = 1.0;
    let graph = import(&stored, &Options::default()).unwrap();
    assert!(graph.nodes().iter().all(|node| node.ty.count().is_at_most(200 * 200)));
    let spectrum = compiled(&graph, &[Array::from_vec(impulse, &[1, 1030, 1]).unwrap()]).unwrap();
    assert_eq!(spectrum[0].shape(), [1, 516, 2]);
    for (bin, pair) in spectrum[0].to_vec::<f64>().unwrap().chunks(2).enumerate() {
        let angle = -std::f64::consts::TAU * 37.0 * bin as f64 / 1030.0;
        assert!((pair[0] - angle.cos()).hypot(pair[1] - angle.sin()) < 1e-12, "bin {bin}");
    }
}

fn draws(text: &str, seed: u64) -> Vec<Vec<f64>> {
    let graph =
        import(&model(22, text), &Options { seed: Some(seed), ..Options::default() }).unwrap();
    let outputs = compiled(&graph, &[]).unwrap();
    outputs.iter().map(|output| output.iter().map(|x| x.to_f64()).collect()).collect()
}

#[test]
fn random_numbers_have_their_distributions() {
    let all = draws(
        "const chance f32[100,100] 0.2
        const logits f32[1,3] 0 -inf 1.0986123
        a = RandomUniform() shape=[10000] low=-1.0 high=5.0
        b = RandomNormal() shape=[10000] mean=3.0 scale=2.0
        c = Bernoulli(chance)
        d = Multinomial(logits) sample_size=10000
        output a b c d",
        0,
    );
    for (values, (mean, variance)) in
        all.iter().zip([(2.0, 3.0), (3.0, 4.0), (0.2, 0.16), (1.5, 0.75f64)])
    {
        let own_mean = values.iter().sum::<f64>() / 1e4;
        let own_variance = values.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / 1e4;
        // Four standard errors.
        assert!((own_mean - mean).abs() < 0.04 * variance.sqrt(), "{own_mean} for {mean}");
        assert!((own_variance / variance - 1.0).abs() < 0.06, "{own_variance} for {variance}");
    }
    assert!(all[0].iter().all(|x| (-1.0..5.0).contains(x)) && !all[3].contains(&1.0));
}

#[test]
fn random_numbers_follow_the_seed_the_node_and_the_pass() {
    let text = "const two i64[] 2
        a = RandomUniform() shape=[4]
        b = RandomUniform() shape=[4]
        own = RandomUniform() shape=[4] seed=5.0
        passes = Loop(two, ) body=@pass
        output a b own passes
        graph pass
        input i
        input going
        noise = RandomUniform() shape=[4]
        output going noise";
    let (first, other) = (draws(text, 1), draws(text, 2));
    assert_eq!(first, draws(text, 1));
    assert!(first[0] != first[1] && first[0] != other[0] && first[2] == other[2]);
    assert_ne!(first[3][..4], first[3][4..]);
}

#[test]
fn sparse_and_four_bit_weights_are_read() {
    let mut stored =
        model(21, "const step f32[] 2\ny = DequantizeLinear(q, step)\noutput y sparse");
    let graph = stored.graph.as_mut().unwrap();
    let raw_data = vec![0x7F, 0x08].into();
    graph.initializers.push(proto::Tensor {
        name: "q".into(),
        dims: vec![3],
        data_type: 22,
        raw_data,
        ..Default::default()
    });
    graph.sparse_initializers.push(proto::SparseTensor {
        values: Some(text::tensor("sparse", &array("i32[2] 5 6"))),
        indices: Some(text::tensor("", &array("i64[2,2] 0 1 1 0"))),
        dims: vec![2, 2],
    });
    check_model(&stored, &[], &arrays(&["f32[3] -2 14 -16", "i32[2,2] 0 5 6 0"]));
}

#[test]
fn a_slices_step_may_come_from_a_size_or_the_data() {
    let text = |step: &str| {
        format!(
            "input x f32[n]
            input given i64[1]
            const start i64[1] -2
            const end i64[1] -9223372036854775808
            const axes i64[1] 0
            const part i64[1] -2
            size = Shape(x)
            sized = Div(size, part)
            y = Slice(x, start, end, axes, {step})
            output y"
        )
    };
    let x = "f32[6] 0 1 2 3 4 5";
    check(18, &text("sized"), &[x, "i64[1] 0"], &["f32[2] 4 1"]);
    check(18, &text("given"), &[x, "i64[1] -2"], &["f32[3] 4 2 0"]);
    check(18, &text("given"), &[x, "i64[1] 2"], &["f32[0]"]);
    check_fault(18, &text("given"), &[x, "i64[1] 0"], &["step cannot be 0"]);
}
