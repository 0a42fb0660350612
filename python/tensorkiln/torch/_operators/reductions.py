"""Reductions, scans and sorting."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._sizes import Size
from .._value import Result, Value, as_value, widened
from .table import lowers

Axes = Sequence[int] | int | None


def _axes(x: Value, axes: Axes) -> list[int]:
    """No axes stand for all of them."""
    listed = [axes] if isinstance(axes, int) else list(axes or range(x.rank))
    return listed if x.rank else []


def _count(x: Value, axes: Sequence[int]) -> Size:
    return math.prod(x.shape[axis] for axis in axes)


def mean_of(x: Value, axes: Sequence[int]) -> Value:
    return x.widen().over("sum", axes) / _count(x, axes)


def _reduction(names: str, reduction: str) -> None:
    @lowers(names)
    def lowering(
        result: Result, x: Value, axes: Axes = None, keep: bool = False, dtype: Any = None
    ) -> Value:
        return x.to(result.dtype).widen().over(reduction, _axes(x, axes))


_reduction("sum prims::sum", "sum")
_reduction("prod", "prod")
_reduction("amax max.default", "max")
_reduction("amin min.default", "min")


def _of_truths(name: str, reduction: str) -> None:
    @lowers(name)
    def lowering(result: Result, x: Value, axes: Axes = None, keep: bool = False) -> Value:
        # Here alone, an empty list stands for no axis.
        return x.to(torch.bool).over(reduction, [] if axes == [] else _axes(x, axes))


_of_truths("any", "max")
_of_truths("all", "min")


@lowers("mean")
def mean(
    result: Result, x: Value, axes: Axes = None, keep: bool = False, dtype: Any = None
) -> Value:
    return mean_of(x.to(widened(result.dtype)), _axes(x, axes))


@lowers("var_mean.correction")
def variance_and_mean(
    results: Any, x: Value, axes: Axes = None, correction: Any = None, keepdim: bool = False
) -> tuple[Value, Value]:
    axes = _axes(x, axes)
    middle = mean_of(x, axes)
    centred = x.widen() - middle
    freedom = as_value(_count(x, axes), middle.dtype) - (1 if correction is None else correction)
    return (centred * centred).over("sum", axes) / freedom.maximum(0), middle


@lowers("var.correction prims::var")
def variance(result: Result, *given: Any, **named: Any) -> Value:
    return variance_and_mean(None, *given, **named)[0]


def _extreme(name: str) -> None:
    @lowers(f"arg{name}")
    def position(result: Any, x: Value, axis: int | None = None, keep: bool = False) -> Value:
        if axis is None:
            x, axis = x.reshape([math.prod(x.shape)]), 0
        return x.with_an_axis().widen().along(f"arg{name}", axis)

    @lowers(f"{name}.dim")
    def value_and_position(
        results: Any, x: Value, axis: int, keep: bool = False
    ) -> tuple[Value, Value]:
        return x.widen().over(name, _axes(x, axis)), position(None, x, axis)


_extreme("max")
_extreme("min")


def _scan(name: str) -> None:
    @lowers(f"{name}.default")
    def lowering(result: Result, x: Value, axis: int, dtype: Any = None) -> Value:
        return x.with_an_axis().to(result.dtype).widen().along(name, axis)


_scan("cumsum")
_scan("cumprod")


@lowers("sort.default sort.stable")
def sort(
    results: Any, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Value, Value]:
    x = x.with_an_axis()
    keys = x.widen()
    order = (
        keys.along("top_k", dim, sizes=[x.shape[dim]]) if descending else keys.along("argsort", dim)
    )
    return x.along("gather", dim, order), order


@lowers("topk")
def top_k(
    results: Any,
    x: Value,
    count: Size,
    axis: int = -1,
    largest: bool = True,
    is_sorted: bool = True,
) -> tuple[Value, Value]:
    x = x.with_an_axis()
    keys = x.widen()
    order = (
        keys.along("top_k", axis, sizes=[count])
        if largest
        else keys.along("argsort", axis).narrow(axis, 0, count)
    )
    return x.along("gather", axis, order), order
