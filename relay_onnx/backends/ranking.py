"""Sorting, and the best few of a row, by a heap of positions within the output itself."""

from collections.abc import Callable

from relay_onnx.backends.portable import sorts_before
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.reader import Index, Reader, flatten
from relay_onnx.codegen.terms import Term
from relay_onnx.core import Dim, Node, dims
from relay_onnx.core.dtypes import BOOL, UINT8
from relay_onnx.schedule.templates import Need, Template

_VECTORS_PER_LOOK = 4


class _Heap:
    """The best positions of a row so far, with the worst of them on top."""

    def __init__(self, reader: Reader, node: Node, line: Index) -> None:
        self._code = reader.code
        self._largest: bool = node.params.get("largest", False)
        self._element: Callable[[Dim], Term] = lambda position: reader.at(node.inputs[0], (*line, position))
        self._length = node.inputs[0].shape[-1]
        self._count = node.output.shape[-1]
        self._order = reader.output.shifted(flatten((*line, 0), node.output.shape))

    def fill(self) -> None:
        code = self._code
        with code.loop(self._count) as position:
            self._order[position] = code.index(position)
        with code.loop(self._count // 2) as step:
            parent = self._count // 2 - 1 - step
            self._sink(code.index(parent), parent, self._count)

    def offer_the_rest(self) -> None:
        """Most elements are no match for the top, which a few vectors of them show at once."""
        code = self._code
        for position in code.vectors(self._length - self._count, lanes=_VECTORS_PER_LOOK * code.vector_lanes):
            top = self._at(self._order[0])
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
            item = self._order[end]
            self._order[end] = self._order[0]
            self._sink(item, 0, end)

    def _offer(self, position: Dim, is_beaten: Term) -> None:
        code = self._code
        with code.when(~is_beaten), code.when(self._precedes(code.index(position), self._order[0])):
            self._sink(code.index(position), 0, self._count)

    def _at(self, position: Term) -> Term:
        return self._element(self._code.opaque(position, self._length))

    def _precedes(self, i: Term, j: Term) -> Term:
        if self._largest:
            return sorts_before(self._at(j), self._at(i), i, j)
        return sorts_before(self._at(i), self._at(j), i, j)

    def _sink(self, item: Term, start: Dim, end: Dim) -> None:
        code = self._code
        order = self._order
        hole = code.variable(code.index(start))
        last = code.index(end - 1)
        sinking = code.variable(code.literal(True, BOOL))
        with code.while_(sinking):
            first = hole.get() * 2 + 1
            left = arithmetic.at_most(first, last)
            right = arithmetic.at_most(first + 1, last)
            child = self._precedes(order[code.opaque(left)], order[code.opaque(right)]).select(right, left)
            sinking.set((first <= last) & self._precedes(item, order[code.opaque(child)]))
            with code.when(sinking.get()):
                order[code.opaque(hole.get())] = order[code.opaque(child)]
                hole.set(child)
        order[code.opaque(hole.get())] = item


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
