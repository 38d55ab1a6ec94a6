"""How many threads a model runs on."""

import numbers
import os

from relay_onnx.errors import InputError
from relay_onnx.runtime.cgroups import cpu_quota


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def thread_count(threads: int | None) -> int:
    """What the user asked for, or every core that this process may use."""
    if threads is None:
        return int(min(len(usable_cores()), cpu_quota()))
    if isinstance(threads, bool) or not isinstance(threads, numbers.Integral) or threads < 1:
        raise InputError(f"`threads` must be a positive integer, or None for every core, not {threads!r}")
    return min(int(threads), len(usable_cores()))
