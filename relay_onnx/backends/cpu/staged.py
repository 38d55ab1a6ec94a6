"""Products of many rows with weights that take several instructions to turn into floats.

A block of rows shares one chunk of a panel after another, as floats on the stack.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from relay_onnx.backends.cpu.isa import CACHE_BYTES
from relay_onnx.backends.cpu.plans import Plan, Tile
from relay_onnx.backends.cpu.tiles import Product, RegisterProduct, Steps
from relay_onnx.codegen.terms import Memory, Term
from relay_onnx.core import Dim, dims
from relay_onnx.core.dtypes import FLOAT32

_LONGEST_CHUNK = 768
_BLOCK_ROWS = range(48, 257)


def block_of(tile: Tile, row_bytes: int) -> int:
    """For a `Plan`: as many tiles of rows as stay in the cache, but enough to share the cost of widening."""
    return math.ceil(min(max(CACHE_BYTES // row_bytes, _BLOCK_ROWS[0]), _BLOCK_ROWS[-1]) / tile.rows)


def write_block(
    product: RegisterProduct,
    block: Dim,
    panel: Dim,
    plan: Plan,
    group: int,
    left: Callable[[Dim, Dim], Term],
    widen: Callable[[Dim, Memory], None],
) -> None:
    """The product's depth counts groups of so many positions. `left` takes a row and a position.

    `widen` stores one group of the panel, as a panel of floats holds it.
    """
    code = product.code
    tile = product.tile
    assert isinstance(product.depth, int) and isinstance(plan.block, int)
    chunks = math.ceil(product.depth * group / _LONGEST_CHUNK)
    groups = math.ceil(product.depth / chunks)
    most_rows = plan.block * tile.rows
    start = block * most_rows
    count = code.opaque(code.index(dims.minimum(product.rows - start, most_rows)), most_rows + 1)
    floats = code.scratch(groups * group * tile.columns, FLOAT32)
    results = code.scratch(most_rows * tile.columns, FLOAT32)
    for place in code.vectors(count * tile.columns):
        results[place] = 0

    def add(_: Sequence[Dim], row: Dim, column: Dim, term: Term) -> None:
        results[row * tile.columns + column] += term

    with code.loop(chunks) as chunk:
        first = chunk * groups
        length = groups if product.depth % groups == 0 else dims.minimum(product.depth - first, groups)
        with code.loop(length) as number:
            widen(first + number, floats.shifted(number * group * tile.columns))

        def steps(_: Sequence[Dim], rows: Sequence[Dim]) -> Steps:
            with code.loop(length * group) as position:
                yield position, [partial(left, start + row, first * group + position) for row in rows]

        Product(code, tile, count, tile.columns, groups * group, floats, lambda _: 0, add, steps).write_serially(())
    product.finish_rows((), start, count, panel, results)
