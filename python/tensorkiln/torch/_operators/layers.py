"""Products, softmax, norms and attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._sizes import Size, floor_divide
from .._value import Result, Value, arange, as_value, full
from .reductions import mean_of
from .table import lowers, require

lowers("mm.default bmm.default")(lambda result, a, b: a.widen() @ b)


@lowers("addmm.default baddbmm.default")
def add_product(
    result: Result, bias: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1
) -> Value:
    product = a.widen() @ b
    product = product if alpha == 1 else product * alpha
    # With no weight, not even a NaN of the bias counts.
    return product if beta == 0 else product + (bias if beta == 1 else bias.widen() * beta)


lowers("_softmax")(
    lambda result, x, axis, to_float: x.with_an_axis().widen().along("softmax", axis)
)
lowers("_log_softmax")(
    lambda result, x, axis, to_float: x.with_an_axis().widen().along("log_softmax", axis)
)


def _masked_softmax(x: Value, axis: int) -> tuple[Value, Value]:
    """The softmax and the logarithm of its divisor. Both are 0 for a row that is masked whole."""
    peak = x.over("max", [axis])
    peak = peak.eq(-math.inf).select(0, peak)
    weights = (x - peak).apply("exp")
    total = weights.over("sum", [axis]).maximum(1)
    return weights * (1 / total), peak + total.apply("log")


@lowers("_safe_softmax")
def safe_softmax(result: Result, x: Value, axis: int, dtype: Any = None) -> Value:
    return _masked_softmax(x.with_an_axis().to(result.dtype).widen(), axis)[0]


def _affine(x: Value, scale: Value | None, shift: Value | None, shape: Sequence[Size]) -> Value:
    x = x if scale is None else x * scale.reshape(shape)
    return x if shift is None else x + shift.reshape(shape)


def _standardize(x: Value, axes: Sequence[int], epsilon: Any) -> tuple[Value, Value, Value]:
    """`x` with mean 0 and variance 1, its mean, and the reciprocal of its standard deviation."""
    mean = mean_of(x, axes)
    centred = x.widen() - mean
    factor = 1 / ((centred * centred).over("mean", axes) + epsilon).apply("sqrt")
    return centred * factor, mean, factor


@lowers("native_layer_norm")
def layer_norm(
    results: Any,
    x: Value,
    shape: Sequence[Size],
    scale: Value | None,
    shift: Value | None,
    epsilon: Any,
) -> tuple[Value, ...]:
    require(0 not in shape, "elements")
    y, mean, factor = _standardize(x, range(-len(shape), 0), epsilon)
    return _affine(y, scale, shift, shape), mean, factor


@lowers("native_group_norm")
def group_norm(
    results: Any,
    x: Value,
    scale: Value | None,
    shift: Value | None,
    batch: Size,
    channels: Size,
    pixels: Size,
    groups: int,
    epsilon: Any,
) -> tuple[Value, ...]:
    require(0 not in x.shape, "elements")
    grouped = x.reshape([batch, groups, floor_divide(channels, groups), *x.shape[2:]])
    y, mean, factor = _standardize(grouped, range(2, x.rank + 1), epsilon)
    return _affine(y.reshape(x.shape), scale, shift, [channels, *[1] * (x.rank - 2)]), mean, factor


@lowers("_native_batch_norm_legit_no_training")
def batch_norm(
    results: list[Result],
    x: Value,
    scale: Value | None,
    shift: Value | None,
    mean: Value,
    variance: Value,
    momentum: Any,
    epsilon: Any,
) -> tuple[Value, ...]:
    x, shape = x.widen(), [x.shape[1], *[1] * (x.rank - 2)]
    factor = 1 / (variance.to(x.dtype) + epsilon).apply("sqrt")
    factor = factor if scale is None else factor * scale
    offset = as_value(0 if shift is None else shift, x.dtype) - factor * mean
    return _affine(x, factor, offset, shape), *(full(it.shape, 0, it.dtype) for it in results[1:])


class _Attention:
    """Its tensors are `[batch, key heads, queries of each, rows, columns]`, so that heads
    may share keys."""

    def __init__(
        self, query: Value, key: Value, is_causal: bool, mask: Value | None, scale: Any
    ) -> None:
        require(query.rank == 4 and 0 not in query.shape + key.shape, "four axes, with elements")
        self._heads = [key.shape[1], floor_divide(query.shape[1], key.shape[1])]
        self.query, self.key = self.of_queries(query), self.of_keys(key)
        if scale is None:
            scale = 1 / as_value(query.shape[-1], torch.float64).apply("sqrt")
        self.scale = as_value(scale, self.query.dtype)
        self.scores = (self.query @ self.key.transpose(-1, -2)) * self.scale
        if mask is not None:
            mask = mask.reshape([1] * (4 - mask.rank) + mask.shape)
            mask = mask.unsqueeze(1) if mask.shape[1] == 1 else self.of_queries(mask)
            self.scores = self.scores + mask
        if is_causal:
            is_seen = arange(key.shape[2]) <= arange(query.shape[2]).unsqueeze(1)
            self.scores = is_seen.select(self.scores, -math.inf)

    def of_queries(self, x: Value) -> Value:
        return x.reshape([x.shape[0], *self._heads, *x.shape[2:]]).widen()

    def of_keys(self, x: Value) -> Value:
        return x.widen().unsqueeze(2)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    results: list[Result],
    query: Value,
    key: Value,
    value: Value,
    dropout: float = 0.0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: Any = None,
) -> tuple[Value, Value]:
    require(dropout == 0, "no dropout")
    parts = _Attention(query, key, is_causal, attn_mask, scale)
    weights, log_total = _masked_softmax(parts.scores, -1)
    return weights @ parts.of_keys(value), log_total


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    results: list[Result],
    slope: Value,
    query: Value,
    key: Value,
    value: Value,
    output: Value,
    log_total: Value,
    dropout: float,
    is_causal: bool,
    attn_mask: Value | None = None,
    scale: Any = None,
) -> tuple[Value, Value, Value]:
    require(dropout == 0, "no dropout")
    parts = _Attention(query, key, is_causal, attn_mask, scale)
    weights = (parts.scores - parts.of_queries(log_total).unsqueeze(-1)).apply("exp")
    slope = parts.of_queries(slope)
    shared = (slope * parts.of_queries(output)).over("sum", [-1])
    of_scores = weights * (slope @ parts.of_keys(value).transpose(-1, -2) - shared) * parts.scale
    of_keys, of_values = (
        of_scores.transpose(-1, -2) @ parts.query,
        weights.transpose(-1, -2) @ slope,
    )
    return of_scores @ parts.key, of_keys.over("sum", [2]), of_values.over("sum", [2])
