"""The table of lowerings."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..._errors import Unsupported

Lowering = Callable[..., Any]
Given = TypeVar("Given", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}


def lowers(names: str) -> Callable[[Given], Given]:
    """Registers a lowering.

    A name such as `max.dim` is one overload, and one such as `add` is all.
    """

    def register(lowering: Given) -> Given:
        LOWERINGS.update(dict.fromkeys(names.split(), lowering))
        return lowering

    return register


def lowering_of(target: Any) -> Lowering | None:
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    name = (
        target.__name__ if target.namespace == "aten" else f"{target.namespace}::{target.__name__}"
    )
    return LOWERINGS.get(name) or LOWERINGS.get(name.partition(".")[0])


def is_view(target: Any) -> bool:
    return getattr(target, "is_view", False) or target is torch.ops.aten._unsafe_view.default


def require(condition: Any, what: str) -> None:
    if not condition:
        raise Unsupported(f"this lowering needs {what}")
