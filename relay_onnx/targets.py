"""Targets as users give them, as the dict that either version of TVM accepts."""

import difflib
import functools
import json
import shlex
from collections.abc import Mapping
from typing import Any

import tvm

from relay_onnx.errors import Error, InputError, UnsupportedError
from relay_onnx.runtime import cpu, gpu

_LIST_OPTIONS = {"keys", "libs", "mattr"}


def parse_target(target: Any) -> Any:
    """A `tvm.target.Target` from one, from a dict, or from a string such as `llvm -mcpu=x86-64-v3`."""
    options = _options(target)
    if options.get("kind") not in ("llvm", "cuda"):
        raise UnsupportedError(f"the target {target!r} is not supported; use llvm or cuda")
    try:
        return tvm.target.Target(_for_cpu(options) if options["kind"] == "llvm" else _for_gpu(options))
    except Error:
        raise
    except Exception as error:  # the type differs between versions of TVM
        raise InputError(f"the target {target!r} is not valid: {str(error).strip().splitlines()[-1]}") from None


def target_options(target: Any) -> dict[str, Any]:
    """A `tvm.target.Target` as plain Python values, without those that TVM works out from the others."""
    return {str(name): _plain(value) for name, value in target.export().items() if not name.startswith("feature.")}


def can_run_cuda() -> bool:
    return gpu.find() is not None


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return str(value)
    if hasattr(value, "items"):
        return {str(name): _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if hasattr(value, "__len__") else getattr(value, "value", value)


def _for_gpu(options: dict[str, Any]) -> dict[str, Any]:
    """Without -arch, the target is this machine's GPU, or if it has none, any from Ampere on."""
    if "arch" not in options:
        options["arch"] = card.architecture if (card := gpu.find()) else "sm_80"
    return options


def _for_cpu(options: dict[str, Any]) -> dict[str, Any]:
    """Check the CPU and its features, about which LLVM only warns, and spell out those that it would get wrong."""
    is_host = options.get("mcpu") == "native" or not {"mcpu", "mtriple", "mattr"} & set(options)
    triple = str(options.get("mtriple") or tvm.target.codegen.llvm_get_system_triple())
    architecture = cpu.architecture_of(triple)
    if architecture not in {*cpu.FEATURES, cpu.host_architecture()}:  # LLVM crashes on a triple that it does not know
        raise UnsupportedError(f"-mtriple={triple} is not supported; use x86_64-linux-gnu or aarch64-linux-gnu")
    if is_host and architecture != cpu.host_architecture():
        raise InputError(f"-mcpu=native means this machine's CPU, which is not for -mtriple={triple}")
    if is_host:
        options["mcpu"] = str(tvm.target.codegen.llvm_get_system_cpu())
    elif options.get("mcpu", "generic") not in (known := _cpu_names(triple)):
        close = difflib.get_close_matches(str(options["mcpu"]), known, 1)
        hint = f"did you mean {close[0]}?" if close else "a CPU of another architecture needs -mtriple too"
        raise InputError(f"-mcpu={options['mcpu']} is not a CPU that LLVM knows for {architecture}; {hint}")

    given = options.pop("mattr", [])
    given = given.split(",") if isinstance(given, str) else list(map(str, given))
    for attribute in given:
        if not attribute.startswith(("+", "-")):
            raise InputError(f"each feature in -mattr starts with + or -, but {attribute!r} does not")
        if attribute[0] == "+" and attribute[1:] not in cpu.llvm_features(options | {"mattr": [attribute]}):
            raise InputError(f"-mattr names {attribute}, which LLVM does not know for {architecture}")
    defaults = cpu.llvm_features(options)
    corrections = [f"-{name}" for name in sorted(defaults & cpu.UNLISTED)] if architecture == "x86_64" else []
    corrections += _host_corrections(defaults) if is_host else []
    if attributes := [attribute for attribute in corrections if attribute not in given] + given:
        options["mattr"] = attributes
    return options


def _host_corrections(defaults: frozenset[str]) -> list[str]:
    """LLVM goes by the CPU's name, but virtual machines and cheaper models lack features that the name implies."""
    present = cpu.host_features()
    if present is None:
        return []
    names = cpu.FEATURES.get(cpu.host_architecture(), {})
    extra = [f"+{llvm}" for llvm, name in names.items() if name in present and llvm not in defaults]
    return extra + [f"-{llvm}" for llvm, name in names.items() if name not in present and llvm in defaults]


@functools.cache
def _cpu_names(triple: str) -> list[str]:
    target = tvm.target.Target({"kind": "llvm", "mtriple": triple})
    return ["generic", *map(str, tvm.target.codegen.llvm_get_cpu_archlist(target))]


def _options(target: Any) -> dict[str, Any]:
    if isinstance(target, tvm.target.Target):
        return target_options(target)
    if isinstance(target, Mapping):
        return dict(target)
    try:
        if target.lstrip().startswith("{"):
            return dict(json.loads(target))
        kind, *flags = shlex.split(target)
    except (AttributeError, ValueError):
        raise InputError(f"{target!r} is not a target; try 'llvm' or 'cuda'") from None
    options: dict[str, Any] = {"kind": kind}
    for flag in flags:
        name, _, text = flag.lstrip("-").partition("=")
        options[name] = text.split(",") if name in _LIST_OPTIONS else int(text) if text.isdigit() else text or True
    return options
