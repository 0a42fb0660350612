"""ONNX's own node tests, from the installed package, held against `tensorkiln check`.

Usage: conformance.py FOLDER COMMAND..., as in `conformance.py cases tensorkiln check`.
Each case must pass, unless unsupported.txt lists it: then it must be refused as unsupported.
"""

import json
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from cases import write_tensors
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

TYPES = {*range(TensorProto.FLOAT, TensorProto.UINT64 + 1), TensorProto.BFLOAT16} - {
    TensorProto.STRING
}
RANDOM_CASES = ("test_bernoulli", "test_training_dropout")


def is_judged(test: Any) -> bool:
    """Whether the case is over supported tensors, and its recorded answer is the only right one."""
    graph, name = test.model.graph, test.name
    if any(port.type.tensor_type.elem_type not in TYPES for port in [*graph.input, *graph.output]):
        return False
    if name.startswith(RANDOM_CASES) and "zero_ratio" not in name:
        return False
    if any(node.domain.endswith(".training") for node in graph.node):
        return False
    # Run as they are written, these graphs round their own expected answer away.
    if "logsoftmax_small" in name and name.endswith(("_expanded", "_expanded_ver18")):
        return False
    # This one counts the overhang of the last window as padding, which no other case does.
    return not name.endswith("large_count_include_pad_is_1_ceil_mode_is_True")


def save(test: Any, folder: Path) -> None:
    graph = test.model.graph
    for number, sides in enumerate(test.data_sets):
        for prefix, ports, values in zip(["input", "output"], [graph.input, graph.output], sides):
            arrays = [numpy_helper.to_array(v) if isinstance(v, TensorProto) else v for v in values]
            named = {port.name: np.asarray(array) for port, array in zip(ports, arrays)}
            write_tensors(folder / f"test_data_set_{number}", prefix, named)
    onnx.save(test.model, folder / "model.onnx")
    # A transform's recorded zeros are the rounding noise of NumPy's own.
    is_transform = graph.node[0].op_type in ("DFT", "STFT")
    tolerance = {"rtol": test.rtol, "atol": 1e-3 if is_transform else test.atol}
    (folder / "data.json").write_text(json.dumps(tolerance))


def main(folder: Path, command: list[str]) -> int:
    if not folder.exists():
        with warnings.catch_warnings(action="ignore"):
            for test in filter(is_judged, collect_testcases()):
                save(test, folder / test.name)
    report = subprocess.run([*command, folder], stdout=subprocess.PIPE, text=True, check=False)
    verdicts = {}
    for line in report.stdout.splitlines():
        if line.startswith(("ok ", "FAIL ")):
            verdicts[line.split(f"{folder}/")[1].split()[0].rstrip(":")] = line
    unsupported = set(Path(__file__).with_name("unsupported.txt").read_text().split())
    surprises = 0
    for name in sorted({case.name for case in folder.iterdir()} | unsupported):
        verdict = verdicts.get(name, f"{name} was not run")
        if not ("not supported" in verdict if name in unsupported else verdict.startswith("ok ")):
            print(f"unexpected: {verdict}")
            surprises += 1
    passed = sum(verdict.startswith("ok ") for verdict in verdicts.values())
    print(f"{passed} of {len(verdicts)} node tests pass, with {surprises} surprises")
    return int(surprises > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
