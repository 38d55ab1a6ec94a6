"""Relay's passes recurse along the graph, and would overflow an ordinary stack on a long one."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_STACK_BYTES = 1 << 30
"""Address space only: pages are not backed until they are used."""

_lock = threading.Lock()


def on_deep_stack(work: Callable[[], T]) -> T:
    """Run in a thread with a large stack. One runs at a time, since autotvm keeps its state in globals."""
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
        thread.join()
    return result.result()
