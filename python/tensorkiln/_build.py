"""Compiling ahead of time."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ._errors import Invalid
from ._options import CompileOptions, Model, load_graph, source_of


@dataclass(frozen=True)
class BuildReport:
    """What `build` wrote, with the object first; for which system; and the least
    instruction set."""

    files: tuple[Path, ...]
    target: str
    isa: str
    notes: tuple[str, ...]


def build(
    model: Model,
    folder: str | os.PathLike[str],
    name: str = "model",
    *,
    target: str | None = None,
    cpu: str | None = None,
    embed: bool = False,
    shared: bool = False,
    backend: str = "cranelift",
    strict: bool = False,
    max_isa: str | None = None,
    **loading: Any,
) -> BuildReport:
    """Writes a model into `folder` as an object file, a C header and params, which need no runtime.

    `loading` takes the options of `load` that say how a model is read, such as `dims`.
    """
    source = source_of(model)
    graph = load_graph(source, strict=strict, **loading)
    options = CompileOptions(backend=backend, strict=bool(strict), max_isa=max_isa)
    if isinstance(source, str):
        _refuse_to_replace(Path(source), Path(folder), name)
    place, machine, flags = (os.fspath(folder), name), (target, cpu), (bool(embed), bool(shared))
    files, target, isa, notes = graph.build(place, machine, flags, options)
    return BuildReport(tuple(map(Path, files)), target, isa, tuple(notes))


def _refuse_to_replace(source: Path, folder: Path, name: str) -> None:
    for suffix in ".o", ".h", ".params":
        written = folder / (name + suffix)
        if written.exists() and written.samefile(source):
            raise Invalid(f"the build would replace its own model, {source}")
