//! Arithmetic, logic, comparisons and casts.

use tensorkiln_ir::graph::{Binary, Compare, Unary};
use tensorkiln_ir::{DType, Result, Value, ensure};
use tensorkiln_ops::{Builder, Formula, known, of};

use super::{as_float, widen, working_type};
use crate::onnx::convert::node::{Item, Node, missing};
use crate::onnx::convert::operator::{Operator, item, many, one};

/// The attributes that concern only 8-bit floats.
const NARROW_FLOATS: &[&str] = &["saturate", "round_mode"];

pub(super) const OPERATORS: &[Operator] = &[
    one("Abs", |b, n| b.abs(n.input(0)?)),
    one("Acos", |b, n| b.unary(Unary::Acos, n.input(0)?)),
    one("Acosh", |b, n| b.unary(Unary::Acosh, n.input(0)?)),
    one("Add", |b, n| binary(b, n, Binary::Add)),
    one("And", |b, n| binary(b, n, Binary::And)),
    one("Asin", |b, n| b.unary(Unary::Asin, n.input(0)?)),
    one("Asinh", |b, n| b.unary(Unary::Asinh, n.input(0)?)),
    one("Atan", |b, n| b.unary(Unary::Atan, n.input(0)?)),
    one("Atanh", |b, n| b.unary(Unary::Atanh, n.input(0)?)),
    one("BitCast", bit_cast),
    one("BitShift", bit_shift),
    one("BitwiseAnd", |b, n| binary(b, n, Binary::And)),
    one("BitwiseNot", |b, n| b.not(n.input(0)?)),
    one("BitwiseOr", |b, n| binary(b, n, Binary::Or)),
    one("BitwiseXor", |b, n| binary(b, n, Binary::Xor)),
    one("Cast", cast)
        .ignoring(NARROW_FLOATS)
        .note("A float out of an integer's range saturates, and NaN gives 0"),
    one("CastLike", |b, n| b.convert(n.input(0)?, b.dtype(n.input(1)?))).ignoring(NARROW_FLOATS),
    one("Ceil", |b, n| b.unary(Unary::Ceil, n.input(0)?)),
    one("Clip", clip),
    one("Cos", |b, n| b.cos(n.input(0)?)),
    one("Cosh", |b, n| b.unary(Unary::Cosh, n.input(0)?)),
    one("Div", |b, n| binary(b, n, Binary::Div)).note("An integer divided by 0 gives 0"),
    many("Dropout", dropout).note("In training mode, as the random operators"),
    one("Equal", |b, n| compare(b, n, Compare::Eq, false)),
    one("Erf", |b, n| as_float(b, n, Builder::erf)),
    one("Exp", |b, n| b.exp(n.input(0)?)),
    one("Expm1", |b, n| b.expm1(n.input(0)?)),
    one("Floor", |b, n| b.floor(n.input(0)?)),
    one("Greater", |b, n| compare(b, n, Compare::Lt, true)),
    one("GreaterOrEqual", |b, n| compare(b, n, Compare::Le, true)),
    item("Identity", |_, n| Ok(n.item(0).clone())),
    one("IsInf", is_inf),
    one("IsNaN", |b, n| b.is_nan(n.input(0)?)),
    one("Less", |b, n| compare(b, n, Compare::Lt, false)),
    one("LessOrEqual", |b, n| compare(b, n, Compare::Le, false)),
    one("Log", |b, n| b.log(n.input(0)?)),
    one("Log1p", |b, n| b.log1p(n.input(0)?)),
    one("Max", |b, n| chain(b, Binary::Max, &n.inputs()?)),
    one("Mean", mean),
    one("Min", |b, n| chain(b, Binary::Min, &n.inputs()?)),
    one("Mod", modulo).note("An integer divisor of 0 gives 0"),
    one("Mul", |b, n| binary(b, n, Binary::Mul)),
    one("Neg", |b, n| b.neg(n.input(0)?)),
    one("Not", |b, n| b.not(n.input(0)?)),
    one("Or", |b, n| binary(b, n, Binary::Or)),
    one("Pow", pow),
    one("Reciprocal", |b, n| b.div(1.0, n.input(0)?)),
    one("Round", |b, n| b.unary(Unary::Round, n.input(0)?)),
    one("Sign", |b, n| b.sign(n.input(0)?)),
    one("Sin", |b, n| b.sin(n.input(0)?)),
    one("Sinh", |b, n| b.unary(Unary::Sinh, n.input(0)?)),
    one("Sqrt", |b, n| b.sqrt(n.input(0)?)),
    one("Sub", |b, n| binary(b, n, Binary::Sub)),
    one("Sum", |b, n| chain(b, Binary::Add, &n.inputs()?)),
    one("Tan", |b, n| b.unary(Unary::Tan, n.input(0)?)),
    one("Where", |b, n| b.select(n.input(0)?, n.input(1)?, n.input(2)?)),
    one("Xor", |b, n| binary(b, n, Binary::Xor)),
];

/// Both inputs. Before opset 7, `axis` could say where the second lines up with the first.
fn pair(b: &mut Builder, node: &Node) -> Result<(Value, Value)> {
    let (x, mut y) = (node.input(0)?, node.input(1)?);
    // Without it the shapes had to be equal, and broadcasting those changes nothing.
    node.ignore(&["broadcast"]);
    if node.opset < 7 && node.attribute("axis").is_some() {
        for _ in node.axis(b, x, 0)? + b.rank(y)..b.rank(x) {
            y = b.unsqueeze(y, b.rank(y))?;
        }
    }
    Ok((x, y))
}

fn binary(b: &mut Builder, node: &Node, function: Binary) -> Result<Value> {
    let (x, y) = pair(b, node)?;
    b.binary(function, x, y)
}

fn compare(b: &mut Builder, node: &Node, test: Compare, swapped: bool) -> Result<Value> {
    let (x, y) = pair(b, node)?;
    if swapped { b.compare(test, y, x) } else { b.compare(test, x, y) }
}

fn chain(b: &mut Builder, function: Binary, terms: &[Value]) -> Result<Value> {
    terms[1..].iter().try_fold(terms[0], |total, &term| b.binary(function, total, term))
}

fn mean(b: &mut Builder, node: &Node) -> Result<Value> {
    let terms = node.inputs()?.into_iter().map(|x| widen(b, x)).collect::<Result<Vec<_>>>()?;
    let sum = chain(b, Binary::Add, &terms)?;
    (of(sum) / terms.len()).cast(b.dtype(node.input(0)?)).build(b)
}

fn cast(b: &mut Builder, node: &Node) -> Result<Value> {
    let x = if let Item::Nibbles(x, _) = *node.item(0) { x } else { node.input(0)? };
    b.convert(x, node.dtype("to")?.ok_or_else(|| missing("to"))?)
}

fn bit_cast(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, dtype) = (node.input(0)?, node.dtype("to")?.ok_or_else(|| missing("to"))?);
    let stored = |dtype| if dtype == DType::Bool { DType::U8 } else { dtype };
    let bits = b.cast(x, stored(b.dtype(x)))?;
    let bits = b.bitcast(bits, stored(dtype))?;
    b.cast(bits, dtype)
}

fn bit_shift(b: &mut Builder, node: &Node) -> Result<Value> {
    ensure!(node.attribute("direction").is_some(), "{}", missing("direction"));
    let left = node.choice("direction", &["LEFT", "RIGHT"])? == "LEFT";
    binary(b, node, if left { Binary::Shl } else { Binary::Shr })
}

fn clip(b: &mut Builder, node: &Node) -> Result<Value> {
    let mut x = node.input(0)?;
    for (name, position, function) in [("min", 1, Binary::Max), ("max", 2, Binary::Min)] {
        if let Some(limit) = node.optional_float(name)? {
            x = b.binary(function, x, limit)?;
        } else if let Some(limit) = node.optional(position)? {
            let limit = b.reshape(limit, &[])?;
            x = b.binary(function, x, limit)?;
        }
    }
    Ok(x)
}

fn dropout(b: &mut Builder, node: &Node) -> Result<Vec<Value>> {
    let x = node.input(0)?;
    let training = node.optional(2)?.filter(|&flag| known::as_size(b, flag).is_none_or(|f| f != 0));
    let Some(training) = training else {
        // Nothing is dropped.
        node.ignore(&["ratio", "seed", "is_test"]);
        node.ignore_inputs(&[1]);
        let ones = b.full_like(x, 1.0)?;
        return Ok(vec![x, if node.opset < 10 { ones } else { b.cast(ones, DType::Bool)? }]);
    };
    let ratio = node.optional(1)?.map_or(of(0.5), of).cast(working_type(b.dtype(x)));
    let ratio = of(training).select(ratio, 0.0);
    let noise = super::random::uniform(b, node, &b.shape(x), working_type(b.dtype(x)), 0)?;
    let kept = ratio.le(noise).build(b)?;
    let scaled =
        as_float(b, node, |b, x| of(kept).select(of(x) / (of(1.0) - ratio), 0.0).build(b))?;
    Ok(vec![scaled, kept])
}

fn is_inf(b: &mut Builder, node: &Node) -> Result<Value> {
    let x = of(node.input(0)?);
    match (node.flag("detect_negative", true)?, node.flag("detect_positive", true)?) {
        (true, true) => x.abs().eq(f64::INFINITY),
        (true, false) => x.eq(f64::NEG_INFINITY),
        (false, true) => x.eq(f64::INFINITY),
        (false, false) => x.gt(f64::INFINITY),
    }
    .build(b)
}

fn modulo(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, y) = pair(b, node)?;
    if node.flag("fmod", false)? {
        return b.rem(x, y);
    }
    let rest = b.modulo(x, y)?;
    if !b.dtype(x).is_float() {
        return Ok(rest);
    }
    of(rest).eq(0.0).select(of(y).lt(0.0).select(-0.0, 0.0), rest).build(b)
}

fn pow(b: &mut Builder, node: &Node) -> Result<Value> {
    let (x, y) = pair(b, node)?;
    let (dtype, shape) = (b.dtype(x), b.broadcast_shapes(&b.shape(x), &b.shape(y))?);
    let known = b.as_uniform(y).map(|exponent| exponent.to_f64());
    let result = if let Some(power) = known.and_then(|exponent| small_power(x, exponent, dtype)) {
        power.build(b)?
    } else if dtype.is_integer() && b.dtype(y).is_integer() {
        integer_power(b, x, y)?
    } else {
        let wide = if b.dtype(y) == DType::F64 { DType::F64 } else { working_type(dtype) };
        of(x).cast(wide).pow(of(y).cast(wide)).cast(dtype).build(b)?
    };
    b.broadcast_to(result, &shape)
}

/// The powers that a few multiplications or one root give as closely as `pow` itself.
fn small_power(x: Value, exponent: f64, dtype: DType) -> Option<Formula> {
    let x = of(x);
    // Unlike a square root, `pow` gives +0 for -0, and +inf for -inf.
    let root = || x.eq(f64::NEG_INFINITY).select(f64::INFINITY, x.sqrt().abs());
    Some(match exponent {
        1.0 => x,
        2.0 => x.square(),
        3.0 => x.square() * &x,
        4.0 => x.square().square(),
        _ if !dtype.is_float() => return None,
        -1.0 => of(1.0) / x,
        0.5 => root(),
        -0.5 => of(1.0) / root(),
        _ => return None,
    })
}

/// Exact wherever the result fits, by squaring: a detour through floats would lose digits.
fn integer_power(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    let y = of(b.as_indices(y)?);
    // Outside 0..64 only the bases -1, 0 and 1 have a whole power that fits, and parity decides it.
    let exponent = (y.lt(0) | y.ge(64)).select((&y & 1) + 62, &y).build(b)?;
    let (mut square, mut product) = (x, b.full_like(x, 1.0)?);
    for bit in 0..6 {
        let used = (of(exponent) & (1 << bit)).ne(0);
        product = used.select(of(product) * square, product).build(b)?;
        square = b.square(square)?;
    }
    (y.lt(0) & of(x).abs().ne(1)).select(0, product).build(b)
}
