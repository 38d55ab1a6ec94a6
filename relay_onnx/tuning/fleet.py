"""Measuring on the servers that TVM's RPC tracker hands out."""

import contextlib
import queue
import re
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

from tvm import rpc

from relay_onnx.errors import InputError, ToolchainError
from relay_onnx.runtime.threads import thread_count
from relay_onnx.tuning.machines import Job, JobFailure, Machine

PATIENCE = 20.0
"""For how many seconds there may be no server to be had."""

_FIRST_JOB_SECONDS = 600.0
_LEAST_JOB_SECONDS = 60.0
"""A server hangs if a job takes ten times as long as any before it, but no less than this."""

_ATTEMPTS = 3
"""A job that ends this many sessions is taken to be their cause."""

_POLL = 0.2


class Server(Machine):
    def __init__(self, session: Any, threads: int | None) -> None:
        super().__init__(threads or int(session.get_function("runtime.NumThreads")()))
        self._session = session
        self.device = session.cpu()

    def function(self, name: str) -> Any:
        return self._session.get_function(name)

    def load(self, library: bytes) -> Any:
        name = self.new_name()
        self._session.upload(bytearray(library), name)
        module = self._session.load_module(name)
        self._session.remove(name)
        return module

    def use_tvm_pool(self) -> None:
        self.function("runtime.config_threadpool")(1, self.threads)


class Fleet:
    """A thread for each server takes jobs from one queue. The job of one that goes away or hangs goes back there."""

    def __init__(self, tracker: str, key: str, threads: int | None) -> None:
        thread_count(threads)  # checks it; these cores say nothing of the servers'
        self._name = tracker
        self._address = _address(tracker)
        self._key = key
        self.threads = threads
        self._jobs: queue.Queue[tuple[Job, int]] = queue.Queue()
        self._results: queue.Queue[tuple[Job, Any]] = queue.Queue()
        self._connected: set[threading.Thread] = set()
        self._working: dict[threading.Thread, tuple[Job, int, float]] = {}
        """A thread's job, which attempt that is, and when it began."""
        self._longest: float | None = None
        self._stopping = threading.Event()
        try:
            with self._tracker() as connection:
                keys = [server["key"].removeprefix("server:") for server in connection.summary()["server_info"]]
        except (OSError, RuntimeError) as error:
            raise ToolchainError(f"there is no RPC tracker at {tracker}: {JobFailure.of(error).reason}") from None
        if key not in keys:
            others = f"; it has {', '.join(map(repr, sorted(set(keys))))}" if keys else ""
            raise InputError(f"the RPC tracker at {tracker} has no server with the key {key!r}{others}")
        # A server that hangs blocks its thread for good, and must not keep the process from ending.
        self._workers = [threading.Thread(target=self._work, daemon=True) for _ in range(keys.count(key))]
        self.count = len(self._workers)

    def __enter__(self) -> "Fleet":
        for worker in self._workers:
            worker.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        deadline = time.monotonic() + PATIENCE
        for worker in self._workers:
            worker.join(max(deadline - time.monotonic(), 0))

    def start(self, job: Job) -> None:
        self._jobs.put((job, 1))

    def finish(self, deadline: float) -> tuple[Job, Any] | None:
        last_seen = time.monotonic()
        while True:
            with contextlib.suppress(queue.Empty):
                return self._results.get(timeout=_POLL)
            now = time.monotonic()
            self._abandon_overdue(now)
            if self._connected:
                last_seen = now
            if now > last_seen + PATIENCE:
                raise ToolchainError(f"the RPC tracker at {self._name} has no free server with the key {self._key!r}")
            if now > deadline:
                return None

    def _abandon_overdue(self, now: float) -> None:
        limit = _FIRST_JOB_SECONDS if self._longest is None else max(10 * self._longest, _LEAST_JOB_SECONDS)
        for worker, (job, attempt, began) in list(self._working.items()):
            if now > began + limit and self._working.pop(worker, None) is not None:
                self._connected.discard(worker)
                self._retry(job, attempt, JobFailure("it did not end"))

    def _retry(self, job: Job, attempt: int, failure: JobFailure) -> None:
        if attempt < _ATTEMPTS:
            self._jobs.put((job, attempt + 1))
        else:
            self._results.put((job, failure))

    @contextlib.contextmanager
    def _tracker(self) -> Iterator[Any]:
        # TVM would try a closed port for a minute, and wait for ever on one where something else listens.
        with socket.create_connection(self._address, timeout=5) as probe:
            magic = rpc.base.RPC_TRACKER_MAGIC.to_bytes(4, "little")
            probe.sendall(magic)
            if probe.recv(4) != magic:
                raise OSError("something else listens there")
        with contextlib.closing(rpc.connect_tracker(*self._address)) as connection:
            connection._sock.settimeout(PATIENCE)
            yield connection

    def _work(self) -> None:
        while not self._stopping.is_set():
            if server := self._free_server():
                self._connected.add(threading.current_thread())
                self._serve(server)
                self._connected.discard(threading.current_thread())
                del server  # which ends the session
            self._stopping.wait(_POLL)

    def _free_server(self) -> Server | None:
        with contextlib.suppress(OSError, RuntimeError), self._tracker() as connection:
            if connection.summary()["queue_info"].get(self._key, {}).get("free"):
                return Server(connection.request(self._key, max_retry=1), self.threads)
        return None

    def _serve(self, server: Server) -> None:
        worker = threading.current_thread()
        while not self._stopping.is_set() and worker in self._connected:
            try:
                job, attempt = self._jobs.get(timeout=_POLL)
            except queue.Empty:
                continue
            self._working[worker] = job, attempt, (began := time.monotonic())
            try:
                result = job(server)
            except Exception as error:  # a lost connection has many types
                if self._working.pop(worker, None):
                    self._retry(job, attempt, JobFailure.of(error))
                return
            self._working.pop(worker, None)
            self._longest = max(self._longest or 0, time.monotonic() - began)
            self._results.put((job, result))


def _address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"\s*(?:\w+://)?(?:\[(?P<v6>[^]]+)]|(?P<host>[^:\s]+))(?::(?P<port>\d{1,5}))?/?\s*", str(text))
    if match is None or int(match["port"] or 0) > 0xFFFF:
        raise InputError(f"cannot read the RPC tracker {text!r}; write it like host:9190")
    return match["v6"] or match["host"], int(match["port"] or 9190)
