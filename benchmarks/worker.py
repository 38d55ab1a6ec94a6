"""An engine in a process of its own."""

import contextlib
import math
import os
import pickle
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from benchmarks.engines import ENGINES, OURS, Job, Run

_PAUSE = 0.05
_STARTS = 5


class EngineFailed(Exception):
    pass


class Worker:
    """Starts loading at once. Between requests it is stopped, since an idle thread pool would spin."""

    def __init__(self, engine: str, job: Job, load: Callable[[Job], Run] | None = None) -> None:
        """`load` is a function of some module, and by default the engine's in ENGINES."""
        self.engine = engine
        command = [sys.executable, "-m", "benchmarks.worker"]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]
        )
        self._send((load or ENGINES[engine], job))

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        return list(self._ask("run", feeds))

    def time(self, seconds: float) -> list[float]:
        """The time of each call on the latest inputs, for about so long."""
        return list(self._ask("time", seconds))

    def peak_memory(self) -> float:
        """The most bytes that the process has had resident since it finished loading. NaN outside Linux."""
        return float(self._ask("peak_memory"))

    def _send(self, message: Any) -> None:
        assert self._process.stdin
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()

    def _ask(self, *request: Any) -> Any:
        assert self._process.stdout
        self._process.send_signal(signal.SIGCONT)
        try:
            self._send(request)
            reply = pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError):
            raise EngineFailed(f"{self.engine} ended with the status {self._process.wait()}") from None
        self._process.send_signal(signal.SIGSTOP)
        return reply


def interleave(workers: Mapping[str, Worker], rounds: int, seconds: float) -> dict[str, float]:
    """Each worker's latency: the median over the rounds of its median call. The order rotates from round to round."""
    names = list(workers)
    medians: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(_PAUSE)
            medians[name].append(statistics.median(workers[name].time(seconds)))
    return {name: statistics.median(times) for name, times in medians.items()}


def time_ratio(job: Job, reference: Job, feeds: Mapping[str, Any], seconds: float) -> float:
    """One library's time over another's, to a few percent: the median over pairs of short rounds.

    Pairs cancel the drift of a shared machine. New processes cancel the luck of where the weights lie in memory.
    """
    ratios = []
    for _ in range(_STARTS):
        with Worker(OURS, job) as first, Worker(OURS, reference) as second:
            first.run(feeds)
            second.run(feeds)
            deadline = time.monotonic() + seconds / _STARTS
            while time.monotonic() < deadline:
                latencies = interleave({"job": first, "reference": second}, rounds=2, seconds=0.05)
                ratios.append(latencies["job"] / latencies["reference"])
    return statistics.median(ratios)


def call_times(run: Run, feeds: dict[str, Any], seconds: float) -> list[float]:
    times = list[float]()
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < 2:
        run(feeds)
        times.append(time.perf_counter() - start)
    return times[1:]  # the first call finds the caches cold


class _Server:
    def __init__(self, load: Callable[[Job], Run], job: Job) -> None:
        self._run = load(job)
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # forget the peak of loading

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        self._feeds = feeds
        return self._run(feeds)

    def time(self, seconds: float) -> list[float]:
        return call_times(self._run, self._feeds, seconds)

    def peak_memory(self) -> float:
        status = Path("/proc/self/status")
        peak = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
        return 1024 * int(peak[1]) if peak else math.nan


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever an engine prints must not end up among the replies
    server = _Server(*pickle.load(sys.stdin.buffer))
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        method, *arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(server, method)(*arguments), replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
