"""PyTorch's symbolic numbers, which are SymPy's expressions, as the sizes and inputs of a graph."""

from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from functools import reduce
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv

from .. import _native
from .._errors import Unsupported

# An `int`, or an expression.
Size = Any
NativeSize = int | _native.Size
SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def plain(number: Any) -> Any:
    """A Python number if `number` is fixed, and else an expression."""
    if isinstance(number, SYMBOLIC):
        number = number.node.expr
    if not isinstance(number, sympy.Basic) or number.free_symbols:
        return number
    if isinstance(number, sympy.logic.boolalg.BooleanAtom):
        return bool(number)
    return int(number) if number.is_integer else float(number)


def symbols_of(numbers: Iterable[Any]) -> set[sympy.Symbol]:
    return {symbol for number in numbers for symbol in getattr(plain(number), "free_symbols", ())}


def evaluate(number: Any, values: Mapping[sympy.Symbol, Any]) -> Any:
    if not isinstance(number, sympy.Basic):
        return number
    if number in values:
        return values[number]
    return plain(
        number.xreplace({symbol: sympy.sympify(value) for symbol, value in values.items()})
    )


def floor_divide(size: Size, by: Size) -> Size:
    return (
        size // by if isinstance(size, int) and isinstance(by, int) else plain(FloorDiv(size, by))
    )


def position(index: Size, size: Size) -> Size:
    """`index`, counted from the end if it is negative."""
    if isinstance(index, int):
        return index + size if index < 0 else index
    return plain(sympy.Piecewise((index + size, index < 0), (index, True)))


def clamp(index: Size, size: Size) -> Size:
    if isinstance(index, int) and isinstance(size, int):
        return min(max(index, 0), size)
    return plain(sympy.Min(sympy.Max(index, 0), size))


class Sizes:
    """The symbolic numbers that one trace uses.

    Python evaluates each for a call, and passes it in.
    """

    def __init__(self) -> None:
        # What is not arithmetic on other sizes has a name, and is passed as the shape of an empty
        # tensor.
        self.names: dict[sympy.Basic, str] = {}
        # What is computed with is passed as a tensor of no axes.
        self.operands: dict[sympy.Basic, _native.Value | None] = {}
        self._expressions: dict[str, sympy.Basic] = {}

    def to_native(self, size: Size) -> NativeSize:
        size = plain(size)
        if isinstance(size, int):
            return size
        native = self._convert(size)
        self._expressions.setdefault(str(native), size)
        return native

    def _convert(self, size: sympy.Basic) -> NativeSize:
        if size.is_Integer:
            return int(size)
        if _is_arithmetic(size) and not size.is_Symbol:
            parts = [size.base] * int(size.exp) if size.is_Pow else size.args
            name = "add" if size.is_Add else "floor_divide" if isinstance(size, FloorDiv) else "mul"
            return reduce(lambda a, b: _native.Size.combine(name, a, b), map(self._convert, parts))
        return _native.Size(self.names.setdefault(size, f"size{len(self.names)}"))

    def from_native(self, size: NativeSize) -> Size:
        if isinstance(size, int):
            return size
        if str(size) not in self._expressions:
            raise Unsupported(f"PyTorch has no name for the size {size}")
        return self._expressions[str(size)]


def _is_arithmetic(size: sympy.Basic) -> bool:
    """Whether a graph can work it out from sizes, which are never negative."""
    if size.is_Symbol:
        return bool(size.is_integer and size.is_nonnegative)
    if size.is_Pow or isinstance(size, FloorDiv):
        return bool(size.args[1].is_Integer and size.args[1] > 0 and _is_arithmetic(size.args[0]))
    return bool(
        size.is_Integer or ((size.is_Add or size.is_Mul) and all(map(_is_arithmetic, size.args)))
    )


CURRENT: ContextVar[Sizes] = ContextVar("tensorkiln.torch.sizes")
