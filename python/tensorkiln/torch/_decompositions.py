"""The operators that PyTorch rewrites in terms of others before the back end sees them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from ._operators import lowering_of

# Beside those that lead to core ATen.
_MORE = """
    _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional
    _native_batch_norm_legit _native_batch_norm_legit_functional _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d adaptive_max_pool2d addmv batch_norm_backward
    diagonal_scatter dist grid_sampler_2d linalg_vector_norm narrow_copy native_batch_norm permute_copy
    special_ndtr unbind_copy upsample_bicubic2d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d view_copy
"""


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """What has a lowering is kept whole, which traces sooner. So is what draws random numbers, which
    are then those of eager PyTorch."""
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _MORE.split()])
    return {
        operator: rule
        for operator, rule in (_core_aten_decompositions_post_autograd() | more).items()
        if not lowering_of(operator)
        and torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ())
    }
