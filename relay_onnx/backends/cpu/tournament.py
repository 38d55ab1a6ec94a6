"""The best of a row of float32s or int32s, one after another, by a tree of maxima.

An element and its position make one key, whose bits are those of a positive float64. So every CPU has a vector maximum
for keys, no two are equal, and the next best of a leaf is its greatest key below the last winner.
"""

from collections.abc import Callable, Sequence

from relay_onnx.backends.cpu.plans import CpuOptions
from relay_onnx.backends.portable import fold_row
from relay_onnx.backends.ranking import rising_bits
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.reader import Reader, flatten
from relay_onnx.codegen.terms import Memory, Term
from relay_onnx.core import Dim, Node, TensorType, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, DType
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

_LEAF_VECTORS = 4
_FAN_OUT = 32
_MOST_LEVELS = 2
_POSITION_BITS = {FLOAT32: 31, INT32: 30}
"""Integers use every pattern of their bits, so their keys need a spare one to stay clear of 0 and of NaN."""

_LEAST_NORMAL = 1 << 52


def _level_sizes(length: Dim, lanes: int) -> list[Dim]:
    """How many maxima each level of the tree holds, from the leaves' up. A short row needs none."""
    sizes: list[Dim] = []
    count = dims.ceildiv(length, _LEAF_VECTORS * lanes)
    while len(sizes) < _MOST_LEVELS and not dims.le(count, 1):
        count = dims.ceildiv(count, _FAN_OUT)
        sizes.append(count * _FAN_OUT)
    return sizes


def tree_size(length: Dim, lanes: int) -> Dim:
    """In float64s."""
    return sum(_level_sizes(length, lanes))


class Tournament:
    """NaN is above every number, and the first of equals wins."""

    def __init__(
        self, code: Code, element: Callable[[Dim], Term], dtype: DType, length: Dim, largest: bool, room: Memory
    ) -> None:
        """`room` has `tree_size` elements."""
        self._position_bits = _POSITION_BITS[dtype]
        self._last_position: int = 2**self._position_bits - 1
        self._code = code
        self._element = element
        self._length = length
        self._largest = largest
        self._leaf = _LEAF_VECTORS * code.vector_lanes
        self._sizes = _level_sizes(length, code.vector_lanes)
        self._levels = [room.shifted(sum(self._sizes[:level])) for level in range(len(self._sizes))]
        self._build()
        self._winner = code.variable(self._greatest(None))

    def position(self) -> Term:
        """Of the best element that is left. There must be one."""
        return self._last_position - (self._winner.get().view(INT64) & self._last_position)

    def advance(self) -> None:
        """A node's new maximum is found before its child's is stored, or the load would wait for that store."""
        code = self._code
        winner = self._winner.get()
        if not self._levels:
            self._winner.set(self._greatest(winner))
            return
        place = code.opaque(code.opaque(self.position()) // self._leaf)
        best = self._of_leaf(place, winner)
        for level in self._levels:
            parent = code.opaque(place // _FAN_OUT)
            others = self._greatest(winner) if level is self._levels[-1] else self._of_node(level, parent, winner)
            level[place] = best
            best = arithmetic.at_least(best, others)
            place = parent
        self._winner.set(best)

    def _build(self) -> None:
        code = self._code
        count = dims.ceildiv(self._length, self._leaf)
        for height, (level, size) in enumerate(zip(self._levels, self._sizes, strict=True)):
            with code.when(code.index(size) > 0):
                level.store(size - _FAN_OUT, code.literal(0, FLOAT64).widened(_FAN_OUT))
            with code.loop(count) as place:
                below = self._levels[height - 1]
                level[place] = self._of_node(below, place, None) if height else self._of_leaf(place, None)
            count = dims.ceildiv(count, _FAN_OUT)

    def _key(self, position: Dim) -> Term:
        code = self._code
        x = self._element(position)
        rising = rising_bits(x) if x.dtype == FLOAT32 else x
        rank = rising.view(UINT32) ^ (0x80000000 if self._largest else 0x7FFFFFFF)
        offset = self._last_position - position + _LEAST_NORMAL * (x.dtype == INT32)
        return ((rank.astype(UINT64) << self._position_bits) + code.index(offset).view(UINT64)).view(FLOAT64)

    def _fold(self, count: Dim, key: Callable[[Dim], Term], limit: Term | None) -> Term:
        def contender(at: Sequence[Dim]) -> Term:
            found = key(at[0])
            return found if limit is None else (found < limit).select(found, 0)

        return fold_row(self._code, "max", FLOAT64, (), count, contender, arithmetic.at_least)

    def _greatest(self, limit: Term | None) -> Term:
        if not self._levels:
            return self._fold(self._length, self._key, limit)
        return self._fold(self._sizes[-1], self._levels[-1].__getitem__, limit)

    def _of_node(self, level: Memory, node: Dim, limit: Term | None) -> Term:
        return self._fold(_FAN_OUT, level.shifted(node * _FAN_OUT).__getitem__, limit)

    def _of_leaf(self, leaf: Dim, limit: Term | None) -> Term:
        code = self._code
        best = code.variable(code.literal(0, FLOAT64))
        is_whole = code.index(leaf) < code.index(self._length // self._leaf)
        for applies, count in ((is_whole, self._leaf), (~is_whole, self._length % self._leaf)):
            if count != 0:
                with code.when(applies):
                    best.set(self._fold(count, lambda offset: self._key(leaf * self._leaf + offset), limit))
        return best.get()


def require_positions_fit(x: Value) -> None:
    length = x.shape[-1]
    ops.require(dims.less(length, dims.MAX_SIZE + 1), "a dim of ", length, f" is over the limit of {dims.MAX_SIZE}")


def lower(options: CpuOptions, node: Node, inputs: Sequence[Value]) -> Value:
    """A `top_k` or an `argsort`. What has no room in a key stays as it is."""
    (x,) = inputs
    if x.dtype != FLOAT32 and not (x.dtype == INT32 and dims.le(x.shape[-1], 2 ** _POSITION_BITS[INT32])):
        return node.op(x, **node.params)
    require_positions_fit(x)
    count = node.output.shape[-1]
    room = tree_size(x.shape[-1], options.isa.lanes)
    return ops.window(TOURNAMENT(x, count=count, largest=node.params.get("largest", False), room=room), -1, 0, count)


def _write(reader: Reader, node: Node) -> None:
    code = reader.code
    (x,) = node.inputs
    *lines, length = x.shape
    count = node.params["count"]
    with code.parallel(lines, length + 20 * count) as line:
        order = reader.output.shifted(flatten((*line, 0), node.output.shape))
        room = code.memory(order.address(count), FLOAT64)
        tournament = Tournament(
            code, lambda at: reader.at(x, (*line, at)), x.dtype, length, node.params["largest"], room
        )
        with code.loop(count) as rank:
            order[rank] = tournament.position()
            with code.when(code.index(rank + 1) < code.index(count)):
                tournament.advance()


TOURNAMENT = KernelPrimitive(
    "tournament",
    lambda x, count, largest, room: TensorType((*x.shape[:-1], count + room), INT64),
    template=Template(_write, (Need.DENSE,)),
)
"""`top_k`, with the room for its tree after each row's positions."""
