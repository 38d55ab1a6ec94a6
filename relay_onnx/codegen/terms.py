"""What kernels compute with: scalars and vectors, arrays and variables. Using one writes TIR into its `Code`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from relay_onnx.codegen import tir
from relay_onnx.core.dims import Dim
from relay_onnx.core.dtypes import BOOL, INT32, UINT8, DType

if TYPE_CHECKING:
    from relay_onnx.codegen.code import Code

Number: TypeAlias = "Term | bool | int | float"

_MOST_PICKED_VECTORS = 4


@functools.cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    return dtype.name if lanes == 1 else f"{dtype.name}x{lanes}"


def prim_type(dtype: DType, lanes: int = 1) -> Any:
    return tir.type_named(type_name(dtype, lanes))


@functools.lru_cache(maxsize=4096)
def int64(number: int) -> Any:
    return tir.IntImm("int64", number)


def int32(number: int) -> Any:
    return tir.IntImm(INT32.name, number)


def _binary(node: Any, *, swap: bool = False, compares: bool = False) -> Callable[[Term, Number], Term]:
    def method(self: Term, other: Number) -> Term:
        a, b = self.code.alike(other, self) if swap else self.code.alike(self, other)
        return self.code.pure(node(a.expr, b.expr), BOOL if compares else a.dtype, a.lanes, a, b)

    return method


@dataclass(frozen=True, eq=False)
class Term:
    """A scalar or a vector in registers. An operator widens a scalar that is beside a vector."""

    code: Code
    expr: Any
    dtype: DType
    lanes: int = 1
    nodes: int = 0
    """How many operations the expression holds."""

    __add__ = __radd__ = _binary(tir.Add)
    __mul__ = __rmul__ = _binary(tir.Mul)
    __sub__ = _binary(tir.Sub)
    __rsub__ = _binary(tir.Sub, swap=True)
    __truediv__ = _binary(tir.Div)
    __rtruediv__ = _binary(tir.Div, swap=True)
    __mod__ = _binary(tir.Mod)
    __lshift__ = _binary(tir.LShift)
    __rshift__ = _binary(tir.RShift)
    __lt__ = _binary(tir.LT, compares=True)
    __gt__ = _binary(tir.GT, compares=True)
    __le__ = _binary(tir.LE, compares=True)
    __ge__ = _binary(tir.GE, compares=True)

    def equals(self, other: Number) -> Term:
        a, b = self.code.alike(self, other)
        if a.dtype == BOOL:  # TVM compares booleans as if they were floats
            a = a.astype(UINT8)
            b = b.astype(UINT8)
        return _binary(tir.EQ, compares=True)(a, b)

    def __and__(self, other: Number) -> Term:
        return _binary(tir.And if self.dtype == BOOL else tir.BitwiseAnd)(self, other)

    def __or__(self, other: Number) -> Term:
        return _binary(tir.Or if self.dtype == BOOL else tir.BitwiseOr)(self, other)

    def __xor__(self, other: Number) -> Term:
        return ~self.equals(other) if self.dtype == BOOL else _binary(tir.BitwiseXor)(self, other)

    def __invert__(self) -> Term:
        return self.code.pure(tir.Not(self.expr), BOOL, self.lanes, self)

    def select(self, a: Number, b: Number) -> Term:
        """`a` where this is true, and `b` elsewhere."""
        a, b = self.code.alike(a, b)
        lanes = max(self.lanes, a.lanes)
        choice = tir.Select(*(term.widened(lanes).expr for term in (self, a, b)))
        return self.code.pure(choice, a.dtype, lanes, self, a, b)

    def astype(self, dtype: DType) -> Term:
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return ~self.equals(0)
        if self.dtype == BOOL:
            return self.select(self.code.literal(1, dtype), 0)
        return self.code.pure(tir.Cast(prim_type(dtype, self.lanes), self.expr), dtype, self.lanes, self)

    def view(self, dtype: DType) -> Term:
        """The same bits. Elements of another size make another number of lanes."""
        if BOOL in (self.dtype, dtype):
            return self.astype(UINT8).view(dtype) if dtype != BOOL else self.astype(BOOL)
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.code.pure(tir.reinterpret(prim_type(dtype, lanes), self.expr), dtype, lanes, self)

    def widened(self, lanes: int) -> Term:
        return self if lanes == self.lanes else replace(self, expr=tir.Broadcast(self.expr, lanes), lanes=lanes)

    def part(self, start: int, lanes: int) -> Term:
        """Some of a vector's lanes."""
        return self.shuffled(range(start, start + lanes))

    def shuffled(self, order: Sequence[int], *others: Term) -> Term:
        """These lanes, counted on through any other vectors."""
        vectors = [self, *others]
        while sum(vector.lanes for vector in vectors) < len(order):  # TVM wants as many lanes as it gives
            vectors.append(self)
        return self.code.let(tir.Shuffle([vector.expr for vector in vectors], list(order)), self.dtype, len(order))


@dataclass(frozen=True)
class Memory:
    """A flat array. An offset that holds the current lane index reads or writes a vector."""

    code: Code
    buffer: Any
    dtype: DType
    base: Dim = 0

    def shifted(self, offset: Dim) -> Memory:
        """The same array, from an offset on."""
        return replace(self, base=self.base + offset)

    def __getitem__(self, offset: Dim) -> Term:
        code = self.code
        if not code.varies(offset):
            return self.load(offset)
        start = offset - code.lane
        if not code.varies(start):
            return self.load(start, code.lanes)
        start, steps = code.lane_steps(offset)
        if steps is None or self.dtype == BOOL or max(steps) - min(steps) >= _MOST_PICKED_VECTORS * code.lanes:
            return code.per_lane(lambda: self[offset])
        return self._picked(start + min(steps), [step - min(steps) for step in steps])

    def _picked(self, start: Dim, steps: Sequence[int]) -> Term:
        """Elements that lie close together, from a few vectors. Nothing is read beyond the last of them."""
        span = max(steps) + 1
        lanes = min(len(steps), 1 << (span.bit_length() - 1))
        if lanes == 1:
            return self.load(start)
        starts = [min(first, span - lanes) for first in range(0, span, lanes)]
        first, *others = (self.load(start + offset, lanes) for offset in starts)
        return first.shuffled([step // lanes * lanes + step - starts[step // lanes] for step in steps], *others)

    def __setitem__(self, offset: Dim, value: Number) -> None:
        code = self.code
        value = value if isinstance(value, Term) else code.literal(value, self.dtype)
        if not code.varies(offset):
            self.store(offset, value)
        elif not code.varies(offset - code.lane):
            self.store(offset - code.lane, value.widened(code.lanes))
        else:
            spilled = code.spill(value)
            with code.each_lane():
                self[offset] = spilled[code.lane]

    def _position(self, start: Dim, lanes: int) -> list[Any]:
        first = self.code.index(self.base + start).expr
        return [first if lanes == 1 else tir.Ramp(first, int64(1), lanes)]

    def load(self, start: Dim, lanes: int = 1) -> Term:
        stored = UINT8 if self.dtype == BOOL else self.dtype
        return self.code.let(tir.BufferLoad(self.buffer, self._position(start, lanes)), stored, lanes).astype(
            self.dtype
        )

    def store(self, start: Dim, value: Term) -> None:
        value = value.astype(UINT8) if self.dtype == BOOL else value
        self.code.emit(tir.BufferStore(self.buffer, value.expr, self._position(start, value.lanes)))

    def address(self, offset: Dim = 0) -> Any:
        return tir.advanced(tir.start_of(self.buffer), self.code.index((self.base + offset) * self.dtype.itemsize).expr)


@dataclass(frozen=True)
class Variable:
    """A scalar or a vector that changes. It lives in registers."""

    memory: Memory
    lanes: int

    def get(self) -> Term:
        return self.memory.load(0, self.lanes)

    def set(self, value: Number) -> None:
        value = value if isinstance(value, Term) else self.memory.code.literal(value, self.memory.dtype)
        self.memory.store(0, value.widened(self.lanes))
