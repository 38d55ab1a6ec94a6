"""Running reductions whose error does not grow with their length.

A float total stops taking in small terms once it is large. So a long sum is cut into short runs. The sum of each run
is settled into a second total, and what that addition rounds away starts the next run.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.terms import Memory, Term, Variable
from relay_onnx.core import Dim, dims, ops
from relay_onnx.core.dtypes import INT32, DType

_RUN = 32
_LONGEST_PLAIN_SUM = 64

_PRODUCT_RUN = 256
"""A matrix product settles a whole tile at a time, so it does so less often."""

_DEEPEST_PLAIN_PRODUCT = 4096


def is_deep(depth: Dim, dtype: DType) -> bool:
    """Whether a matrix product must settle its sums."""
    return dtype.kind == "f" and not dims.le(depth, _DEEPEST_PLAIN_PRODUCT)


def _is_long(op: str, dtype: DType, count: Dim) -> bool:
    return op == "sum" and dtype.kind == "f" and not dims.le(count, _LONGEST_PLAIN_SUM)


def _settle(settled: Variable, run: Variable) -> None:
    """Knuth's two-sum, which finds exactly what rounding takes. An infinite sum has lost nothing."""
    a = settled.get()
    b = run.get()
    total = a + b
    taken = total - a
    lost = (a - (total - taken)) + (b - taken)
    settled.set(total)
    run.set(arithmetic.isnan(lost).select(0, lost))


class _Countdown:
    """Tells when a run of some length is over, whatever the loops around it are."""

    def __init__(self, code: Code, length: int) -> None:
        self._code = code
        self._length = length
        self._left = code.variable(code.literal(length, INT32))

    @contextlib.contextmanager
    def when_over(self) -> Iterator[None]:
        """Count a step. What is written within runs after the last one of each run."""
        self._left.set(self._left.get() - 1)
        with self._code.when(self._left.get().equals(0)):
            self._left.set(self._length)
            yield


class Total:
    """The sum, prod, max or min of at most `count` terms in each lane."""

    def __init__(
        self,
        code: Code,
        op: str,
        dtype: DType,
        count: Dim,
        lanes: int = 1,
        combine: Callable[[Term, Term], Term] | None = None,
    ) -> None:
        self._code = code
        self._combine = combine or arithmetic.COMBINERS[op]
        identity = code.literal(ops.identity_element(op, dtype), dtype)
        self._run = code.variable(identity, lanes)
        self._is_long = _is_long(op, dtype, count)
        if self._is_long:
            self._settled = code.variable(identity, lanes)
            self._countdown = _Countdown(code, _RUN)

    def add(self, term: Term) -> None:
        self._advance(self._combine(self._run.get(), term))

    def add_product(self, a: Term, b: Term) -> None:
        self._advance(arithmetic.fma(a, b, self._run.get()))

    def get(self) -> Term:
        return self._settled.get() + self._run.get() if self._is_long else self._run.get()

    def _advance(self, run: Term) -> None:
        self._run.set(run)
        if self._is_long:
            with self._countdown.when_over():
                _settle(self._settled, self._run)


class _ResumedTotal(Total):
    """Its caller keeps its run short, and settles it."""

    def __init__(self, code: Code, op: str, run: Term, settled: Term | None) -> None:
        super().__init__(code, op, run.dtype, 1, code.lanes)
        self._run.set(run)
        self._earlier = None if settled is None else code.variable(settled)

    def get(self) -> Term:
        return self._run.get() if self._earlier is None else self._earlier.get() + self._run.get()

    def store(self, place: Dim, runs: Memory, settled: Memory | None) -> None:
        if self._earlier and settled:
            _settle(self._earlier, self._run)
            settled[place] = self._earlier.get()
        runs[place] = self._run.get()


class StoredTotals:
    """More totals than the registers hold, each of at most `count` terms."""

    def __init__(self, op: str, count: Dim, new_array: Callable[[], Memory]) -> None:
        self._op = op
        self._runs = new_array()
        self._settled = new_array() if _is_long(op, self._runs.dtype, count) else None
        self.code = self._runs.code

    def clear(self, place: Dim) -> None:
        self._runs[place] = ops.identity_element(self._op, self._runs.dtype)
        if self._settled:
            self._settled[place] = 0

    def get(self, place: Dim) -> Term:
        return self._settled[place] + self._runs[place] if self._settled else self._runs[place]

    @contextlib.contextmanager
    def resumed(self, place: Dim) -> Iterator[Total]:
        """One of them in registers, for a few more terms."""
        total = _ResumedTotal(self.code, self._op, self._runs[place], self._settled[place] if self._settled else None)
        yield total
        total.store(place, self._runs, self._settled)


class DeepSums:
    """Settles the sums of a product's tile into `memory`, which has room for them all."""

    def __init__(self, runs: Sequence[Variable], memory: Memory, depth_of_step: int = 1) -> None:
        self._pairs = [(Variable(memory.shifted(place * run.lanes), run.lanes), run) for place, run in enumerate(runs)]
        self._countdown = _Countdown(memory.code, max(_PRODUCT_RUN // depth_of_step, 1))
        for settled, _ in self._pairs:
            settled.set(0)

    def step(self) -> None:
        with self._countdown.when_over():
            for settled, run in self._pairs:
                _settle(settled, run)

    def finish(self) -> None:
        """Leave the whole of each sum in its run."""
        for settled, run in self._pairs:
            run.set(settled.get() + run.get())
