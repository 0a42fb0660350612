//! Branches, loops, sequences and a model's own functions.

use tensorkiln_ir::Op;

use super::*;

const SQUEEZE_IF_ONE: &str = "input x f32[batch,2]
    const one i64[1] 1
    const first i64[1] 0
    size = Shape(x) end=1
    single = Equal(size, one)
    y = If(single) then_branch=@drop else_branch=@keep
    output y
    graph drop
    row = Squeeze(x, first)
    output row
    graph keep
    output x";

#[test]
fn a_branch_on_a_known_size_leaves_its_dead_side_untyped() {
    for (batch, rank) in [(1, 1), (3, 2)] {
        let options = Options { dims: vec![("batch".into(), batch)], ..Options::default() };
        let graph = import(&model(15, SQUEEZE_IF_ONE), &options).unwrap();
        assert_eq!(graph.shape(graph.outputs[0].value).len(), rank);
        assert!(graph.nodes().iter().all(|node| !matches!(node.op, Op::If { .. })));
    }
    check(15, SQUEEZE_IF_ONE, &["f32[3,2] 1"], &["f32[3,2] 1"]);
    check_fault(15, SQUEEZE_IF_ONE, &["f32[1,2] 1"], &["If \"y\"", "size \"batch\"", "bind"]);
}

#[test]
fn a_branch_that_does_not_fit_is_a_fault_only_if_taken() {
    let text = "input x f32[3]
        input flag bool[]
        const pair f32[2] 1 2
        y = If(flag) then_branch=@bad else_branch=@good
        output y
        graph bad
        sum = Add(x, pair)
        output sum
        graph good
        output x";
    check(13, text, &["f32[3] 7", "bool[] 0"], &["f32[3] 7"]);
    let taken = compiled(&load(13, text), &arrays(&["f32[3] 7", "bool[] 1"]));
    assert_says(taken.unwrap_err(), &["Add \"sum\"", "broadcast"]);
}

#[test]
fn a_loop_stacks_as_many_passes_as_it_makes() {
    let text = "input count i64[]
        input go bool[]
        input limit i64[]
        const zero i64[] 0
        total all = Loop(count, go, zero) body=@pass
        output total all
        graph pass
        input i
        input going
        input sum
        next = Add(sum, i)
        again = Less(next, limit)
        output again next next";
    let sums = "i64[11] 0 1 3 6 10 15 21 28 36 45 55";
    check(13, text, &["i64[] 9223372036854775807", "bool[] 1", "i64[] 50"], &["i64[] 55", sums]);
    check(13, text, &["i64[] 3", "bool[] 1", "i64[] 50"], &["i64[] 3", "i64[3] 0 1 3"]);
    check(13, text, &["i64[] 3", "bool[] 0", "i64[] 50"], &["i64[] 0", "i64[0]"]);
    check(13, text, &["i64[] -1", "bool[] 1", "i64[] 50"], &["i64[] 0", "i64[0]"]);
}

#[test]
fn a_body_may_stop_a_loop_that_has_no_condition() {
    let text = |count| {
        format!(
            "input x f32[]
            const ten i64[] 10
            const one f32[] 1
            last all = Loop({count}, , x) body=@pass
            output last all
            graph pass
            input i
            input going
            input own
            less = Sub(own, one)
            again = Greater(less, one)
            output again less less"
        )
    };
    for count in ["ten", ""] {
        check(18, &text(count), &["f32[] 4"], &["f32[] 1", "f32[3] 3 2 1"]);
    }
}

/// Each level grows what it carries, appends to a list and stacks, and so is converted again.
#[test]
fn nested_loops_are_not_converted_exponentially_often() {
    let depth = 24;
    let level = |level: usize| {
        let inner = match level {
            0 => "y0 = Neg(x0)".to_owned(),
            _ => format!(
                "none{level} = SequenceEmpty()
                z{level} l{level} s{level} = Loop(count, , x{level}, none{level}) body=@pass{}
                y{level} = ConcatFromSequence(l{level}) axis=0",
                level - 1
            ),
        };
        format!(
            "graph pass{level}
            input i{level}
            input going{level}
            input x{level}
            input list{level}
            {inner}
            longer{level} = Concat(x{level}, y{level}) axis=0
            more{level} = SequenceInsert(list{level}, y{level})
            output going{level} longer{level} more{level} y{level}\n"
        )
    };
    let head = format!(
        "input x f32[1]
        input count i64[]
        none = SequenceEmpty()
        y list all = Loop(count, , x, none) body=@pass{depth}
        output y\n"
    );
    let graph = load(18, &(head + &(0..=depth).map(level).collect::<String>()));
    let inputs = arrays(&["f32[1] 2", "i64[] 1"]);
    assert_same(&interpret(&graph, &inputs).unwrap(), &arrays(&["f32[2] 2 -2"]));
}

#[test]
fn a_carried_tensor_may_grow_but_a_stacked_one_may_not() {
    let text = |stacked| {
        format!(
            "input x f32[1]
            input count i64[]
            last all = Loop(count, , x) body=@pass
            output last all
            graph pass
            input i
            input going
            input list
            longer = Concat(list, x) axis=0
            output going longer {stacked}"
        )
    };
    check(13, &text("x"), &["f32[1] 4", "i64[] 2"], &["f32[3] 4", "f32[2,1] 4"]);
    check(13, &text("list"), &["f32[1] 4", "i64[] 1"], &["f32[2] 4", "f32[1,1] 4"]);
    let ragged = compiled(&load(13, &text("list")), &arrays(&["f32[1] 4", "i64[] 2"]));
    assert_says(ragged.unwrap_err(), &["same shape"]);
}

#[test]
fn a_scan_takes_any_length() {
    let text = "input x f32[n]
        const zero f32[] 0
        total all = Scan(zero, x) num_scan_inputs=1 scan_input_directions=[1] body=@pass
        output total all
        graph pass
        input sum
        input own
        next = Add(sum, own)
        output next next";
    check(16, text, &["f32[3] 1 2 3"], &["f32[] 6", "f32[3] 3 5 6"]);
    check(16, text, &["f32[1] 1"], &["f32[] 1", "f32[1] 1"]);
    check(16, text, &["f32[0]"], &["f32[] 0", "f32[0]"]);
}

#[test]
fn a_sequence_of_known_length_is_lowered_away() {
    let text = "input x f32[3,n]
        const last i64[] -1
        rows = SplitToSequence(x) keepdims=0
        negated = SequenceMap(rows) body=@each
        row = SequenceAt(rows, last)
        longer = SequenceInsert(negated, row)
        y = ConcatFromSequence(longer) axis=0
        output y
        graph each
        input own
        other = Neg(own)
        output other";
    check(17, text, &["f32[3,1] 1 2 3"], &["f32[4] -1 -2 -3 3"]);
    let graph = load(17, text);
    assert!(graph.nodes().iter().all(|node| node.op.bodies().is_empty()));
    assert_says(refusal(17, &text.replace("output y", "output rows")), &["\"rows\"", "sequence"]);
}

#[test]
fn functions_have_names_of_their_own_and_pass_attributes_on() {
    let text = "input x f32[n]
        a = local.Twice(x) slope=0.5
        b = local.Twice(x)
        output a b
        function Twice
        input a
        x = local.Leak(a) by=$slope
        b = local.Leak(x) by=$slope
        output b
        function Leak
        input x
        a = LeakyRelu(x) alpha=$by
        output a";
    check(16, text, &["f32[2] -8 1"], &["f32[2] -2 1", "f32[2] -0.0008 1"]);
}
