#!/usr/bin/env python3
"""Time tensorkiln beside ONNX Runtime and OpenVINO, and print a Markdown table.

Needs `pip install onnx onnxruntime huggingface_hub`, `pip install --no-deps openvino` (which leaves
out its usage reporting), and `cargo build --release --features llvm`.

A case is a folder in ONNX's test layout: model.onnx and test_data_set_0/input_K.pb. With none
given, MiniLM is downloaded from Hugging Face, as floats and quantized, and run on seeded tokens.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from chart import draw

BACKENDS = ["cranelift", "llvm"]
PEERS = ["onnxruntime", "openvino"]


def minilm_cases(folder: Path) -> list[Path]:
    from huggingface_hub import hf_hub_download

    ids = np.random.default_rng(0).integers(1000, 30000, (1, 128))
    for name, file in [("minilm", "model.onnx"), ("minilm_int8", "model_quantized.onnx")]:
        data = folder / name / "test_data_set_0"
        data.mkdir(parents=True)
        model = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")
        shutil.copyfile(model, folder / name / "model.onnx")
        for position, array in enumerate([ids, np.ones_like(ids), np.zeros_like(ids)]):
            onnx.save_tensor(onnx.numpy_helper.from_array(array), str(data / f"input_{position}.pb"))
    return sorted(folder.iterdir())


def median_us(engine: str, case: Path, args: argparse.Namespace) -> float:
    """One engine's median time on one case, in a process of its own."""
    model, data = str(case / "model.onnx"), str(case / "test_data_set_0")
    threads, seconds = str(args.threads), str(args.seconds)
    if engine in PEERS:
        peer = str(Path(__file__).with_name("peer.py"))
        command = [sys.executable, peer, engine, model, data, threads, seconds]
    else:
        command = [args.binary, "bench", model, "--inputs", data, "--backend", engine, "--json"]
        command += ["--threads", threads, "--seconds", seconds, "--no-cache"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{engine} fails on {case}: {done.stderr.strip()}")
    return json.loads(done.stdout.splitlines()[-1])["median_us"]


def compare(cases: list[Path], args: argparse.Namespace) -> dict[str, list[float]]:
    """Prints the table, and gives each case's speed-ups over the faster peer."""
    engines = BACKENDS + PEERS
    titles = [f"{engine}, µs" for engine in engines] + [f"{name} speed-up" for name in BACKENDS]
    print("| Case |", " | ".join(titles), "|\n|---|" + "--:|" * len(titles))
    speed_ups = {}
    for case in cases:
        # Engines take turns, so that a slow moment of the machine falls on all of them.
        rounds = [[median_us(e, case, args) for e in engines] for _ in range(args.rounds)]
        best = [min(times) for times in zip(*rounds, strict=True)]
        speed_ups[case.name] = [min(best[len(BACKENDS) :]) / ours for ours in best[: len(BACKENDS)]]
        cells = [f"{time:,.0f}" for time in best] + [f"{x:.2f}" for x in speed_ups[case.name]]
        print(f"| {case.name} |", " | ".join(cells), "|", flush=True)
    means = [statistics.geometric_mean(column) for column in zip(*speed_ups.values(), strict=True)]
    print("| Geometric mean |" + " |" * len(engines), " | ".join(f"{x:.2f}" for x in means), "|")
    return speed_ups


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", type=Path)
    parser.add_argument("--binary", default="target/release/tensorkiln")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each engine and round")
    parser.add_argument("--rounds", type=int, default=3, help="of which the best counts")
    parser.add_argument("--chart", type=Path, help="write the speed-ups as an SVG file")
    args = parser.parse_args()
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    if sys.platform == "linux":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    with tempfile.TemporaryDirectory() as folder:
        speed_ups = compare(args.cases or minilm_cases(Path(folder)), args)
    if args.chart:
        args.chart.write_text(draw(speed_ups, ["Cranelift", "LLVM"]), encoding="utf-8")


if __name__ == "__main__":
    main()
