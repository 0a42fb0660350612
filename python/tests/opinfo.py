"""Checks the back end against eager PyTorch on PyTorch's own OpInfo samples.

Usage: opinfo.py [--dtype NAME] [--samples N] [--dynamic] [--gradients] [--extremes]
                 [OPERATOR...]

A sample is not judged if it reaches no lowering, if PyTorch cannot trace it, or if its
decomposition alone differs from eager PyTorch.
"""

import argparse
import math
import random
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from functorch.compile import aot_function, make_boxed_func, nop
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import (
    BinaryUfuncInfo,
    ReductionOpInfo,
    SampleInput,
    UnaryUfuncInfo,
)
from torch.utils import _pytree as pytree

from tensorkiln._options import CompileOptions
from tensorkiln.torch import FallbackWarning
from tensorkiln.torch._decompositions import decompositions
from tensorkiln.torch._operators import lowering_of
from tensorkiln.torch._partition import partition

# Their results are not determined, or they are families with no lowering that take long to trace.
SKIPPED = """
    empty new_empty resize_ jiterator sparse to_sparse fft. linalg. special. signal. pca_lowrank svd
    lu cholesky ormqr histogram nn.functional.max_unpool as_strided_partial
"""
ALONG_AN_AXIS = "softmax", "log_softmax", "logsumexp", "cumsum", "cumprod", "sort", "max", "min"
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float32: 1e-4, torch.float64: 1e-9}


def as_function(
    info: Any, sample: Any, has_gradients: bool
) -> tuple[Callable[..., Any], list[torch.Tensor]]:
    leaves, tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
        given = dict(zip(places, tensors))
        first, args, kwargs = pytree.tree_unflatten(
            [given.get(at, it) for at, it in enumerate(leaves)], tree
        )
        results = pytree.tree_leaves(info.op(first, *args, **kwargs))
        # Which of equal elements these give is not specified.
        results = (
            results[:1] if info.name in ("topk", "sort") and not kwargs.get("stable") else results
        )
        return [result for result in results if isinstance(result, torch.Tensor)]

    return function, [
        leaves[at].detach().requires_grad_(has_gradients and leaves[at].requires_grad)
        for at in places
    ]


def run(function: Callable[..., Any], inputs: list[torch.Tensor]) -> list[Any]:
    """The results, and then the gradients of a weighted sum of them."""
    inputs = [x if x.requires_grad else x.clone() for x in inputs]
    torch.manual_seed(0)
    results = function(*inputs)
    learned, reached = (
        [x for x in inputs if x.requires_grad],
        [y for y in results if y.requires_grad],
    )
    if not (learned and reached):
        return results
    slopes = [torch.linspace(-1, 2, y.numel(), dtype=y.dtype).reshape(y.shape) for y in reached]
    return [*results, *torch.autograd.grad(reached, learned, slopes, materialize_grads=True)]


def difference(got: list[Any], expected: list[Any], dtype: torch.dtype) -> str | None:
    try:
        for ours, theirs in zip(got, expected, strict=True):
            tolerance = TOLERANCES.get(theirs.dtype, 0) and max(
                TOLERANCES[theirs.dtype], TOLERANCES.get(dtype, 0)
            )
            finite = theirs[theirs.isfinite()].abs() if tolerance else theirs.new_zeros(0)
            scale = max(1.0, finite.median().item()) if finite.numel() else 1.0
            torch.testing.assert_close(
                ours, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True
            )
    except AssertionError as error:
        return " ".join(str(error).split())[:250]
    return None


def judge(info: Any, sample: Any, args: argparse.Namespace, left: Counter[str]) -> str:
    """`right`, `shared` if PyTorch ran a part, `unjudged`, or else what is wrong."""
    function, inputs = as_function(info, sample, args.gradients)
    lowered: list[bool] = []

    def compiler(graph: torch.fx.GraphModule, examples: Any) -> Any:
        lowered.extend(bool(lowering_of(node.target)) for node in graph.graph.nodes)
        return make_boxed_func(partition(graph, set(), CompileOptions(threads=1)))

    def traced(by: Any) -> Callable[..., Any]:
        return aot_function(function, by, decompositions=decompositions(), dynamic=args.dynamic)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        try:
            expected = run(function, inputs)
        except Exception:  # noqa: BLE001
            return "unjudged"
        try:
            wrong = difference(run(traced(compiler), inputs), expected, args.dtype)
        except Exception as error:  # noqa: BLE001
            wrong = f"{type(error).__name__}: {str(error)[:250]}"
        if wrong:
            try:
                return (
                    "unjudged"
                    if difference(run(traced(nop), inputs), expected, args.dtype)
                    else wrong
                )
            except Exception:  # noqa: BLE001
                return "unjudged"
    lists = [str(it.message).partition(": ")[2] for it in caught if it.category is FallbackWarning]
    left.update(name for names in lists for name in names.split(", "))
    return "unjudged" if not any(lowered) else "shared" if lists else "right"


def samples_of(info: Any, args: argparse.Namespace) -> list[Any]:
    if not args.extremes:
        return list(info.sample_inputs("cpu", args.dtype, requires_grad=args.gradients))
    # Each of these, or each pair. PyTorch's own loops differ from each other near overflow.
    numbers: list[float] = [0, 1, -1, 2, 3, -7, 64, 127, -128]
    if args.dtype.is_floating_point:
        numbers += [-0.0, 0.5, -2.5, 1e-30, 1e4, -1e4]
        # As integers these are undefined.
        if info.name not in ("byte", "char", "short", "int", "long"):
            numbers += [math.inf, -math.inf, math.nan]
    x = torch.tensor(numbers, dtype=torch.float64).to(args.dtype)
    if isinstance(info, BinaryUfuncInfo):
        others = [x[:, None], *([2, -3] if info.supports_rhs_python_scalar else [])]
        variant = next(iter(info.sample_inputs("cpu", args.dtype))).kwargs
        return [SampleInput(x, args=(y,), kwargs=variant) for y in others]
    if isinstance(info, UnaryUfuncInfo):
        return [SampleInput(x, kwargs=info.sample_kwargs("cpu", args.dtype, x)[0])]
    if isinstance(info, ReductionOpInfo) or info.name in ALONG_AN_AXIS:
        return [SampleInput(torch.cartesian_prod(x, x), kwargs={"dim": 1})]
    return []


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dtype", default="float32", type=lambda name: getattr(torch, name))
    parser.add_argument("--samples", default=8, type=int, help="the most for each operator")
    parser.add_argument("--seed", default=0, type=int, help="chooses them")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--extremes", action="store_true", help="NaN, infinities and other edges")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    skipped = tuple(SKIPPED.split())
    verdicts, left = Counter[str](), Counter[str]()
    for info in op_db:
        is_chosen = info.name in args.names if args.names else not info.name.startswith(skipped)
        if not is_chosen or args.dtype not in info.supported_dtypes("cpu"):
            continue
        if args.gradients and not info.supports_autograd:
            continue
        samples = samples_of(info, args)
        for sample in random.Random(args.seed).sample(samples, min(args.samples, len(samples))):
            verdict = judge(info, sample, args, left)
            if verdict not in ("right", "shared", "unjudged"):
                print(f"WRONG {info.full_name} {sample.summary()[:300]}\n  {verdict}", flush=True)
                verdict = "wrong"
            verdicts[verdict] += 1
    print("left to PyTorch:", " ".join(sorted(name.removeprefix("aten.") for name in left)))
    print(
        ", ".join(f"{verdicts[name]} {name}" for name in ("right", "shared", "unjudged", "wrong"))
    )
    return int(verdicts["wrong"] > 0 or not verdicts["right"])


if __name__ == "__main__":
    sys.exit(main())
