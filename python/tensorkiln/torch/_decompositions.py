"""The operators that PyTorch rewrites in terms of others before the back end sees them."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch.nn import functional

from ._operators import lowering_of

# Beside those that lead to core ATen.
_MORE = """
    _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional
    _native_batch_norm_legit _native_batch_norm_legit_functional _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d adaptive_max_pool2d addmv
    batch_norm_backward diagonal_scatter dist grid_sampler_2d linalg_vector_norm narrow_copy
    native_batch_norm permute_copy special_ndtr unbind_copy upsample_bicubic2d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d view_copy
"""


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    output_weight: Tensor,
    output_bias: Tensor,
    mask: Tensor | None = None,
    needs_weights: bool = True,
    averages_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    """The fused operator of `nn.MultiheadAttention`, to which every mask is one of bools."""
    if query.is_nested:
        return NotImplemented
    query, key, value = (
        functional.linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2)
        for each in zip((query, key, value), weight.chunk(3), bias.chunk(3))
    )
    scores = query @ key.mT * (width // heads) ** -0.5
    if mask is not None:
        is_of_keys = mask_type == 1 and mask.ndim == 2
        scores = scores.masked_fill((mask[:, None, None] if is_of_keys else mask).bool(), -math.inf)
    shares = scores.softmax(-1)
    output = functional.linear(
        (shares @ value).transpose(1, 2).flatten(2), output_weight, output_bias
    )
    if not needs_weights:
        return output, output.new_empty(0)
    return output, shares.mean(1) if averages_weights else shares


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Any:
    """The fused operator of `nn.TransformerEncoderLayer`."""
    if x.is_nested:
        return NotImplemented
    attention, (is_gelu, is_norm_first, epsilon) = rest[:4], rest[4:7]
    first_norm, second_norm, up, down = (rest[at : at + 2] for at in (7, 9, 11, 13))
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        settings: Any = *attention, mask, False, False, mask_type
        return _multi_head_attention(x, x, x, width, heads, *settings)[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if is_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *up)), *down)

    for block, (scale, shift) in (attend, first_norm), (feed_forward, second_norm):
        if is_norm_first:
            x = x + block(functional.layer_norm(x, [width], scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, shift, epsilon)
    return x.contiguous()


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """What has a lowering is kept whole, which traces sooner. So is what draws random numbers,
    which are then those of eager PyTorch."""
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _MORE.split()])
    more[torch.ops.aten._native_multi_head_attention.default] = _multi_head_attention
    more[torch.ops.aten._transformer_encoder_layer_fwd.default] = _encoder_layer
    return {
        operator: rule
        for operator, rule in (_core_aten_decompositions_post_autograd() | more).items()
        if not lowering_of(operator)
        and torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ())
    }
