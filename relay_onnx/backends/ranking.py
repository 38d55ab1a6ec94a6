"""Sorting, and the best few of a row, by a heap of positions within the output itself."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.reader import Index, Reader, flatten
from relay_onnx.codegen.terms import Term
from relay_onnx.core import Dim, Node, dims
from relay_onnx.core.dtypes import BOOL, INT64, UINT8, UINT64
from relay_onnx.schedule.templates import Need, Template

_VECTORS_PER_LOOK = 4

_MOST_KEPT_KEYS = 2048
"""A heap this small has its keys beside it on the stack, which saves a load at each step."""


def rising_bits(x: Term) -> Term:
    """Floats as signed integers in the same order. The two zeros are equal, and NaN is just above infinity."""
    integer = np.dtype(f"int{8 * x.dtype.itemsize}")
    bits = x.equals(0).select(0, x.view(integer))
    rising = bits ^ ((bits >> (8 * integer.itemsize - 1)) & np.iinfo(integer).max)
    return arithmetic.isnan(x).select(int(np.array(np.inf, x.dtype).view(integer)) + 1, rising)


class _Entry(NamedTuple):
    key: Term
    """An int64. The least is the best."""
    position: Term

    def precedes(self, other: "_Entry") -> Term:
        return (self.key < other.key) | (self.key.equals(other.key) & (self.position < other.position))


class _Heap:
    """The best positions of a row so far, with the worst of them on top."""

    def __init__(self, reader: Reader, node: Node, line: Index) -> None:
        self._code = reader.code
        self._largest: bool = node.params.get("largest", False)
        self._element: Callable[[Dim], Term] = lambda position: reader.at(node.inputs[0], (*line, position))
        self._length = node.inputs[0].shape[-1]
        self._count = node.output.shape[-1]
        self._order = reader.output.shifted(flatten((*line, 0), node.output.shape))
        most = dims.bounds(self._count)[1]
        self._keys = reader.code.local(max(most, 1), INT64) if most <= _MOST_KEPT_KEYS else None

    def fill(self) -> None:
        code = self._code
        with code.loop(self._count) as position:
            self._put(position, self._entry_of(position))
        with code.loop(self._count // 2) as step:
            parent = self._count // 2 - 1 - step
            self._sink(self._at(parent), parent, self._count)

    def offer_the_rest(self) -> None:
        """Most elements are no match for the top, which a few vectors of them show at once."""
        code = self._code
        for position in code.vectors(self._length - self._count, lanes=_VECTORS_PER_LOOK * code.vector_lanes):
            top = self._element(code.opaque(self._order[0], self._length))
            x = self._element(self._count + position)
            is_beaten = (x <= top) if self._largest else (x >= top)  # never where either is NaN
            if not code.varies(position):
                self._offer(self._count + position, is_beaten)
                continue
            with code.when(code.any_lane(~is_beaten)):
                spilled = code.spill(is_beaten.astype(UINT8))
                with code.each_lane():
                    self._offer(self._count + position, spilled[code.lane].astype(BOOL))

    def sort(self) -> None:
        with self._code.loop(dims.maximum(self._count - 1, 0)) as step:
            end = self._count - 1 - step
            item = self._at(end)
            self._order[end] = self._order[0]
            self._sink(item, 0, end)

    def _offer(self, position: Dim, is_beaten: Term) -> None:
        code = self._code
        with code.when(~is_beaten):
            item = self._entry_of(position)
            with code.when(item.precedes(self._at(0))):
                self._sink(item, 0, self._count)

    def _entry_of(self, position: Dim) -> _Entry:
        x = self._element(position)
        key = rising_bits(x) if x.dtype.kind == "f" else x ^ 2**63 if x.dtype == UINT64 else x
        return _Entry(key.astype(INT64) ^ (-1 if self._largest else 0), self._code.index(position))

    def _at(self, place: Dim) -> _Entry:
        position = self._order[place]
        if self._keys:
            return _Entry(self._keys[place], position)
        return self._entry_of(self._code.opaque(position, self._length))

    def _put(self, place: Dim, entry: _Entry) -> None:
        self._order[place] = entry.position
        if self._keys:
            self._keys[place] = entry.key

    def _sink(self, item: _Entry, start: Dim, end: Dim) -> None:
        code = self._code
        hole = code.variable(code.index(start))
        last = code.index(end - 1)
        sinking = code.variable(code.literal(True, BOOL))
        with code.while_(sinking):
            first = hole.get() * 2 + 1
            left = arithmetic.at_most(first, last)
            right = arithmetic.at_most(first + 1, last)
            place = self._at(code.opaque(left)).precedes(self._at(code.opaque(right))).select(right, left)
            child = self._at(code.opaque(place))
            sinking.set((first <= last) & item.precedes(child))
            with code.when(sinking.get()):
                self._put(code.opaque(hole.get()), child)
                hole.set(place)
        self._put(code.opaque(hole.get()), item)


def _write(reader: Reader, node: Node) -> None:
    code = reader.code
    *lines, length = node.inputs[0].shape
    count = node.output.shape[-1]
    with code.parallel(lines, length + 20 * count) as line, code.when(code.index(count) > 0):
        heap = _Heap(reader, node, line)
        heap.fill()
        if count != length:
            heap.offer_the_rest()
        heap.sort()


BY_HEAP = Template(_write, (Need.STRIDED,))
"""For `top_k` and `argsort`. Ties go to the lower position, which makes it stable."""
