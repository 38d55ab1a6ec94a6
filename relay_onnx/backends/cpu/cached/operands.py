"""What attention does the same way for one query and for many."""

from collections.abc import Callable, Sequence

import numpy as np

from relay_onnx.backends.cpu.isa import CACHE_LINE, CpuCode
from relay_onnx.backends.cpu.plans import Tile
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.reader import Index, Reader, broadcast_index
from relay_onnx.codegen.terms import Memory, Term
from relay_onnx.codegen.totals import is_deep
from relay_onnx.core import Dim, Node, Value, ops
from relay_onnx.core.dtypes import FLOAT32, FLOAT64, INT64

LEAST_PEAK = float(np.finfo(FLOAT32).min)
"""A query's highest score before it has any. -inf would make NaN of a span that is masked entirely."""

_LINE = CACHE_LINE // FLOAT32.itemsize


def group_size(result: Value, k: Value, v: Value) -> int:
    """How many heads, on the last axis of the batch, share their keys and values."""
    heads = result.shape[-3] if result.rank > 2 else 1
    return heads if isinstance(heads, int) and all(x.shape[-3:-2] in ((), (1,)) for x in (k, v)) else 1


class Operands:
    """A `cache` is an index of the batch without the axis of the group, and a `row` one of the result's rows."""

    def __init__(self, reader: Reader, node: Node) -> None:
        assert isinstance(reader.code, CpuCode)
        self.reader = reader
        self.code = reader.code
        self.node = node
        self.workspace, self.q, self.k, self.v, self._firsts, self._ends, *self._others = node.inputs
        (self.queries, width) = node.output.shape[-2:]
        (depth, self.keys) = self.k.shape[-2:]
        assert isinstance(depth, int) and isinstance(width, int)
        self.depth = depth
        self.width = width
        self.group = group_size(node.output, self.k, self.v)
        self.caches = node.output.shape[: -3 if self.group > 1 else -2]
        self.sum_dtype = FLOAT64 if is_deep(self.keys, FLOAT32) else FLOAT32
        """Of what is carried from one span of keys to the next."""

    def row(self, cache: Index, head: Dim, query: Dim) -> Index:
        return (*cache, *[head] * (self.group > 1), query)

    def query(self, row: Index, feature: Dim) -> Term:
        return self._at(self.q, (*row, feature))

    def key(self, cache: Index, key: Dim, feature: Dim) -> Term:
        return self._at(self.k, (*self.row(cache, 0, feature), key))

    def visible(self, row: Index) -> tuple[Term, Term]:
        """The first key, and the end."""
        return self._at(self._firsts, (*row, 0)).astype(INT64), self._at(self._ends, (*row, 0)).astype(INT64)

    def score(self, row: Index, key: Dim, product: Term) -> Term:
        others = [self._at(x, (*row, key)) for x in self._others]
        return ops.apply_steps(self.node.params["steps"], arithmetic.apply, product, others)

    def prefetch_key(self, cache: Index, key: Dim) -> None:
        for feature in range(0, self.depth, _LINE):
            self._prefetch(self.k, (*self.row(cache, 0, feature), key))

    def prefetch_value(self, cache: Index, key: Dim) -> None:
        for feature in range(0, self.width, _LINE):
            self._prefetch(self.v, (*self.row(cache, 0, key), feature))

    def carried(self, earlier: Term, decay: Term, added: Term) -> Term:
        return arithmetic.fma(earlier, decay.astype(self.sum_dtype), added.astype(self.sum_dtype))

    def add_values(
        self,
        cache: Index,
        keys: tuple[Dim, Dim],
        tile: Tile,
        row_tiles: Dim,
        weight: Callable[[Dim, Dim], Term],
        decays: Memory,
        sums: Memory,
    ) -> None:
        """Decay each row of the sums, and add the values of some keys, which are given by their start and number.

        `weight` takes a row, and a key's place among those.
        """
        code = self.code
        (start, length) = keys

        def add(first: Dim, count: int) -> None:
            vectors = [(first + offset, min(tile.lanes, count - offset)) for offset in range(0, count, tile.lanes)]
            with code.loop(row_tiles) as number:
                rows = [number * tile.rows + place for place in range(tile.rows)]
                totals = [[code.variable(code.literal(0, FLOAT32), lanes) for _, lanes in vectors] for _ in rows]
                with code.loop(length) as key:
                    values = [self._value(cache, start + key, feature, lanes) for feature, lanes in vectors]
                    for row, row_totals in zip(rows, totals, strict=True):
                        factor = weight(row, key)
                        for total, vector in zip(row_totals, values, strict=True):
                            total.set(arithmetic.fma(vector, factor, total.get()))
                for row, row_totals in zip(rows, totals, strict=True):
                    for (feature, lanes), total in zip(vectors, row_totals, strict=True):
                        place = row * self.width + feature
                        sums.store(place, self.carried(sums.load(place, lanes), decays[row], total.get()))

        whole, rest = divmod(self.width, tile.columns)
        if whole:
            with code.loop(whole) as panel:
                add(panel * tile.columns, tile.columns)
        if rest:
            add(whole * tile.columns, rest)

    def finish(self, row: Index, total: Term, sums: Callable[[Dim], Term]) -> None:
        """From the total of a row's weights, and the sum of each feature."""
        code = self.code
        clears_nan = self.node.params["clears_nan"]
        counts = ~total.equals(0) if clears_nan else code.index(self.keys) > 0  # no keys give 0, not 0 / 0
        scale = 1 / counts.select(total, 1)
        row = tuple(map(code.opaque, row, self.node.output.shape))
        for feature in code.vectors(self.width):
            result = sums(feature) * scale
            self.reader.finish((*row, feature), arithmetic.isnan(total).select(0, result) if clears_nan else result)

    def _prefetch(self, x: Value, index: Index) -> None:
        if memory := self.reader.locate(x, broadcast_index(index, x.shape)):
            self.code.prefetch(memory, 0)

    def _value(self, cache: Index, key: Dim, feature: Dim, lanes: int) -> Term:
        with self.code.vector(lanes) as lane:
            return self._at(self.v, (*self.row(cache, 0, key), feature + lane)).widened(lanes)

    def _at(self, x: Value, index: Sequence[Dim]) -> Term:
        return self.reader.at(x, broadcast_index(index, x.shape))
