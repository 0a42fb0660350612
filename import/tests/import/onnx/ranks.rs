//! Ranks that depend on whether a size is 1.

use tensorkiln_ir::Op;

use super::*;

fn branches(graph: &Graph) -> usize {
    let nested = graph.nodes().iter().flat_map(|node| node.op.bodies()).map(|body| branches(body));
    graph.nodes().iter().filter(|node| matches!(node.op, Op::If { .. })).count()
        + nested.sum::<usize>()
}

#[test]
fn each_rank_has_its_own_meaning() {
    let text = "input x f32[n,t]
        const flat i64[1] -1
        squeezed = Squeeze(x)
        shape = Shape(squeezed)
        rank = Size(shape)
        turned = Transpose(squeezed)
        y = Reshape(turned, flat)
        output rank y";
    check(18, text, &["f32[2,2] 1 2 3 4"], &["i64[] 2", "f32[4] 1 3 2 4"]);
    check(18, text, &["f32[1,2] 1 2"], &["i64[] 1", "f32[2] 1 2"]);
    check(18, text, &["f32[2,1] 1 2"], &["i64[] 1", "f32[2] 1 2"]);
    check(18, text, &["f32[1,1] 1"], &["i64[] 0", "f32[1] 1"]);
}

#[test]
fn a_rank_that_does_not_fit_what_follows_is_a_guard() {
    let text = "input x f32[2,n]
        const w f32[2] 1 2
        const back i64[1] -1
        const one i64[1] 1
        size = Shape(x) start=-1
        single = Equal(size, one)
        row = If(single) then_branch=@drop else_branch=@keep
        y = Concat(row, w) axis=0
        output y
        graph drop
        less = Squeeze(x, back)
        output less
        graph keep
        output x";
    check(18, text, &["f32[2,1] 7 8"], &["f32[4] 7 8 1 2"]);
    check_fault(18, text, &["f32[2,3] 7"], &["Concat \"y\"", "cannot be joined"]);
    assert_eq!(branches(&load(18, text)), 0);
}

#[test]
fn a_count_of_hits_may_be_one() {
    let text = "input x f32[4]
        const flat i64[1] -1
        places = local.Hits(x)
        hits = Gather(x, places)
        y = Reshape(hits, flat)
        output y
        function Hits
        input x
        all = NonZero(x)
        squeezed = Squeeze(all)
        output squeezed";
    check(18, text, &["f32[4] 0 5 0 6"], &["f32[2] 5 6"]);
    check(18, text, &["f32[4] 0 5 0 0"], &["f32[1] 5"]);
    check(18, text, &["f32[4] 0"], &["f32[0]"]);
}

#[test]
fn forks_in_a_row_add_up_and_do_not_multiply() {
    let step = |at: usize| {
        let next = at + 1;
        format!("s{at} = Squeeze(x{at})\nr{at} = Neg(s{at})\nx{next} = Reshape(r{at}, shape)\n")
    };
    let steps: String = (0..40).map(step).collect();
    let text = format!("input x0 f32[n,2]\nshape = Shape(x0)\n{steps}output x40");
    assert_eq!(branches(&load(18, &text)), 40);
    check(18, &text, &["f32[1,2] 1 2"], &["f32[1,2] 1 2"]);
}

#[test]
fn what_a_loop_carries_may_gain_an_axis_in_the_first_pass() {
    let text = "input x f32[n,2]
        const zero f32[] 0
        const pair f32[2] 10 20
        count = Shape(x) end=1
        sum all = Loop(count, , zero) body=@pass
        y = Add(sum, pair)
        output y all
        graph pass
        input i
        input going
        input before
        row = Gather(x, i)
        after = Add(before, row)
        output going after after";
    check(18, text, &["f32[3,2] 1 2 3 4 5 6"], &["f32[2] 19 32", "f32[3,2] 1 2 4 6 9 12"]);
    check(18, text, &["f32[1,2] 1 2"], &["f32[2] 11 22", "f32[1,2] 1 2"]);
    let none = compiled(&load(18, text), &arrays(&["f32[0,2]"])).unwrap();
    assert_same(&none, &arrays(&["f32[2] 10 20", "f32[0,2]"]));
}

#[test]
fn nested_forks_are_not_converted_exponentially_often() {
    let depth = 24;
    let level = |at: usize| {
        format!(
            "graph then{at}
            const least{at} i64[] {at}
            long{at} = Greater(count, least{at})
            either{at} = If(long{at}) then_branch=@then{} else_branch=@else
            y{at} = Reshape(either{at}, flat)
            output y{at}\n",
            at + 1
        )
    };
    let text = format!(
        "input x f32[n]
        const flat i64[1] -1
        const yes bool[] 1
        count = Size(x)
        y = If(yes) then_branch=@then0 else_branch=@else
        output y
        graph else
        row = Unsqueeze(x, flat)
        output row
        graph then{depth}
        negated = Neg(x)
        output negated\n{}",
        (0..depth).map(level).collect::<String>()
    );
    check(18, &text, &["f32[30] 1"], &["f32[30] -1"]);
    check(18, &text, &["f32[9] 1"], &["f32[9] 1"]);

    let call = |at: usize| format!("function F{at}\ninput a\nb = local.F{}(a)\noutput b\n", at + 1);
    let text = format!(
        "input x f32[n,m]\ns = local.F0(x)\ny = ReduceSum(s) keepdims=0\noutput y
        function F{depth}\ninput a\nb = Squeeze(a)\noutput b\n{}",
        (0..depth).map(call).collect::<String>()
    );
    check(18, &text, &["f32[1,3] 2"], &["f32[] 6"]);
}

#[test]
fn too_many_open_ranks_are_refused() {
    let text = "input x f32[a,b,c,d,e,f,g]\ny = Squeeze(x)\noutput y";
    assert_says(refusal(18, text), &["Squeeze \"y\"", "more than 64 ways"]);
}
