"""Compiling a Relax module."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm

from relay_onnx.backends.building import Compilation, compile_graph
from relay_onnx.backends.choices import VERSION, Choice, Choices
from relay_onnx.codegen import linking
from relay_onnx.codegen.artifact import TvmArtifact
from relay_onnx.core import dtypes
from relay_onnx.core.dtypes import Array
from relay_onnx.dialects.relax.foreign import ForeignKernels, NeedsTvm
from relay_onnx.dialects.relax.lift import lift
from relay_onnx.errors import InputError, UnsupportedError
from relay_onnx.runtime import Model
from relay_onnx.signature import ATTRIBUTE, Signature
from relay_onnx.targets import parse_target, target_options

KERNELS = f"relax-{VERSION}"


def build(mod: Any, target: Any, params: Mapping[str, Any], tuned: Mapping[str, Choice]) -> Model:
    choices = Choices(tuned)
    try:
        model = Model(compile_module(mod, target, params, choices).artifact)
    except NeedsTvm as error:
        if parse_target(target).kind.name != "llvm":
            raise
        warnings.warn(f"{error}, so TVM builds the whole module, with its own unscheduled kernels", stacklevel=3)
        return Model(_built_by_tvm(mod, target, params))
    if choices.unscheduled_names:
        names = ", ".join(sorted(choices.unscheduled_names))
        warnings.warn(f"a pass has left operators that run unscheduled, and so slowly: {names}", stacklevel=3)
    if tuned and tuned.keys().isdisjoint(choices.made):
        warnings.warn("no tuning record is for a kernel of this model; was it tuned with other shapes?", stacklevel=3)
    for kernel, knobs in choices.made.items():
        if knobs.is_misfit:
            warnings.warn(f"ignoring what does not fit its kernel in the tuning record for {kernel}", stacklevel=3)
    return model


def listing(mod: Any, target: Any, tuned: Mapping[str, Choice], stage: str) -> str:
    return compile_module(mod, target, {}, Choices(tuned)).listing(stage)


def compile_module(
    mod: Any, target: Any, params: Mapping[str, Any], choices: Choices | None = None, *, profile: bool = False
) -> Compilation:
    if not isinstance(mod, tvm.IRModule) or ATTRIBUTE not in (mod.attrs or {}):
        raise InputError("build takes a module that from_onnx has made")
    target = parse_target(target)
    choices = choices or Choices()
    linking.prepare_runtime(target_options(target))
    weights = _bound_params(mod, params)
    foreign = ForeignKernels(target, choices)
    return compile_graph(lift(mod, weights, foreign), Signature.of(mod), "relax", target, choices, profile=profile)


def _built_by_tvm(mod: Any, target: Any, params: Mapping[str, Any]) -> TvmArtifact:
    target = parse_target(target)
    weights = {name: tvm.runtime.tensor(array) for name, array in _bound_params(mod, params).items()}
    try:
        executable = tvm.compile(tvm.relax.transform.BindParams("main", weights)(mod), target)
    except Exception as error:  # the type depends on the pass that fails
        raise UnsupportedError(f"TVM cannot compile this module: {str(error).strip().splitlines()[-1]}") from error
    return TvmArtifact("relax", executable.mod, Signature.of(mod), target_options(target))


def _bound_params(mod: Any, params: Mapping[str, Any]) -> dict[str, Array]:
    """The weights by the names of the main function's parameters. A pass may have bound some already."""
    wanted = {port.name: port for port in Signature.of(mod).params}
    unbound = [variable.name for variable in mod["main"].params if variable.name in wanted]
    if unknown := set(params) - set(wanted):
        raise InputError(f"`params` names {min(unknown)!r}, which is not a param of the module")
    if missing := set(unbound) - set(params):
        raise InputError(f"the param {min(missing)!r} is missing; pass the params that from_onnx returned")
    arrays = {
        name: np.asarray(params[name].numpy() if hasattr(params[name], "numpy") else params[name]) for name in unbound
    }
    for name, array in arrays.items():
        stored = dtypes.storage(np.dtype(wanted[name].dtype))
        if array.shape != wanted[name].shape or dtypes.storage(array.dtype) != stored:
            expected, given = (f"{item.dtype}{list(item.shape)}" for item in (wanted[name], array))
            raise InputError(f"the param {name!r} must be {expected}, not {given}")
        arrays[name] = array.view(stored)
    return arrays
