//! The registry, and calls to it from graphs.

use std::sync::{Arc, Mutex};

use tensorkiln::*;

use crate::{failure, floats, vector};

fn like_first(args: &[Any]) -> Result<Vec<TensorType>> {
    Ok(vec![TensorType::try_from(&args[0])?])
}

#[test]
fn overriding_is_asked_for_and_earlier_handles_keep_their_function() -> Result<()> {
    let first = EnvFunc::register("registry.answer", |_| Ok(1i64.into()))?;
    assert!(failure(EnvFunc::register("registry.answer", |_| Ok(2i64.into()))).contains("already"));
    EnvFunc::define("registry.answer", |_| Ok(3i64.into())).overriding().register()?;
    let second = EnvFunc::get("registry.answer")?;
    assert_eq!((i64::try_from(&first.call(&[])?)?, i64::try_from(&second.call(&[])?)?), (1, 3));
    assert_eq!(std::collections::HashSet::from([first, second]).len(), 1);
    Ok(())
}

#[test]
fn effects_happen_once_each_and_in_order_unless_pure() -> Result<()> {
    let log = Arc::new(Mutex::new(Vec::new()));
    let logger = |name| {
        let log = log.clone();
        let note = move |args: &[Any]| {
            log.lock().unwrap().push(<&str>::try_from(&args[1])?.to_owned());
            Ok(args[0].clone())
        };
        EnvFunc::define(name, note).results(like_first)
    };
    let (effect, pure) = (logger("log.effect").register()?, logger("log.pure").pure().register()?);
    let f = try_jit(move |(x, reads): &(Tensor, bool)| {
        let note = |function: &EnvFunc, text: &str| function.apply(&[x.into(), text.into()]);
        let (first, _) = (note(&effect, "a"), note(&effect, "a"));
        if *reads {
            first.item::<f32>()?;
            return Ok(note(&effect, "b") + first);
        }
        note(&pure, "unused");
        Ok(note(&pure, "b") + note(&pure, "b"))
    });
    for reads in [false, false, true, true] {
        assert_eq!(floats(&f.call(&(vector(&[1.0]), reads))?), [2.0]);
        assert_eq!(std::mem::take(&mut *log.lock().unwrap()), ["a", "a", "b"]);
    }
    Ok(())
}

#[test]
fn a_failure_inside_is_the_error_of_that_call() -> Result<()> {
    let total = Variable::new("total", vector(&[0.0]));
    let (inside, outside) = (total.clone(), total.clone());
    let moody =
        EnvFunc::define("moody", move |args| match Tensor::try_from(&args[0])?.item::<f32>()? {
            0.0 => Err(Error::new("not today")),
            1.0 => panic!("on purpose"),
            2.0 => Ok(vector(&[1.0, 2.0]).into()),
            3.0 => Ok(inside.get().into()),
            _ => Ok(args[0].clone()),
        });
    let moody = moody.results(like_first).register()?;
    let f = jit(move |x: &Tensor| {
        outside.set(outside.get() + 1);
        moody.apply(&[x.into()])
    });
    for (x, wanted) in
        [(0.0, "not today"), (1.0, "on purpose"), (2.0, "it gave f32[2]"), (3.0, "in use")]
    {
        let error = failure(f.call(&vector(&[x])));
        assert!(error.contains(wanted) && error.contains("moody"), "{error}");
    }
    assert_eq!((floats(&f.call(&vector(&[4.0]))?), floats(&total.get())), (vec![4.0], vec![1.0]));
    Ok(())
}

/// One field of a protobuf message, with a length.
fn field(number: u8, contents: &[u8]) -> Vec<u8> {
    let length = contents.len();
    [&[number << 3 | 2, length as u8 | 0x80, (length >> 7) as u8], contents].concat()
}

#[test]
fn an_onnx_node_of_an_unknown_domain_calls_the_function_of_its_name() -> Result<()> {
    // y = com.example.Repeat<times = 3>(x), where x is f32[n].
    let times = [field(1, b"times"), vec![0x18, 3, 0xa0, 1, 2]].concat();
    let node = [
        field(1, b"x"),
        field(2, b"y"),
        field(4, b"Repeat"),
        field(5, &times),
        field(7, b"com.example"),
    ];
    let ty = field(1, &[vec![8, 1], field(2, &field(1, &field(2, b"n")))].concat());
    let graph = [
        field(1, &node.concat()),
        field(11, &[field(1, b"x"), field(2, &ty)].concat()),
        field(12, &field(1, b"y")),
    ];
    let opset = [field(1, b"com.example"), vec![0x10, 1]].concat();
    let model =
        [vec![8, 8], field(7, &graph.concat()), field(8, &opset), field(8, &[0x10, 17])].concat();
    assert!(failure(Graph::from_bytes(model.clone())).contains("com.example.Repeat"));

    let times = |args: &[Any]| i64::try_from(args[1].get("times").unwrap_or(&Any::None));
    EnvFunc::define("com.example.Repeat", move |args| {
        Ok(Tensor::try_from(&args[0])?.tile([times(args)?]).into())
    })
    .results(move |args| {
        Ok(vec![TensorType::new(
            DType::F32,
            [&TensorType::try_from(&args[0])?.shape()[0] * times(args)?],
        )])
    })
    .register()?;
    let saved = Graph::from_bytes(model)?.to_bytes()?;
    let f = CompiledFunction::from_graph(Graph::from_bytes(saved)?)?;
    assert_eq!(floats(&f.call(&[vector(&[1.0, 2.0])])?[0]), [1.0, 2.0, 1.0, 2.0, 1.0, 2.0]);
    Ok(())
}
