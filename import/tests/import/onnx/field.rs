//! One test for each kind of fault that users have reported in other compilers.

use super::*;

#[test]
fn activations_hold_at_extremes() {
    let text = "input x f32[n]
        a = Tanh(x)
        b = Sigmoid(x)
        c = Softplus(x)
        d = Erf(x)
        e = Mish(x)
        f = Gelu(x) approximate='tanh'
        g = Elu(x)
        output a b c d e f g";
    let want = ["f32[4] -1 -1 1 1", "f32[4] 0 0 1 1", "f32[4] 0 0 200 1e30", "f32[4] -1 -1 1 1"];
    let more = ["f32[4] -0 -0 200 1e30", "f32[4] -0 -0 200 1e30", "f32[4] -1 -1 200 1e30"];
    check(20, text, &["f32[4] -1e30 -200 200 1e30"], &[&want[..], &more].concat());
}

#[test]
fn each_cast_of_a_chain_rounds() {
    let text = "input x f32[n]
        input big i64[2]
        a = Cast(x) to=6
        whole = Cast(a) to=1
        b = Cast(x) to=10
        short = Cast(b) to=1
        c = Cast(big) to=3
        wrapped = Cast(c) to=7
        d = Cast(big) to=13
        exact = Cast(d) to=7
        output whole short wrapped exact";
    let inputs = ["f32[3] -2.75 2049 70000", "i64[2] 9007199254740993 200"];
    check(
        13,
        text,
        &inputs,
        &["f32[3] -2 2049 70000", "f32[3] -2.75 2048 inf", "i64[2] 1 -56", inputs[1]],
    );
}

#[test]
fn same_padding_counts_stride_and_dilation_and_puts_the_odd_cell_on_its_side() {
    let text = "input x f32[1,2,n]
        const w f32[2,1,2] 1 10 -1 -10
        upper = Conv(x, w) auto_pad='SAME_UPPER' strides=[2] dilations=[3] group=2
        lower = Conv(x, w) auto_pad='SAME_LOWER' strides=[2] dilations=[3] group=2
        output upper lower";
    let want = ["f32[1,2,3] 30 52 4 -30 -52 -4", "f32[1,2,3] 20 41 3 -20 -41 -3"];
    check(11, text, &["f32[1,2,5] 1 2 3 4 5 1 2 3 4 5"], &want);
}

#[test]
fn empty_tensors_join_multiply_and_reduce() {
    let text = "input past f32[2,n]
        input new f32[2,1]
        joined = Concat(past, new) axis=1
        flipped = Transpose(past)
        product = MatMul(past, flipped)
        sum = ReduceSum(past) axes=[1] keepdims=0
        peak = ReduceMax(past) axes=[1] keepdims=0
        output joined product sum peak";
    let want = ["f32[2,1] 3 4", "f32[2,2] 0", "f32[2] 0", "f32[2] -inf"];
    check(11, text, &["f32[2,0]", "f32[2,1] 3 4"], &want);
}

#[test]
fn identities_of_real_numbers_are_not_applied_to_floats() {
    let text = "input x f32[n]
        const zero f32[] 0
        const half f32[] 0.5
        a = Mul(x, zero)
        b = Sub(x, x)
        c = Div(x, x)
        d = Add(x, zero)
        e = Sub(zero, x)
        f = Pow(x, half)
        output a b c d e f";
    let want = ["f32[4] nan -0 0 -0", "f32[4] nan 0 0 0", "f32[4] nan nan nan 1"];
    let more = ["f32[4] -inf 0 0 -4", "f32[4] inf 0 0 4", "f32[4] inf 0 0 nan"];
    check(13, text, &["f32[4] -inf -0 0 -4"], &[want, more].concat());
}

#[test]
fn a_value_that_only_a_nested_branch_reads_is_kept() {
    let text = "input x f32[n]
        input flag bool[]
        const w f32[] 3
        y = If(flag) then_branch=@outer else_branch=@plain
        hidden = Neg(x)
        output y
        graph outer
        z = If(flag) then_branch=@inner else_branch=@plain
        output z
        graph inner
        scaled = Mul(hidden, w)
        output scaled
        graph plain
        output x";
    check(13, text, &["f32[2] 1 2", "bool[] 1"], &["f32[2] -3 -6"]);
    check(13, text, &["f32[2] 1 2", "bool[] 0"], &["f32[2] 1 2"]);
}

#[test]
fn integer_division_truncates_and_modulo_follows_the_divisor() {
    let text = "input a i32[n]
        input b i32[n]
        quotient = Div(a, b)
        modulo = Mod(a, b)
        remainder = Mod(a, b) fmod=1
        output quotient modulo remainder";
    let want = ["i32[5] 3 -3 -3 3 -2147483648", "i32[5] 1 1 -1 -1 0", "i32[5] 1 -1 1 -1 0"];
    check(13, text, &["i32[5] 7 -7 7 -7 -2147483648", "i32[5] 2 2 -2 -2 -1"], &want);
}

#[test]
fn a_norm_survives_a_large_mean() {
    let text = "input x f32[1,1,n]
        const one f32[1] 1
        const zero f32[1] 0
        a = LayerNormalization(x, one)
        b = InstanceNormalization(x, one, zero)
        c = MeanVarianceNormalization(x) axes=[2]
        output a b c";
    check(17, text, &["f32[1,1,4] 99999 100001 99999 100001"], &["f32[1,1,4] -1 1 -1 1"; 3]);
}

#[test]
fn a_long_sum_does_not_drift() {
    let text = "input x f32[1]
        input length i64[1]
        long = Expand(x, length)
        sum = ReduceSum(long)
        output sum";
    let sum = compiled(&load(13, text), &arrays(&["f32[1] 0.1", "i64[1] 30000000"])).unwrap();
    assert_same(&sum, &arrays(&["f32[1] 3000000"]));
}

#[test]
fn nodes_may_be_stored_in_any_order() {
    let text = "input x f32[n]
        y = Sub(b, a)
        b = Mul(a, a)
        a = Neg(x)
        output y";
    check(13, text, &["f32[2] 1 2"], &["f32[2] 2 6"]);
}

#[test]
fn an_old_opset_keeps_its_meanings_and_lists_weights_as_inputs() {
    let text = "input w f32[1]
        input x f32[n,2,2]
        const w f32[1] 2
        scaled = Mul(x, w)
        soft = Softmax(scaled)
        held = Clip(scaled) max=1.5
        output soft held";
    check(9, text, &["f32[1,2,2] 1"], &["f32[1,2,2] 0.25", "f32[1,2,2] 1.5"]);
    check(
        13,
        "input x f32[n,2,2]\ny = Softmax(x)\noutput y",
        &["f32[1,2,2] 1"],
        &["f32[1,2,2] 0.5"],
    );
}

#[test]
fn outputs_may_be_inputs_constants_views_and_each_other() {
    let text = "input x f32[n]
        const w f32[2] 5 6
        middle = Neg(x)
        last = Relu(middle)
        view = Unsqueeze(middle) axes=[0]
        output x w middle last view last";
    let want =
        ["f32[2] 1 -2", "f32[2] 5 6", "f32[2] -1 2", "f32[2] 0 2", "f32[1,2] -1 2", "f32[2] 0 2"];
    check(11, text, &["f32[2] 1 -2"], &want);
}

#[test]
fn ceil_mode_keeps_an_overhanging_window_and_drops_one_that_starts_in_padding() {
    let text = "input x f32[1,1,n]
        kept = AveragePool(x) kernel_shape=[2] strides=[2] ceil_mode=1 count_include_pad=1
        dropped = MaxPool(x) kernel_shape=[2] strides=[2] pads=[1,1] ceil_mode=1
        output kept dropped";
    check(
        19,
        text,
        &["f32[1,1,5] -1 -2 -3 -4 -5"],
        &["f32[1,1,3] -1.5 -3.5 -5", "f32[1,1,3] -1 -2 -4"],
    );
}

#[test]
fn slices_go_backwards_and_take_the_extreme_integers() {
    let (least, most) = (i64::MIN, i64::MAX);
    let cases = [
        (-1, least, -1, "i32[4] 3 2 1 0"),
        (most, 0, -2, "i32[2] 3 1"),
        (-1, most, -1, "i32[0]"),
        (least, least, -1, "i32[1] 0"),
        (least, most, most, "i32[1] 0"),
        (most, least, least, "i32[1] 3"),
    ];
    for (start, end, step, want) in cases {
        let (start, end) = (format!("i64[1] {start}"), format!("i64[1] {end}"));
        let rest = format!(
            "const by i64[1] {step}\nconst axis i64[1] -1\ny = Slice(x, a, b, axis, by)\noutput y"
        );
        let known = format!("input x i32[n]\nconst a {start}\nconst b {end}\n{rest}");
        check(13, &known, &["i32[4] 0 1 2 3"], &[want]);
        let late = format!("input x i32[n]\ninput a i64[1]\ninput b i64[1]\n{rest}");
        check(13, &late, &["i32[4] 0 1 2 3", &start, &end], &[want]);
    }
}

#[test]
fn softmax_takes_masked_rows() {
    let text = "input x f32[n,3]
        const zero f32[] 0
        soft = Softmax(x)
        lost = IsNaN(soft)
        y = Where(lost, zero, soft)
        output y";
    let scores = "f32[4,3] -inf -inf -inf  -inf -inf 2  -3.4e38 -3.4e38 -3.4e38  -9000 -inf -9000";
    check(13, text, &[scores], &["f32[4,3] 0 0 0  0 0 1  0.33333 0.33333 0.33333  0.5 0 0.5"]);
}

#[test]
fn unknown_sizes_are_neither_equal_nor_other_than_one() {
    let text = "input a f32[?]\ninput b f32[?]\ny = Sub(a, b)\noutput y";
    check(13, text, &["f32[1] 9", "f32[3] 1 2 3"], &["f32[3] 8 7 6"]);
    check(13, text, &["f32[2] 9 8", "f32[1] 1"], &["f32[2] 8 7"]);
    check(13, text, &["f32[2] 9 8", "f32[2] 1 2"], &["f32[2] 8 6"]);
    let clash = compiled(&load(13, text), &arrays(&["f32[2] 0", "f32[3] 0"]));
    assert_says(clash.unwrap_err(), &["Sub \"y\"", "broadcast"]);
}

#[test]
fn names_are_any_text() {
    let text = "input a.b f32[0/n]
        input a/b f32[0/n]
        ../é\"\\N = Sub(a.b, a/b)
        output ../é\"\\N";
    check(13, text, &["f32[1] 3", "f32[1] 1"], &["f32[1] 2"]);
    let graph = load(13, text);
    assert_eq!(graph.outputs[0].name, "../é\"\\N");
    assert_says(graph.to_dot(), &[r#"label="../é\"\\N""#]);
}
