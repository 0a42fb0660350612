"""Parameters and buffers as constants, which the compiler folds and packs once.

PyTorch does not count a write through `.data`, NumPy or shared memory. So each call hashes the
weights that it has frozen, and a weight is frozen only if packing it would cost more than that.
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
# A product with no more rows reads its other side where it lies.
_FEW_ROWS = 4
_LOOKUPS = aten.embedding.default, aten.index.Tensor, aten.index_select.default, aten.gather.default


def is_worth_freezing(weight: Node) -> bool:
    return not symbols_of(example(weight).shape) and _gains(
        weight, math.prod(map(int, example(weight).shape))
    )


def _gains(node: Node, elements: int) -> bool:
    """Whether a reader of `node`, which is a weight of so many `elements` or a view of it, gains."""
    for user in node.users:
        given = example(user)
        if is_view(user.target):
            # A slice of a table, such as a cache of positions, is less work to read than the table to hash.
            is_whole = isinstance(given, torch.Tensor) and not symbols_of(given.shape)
            if (
                is_whole
                and 8 * math.prod(map(int, given.shape)) >= elements
                and _gains(user, elements)
            ):
                return True
        elif user.target in (aten.mm.default, aten.addmm.default):
            if symbols_of(given.shape[:1]) or int(given.shape[0]) > _FEW_ROWS or elements < 1 << 15:
                return True
        elif user.target not in _LOOKUPS:
            return True
    return False


class Weights:
    """The inputs that a program has as constants, by their positions."""

    def __init__(self, positions: list[int], tensors: Sequence[torch.Tensor], threads: int) -> None:
        self.positions, self._threads = positions, threads
        self._bytes = [tensors[at].nbytes for at in positions]
        self._hashes = self._hash([tensor.const_data_ptr() for tensor in tensors])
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
            hashes = self._hash([tensor.const_data_ptr() for tensor in tensors])
            positions = [at for at, old, new in zip(positions, self._hashes, hashes) if old == new]
        weights = Weights(positions, tensors, self._threads)
        weights._calls = 0
        return weights
