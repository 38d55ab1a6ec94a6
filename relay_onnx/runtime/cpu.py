"""What compiled code needs of a CPU, and what this CPU has."""

import functools
import importlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from relay_onnx.errors import LibraryError
from relay_onnx.runtime.platforms import Platform, host_platform, host_target


def _names(same: str, different: dict[str, str]) -> dict[str, str]:
    return {name: name for name in same.split()} | different


FEATURES = {
    "x86_64": _names(
        "ssse3 sse4a popcnt movbe adx bmi2 tbm avx f16c fma fma4 xop avx2 gfni"
        " avx512f avx512cd avx512bw avx512dq avx512vl avx512ifma avx512vbmi",
        {
            "sse3": "pni",
            "sse4.1": "sse4_1",
            "sse4.2": "sse4_2",
            "bmi": "bmi1",
            "lzcnt": "abm",
            "avxvnni": "avx_vnni",
            "amx-tile": "amx_tile",
            "amx-bf16": "amx_bf16",
            **{f"avx512{name}": f"avx512_{name}" for name in ("vbmi2", "vnni", "bitalg", "vpopcntdq", "bf16", "fp16")},
        },
    ),
    "aarch64": _names(
        "i8mm bf16 sha3 sve sve2 sme flagm cssc mops",
        {
            "neon": "asimd",
            "crc": "crc32",
            "lse": "atomics",
            "rdm": "asimdrdm",
            "fullfp16": "asimdhp",
            "fp16fml": "asimdfhm",
            "dotprod": "asimddp",
            "rcpc": "lrcpc",
            "jsconv": "jscvt",
            "complxnum": "fcma",
            "fptoint": "frint",
        },
    ),
}
"""The optional instructions that LLVM or our kernels may choose: its name for each, and Linux's.

native/library/features_*.h find them on the CPU.
"""

UNLISTED = frozenset({"avxifma", "avxneconvert", "avxvnniint8", "avxvnniint16", "avx10.2", "egpr", "push2pop2", "ppx",
                      "ndd", "ccmp", "nf", "cf", "zu"})  # fmt: skip
"""More such instructions, which Linux does not list, so that a library could not tell whether it may use them."""


@dataclass(frozen=True)
class CpuNeeds:
    architecture: str
    features: tuple[str, ...]
    """By their names in /proc/cpuinfo."""


@functools.cache
def host_features() -> frozenset[str] | None:
    """None where the system does not say."""
    if host_platform().system != "linux":
        return None
    try:
        with Path("/proc/cpuinfo").open() as lines:
            line = next(line for line in lines if line.startswith(("flags", "Features")))
    except (OSError, StopIteration):
        return None
    return frozenset(line.partition(":")[2].split())


def host_generation() -> str:
    """An x86 CPU as LLVM's name for what it can run, where the system does not list its features."""
    found = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    signs = {
        "cascadelake": ("AVX512VL", "AVX512BW", "AVX512VNNI"),
        "x86-64-v4": ("AVX512VL", "AVX512BW"),
        "x86-64-v3": ("AVX2", "FMA3"),
        "x86-64-v2": ("SSE42", "POPCNT"),
    }
    return next((name for name, features in signs.items() if all(map(found.get, features))), "x86-64")


def llvm_features(target: Mapping[str, Any]) -> frozenset[str]:
    """Everything that a target switches on, by LLVM's names. This needs TVM's compiler."""
    return _llvm_features(target.get("mtriple"), target.get("mcpu"), tuple(target.get("mattr", ())))


@functools.cache
def _llvm_features(triple: str | None, cpu: str | None, attributes: Iterable[str]) -> frozenset[str]:
    import tvm

    options = {"kind": "llvm", "mtriple": triple, "mcpu": cpu, "mattr": list(attributes)}
    target = tvm.target.Target({name: value for name, value in options.items() if value})
    return frozenset(map(str, tvm.target.codegen.llvm_get_cpu_features(target)))


def required_by(target: Mapping[str, Any]) -> CpuNeeds:
    architecture = Platform.of(target).architecture
    enabled = llvm_features(host_target(target))
    return CpuNeeds(
        architecture, tuple(name for llvm, name in FEATURES.get(architecture, {}).items() if llvm in enabled)
    )


def require(cpu: CpuNeeds, what: str) -> None:
    """Refuse code that would die here of an illegal instruction."""
    present = host_features()
    if present is not None and (missing := [name for name in cpu.features if name not in present]):
        raise LibraryError(
            f"{what} needs CPU features that this machine lacks: {', '.join(missing)}; "
            "compile it here with the target 'llvm', or for any CPU with 'portable'"
        )
