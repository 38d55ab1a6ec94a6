"""Walking trees without branches, several walks at once, so that each one's loads hide behind the others'.

A block of rows meets one tree after another, while both stay in the cache. The rows that are left over each walk
several trees at once. Either way a row's leaves are added in the order of the trees.
"""

import functools
import operator
from collections.abc import Sequence

from relay_onnx.backends.cpu.isa import CpuCode
from relay_onnx.backends.cpu.trees.slots import CHAINS, Layout, key_dtype, key_offset
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.reader import Reader
from relay_onnx.codegen.terms import Memory, Term, Variable
from relay_onnx.core import Dim, Node, TensorType, Value, dims, ops
from relay_onnx.core.dtypes import BOOL, INT64, UINT32, UINT64
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

_BLOCK_BYTES = 24 << 10
"""The part of the L1 cache that a block's keys may take."""

_MOST_BLOCK_ROWS = 256
_LEAST_BLOCKS = 8
"""Blocks are made smaller until there are so many for the threads to share."""


def _key(x: Term, offset: Term | int) -> Term:
    """As `slots.py` has those of the thresholds."""
    bits = 8 * x.dtype.itemsize
    unsigned = key_dtype(x.dtype)
    flips = (x.view(unsigned).astype(unsigned).view(_signed(x)) >> (bits - 1)).view(unsigned) | 1 << (bits - 1)
    return x.code.wrapping(operator.add, *x.code.alike(x.view(unsigned) ^ flips, offset)).astype(UINT64)


def _signed(x: Term):
    import numpy as np
    return np.dtype(f"int{8 * x.dtype.itemsize}")


class _Block:
    """The code for one block of rows, which are counted from its start."""

    def __init__(self, reader: Reader, node: Node, start: Dim, capacity: int) -> None:
        assert isinstance(reader.code, CpuCode)
        self._code = reader.code
        self._reader = reader
        self._layout: Layout = node.params["layout"]
        self._op: str = node.params["op"]
        self._x = node.inputs[0]
        self._slots, self._steps, self._leaves = map(reader.dense, node.inputs[1:])
        self._start = start
        self._outputs = node.output.shape[1]
        self._totals = reader.output.shifted(start * self._outputs)
        self._columns = _columns(node)
        self._keys = self._code.scratch(capacity * self._columns, UINT64) if self._layout.stores_keys else None

    def prepare(self, rows: Dim) -> None:
        code = self._code
        features = self._x.shape[1]
        for position in code.vectors(rows * self._outputs):
            self._totals[position] = ops.identity_element(self._op, self._x.dtype)
        if self._keys is None:
            return
        with code.loop(rows) as row:
            keys = self._keys.shifted(row * self._columns)
            keys[0] = 0
            for feature in code.vectors(features):
                x = self._feature(row, feature)
                for position, side in enumerate(self._layout.nan_sides):
                    keys[1 + position * features + feature] = self._in_place(_key(x, key_offset(x.dtype, side)))

    def walk_rows(self, batches: Dim) -> None:
        """The first `CHAINS` times so many rows."""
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
        """From each row and root to a leaf, which is added to the row's totals."""
        code = self._code
        walks = [(row, code.variable(code.index(root))) for row, root in starts]
        with code.loop(code.opaque(first_steps.astype(INT64))):
            self._step(walks)
        if self._layout.stops_early:
            goes_on = code.variable(self._is_any_split(walks))
            with code.while_(goes_on):
                self._step(walks)
                self._step(walks)
                goes_on.set(self._is_any_split(walks))
        for row, slot in walks:
            self._add_leaf(self._totals.shifted(row * self._outputs + group * self._layout.width), slot)

    def _step(self, walks: Sequence[tuple[Dim, Variable]]) -> None:
        for row, slot in walks:
            word = self._word(slot)
            key = self._key_of(row, self._column(word))
            if self._layout.is_wide:
                child = (word >> 32) + (key > self._word(slot, 1)).astype(UINT64)
            else:
                child = (word + key) >> 32 + self._layout.column_bits
            slot.set(child.astype(INT64))

    def _is_any_split(self, walks: Sequence[tuple[Dim, Variable]]) -> Term:
        return self._column(functools.reduce(operator.or_, (self._word(slot) for _, slot in walks))).astype(BOOL)

    def _add_leaf(self, totals: Memory, slot: Variable) -> None:
        code = self._code
        layout = self._layout
        combine = arithmetic.COMBINERS[self._op]
        payload = self._word(slot, 1) if layout.is_wide else (self._word(slot) >> layout.column_bits).astype(UINT32)
        if layout.width == 1:
            totals[0] = combine(totals[0], payload.astype(key_dtype(totals.dtype)).view(totals.dtype))
            return
        values = self._leaves.shifted(code.opaque(payload.astype(INT64)) * layout.width)
        for position in code.vectors(layout.width):
            totals[position] = combine(totals[position], values[position])

    def _word(self, slot: Variable, which: int = 0) -> Term:
        return self._slots[self._code.opaque(slot.get()) * (1 + self._layout.is_wide) + which]

    def _column(self, word: Term) -> Term:
        return (word & 2**self._layout.column_bits - 1).astype(INT64)

    def _feature(self, row: Dim, feature: Dim) -> Term:
        return self._reader.at(self._x, (self._code.opaque(self._start + row, self._x.shape[0]), feature))

    def _in_place(self, key: Term) -> Term:
        """Where a slot has its bound."""
        return key if self._layout.is_wide else key << self._layout.column_bits

    def _key_of(self, row: Dim, column: Term) -> Term:
        code = self._code
        if self._keys is not None:
            return self._keys[row * self._columns + code.opaque(column)]
        features = code.index(self._x.shape[1])
        first, last = (key_offset(self._x.dtype, self._layout.nan_sides[side]) for side in (0, -1))
        is_last = column > features
        feature = arithmetic.at_least(is_last.select(column - features, column) - 1, 0)
        offset = is_last.select(code.literal(last, key_dtype(self._x.dtype)), first)
        key = _key(self._feature(row, code.opaque(feature, self._x.shape[1])), offset)
        return self._in_place(key) * (column > 0).astype(UINT64)


def _columns(node: Node) -> int:
    features = node.inputs[0].shape[1]
    assert isinstance(features, int)
    return 1 + len(node.params["layout"].nan_sides) * features


def _write(reader: Reader, node: Node) -> None:
    code = reader.code
    rows = node.output.shape[0]
    capacity = CHAINS * min(max(_BLOCK_BYTES // (8 * CHAINS * _columns(node)), 1), _MOST_BLOCK_ROWS // CHAINS)
    size = code.opaque(CHAINS * dims.clamp(rows // (CHAINS * _LEAST_BLOCKS), 1, capacity // CHAINS))
    blocks = code.opaque(dims.ceildiv(rows, size))
    assert isinstance(code, CpuCode)
    work = rows * node.params["layout"].work
    with code.tasks([blocks], (code.index(rows) > CHAINS) & (code.index(work) >= 16000)) as (index,):
        start = code.opaque(index * size)
        count = code.opaque(dims.minimum(rows - start, size), capacity + 1)
        block = _Block(reader, node, start, capacity)
        block.prepare(count)
        if not dims.le(rows, CHAINS - 1):
            with code.when(code.index(count) >= CHAINS):
                block.walk_rows(count // CHAINS)
        if rows % CHAINS != 0:
            with code.loop(count, count // CHAINS * CHAINS) as row:
                block.walk_trees(row)


def _type(x: Value, *_tables: Value, layout: Layout, op: str) -> TensorType:
    return TensorType((x.shape[0], layout.groups * layout.width), x.dtype)


WALK = KernelPrimitive("walk_trees", _type, template=Template(_write, (Need.STRIDED, Need.DENSE)))
