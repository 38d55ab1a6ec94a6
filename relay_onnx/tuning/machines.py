"""Where measurements run."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import tvm

from relay_onnx.core.dtypes import Array
from relay_onnx.errors import InputError
from relay_onnx.runtime.installed import installed_dialect
from relay_onnx.runtime.threads import thread_count
from relay_onnx.runtime.tvm_pool import use_tvm_pool
from relay_onnx.scratch import scratch_folder

_numbers = itertools.count()


class Machine:
    """This one. `fleet.Server` is another, of which nothing is needed but TVM's runtime."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.device = tvm.cpu()
        self.started: dict[object, Any] = {}
        """Programs that are needed again and again."""

    def function(self, name: str) -> Any:
        return tvm.get_global_func(name)

    def load(self, library: bytes) -> Any:
        with scratch_folder() as folder:
            (path := Path(folder, self.new_name())).write_bytes(library)
            return tvm.runtime.load_module(str(path))

    def use_tvm_pool(self) -> None:
        use_tvm_pool(self.threads, self.function)

    def tensor(self, array: Array) -> Any:
        make = tvm.nd.array if installed_dialect() == "relay" else tvm.runtime.tensor
        return make(np.asarray(array, order="C"), self.device)

    @staticmethod
    def new_name() -> str:
        """The loader would take a name that it has seen for the library that had it."""
        return f"trial_{next(_numbers)}.so"


Job: TypeAlias = Callable[[Machine], Any]


@dataclass(frozen=True)
class JobFailure:
    """In place of a job's result."""

    reason: str

    @staticmethod
    def of(error: Exception) -> "JobFailure":
        return JobFailure("".join(str(error).strip().splitlines()[-1:]) or type(error).__name__)


class Machines(Protocol):
    count: int
    """How many jobs can run at once."""
    threads: int | None
    """On how many threads, if that was given."""

    def start(self, job: Job) -> None: ...

    def finish(self, deadline: float) -> tuple[Job, Any] | None:
        """A job that has ended and its result, or None if there is none by the deadline."""

    def __enter__(self) -> "Machines": ...

    def __exit__(self, *_: object) -> None: ...


class ThisMachine:
    """It runs a job at once, so that no compiling disturbs it."""

    count = 1

    def __init__(self, threads: int | None) -> None:
        self.threads = threads
        self._machine = Machine(thread_count(threads))
        self._results: deque[tuple[Job, Any]] = deque()

    def start(self, job: Job) -> None:
        try:
            self._results.append((job, job(self._machine)))
        except (InputError, RuntimeError, ValueError) as error:
            self._results.append((job, JobFailure.of(error)))

    def finish(self, deadline: float) -> tuple[Job, Any] | None:
        return self._results.popleft() if self._results else None

    def __enter__(self) -> "ThisMachine":
        return self

    def __exit__(self, *_: object) -> None:
        self._machine.started.clear()
