"""The GPU's table, and the passes around it."""

from typing import Any

import tvm

from relay_onnx.backends import portable, strings
from relay_onnx.backends.cuda import attention, blockwise, gemm, nvcc, ordered, rows, windows
from relay_onnx.backends.cuda.grid import CudaCode
from relay_onnx.backends.cuda.source import KernelSource, translation_unit
from relay_onnx.backends.table import Row, Table, has_whole_words, is_along_last_axis
from relay_onnx.core import Graph, Node, ops
from relay_onnx.core.dtypes import UINT64
from relay_onnx.passes.attention import form_attention
from relay_onnx.passes.half_products import form_half_products
from relay_onnx.passes.halves import round_halves
from relay_onnx.passes.precision import Precision, round_products

TABLE = Table[None](
    {
        ops.MATMUL: Row(gemm.lower),
        ops.half_matmul: Row(gemm.lower),
        ops.block_matmul: Row(blockwise.lower, accepts=has_whole_words),
        ops.CONV: Row(windows.lower_conv, accepts=windows.has_fixed_filters),
        ops.half_conv: Row(windows.lower_conv, accepts=windows.suits_tensor_cores),
        ops.MAX_POOL: Row(windows.lower_pool),
        ops.AVG_POOL: Row(windows.lower_pool),
        ops.attention: Row(attention.lower, accepts=attention.fills_tiles),
        ops.softmax: Row(template=rows.SOFTMAX, accepts=is_along_last_axis),
        ops.layer_norm: Row(template=rows.LAYER_NORM),
        ops.ARGSORT: Row(template=ordered.ARGSORT),
        ops.REDUCE: Row(template=rows.REDUCE),
        ops.CUMULATIVE: Row(template=ordered.CUMULATIVE),
        ops.CONCAT: Row(template=portable.CONCAT),
        ops.SCATTER: Row(ordered.lower_overwriting, portable.SCATTER, accepts=ordered.overwrites),
        ops.WRITE_ROW: Row(template=portable.WRITE_ROW),
        **strings.ROWS,
    }
)


def _suits_tensor_cores(node: Node) -> bool:
    if node.op is ops.MATMUL:
        return not gemm.is_thin(*node.inputs)
    return node.op is ops.CONV and windows.suits_tensor_cores(node)


class CudaDevice:
    """See `device.Device`."""

    address_dtype = UINT64
    has_own_memory = True
    has_vectors = False

    def __init__(self, target: Any, precision: Precision) -> None:
        self.host = target.host or tvm.target.Target("llvm")
        self.template_of = TABLE.template_of
        self.kernels: dict[KernelSource, int] = {}
        self._precision = precision
        self._architectures = nvcc.architectures(str(target.attrs["arch"]))

    def lower(self, graph: Graph) -> Graph:
        graph = form_attention(round_halves(graph))
        if nvcc.generation(self._architectures[0]) >= 80:
            graph = round_products(form_half_products(TABLE.spell_out(graph)), self._precision, _suits_tensor_cores)
        return TABLE.lower(TABLE.spell_out(graph), None)

    def new_code(self) -> CudaCode:
        return CudaCode(self.kernels)

    def source(self) -> str:
        return translation_unit(self.kernels)

    def fatbin(self) -> bytes:
        return nvcc.fatbin(self.source(), self._architectures)
