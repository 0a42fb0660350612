"""Cutting a graph into segments of native code, and nodes that PyTorch runs.

A view belongs to no segment. Each segment that reads it builds it again from its base, and so does
PyTorch. So what leaves a segment is never a view, and results alias each other as in eager PyTorch.
"""

import operator
import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NoReturn

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from .. import _native
from .._errors import Error
from .._options import CompileOptions
from ._lowering import example, is_number, is_plain_tensor, lower, result_of
from ._operators import is_view, lowering_of
from ._segment import Segment
from ._sizes import CURRENT, Sizes, evaluate, plain, symbols_of
from ._value import full

aten = torch.ops.aten

# These do no work on elements, so nothing is lost when PyTorch runs them.
_BOOKKEEPING = "_assert", "_local_scalar_dense", "sym_", "_functional_assert", "_functional_sym"


class FallbackWarning(UserWarning):
    """Some operators of a compiled graph run in PyTorch."""


def partition(
    module: GraphModule, weights: set[int], options: CompileOptions
) -> Callable[..., Any]:
    """A callable that does what `module` does.

    `weights` are the positions of inputs that seldom change.
    """
    nodes = [
        node
        for node in module.graph.nodes
        if node.target is not aten._assert_tensor_metadata.default
    ]
    placeholders = [node for node in nodes if node.op == "placeholder"]
    steady = {node for at, node in enumerate(placeholders) if at in weights}
    steady |= {node for node in nodes if node.op == "get_attr"}
    cut = _Partition(nodes)
    if names := sorted({name for node in cut.steps if (name := _name_of_work(node))}):
        message = f"tensorkiln leaves these operators to PyTorch: {', '.join(names)}"
        warnings.warn(message, FallbackWarning, stacklevel=1)
    return GraphModule(module, cut.outer_graph(steady, options)).forward


def _name_of_work(step: Node | list[Node]) -> str | None:
    if not isinstance(step, Node) or not isinstance(step.target, torch._ops.OperatorBase):
        return None
    return None if step.target.__name__.startswith(_BOOKKEEPING) else str(step.target)


def _numbers_of(node: Node) -> list[Any]:
    """The sizes and strides of what a node gives, or the number that it is."""
    given = example(node)
    if is_number(node):
        return [given]
    tensors = filter(is_plain_tensor, given if isinstance(given, list | tuple) else [given])
    return [number for tensor in tensors for number in (*tensor.shape, *tensor.stride())]


def _symbols_around(node: Node) -> set[sympy.Symbol]:
    return symbols_of(
        number for near in (node, *node.all_input_nodes) for number in _numbers_of(near)
    )


class _Tried(Exception):
    """Ends a trace whose graph is not wanted."""


def _can_lower(node: Node) -> bool:
    """Finds out by trying, since that may depend on any argument."""

    def stand_in(given: Node) -> Any:
        result = result_of(example(given))
        return full(result.shape, 0, result.dtype).conform(result)

    def attempt(inputs: list[_native.Value]) -> NoReturn:
        lower(node, stand_in)
        raise _Tried

    earlier = CURRENT.set(Sizes())
    try:
        if lowering_of(node.target):
            _native.trace([], attempt)
    except _Tried:
        return True
    except Error:
        pass
    finally:
        CURRENT.reset(earlier)
    return False


class _Partition:
    def __init__(self, nodes: list[Node]) -> None:
        # In the order in which they run: the nodes that PyTorch runs, and the segments.
        self.steps: list[Node | list[Node]] = []
        self._segment_of: dict[Node, list[Node]] = {}
        self._views: set[Node] = set()
        # What needs no tensor: the numbers that follow from symbols, and results that are `None`.
        self._derived: set[Node] = set()
        # Where each symbol's value is found: a number, or a tensor with a method and an axis.
        self._sources: dict[sympy.Symbol, tuple[Node, str, int]] = {}
        self._open: list[Node] = []
        for node in nodes:
            self._place(node)

    def _place(self, node: Node) -> None:
        source = node.all_input_nodes[0] if node.target is operator.getitem else None
        is_known = node.op == "call_function" and _symbols_around(node) <= self._sources.keys()
        if source in self._views:
            self._views.add(node)
        elif source in self._segment_of and example(node) is None:
            self._derived.add(node)
        elif source in self._segment_of:
            self._join(node, self._segment_of[source])
        elif is_known and is_number(node) and not node.is_impure():
            self._derived.add(node)
        elif is_known and _can_lower(node):
            if is_view(node.target):
                self._views.add(node)
            else:
                self._join(node, self._open)
        else:
            if any(self._segment_of.get(base) is self._open for base in self._bases(node)):
                self.steps.append(self._open)
                self._open = []
            self.steps.append(node)
            self._note_symbols(node)

    def _join(self, node: Node, segment: list[Node]) -> None:
        segment.append(node)
        self._segment_of[node] = segment

    def _note_symbols(self, node: Node) -> None:
        given = example(node)
        found = [(given, "", 0)] if is_number(node) else []
        if is_plain_tensor(given):
            found += [(size, "size", axis) for axis, size in enumerate(given.shape)]
            found += [(stride, "stride", axis) for axis, stride in enumerate(given.stride())]
        for number, method, axis in found:
            if isinstance(plain(number), sympy.Symbol):
                self._sources.setdefault(plain(number), (node, method, axis))

    def _bases(self, node: Node) -> list[Node]:
        """What `node` reads, with each view replaced by its base."""
        bases = []
        for given in node.all_input_nodes:
            while given in self._views:
                given = given.all_input_nodes[0]
            bases.append(given)
        return bases

    def _with_views(self, segment: list[Node]) -> list[Node]:
        """The segment's nodes, with the views that each reads before it."""
        ordered: dict[Node, None] = {}
        for node in segment:
            for given in node.all_input_nodes:
                chain = []
                while given in self._views and given not in ordered:
                    chain.append(given)
                    given = given.all_input_nodes[0]
                ordered |= dict.fromkeys(reversed(chain))
            ordered[node] = None
        return list(ordered)

    def outer_graph(self, steady: set[Node], options: CompileOptions) -> Graph:
        """The graph that PyTorch runs, in which each segment is one call."""
        graph, copies = Graph(), dict[Node, Any]()
        exported = {
            base
            for step in self.steps
            for node in ([step] if isinstance(step, Node) else step)
            for base in self._bases(node)
            if self._segment_of.get(base) is not step
        }

        def value_of(symbol: sympy.Symbol) -> Node:
            node, method, axis = self._sources[symbol]
            return graph.call_method(method, (copies[node], axis)) if method else copies[node]

        def copy_of(node: Node) -> Any:
            if node in self._derived and node not in copies:
                number = plain(example(node))
                symbols = sorted(symbols_of([number]), key=str)
                arguments = tuple(map(value_of, symbols))
                copies[node] = (
                    graph.call_function(_evaluator(number, symbols), arguments)
                    if symbols
                    else number
                )
            if node not in copies:
                copies[node] = graph.node_copy(node, copy_of)
            return copies[node]

        for step in self.steps:
            if isinstance(step, Node):
                copy_of(step)
                continue
            nodes, outputs = self._with_views(step), [node for node in step if node in exported]
            bases = dict.fromkeys(base for node in step for base in self._bases(node))
            inputs = [
                it for it in bases if self._segment_of.get(it) is not step and not is_number(it)
            ]
            symbols = sorted(set().union(*map(_symbols_around, nodes)), key=str)
            segment = Segment(nodes, inputs, outputs, symbols, steady, options)
            call = graph.call_function(
                segment.run, (tuple(map(value_of, symbols)), *map(copy_of, inputs))
            )
            for at, node in enumerate(outputs):
                copies[node] = graph.call_function(operator.getitem, (call, at))
        return graph


def _evaluator(number: sympy.Basic, symbols: list[sympy.Symbol]) -> Callable[..., Any]:
    @lru_cache(maxsize=1024)
    def symbolic_number(*values: Any) -> Any:
        return evaluate(number, dict(zip(symbols, values)))

    return symbolic_number
