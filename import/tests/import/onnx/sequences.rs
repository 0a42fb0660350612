//! Sequences whose length is symbolic, or decided by the data.

use tensorkiln_ir::program::Action;

use super::*;

/// Collects the first `i + 1` elements of `x` in pass `i`, by `insert`, and ends with `tail`.
fn prefixes(insert: &str, tail: &str) -> String {
    format!(
        "input x f32[n]
        const zero i64[] 0
        const one i64[] 1
        const back i64[] -1
        const start i64[1] 0
        count = Size(x)
        none = SequenceEmpty()
        all = Loop(count, , none) body=@pass
        {tail}
        graph pass
        input i
        input going
        input list
        next = Add(i, one)
        end = Unsqueeze(next, start)
        own = Slice(x, start, end)
        {insert}
        output going longer"
    )
}

const JOIN: &str = "y = ConcatFromSequence(all) axis=0\noutput y";

#[test]
fn tensors_of_differing_sizes_are_inserted_anywhere() {
    let x = ["f32[4] 1 2 3 4"];
    let cases = [
        ("longer = SequenceInsert(list, own)", "1 1 2 1 2 3 1 2 3 4"),
        ("longer = SequenceInsert(list, own, i)", "1 1 2 1 2 3 1 2 3 4"),
        ("longer = SequenceInsert(list, own, zero)", "1 2 3 4 1 2 3 1 2 1"),
        (
            "half = Div(next, two)\nconst two i64[] 3\nlonger = SequenceInsert(list, own, half)",
            "1 2 1 2 3 4 1 2 3 1",
        ),
    ];
    for (insert, want) in cases {
        check(18, &prefixes(insert, JOIN), &x, &[&format!("f32[10] {want}")]);
    }
    check_fault(18, &prefixes(cases[0].0, JOIN), &["f32[0]"], &["the sequence is empty"]);
    let stacked = prefixes(cases[0].0, &JOIN.replace("axis=0", "axis=0 new_axis=1"));
    check_fault(18, &stacked, &x, &["ConcatFromSequence", "must have size"]);
}

#[test]
fn a_position_may_come_from_the_data() {
    let tail = "input at i64[]
        length = SequenceLength(all)
        taken = SequenceAt(all, at)
        rest = SequenceErase(all, at)
        y = ConcatFromSequence(rest) axis=0
        output length taken y";
    let text = prefixes("longer = SequenceInsert(list, own)", tail);
    let x = "f32[4] 1 2 3 4";
    check(18, &text, &[x, "i64[] 1"], &["i64[] 4", "f32[2] 1 2", "f32[8] 1 1 2 3 1 2 3 4"]);
    check(18, &text, &[x, "i64[] -2"], &["i64[] 4", "f32[3] 1 2 3", "f32[7] 1 1 2 1 2 3 4"]);
    for outside in ["i64[] 4", "i64[] -5"] {
        check_fault(18, &text, &[x, outside], &["outside the sequence"]);
    }
}

const POSITIVES: &str = "input x f32[n]
    const zero f32[] 0
    const back i64[] -1
    count = Size(x)
    first = SequenceConstruct(zero)
    all = Loop(count, , first) body=@pass
    y = ConcatFromSequence(all) axis=0 new_axis=1
    output y
    graph pass
    input i
    input going
    input list
    own = Gather(x, i)
    last = SequenceAt(list, back)
    sum = Add(own, last)
    counts = Greater(own, zero)
    next = If(counts) then_branch=@add else_branch=@skip
    output going next
    graph add
    longer = SequenceInsert(list, sum)
    output longer
    graph skip
    output list";

#[test]
fn a_branch_may_decide_whether_to_append() {
    check(18, POSITIVES, &["f32[5] 1 -1 2 -1 4"], &["f32[4] 0 1 3 7"]);
    check(18, POSITIVES, &["f32[0]"], &["f32[1] 0"]);
}

#[test]
fn a_pass_copies_no_buffer_that_grows() {
    fn copies(actions: &[Action], in_loop: bool) -> usize {
        let each = actions.iter().map(|action| match action {
            Action::Copy { bytes, .. } => usize::from(in_loop && bytes.is_late()),
            Action::If { arms, .. } => arms.iter().map(|arm| copies(arm, in_loop)).sum(),
            Action::While { body, .. } => copies(body, true),
            _ => 0,
        });
        each.sum()
    }
    let program = tensorkiln_driver::lower(&load(18, POSITIVES), &Default::default()).unwrap();
    assert_eq!(copies(&program.sequence, false), 0);
}

#[test]
fn a_symbolic_axis_is_split_and_mapped() {
    let text = |split: &str| {
        format!(
            "input x f32[n]
            input sizes i64[k]
            const two i64[] 2
            pieces = SplitToSequence(x{split})
            sums = SequenceMap(pieces) body=@each
            y = ConcatFromSequence(sums) axis=0
            output y
            graph each
            input own
            sum = ReduceSum(own)
            output sum"
        )
    };
    let inputs = ["f32[5] 1 2 3 4 5", "i64[3] 1 0 4"];
    check(18, &text(""), &inputs, &["f32[5] 1 2 3 4 5"]);
    check(18, &text(", two"), &inputs, &["f32[3] 3 7 5"]);
    check(18, &text(", sizes"), &inputs, &["f32[3] 1 0 14"]);
    for wrong in ["i64[2] 1 1", "i64[2] 6 -1"] {
        check_fault(18, &text(", sizes"), &[inputs[0], wrong], &["do not make up"]);
    }
}

#[test]
fn a_piece_size_may_follow_from_the_axis() {
    let text = "input x f32[n]
        const one i64[] 1
        const two i64[] 2
        count = Size(x)
        more = Add(count, one)
        half = Div(more, two)
        halves = SplitToSequence(x, half)
        y = SequenceAt(halves, one)
        output y";
    check(18, text, &["f32[5] 1 2 3 4 5"], &["f32[2] 4 5"]);
    check_fault(18, text, &["f32[1] 1"], &["no position 1"]);
}
