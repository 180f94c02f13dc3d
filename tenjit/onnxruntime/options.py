"""The options and providers of a session.

One that cannot change a result is accepted, and one that tenjit cannot honour is an error.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

from tenjit.compiler import auto
from tenjit.errors import UnsupportedError
from tenjit.options import Options

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
#: The entries of a configuration that would make ONNX Runtime load or write something else.
_REFUSED_ENTRIES = (
    "session.model_external_initializers_file_folder_path",
    "session.optimized_model_external_initializers_file_name",
    "ep.context_file_path",
)

Provider = str | tuple[str, Mapping[str, Any]]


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


def _refuse(what: str, advice: str = "") -> NoReturn:
    raise UnsupportedError(f"tenjit cannot honour {what}{advice and ': ' + advice}")


@dataclass(slots=True)
class SessionOptions:
    #: 0 means tenjit's default.
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    _dims: dict[str, int] = field(default_factory=dict)
    _entries: dict[str, str] = field(default_factory=dict)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dims[name] = size

    def add_session_config_entry(self, key: str, value: str) -> None:
        if key in _REFUSED_ENTRIES:
            _refuse(key)
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def register_custom_ops_library(self, path: str) -> NoReturn:
        _refuse("a library of custom ops")

    def add_initializer(self, *_: Any) -> NoReturn:
        _refuse("initializers among the options", "store them in the model")

    add_external_initializers = add_initializer

    def for_tenjit(self, labels: set[str]) -> dict[str, Any]:
        """tenjit's own options, for a model whose inputs have dimensions with these `labels`."""
        if self.enable_profiling:
            _refuse("enable_profiling", "use `tenjit bench --profile`")
        if self.optimized_model_filepath:
            _refuse("optimized_model_filepath", "compilations are cached, and can be exported")
        pinned = {label: size for label, size in self._dims.items() if label in labels}
        return {"threads": self.intra_op_num_threads or None, "dims": pinned}


@dataclass(slots=True)
class RunOptions:
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    only_execute_path_to_fetches: bool = False
    #: It is looked at only when a run starts.
    terminate: bool = False
    _entries: dict[str, str] = field(default_factory=dict)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entries[key]


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    return [CUDA, CPU] if auto.has_gpu(Options()) else [CPU]


def get_device() -> str:
    return "GPU" if CUDA in get_available_providers() else "CPU"


def choose_provider(
    providers: Sequence[Provider] | None, options: Sequence[Mapping[str, Any]] | None
) -> str:
    """The first of `providers` that is available. As in ONNX Runtime, passing one over warns."""
    pairs = [(each, {}) if isinstance(each, str) else each for each in providers or [CPU]]
    for number, (name, settings) in enumerate(pairs):
        if name == CPU or name in get_available_providers():
            settings = options[number] if options else settings
            if name == CUDA and int(settings.get("device_id", 0)):
                _refuse("device_id", "choose the GPU with CUDA_VISIBLE_DEVICES")
            return name
        if number + 1 < len(pairs):
            warnings.warn(f"the provider {name!r} is not available", stacklevel=3)
    _refuse(f"the providers {[name for name, _ in pairs]}", f"it has {get_available_providers()}")
