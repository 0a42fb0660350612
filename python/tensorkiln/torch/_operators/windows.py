"""Convolution and pooling."""

import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from .._sizes import Size, floor_divide, plain
from .._value import Result, Value, arange, as_value, full, gradient
from .reductions import mean_of
from .table import lowers, require

Setting = Sequence[int] | int


def _each(setting: Setting, count: int) -> list[int]:
    listed = list(setting) if isinstance(setting, Sequence) else [setting]
    require(all(isinstance(number, int) and number >= 0 for number in listed), "a fixed window")
    return listed * count if len(listed) == 1 else listed


def _convolve(x: Value, weight: Value, *settings: Any) -> Value:
    stride, padding, dilation, is_transposed, extra, groups = settings
    count = weight.rank - 2
    require(x.dtype.is_floating_point and isinstance(groups, int), "floats, in fixed groups")
    stride, padding, dilation, extra = (
        _each(it, count) for it in (stride, padding, dilation, extra)
    )
    x, filters = x.widen(), weight.widen().native
    if not is_transposed or not any(extra):
        name = "conv_transpose" if is_transposed else "conv"
        return Value(x.native.slide(name, filters, [], (stride, padding, dilation, groups)))
    y = Value(x.native.slide("conv_transpose", filters, [], (stride, [0], dilation, groups)))
    for axis in range(count):
        y = y.pad(2 + axis, -padding[axis], extra[axis] - padding[axis])
    return y


@lowers("convolution")
def convolution(
    result: Result, x: Value, weight: Value, bias: Value | None, *settings: Any
) -> Value:
    require(0 not in x.shape + weight.shape, "elements")
    y = _convolve(x, weight, *settings)
    return y if bias is None else y + bias.reshape([*bias.shape, *[1] * (x.rank - 2)])


@lowers("convolution_backward")
def convolution_backward(
    results: list[Result | None],
    slope: Value,
    x: Value,
    weight: Value,
    bias_shape: Any,
    *settings: Any,
) -> list[Value | None]:
    require(0 not in x.shape + weight.shape, "elements")
    *window, wanted = settings
    return [
        gradient(lambda it: _convolve(it, weight, *window), x, slope) if wanted[0] else None,
        gradient(lambda it: _convolve(x, it, *window), weight, slope) if wanted[1] else None,
        slope.widen().over("sum", [0, *range(2, slope.rank)]) if wanted[2] else None,
    ]


class _Pool:
    """A window over the last `count` axes, which PyTorch has found to give `pooled`."""

    def __init__(
        self,
        count: int,
        shape: Sequence[Size],
        pooled: Sequence[Size],
        taps: Setting,
        stride: Setting = (),
        padding: Setting = 0,
        dilation: Setting = 1,
    ) -> None:
        self.axes, self.sizes, self.pooled = range(-count, 0), shape[-count:], pooled[-count:]
        self.taps, self.stride = _each(taps, count), _each(stride or taps, count)
        self.padding, self.dilation = _each(padding, count), _each(dilation, count)

    def slide(self, name: str, x: Value, padding: Sequence[int]) -> Value:
        return Value(
            x.native.slide(name, None, self.taps, (self.stride, padding, self.dilation, 1))
        )

    def padded(self, x: Value, fill: Any) -> Value:
        """`x` with its padding, and with room for a last window that hangs over that."""
        for axis in self.axes:
            reach = (
                (self.pooled[axis] - 1) * self.stride[axis]
                + (self.taps[axis] - 1) * self.dilation[axis]
                + 1
            )
            after = plain(sympy.Max(0, reach - self.sizes[axis] - self.padding[axis]))
            x = x.pad(axis, self.padding[axis], after, fill)
        return x

    def starts(self, axis: int) -> Value:
        return arange(self.pooled[axis]) * self.stride[axis] - self.padding[axis]


def _peak_positions(pool: _Pool, x: Value, peaks: Value) -> Value:
    """The flat position of the first element of each window that is its peak."""
    count, offset, is_inside = len(pool.axes), as_value(0, torch.int64), as_value(True, torch.bool)
    for axis in pool.axes:
        # Each axis becomes two: the windows, and their taps.
        places = pool.starts(axis).unsqueeze(1) + arange(pool.taps[axis]) * pool.dilation[axis]
        x = x.along("take", axis, places.maximum(0).minimum(pool.sizes[axis] - 1))
        peaks = peaks.unsqueeze(axis)
        places = places.reshape([pool.pooled[axis], pool.taps[axis], *[1] * (-2 - 2 * axis)])
        offset = offset * pool.sizes[axis] + places
        is_inside = is_inside & (places >= 0) & (places < pool.sizes[axis])
    is_peak = is_inside & (x.eq(peaks) | x.ne(x))
    return is_peak.select(offset, math.prod(pool.sizes) - 1).over("min", range(-1, -2 * count, -2))


def _max_pool(count: int) -> None:
    @lowers(f"max_pool{count}d_with_indices")
    def forward(results: list[Result], x: Value, *settings: Any) -> tuple[Value, Value | None]:
        pool, is_ceiling = _Pool(count, x.shape, results[0].shape, *settings[:4]), any(settings[4:])
        x = x.widen()
        lowest = -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
        peaks = pool.slide(
            "max_pool", *((pool.padded(x, lowest), [0]) if is_ceiling else (x, pool.padding))
        )
        peaks = peaks.conform(Result(x.dtype, results[0].shape))
        return peaks, _peak_positions(pool, x, peaks) if results[1].is_used else None

    @lowers(f"max_pool{count}d_with_indices_backward adaptive_max_pool{count}d_backward")
    def backward(result: Result, slope: Value, x: Value, *settings: Any) -> Value:
        def flat(shape: list[Size]) -> list[Size]:
            return [*shape[:-count], math.prod(shape[-count:])]

        positions, updates = (
            settings[-1].reshape(flat(slope.shape)),
            slope.reshape(flat(slope.shape)).widen(),
        )
        return full(flat(x.shape), 0, updates.dtype).along("scatter_add", -1, positions, updates)


def _average(
    count: int,
    x: Value,
    pooled: Sequence[Size],
    taps: Setting,
    stride: Setting = (),
    padding: Setting = 0,
    is_ceiling: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    require(x.dtype.is_floating_point, "floats")
    pool = _Pool(count, x.shape, pooled, taps, stride, padding)
    if not is_ceiling and divisor is None and not (counts_padding and any(pool.padding)):
        return pool.slide("avg_pool", x.widen(), pool.padding)
    means = pool.slide("avg_pool", pool.padded(x.widen(), 0), [0])
    if divisor is not None:
        return means * (math.prod(pool.taps) / divisor)
    counts = as_value(1, torch.int64)
    for axis in pool.axes:
        margin, starts = pool.padding[axis] if counts_padding else 0, pool.starts(axis)
        ends = (starts + pool.taps[axis]).minimum(pool.sizes[axis] + margin)
        counts = counts.unsqueeze(-1) * (ends - starts.maximum(-margin))
    return means * (math.prod(pool.taps) / counts.to(means.dtype))


def _adaptive_average(count: int, x: Value, pooled: Sequence[Size]) -> Value:
    """One axis after the other. Windows that differ in length are masked."""
    require(0 not in [*x.shape, *pooled], "elements")
    for axis in range(x.rank - count, x.rank):
        size, parts = x.shape[axis], pooled[axis]
        require(isinstance(parts, int), "a fixed number of windows")
        shape = [*x.shape[:axis], parts, *x.shape[axis + 1 :]]
        if parts == 1 or (isinstance(size, int) and size % parts == 0):
            x = mean_of(
                x.reshape(
                    [*shape[: axis + 1], size if parts == 1 else size // parts, *shape[axis + 1 :]]
                ),
                [axis + 1],
            )
        else:
            number = arange(parts).unsqueeze(1)
            starts, ends = number * size / parts, ((number + 1) * size + (parts - 1)) / parts
            longest = floor_divide(size, parts) + 2
            places, ones = starts + arange(longest), [1] * (x.rank - axis - 1)
            windows = x.widen().along("take", axis, places.minimum(size - 1))
            inside = (places < ends).reshape([parts, longest, *ones]).select(windows, 0)
            x = inside.over("sum", [axis + 1]) / (ends - starts).reshape([parts, 1, *ones])
        x = x.reshape(shape)
    return x


def _averages(count: int) -> None:
    @lowers(f"avg_pool{count}d")
    def forward(result: Result, x: Value, *settings: Any) -> Value:
        return _average(count, x, result.shape, *settings)

    @lowers(f"avg_pool{count}d_backward")
    def backward(result: Result, slope: Value, x: Value, *settings: Any) -> Value:
        return gradient(lambda it: _average(count, it, slope.shape, *settings), x, slope)

    @lowers(f"_adaptive_avg_pool{count}d")
    def adaptive(result: Result, x: Value, sizes: Any) -> Value:
        return _adaptive_average(count, x, result.shape)

    @lowers(f"_adaptive_avg_pool{count}d_backward")
    def adaptive_backward(result: Result, slope: Value, x: Value) -> Value:
        return gradient(lambda it: _adaptive_average(count, it, slope.shape), x, slope)


for _count in 2, 3:
    _max_pool(_count)
    _averages(_count)
