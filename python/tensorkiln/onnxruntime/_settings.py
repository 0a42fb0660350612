"""The options of sessions and runs."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NoReturn

from .._cancel import CancelToken
from .._options import CompileOptions
from ._exceptions import Refused


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


_FLUSH = "session.set_denormal_as_zero"
_KEEP_PAIRS = "session.disable_quant_qdq"
# The starts of the keys that are obeyed, or that cannot change a result.
_ACCEPTED_KEYS = (
    _FLUSH,
    _KEEP_PAIRS,
    "memory.",
    "mlas.disable_kleidiai",
    "optimization.disable_specified_optimizers",
    "session.disable_aot_function_inlining",
    "session.disable_double_qdq_remover",
    "session.disable_prepacking",
    "session.dynamic_block_base",
    "session.force_spinning_stop",
    "session.inter_op",
    "session.intra_op",
    "session.qdqisint8allowed",
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
    # It asks for 8-bit products that do not saturate, which ours never do.
    "session.x64quantprecision",
)
# The keys that are accepted only with the value that says what tensorkiln does.
_ACCEPTED_VALUES = {
    "mlas.enable_gemm_fastmath_arm64_bfloat16": "0",
    "optimization.enable_gelu_approximation": "0",
    "session.enable_quant_qdq_cleanup": "0",
    "session.load_model_format": "ONNX",
    "session.strict_shape_type_inference": "0",
}


def _refuse(what: str) -> NoReturn:
    raise Refused(f"{what} is not supported by tensorkiln's stand-in for ONNX Runtime")


class _Settings:
    """Refuses an attribute that its class lacks, which would otherwise be set and have no
    effect."""

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and not hasattr(type(self), name):
            raise AttributeError(f"{type(self).__name__} has no option {name!r}")
        super().__setattr__(name, value)


class SessionOptions(_Settings):
    intra_op_num_threads = 0
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath = ""
    enable_profiling = False
    # These have no effect.
    enable_cpu_mem_arena = True
    enable_mem_pattern = True
    enable_mem_reuse = True
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    inter_op_num_threads = 0
    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""
    profile_file_prefix = "onnxruntime_profile_"
    use_deterministic_compute = False
    use_per_session_threads = True

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}
        self._dims: dict[str, int] = {}
        self._external_data: dict[str, bytes] = {}

    def add_session_config_entry(self, key: str, value: str) -> None:
        if not key.startswith(_ACCEPTED_KEYS) and _ACCEPTED_VALUES.get(key) != value:
            _refuse(f"the setting {key}={value}")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"the options have no entry {key!r}")
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dims[name] = size

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._external_data[name] = bytes(buffer)[:length]

    def add_free_dimension_override_by_denotation(self, *arguments: Any) -> None:
        _refuse("add_free_dimension_override_by_denotation")

    def add_initializer(self, *arguments: Any) -> None:
        _refuse("add_initializer")

    def add_external_initializers(self, *arguments: Any) -> None:
        _refuse("add_external_initializers")

    def register_custom_ops_library(self, *arguments: Any) -> None:
        _refuse("register_custom_ops_library")

    def _compile_options(self) -> CompileOptions:
        for name in "optimized_model_filepath", "enable_profiling":
            if getattr(self, name):
                _refuse(name)
        # Below this level, ONNX Runtime too computes quantize and dequantize pairs as they are
        # written.
        is_literal = self.graph_optimization_level < GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        return CompileOptions(
            threads=self.intra_op_num_threads if self.intra_op_num_threads > 0 else None,
            strict=is_literal or self._entries.get(_KEEP_PAIRS) == "1",
            flush_denormals=self._entries.get(_FLUSH) == "1",
        )


class RunOptions(_Settings):
    # These have no effect.
    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""
    only_execute_path_to_fetches = False

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}
        self._token = CancelToken()

    @property
    def terminate(self) -> bool:
        """Setting it stops the runs that have these options."""
        return self._token.is_cancelled

    @terminate.setter
    def terminate(self, stop: bool) -> None:
        if stop:
            self._token.cancel()
        elif self._token.is_cancelled:
            self._token = CancelToken()

    def add_run_config_entry(self, key: str, value: str) -> None:
        if not key.startswith(("memory.", "disable_synchronize_execution_providers")):
            _refuse(f"the setting {key}={value}")
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"the options have no entry {key!r}")
        return self._entries[key]

    def add_active_adapter(self, adapter: Any) -> None:
        _refuse("add_active_adapter")
