"""A profiling build's clock. All time goes to some slot, so the slots add up to the program's run."""

from collections.abc import Hashable, Sequence
from typing import Any

from relay_onnx.codegen import calls
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.terms import Term
from relay_onnx.core.dtypes import INT64

PROGRAM = "program"
"""The slot for what happens between kernels: sizes, checks, allocation, branches and loops."""


class Stopwatch:
    def __init__(self, code: Code, slots: Sequence[Hashable], address: Any) -> None:
        """At the address there is room for the nanoseconds of each slot."""
        self._code = code
        self._positions = {slot: position for position, slot in enumerate(slots)}
        self._nanoseconds = code.memory(address, INT64)
        with code.loop(len(slots)) as position:
            self._nanoseconds[position] = 0
        self._last = code.variable(self._now())

    def charge(self, slot: Hashable) -> None:
        """The time since the last charge."""
        now = self._now()
        self._nanoseconds[self._positions[slot]] += now - self._last.get()
        self._last.set(now)

    def _now(self) -> Term:
        time = self._code.local(1, INT64)
        calls.perform(self._code, "read_clock", time.address())
        return time[0]
