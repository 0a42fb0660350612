"""A run of nodes as one native function, and calling it on PyTorch's tensors."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import sympy
import torch
from torch._C._dynamo.guards import _empty_strided_cpu
from torch.fx import Node

from .. import _native
from .._errors import ArgumentMismatch, IndexOutOfRange
from .._options import CompileOptions
from ._layout import Layout
from ._lowering import example, lower
from ._operators.indexing import explain_index_error
from ._sizes import CURRENT, NativeSize, Sizes, evaluate
from ._value import ELEMENTS, Value, constant, operand_dtype
from ._weights import Weights, is_worth_freezing

_address = torch.Tensor.data_ptr


class Segment:
    """It is compiled at its first call, when the weights are at hand."""

    def __init__(
        self,
        nodes: list[Node],
        inputs: list[Node],
        outputs: list[Node],
        symbols: list[sympy.Symbol],
        steady: set[Node],
        options: CompileOptions,
    ) -> None:
        self.nodes, self.symbols, self.options = nodes, symbols, options
        self.inputs = {node: Layout(example(node)) for node in inputs}
        self.outputs = {node: Layout(example(node)) for node in outputs}
        self._permuted = [
            (at, it.order) for at, it in enumerate(self.inputs.values()) if it.is_permuted
        ]
        self._with_gaps = [
            (at, it) for at, it in enumerate(self.outputs.values()) if not it.is_dense
        ]
        # PyTorch has checked the graph's own inputs. An operator may not give what it promised.
        self._unchecked = [
            (at, node) for at, node in enumerate(inputs) if node.op == "call_function"
        ]
        self._freezable = [
            at for at, node in enumerate(inputs) if node in steady and is_worth_freezing(node)
        ]
        self._program: _Program | None = None
        self._lock = threading.Lock()

    def run(self, values: tuple[Any, ...], *given: torch.Tensor) -> list[torch.Tensor]:
        """The outputs, from the values of the symbols and the inputs."""
        tensors = list(given)
        for at, order in self._permuted:
            tensors[at] = tensors[at].permute(order)
        tensors = list(map(torch.Tensor.contiguous, tensors))
        addresses = list(map(_address, tensors))
        program = self._program
        if program is None or program.weights.have_changed(addresses):
            program = self._compile(tensors, addresses)
        call = program.calls(values)
        for at, node in self._unchecked:
            if (given[at].dtype, given[at].shape) != call.inputs[at]:
                found = given[at].dtype, tuple(given[at].shape)
                raise ArgumentMismatch(
                    f"{node.name} is {found}, but PyTorch traced it as {call.inputs[at]}"
                )
        outputs = [_empty_strided_cpu(*allocation) for allocation in call.outputs]
        passed = [addresses[at] for at in program.passed]
        try:
            call.native.run([*passed, *call.addresses, *map(_address, outputs)])
        except IndexOutOfRange as error:
            raise IndexOutOfRange(explain_index_error(str(error))) from None
        for at, layout in self._with_gaps:
            strides = [evaluate(stride, call.values) for stride in layout.strides]
            if all(strides):
                spread = _empty_strided_cpu(
                    tuple(outputs[at].shape), tuple(strides), outputs[at].dtype
                )
                outputs[at] = spread.copy_(outputs[at])
        return outputs

    def _compile(self, tensors: list[torch.Tensor], addresses: list[int]) -> "_Program":
        with self._lock:
            earlier = self._program
            if earlier is None:
                weights = Weights(self._freezable, tensors, self.options.threads or 1)
            elif earlier.weights.have_changed(addresses):
                weights = earlier.weights.renewed(tensors)
            else:
                return earlier
            self._program = _Program(self, weights, tensors)
            return self._program


class _Program:
    """A segment's code, with some of its inputs as constants."""

    def __init__(self, segment: Segment, weights: Weights, tensors: Sequence[torch.Tensor]) -> None:
        self.weights, self.sizes = weights, Sizes()
        frozen = set(weights.positions)
        self.passed = [at for at in range(len(tensors)) if at not in frozen]
        earlier = CURRENT.set(self.sizes)
        try:
            graph = None
            while graph is None:
                graph = self._trace(segment, tensors)
        finally:
            CURRENT.reset(earlier)
        function = graph.compile(segment.options)
        facts = function, self.sizes, self.passed, segment.symbols
        layouts = list(segment.inputs.values()), list(segment.outputs.values())
        self.calls = lru_cache(maxsize=256)(lambda values: _Call(*facts, *layouts, values))

    def _trace(self, segment: Segment, tensors: Sequence[torch.Tensor]) -> _native.Graph | None:
        """`None` if it has met symbolic numbers that must be inputs too."""
        sizes, inputs = self.sizes, list(segment.inputs.items())
        ports: list[tuple[str, str, list[NativeSize]]] = []
        for node, layout in (inputs[at] for at in self.passed):
            shape = list(map(sizes.to_native, layout.stored_shape))
            for axis, size in enumerate(layout.stored_shape):
                if not isinstance(size, int) and size not in sizes.names:
                    shape[axis] = _native.Size(f"{node.name}.{axis}")
            ports.append((node.name, ELEMENTS[layout.result.dtype], shape))
        ports += [
            (f"number {at}", ELEMENTS[operand_dtype(it)], [])
            for at, it in enumerate(sizes.operands)
        ]
        ports += [(f"shape {name}", "u8", [_native.Size(name), 0]) for name in sizes.names.values()]

        def replay(given: list[_native.Value]) -> list[_native.Value]:
            stored = dict(zip(self.passed, map(Value, given)))
            sizes.operands = dict(zip(sizes.operands, given[len(self.passed) :]))
            values: dict[Node, Any] = {
                node: layout.from_stored(stored.get(at) or constant(tensors[at]))
                for at, (node, layout) in enumerate(inputs)
            }
            for node in segment.nodes:
                values[node] = lower(node, values.__getitem__)
            outputs = [
                layout.to_stored(values[node]).native for node, layout in segment.outputs.items()
            ]
            if len(self.passed) + len(sizes.operands) + len(sizes.names) > len(ports):
                raise _NeedsInputs
            return outputs

        try:
            return _native.trace(ports, replay)
        except _NeedsInputs:
            return None


class _NeedsInputs(Exception):
    pass


class _Call:
    """All that follows from the values of the symbols."""

    def __init__(
        self,
        function: _native.Function,
        sizes: Sizes,
        passed: list[int],
        symbols: list[sympy.Symbol],
        inputs: list[Layout],
        outputs: list[Layout],
        values: tuple[Any, ...],
    ) -> None:
        self.values = known = dict(zip(symbols, values))
        self.inputs = [
            (it.result.dtype, tuple(evaluate(n, known) for n in it.result.shape)) for it in inputs
        ]
        self.outputs = [layout.allocation(known) for layout in outputs]
        self._numbers = [
            torch.tensor(evaluate(number, known), dtype=operand_dtype(number), device="cpu")
            for number in sizes.operands
        ]
        self.addresses = [*map(_address, self._numbers), *[0] * len(sizes.names)]
        shapes = [[self.inputs[at][1][axis] for axis in inputs[at].order] for at in passed]
        shapes += [[] for _ in self._numbers] + [[evaluate(size, known), 0] for size in sizes.names]
        written = [
            [shape[axis] for axis in it.order] for it, (shape, _, _) in zip(outputs, self.outputs)
        ]
        self.native = _native.FixedCall(function, shapes, written)
