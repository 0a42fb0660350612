"""Building objects, and the command."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from models import LAYER, X, Y

import tensorkiln


def command(*arguments: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", "tensorkiln", *map(str, arguments)],
        capture_output=True,
        text=True,
        check=False,
    )


def test_build_writes_what_the_command_does(tmp_path: Path) -> None:
    (path := tmp_path / "layer.onnx").write_bytes(LAYER)
    target = "aarch64-unknown-linux-gnu"
    report = tensorkiln.build(path, tmp_path / "ours", "net", target=target, dims={"rows": 3})
    assert [file.name for file in report.files] == ["net.o", "net.h", "net.params"]
    assert (report.target, report.isa) == (target, "neon")
    flags = "--name", "net", "--target", target, "--dim", "rows=3"
    assert command("build", path, "--out", tmp_path / "theirs", *flags).returncode == 0
    for file in report.files:
        assert file.read_bytes() == (tmp_path / "theirs" / file.name).read_bytes()


def test_build_does_not_replace_its_model(tmp_path: Path) -> None:
    (path := tmp_path / "model.params").write_bytes(LAYER)
    with pytest.raises(tensorkiln.Invalid, match="its own model"):
        tensorkiln.build(path, tmp_path)
    assert path.read_bytes() == LAYER


def test_the_command(tmp_path: Path) -> None:
    (path := tmp_path / "layer.onnx").write_bytes(LAYER)
    np.save(tmp_path / "x.npy", X)
    assert (
        command(
            "run", path, "--input", f"x={tmp_path / 'x.npy'}", "--outputs", tmp_path / "out"
        ).returncode
        == 0
    )
    assert Y in [np.load(file).tolist() for file in (tmp_path / "out").iterdir()]
    assert tensorkiln.__version__ in command("--version").stdout
    failed = command("run", tmp_path / "absent.onnx")
    assert failed.returncode == 1 and failed.stderr.startswith("error: cannot read")
    assert command("--no-such-flag").returncode == 2
