"""Walking trees without branches, several walks at once, so that each one's loads hide behind the others'.

A block of rows meets one tree after another, while both stay in the cache. The rows that are left over each walk
several trees at once. Either way a row's leaves are added in the order of the trees.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from relay_onnx.backends.cpu.isa import CACHE_LINE, WORTH_THREADS, CpuCode
from relay_onnx.backends.cpu.trees.slots import CHAINS, KINDS, Layout, key_dtype, key_offset
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.reader import Reader
from relay_onnx.codegen.terms import Memory, Term, Variable
from relay_onnx.core import Dim, Node, TensorType, Value, dims, ops
from relay_onnx.core.dtypes import BOOL, FLOAT32, INT32, INT64, UINT32, UINT64
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

_BLOCK_BYTES = 24 << 10
"""The part of the L1 cache that a block's keys may take."""

_MOST_BATCHES = 32
_LEAST_BLOCKS = 8
"""Blocks are made smaller until there are so many for the threads to share."""


def _key(x: Term, offset: Term | int) -> Term:
    """As `slots.py` has those of the thresholds."""
    top = 8 * x.dtype.itemsize - 1
    unsigned = key_dtype(x.dtype)
    flips = (x.view(INT32 if x.dtype == FLOAT32 else INT64) >> top).view(unsigned) | 1 << top
    return x.code.wrapping(operator.add, *x.code.alike(x.view(unsigned) ^ flips, offset)).astype(UINT64)


class _StoredKeys:
    """Those of a block's rows, which are counted from its start. A key is shifted to where a slot has its bound."""

    def __init__(self, reader: Reader, node: Node, start: Dim, count: Dim) -> None:
        code = reader.code
        assert isinstance(code, CpuCode)
        x = node.inputs[0]
        layout: Layout = node.params["layout"]
        self._stride = layout.stored_keys
        self._keys = code.scratch(_most_batches(node) * CHAINS * self._stride, UINT64)
        with code.loop(count) as row:
            keys = self._keys.shifted(row * self._stride)
            keys[0] = 0
            for feature in code.vectors(x.shape[1]):
                element = reader.at(x, (code.opaque(start + row, x.shape[0]), feature))
                for number, side in enumerate(layout.nan_sides):
                    key = _key(element, key_offset(x.dtype, side))
                    keys[1 + number * x.shape[1] + feature] = key << layout.bound_shift

    def at(self, row: Dim, column: Term) -> Term:
        return self._keys[row * self._stride + self._keys.code.opaque(column)]


class _ComputedKeys:
    """Like `_StoredKeys`. The kind of a column picks an offset, and a factor that shifts the key or makes it 0."""

    def __init__(self, reader: Reader, node: Node, start: Dim, count: Dim) -> None:
        code = reader.code
        assert isinstance(code, CpuCode)
        self._reader = reader
        self._x = x = node.inputs[0]
        self._start = start
        layout: Layout = node.params["layout"]
        self._offsets = code.local(KINDS, key_dtype(x.dtype))
        self._factors = code.local(KINDS, UINT64)
        self._offsets[0] = 0
        self._factors[0] = 0
        for kind, side in enumerate(layout.nan_sides, 1):
            self._offsets[kind] = key_offset(x.dtype, side)
            self._factors[kind] = 1 << layout.bound_shift
        lines = x.shape[1] * x.dtype.itemsize // CACHE_LINE
        if x in reader.memory and dims.le(2 * lines, layout.work):  # walks read in an order that the CPU cannot foresee
            with code.loop(count * lines) as line:
                code.prefetch(reader.memory[x], (start + count) * x.shape[1] + line * (CACHE_LINE // x.dtype.itemsize))

    def at(self, row: Dim, column: Term) -> Term:
        code = self._reader.code
        rows, features = self._x.shape
        kind = code.opaque(column & KINDS - 1)
        feature = code.opaque(column / KINDS, features)
        element = self._reader.at(self._x, (code.opaque(self._start, rows) + row, feature))
        return _key(element, self._offsets[kind]) * self._factors[kind]


class _Walk(NamedTuple):
    row: Dim
    words: list[Variable]
    """Those of the slot that it has come to."""


class _Block:
    """The code for one block of rows."""

    def __init__(self, reader: Reader, node: Node, start: Dim, count: Dim) -> None:
        assert isinstance(reader.code, CpuCode)
        self._code = reader.code
        self._layout: Layout = node.params["layout"]
        self._combine = arithmetic.COMBINERS[node.params["op"]]
        self._slots, self._steps, self._leaves = map(reader.dense, node.inputs[1:])
        self._keys = (_StoredKeys if self._layout.stored_keys else _ComputedKeys)(reader, node, start, count)
        self._outputs = node.output.shape[1]
        self._totals = reader.output.shifted(start * self._outputs)
        for position in self._code.vectors(count * self._outputs):
            self._totals[position] = ops.identity_element(node.params["op"], node.output.dtype)

    def walk_rows(self, batches: Dim) -> None:
        """The first rows, in batches of `CHAINS`."""
        code = self._code
        layout = self._layout
        with code.loops((layout.groups, layout.trees)) as (group, tree), code.loop(batches) as batch:
            root = group * layout.padded_trees + tree
            self._walk(group, [(batch * CHAINS + row, root) for row in range(CHAINS)], self._steps[root])

    def walk_trees(self, row: Dim) -> None:
        layout = self._layout
        with self._code.loops((layout.groups, layout.padded_trees // layout.chains)) as (group, batch):
            first = group * layout.padded_trees + batch * layout.chains
            steps = arithmetic.across_lanes(arithmetic.at_least, self._steps.load(first, layout.chains))
            self._walk(group, [(row, first + tree) for tree in range(layout.chains)], steps)

    def _walk(self, group: Dim, starts: Sequence[tuple[Dim, Dim]], first_steps: Term) -> None:
        """From each row and root to a leaf, which goes into the row's totals."""
        code = self._code
        walks = [_Walk(row, [code.variable(word) for word in self._words(root)]) for row, root in starts]
        with code.loop(code.opaque(first_steps.astype(INT64))):
            self._step(walks)
        if self._layout.stops_early:
            goes_on = code.variable(self._is_any_at_split(walks))
            with code.while_(goes_on):
                self._step(walks)
                self._step(walks)
                goes_on.set(self._is_any_at_split(walks))
        for walk in walks:
            self._add_leaf(self._totals.shifted(walk.row * self._outputs + group * self._layout.width), walk)

    def _step(self, walks: Sequence[_Walk]) -> None:
        code = self._code
        for walk in walks:
            word = walk.words[0].get()
            key = self._keys.at(walk.row, self._column(word))
            if self._layout.is_wide:
                child = (word >> 32) + (key > walk.words[1].get()).astype(UINT64)
            else:
                child = (word + key) >> (self._layout.column_bits + 32)
            slot = code.opaque(code.as_scalar(child.astype(INT64)))
            for variable, word in zip(walk.words, self._words(slot), strict=True):
                variable.set(word)

    def _is_any_at_split(self, walks: Sequence[_Walk]) -> Term:
        return self._column(functools.reduce(operator.or_, (walk.words[0].get() for walk in walks))).astype(BOOL)

    def _add_leaf(self, totals: Memory, walk: _Walk) -> None:
        code = self._code
        layout = self._layout
        bound = code.as_scalar((walk.words[-1].get() >> layout.bound_shift).astype(INT64))
        if layout.width == 1:
            totals[0] = self._combine(totals[0], bound.astype(key_dtype(totals.dtype)).view(totals.dtype))
            return
        values = self._leaves.shifted(code.opaque(bound.astype(UINT32).astype(INT64)) * layout.width)
        for position in code.vectors(layout.width):
            totals[position] = self._combine(totals[position], values[position])

    def _words(self, slot: Dim) -> list[Term]:
        count = 2 if self._layout.is_wide else 1
        return [self._slots[slot * count + word] for word in range(count)]

    def _column(self, word: Term) -> Term:
        return (word & (1 << self._layout.column_bits) - 1).astype(INT64)


def _most_batches(node: Node) -> int:
    x = node.inputs[0]
    assert isinstance(x.shape[1], int)
    row_bytes: int = 8 * node.params["layout"].stored_keys or x.shape[1] * x.dtype.itemsize
    return min(max(_BLOCK_BYTES // (CHAINS * row_bytes), 1), _MOST_BATCHES)


def _write(reader: Reader, node: Node) -> None:
    code = reader.code
    assert isinstance(code, CpuCode)
    rows = node.output.shape[0]
    size = code.opaque(CHAINS * dims.clamp(rows // (CHAINS * _LEAST_BLOCKS), 1, _most_batches(node)))
    is_worth_threads = code.index(rows) > max(WORTH_THREADS // node.params["layout"].work, CHAINS)
    with code.tasks([code.opaque(dims.ceildiv(rows, size))], is_worth_threads) as (index,):
        start = code.opaque(index * size)
        count = code.opaque(dims.minimum(rows - start, size))
        block = _Block(reader, node, start, count)
        if not dims.le(rows, CHAINS - 1):
            with code.when(code.index(count) >= CHAINS):
                block.walk_rows(count // CHAINS)
        if rows % CHAINS != 0:
            with code.loop(count, count // CHAINS * CHAINS) as row:
                block.walk_trees(row)


def _type(x: Value, *_tables: Value, layout: Layout, op: str) -> TensorType:
    return TensorType((x.shape[0], layout.groups * layout.width), x.dtype)


WALK = KernelPrimitive("walk_trees", _type, template=Template(_write, (Need.STRIDED, Need.DENSE)))
