"""from_onnx, build and compile."""

import gc
import importlib
import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from relay_onnx.backends.choices import Choice
from relay_onnx.errors import InputError
from relay_onnx.importer import ModelSource, import_model
from relay_onnx.importer.renaming import export_renamed
from relay_onnx.records import Paths, Records, RecordScope
from relay_onnx.runtime import Model
from relay_onnx.runtime.installed import installed_dialect
from relay_onnx.targets import parse_target, target_options

_LARGE_BYTES = 1 << 25


def _dialect() -> ModuleType:
    return importlib.import_module(f"relay_onnx.dialects.{installed_dialect()}")


def records_for(target: Any) -> Records:
    """None yet, but with the scope of this target and the installed TVM."""
    return Records(RecordScope.of(_dialect().KERNELS, target_options(parse_target(target))))


def tuned_choices(target: Any, paths: Paths | None) -> dict[str, Choice]:
    return {} if paths is None else records_for(target).read(paths).chosen()


def from_onnx(
    model: ModelSource,
    shape: Mapping[str, Any] | None = None,
    dtype: str | Mapping[str, str] | None = "float32",
    opset: int | None = None,
    freeze_params: bool = True,
    convert_config: Mapping[str, Any] | None = None,
    export_node_renamed_model_path: str | os.PathLike[str] | None = None,
    *,
    constants: Mapping[str, Any] | None = None,
) -> tuple[Any, dict[str, Any]]:
    """Import a model as a `tvm.IRModule`, and give the weights that were not frozen into it.

    `shape` maps an input's name to its shape, or an open dim's name to a size. A string `dtype` fills in missing
    input types, and a dict changes what the caller feeds. `constants` freezes inputs to the given arrays.
    `export_node_renamed_model_path` is a folder for a copy of the model whose nodes are named as spans name them.
    """
    imported = import_model(model, shape, dtype, opset, freeze_params, constants)
    module, params = _dialect().emit(imported.graph, imported.signature, imported.params, dict(convert_config or {}))
    if sum(x.const.nbytes for node in imported.graph.walk() for x in node.inputs if x.const is not None) > _LARGE_BYTES:
        del imported
        gc.collect()  # the module has its own copy of the weights, and a graph's cycles would keep the original
    if export_node_renamed_model_path is not None:
        export_renamed(model, export_node_renamed_model_path)
    return module, params


def build(
    mod: Any, target: Any = "llvm", params: Mapping[str, Any] | None = None, *, tuning_records: Paths | None = None
) -> Model:
    """Compile a module from `from_onnx`, with the params that came with it, and with any files from `tune`."""
    model: Model = _dialect().build(mod, target, dict(params or {}), tuned_choices(target, tuning_records))
    return model


def listing(mod: Any, target: Any, stage: str, tuning_records: Paths | None) -> str:
    """What `build` makes of a module, as "tir", "asm" or "cuda"."""
    if stage == "cuda" and parse_target(target).kind.name != "cuda":
        raise InputError("there is CUDA source only for the target cuda")
    return str(_dialect().listing(mod, target, tuned_choices(target, tuning_records), stage))


def compile(
    model: ModelSource,
    target: Any = "llvm",
    *,
    shape: Mapping[str, Any] | None = None,
    dtype: str | Mapping[str, str] | None = None,
    constants: Mapping[str, Any] | None = None,
    tuning_records: Paths | None = None,
) -> Model:
    """`from_onnx`, then `build`."""
    mod, params = from_onnx(model, shape, dtype, constants=constants)
    return build(mod, target, params, tuning_records=tuning_records)
