"""Making tensors, and rearranging their elements."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from .._sizes import Size, clamp, position
from .._value import Result, Value, arange, as_value, full
from .table import lowers, require


@lowers("alias clone detach lift_fresh lift_fresh_copy _to_copy prims::convert_element_type")
def same(result: Result, x: Value, *dtype: torch.dtype, **placement: Any) -> Value:
    return x


@lowers("view.default _unsafe_view squeeze unsqueeze")
def reshape(result: Result, x: Value, *how: Any) -> Value:
    return x.reshape(result.shape)


@lowers("as_strided")
def as_strided(result: Result, x: Value, sizes: Any, strides: Any, offset: Size = None) -> Value:
    """Only where it moves no element, as when pooling marks its result as channels last."""

    def places(it: Result) -> list[Any]:
        return [it.offset, *(pair for pair in zip(it.shape, it.strides) if pair[0] != 1)]

    require(x.result and places(x.result) == places(result), "the same elements in the same order")
    return x.reshape(result.shape)


@lowers("view.dtype")
def bitcast(result: Result, x: Value, dtype: torch.dtype) -> Value:
    require(
        dtype.itemsize == x.dtype.itemsize and torch.bool not in (dtype, x.dtype),
        "types of one size",
    )
    return x.bitcast(dtype)


@lowers("expand")
def expand(result: Result, x: Value, sizes: Sequence[Size], implicit: bool = False) -> Value:
    return x.expand(result.shape)


@lowers("copy.default")
def copy(result: Result, target: Value, source: Value, non_blocking: bool = False) -> Value:
    return source.expand(result.shape)


lowers("permute")(lambda result, x, order: x.permute(order))
lowers("transpose.int")(lambda result, x, first, second: x.with_an_axis().transpose(first, second))
lowers("t")(lambda result, x: x.with_an_axis().transpose(0, -1))


@lowers("slice.Tensor")
def slice_of(
    result: Result, x: Value, axis: int = 0, start: Size = None, end: Size = None, step: Size = 1
) -> Value:
    first, count = clamp(position(start or 0, x.shape[axis]), x.shape[axis]), result.shape[axis]
    if step == 1 or count == 0:
        return x.narrow(axis, first, count)
    if isinstance(step, int):
        return (
            x.narrow(axis, first, x.shape[axis] - first)
            .along("step", axis, sizes=[step])
            .narrow(axis, 0, count)
        )
    return x.along("take", axis, arange(count) * step + first)


@lowers("select.int")
def select(result: Result, x: Value, axis: int, index: Size) -> Value:
    return x.narrow(axis, position(index, x.shape[axis]), 1)


@lowers("split.Tensor split_with_sizes")
def split(results: list[Result], x: Value, sizes: Any, axis: int = 0) -> list[Value]:
    counts = [result.shape[axis] for result in results]
    return [x.narrow(axis, start, count) for start, count in zip(accumulate([0, *counts]), counts)]


@lowers("unbind.int")
def unbind(results: list[Result], x: Value, axis: int = 0) -> list[Value]:
    return [x.narrow(axis, at, 1) for at in range(len(results))]


@lowers("diagonal.default")
def diagonal(result: Result, x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    first, second = first % x.rank, second % x.rank
    others = [axis for axis in range(x.rank) if axis not in (first, second)]
    rows, columns = x.shape[first], x.shape[second]
    flat = x.permute([*others, first, second]).reshape([*result.shape[:-1], rows * columns])
    start = offset if offset >= 0 else -offset * columns
    return flat.along("take", -1, arange(result.shape[-1]) * (columns + 1) + start)


@lowers("unfold")
def unfold(result: Result, x: Value, axis: int, size: int, step: int) -> Value:
    require(x.rank, "an axis")
    axis %= x.rank
    windows = x.along("take", axis, arange(result.shape[axis]).unsqueeze(1) * step + arange(size))
    return windows.permute([*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1])


@lowers("flip")
def flip(result: Result, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes:
        x = x.with_an_axis().along("flip", axis)
    return x


@lowers("repeat")
def repeat(result: Result, x: Value, counts: Sequence[Size]) -> Value:
    return x.reshape([1] * (len(counts) - x.rank) + x.shape).shaped("tile", counts)


@lowers("cat.default")
def concatenate(result: Result, parts: Sequence[Value], axis: int = 0) -> Value:
    # An empty vector may be joined to anything.
    kept = [part.to(result.dtype) for part in parts if part.shape != [0]]
    return kept[0].along("concat", axis, *kept[1:]) if kept else full(result.shape, 0, result.dtype)


@lowers("constant_pad_nd")
def pad(result: Result, x: Value, counts: Sequence[Size], fill: Any = 0) -> Value:
    for at in range(len(counts) // 2):
        x = x.pad(-1 - at, counts[2 * at], counts[2 * at + 1], fill)
    return x


@lowers("slice_scatter")
def slice_scatter(
    result: Result,
    x: Value,
    update: Value,
    axis: int = 0,
    start: Size = None,
    end: Size = None,
    step: Size = 1,
) -> Value:
    size, count, update = x.shape[axis], update.shape[axis], update.to(x.dtype)
    first = clamp(position(start or 0, size), size)
    if step != 1:
        return x.along("put", axis, arange(count) * step + first, update)
    return x.narrow(axis, 0, first).along(
        "concat", axis, update, x.narrow(axis, first + count, size - first - count)
    )


@lowers("select_scatter")
def select_scatter(result: Result, x: Value, update: Value, axis: int, index: Size) -> Value:
    axis %= x.rank
    shape = [*x.shape[:axis], 1, *x.shape[axis + 1 :]]
    return slice_scatter(result, x, update.reshape(shape), axis, position(index, x.shape[axis]))


def _filled(names: str, fill_of: Any) -> None:
    lowers(names)(
        lambda result, *given, **placement: full(result.shape, fill_of(*given), result.dtype)
    )


_filled(
    "zeros zeros_like new_zeros empty empty_like new_empty new_empty_strided empty_permuted empty_strided",
    lambda *given: 0,
)
_filled("ones ones_like new_ones", lambda *given: 1)
_filled("full.default full_like new_full scalar_tensor fill", lambda *given: given[-1])


@lowers("arange")
def steps(result: Result, *limits: Any, **placement: Any) -> Value:
    start, step = (limits[0] if len(limits) > 1 else 0), (limits[2] if len(limits) > 2 else 1)
    dtype = torch.float64 if result.dtype.is_floating_point else torch.int64
    positions = arange(result.shape[0]).to(dtype)
    return positions if (start, step) == (0, 1) else positions * step + start


@lowers("prims::iota")
def iota(result: Result, count: Size, *, start: Size, step: Size, **placement: Any) -> Value:
    return arange(count) * step + as_value(start, torch.int64)


@lowers("prims::broadcast_in_dim")
def broadcast_in_dim(result: Result, x: Value, shape: Sequence[Size], axes: Sequence[int]) -> Value:
    sizes = dict(zip(axes, x.shape))
    return x.reshape(sizes.get(axis, 1) for axis in range(len(shape))).expand(result.shape)
