"""Matrix products of float32s, or of narrow numbers packed into words."""

from collections.abc import Sequence
from functools import partial

from relay_onnx.backends.cpu.amx import AmxProduct, Taps
from relay_onnx.backends.cpu.isa import CpuCode
from relay_onnx.backends.cpu.microkernels import Factors
from relay_onnx.backends.cpu.plans import AMX_TILE, Plan, Planner
from relay_onnx.backends.cpu.tiles import Product, Steps, depth_loop, pack
from relay_onnx.backends.narrow import at_own_width
from relay_onnx.codegen.reader import Reader, broadcast_index, flatten
from relay_onnx.codegen.terms import Term
from relay_onnx.core import Dim, Node, TensorType, Value, dims, ops
from relay_onnx.core.primitive import folding_everything
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template


def _type(a: Value, panels: Value, *, columns: Dim, plan: Plan) -> TensorType:
    batch = ops.broadcast_shapes(a.shape[:-2], panels.shape[:-3])
    return TensorType((*batch, a.shape[-2], columns), plan.tile.factors.sum_dtype)


def _is_interleaved(a: Value) -> bool:
    """Whether a row of each matrix is stored before the next row of any."""
    view = a.made_by("transpose")
    return view is not None and view.params["axes"] == (1, 0, 2)


def gemm(a: Value, b: Value, planner: Planner, factors: Factors = Factors.FLOAT32) -> Value:
    shape = (*ops.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if dims.product(b.shape[:-2]) == 1:
        a = a.reshape(dims.product(a.shape[:-1]), a.shape[-1])
        b = b.reshape(*b.shape[-2:])
    batch = dims.product(ops.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    (rows, depth) = a.shape[-2:]
    b = at_own_width(b, planner.storage.has_float16)
    if b.const is not None and b.rank == 2:
        plan = planner.product_by_weights(rows, b.const, factors)
    else:
        is_interleaved = b.const is not None and _is_interleaved(a)
        plan = planner.product(batch, rows, b.shape[-1], depth, 4 * depth, factors, is_interleaved=is_interleaved)
    with folding_everything():
        panels = pack(b, planner.storage.panel_width(plan.tile, b, rows == 1))
    kernel = AMX_GEMM if plan.tile == AMX_TILE else GEMM
    return kernel(a, panels, columns=b.shape[-1], plan=plan).reshape(*shape)


def _write(reader: Reader, node: Node) -> None:
    code = reader.code
    (a, panels) = node.inputs
    assert isinstance(code, CpuCode)
    *batch, rows, columns = node.output.shape
    depth = a.shape[-1]
    plan = node.params["plan"]

    def steps(index: Sequence[Dim], tile_rows: Sequence[Dim]) -> Steps:
        matrix = broadcast_index(index, a.shape[:-2])
        with depth_loop(code, plan.tile, depth) as position:
            yield position, [partial(reader.at, a, (*matrix, row, position)) for row in tile_rows]

    def taps(index: Sequence[Dim]) -> Taps:
        yield 0, reader.dense(a).shifted(flatten((*broadcast_index(index, a.shape[:-2]), 0, 0), a.shape))

    def first_panel(index: Sequence[Dim]) -> Dim:
        return flatten((*broadcast_index(index, panels.shape[:-3]), 0), panels.shape[:-2])

    def finish(index: Sequence[Dim], row: Dim, column: Dim, result: Term) -> None:
        reader.finish((*index, row, column), result)

    common = (code, plan.tile, rows, columns, depth, reader.dense(panels), first_panel, finish)
    if node.op is AMX_GEMM:
        AmxProduct(*common, taps, stride=depth, run=depth, is_wide=reader.gains_by_wide_vectors).write(batch, plan)
    else:
        residuals = () if batch else reader.residuals
        Product(
            *common, steps, stored_width=panels.shape[-1], residuals=residuals, is_wide=reader.gains_by_wide_vectors
        ).write(batch, plan)


GEMM = KernelPrimitive("gemm", _type, template=Template(_write, (Need.STRIDED, Need.DENSE), has_epilogue=True))
"""MATMUL, with the right operand packed."""

AMX_GEMM = KernelPrimitive("amx_gemm", _type, template=Template(_write, (Need.DENSE,), has_epilogue=True))
