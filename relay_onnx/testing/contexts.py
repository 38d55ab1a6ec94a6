"""The targets that tests run on."""

import os
import platform
import re
from typing import Any

from relay_onnx.errors import InputError

_BASELINE_CPU = "x86-64" if platform.machine().lower() in ("x86_64", "amd64") else "generic"

TARGETS = {"llvm": "llvm", "baseline": f"llvm -mcpu={_BASELINE_CPU}", "cuda": "cuda"}
"""By the names that RELAY_TEST_TARGETS uses: this CPU, a CPU without wide vectors, and a GPU."""


def ctx_list() -> list[tuple[str, Any]]:
    """A target and its TVM device for this CPU, for a baseline CPU, and for CUDA where there is a GPU.

    The environment variable RELAY_TEST_TARGETS narrows the list to some of `llvm`, `baseline` and `cuda`.
    """
    return [(TARGETS[name], _device(name)) for name in target_names()]


def target_names() -> list[str]:
    """The keys of `TARGETS` that are wanted and can run here."""
    setting = os.environ.get("RELAY_TEST_TARGETS", "")
    wanted = {entry.strip() for entry in re.split("[,;]", setting)} - {""} or set(TARGETS)
    if unknown := wanted - {*TARGETS, *TARGETS.values()}:
        raise InputError(f"RELAY_TEST_TARGETS names {min(unknown)!r}; choose from {', '.join(TARGETS)}")
    names = [name for name, target in TARGETS.items() if wanted & {name, target} and _can_run(name)]
    if not names:  # a loop over no targets would pass any test
        raise InputError(f"RELAY_TEST_TARGETS is {setting!r}, which cannot run on this machine")
    return names


def _device(name: str) -> Any:
    import tvm

    return tvm.cuda(0) if name == "cuda" else tvm.cpu(0)


def _can_run(name: str) -> bool:
    from relay_onnx.targets import can_run_cuda

    return name != "cuda" or can_run_cuda()
