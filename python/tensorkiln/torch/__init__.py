"""A back end for `torch.compile(model, backend="tensorkiln")`.

PyTorch's AOTAutograd gives functional graphs of ATen operators, for inference or for the two passes
of training. `_partition` cuts each into segments that become native code, and leaves the rest to
PyTorch. `_operators` says how each operator is built from `_value`'s.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import GraphModule

from .._errors import Invalid
from .._options import CompileOptions
from ._decompositions import decompositions
from ._partition import FallbackWarning, partition

__all__ = ["FallbackWarning", "backend"]

_OPTIONS = "freeze", "strict", "threads"


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile` calls. Its `mode` only tunes Inductor, and has no effect.

    `options` takes `threads`, by default PyTorch's number; `strict`; and `freeze`, which if false
    keeps weights out of the compiled code.
    """
    given = dict(options or {})
    if unknown := sorted(set(given) - set(_OPTIONS)):
        raise Invalid(f"the back end has no option {unknown[0]!r}; it has {', '.join(_OPTIONS)}")
    threads = given.get("threads", torch.get_num_threads())
    compiling = CompileOptions(threads=threads, strict=bool(given.get("strict")))

    def for_training(graph: GraphModule, inputs: Sequence[Any]) -> Any:
        return make_boxed_func(partition(graph, set(), compiling))

    def for_inference(graph: GraphModule, inputs: Sequence[Any]) -> Any:
        weights = _weights() if given.get("freeze", True) else set()
        return make_boxed_func(partition(graph, weights, compiling))

    compile_graphs = aot_autograd(
        fw_compiler=for_training,
        bw_compiler=for_training,
        inference_compiler=for_inference,
        decompositions=decompositions(),
    )
    return compile_graphs(module, example_inputs)


def _weights() -> set[int]:
    """The positions of the parameters and buffers that the graph being compiled does not write."""
    context = TracingContext.try_get()
    if context is None or context.fw_metadata is None:
        return set()
    facts = context.fw_metadata
    return set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
