"""The conditions under which TVM's compiler is run: a deep stack, no network, no noise and no work done twice."""

import contextlib
import ctypes
import functools
import logging
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar
from unittest import mock

import tvm
from tvm.relay.backend import te_compiler

from relay_onnx.dialects.relay.shape_functions import quick_broadcasting

T = TypeVar("T")

_STACK_BYTES = 1 << 30
"""Address space only: pages are not backed until they are used."""

_FALSE_ALARMS = re.compile(rb"letlist not used|not in feed graph|generating an empty TVM module")
"""TVM prints these for any branch, for any argmax, and for a model that needs no kernel."""

_lock = threading.Lock()

# TVM reads all of its build options anew for each dim of each operand, which takes a third of a build.
if hasattr(te_compiler, "libinfo"):
    te_compiler.libinfo = functools.cache(te_compiler.libinfo)


def on_deep_stack(work: Callable[[], T]) -> T:
    """Relay's passes recurse along the graph. One caller runs at a time, since autotvm keeps its state in globals."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    with _lock:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            thread = threading.Thread(target=run, name="relay_onnx compiler", daemon=True)
            thread.start()
        finally:
            threading.stack_size(usual)
        try:
            result.exception()
        except KeyboardInterrupt:
            # Left running, the compiler would crash the interpreter's exit. This stops it when it next calls Python.
            identity = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(InterruptedError))
            raise
        finally:
            thread.join()
    return result.result()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    with _offline(), _without_advice(), _without_false_alarms(), _reusing_folding_kernels(), quick_broadcasting():
        yield


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    """Some schedules download tuning logs themselves, whatever logs are in force."""
    with mock.patch.dict(os.environ, TOPHUB_LOCATION="NONE"):
        yield


class _Kernels:
    """A lowered module as a dictionary key."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __hash__(self) -> int:
        return int(tvm.ir.structural_hash(self.module))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Kernels) and bool(tvm.ir.structural_equal(self.module, other.module))


@functools.lru_cache(maxsize=128)
def _built(kernels: _Kernels, target: str) -> Any:
    return tvm.build(kernels.module, target=target)


@contextlib.contextmanager
def _reusing_folding_kernels() -> Iterator[None]:
    """Relay compiles a kernel for each operation that it folds, and the VM folds the same two for each allocation."""
    hook = "relay.backend.build"
    usual = tvm.get_global_func(hook)
    tvm.register_func(hook, lambda module, target: _built(_Kernels(module), str(target)), override=True)
    try:
        yield
    finally:
        tvm.register_func(hook, usual, override=True)


@contextlib.contextmanager
def _without_advice() -> Iterator[None]:
    """Hold back TVM's warnings that operators are not tuned."""
    loggers = [logging.getLogger(name) for name in ("autotvm", "strategy", "te_compiler", "topi")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


@contextlib.contextmanager
def _without_false_alarms() -> Iterator[None]:
    """These come from C++, which has no switch for them. All other output is passed on afterwards."""
    if sys.__stderr__ is None or sys.__stderr__.closed:
        yield
        return
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if not _FALSE_ALARMS.search(line))
