"""Reading and writing at positions that other tensors give."""

import math
import re
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from .._sizes import Size
from .._value import Result, Value, as_value, full
from .table import lowers, require

_OUT_OF_RANGE = 2**62


def explain_index_error(message: str) -> str:
    """A call's error without its place in Rust, and with the index as the user gave it."""
    found = re.search(r"it is (-?\d+), and the axis has size (\d+)", message)
    index = int(found[1]) if found else _OUT_OF_RANGE
    if not found or index == _OUT_OF_RANGE:
        return "an index is out of range"
    index += _OUT_OF_RANGE if index < -_OUT_OF_RANGE else 0
    return f"the index {index} is out of range for an axis of size {found[2]}"


def _from_the_start(index: Value) -> Value:
    """For the operators to which a negative index is an error. It is moved as far out of range."""
    index = index.to(torch.int64)
    return (index < 0).select(index - _OUT_OF_RANGE, index)


@lowers("embedding")
def embedding(result: Result, table: Value, index: Value, *for_gradients: Any) -> Value:
    return table.along("take", 0, _from_the_start(index))


@lowers("embedding_dense_backward")
def embedding_backward(
    result: Result, slope: Value, index: Value, rows: Size, padding: Size, by_count: bool
) -> Value:
    require(not by_count, "gradients that are not scaled by frequency")
    slope = index.eq(padding).unsqueeze(-1).select(0, slope.widen())
    return full(result.shape, 0, slope.dtype).along("put_add", 0, index, slope)


@lowers("index_select.default")
def index_select(result: Result, x: Value, axis: int, index: Value) -> Value:
    return x.with_an_axis().along("take", axis, _from_the_start(index.with_an_axis()))


def _cropped(x: Value, shape: Sequence[Size], but: int | None = None) -> Value:
    for axis, size in enumerate(shape):
        x = x if axis == but else x.narrow(axis, 0, size)
    return x


@lowers("gather.default")
def gather(result: Result, x: Value, axis: int, index: Value, sparse_grad: bool = False) -> Value:
    if 0 in result.shape:
        return full(result.shape, 0, result.dtype)
    x, index = x.with_an_axis(), index.with_an_axis()
    return _cropped(x, index.shape, axis % x.rank).along("gather", axis, _from_the_start(index))


def _scatter(name: str, x: Value, axis: int, index: Value, update: Any) -> Value:
    if 0 in index.shape:
        return x
    index = index.with_an_axis()
    update = _cropped(update.with_an_axis(), index.shape) if isinstance(update, Value) else update
    return x.with_an_axis().along(name, axis, _from_the_start(index), as_value(update, x.dtype))


lowers("scatter.src scatter.value")(lambda result, *given: _scatter("scatter", *given))
lowers("scatter_add.default")(lambda result, x, *given: _scatter("scatter_add", x.widen(), *given))


@lowers("scatter_reduce.two")
def scatter_reduce(
    result: Result,
    x: Value,
    axis: int,
    index: Value,
    update: Value,
    how: str,
    include_self: bool = True,
) -> Value:
    require(
        how == "sum" or (how == "mean" and x.dtype.is_floating_point), "a sum, or a mean of floats"
    )
    start = x.widen() if include_self else _scatter("scatter", x.widen(), axis, index, 0)
    total = _scatter("scatter_add", start, axis, index, update)
    if how == "sum":
        return total
    counts = _scatter("scatter_add", full(x.shape, int(include_self), total.dtype), axis, index, 1)
    return total / counts.maximum(1)


class _Indexed:
    """NumPy's advanced indexing as `take`: the indexed axes are made one, with one index for it."""

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        require(
            given and all(it.dtype in (torch.int32, torch.int64) for it in given.values()),
            "integer indices",
        )
        axes, others = list(given), [axis for axis in range(x.rank) if axis not in given]
        self.axis = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        self._order = [*others[: self.axis], *axes, *others[self.axis :]]
        self._shape = [x.shape[axis] for axis in self._order]
        self.flat, self.index = x, given[axes[0]]
        if len(axes) > 1:
            sizes, end = [x.shape[axis] for axis in axes], self.axis + len(axes)
            self.flat = x.permute(self._order).reshape(
                [*self._shape[: self.axis], math.prod(sizes), *self._shape[end:]]
            )
            wide = [index.to(torch.int64) for index in given.values()]
            places = [(index < 0).select(index + size, index) for index, size in zip(wide, sizes)]
            is_inside = reduce(
                Value.__and__, ((at >= 0) & (at < size) for at, size in zip(places, sizes))
            )
            offset = places[0]
            for at, size in zip(places[1:], sizes[1:]):
                offset = offset * size + at
            self.index = is_inside.select(offset, _OUT_OF_RANGE)

    def unflatten(self, flat: Value) -> Value:
        return flat.reshape(self._shape).permute(map(self._order.index, range(len(self._order))))


@lowers("index.Tensor _unsafe_index")
def index_of(result: Result, x: Value, indices: Sequence[Value | None]) -> Value:
    indexed = _Indexed(x, indices)
    return indexed.flat.along("take", indexed.axis, indexed.index)


@lowers("index_put _unsafe_index_put")
def index_put(
    result: Result,
    x: Value,
    indices: Sequence[Value | None],
    update: Value,
    accumulate: bool = False,
) -> Value:
    mask = indices[-1] if all(index is None for index in indices[:-1]) else None
    if mask is not None and mask.dtype == torch.bool and math.prod(update.shape) == 1:
        mask = mask.reshape([*mask.shape, *[1] * (x.rank - mask.rank - len(indices) + 1)])
        fill = update.reshape([])
        return mask.select(x.widen() + fill if accumulate else fill.to(x.dtype), x)
    indexed = _Indexed(x, indices)
    flat = indexed.flat.widen() if accumulate else indexed.flat
    while update.rank > flat.rank - 1 + indexed.index.rank:
        update = update.along("squeeze", 0)
    written = flat.along(
        "put_add" if accumulate else "put", indexed.axis, indexed.index, update.to(flat.dtype)
    )
    return indexed.unflatten(written)
