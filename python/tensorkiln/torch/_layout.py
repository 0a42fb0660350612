"""How a PyTorch tensor lies in memory.

Native code takes row-major tensors, in any order of axes.
"""

from collections.abc import Mapping
from typing import Any

import sympy
import torch

from ._lowering import result_of
from ._sizes import evaluate
from ._value import Value


class Layout:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.result = result_of(tensor)
        self.strides = self.result.strides
        order = self._dense_order()
        self.is_dense = order is not None
        # The axes from the outermost in memory, or as they are if there are gaps or overlaps.
        self.order = order or list(range(tensor.ndim))
        self.is_permuted = self.order != sorted(self.order)
        self.stored_shape = [self.result.shape[axis] for axis in self.order]

    def _dense_order(self) -> list[int] | None:
        shape, strides = self.result.shape, self.strides
        if 0 in shape:
            return list(range(len(shape)))
        long = [axis for axis, size in enumerate(shape) if size != 1]
        left, inward, stride = list(long), list[int](), 1
        while left:
            axis = next((axis for axis in reversed(left) if _equal(strides[axis], stride)), None)
            if axis is None:
                return None
            left.remove(axis)
            inward.insert(0, axis)
            stride *= shape[axis]
        # An axis of size 1 may lie anywhere, so it stays where it is.
        moved = dict(zip(long, inward))
        return [moved.get(axis, axis) for axis in range(len(shape))]

    def from_stored(self, value: Value) -> Value:
        if self.is_permuted:
            value = value.permute(map(self.order.index, range(len(self.order))))
        return value.conform(self.result)

    def to_stored(self, value: Value) -> Value:
        return value.permute(self.order) if self.is_permuted else value

    def allocation(self, values: Mapping[sympy.Symbol, Any]) -> tuple[Any, ...]:
        """The shape, strides and type of a tensor that native code can write."""
        shape = [evaluate(size, values) for size in self.result.shape]
        strides = [evaluate(stride, values) for stride in self.strides]
        stride = 1
        for axis in reversed(self.order):
            if shape[axis] > 1:
                strides[axis] = stride
            stride *= max(shape[axis], 1)
        return tuple(shape), tuple(strides), self.result.dtype


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    # PyTorch writes a stride as a product of `Max(1, size)`, which matters only to an empty tensor.
    difference = sympy.sympify(a - b).replace(
        lambda part: type(part).__name__ == "Max" and len(part.args) == 2 and part.args[0] == 1,
        lambda part: part.args[1],
    )
    return bool(sympy.expand(difference) == 0)
