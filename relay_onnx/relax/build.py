"""Compiling a Relax module."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.relax import vm_build

from relay_onnx.core import dtypes
from relay_onnx.core.signature import ATTRIBUTE, Signature
from relay_onnx.errors import InputError, UnsupportedError
from relay_onnx.kernels.cpu import Cpu
from relay_onnx.kernels.cuda import Cuda
from relay_onnx.kernels.segment import Library
from relay_onnx.relax.bytecode import Program
from relay_onnx.relax.lift import lift
from relay_onnx.runtime import Artifact, Model
from relay_onnx.targets import parse_target, target_options


def build(mod: Any, target: Any, params: Mapping[str, Any]) -> Model:
    return Model(compile_module(mod, target, params)[0])


def compile_module(
    mod: Any, target: Any, params: Mapping[str, Any], *, profile: bool = False
) -> tuple[Artifact, Library]:
    """With `profile`, the program has one more output: the nanoseconds spent in each of `Library.timed`."""
    if not isinstance(mod, tvm.IRModule) or ATTRIBUTE not in (mod.attrs or {}):
        raise InputError("build takes a module that from_onnx has made")
    signature, target = Signature.from_json(str(mod.attrs[ATTRIBUTE])), parse_target(target)
    device = Cpu(target) if target.kind.name == "llvm" else Cuda(target)
    library = Library(device, timed=[] if profile else None)
    program = Program(device.lower(lift(mod, _bound_params(mod, signature, params))), library)
    if isinstance(device, Cuda) and (profile or program.foreign):
        what = "profiling is" if profile else "the operators and functions that a pass has added to the module are"
        raise UnsupportedError(f"{what} supported only on the CPU")

    builder = relax.ExecBuilder()
    program.emit(builder)
    kernels = device.compile(library.functions)
    others = _compile_foreign(mod, program.foreign, builder, target) if program.foreign else []
    executable = relax._ffi_api.VMLink(builder, target, kernels, others, {})
    artifact = Artifact("relax", executable, signature, target_options(target), [library.weights.block()])
    if isinstance(device, Cuda):
        artifact = replace(artifact, details={"kernels": [k.name for k in device.kernels]}, fatbin=device.fatbin())
    return artifact, library


def _bound_params(mod: Any, signature: Signature, params: Mapping[str, Any]) -> dict[str, Any]:
    """The weights by the names of the main function's parameters. A pass may have bound some already."""
    wanted = {port.name: port for port in signature.params}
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


def _compile_foreign(mod: Any, functions: Mapping[str, Any], builder: Any, target: Any) -> list[Any]:
    """Add functions to the program by TVM's own pipeline, and give the modules that hold their kernels."""
    rest = tvm.IRModule(
        {name: function for name, function in mod.functions.items() if name.name_hint != "main"}, attrs=mod.attrs
    )
    for name, function in functions.items():
        rest[name] = function
    with target:
        rest = relax.transform.DeadCodeElimination()(relax.transform.Normalize()(rest))
        rest = vm_build._vmcodegen(builder, relax.get_pipeline("default")(rest))
    kernels = vm_build._filter_tir(rest)
    return [*([tvm.tirx.build(kernels, target)] if kernels else []), *mod.attrs.get("external_mods", [])]
