"""Traced tensors, with PyTorch's element types and sizes, and Python's operators."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import sympy
import torch

from .. import _native
from .._arrays import numpy_dtype
from .._errors import Unsupported
from ._sizes import CURRENT, NativeSize, Size, plain

ELEMENTS = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
_DTYPES = {name: dtype for dtype, name in ELEMENTS.items()}
_HALVES = torch.float16, torch.bfloat16


@dataclass(frozen=True)
class Result:
    """What PyTorch expects an operator to give."""

    dtype: torch.dtype
    shape: list[Size]
    is_used: bool = True
    strides: Sequence[Size] = ()
    offset: Size = 0


def widened(dtype: torch.dtype) -> torch.dtype:
    """The type in which arithmetic on `dtype` is done."""
    return torch.float32 if dtype in _HALVES else torch.int32 if dtype == torch.bool else dtype


def _sizes(sizes: Iterable[Size]) -> list[NativeSize]:
    return list(map(CURRENT.get().to_native, sizes))


def _operator(name: str, is_reversed: bool = False) -> Callable[["Value", Any], "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        other = as_value(other, self.dtype)
        return other.apply(name, self) if is_reversed else self.apply(name, other)

    return method


class Value:
    """An operator's other operand may be a number, and takes this one's type."""

    def __init__(self, native: _native.Value) -> None:
        self.native = native
        # What PyTorch holds it to be, if it is a node's value.
        self.result: Result | None = None

    @cached_property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.native.dtype()]

    @cached_property
    def shape(self) -> list[Size]:
        return list(map(CURRENT.get().from_native, self.native.shape()))

    @property
    def rank(self) -> int:
        return len(self.native.shape())

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__, __gt__, __ge__ = (
        _operator("lt"),
        _operator("le"),
        _operator("gt"),
        _operator("ge"),
    )
    __matmul__, eq, ne = _operator("matmul"), _operator("eq"), _operator("ne")
    minimum, maximum = _operator("minimum"), _operator("maximum")

    def __neg__(self) -> "Value":
        return self.apply("neg")

    def __invert__(self) -> "Value":
        return self.apply("not")

    def apply(self, name: str, *others: "Value") -> "Value":
        return Value(_native.Value.apply(name, [self.native, *(other.native for other in others)]))

    def along(self, name: str, axis: int, *others: "Value", sizes: Sequence[Size] = ()) -> "Value":
        operands = [self.native, *(other.native for other in others)]
        return Value(_native.Value.along(name, axis, operands, _sizes(sizes)))

    def over(self, name: str, axes: Iterable[int]) -> "Value":
        """A reduction, which keeps its axes, or a permutation."""
        return Value(self.native.over(name, list(axes)))

    def shaped(self, name: str, sizes: Iterable[Size]) -> "Value":
        return Value(self.native.shaped(name, _sizes(sizes)))

    def select(self, if_true: Any, if_false: Any) -> "Value":
        dtype = (if_true if isinstance(if_true, Value) else if_false).dtype
        return self.apply("select", as_value(if_true, dtype), as_value(if_false, dtype))

    def to(self, dtype: torch.dtype) -> "Value":
        if dtype == self.dtype:
            return self
        # PyTorch wraps a float that a short integer cannot hold, where a plain cast would saturate.
        if self.dtype.is_floating_point and dtype in (torch.uint8, torch.int8, torch.int16):
            return self.to(torch.int64).to(dtype)
        return Value(self.native.cast(ELEMENTS[dtype]))

    def widen(self) -> "Value":
        return self.to(widened(self.dtype))

    def bitcast(self, dtype: torch.dtype) -> "Value":
        return Value(self.native.bitcast(ELEMENTS[dtype]))

    def reshape(self, shape: Iterable[Size]) -> "Value":
        return self.shaped("reshape", shape)

    def expand(self, shape: Iterable[Size]) -> "Value":
        return self.shaped("broadcast_to", shape)

    def permute(self, order: Iterable[int]) -> "Value":
        return self.over("permute", order)

    def transpose(self, first: int, second: int) -> "Value":
        order = list(range(self.rank))
        order[first], order[second] = order[second], order[first]
        return self.permute(order)

    def unsqueeze(self, axis: int) -> "Value":
        return self.along("unsqueeze", axis)

    def narrow(self, axis: int, start: Size, size: Size) -> "Value":
        return self.along("narrow", axis, sizes=[start, size])

    def pad(self, axis: int, before: Size, after: Size, fill: Any = 0) -> "Value":
        if before == 0 and after == 0:
            return self
        return self.along("pad", axis, as_value(fill, self.dtype), sizes=[before, after])

    def with_an_axis(self) -> "Value":
        """PyTorch lets a tensor of no axes stand for one of shape `[1]`."""
        return self if self.rank else self.unsqueeze(0)

    def conform(self, result: Result) -> "Value":
        """With the type of `result`, its axes of size 1, and its spelling of each size."""
        value = Value(self.to(result.dtype).native)
        if value.rank != len(result.shape):
            value = value.reshape(result.shape)
        for axis, (ours, theirs) in enumerate(zip(value.native.shape(), _sizes(result.shape))):
            if str(ours) != str(theirs):
                if isinstance(ours, int) and isinstance(theirs, int):
                    raise Unsupported(
                        f"axis {axis} has the size {ours}, but PyTorch expects {theirs}"
                    )
                value = value.narrow(axis, 0, result.shape[axis])
        value.shape, value.result = result.shape, result
        return value


def as_value(operand: Any, dtype: torch.dtype) -> Value:
    """A value, a number or a symbolic number, as a value of `dtype`."""
    if isinstance(operand, Value):
        return operand.to(dtype)
    operand = plain(operand)
    if isinstance(operand, sympy.Basic):
        given = CURRENT.get().operands.setdefault(operand, None)
        # The trace is repeated once it is known which of these inputs it needs.
        return as_value(1, dtype) if given is None else Value(given).to(dtype)
    if not isinstance(operand, int | float):
        raise Unsupported(f"{operand!r} is not a real number")
    if dtype in _HALVES:
        return as_value(operand, torch.float32).to(dtype)
    name = ELEMENTS[dtype]
    with np.errstate(all="ignore"):
        array = np.array(operand).astype(numpy_dtype(name))
    return Value(_native.Value.constant(array, name))


def operand_dtype(number: sympy.Basic) -> torch.dtype:
    """The type in which a symbolic number is passed."""
    if not isinstance(number, sympy.Expr):
        return torch.bool
    return torch.int64 if number.is_integer else torch.float64


def constant(tensor: torch.Tensor) -> Value:
    """A copy of a row-major tensor."""
    name = ELEMENTS[tensor.dtype]
    return Value(_native.Value.copy_of(tensor.data_ptr(), name, tensor.shape))


def full(shape: Iterable[Size], fill: Any, dtype: torch.dtype) -> Value:
    return as_value(fill, dtype).expand(shape)


def arange(size: Size) -> Value:
    return Value(_native.Value.arange(CURRENT.get().to_native(size)))


def gradient(function: Callable[[Value], Value], at: Value, output_gradient: Value) -> Value:
    """The gradient of `function`'s argument, from that of its result."""
    source = at.widen().apply("detach")
    weighted = function(source) * output_gradient.widen().apply("detach")
    return weighted.over("sum", range(weighted.rank)).reshape([]).apply("grad", source)
