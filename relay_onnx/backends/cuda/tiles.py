"""The loops of a matrix product, which matmul, convolution and attention share.

A block computes one tile of the result, and each thread a small part of that in registers. The operands pass through
shared memory a k-tile of the depth at a time, and the next few k-tiles are on their way while one is multiplied.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from relay_onnx.backends.cuda.grid import SHARED_BYTES, on_gpu
from relay_onnx.backends.cuda.multipliers import Multiplier, Scalars, TensorCores
from relay_onnx.backends.cuda.staging import Operand, Panel
from relay_onnx.backends.cuda.tiling import Tiling
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.reader import Index, Reader
from relay_onnx.codegen.terms import Memory, Variable
from relay_onnx.codegen.totals import DeepSums, is_deep
from relay_onnx.core import Dim, dims
from relay_onnx.core.dtypes import UINT8, DType

_MOST_STAGES = 4
_RESULT_PADDING = 8

Position: TypeAlias = Callable[[Dim, Dim], Index]
"""The index in the anchor's result of a row and a column."""


def deep_sums(sums: Memory, settled: Memory, count: int, depth_of_step: int) -> DeepSums:
    return DeepSums([Variable(sums.shifted(place), 1) for place in range(count)], settled, depth_of_step)


def product_tile(
    multiplier: Multiplier, shared: Memory, room: int, a: Panel, b: Panel, start: Dim, count: Dim, dtype: DType
) -> Memory:
    """This thread's sums over `count` k-tiles, in `room` bytes of shared memory. A barrier comes first and last."""
    code = multiplier.code
    stage_bytes = a.layout.bytes + b.layout.bytes
    stages = min(room // stage_bytes, _MOST_STAGES, max(dims.bounds(count)[1], 1) + 1)
    size = multiplier.height * multiplier.width
    sums = code.registers(size, dtype, 0)
    deep = None
    if is_deep(count * a.layout.depth, dtype):
        deep = deep_sums(sums, code.local(size, dtype), size, a.layout.depth)

    def k_tiles(number: Dim) -> list[Memory]:
        stage = code.opaque(number % stages, stages) * stage_bytes
        return [code.memory(shared.address(stage + at), a.operand.value.dtype) for at in (0, a.layout.bytes)]

    with code.loop(count + stages - 1) as turn:
        code.call(f"await_copies<{stages - 2}>")
        code.barrier()
        with code.when(code.index(turn) < code.index(count)):
            number = code.opaque(turn, count)
            for panel, k_tile in zip((a, b), k_tiles(number), strict=True):
                panel.fetch(k_tile, start + number * a.layout.depth)
        code.call("end_copy_group")
        with code.when(code.index(turn) >= stages - 1):
            left, right = k_tiles(code.opaque(turn - stages + 1, count))
            multiplier.multiply(left, right, sums)
            if deep:
                deep.step()
    if deep:
        deep.finish()
    code.barrier()
    return sums


def finish_tile(
    reader: Reader, multiplier: Multiplier, shared: Memory, sums: Memory, corner: Index, extents: Index, at: Position
) -> None:
    """The sums pass through shared memory, which adds up the slices and gives neighbours neighbouring results.

    A barrier comes last.
    """
    code = multiplier.code
    row_groups = multiplier.row_groups
    width = multiplier.width
    columns = multiplier.right.lines
    stride = columns + _RESULT_PADDING
    height = multiplier.height
    while multiplier.slices * row_groups * height * stride * sums.dtype.itemsize > SHARED_BYTES:
        height //= 2
    rows = row_groups * height
    run = multiplier.adjacent
    staged = code.memory(shared.address(), sums.dtype)
    with code.unrolled(multiplier.height // height) as portion:
        with code.unrolled(height) as i, code.unrolled(width // run) as j:
            slot = multiplier.slice * rows + i * row_groups + multiplier.row_group
            own = (portion * height + i) * width + j * run
            to = slot * stride + multiplier.column(j * run)
            code.call(f"store_vector<{run * sums.dtype.itemsize}>", sums.address(own), staged.address(to))
        code.barrier()

        def place(turn: Dim) -> tuple[Dim, Dim, Dim]:
            slot = turn * (code.threads // columns) + code.thread // columns
            column = code.thread % columns
            row = multiplier.row(slot % row_groups, portion * height + slot // row_groups)
            return slot * stride + column, corner[0] + row, corner[1] + column

        # Nothing is stored until all is computed, so that the loads of what follows the product go out together.
        count = rows * columns // code.threads
        results = code.local(count, reader.output.dtype)
        with code.unrolled(count) as turn:
            offset, *index = place(turn)
            shares = (staged[part * rows * stride + offset] for part in range(multiplier.slices))
            total = functools.reduce(arithmetic.COMBINERS["sum"], shares)
            results[turn] = reader.finished(at(*map(code.clamped, index, extents)), total)
        with code.unrolled(count) as turn:
            _, *index = place(turn)
            with code.when(code.within(index, extents)):
                reader.output[reader.destination(at(*map(code.opaque, index, extents)))] = results[turn]
        code.barrier()


def write_product(
    reader: Reader,
    tiling: Tiling,
    batch: Sequence[Dim],
    left: Operand,
    right: Operand,
    at: Callable[[Dim, Index, Dim, Dim], Index],
) -> None:
    """`at` gives the index in the anchor's result from the part, the index in the batch, the row and the column."""
    code = on_gpu(reader)
    tile = tiling.tile
    extents = (left.extent, right.extent)
    grid = (tiling.parts, *batch, *map(dims.ceildiv, extents, (tile.rows, tile.columns)))
    k_tiles = dims.ceildiv(left.depth, tile.depth * tiling.parts)
    with code.blocks(grid) as (part, *outer, down, across):
        index = tuple(outer)
        corner = (down * tile.rows, across * tile.columns)
        a = Panel(reader, left, left.layout(tile.rows, tile.depth), index, corner[0])
        b = Panel(reader, right, right.layout(tile.columns, tile.depth), index, corner[1])
        kind = TensorCores if tiling.on_tensor_cores else Scalars
        multiplier = kind(code, a.layout, b.layout, tile.height, tile.width)
        shared = code.local(SHARED_BYTES, UINT8, "shared")
        dtype = tiling.sum_dtype(left.value.dtype)
        sums = product_tile(multiplier, shared, SHARED_BYTES, a, b, part * k_tiles * tile.depth, k_tiles, dtype)
        finish_tile(reader, multiplier, shared, sums, corner, extents, functools.partial(at, part, index))
