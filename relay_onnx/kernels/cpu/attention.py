"""softmax(f(Q K)) V in one kernel. The scores of a few queries at a time stay in the cache, and are never stored."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from relay_onnx.core import Dim, Node, Shape, TensorType, Value, dims
from relay_onnx.core.dtypes import FLOAT32
from relay_onnx.core.primitive import Primitive, folding_everything
from relay_onnx.kernels import arithmetic
from relay_onnx.kernels.attention import apply_steps, find_attention
from relay_onnx.kernels.cpu.machine import CACHE_BYTES, CpuCode, Machine
from relay_onnx.kernels.cpu.rows import exponentiate
from relay_onnx.kernels.cpu.tiles import Product, Steps, Tile, choose_tile, pack
from relay_onnx.kernels.fusion import Need, Template
from relay_onnx.kernels.reader import Reader, broadcast_index, flatten
from relay_onnx.kernels.terms import Term

_MAX_KEYS = CACHE_BYTES // (4 * 12)
"""Past this, too few rows of scores fit the cache to make good tiles."""


def _type(*_: Value, shape: Shape, **_params: Any) -> TensorType:
    return TensorType(shape, FLOAT32)


ATTENTION = Primitive("attention", _type)
"""(Q, packed K, packed V, *others), with the `steps` and `clears_nan` of an `Attention`."""


def fuse_attention(machine: Machine, uses: Counter[Value], node: Node, inputs: Sequence[Value]) -> Value | None:
    """A rewrite rule."""
    found = find_attention(uses, node, inputs)
    if found is None:
        return None
    (queries, width), keys = node.output.shape[-2:], found.k.shape[-1]
    if not (isinstance(queries, int) and isinstance(keys, int) and isinstance(width, int)) or not 0 < keys <= _MAX_KEYS:
        return None
    if 0 in (queries, width):
        return None
    block, tiles = _choose_block(machine, queries, keys, width)
    with folding_everything():
        packed = pack(found.k, tiles[0]), pack(found.v, tiles[1])
    params = {
        "shape": node.output.shape,
        "steps": found.steps,
        "clears_nan": found.clears_nan,
        "block": block,
        "tiles": tiles,
    }
    return ATTENTION(found.q, *packed, *found.others, **params)


def _choose_block(machine: Machine, queries: int, keys: int, width: int) -> tuple[int, tuple[Tile, Tile]]:
    """How many queries go together, and the tiles of the two products."""

    def tiles(block: int) -> tuple[Tile, Tile]:
        return choose_tile(machine, block, keys), choose_tile(machine, block, width)

    def cost(block: int) -> float:
        first, second = tiles(block)
        return math.ceil(queries / block) * (first.cost(block, keys) * width + second.cost(block, width) * keys)

    most = min(queries, 60, CACHE_BYTES // (4 * keys))
    block = min(range(most, most // 3, -1), key=cost)
    return block, tiles(block)


def _write(reader: Reader, node: Node) -> None:
    code, (q, k, v, *others), block = reader.code, node.inputs, node.params["block"]
    assert isinstance(code, CpuCode)
    *batch, queries, width = node.output.shape
    keys = v.shape[-2]
    assert isinstance(keys, int)

    def multiply(
        index: Sequence[Dim], left: Callable[[Dim, Dim], Term], right: Value, tile: Tile, columns: Dim, finish: Any
    ) -> None:
        def steps(_: Sequence[Dim], rows: Sequence[Dim]) -> Steps:
            with code.loop(right.shape[-2]) as position:
                yield position, [partial(left, row, position) for row in rows]

        first = flatten((*broadcast_index(index, right.shape[:-3]), 0), right.shape[:-2])
        Product(
            code, tile, block, columns, right.shape[-2], 0, reader.dense(right), lambda _: first, steps, finish
        ).write_serially(())

    with code.parallel((*batch, dims.ceildiv(queries, block)), block * keys * width) as (*index, number):
        start = code.opaque(dims.minimum(number * block, queries - block), queries - block + 1)
        pitch = keys + -keys % 16
        scores, scales = code.local(block * pitch, FLOAT32), code.local(block, FLOAT32)

        def keep(_: Sequence[Dim], row: Dim, column: Dim, score: Term) -> None:
            scores[row * pitch + column] = score

        def query(row: Dim, position: Dim) -> Term:
            return reader.at(q, (*broadcast_index(index, q.shape[:-2]), start + row, position))

        multiply(index, query, k, node.params["tiles"][0], keys, keep)
        with code.loop(block) as row:
            line = scores.shifted(row * pitch)

            def score(column: Dim) -> Term:
                rest = [reader.at(x, broadcast_index((*index, start + row, column), x.shape)) for x in others]
                return apply_steps(node.params["steps"], line[column], rest)

            total = exponentiate(code, line, keys, score)
            scales[row] = 1 / total
            with code.when(node.params["clears_nan"] and arithmetic.isnan(total)), code.loop(keys) as column:
                line[column], scales[row] = 0, 1

        def finish(_: Sequence[Dim], row: Dim, column: Dim, result: Term) -> None:
            reader.finish((*index, start + row, column), result * scales[row])

        multiply(index, lambda row, position: scores[row * pitch + position], v, node.params["tiles"][1], width, finish)


TEMPLATES = {"attention": Template(_write, (Need.STRIDED, Need.DENSE, Need.DENSE, Need.STRIDED), has_epilogue=True)}
