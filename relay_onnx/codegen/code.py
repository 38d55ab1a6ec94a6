"""Writing TIR statement by statement.

Indices are core dims, whose algebra shows which accesses are contiguous. Nothing here goes through TVM's simplifier,
which treats floats as reals: it would turn x - x into 0 and drop NaN checks.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm

from relay_onnx.codegen import tir
from relay_onnx.codegen.terms import Memory, Number, Term, Variable, int64, prim_type, type_name
from relay_onnx.core import dims
from relay_onnx.core.dims import Dim, Symbol
from relay_onnx.core.dtypes import BOOL, INT64, UINT8, UINT16, UINT32, UINT64, DType

_FIRST = tvm.runtime.convert([int64(0)])
_MAX_REPEATED = 5


def _stored(dtype: DType) -> str:
    """A bool is a byte in memory."""
    return type_name(UINT8 if dtype == BOOL else dtype)


class Code:
    """The body of a function while it is being written. A target's subclass says how work is spread and vectorised."""

    vector_lanes = 1
    """How many elements `vectors` handles at once."""

    def __init__(self) -> None:
        self.context = tir.variable("context", "handle")
        """Every function's first parameter."""
        self._statements: list[Any] = []
        self._symbols: ChainMap[Symbol, Term] = ChainMap()
        self.computed: ChainMap[Hashable, Term] = ChainMap()
        """Terms that are in scope here, so that nothing is computed twice."""
        self.lanes = 1
        self.lane: Dim = 0
        """The position within the current vector of `lanes` elements."""

    def parallel(self, extents: Sequence[Dim], work: Dim) -> contextlib.AbstractContextManager[tuple[Dim, ...]]:
        """A loop nest whose iterations are independent, and each cost about `work` operations."""
        raise NotImplementedError

    def function(self, name: str, *operands: Term) -> Term:
        """`fma`, or a function of C's math library."""
        raise NotImplementedError

    def wrapping(self, combine: Callable[[Term, Term], Term], a: Term, b: Term) -> Term:
        """Integer arithmetic that wraps around on overflow.

        TVM promises LLVM that integers of 32 bits or more never overflow. At twice the width that is true, and LLVM
        narrows the operation again without the promise.
        """
        if a.dtype.itemsize < 4:
            return combine(a, b)
        a, b = self.alike(a, b)
        name = f"{'u' * (a.dtype.kind == 'u')}int{16 * a.dtype.itemsize}"
        wide = tir.type_named(name if a.lanes == 1 else f"{name}x{a.lanes}")
        result = combine(*(replace(term, expr=tir.Cast(wide, term.expr), nodes=0) for term in (a, b)))
        return self.pure(tir.Cast(prim_type(a.dtype, a.lanes), result.expr), a.dtype, a.lanes, a, b)

    def to_bfloat16(self, x: Term) -> Term:
        bits = x.view(UINT32)
        return x.equals(x).select((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0).astype(UINT16)

    def truncated(self, x: Term, dtype: DType) -> Term:
        """Floats as signed integers. Out of range, where LLVM's is poison, it is what x86 gives: the least integer."""
        limit = 2.0 ** (8 * dtype.itemsize - 1)
        return (self.function("fabs", x) < limit).select(x, -limit).astype(dtype)

    def any_lane(self, condition: Term) -> Term:
        return condition

    def kernel_scope(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Surrounds the whole body of a kernel."""
        return contextlib.nullcontext()

    def emit(self, statement: Any) -> None:
        self._statements.append(statement)

    def body(self) -> Any:
        statements = self._statements or [tir.Evaluate(0)]
        return statements[0] if len(statements) == 1 else tir.SeqStmt(statements)

    @contextlib.contextmanager
    def block(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        """Emit `wrap` of the statements that are written within."""
        outer = self._statements
        self._statements = []
        self.computed = self.computed.new_child()
        yield
        statement = wrap(self.body())
        self._statements = outer
        self.computed = self.computed.parents
        self.emit(statement)

    def let(self, expr: Any, dtype: DType, lanes: int = 1) -> Term:
        """Evaluate an expression here and now.

        TVM's code generator runs the simplifier on each Bind, which is slow and fails on vectors. So a value is
        kept in an array of one element, which LLVM turns into a register.
        """
        if dtype == BOOL:  # the code generator reads back something else from an array of bools
            return self.let(Term(self, expr, BOOL, lanes).astype(UINT8).expr, UINT8, lanes).astype(BOOL)
        cell, allocation = tir.cell(type_name(dtype, lanes))
        self._statements += [allocation, tir.BufferStore(cell, expr, _FIRST)]
        return Term(self, tir.BufferLoad(cell, _FIRST), dtype, lanes)

    def pure(self, expr: Any, dtype: DType, lanes: int, *operands: Term) -> Term:
        """An expression without loads or effects. A small one is repeated at each use, for LLVM to merge."""
        nodes = 1 + sum(operand.nodes for operand in operands)
        return Term(self, expr, dtype, lanes, nodes) if nodes <= _MAX_REPEATED else self.let(expr, dtype, lanes)

    def literal(self, number: Any, dtype: DType) -> Term:
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                rounded = np.array(number, dtype)
            if not np.isfinite(rounded) or rounded == 0:  # FloatImm refuses some of these, and loses the sign of zero
                bits = rounded.view(f"int{8 * dtype.itemsize}")
                return (
                    self.literal(bits, bits.dtype).view(dtype)
                    if bits
                    else Term(self, tir.FloatImm(dtype.name, 0), dtype)
                )
            return Term(self, tir.FloatImm(dtype.name, float(rounded)), dtype)
        if dtype == UINT64 and int(number) >= 2**63:
            return self.literal(int(number) - 2**64, INT64).astype(UINT64)
        return Term(self, tir.IntImm(dtype.name, int(number)), dtype)

    def alike(self, *numbers: Number) -> list[Term]:
        """The numbers with one dtype and one width."""
        given = [number for number in numbers if isinstance(number, Term)]
        dtype = given[0].dtype
        lanes = max(term.lanes for term in given)
        return [(n if isinstance(n, Term) else self.literal(n, dtype)).widened(lanes) for n in numbers]

    def define(self, symbol: Symbol, value: Term) -> Dim:
        self._symbols[symbol] = value
        return symbol.dim

    def knows(self, symbol: Symbol) -> bool:
        return symbol in self._symbols

    @contextlib.contextmanager
    def symbol_scope(self) -> Iterator[None]:
        """What is defined within is forgotten afterwards."""
        self._symbols = self._symbols.new_child()
        yield
        self._symbols = self._symbols.parents

    def opaque(self, value: Term | Dim, below: Dim | None = None) -> Dim:
        """A non-negative scalar as an index, of which the algebra then knows only that it is `below` a bound."""
        if isinstance(value, int):
            return value
        return self.define(Symbol("i", below), value if isinstance(value, Term) else self.index(value))

    def varies(self, *index: Dim) -> bool:
        """Whether an index differs between the lanes of the current vector."""
        return self.lanes > 1 and dims.as_symbol(self.lane) in dims.symbols(*index)

    def lane_steps(self, index: Dim) -> tuple[Dim, list[int] | None]:
        """An index in the first lane, and how far from that it is in each lane if that is the same in every vector."""
        (lane,) = dims.symbols(self.lane)
        start = dims.substitute(index, {lane: 0})
        distance = index - start
        if dims.symbols(distance) != [lane]:
            return start, None
        return start, [dims.bounds(dims.substitute(distance, {lane: place}))[0] for place in range(self.lanes)]

    def index(self, dim: Dim) -> Term:
        """The value of a dim, as an int64."""
        if isinstance(dim, int):
            return Term(self, int64(dim), INT64)
        if self.varies(dim):
            start, steps = self.lane_steps(dim)
            if steps is None or len({b - a for a, b in itertools.pairwise(steps)}) > 1:
                return self.per_lane(lambda: self.index(dim))
            return self.index(start) + Term(self, tir.Ramp(int64(0), int64(steps[1]), self.lanes), INT64, self.lanes)
        if dim not in self.computed:
            total = None
            for monomial, coefficient in dims.ordered_terms(dim):
                factors = [self._atom(atom).expr for atom in monomial]
                factors += [int64(coefficient)] if coefficient != 1 or not monomial else []
                term = functools.reduce(tir.Mul, factors)
                total = term if total is None else tir.Add(total, term)
            self.computed[dim] = Term(self, total, INT64, nodes=len(dims.terms(dim)))
        return self.computed[dim]

    def _atom(self, atom: dims.Atom) -> Term:
        if isinstance(atom, Symbol):
            return self._symbols[atom]
        assert isinstance(atom, dims.Apply)
        if atom not in self.computed:
            args = [self.index(arg) for arg in atom.args]
            if atom.op == "floordiv":
                a = args[0]
                b = args[1] if dims.bounds(atom.args[1])[0] > 0 else (args[1] < 1).select(1, args[1])
                is_unsigned = dims.le(0, atom.args[0])
                result = (
                    (a.astype(UINT64) / b.astype(UINT64)).astype(INT64)
                    if is_unsigned
                    else a / b - (a % b < 0).astype(INT64)
                )
            elif atom.op == "equal":
                result = args[0].equals(args[1]).astype(INT64)
            else:
                result = args[0]
                for arg in args[1:]:
                    replaces = (
                        result.equals(1)
                        if atom.op == "broadcast"
                        else (arg < result if atom.op == "min" else arg > result)
                    )
                    result = replaces.select(arg, result)
            self.computed[atom] = result
        return self.computed[atom]

    def memory(self, address: Any, dtype: DType) -> Memory:
        """The array at a pointer. LLVM is told that what is written through one array never shows in another."""
        buffer, declaration = tir.array_at(address, _stored(dtype), dtype.itemsize)
        self.emit(declaration)
        return Memory(self, buffer, dtype)

    def choose_address(self, condition: Term, a: Any, b: Any) -> Any:
        a, b = (self.let(tir.as_number(address), UINT64) for address in (a, b))
        return tir.as_address(condition.select(a, b).expr)

    def local(self, size: int, dtype: DType, scope: str = "local") -> Memory:
        """An array on this thread's stack."""
        buffer, allocation = tir.local_array(_stored(dtype), size, scope)
        self.emit(allocation)
        return Memory(self, buffer, dtype)

    def scratch(self, size: int, dtype: DType) -> Memory:
        """A `local` array for vectors, which must not straddle cache lines."""
        return self.local(size, dtype)

    def variable(self, initial: Term, lanes: int | None = None) -> Variable:
        lanes = lanes or initial.lanes
        variable = Variable(self.local(lanes, initial.dtype), lanes)
        variable.set(initial)
        return variable

    def spill(self, value: Term) -> Memory:
        """A vector as an array that any lane can index."""
        return self.variable(value, self.lanes).memory

    @contextlib.contextmanager
    def loop(
        self, stop: Dim, start: Dim = 0, *, below: Dim | None = None, kind: Any = tir.ForKind.SERIAL
    ) -> Iterator[Dim]:
        """`below` is a bound on the index that is simpler than `stop`."""
        if stop - start == 1:
            yield start
            return
        counter = tir.variable("i", "int64")
        extent = self.index(stop - start).expr
        with self.block(lambda body: tir.For(counter, int64(0), extent, kind, body)):
            position = Term(self, counter, INT64)
            yield self.define(
                Symbol("i", stop if below is None else below), position if start == 0 else position + self.index(start)
            )

    @contextlib.contextmanager
    def loops(self, extents: Sequence[Dim]) -> Iterator[tuple[Dim, ...]]:
        with contextlib.ExitStack() as nest:
            yield tuple(nest.enter_context(self.loop(extent)) for extent in extents)

    @contextlib.contextmanager
    def while_(self, flag: Variable) -> Iterator[None]:
        is_set = tir.NE(tir.BufferLoad(flag.memory.buffer, [int64(0)]), tir.IntImm("uint8", 0))
        with self.block(lambda body: tir.While(is_set, body)):
            yield

    def when(self, condition: Term | bool) -> contextlib.AbstractContextManager[None]:
        """The condition is a scalar."""
        if not isinstance(condition, Term):
            return self.block(lambda body: body if condition else tir.Evaluate(0))
        return self.block(lambda body: tir.IfThenElse(condition.expr, body, None))

    def within(self, index: Sequence[Dim], extents: Sequence[Dim]) -> Term | bool:
        """Whether 0 <= index < extents, comparing only what the algebra cannot prove."""
        tests = []
        for position, extent in zip(index, extents, strict=True):
            if not (dims.le(0, position) and dims.le(position + 1, extent)):
                tests.append(self.index(position).astype(UINT64) < self.index(extent).astype(UINT64))
        return functools.reduce(lambda a, b: a & b, tests) if tests else True

    @contextlib.contextmanager
    def vector(self, lanes: int) -> Iterator[Dim]:
        """Within this, an index that holds the yielded lane stands for `lanes` elements."""
        outer = self.lanes, self.lane
        self.lanes = lanes
        self.lane = Symbol("lane", lanes).dim if lanes > 1 else 0
        yield self.lane
        self.lanes, self.lane = outer

    @contextlib.contextmanager
    def each_lane(self) -> Iterator[None]:
        """Go through the lanes of the current vector one at a time."""
        lanes = self.lanes
        computed = self.computed
        symbol = dims.as_symbol(self.lane)
        assert symbol
        self.lanes = 1
        self.computed = ChainMap()
        with self.loop(lanes) as position:
            self.define(symbol, self.index(position))
            yield
        self.lanes = lanes
        self.computed = computed

    def per_lane(self, compute: Callable[[], Term]) -> Term:
        """A vector from scalar code, for what has no vector form."""
        slot = len(self._statements)
        lanes = self.lanes
        with self.each_lane():
            element = compute()
            result = self.local(lanes, element.dtype)
            declaration = self._statements.pop()
            result[self.lane] = element
        self._statements.insert(slot, declaration)
        return result.load(0, lanes)

    def vectors(self, extent: Dim, part: Dim = 0, parts: Dim = 1, lanes: int | None = None) -> Iterator[Dim]:
        """Cover an axis, or one of several parts of it, with whole vectors and then the rest.

        This is a generator because the loop's body is written once for each.
        """
        lanes = lanes or self.vector_lanes
        whole = extent // lanes
        share = dims.ceildiv(whole, parts)
        if whole != 0:
            stop = whole if parts == 1 else dims.minimum((part + 1) * share, whole)
            with self.loop(stop, part * share, below=whole) as vector, self.vector(lanes) as lane:
                yield vector * lanes + lane
        rest = extent - whole * lanes
        if rest != 0:
            with self.when(parts == 1 or self.index(part).equals(self.index(parts - 1))):
                yield from self.rest(whole * lanes, rest, extent)

    def rest(self, start: Dim, count: Dim, below: Dim) -> Iterator[Dim]:
        """Fewer positions than a whole vector: one short vector if their number is known, and a loop if not."""
        if count == 0:
            return
        if isinstance(count, int):
            with self.vector(count) as lane:
                yield start + lane
        else:
            with self.loop(count) as offset:
                yield self.opaque(start + offset, below)
