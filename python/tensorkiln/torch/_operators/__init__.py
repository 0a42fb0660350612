"""ATen's operators in terms of traced values. Each file is a family.

A lowering takes the `Result` that PyTorch expects, or a list of them, and then the operator's own
arguments. Its value is cast to that type, and gains or loses axes of size 1 to fit that shape. It
raises `Unsupported` to leave a node to PyTorch.
"""

from . import indexing, layers, pointwise, reductions, views, windows
from .table import is_view, lowering_of

__all__ = [
    "indexing",
    "is_view",
    "layers",
    "lowering_of",
    "pointwise",
    "reductions",
    "views",
    "windows",
]
