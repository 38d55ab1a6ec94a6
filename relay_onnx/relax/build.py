"""Compiling a Relax module."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relax

from relay_onnx.core import dtypes
from relay_onnx.core.signature import ATTRIBUTE, Signature
from relay_onnx.errors import InputError, UnsupportedError
from relay_onnx.kernels.choices import VERSION, Choice, Choices
from relay_onnx.kernels.cpu import Cpu
from relay_onnx.kernels.cuda import Cuda
from relay_onnx.kernels.cuda.source import translation_unit
from relay_onnx.kernels.segment import Library
from relay_onnx.relax.bytecode import Program
from relay_onnx.relax.foreign import compile_foreign
from relay_onnx.relax.lift import lift
from relay_onnx.runtime import Artifact, Model
from relay_onnx.targets import parse_target, target_options

KERNELS = f"relax-{VERSION}"


def build(mod: Any, target: Any, params: Mapping[str, Any], tuned: Mapping[str, Choice]) -> Model:
    choices = Choices(tuned)
    model = Model(compile_module(mod, target, params, choices)[0])
    if tuned and tuned.keys().isdisjoint(choices.made):
        warnings.warn("no tuning record is for a kernel of this model; was it tuned with other shapes?", stacklevel=3)
    for kernel, knobs in choices.made.items():
        if knobs.is_misfit:
            warnings.warn(f"ignoring what does not fit its kernel in the tuning record for {kernel}", stacklevel=3)
    return model


def listing(mod: Any, target: Any, tuned: Mapping[str, Choice], stage: str) -> str:
    """The kernels as "tir", the CPU's code as "asm", or the GPU's as "cuda"."""
    artifact, library = compile_module(mod, target, {}, Choices(tuned))
    if stage == "asm":
        return "\n".join(part.inspect_source("s") for part in artifact.module.imports if part.kind == "llvm")
    if stage == "cuda":
        assert isinstance(library.device, Cuda)
        return translation_unit(library.device.kernels)
    return str(tvm.IRModule(library.functions))


def compile_module(
    mod: Any, target: Any, params: Mapping[str, Any], choices: Choices | None = None, *, profile: bool = False
) -> tuple[Artifact, Library]:
    """With `profile`, the program has one more output: the nanoseconds spent in each of `Library.timed`."""
    if not isinstance(mod, tvm.IRModule) or ATTRIBUTE not in (mod.attrs or {}):
        raise InputError("build takes a module that from_onnx has made")
    signature, target = Signature.of(mod), parse_target(target)
    choices = choices or Choices()
    device = Cpu(target, choices) if target.kind.name == "llvm" else Cuda(target)
    library = Library(device, timed=[] if profile else None)
    program = Program(device.lower(lift(mod, _bound_params(mod, signature, params))), library)
    if isinstance(device, Cuda) and (profile or program.foreign):
        what = "profiling is" if profile else "the operators and functions that a pass has added to the module are"
        raise UnsupportedError(f"{what} supported only on the CPU")

    builder = relax.ExecBuilder()
    program.emit(builder)
    kernels = library.compile()
    others = compile_foreign(mod, program.foreign, builder, target, choices) if program.foreign else []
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
