"""Replaying the nodes of an FX graph on traced values."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .._errors import Unsupported
from ._operators import lowering_of
from ._sizes import SYMBOLIC, plain
from ._value import ELEMENTS, Result, Value


def example(node: Node) -> Any:
    """What the node gave when PyTorch traced it: fake tensors, or symbolic numbers."""
    if node.op == "get_attr" and "val" not in node.meta:
        return operator.attrgetter(str(node.target))(node.graph.owning_module)
    return node.meta.get("val")


def is_number(node: Node) -> bool:
    return isinstance(example(node), (int, float, *SYMBOLIC))


def is_plain_tensor(tensor: Any) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.device.type == "cpu"
        and tensor.layout == torch.strided
        and tensor.dtype in ELEMENTS
        and not (tensor.is_nested or tensor.is_neg())
    )


def result_of(tensor: Any, is_used: bool = True) -> Result:
    if not is_plain_tensor(tensor):
        raise Unsupported("only dense tensors of real numbers on the CPU are compiled")
    shape, strides = list(map(plain, tensor.shape)), list(map(plain, tensor.stride()))
    return Result(tensor.dtype, shape, is_used, strides, plain(tensor.storage_offset()))


def lower(node: Node, value_of: Callable[[Node], Any]) -> Any:
    """The node's value, or a list of them in which those that nothing reads are `None`."""
    args, kwargs = map_arg(
        (node.args, node.kwargs),
        lambda given: plain(example(given)) if is_number(given) else value_of(given),
    )
    if node.target is operator.getitem:
        return args[0][args[1]]
    lowering, expected = lowering_of(node.target), example(node)
    if lowering is None:
        raise Unsupported(f"{node.target} has no lowering")
    if not isinstance(expected, list | tuple):
        result = result_of(expected)
        return lowering(result, *args, **kwargs).conform(result)
    if any(user.target is not operator.getitem for user in node.users):
        raise Unsupported(f"the results of {node.target} are used as a whole")
    used = {user.args[1] for user in node.users}
    results = [None if it is None else result_of(it, at in used) for at, it in enumerate(expected)]
    values: list[Value] = lowering(results, *args, **kwargs)
    return [value.conform(it) if it and it.is_used else None for value, it in zip(values, results)]
