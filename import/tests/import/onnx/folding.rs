//! Shape arithmetic is done at import, and the rest is left in the forms that compile well.

use tensorkiln_ir::{DType, Op};

use super::*;

/// The operations that the outputs need.
fn live(graph: &Graph) -> Vec<&Op> {
    let mut needed = vec![false; graph.nodes().len()];
    graph.outputs.iter().for_each(|port| needed[port.value.position()] = true);
    for value in graph.values().rev() {
        if needed[value.position()] {
            graph[value].operands.iter().for_each(|operand| needed[operand.position()] = true);
        }
    }
    graph
        .nodes()
        .iter()
        .zip(needed)
        .filter(|(_, needed)| *needed)
        .map(|(node, _)| &node.op)
        .collect()
}

fn output_type(graph: &Graph) -> String {
    graph[graph.outputs[0].value].ty.to_string()
}

#[test]
fn an_exporters_shape_arithmetic_leaves_only_views() {
    let graph = load(
        13,
        "input x f32[b,s,12]
        const lead i64[2] 0 1
        const tail i64[2] -1 4
        const minus i64[] -1
        const one i64[] 1
        const half f32[] 0.5
        shape = Shape(x)
        short = Cast(shape) to=6
        kept = Gather(short, lead)
        long = Cast(kept) to=7
        target = Concat(long, tail) axis=0
        heads = Reshape(x, target)
        open = Equal(target, minus)
        filled = Where(open, one, target)
        wide = Expand(heads, filled)
        real = Cast(shape) to=1
        halved = Mul(real, half)
        floor = Floor(halved)
        ends = Cast(floor) to=7
        starts = Sub(ends, ends)
        y = Slice(wide, starts, ends)
        output y",
    );
    assert_eq!(output_type(&graph), "f32[(b/2), (s/2), 3, 4]");
    assert!(live(&graph)[1..].iter().all(|op| op.is_view()), "{graph}");
}

#[test]
fn arithmetic_on_sizes_equals_arithmetic_on_integers() {
    let text = "input x f32[n]
        const three i64[] 3
        const most i64[] 9223372036854775807
        n = Size(x)
        less = Sub(n, three)
        a = Div(less, three)
        b = Mod(less, three)
        c = Mod(three, n) fmod=1
        d = Abs(less)
        below = Less(n, three)
        same = Equal(n, three)
        either = Or(below, same)
        e = Where(either, less, n)
        f = Min(n, most)
        g = Add(n, most)
        output a b c d e f g";
    for n in [0i64, 1, 2, 3, 4, 7] {
        let less = n - 3;
        let rest = [less.abs(), if n <= 3 { less } else { n }, n, n.wrapping_add(i64::MAX)];
        let want = [less / 3, less.rem_euclid(3), 3i64.checked_rem(n).unwrap_or(0)]
            .into_iter()
            .chain(rest);
        let want: Vec<Array> = want.map(|value| array(&format!("i64[] {value}"))).collect();
        check_model(&model(13, text), &[array(&format!("f32[{n}] 0"))], &want);
    }
}

#[test]
fn a_slice_of_a_position_table_has_the_length_of_the_sequence() {
    let graph = load(
        15,
        "input x f32[n]
        const table f32[4] 1 2 3 4
        const zero i64[1] 0
        length = Shape(x)
        places = Slice(table, zero, length)
        y = Add(x, places)
        output y",
    );
    assert_eq!(output_type(&graph), "f32[n]");
    assert_same(&compiled(&graph, &arrays(&["f32[2] 1"])).unwrap(), &arrays(&["f32[2] 2 3"]));
    assert_says(compiled(&graph, &arrays(&["f32[5] 1"])).unwrap_err(), &["Add \"y\""]);
}

#[test]
fn the_known_part_of_a_shape_stays_known() {
    let graph = load(
        13,
        "input x f32[n]
        input rows i64[1]
        const columns i64[1] 4
        target = Concat(rows, columns) axis=0
        y = Reshape(x, target)
        output y",
    );
    assert!(output_type(&graph).ends_with(", 4]"));
    let result = compiled(&graph, &arrays(&["f32[8] 1", "i64[1] -1"])).unwrap();
    assert_same(&result, &arrays(&["f32[2,4] 1"]));
}

#[test]
fn large_weights_stay_the_bytes_of_the_file() {
    let text =
        "input x f32[n,64]\nconst w f32[64,64] 1\ny = Gemm(x, w) transB=1 alpha=0.5\noutput y";
    let file = Bytes::from_vec(model(13, text).encode_to_vec());
    let graph = Model::from_bytes(file.clone()).unwrap().import(&Options::default()).unwrap();
    let large: Vec<_> =
        graph.values().filter_map(|x| graph.constant(x)).filter(|w| w.len() > 1).collect();
    assert!(large.len() == 1 && file.as_ptr_range().contains(&large[0].bytes().as_ptr()));
}

#[test]
fn a_strict_import_leaves_no_bytes_for_a_product_to_find() {
    let stored = model(
        13,
        "input x u8[n,2]
        const w i8[2,2] 127 -128 127 3
        const step f32[] 0.5
        const zero u8[] 5
        const steps f32[2] 1 2
        const zeros i8[2] 0 1
        a = DequantizeLinear(x, step, zero)
        b = DequantizeLinear(w, steps, zeros) axis=1
        y = MatMul(a, b)
        output y",
    );
    check_model(&stored, &arrays(&["u8[1,2] 255 254"]), &arrays(&["f32[1,2] 31686.5 -31752"]));
    for strict in [false, true] {
        let graph = import(&stored, &Options { strict, ..Options::default() }).unwrap();
        assert_eq!(live(&graph).contains(&&Op::Cast(DType::I16)), strict, "{graph}");
    }
}

#[test]
fn a_whole_factor_of_nearest_resizing_is_a_view() {
    let text = "input x f32[1,n]\nconst by f32[2] 1 3\ny = Resize(x, , by)\noutput y";
    assert!(live(&load(13, text))[1..].iter().all(|op| op.is_view()));
    check(13, text, &["f32[1,2] 1 2"], &["f32[1,6] 1 1 1 2 2 2"]);
}

#[test]
fn a_slice_at_computed_positions_has_a_plain_size_and_takes_an_empty_axis() {
    let text = "input x f32[n]
        const one i64[1] 1
        const end i64[1] 9223372036854775807
        both = Concat(x, x) axis=0
        length = Shape(x)
        less = Sub(length, one)
        odd = Add(length, less)
        middle = Slice(both, less, odd)
        tail = Slice(both, less, end)
        output middle tail";
    assert_eq!(output_type(&load(13, text)), "f32[n]");
    check(13, text, &["f32[2] 1 2"], &["f32[2] 2 1", "f32[3] 2 1 2"]);
    check(13, text, &["f32[0]"], &["f32[0]", "f32[0]"]);
}

#[test]
fn a_size_does_not_grow_with_the_length_of_a_chain() {
    let link = |at| format!("v{} = Slice(v{at}) starts=[1] ends=[1000]\n", at + 1);
    let links: String = (0..60).map(link).collect();
    let graph = load(9, &format!("input v0 i32[n]\n{links}output v60"));
    let mut atoms = 0;
    graph.shape(graph.outputs[0].value)[0].for_each_atom(|_| atoms += 1);
    assert!(atoms <= tensorkiln_ir::limits::MAX_SIZE_ATOMS);
    assert_same(
        &compiled(&graph, &[Array::vector((0..62).collect::<Vec<i32>>())]).unwrap(),
        &arrays(&["i32[2] 60 61"]),
    );
}
