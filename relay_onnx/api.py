"""from_onnx, build and compile."""

import gc
import os
from collections.abc import Mapping
from typing import Any

from relay_onnx import building
from relay_onnx.building import BuildOptions, Kernels
from relay_onnx.importer import ModelSource, import_model
from relay_onnx.importer.renaming import export_renamed
from relay_onnx.pairing import Pairs
from relay_onnx.passes.precision import Precision
from relay_onnx.records import Paths
from relay_onnx.runtime import Model

_LARGE_BYTES = 1 << 25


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
    module, params = building.dialect().emit(
        imported.graph, imported.signature, imported.params, dict(convert_config or {})
    )
    if sum(x.const.nbytes for node in imported.graph.walk() for x in node.inputs if x.const is not None) > _LARGE_BYTES:
        del imported
        gc.collect()  # the module has its own copy of the weights, and a graph's cycles would keep the original
    if export_node_renamed_model_path is not None:
        export_renamed(model, export_node_renamed_model_path)
    return module, params


def build(
    mod: Any,
    target: Any = "llvm",
    params: Mapping[str, Any] | None = None,
    *,
    tuning_records: Paths | None = None,
    precision: Precision = "float32",
    kernels: Kernels = "auto",
    state: Pairs | None = None,
) -> Model:
    """Compile a module from `from_onnx`, with the params that came with it, and with any files from `tune`.

    `precision` allows the factors of products to be rounded to "bfloat16" or "float16". `kernels` is "own", "tvm" for
    the dialect's own pipeline and schedules, or "auto" for ours unless the module needs TVM's. `state` maps inputs to
    the outputs that are fed back to them, or is "auto" to pair past* with present*.
    """
    return building.build(mod, params or {}, BuildOptions(target, tuning_records, precision, kernels, state))


def compile(
    model: ModelSource,
    target: Any = "llvm",
    *,
    shape: Mapping[str, Any] | None = None,
    dtype: str | Mapping[str, str] | None = None,
    constants: Mapping[str, Any] | None = None,
    tuning_records: Paths | None = None,
    precision: Precision = "float32",
    kernels: Kernels = "auto",
    state: Pairs | None = None,
) -> Model:
    """`from_onnx`, then `build`."""
    mod, params = from_onnx(model, shape, dtype, constants=constants)
    return build(mod, target, params, tuning_records=tuning_records, precision=precision, kernels=kernels, state=state)
