"""Cases for loops, sequences and ranks that are known only while the model runs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from cases import Case, model

RESULT = "float[] y"
NUMBERS: dict[str, Any] = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "back": -1,
    "first": [0],
    "second": [1],
    "last": [-1],
    "level": 0.0,
}
COUNT = "shape = Shape (x) count = Gather (shape, zero)"
ROWS = [{"n": n} for n in [5, 1, 2, 23]]


def collect(body: str, start: str = "SequenceEmpty ()", again: str = "Identity (go)") -> str:
    """Makes `all` by one pass for each row of `x`. The body makes `next` of `list`."""
    return f"""{COUNT} start = {start}
        all = Loop (count, , start) <body = pass (int64 i, bool go, seq(float[]) list)
            => (bool again, seq(float[]) next) {{ row = Gather (x, i) {body} again = {again} }}>"""


def choose(condition: str, result: str, chosen: str, other: str, kind: str = "float[]") -> str:
    """An `If` whose branches make `a` and `b`."""
    return f"""{result} = If ({condition}) <then_branch = yes () => ({kind} a) {{ {chosen} }},
        else_branch = no () => ({kind} b) {{ {other} }}>"""


def sequences() -> Iterator[Case]:
    listed = "seq(float[])"
    append, same = "a = SequenceInsert (list, row)", "b = Identity (list)"
    prefix = "end = Unsqueeze (i, first) rows = Slice (x, first, end)"
    stack = "y = ConcatFromSequence <axis = 0, new_axis = 1> (all)"
    join = "y = ConcatFromSequence <axis = 0> (all)"
    positive = "sum = ReduceSum <keepdims = 0> (row) keeps = Greater (sum, level)"
    seeded = "SequenceConstruct (seed)"
    bodies = [
        collect("next = SequenceInsert (list, row, zero)") + stack.replace("0,", "-1,"),
        collect("at = Div (i, two) next = SequenceInsert (list, row, at)") + join,
        collect("next = SequenceInsert (list, row, back)", seeded) + stack,
        collect(f"{prefix} next = SequenceInsert (list, rows)") + join,
        collect(f"{prefix} turned = Transpose (rows) next = SequenceInsert (list, turned)")
        + join.replace("0", "1"),
        collect(f"{positive} {choose('keeps', 'next', append, same, listed)}", seeded) + stack,
        collect(f"{positive} next = SequenceInsert (list, row)", again="Identity (keeps)") + stack,
        collect(
            "old = SequenceAt (list, back) new = Add (old, row) next = SequenceInsert (list, new)",
            seeded,
        )
        + stack,
        collect(
            "longer = SequenceInsert (list, row) next = SequenceErase (longer, zero)",
            "SequenceConstruct (seed, seed, seed)",
        )
        + stack,
        collect(
            "later = Greater (i, zero)"
            + choose("later", "old", "a = SequenceAt (list, back)", "b = Identity (seed)")
            + "new = Mul (old, row) next = SequenceInsert (list, new)"
        )
        + stack,
        collect(
            """next = Loop (i, , list) <body = inner (int64 j, bool on, seq(float[]) own)
                => (bool still, seq(float[]) more) { other = Gather (x, j) sum = Add (row, other)
                more = SequenceInsert (own, sum) still = Identity (on) }>""",
            seeded,
        )
        + stack,
        collect(f"{prefix} next = SequenceInsert (list, rows)").replace("all =", "some =")
        + f"""all = SequenceMap (some, seed) <body = each (float[] own, float[] shift)
            => (float[] moved) {{ moved = Add (own, shift) }}> {join}""",
        collect(
            "end = SequenceAt (list, back) less = SequenceErase (list) new = Add (end, row)"
            " next = SequenceInsert (less, new, zero)",
            "SplitToSequence <keepdims = 0> (x)",
        )
        + stack,
        "some = SplitToSequence (x, two) y = SequenceAt (some, back)",
        f"some = SplitToSequence (x, two) all = SequenceInsert (some, x, one) {join}",
        f"all = SplitToSequence (x) {join.replace('0', '1')}",
        f"all = SplitToSequence (x) {stack}",
        f"all = SplitToSequence <keepdims = 0> (x) {join}",
        f"all = SplitToSequence <keepdims = 0> (x) {stack.replace('0,', '1,')}",
        f"all = SplitToSequence <keepdims = 0> (x, one) {stack}",
        f"{COUNT} many = Greater (count, two)"
        + choose("many", "some", "a = SplitToSequence (x)", "b = SequenceEmpty ()", listed)
        + f"all = SequenceInsert (some, x) {join}",
    ]
    for body in bodies:
        yield "sequence", model("float[n, 3] x", RESULT, body, seed=(3,), **NUMBERS), ROWS


def slices() -> Iterator[Case]:
    ends = [(0, 2**63 - 1, "Identity"), (1, -1, "Identity"), (-1, -(2**63), "Neg"), (7, 1, "Neg")]
    for start, end, sign in ends:
        body = f"size = Shape (by) step = {sign} (size) y = Slice (x, start, end, first, step)"
        graph = model(
            "float[n, 2] x, float[k] by", RESULT, body, start=[start], end=[end], **NUMBERS
        )
        yield "slice", graph, [{"n": n, "k": k} for n, k in [(10, 3), (4, 1), (3, 5), (0, 2)]]


def ranks() -> Iterator[Case]:
    single = "size = Shape <end = 1> (x) single = Equal (size, second)"
    dropped = single + choose("single", "s", "a = Squeeze (x, first)", "b = Identity (x)")
    bodies = [
        "s = Squeeze (x) y = Add (s, x)",
        "s = Squeeze (x) p = MatMul (s, w) r = Relu (p) y = Reshape (r, last)",
        "s = Squeeze (x) p = Softmax <axis = 0> (s) y = Flatten <axis = 1> (p)",
        "s = Squeeze (x) own = Shape (s) z = ConstantOfShape (own) y = Add (z, x)",
        "s = Squeeze (x) r = Neg (x) q = Squeeze (r) p = Mul (s, q) y = ReduceSum <keepdims = 0> (p)",
        f"{dropped} p = ReduceMax (s, first) y = Reshape (p, last)",
        f"{dropped} own = Shape (s) rank = Size (own) flat = Equal (rank, two)"
        + choose("flat", "r", "a = Unsqueeze (s, first)", "b = Identity (s)")
        + "y = MatMul (r, w)",
        f"""{COUNT} y = Loop (count, , level) <body = pass (int64 i, bool go, float sum)
            => (bool again, float next) {{ end = Unsqueeze (i, first) rows = Slice (x, first, end)
            s = Squeeze (rows) p = Softmax <axis = 0> (s) q = Mul (p, s)
            own = ReduceSum <keepdims = 0> (q) next = Add (sum, own) again = Identity (go) }}>""",
    ]
    sizes = [{"n": n, "t": t} for n, t in [(2, 2), (1, 3), (3, 1), (1, 1)]]
    for body in bodies:
        yield "rank", model("float[n, t, 4] x", RESULT, body, w=(4, 3), **NUMBERS), sizes


def small_pools() -> Iterator[Case]:
    windows = [
        "kernel_shape = [2, 2], strides = [2, 2]",
        "kernel_shape = [3, 4], strides = [2, 3], pads = [0, 1, 0, 0]",
        "kernel_shape = [3, 3], strides = [3, 2], ceil_mode = 1",
        "kernel_shape = [2, 2], strides = [3, 3], dilations = [2, 3]",
        'kernel_shape = [3, 2], strides = [3, 2], auto_pad = "VALID", ceil_mode = 1',
    ]
    operators = ["MaxPool <", "AveragePool <", "AveragePool <count_include_pad = 1, ", "LpPool <"]
    sizes = [{"h": h, "w": w} for h, w in [(1, 1), (2, 2), (1, 7), (4, 3)]]
    for window in windows:
        for operator in operators:
            yield (
                "small_pool",
                model("float[1, 2, h, w] x", RESULT, f"y = {operator}{window}> (x)"),
                sizes,
            )
        body = f"y, at = MaxPool <{window}> (x)"
        yield "small_pool", model("float[1, 2, h, w] x", f"{RESULT}, int64[] at", body), sizes


def long_transforms() -> Iterator[Case]:
    lengths = [{"n": n} for n in [1, 2, 17, 521, 1042, 4099]]
    for parts, setting in [(1, "onesided = 1"), (2, "inverse = 0"), (2, "inverse = 1")]:
        body = f"y = DFT <{setting}> (x, , one)"
        yield (
            "long_transform",
            model(f"float[2, n, {parts}] x", RESULT, body, one=np.int64(1)),
            lengths,
        )
