"""Compiled models."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar

from . import _native
from ._arrays import Array, convert, own_name
from ._errors import ArgumentMismatch
from ._options import CompileOptions, Model, load_graph
from ._port import Port


class Outputs(tuple[Array, ...]):
    """The results of a call: a tuple of arrays, which may also be indexed by name."""

    __slots__ = ()
    names: ClassVar[tuple[str, ...]] = ()

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if key not in self.names:
                raise KeyError(f"there is no output {key!r}; the outputs are {self.names}")
            key = self.names.index(key)
        return super().__getitem__(key)

    def keys(self) -> tuple[str, ...]:
        """The names, so that `dict(outputs)` works."""
        return self.names

    def __reduce__(self) -> tuple[Any, ...]:
        return _named_outputs, (self.names, tuple(self))


@lru_cache(maxsize=256)
def _outputs_class(names: tuple[str, ...]) -> type[Outputs]:
    return type("Outputs", (Outputs,), {"__slots__": (), "names": names})


def _named_outputs(names: tuple[str, ...], arrays: tuple[Array, ...]) -> Outputs:
    return _outputs_class(names)(arrays)


class Function:
    """A model as native code, made by `load`. Any number of threads may call it at once."""

    def __init__(self, graph: _native.Graph, options: CompileOptions) -> None:
        self.inputs = tuple(Port(*port) for port in graph.inputs())
        self.defaults = tuple(Port(*port) for port in graph.defaults())
        self.outputs = tuple(Port(*port) for port in graph.outputs())
        self.metadata = dict(graph.metadata())
        self._graph, self._options, self._native = graph, options, graph.compile(options)
        self._ports = {port.name: port for port in (*self.inputs, *self.defaults)}
        self._names = tuple(port.name for port in self.inputs)
        self._has_text = any(port._texts is not None for port in (*self.inputs, *self.outputs))
        self._outputs = _outputs_class(tuple(port.name for port in self.outputs))

    def __call__(self, /, *inputs: Any, **named: Any) -> Outputs:
        """Runs the model on inputs by position or by name. A name may also override a default."""
        results = None if named or self._has_text else self._native.call(inputs)
        if results is None:
            if len(inputs) > len(self._names):
                count = len(self._names)
                raise ArgumentMismatch(
                    f"the function has {count} inputs, {self._names}, but got {len(inputs)}"
                )
            for name, value in zip(self._names, inputs):
                if name in named:
                    raise ArgumentMismatch(f'input "{name}" is given twice')
                named[name] = value
            results = self._run(named)
        return self._outputs(results)

    def _run(self, given: Mapping[str, Any]) -> list[Array]:
        try:
            inputs = tuple([given[name] for name in self._names])
        except KeyError as missing:
            self._refuse_unknown(given)
            raise ArgumentMismatch(f'input "{missing.args[0]}" is missing') from None
        if len(given) > len(inputs):
            self._refuse_unknown(given)
            arrays = [(name, self._ports[name]._encode(value)) for name, value in given.items()]
            results = self._native.call_named(arrays)
        else:
            direct = None if self._has_text else self._native.call(inputs)
            if direct is not None:
                return direct
            direct = self._native.call(tuple(map(Port._encode, self.inputs, inputs)))
            assert direct is not None
            results = direct
        return list(map(Port._decode, self.outputs, results))

    def _refuse_unknown(self, given: Iterable[str]) -> None:
        for name in given:
            if name not in self._ports:
                known = list(self._ports)
                raise ArgumentMismatch(
                    f'there is no input "{name}"; the inputs are {known}'
                ) from None

    @property
    def state(self) -> dict[str, Array]:
        """A copy of the state that a saved graph carries from call to call. It can be assigned."""
        return {name: self._native.state(name) for name in self._graph.state_names()}

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        arrays = {}
        for name, value in values.items():
            old = self._native.state(name)
            new = arrays[name] = convert(value, old.dtype, f'state "{name}"')
            if new.shape != old.shape:
                raise ArgumentMismatch(f'state "{name}" has shape {old.shape}, not {new.shape}')
        for name, array in arrays.items():
            self._native.set_state(name, array, own_name(array.dtype))

    def reset(self) -> None:
        """Sets the state back to what the graph had, and restarts any seeded random numbers."""
        self._native.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._graph.to_bytes(), vars(self._options), self.state)

    def __repr__(self) -> str:
        return f"<Function {list(self.inputs)} -> {list(self.outputs)}>"


def _unpickle(saved: bytes, options: dict[str, Any], state: dict[str, Array]) -> Function:
    function = Function(load_graph(saved), CompileOptions(**options))
    function.state = state
    return function


def load(
    model: Model,
    *,
    threads: int | None = None,
    outputs: Iterable[str] | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    constants: Mapping[str, Any] | None = None,
    split_dims: Iterable[str] = (),
    external_data: Mapping[str, bytes] | None = None,
    seed: int | None = None,
    backend: str = "cranelift",
    strict: bool = False,
    max_isa: str | None = None,
    flush_denormals: bool = False,
    max_arena_bytes: int | None = None,
) -> Function:
    """Compiles an ONNX model or a saved graph, given as a path, bytes or an `onnx.ModelProto`.

    The options are those of the Rust API's `LoadOptions` and `Options`.
    """
    options = CompileOptions(
        threads, backend, bool(strict), max_isa, bool(flush_denormals), max_arena_bytes
    )
    graph = load_graph(
        model,
        outputs=outputs,
        dims=dims,
        shapes=shapes,
        constants=constants,
        split_dims=split_dims,
        external_data=external_data,
        seed=seed,
        strict=strict,
    )
    return Function(graph, options)
