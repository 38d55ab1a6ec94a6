"""Reductions, softmax and layer norm. A warp shares a short row, and a whole block a long one."""

from collections.abc import Callable
from typing import TypeAlias

from relay_onnx.backends import portable
from relay_onnx.backends.cuda.grid import MOST_THREADS, MULTIPROCESSORS, THREADS, WARP, on_gpu
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.reader import Index, Reader, flatten, unflatten
from relay_onnx.codegen.terms import Term
from relay_onnx.codegen.totals import Total
from relay_onnx.core import Dim, Node, Value, dims
from relay_onnx.schedule.fusion import estimate
from relay_onnx.schedule.templates import Need, Template

_SHORT_ROW = 16
"""A thread reduces fewer elements than this by itself."""

_MOST_HELD = 16
"""How many elements of a row a thread keeps in registers."""


def _team_size(rows: Dim, length: Dim) -> int:
    """Few rows get more threads each."""
    share = 4 if estimate(rows) < MULTIPROCESSORS * THREADS // WARP else _MOST_HELD
    return min(max(1 << (estimate(dims.ceildiv(length, share)) - 1).bit_length(), WARP), MOST_THREADS)


def _write_reduce(reader: Reader, node: Node) -> None:
    code = on_gpu(reader)
    (x,) = node.inputs
    axes = node.params["axes"]
    shape = node.output.shape
    extents = [x.shape[axis] for axis in axes]
    length = dims.product(extents)
    is_innermost = all(size == 1 for size in shape[axes[-1] :])
    # Along an outer axis, neighbouring threads read neighbouring elements if each has a result of its own.
    if dims.le(length, _SHORT_ROW) or (not is_innermost and estimate(node.output.size) >= 16 * estimate(length)):
        portable.REDUCE.write(reader, node)
        return
    size = _team_size(node.output.size, length)
    combine = arithmetic.COMBINERS[node.params["op"]]
    with code.teams(shape, size) as (index, member):
        total = Total(code, node.params["op"], x.dtype, dims.ceildiv(length, size))
        for position in code.strided(length, member, size):
            along = dict(zip(axes, unflatten(position, extents), strict=True))
            total.add(reader.at(x, [along.get(axis, at) for axis, at in enumerate(index)]))
        result = code.across_team(combine, total.get(), size)
        with code.when(code.index(member).equals(0)):
            reader.finish(index, result)


_Change: TypeAlias = Callable[[Dim, Term], Term]
"""A new element from its position and the old one."""


class _HeldRow:
    """One row of the operand, computed once, on its way to being the output. A long one is kept in the output."""

    def __init__(self, reader: Reader, x: Value, line: Index, member: Dim, size: int) -> None:
        self._code = on_gpu(reader)
        self._member = member
        self._size = size
        self._length = x.shape[-1]
        self._output = reader.output.shifted(flatten((*line, 0), x.shape))
        turns = dims.ceildiv(self._length, size)
        self._is_held = isinstance(turns, int) and 0 < turns <= _MOST_HELD
        self._count = estimate(turns) if self._is_held else 4
        self._held = self._code.local(self._count, x.dtype)
        self._element: Callable[[Dim, Dim], Term] = lambda _, position: reader.at(x, (*line, position))

    def fold(self, op: str, change: _Change = lambda _, x: x, term: Callable[[Term], Term] = lambda x: x) -> Term:
        """Change each element, and give the whole team the reduction of a term of the new ones."""
        total = Total(self._code, op, self._held.dtype, dims.ceildiv(self._length, self._size))
        self._sweep(change, lambda x: total.add(term(x)), stores=not self._is_held)
        return self._code.across_team(arithmetic.COMBINERS[op], total.get(), self._size)

    def finish(self, change: _Change) -> None:
        self._sweep(change, lambda _: None, stores=True)

    def _sweep(self, change: _Change, visit: Callable[[Term], None], stores: bool) -> None:
        """A thread loads several elements before it stores any, so that the loads overlap."""
        code = self._code
        length = self._length
        held = self._held
        with code.loop(dims.ceildiv(length, self._count * self._size)) as chunk:
            first = chunk * self._count * self._size + self._member
            with code.unrolled(self._count) as turn:
                position = code.clamped(first + turn * self._size, length)
                held[turn] = change(position, self._element(turn, position))
            with code.unrolled(self._count) as turn, code.when(code.within([first + turn * self._size], [length])):
                visit(held[turn])
                if stores:
                    self._output[first + turn * self._size] = held[turn]
        self._element = lambda turn, position: held[turn] if self._is_held else self._output[position]


def _write_softmax(reader: Reader, node: Node) -> None:
    code = on_gpu(reader)
    (*outer, length) = node.output.shape
    size = _team_size(dims.product(outer), length)
    with code.teams(outer, size) as (line, member):
        row = _HeldRow(reader, node.inputs[0], line, member, size)
        peak = row.fold("max")
        total = row.fold("sum", lambda _, x: arithmetic.exp_of_negative(x - peak, keeps_subnormals=True))
        scale = code.kept(1 / total)
        row.finish(lambda _, x: x * scale)


def _write_layer_norm(reader: Reader, node: Node) -> None:
    code = on_gpu(reader)
    (x, scale, bias) = node.inputs
    (*outer, length) = node.output.shape
    size = _team_size(dims.product(outer), length)
    with code.teams(outer, size) as (line, member):
        row = _HeldRow(reader, x, line, member, size)
        count = code.index(length).astype(x.dtype)
        mean = code.kept(row.fold("sum") / count)
        variance = row.fold("sum", lambda _, x: x - mean, lambda deviation: deviation * deviation) / count
        inverse = code.kept(1 / code.function("sqrt", variance + node.params["epsilon"]))
        row.finish(lambda at, x: arithmetic.fma(x * inverse, reader.at(scale, (at,)), reader.at(bias, (at,))))


REDUCE = Template(_write_reduce, (Need.ONCE,), has_epilogue=True)
SOFTMAX = Template(_write_softmax, (Need.ONCE,))
LAYER_NORM = Template(_write_layer_norm, (Need.ONCE, Need.STRIDED))
