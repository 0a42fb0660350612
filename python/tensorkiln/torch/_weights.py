"""Parameters and buffers as constants, which the compiler folds and packs once.

PyTorch does not count a write through `.data`, NumPy or shared memory. So each call hashes the
weights that it has frozen.
"""

import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from .. import _native
from ._lowering import example
from ._operators import is_view
from ._sizes import symbols_of

aten = torch.ops.aten

# A weight that lasts so many calls has repaid its compilation, and is frozen again when it changes.
_CALLS_THAT_REPAY = 100
# A smaller weight, such as a norm's, is folded into its neighbours.
_SMALL_ELEMENTS = 1 << 15


def is_worth_freezing(weight: Node) -> bool:
    """Hashing a large matrix takes as long as packing it in each call, and copies would triple its
    memory. A filter gains, since it is transformed too."""
    shape = example(weight).shape
    if symbols_of(shape):
        return False
    return math.prod(map(int, shape)) < _SMALL_ELEMENTS or _is_filter(weight)


def _is_filter(node: Node) -> bool:
    for user in node.users:
        if user.target is aten.convolution.default and user.args[1] is node:
            return True
        if (is_view(user.target) or user.target is aten._to_copy.default) and _is_filter(user):
            return True
    return False


class Weights:
    """The inputs that a program has as constants, by their positions."""

    def __init__(self, positions: list[int], tensors: Sequence[torch.Tensor], threads: int) -> None:
        self.positions, self._threads = positions, threads
        self._bytes = [tensors[at].nbytes for at in positions]
        self._hashes = self._hash([tensor.data_ptr() for tensor in tensors])
        # The first change is free, since it is often the loading of a checkpoint.
        self._calls = _CALLS_THAT_REPAY

    def _hash(self, addresses: list[int]) -> list[int]:
        return _native.fingerprints(
            [addresses[at] for at in self.positions], self._bytes, self._threads
        )

    def have_changed(self, addresses: list[int]) -> bool:
        self._calls += 1
        return bool(self.positions) and self._hash(addresses) != self._hashes

    def renewed(self, tensors: Sequence[torch.Tensor]) -> "Weights":
        """The weights to freeze now. Those that keep changing become inputs."""
        positions = self.positions
        if self._calls < _CALLS_THAT_REPAY:
            hashes = self._hash([tensor.data_ptr() for tensor in tensors])
            positions = [at for at, old, new in zip(positions, self._hashes, hashes) if old == new]
        weights = Weights(positions, tensors, self._threads)
        weights._calls = 0
        return weights
