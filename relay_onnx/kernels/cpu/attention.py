"""softmax(f(Q K)) V in one kernel. The scores of a few queries at a time stay in the cache, and are never stored."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from relay_onnx.core import Dim, Node, Shape, TensorType, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32
from relay_onnx.core.patterns import scalar
from relay_onnx.core.primitive import Primitive, folding_everything
from relay_onnx.kernels import arithmetic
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
"""(Q, packed K, packed V, *others). Each of `steps` is an elementwise primitive's name, its number of operands and the
place of the scores among them; its other operands are the next `others`."""


def fuse_attention(machine: Machine, uses: Counter[Value], node: Node, inputs: Sequence[Value]) -> Value | None:
    """A rewrite rule. It follows the old graph to see that nothing else uses the scores, and the new one to build."""
    if node.op is not ops.MATMUL or node.output.dtype != FLOAT32:
        return None
    old, (weights, v) = node.inputs[0], inputs
    clears_nan = _is_nan_cleared(old) and uses[old] == 1
    if clears_nan:
        old, weights = _operand(old, 2), _operand(weights, 2)
    softmax = old.made_by("softmax")
    if not softmax or softmax.params["axis"] != old.rank - 1 or uses[old] != 1 + clears_nan:
        return None
    old, scores = _operand(old, 0), _operand(weights, 0)
    steps: list[tuple[str, int, int]] = []
    others: list[Value] = []
    while uses[old] == 1 and (step := old.made_by("add", "sub", "mul", "div", "where", "tanh")) and scores.node:
        place = next((place for place, value in enumerate(step.inputs) if _leads_to_product(value, old.shape)), None)
        if place is None:
            return None
        name, operands = step.op.name, [value for other, value in enumerate(scores.node.inputs) if other != place]
        if name == "div" and place == 0 and (divisor := scalar(operands[0])):
            name, operands = "mul", [ops.constant(1 / divisor, FLOAT32)]
        steps.insert(0, (name, len(step.inputs), place))
        others[:0] = operands
        old, scores = step.inputs[place], _operand(scores, place)
    product = scores.made_by("matmul")
    queries, keys, width = *scores.shape[-2:], v.shape[-1]
    if not product or uses[old] != 1 or scores.shape[:-1] != node.output.shape[:-1]:
        return None
    if not (isinstance(queries, int) and isinstance(keys, int) and isinstance(width, int)) or not 0 < keys <= _MAX_KEYS:
        return None
    if 0 in (queries, width):
        return None
    block, tiles = _choose_block(machine, queries, keys, width)
    with folding_everything():
        packed = pack(product.inputs[1], tiles[0]), pack(v, tiles[1])
    params = {
        "shape": node.output.shape,
        "steps": tuple(steps),
        "clears_nan": clears_nan,
        "block": block,
        "tiles": tiles,
    }
    return ATTENTION(product.inputs[0], *packed, *others, **params)


def _operand(value: Value, place: int) -> Value:
    return value.node.inputs[place] if value.node else value


def _is_nan_cleared(weights: Value) -> bool:
    """where(isnan(p), 0, p), by which torch zeroes the rows that are masked entirely."""
    where = weights.made_by("where")
    test = where and where.inputs[0].made_by("isnan")
    return bool(where and test and scalar(where.inputs[1]) == 0 and test.inputs[0] is where.inputs[2])


def _leads_to_product(value: Value, shape: Shape, depth: int = 6) -> bool:
    if value.shape != shape or value.dtype != FLOAT32 or value.node is None or depth == 0:
        return False
    is_elementwise = value.node.op.name in arithmetic.RULES
    return value.node.op is ops.MATMUL or (
        is_elementwise and any(_leads_to_product(v, shape, depth - 1) for v in value.node.inputs)
    )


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
                term = line[column]
                rest = iter([reader.at(x, broadcast_index((*index, start + row, column), x.shape)) for x in others])
                for name, count, place in node.params["steps"]:
                    term = arithmetic.RULES[name](*(term if at == place else next(rest) for at in range(count)))
                return term

            total = exponentiate(code, line, keys, score)
            scales[row] = 1 / total
            with code.when(node.params["clears_nan"] and arithmetic.isnan(total)), code.loop(keys) as column:
                line[column], scales[row] = 0, 1

        def finish(_: Sequence[Dim], row: Dim, column: Dim, result: Term) -> None:
            reader.finish((*index, start + row, column), result * scales[row])

        multiply(index, lambda row, position: scores[row * pitch + position], v, node.params["tiles"][1], width, finish)


TEMPLATES = {"attention": Template(_write, (Need.STRIDED, Need.DENSE, Need.DENSE, Need.STRIDED), has_epilogue=True)}
