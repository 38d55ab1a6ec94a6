"""How many threads a model runs on, and in which pool."""

import numbers
import os
import threading
from collections.abc import Callable
from typing import Any

from relay_onnx.errors import InputError

_SHARE_ALL_CORES = -3
_calling_thread = threading.local()


def _usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def thread_count(threads: int | None) -> int:
    """What the user asked for, or every core that this process may use."""
    if threads is None:
        return len(_usable_cores())
    if isinstance(threads, bool) or not isinstance(threads, numbers.Integral) or threads < 1:
        raise InputError(f"`threads` must be a positive integer, or None for every core, not {threads!r}")
    return min(int(threads), len(_usable_cores()))


def use_tvm_pool(threads: int, get_global_func: Callable[[str], Any]) -> None:
    """Set up TVM's own pool, of which each calling thread has one. Call this before every run; repeats are cheap."""
    if getattr(_calling_thread, "threads", None) != threads:
        # Naming the cores keeps TVM from taking only half of them, and from pinning the caller to its own choice.
        get_global_func("runtime.config_threadpool")(_SHARE_ALL_CORES, threads, list(map(str, _usable_cores())))
        _calling_thread.threads = threads
