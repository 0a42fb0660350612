//! Each primitive's gradient against finite differences, in f64.

use tensorkiln::*;
use tensorkiln_ir::graph::{Reduction, interpret};
use tensorkiln_ir::{self as ir, Array, Op, Scalar, Value};
use tensorkiln_ops::Builder;

use crate::{failure, floats, vector};

const STEP: f64 = 1e-6;

/// Values between 0.2 and 0.8, none of them equal.
fn operand(shape: &[usize], seed: u64) -> Tensor {
    Tensor::uniform(shape, seed).cast(DType::F64) * 0.6 + 0.2
}

/// Holds `gradients` against central differences of `loss`, for each element of each input.
fn compare(
    name: &str,
    inputs: &[Vec<f64>],
    gradients: &[Vec<f64>],
    loss: impl Fn(&[Vec<f64>]) -> f64,
) {
    for (input, gradient) in gradients.iter().enumerate() {
        assert_eq!(gradient.len(), inputs[input].len());
        for (at, &got) in gradient.iter().enumerate() {
            let [above, below] = [STEP, -STEP].map(|step| {
                let mut moved = inputs.to_vec();
                moved[input][at] += step;
                loss(&moved)
            });
            let wanted = (above - below) / (2.0 * STEP);
            assert!(
                (got - wanted).abs() <= 1e-6 * (1.0 + wanted.abs()),
                "{name}: input {input} at {at}: {got}, not {wanted}"
            );
        }
    }
}

/// Checks a function of two tensors, as compiled code, through a weighted sum of its result.
fn check(
    name: &str,
    shapes: [&[usize]; 2],
    options: &Options,
    function: fn(&Tensor, &Tensor) -> Tensor,
) {
    let both = move |inputs: &[Tensor; 2]| {
        let y = function(&inputs[0], &inputs[1]).flatten_from(0);
        let loss = (&y * (Tensor::arange(y.dim(0)).cast(DType::F64) + 1).sin()).sum_all();
        (loss.grad(inputs), loss)
    };
    let f = jit_with(both, options.clone());
    let call = |values: &[Vec<f64>]| {
        let inputs = [0, 1].map(|at| Tensor::from_vec(values[at].clone(), shapes[at]).unwrap());
        f.call(&inputs).unwrap_or_else(|error| panic!("{name}: {error}"))
    };
    let inputs = [0, 1].map(|at| operand(shapes[at], at as u64).to_vec().unwrap());
    let gradients = call(&inputs).0.map(|gradient| gradient.to_vec().unwrap());
    compare(name, &inputs, &gradients, |values| call(values).1.item().unwrap());
}

macro_rules! check_each {
    ($shapes:expr, $options:expr, |$x:ident, $y:ident| $($function:expr),+ $(,)?) => {
        $(check(stringify!($function), $shapes, &$options, |$x, $y| { let _ = ($x, $y); $function });)+
    };
}

#[test]
fn elementwise_functions() {
    check_each! { [&[2, 3], &[3]], Options::new(), |x, y|
        -x + y, (x - y).abs(), x * y, x / y, (x * 5) % y, x.minimum(y), x.maximum(y), x.pow(y),
        (x - y).pow(3), x.sqrt(), x.exp(), x.expm1(), x.log(), x.log1p(), x.tanh(), x.sigmoid(), x.erf(),
        x.sin(), x.cos(), x.tan(), x.asin(), x.acos(), x.atan(), x.sinh(), x.cosh(), x.asinh(),
        (x + 1).acosh(), x.atanh(), (x * 4).floor() * y, x.lt(y).select(x * x, y), (x - y).gelu(),
        (x - y).gelu_tanh(), (x - y).softplus(), (x - y).elu(0.5), (x - y).silu(),
    }
}

#[test]
fn views_and_indexing() {
    check_each! { [&[2, 3, 4], &[2, 1, 4]], Options::new(), |x, y|
        x.permute([2, 0, 1]).reshape([4, 6]), y.broadcast_to([3, 2, 5, 4]), x.slice_step(2, 1.., 2),
        x.flip(1).slice(1, ..2), x.slice(1, 3..), x.pad(1, 2, -1, y.at(0, 0).at(0, 0).at(0, 1)),
        Tensor::concat([x, y, x], 1), x.update_slice([0, 1, 0], y), x.take(2, &Tensor::from([[3i32, 0], [3, -1]])),
        x.gather(1, &(y * 3).cast(DType::I32)), x.sort(2), x.top_k(1, 2).0, x.compress(2, &x.at(0, 0).at(0, 0).gt(0.5)),
        x.put(1, &Tensor::from([2i32, 0, 2]), x * y), x.put_add(1, &Tensor::from([2i32, 0, 2]), x * y),
    }
}

#[test]
fn reductions_and_layers() {
    check_each! { [&[2, 3, 4], &[4, 2]], Options::new(), |x, y|
        x.sum([0, 2]), x.prod(1), x.max([1, 2]), x.min(0), x.mean(-1), x.var(1), x.logsumexp(2), x.cumsum(1),
        x.cumprod(2), x.softmax(1), x.log_softmax(2), x.layer_norm(-1, 1e-3), x.rms_norm([1, 2], 1e-3),
        x.matmul(y), x.t().matmul(x), y.at(1, 0).matmul(&x.t()),
        x.max_pool(&[2, 2], &Window::new().stride([1, 2]).padding([1])), x.avg_pool(&[3], &Window::new().padding([1])),
        cond(&x.sum_all().gt(0), || x.matmul(y).tanh(), || x.slice(2, ..2)),
        cond(&x.sum_all().lt(0), || x.matmul(y).tanh(), || x.slice(2, 1..).exp()),
        x.tanh().square().sum_all().grad(x),
    }
    check_each! { [&[2, 4, 6, 5], &[4, 2, 3, 2]], Options::new(), |x, y|
        x.conv(y, &Window::new().groups(2).stride([2, 3]).padding([1, 3]).dilation([1, 2])),
        x.slice(1, ..2).conv(y, &Window::new().stride([2])),
        x.conv_transpose(y, &Window::new().groups(2).stride([2, 1]).padding([1, 0])),
    }
}

#[test]
fn symbolic_sizes_that_may_broadcast() {
    let options = Options::new().symbolic("input[0]", 0, "n").symbolic("input[1]", 0, "m");
    for rows in [1, 3] {
        check_each! { [&[3, 2], &[rows, 2]], options, |x, y| x * y, (x + y).slice_step(0, 1.., 2).softmax(0) }
    }
}

/// The primitives that no method of `Tensor` makes, and products with zeros among their factors.
#[test]
fn scans_and_scatters_of_each_kind() {
    type Build = Box<dyn Fn(&mut Builder, Value) -> ir::Result<Value>>;
    let mut cases: Vec<Build> = vec![
        Box::new(|b, x| b.dilate(x, 0, 2)),
        Box::new(|b, x| b.slice(x, 0, &4.into(), -2, &3.into())),
        Box::new(|b, x| {
            b.push(Op::Slice { axis: 0, start: 1.into(), step: 0, size: 3.into() }, &[x])
        }),
    ];
    for reduction in [Reduction::Product, Reduction::Min, Reduction::Max] {
        cases.push(Box::new(move |b, x| b.scan(reduction, x, 0, false, false)));
        cases.push(Box::new(move |b, x| b.reduce(reduction, x, &[0], true)));
        cases.push(Box::new(move |b, x| {
            let (data, updates) = (b.narrow(x, 0, 0, 2)?, b.narrow(x, 0, 2, 3)?);
            let indices = b.constant(Array::vector(vec![1i64, 0, 1]))?;
            b.scatter(data, &[indices], updates, Some(reduction))
        }));
    }
    for (number, build) in cases.iter().enumerate() {
        let mut b = Builder::new();
        let x = b.input("x", ir::TensorType::new(ir::DType::F64, [5])).unwrap();
        let y = build(&mut b, x).unwrap();
        let weight = |at| Scalar::from_f64(ir::DType::F64, 1.0 + at as f64);
        let weights = b
            .constant(Array::from_fn(ir::DType::F64, b.ty(y).fixed_shape().unwrap(), weight))
            .unwrap();
        let loss = b.matmul(y, weights).unwrap();
        let gradient = b.gradients(loss, &[x]).unwrap()[0];
        let direction = b.constant(Array::from_fn(ir::DType::F64, vec![5], weight)).unwrap();
        let slope = b.matmul(gradient, direction).unwrap();
        let second = b.gradients(slope, &[x]).unwrap()[0];
        [gradient, loss, second, slope].into_iter().for_each(|value| b.output("", value));
        let run = |values: &[Vec<f64>], output: usize| {
            interpret(b.graph(), &[Array::vector(values[0].clone())]).unwrap()[output]
                .to_vec::<f64>()
                .unwrap()
        };
        // The first six end with the products. For the others, two zeros would be a tie.
        let last = if number < 6 { 0.0 } else { 0.1 };
        for [second, fourth] in [[-0.7, 2.0], [0.0, 2.0], [0.0, last]] {
            let values = [0.5, second, 1.5, fourth, -0.9];
            let inputs = [values.to_vec()];
            for output in [0, 2] {
                let name = format!("output {output} of case {number} at {values:?}");
                compare(&name, &inputs, &[run(&inputs, output)], |values| {
                    run(values, output + 1)[0]
                });
            }
        }
    }
}

/// Checks the gradient of a weighted sum of the gradient, at points among which many are 0.
fn check_second(name: &str, points: [&[f64]; 2], function: fn(&Tensor, &Tensor) -> Tensor) {
    let weighted =
        |y: Tensor| (&y * (Tensor::arange(y.dim(0)).cast(DType::F64) + 1).sin()).sum_all();
    let f = jit(move |inputs: &[Tensor; 2]| {
        let first =
            weighted(function(&inputs[0], &inputs[1]).unsqueeze(0).flatten_from(0)).grad(inputs);
        let slope = weighted(Tensor::concat([&first[0], &first[1]], 0));
        (slope.grad(inputs), slope)
    });
    let call = |values: &[Vec<f64>]| {
        let inputs =
            [0, 1].map(|at| Tensor::from_vec(values[at].clone(), &[values[at].len()]).unwrap());
        f.call(&inputs).unwrap_or_else(|error| panic!("{name}: {error}"))
    };
    let inputs = points.map(<[f64]>::to_vec);
    let second = call(&inputs).0.map(|gradient| gradient.to_vec().unwrap());
    compare(name, &inputs, &second, |values| call(values).1.item().unwrap());
}

#[test]
fn second_derivatives_hold_at_zeros() {
    macro_rules! check_each_second {
        (|$x:ident, $y:ident| $($function:expr),+ $(,)?) => {
            $(check_second(stringify!($function), [&[0.0, 0.5, 0.0, -0.3, 0.0, 0.7], &[0.4, 0.0, 0.0, 0.6, -0.2, 0.3]], |$x, $y| { let _ = ($x, $y); $function });)+
        };
    }
    check_each_second! { |x, y|
        x * y, x / (y + 1), (x + 7.35) % (y + 2), x.pow(2) + y.pow(3), x.pow(1) * y.pow(0), (x + 2).pow(y),
        (x + 1).sqrt() * y.exp(), x.expm1() * y.log1p(), (x + 1).log() * y.tanh(), x.sigmoid() * y.erf(),
        x.sin() * y.cos(), x.tan() * y.asin(), x.acos() * y.atan(), x.sinh() * y.cosh(),
        x.asinh() * y.atanh() * (x + 2).acosh(), x.gelu() * y.gelu_tanh(), x.softplus() * y.silu(),
        x.prod(0) + y.prod(0), x.reshape([2, 3]).prod(0), (x + y).reshape([3, 2]).prod([0, 1]),
        x.cumprod(0), y.cumprod(0), x.cumsum(0) * y, x.softmax(0) * y.log_softmax(0), x.logsumexp(0),
        x.var(0), x.layer_norm(0, 1e-3) * y.rms_norm(0, 1e-3), x.matmul(y).square(),
    }
    let kinks = jit(|x: &Tensor| (x.abs().grad(x).grad(x), x.sign().grad(x)));
    let (second, sign) = kinks.call(&vector(&[0.0])).unwrap();
    assert_eq!([floats(&second), floats(&sign)], [[0.0]; 2]);
}

#[test]
fn a_function_means_the_same_inside_another() -> Result<()> {
    let (scale, level) = (vector(&[3.0]), Variable::new("level", vector(&[5.0])));
    let (own_scale, own_level) = (scale.clone(), level.clone());
    let slopes = jit(move |(q, p): &(Tensor, Tensor)| {
        let (level, sources) =
            (own_level.get(), [q.clone(), p.clone(), own_scale.clone(), own_level.get()]);
        (q * p * &own_scale * level).grad(&sources)
    });
    let outer = try_jit(move |q: &Tensor| {
        let derived = slopes.call(&(q.clone(), q * &scale * level.get()))?;
        let twice = slopes.call(&(q.clone(), q.clone()))?;
        // The caller's own gradient still goes through the call.
        let through = twice[0].grad(q);
        Ok(Tensor::concat(derived.iter().chain(&twice).chain([&through]), 0))
    });
    let wanted = [450.0, 30.0, 300.0, 180.0, 30.0, 30.0, 20.0, 12.0, 15.0];
    assert_eq!(floats(&outer.call(&vector(&[2.0]))?), wanted);
    assert_eq!(outer.state(), State::Compiled);
    Ok(())
}

#[test]
fn any_tensor_can_be_a_source() -> Result<()> {
    let (weight, state) = (vector(&[3.0]), Variable::new("state", vector(&[5.0])));
    let f = jit(move |x: &Tensor| {
        let (first, twin, same, unused) = (x * 2, x * 2, x.reshape([1]), x.exp());
        let inner = cond(&x.gt(0), || &weight * state.get(), || x.clone());
        (&first * &twin * &same + x + inner).grad(&[
            first,
            same,
            unused,
            weight.clone(),
            state.get(),
        ])
    });
    assert_eq!(
        f.call(&vector(&[1.0]))?.iter().flat_map(floats).collect::<Vec<_>>(),
        [2.0, 4.0, 0.0, 5.0, 3.0]
    );
    Ok(())
}

#[test]
fn what_has_no_gradient_is_named() {
    let refusal = |function: fn(&Tensor) -> Tensor| {
        failure(jit(move |x: &Tensor| function(x).grad(x)).call(&vector(&[1.0])))
    };
    assert!(refusal(|x| while_loop(x, |x| x.lt(5), |x| x * 2)).contains("while_loop at"));
    assert!(
        refusal(|x| x.bitcast(DType::I32).bitcast(DType::F32))
            .contains("a bitcast has no gradient")
    );
    assert!(refusal(|x| x.tile([2])).contains("one float, not of f32[2]"));
}
