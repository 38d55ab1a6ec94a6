"""Measuring the choices that kernels have, on this machine or on others."""

import importlib
import math
import numbers
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import tvm

from relay_onnx import api
from relay_onnx.backends.choices import OWN_KERNELS
from relay_onnx.building import BuildOptions, Kernels, dialect, records_for
from relay_onnx.codegen.toolchain import find_compiler
from relay_onnx.core.dtypes import Array
from relay_onnx.errors import InputError, UnsupportedError
from relay_onnx.importer import ModelSource
from relay_onnx.runtime import cpu, platforms
from relay_onnx.runtime.inputs import InputChecker
from relay_onnx.runtime.installed import installed_dialect
from relay_onnx.runtime.paths import as_path
from relay_onnx.seeding import seeded_inputs
from relay_onnx.signature import ATTRIBUTE, Signature
from relay_onnx.targets import parse_target, target_options
from relay_onnx.tuning.fleet import Fleet
from relay_onnx.tuning.machines import Machines, ThisMachine
from relay_onnx.tuning.run import Run, TuningReport

__all__ = ["TuningReport", "tune"]


def tune(
    model: ModelSource | Any,
    records: str | os.PathLike[str],
    target: Any = "llvm",
    *,
    budget: float = 300,
    shape: Mapping[str, Any] | None = None,
    dtype: str | Mapping[str, str] | None = None,
    constants: Mapping[str, Any] | None = None,
    inputs: Mapping[str, Any] | None = None,
    threads: int | None = None,
    cc: str | os.PathLike[str] | None = None,
    rpc_tracker: str | None = None,
    rpc_key: str | None = None,
    progress: Callable[[TuningReport], object] | None = None,
    kernels: Kernels = "auto",
) -> TuningReport:
    """Look for faster kernels for about `budget` seconds, adding to the file `records` and going on from what it holds.

    `model` is what `compile` takes, or a module from `from_onnx`. `progress` is called after each trial.
    """
    started = time.monotonic()
    path = as_path(records)
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not 0 < budget < math.inf:
        raise InputError(f"the budget must be a positive number of seconds, not {budget!r}")
    options = target_options(parse_target(target))
    if options["kind"] != "llvm":
        raise UnsupportedError("tuning is supported only for CPUs")
    compiler = find_compiler(options, cc)
    is_autotvm = _is_for_autotvm(BuildOptions(options, kernels=kernels), rpc_tracker is not None)
    known = records_for(options, dialect().KERNELS if is_autotvm else OWN_KERNELS)
    if path.exists():
        known.read(path)
    with _machines(target, options, threads, rpc_tracker, rpc_key) as machines:
        module = _module(model, shape, dtype, constants)
        arrays = _arrays(module, inputs)
        known.append(path, [])  # a file that cannot be written shows now, and not after the first trial
        run = Run(known, path, machines, compiler, started, float(budget), progress)
        importlib.import_module(f"{__name__}.{'autotvm' if is_autotvm else 'own'}").tune(run, module, options, arrays)
    return run.report()


def _is_for_autotvm(options: BuildOptions, is_remote: bool) -> bool:
    if installed_dialect() == "relax":
        if options.kernels == "tvm":
            raise UnsupportedError("on Relax, only our own kernels are tuned")
        return False
    if is_remote and options.kernels == "own":
        raise UnsupportedError("Relay's RPC servers cannot call our libraries, so only TVM's kernels are tuned there")
    return is_remote or options.kernels == "tvm"


def _machines(target: Any, options: Any, threads: int | None, tracker: str | None, key: str | None) -> Machines:
    if tracker is None and key is None:
        platforms.require(platforms.Platform.of(options), "what would be measured here")
        cpu.require(cpu.required_by(options), "what would be measured here")
        return ThisMachine(threads)
    if tracker is None or key is None:
        raise InputError("measuring on other machines takes both the RPC tracker and the key of its servers")
    if isinstance(target, str) and target.strip() == "llvm":
        raise InputError("the target 'llvm' means this CPU; name that of the servers, as in 'llvm -mcpu=x86-64-v3'")
    return Fleet(tracker, key, threads)


def _module(model: Any, shape: Any, dtype: Any, constants: Any) -> Any:
    if not isinstance(model, tvm.IRModule):
        return api.from_onnx(model, shape, dtype, constants=constants)[0]
    if ATTRIBUTE not in (model.attrs or {}):
        raise InputError("tune takes a model, or a module that from_onnx has made")
    if Signature.of(model).params:
        raise InputError("tune needs the weights within the module; import it with freeze_params=True")
    if shape or dtype or constants:
        raise InputError("a module is imported already; `shape`, `dtype` and `constants` belong to from_onnx")
    return model


def _arrays(module: Any, inputs: Mapping[str, Any] | None) -> list[Array]:
    signature = Signature.of(module)
    ports = signature.inputs
    if inputs is None:
        if names := dict.fromkeys(repr(dim) for port in ports for dim in port.shape if isinstance(dim, str)):
            raise InputError(
                f"what is fastest depends on the size of {', '.join(names)}; "
                "fix the shape, or give inputs of a typical size to keep it open"
            )
        inputs = seeded_inputs(ports)
    return InputChecker(signature)(inputs)
