"""Batch prediction, on a local cluster."""

import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from models import CLASSIFIER, LAYER, TOTAL, X, Y, model

import tensorkiln

ray = pytest.importorskip("ray")
pa = pytest.importorskip("pyarrow")
on_ray = pytest.importorskip("tensorkiln.ray")


@pytest.fixture(scope="module", autouse=True)
def cluster() -> Iterator[None]:
    ray.init(address="local", num_cpus=3, include_dashboard=False)
    yield
    ray.shutdown()


def test_other_columns_pass_untouched() -> None:
    others = {"id": [2**62 + 1, None, 3], "note": ["007", None, "é"], "tags": [[1], [], None]}
    dataset = ray.data.from_arrow(pa.table({"pair": X.tolist(), **others}))
    rows = on_ray.predict(dataset, LAYER, inputs={"x": "pair"}).take_all()
    assert {name: [row[name] for row in rows] for name in others} == others
    assert [row["y"].tolist() for row in rows] == Y and [row["total"] for row in rows] == TOTAL


def test_text_and_chosen_outputs() -> None:
    dataset = ray.data.from_items([{"clay": "bone"}, {"clay": "grès"}], override_num_blocks=1)
    rows = on_ray.predict(dataset, CLASSIFIER, outputs={"label": "state"}).take_all()
    assert rows == [{"clay": "bone", "state": "raw"}, {"clay": "grès", "state": "fired"}]


def test_a_model_for_a_fixed_number_of_rows() -> None:
    rows = on_ray.predict(
        ray.data.from_numpy(X), LAYER, inputs={"x": "data"}, dims={"rows": 2}
    ).take_all()
    assert [row["total"] for row in rows] == TOTAL


def test_mistakes() -> None:
    dataset = ray.data.from_arrow(
        pa.table({"x": X.tolist(), "y": TOTAL, "gaps": [[1, 2], None, [3, 4]]})
    )
    with pytest.raises(tensorkiln.ArgumentMismatch, match='no input "z"'):
        on_ray.predict(dataset, LAYER, inputs={"z": "x"})
    with pytest.raises(Exception, match='column "y" already'):
        on_ray.predict(dataset, LAYER).take_all()
    with pytest.raises(Exception, match="missing values"):
        on_ray.predict(dataset, LAYER, inputs={"x": "gaps"}).take_all()


def test_a_killed_worker_loses_and_doubles_no_row(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    class Doomed(on_ray.Predictor):  # type: ignore[name-defined]
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            (tmp_path / f"compiled {os.getpid()}").touch(exist_ok=False)
            assert self._function._options.threads == 1

        def __call__(self, table: Any) -> Any:
            # In the middle of a block, after some of its batches.
            if 2250 in table["id"].to_pylist() and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(table)

    monkeypatch.setattr(on_ray, "Predictor", Doomed)
    # The weights are large enough for Ray to keep them in its object store.
    table = ", ".join(map(str, range(0, 200_000, 2)))
    twice = model(
        f"g (int64[n] id) => (int64[n] twice) <int64[100000] t = {{{table}}}> {{ twice = Gather(t, id) }}"
    )
    scored = on_ray.predict(
        ray.data.range(4000, override_num_blocks=8), twice, batch_size=100, concurrency=2
    )
    rows = sorted((row["id"], row["twice"]) for row in scored.iter_rows())
    assert np.array_equal(rows, np.arange(4000)[:, None] * [1, 2])
    assert (tmp_path / "killed").exists() and len(list(tmp_path.glob("compiled *"))) <= 3
