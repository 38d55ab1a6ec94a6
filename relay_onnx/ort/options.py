"""The options of sessions and of runs. Those that steer onnxruntime's optimiser, memory or logs have no effect."""

import enum
import operator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from relay_onnx.ort import errors
from relay_onnx.ort.values import OrtValue


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False, kw_only=True)
class _Logging:
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0


@dataclass(slots=True, eq=False, kw_only=True)
class SessionOptions(_Logging):
    intra_op_num_threads: int = 0
    """0 is every core that the process may use."""
    inter_op_num_threads: int = 0
    use_per_session_threads: bool = True
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""

    _config: dict[str, str] = field(default_factory=dict, init=False)
    _sizes_by_name: dict[str, int] = field(default_factory=dict, init=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, init=False)
    _initializers: dict[str, OrtValue] = field(default_factory=dict, init=False)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._config[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return _entry(self._config, key)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self._sizes_by_name[name] = operator.index(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._sizes_by_denotation[denotation.lower()] = operator.index(size)

    def add_initializer(self, name: str, value: OrtValue, /) -> None:
        """It replaces the model's own of that name."""
        self._initializers[name] = value

    def add_external_initializers(self, names: list[str], values: list[OrtValue], /) -> None:
        self._initializers.update(zip(names, values, strict=True))

    def has_providers(self) -> bool:
        return False

    def register_custom_ops_library(self, _path: Any, /) -> NoReturn:
        raise errors.lacking("libraries of custom operators", "relay_onnx.register_op adds an operator")


@dataclass(slots=True, eq=False, kw_only=True)
class RunOptions(_Logging):
    terminate: bool = False
    """It fails runs that start or end while it is set, and interrupts none."""
    only_execute_path_to_fetches: bool = False

    _config: dict[str, str] = field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._config[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return _entry(self._config, key)

    def add_active_adapter(self, _adapter: Any, /) -> NoReturn:
        raise errors.lacking("LoRA adapters", "feed their weights as overridable initializers")


def _entry(config: dict[str, str], key: str) -> str:
    if key not in config:
        raise RuntimeError(f"the options have no entry {key!r}")
    return config[key]
