"""TVM's own pool of threads, for code that does not have ours."""

import os
import threading
from collections.abc import Callable
from typing import Any

from relay_onnx.runtime.threads import usable_cores

_SHARE_ALL_CORES = -3


class _TvmPool(threading.local):
    configure: Any = None
    threads = 0
    is_orphaned = False

    def resize(self, threads: int) -> None:
        # Naming the cores keeps TVM from taking only half of them, and from pinning the caller to its own choice.
        self.configure(_SHARE_ALL_CORES, threads, list(map(str, usable_cores())))
        self.threads = threads


_pool = _TvmPool()


def use_tvm_pool(threads: int, get_global_func: Callable[[str], Any]) -> None:
    """Set up TVM's own pool, of which each calling thread has one. Call this before every run; repeats are cheap."""
    if _pool.threads != threads and not _pool.is_orphaned:
        _pool.configure = get_global_func("runtime.config_threadpool")
        _pool.resize(threads)


def _after_fork() -> None:
    """The child has the pool of the thread that forked, but not its workers, for which TVM would wait for ever."""
    if _pool.threads and not _pool.is_orphaned:
        _pool.resize(1)
        _pool.is_orphaned = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
