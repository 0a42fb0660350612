"""Functions of each element."""

import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from .._value import Result, Value, as_value, operand_dtype, widened
from .table import lowers, require


def _pointwise(names: str, formula: Callable[..., Value]) -> None:
    """Registers a formula whose arguments, numbers too, all take the type of the arithmetic."""

    @lowers(names)
    def lowering(result: Result, *operands: Any, **named: Any) -> Value:
        dtype = widened(result.dtype)
        given = {name: as_value(operand, dtype) for name, operand in named.items()}
        return formula(*(as_value(operand, dtype) for operand in operands), **given)


def _primitive(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.apply(name, *others)


def _of_floats(formula: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: formula(x) if x.dtype.is_floating_point else x


def _is_nan(x: Value) -> Value:
    return x.ne(x)


def _sign_bit(x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return x < 0
    return x.bitcast(torch.int64 if x.dtype == torch.float64 else torch.int32) < 0


def _copy_sign(x: Value, sign: Value) -> Value:
    return _sign_bit(sign).select(-x.apply("abs"), x.apply("abs"))


def _truncate(x: Value) -> Value:
    return (x < 0).select(x.apply("ceil"), x.apply("floor"))


def _atan2(y: Value, x: Value) -> Value:
    rise, run = y.apply("abs"), x.apply("abs")
    slope = rise.eq(0).select(run.minimum(0), rise.eq(run).select(1, rise / run))
    angle = slope.apply("atan")
    return _copy_sign(_sign_bit(x).select(math.pi - angle, angle), y)


def _hard_gate(x: Value) -> Value:
    return (x + 3).maximum(0).minimum(6)


def _elu(x: Value, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Value:
    return (x > 0).select(x * scale, (x * input_scale).apply("expm1") * alpha * scale)


def _softplus(x: Value, beta: Any = 1, threshold: Any = 20) -> Value:
    return (x * beta > threshold).select(x, (x * beta).apply("softplus") / beta)


def _lerp(start: Value, end: Value, weight: Value) -> Value:
    span = end - start
    return (weight.apply("abs") < 0.5).select(start + weight * span, end - span * (1 - weight))


_PRIMITIVES = """
    abs neg sqrt exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf
    relu sigmoid silu minimum maximum
"""
for _name in _PRIMITIVES.split():
    _pointwise(_name, _primitive(_name))
_pointwise("floor", _of_floats(_primitive("floor")))
_pointwise("ceil", _of_floats(_primitive("ceil")))
_pointwise("round.default", _of_floats(_primitive("round")))
_pointwise("trunc", _of_floats(_truncate))
_pointwise("add", lambda x, y, alpha=None: x + (y if alpha is None else y * alpha))
_pointwise("sub", lambda x, y, alpha=None: x - (y if alpha is None else y * alpha))
_pointwise("rsub", lambda x, y, alpha=None: y - (x if alpha is None else x * alpha))
_pointwise("mul", operator.mul)
_pointwise("prims::fma", lambda x, y, z: x * y + z)
_pointwise("reciprocal", lambda x: 1 / x)
_pointwise("rsqrt", lambda x: 1 / x.apply("sqrt"))
_pointwise("exp2", lambda x: as_value(2, x.dtype).apply("pow", x))
_pointwise("log2", lambda x: x.to(torch.float64).apply("log") / math.log(2))
_pointwise("log10", lambda x: x.to(torch.float64).apply("log") / math.log(10))
_pointwise("sign", lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
_pointwise("copysign", _copy_sign)
_pointwise("atan2", _atan2)
_pointwise("fmax", lambda x, y: (_is_nan(y) | (x > y)).select(x, y))
_pointwise("fmin", lambda x, y: (_is_nan(y) | (x < y)).select(x, y))
_pointwise("lerp", _lerp)
_pointwise("clamp_min", Value.maximum)
_pointwise("clamp_max", Value.minimum)
_pointwise("hardtanh", lambda x, low=-1, high=1: x.maximum(low).minimum(high))
_pointwise("hardsigmoid", lambda x: _hard_gate(x) * (1 / 6))
_pointwise("hardswish", lambda x: x * _hard_gate(x) * (1 / 6))
_pointwise("leaky_relu", lambda x, slope=0.01: (x > 0).select(x, x * slope))
_pointwise("elu", _elu)
_pointwise("softplus", _softplus)
_pointwise("threshold_backward", lambda slope, x, threshold: (x <= threshold).select(0, slope))


@lowers("gelu")
def gelu(result: Result, x: Value, approximate: str = "none") -> Value:
    return x.widen().apply("gelu_tanh" if approximate == "tanh" else "gelu")


@lowers("clamp")
def clamp(result: Result, x: Value, low: Any = None, high: Any = None) -> Value:
    x = x.to(widened(result.dtype))
    if not x.dtype.is_floating_point:
        limits = torch.iinfo(x.dtype)
        numbers = [it for it in (low, high) if isinstance(it, int)]
        require(all(limits.min <= it <= limits.max for it in numbers), "limits that the type holds")
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


@lowers("pow")
def power(result: Result, base: Any, exponent: Any) -> Value:
    x = as_value(base, widened(result.dtype))
    is_number, is_float = isinstance(exponent, int | float), x.dtype.is_floating_point
    if is_number and exponent in (0.5, -0.5):
        return x.apply("sqrt") if exponent > 0 else 1 / x.apply("sqrt")
    if is_number and (exponent in (-2, -1, 0, 1, 2, 3) if is_float else exponent >= 0):
        product = as_value(1, x.dtype).expand(result.shape)
        for at, bit in enumerate(f"{abs(int(exponent)):b}" if exponent else ""):
            product = x if at == 0 else product * product * x if bit == "1" else product * product
        return product if exponent >= 0 else 1 / product
    require(is_float, "floats, or a fixed exponent")
    return x.apply("pow", as_value(exponent, x.dtype))


def _division(result: Result, dividend: Any, divisor: Any) -> tuple[Value, Value]:
    dtype = widened(result.dtype)
    if not dtype.is_floating_point:
        # PyTorch raises an error where an integer is divided by 0, and native code would give 0.
        is_size = isinstance(divisor, sympy.Expr) and divisor.is_positive
        is_safe = isinstance(divisor, int) and 0 < abs(divisor) <= torch.iinfo(dtype).max
        require(is_size or is_safe, "an integer divisor that cannot be 0")
    return as_value(dividend, dtype), as_value(divisor, dtype)


@lowers("div true_divide")
def divide(result: Result, dividend: Any, divisor: Any, rounding_mode: str | None = None) -> Value:
    x, y = _division(result, dividend, divisor)
    if rounding_mode != "floor":
        return _truncate(x / y) if rounding_mode and x.dtype.is_floating_point else x / y
    rest = x.apply("rem", y)
    is_over = (rest.ne(0) & (rest < 0).ne(y < 0)).to(x.dtype)
    if not x.dtype.is_floating_point:
        return x / y - is_over
    # The remainder is exact, so this is right where `x / y` would round up to a whole number.
    quotient = ((x - rest) / y - is_over).apply("round")
    return y.eq(0).select(x / y, quotient.eq(0).select(_copy_sign(quotient, x / y), quotient))


@lowers("floor_divide")
def floor_divide(result: Result, dividend: Any, divisor: Any) -> Value:
    return divide(result, dividend, divisor, "floor")


@lowers("fmod")
def fmod(result: Result, dividend: Any, divisor: Any) -> Value:
    x, y = _division(result, dividend, divisor)
    return x.apply("rem", y)


@lowers("remainder")
def remainder(result: Result, dividend: Any, divisor: Any) -> Value:
    x, y = _division(result, dividend, divisor)
    return x.apply("modulo", y)


def _common_dtype(*operands: Any) -> torch.dtype:
    """PyTorch's promotion, in which a tensor with axes counts for more than one without, or
    a number."""

    def stand_in(operand: Any) -> tuple[int, torch.dtype]:
        if isinstance(operand, Value):
            return (0 if operand.rank else 1), operand.dtype
        if isinstance(operand, sympy.Basic):
            is_float, is_bool = (operand_dtype(operand) == it for it in (torch.float64, torch.bool))
        else:
            is_float, is_bool = isinstance(operand, float), isinstance(operand, bool)
        return 2, torch.get_default_dtype() if is_float else torch.bool if is_bool else torch.int64

    def kind(dtype: torch.dtype) -> int:
        return 2 if dtype.is_floating_point else int(dtype != torch.bool)

    (rank, first), (other_rank, second) = sorted(map(stand_in, operands), key=lambda it: it[0])
    return (
        torch.promote_types(first, second)
        if rank == other_rank or kind(second) > kind(first)
        else first
    )


def _comparison(name: str) -> None:
    @lowers(name)
    def lowering(result: Result, x: Any, y: Any) -> Value:
        dtype = _common_dtype(x, y)
        return as_value(x, dtype).widen().apply(name, as_value(y, dtype).widen())


def _logic(name: str, formula: Callable[..., Value]) -> None:
    lowers(f"logical_{name} bitwise_{name}")(
        lambda result, *given: formula(*(as_value(x, result.dtype) for x in given))
    )


for _name in "eq", "ne", "lt", "le", "gt", "ge":
    _comparison(_name)
_logic("and", operator.and_)
_logic("or", operator.or_)
_logic("xor", operator.xor)
_logic("not", operator.invert)
lowers("isnan")(lambda result, x: _is_nan(x.widen()))
lowers("isinf")(
    lambda result, x: (
        x.to(torch.float64 if x.dtype == torch.float64 else torch.float32).apply("abs").eq(math.inf)
    )
)
lowers("signbit")(lambda result, x: _sign_bit(x.widen()))


@lowers("bitwise_left_shift __lshift__")
def shift_left(result: Result, x: Any, count: Any) -> Value:
    bits = as_value(count, result.dtype)
    is_all = (bits < 0) | (bits >= 8 * result.dtype.itemsize)
    return is_all.select(0, as_value(x, result.dtype).apply("shl", bits))


@lowers("bitwise_right_shift __rshift__")
def shift_right(result: Result, x: Any, count: Any) -> Value:
    value, bits = as_value(x, result.dtype), as_value(count, result.dtype)
    is_all = (bits < 0) | (bits >= 8 * result.dtype.itemsize)
    return is_all.select(0 - (value < 0).to(result.dtype), value.apply("shr", bits))


@lowers("where.self")
def where(result: Result, condition: Value, x: Value, y: Value) -> Value:
    return condition.to(torch.bool).select(x.to(result.dtype), y)


@lowers("masked_fill")
def masked_fill(result: Result, x: Value, mask: Value, fill: Any) -> Value:
    return mask.select(as_value(fill, result.dtype), x)
