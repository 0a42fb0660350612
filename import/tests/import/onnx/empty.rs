//! Empty tensors, loops that make no pass, and windows that are larger than their input.

use super::*;

#[test]
fn a_loop_over_no_hits_reads_nothing() {
    let text = "input x f32[n]
        const zero i64[] 0
        const one i64[] 1
        places = NonZero(x)
        shape = Shape(places)
        count = Gather(shape, one)
        hits = Gather(places, zero)
        all firsts = Loop(count, ,) body=@pass
        output all firsts
        graph pass
        input i
        input going
        at = Gather(hits, i)
        own = Gather(x, at)
        first = Gather(x, zero)
        output going own first";
    check(18, text, &["f32[3] 4 0 5"], &["f32[2] 4 5", "f32[2] 4"]);
    check(18, text, &["f32[2] 0"], &["f32[0]", "f32[0]"]);
    check(18, text, &["f32[0]"], &["f32[0]", "f32[0]"]);
}

#[test]
fn a_body_that_does_not_fit_is_a_fault_only_if_it_runs() {
    let text = "input x f32[3]
        input count i64[]
        const pair f32[2] 1 2
        y = Loop(count, , x) body=@pass
        output y
        graph pass
        input i
        input going
        input own
        sum = Add(own, pair)
        output going sum";
    check(18, text, &["f32[3] 7", "i64[] 0"], &["f32[3] 7"]);
    check_fault(18, text, &["f32[3] 7", "i64[] 1"], &["Add \"sum\"", "broadcast"]);
    let certain = text.replace("input count i64[]", "const count i64[] 2");
    assert_says(refusal(18, &certain), &["Add \"sum\"", "broadcast"]);
}

#[test]
fn sizes_that_are_bound_later_may_leave_a_loop_without_passes() {
    let text = "input x f32[n]
        const zero i64[] 0
        count = Size(x)
        all = Loop(count, ,) body=@pass
        output all
        graph pass
        input i
        input going
        first = Gather(x, zero)
        output going first";
    let graph = load(18, text).specialize(&|size| (!size.is_late()).then(|| 0.into())).unwrap();
    assert_same(&compiled(&graph, &arrays(&["f32[0]"])).unwrap(), &arrays(&["f32[0]"]));
}

#[test]
fn a_stack_of_no_pass_keeps_the_sizes_that_are_known() {
    let text = "input x f32[t,3]
        input starts i64[n,1]
        const two i64[] 2
        count = Size(starts)
        all = Loop(count, ,) body=@pass
        output all
        graph pass
        input i
        input going
        start = Gather(starts, i)
        end = Add(start, two)
        rows = Slice(x, start, end)
        output going rows";
    check(18, text, &["f32[4,3] 1", "i64[2,1] 0 2"], &["f32[2,2,3] 1"]);
    check(18, text, &["f32[4,3] 1", "i64[0,1]"], &["f32[0,0,3]"]);
    let mut stored = model(18, text);
    let nodes = &mut stored.graph.as_mut().unwrap().nodes;
    nodes[1].attributes[0].graph.as_mut().unwrap().outputs[1] =
        text::value_info("rows", Some("f32[2,3]"));
    check_model(&stored, &arrays(&["f32[4,3] 1", "i64[0,1]"]), &arrays(&["f32[0,2,3]"]));
}

#[test]
fn no_boxes_give_no_regions() {
    let text = "input x f32[1,2,4,4]
        input boxes f32[n,4]
        input images i64[n]
        input keep bool[n]
        picked = Compress(boxes, keep) axis=0
        sources = Compress(images, keep)
        y = RoiAlign(x, picked, sources)
        output y";
    check(18, text, &["f32[1,2,4,4] 1", "f32[0,4]", "i64[0]", "bool[0]"], &["f32[0,2,1,1]"]);
}

#[test]
fn a_window_that_is_a_little_too_long_is_taken_once() {
    let text = |operator: &str| {
        format!("input x f32[1,1,n]\ny = {operator} kernel_shape=[5] strides=[2]\noutput y")
    };
    let pools = [
        ("MaxPool(x)", "4"),
        ("AveragePool(x)", "2.5"),
        ("AveragePool(x) count_include_pad=1", "2.5"),
        ("LpPool(x) p=1", "10"),
    ];
    for (operator, value) in pools {
        check(19, &text(operator), &["f32[1,1,4] 1 2 3 4"], &[&format!("f32[1,1,1] {value}")]);
        check(19, &text(operator), &["f32[1,1,3] 1"], &["f32[1,1,0]"]);
        check(19, &text(operator), &["f32[1,1,2] 1"], &["f32[1,1,0]"]);
        check_fault(19, &text(operator), &["f32[1,1,1] 1"], &["window"]);
    }
}

#[test]
fn what_needs_an_element_is_no_fault_without_one() {
    let cases = [
        ("y = ArgMax(x) axis=1", "f32[0,0]", "i64[0,1]"),
        ("y = Hardmax(x)", "f32[2,0]", "f32[2,0]"),
        ("y = ReduceMean(x) axes=[1]", "f32[2,0]", "f32[2,1] 0"),
        ("const keep bool[2] 1\ny = Compress(x, keep) axis=0", "f32[0,3]", "f32[0,3]"),
        (
            "const rest i64[1] -1\nn = Shape(x) end=1\nto = Concat(n, rest) axis=0\ny = Reshape(x, to)",
            "f32[0,3]",
            "f32[0,3]",
        ),
        ("y = Scan(x) num_scan_inputs=1 body=@pass", "f32[0,3]", "f32[0,3]"),
    ];
    for (nodes, x, y) in cases {
        let text = format!(
            "input x f32[a,b]
            {nodes}
            output y
            graph pass
            input row
            const zero i64[] 0
            first = Gather(x, zero)
            output first"
        );
        check(17, &text, &[x], &[y]);
    }
}
