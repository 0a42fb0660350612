//! The graph's interpreter, printers and verifier, against values worked out from their rules.

use tensorkiln_ir::graph::{Binary, Condition, Guard, Reduction, Window, evaluate, interpret};
use tensorkiln_ir::{Array, DType, Dim, Graph, Op, Result, Scalar, Symbol, TensorType};

fn apply(op: Op, operands: &[&Array]) -> Result<Array> {
    let mut graph = Graph::default();
    let inputs = operands.iter().map(|x| graph.input("", x.ty())).collect::<Result<Vec<_>>>()?;
    let result = graph.push(op.clone(), &inputs, &"test".into())?;
    evaluate(&op, operands, &graph[result].ty)
}

#[test]
fn integers_wrap_and_nothing_traps() {
    let cases = [
        (Binary::Add, 127, 1, -128),
        (Binary::Div, -128, -1, -128),
        (Binary::Div, 7, 0, 0),
        (Binary::Rem, -7, 2, -1),
        (Binary::Shl, 1, 8, 0),
        (Binary::Shr, -5, -1, -1),
    ];
    for (function, a, b, want) in cases {
        let [a, b, want] = [a, b, want].map(|value| Scalar::from_i64(DType::I8, value));
        assert_eq!(function.apply(a, b), want, "{function:?}");
    }
}

#[test]
fn extremes_keep_nan_and_the_first_of_equals() {
    let [zero, negative, nan] = [0.0, -0.0, f64::NAN].map(|x| Scalar::from_f64(DType::F32, x));
    for function in [Binary::Min, Binary::Max] {
        assert_eq!(
            (function.apply(zero, negative), function.apply(negative, zero)),
            (zero, negative)
        );
        assert_eq!((function.apply(zero, nan), function.apply(nan, zero)), (nan, nan));
    }
}

#[test]
fn casts_saturate_and_round_once() {
    let floats = Array::vector(vec![300.0f32, -1.9, f32::NAN]);
    assert_eq!(apply(Op::Cast(DType::I8), &[&floats]).unwrap(), Array::vector(vec![127i8, -1, 0]));
    // By way of f64, this would be a tie and round down.
    let above_a_tie = Scalar::from_i64(DType::I64, (1 << 60) + (1 << 36) + 1);
    assert_eq!(above_a_tie.cast(DType::F32).to_i128(), (1 << 60) + (1 << 37));
}

#[test]
fn elements_move_as_each_primitive_says() {
    let (x, nine) =
        (Array::vector(vec![1, 2, 3, 4]), Array::scalar(Scalar::from_i64(DType::I32, 9)));
    let values = |op, operands: &[&Array]| apply(op, operands).unwrap().to_vec::<i32>().unwrap();
    let pad = Op::Pad { axis: 0, before: Dim::ONE, after: Dim::ZERO, between: 1 };
    assert_eq!(values(pad, &[&x, &nine]), [9, 1, 9, 2, 9, 3, 9, 4]);
    assert_eq!(
        values(Op::Slice { axis: 0, start: 3.into(), step: -2, size: 2.into() }, &[&x]),
        [4, 2]
    );
    let window = Window { taps: 2.into(), stride: 1, dilation: 2 };
    assert_eq!(values(Op::Windows { axis: 0, window }, &[&x]), [1, 3, 2, 4]);
    let places = Array::vector(vec![-1i64, 0, 3, 0]);
    assert_eq!(values(Op::Scatter(None), &[&x, &x, &places]), [4, 2, 3, 3]);
    assert_eq!(values(Op::Scatter(Some(Reduction::Sum)), &[&x, &x, &places]), [7, 2, 3, 8]);
    assert!(apply(Op::Gather, &[&x, &Array::vector(vec![-5i64])]).is_err());
}

#[test]
fn sorting_is_stable_with_nan_greatest() {
    let x = Array::vector(vec![1.0f32, f32::NAN, 0.0, -0.0]);
    let order =
        |descending| apply(Op::ArgSort { descending }, &[&x]).unwrap().to_vec::<i64>().unwrap();
    assert_eq!((order(false), order(true)), (vec![2, 3, 0, 1], vec![1, 0, 2, 3]));
}

#[test]
fn sums_keep_more_digits_than_their_type() {
    let sum =
        apply(Op::Reduce(Reduction::Sum, vec![0]), &[&Array::vector(vec![1e8f32, 1.0, -1e8])]);
    assert_eq!(sum.unwrap().to_vec::<f32>().unwrap(), [1.0]);
}

/// The first `count` elements of `x`.
fn prefix(is_defined: bool) -> Graph {
    let (mut graph, size, origin) = (Graph::default(), Symbol::late("k", None), "take".into());
    let x = graph.input("x", TensorType::new(DType::I32, [Dim::named("n")])).unwrap();
    let count = graph.input("count", TensorType::new::<Dim>(DType::I64, [])).unwrap();
    if is_defined {
        graph.push(Op::DefineSize(size.clone()), &[count], &origin).unwrap();
    }
    let condition = Condition::AtMost(size.clone().into(), Dim::named("n"));
    graph.guards.push(Guard { condition, message: "too many".into() });
    let slice = Op::Slice { axis: 0, start: Dim::ZERO, step: 1, size: size.into() };
    let y = graph.push(slice, &[x], &origin).unwrap();
    graph.output("y\n", y);
    graph
}

#[test]
fn a_guard_on_a_late_size_is_checked_once_that_is_known() {
    let run = |count| {
        let count = Array::scalar(Scalar::from_i64(DType::I64, count));
        interpret(&prefix(true), &[Array::vector(vec![5, 6]), count]).map_err(|e| e.to_string())
    };
    assert_eq!(run(1), Ok(vec![Array::vector(vec![5])]));
    assert_eq!(run(3), Err("too many".into()));
    assert_eq!(run(-1), Err("take: the size -1 is negative".into()));
}

#[test]
fn the_verifier_finds_undefined_sizes_and_stray_ports() {
    assert_eq!(prefix(true).verify(), Ok(()));
    assert!(prefix(false).verify().unwrap_err().to_string().contains("size k is used where"));
    let mut swapped = prefix(true);
    swapped.inputs.swap(0, 1);
    assert!(swapped.verify().unwrap_err().to_string().contains("is not input 0"));
}

#[test]
fn a_graph_prints_one_node_a_line() {
    let lines = [
        "guard k <= n  ; too many",
        "%0: i32[n] = input 0  ; input \"x\"",
        "%1: i64[] = input 1  ; input \"count\"",
        "%2: i64[] = define_size k (%1)  ; take",
        "%3: i32[k] = slice axis 0 start 0 step 1 (%0)  ; take",
        "output \"y\\n\" = %3",
    ];
    assert_eq!(prefix(true).to_string().lines().collect::<Vec<_>>(), lines);
    assert!(prefix(true).to_dot().contains("n0 -> n3;"));
}
