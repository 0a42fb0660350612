"""`InferenceSession`."""

import copy
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._errors import Error
from .._options import Model
from ._binding import IOBinding, OrtValue
from ._declared import ModelMetadata, NodeArg
from ._exceptions import Refused, WrongArgument, translated
from ._settings import RunOptions, SessionOptions
from ._variants import Variants

PROVIDER = "CPUExecutionProvider"

_seed: int | None = None


def set_seed(seed: int) -> None:
    """Seeds the random operators of the sessions that are made afterwards."""
    global _seed
    _seed = seed % 2**64


class InferenceSession:
    """A compiled model. Any number of threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: Model,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **options: Any,
    ) -> None:
        harmless = {"disabled_optimizers", "enable_fallback"}
        if refused := [name for name, value in options.items() if value and name not in harmless]:
            raise Refused(f"the option {refused[0]} is not supported")
        self._options = settings = sess_options or SessionOptions()
        # Packages read these, private though they are.
        self._providers, self._provider_options = self.get_providers(), self.get_provider_options()
        self._model_path = None if isinstance(path_or_bytes, bytes) else path_or_bytes
        self.set_providers(providers, provider_options)
        try:
            compiling = settings._compile_options()
            loading = {"dims": settings._dims, "external_data": dict(settings._external_data)}
            self._variants = Variants(
                path_or_bytes, compiling, strict=compiling.strict, seed=_seed, **loading
            )
        except Error as error:
            raise translated(error) from None
        self._declared = self._variants.declared
        self._positions = {port.name: at for at, port in enumerate(self._declared.outputs)}
        self._maps = [
            at for at, port in enumerate(self._declared.outputs) if port.type.startswith("seq(map")
        ]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them."""
        try:
            chosen = [self._positions[name] for name in output_names or ()]
        except KeyError as name:
            raise WrongArgument(
                f"there is no output {name}; the outputs are {list(self._positions)}"
            ) from None
        try:
            if run_options is None:
                function, results = self._variants.run(input_feed)
            else:
                with run_options._token:
                    function, results = self._variants.run(input_feed)
        except Error as error:
            raise translated(error) from None
        for at in self._maps:
            if at in chosen or not chosen:
                labels = function.outputs[at].labels or ()
                results[at] = [
                    dict(zip(labels, row)) for row in results[at].reshape(-1, len(labels)).tolist()
                ]
        return [results[at] for at in chosen] if chosen else results

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on a new thread, which then calls `callback(results, user_data, error)`."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                results, message = self.run(output_names, feed, run_options), ""
            except Error as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if not iobinding._outputs:
            raise WrongArgument("no output is bound")
        iobinding._deliver(self.run(list(iobinding._outputs), iobinding._inputs, run_options))

    def get_inputs(self) -> list[NodeArg]:
        return _copies(self._declared.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _copies(self._declared.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _copies(self._declared.defaults)

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._declared.metadata)

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        """Warns of each provider but the CPU's, as ONNX Runtime does of those that it lacks."""
        for provider in [providers] if isinstance(providers, str) else providers or ():
            name = provider if isinstance(provider, str) else provider[0]
            if name != PROVIDER:
                warnings.warn(
                    f"{name} is not available, so the model runs on the CPU", stacklevel=2
                )

    def disable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    enable_fallback = disable_fallback


def _copies(ports: list[NodeArg]) -> list[NodeArg]:
    return [NodeArg(port.name, port.type, list(port.shape)) for port in ports]
