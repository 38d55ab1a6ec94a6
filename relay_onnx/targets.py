"""Targets as users give them, as the dict that either version of TVM accepts. One may hold several CPU levels."""

import difflib
import functools
import json
import re
import shlex
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import tvm

from relay_onnx.errors import Error, InputError, ToolchainError, UnsupportedError
from relay_onnx.runtime import cpu, gpu
from relay_onnx.runtime.platforms import EXAMPLES, Platform, architecture_of, host_platform

_LIST_OPTIONS = {"keys", "libs", "mattr"}

_MAX_LEVELS = 8

Products: TypeAlias = Literal["float32", "crossed", "int8", "bfloat16"]
"""The factors of a model's matrix products, which decide what instructions it can use."""


class _Portable(NamedTuple):
    mcpu: str
    mattr: tuple[str, ...] = ()
    serves: Products | None = None
    """It is left out of other models, where it would only add to the time and the size."""


_PORTABLE = {
    "x86_64": (
        _Portable("x86-64"),
        _Portable("x86-64-v3"),
        _Portable("x86-64-v3", ("+avxvnni",), "int8"),
        _Portable("x86-64-v4", (), "float32"),
        _Portable("x86-64-v4", ("+avx512vnni",), "int8"),
        _Portable("znver4", (), "crossed"),
        _Portable("znver4", (), "bfloat16"),
        _Portable("x86-64-v4", ("+avx512vnni", "+avx512bf16", "+amx-tile", "+amx-bf16"), "bfloat16"),
    ),
    "aarch64": (
        _Portable("generic"),
        _Portable("generic", ("+dotprod",), "int8"),
        _Portable("generic", ("+dotprod", "+bf16"), "bfloat16"),
    ),
}

_LLVM_TRIPLES = {"windows": "{}-pc-windows-gnu", "macos": "{}-apple-macos{}", "wasm": "{}-unknown-unknown"}
"""LLVM reads a triple by position, and takes one that it cannot read for Linux."""

_ARCHITECTURES = ("x86_64", "aarch64", "wasm32")


def parse_levels(target: Any, products: Collection[str] = ("float32",)) -> list[Any]:
    """A `tvm.target.Target` for each CPU level, the lowest first.

    It takes one of those, a dict, or a string such as `llvm -mcpu=x86-64,x86-64-v3` or `portable`. The levels
    of that depend on the model's `Products`.
    """
    options = _options(target)
    if options.get("kind") == "wasm32":
        options |= {"kind": "llvm", "mtriple": "wasm32"}
    if options.get("kind") not in ("llvm", "cuda", "portable"):
        raise UnsupportedError(f"the target {target!r} is not supported; use llvm, portable, wasm32 or cuda")
    try:
        if options["kind"] == "cuda":
            return [tvm.target.Target(_for_gpu(options))]
        wanted = _portable(options, products) if options["kind"] == "portable" else _listed(options)
        levels = {cpu.required_by(level): level for level in map(_for_cpu, wanted)}
        return [tvm.target.Target(levels[needs]) for needs in sorted(levels, key=lambda needs: len(needs.features))]
    except Error:
        raise
    except Exception as error:  # the type differs between versions of TVM
        raise InputError(f"the target {target!r} is not valid: {str(error).strip().splitlines()[-1]}") from None


def parse_target(target: Any) -> Any:
    """For what can have only one CPU level."""
    first, *others = parse_levels(target)
    if others:
        raise UnsupportedError(
            f"{target!r} has several CPU levels, and TVM's own kernels, tuning and profiling take one; "
            "name it with 'llvm -mcpu=...'"
        )
    return first


def lowest_level(target: Any) -> Any:
    return parse_levels(target)[0]


def target_options(target: Any) -> dict[str, Any]:
    """A `tvm.target.Target` as plain Python values, without those that TVM works out from the others."""
    return {str(name): _plain(value) for name, value in target.export().items() if not name.startswith("feature.")}


def level_name(options: Mapping[str, Any]) -> str:
    return "".join([options.get("mcpu", "generic"), *(name for name in options.get("mattr", ()) if name[0] == "+")])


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
    if Platform.of(options).system != "linux":
        raise UnsupportedError("the target cuda is supported only on Linux")
    if "arch" not in options:
        options["arch"] = card.architecture if (card := gpu.find()) else "sm_80"
    return options


def _listed(options: dict[str, Any]) -> list[dict[str, Any]]:
    if "," not in str(options.get("mcpu")):
        return [options]
    names = list(filter(None, map(str.strip, options["mcpu"].split(","))))
    if not 0 < len(names) <= _MAX_LEVELS:
        raise InputError(f"-mcpu lists {len(names)} CPUs, and a library holds from 1 to {_MAX_LEVELS}")
    return [options | {"mcpu": name} for name in names]


def _portable(options: dict[str, Any], products: Collection[str]) -> list[dict[str, Any]]:
    for name in {"mcpu", "mattr"} & set(options):
        raise InputError(
            f"the target portable chooses its own CPUs, and takes no -{name}; list yours after llvm -mcpu="
        )
    options = options | {"kind": "llvm"}
    platform = Platform.of(options)
    if platform.architecture not in _PORTABLE or (platform.architecture, platform.system) == ("aarch64", "macos"):
        return [{"mtriple": str(platform)} | options]
    levels = (level for level in _PORTABLE[platform.architecture] if level.serves in (None, *products))
    return [options | {"mcpu": level.mcpu, "mattr": list(level.mattr)} for level in levels]


def _for_cpu(options: dict[str, Any]) -> dict[str, Any]:
    """Check the CPU and its features, about which LLVM only warns, and spell out those that it would get wrong."""
    is_host = options.get("mcpu") == "native" or not {"mcpu", "mtriple", "mattr"} & set(options)
    platform = _checked_platform(options)
    architecture = platform.architecture
    if platform.system != "linux":
        options["mtriple"] = _LLVM_TRIPLES[platform.system].format(architecture, platform.version)
    triple = str(options.get("mtriple") or tvm.target.codegen.llvm_get_system_triple())
    if is_host and architecture != host_platform().architecture:
        raise InputError(f"-mcpu=native means this machine's CPU, which is not for -mtriple={triple}")
    if is_host:
        is_unlisted = architecture == "x86_64" and cpu.host_features() is None
        options["mcpu"] = cpu.host_generation() if is_unlisted else str(tvm.target.codegen.llvm_get_system_cpu())
    elif (architecture, platform.system) == ("aarch64", "macos"):
        options.setdefault("mcpu", "apple-a14")  # the cores of the M1
    if not is_host and options.get("mcpu", "generic") not in (known := _cpu_names(triple)):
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
    if architecture == "wasm32":
        corrections.append("+simd128")
        options["vector-width"] = 128  # or TVM warns that it assumes as much
    corrections += _host_corrections(defaults) if is_host else []
    if attributes := [attribute for attribute in corrections if attribute not in given] + given:
        options["mattr"] = attributes
    return options


def _checked_platform(options: Mapping[str, Any]) -> Platform:
    """LLVM crashes on a triple that it does not know."""
    triple = options.get("mtriple")
    architecture = architecture_of(str(triple or host_platform()))
    if architecture not in {*_ARCHITECTURES, host_platform().architecture}:
        raise UnsupportedError(f"-mtriple={triple} is not supported; use one like {EXAMPLES}")
    platform = Platform.of(options)
    if platform.system == "windows" and (architecture, platform.abi) != ("x86_64", "gnu"):
        raise UnsupportedError(f"{platform} is not supported; for a DLL, use x86_64-windows-gnu")
    if architecture in _ARCHITECTURES and architecture not in _llvm_backends():
        raise ToolchainError(
            f"the installed TVM was built with an LLVM that lacks {architecture}; "
            "compile for it in an environment with the package apache-tvm"
        )
    return platform


@functools.cache
def _llvm_backends() -> frozenset[str]:
    return frozenset(map(str, tvm.target.codegen.llvm_get_targets()))


def _host_corrections(defaults: frozenset[str]) -> list[str]:
    """LLVM goes by the CPU's name, but virtual machines and cheaper models lack features that the name implies."""
    present = cpu.host_features()
    if present is None:
        return []
    names = cpu.FEATURES.get(host_platform().architecture, {})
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
        kind, *flags = shlex.split(re.sub(r",\s+(?=[\w+])", ",", target))
    except (AttributeError, ValueError):
        raise InputError(f"{target!r} is not a target; try 'llvm' or 'cuda'") from None
    options: dict[str, Any] = {"kind": kind}
    for flag in flags:
        name, _, text = flag.lstrip("-").partition("=")
        options[name] = text.split(",") if name in _LIST_OPTIONS else int(text) if text.isdigit() else text or True
    return options
