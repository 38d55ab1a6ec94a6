"""The CPU's table, and the passes around it."""

from collections.abc import Sequence
from typing import Any

from relay_onnx.backends import portable, ranking, strings
from relay_onnx.backends.choices import Choices
from relay_onnx.backends.cpu import (
    attention,
    bfloat16,
    blockwise,
    cached,
    integer,
    planar_conv,
    products,
    reductions,
    rows,
    suppression,
    tournament,
    trees,
)
from relay_onnx.backends.cpu.expansion import fuse_expansions
from relay_onnx.backends.cpu.extremes import pair_extremes
from relay_onnx.backends.cpu.isa import CpuCode, InstructionSet
from relay_onnx.backends.cpu.microkernels import Factors
from relay_onnx.backends.cpu.plans import CpuOptions, Storage
from relay_onnx.backends.cpu.tied import share_tied_weights
from relay_onnx.backends.table import Row, Table, has_whole_words, is_along_last_axis
from relay_onnx.core import Graph, Node, Value, ops
from relay_onnx.core.dtypes import UINT32, UINT64
from relay_onnx.passes.attention import form_attention
from relay_onnx.passes.halves import has_halves, keep_wide
from relay_onnx.passes.padding import absorb_padding
from relay_onnx.passes.precision import Precision
from relay_onnx.passes.quantized import form_integer_products


def _lower_attention(options: CpuOptions, node: Node, inputs: Sequence[Value]) -> Value:
    lower = cached.lower if cached.suits(node) else attention.lower
    return lower(options, node, inputs)


TABLE = Table[CpuOptions](
    {
        ops.MATMUL: Row(products.lower_matmul),
        ops.CONV: Row(products.lower_conv, accepts=products.suits_conv),
        ops.CONV_TRANSPOSE: Row(products.lower_conv_transpose, accepts=products.suits_conv_transpose),
        ops.MAX_POOL: Row(products.lower_pool),
        ops.AVG_POOL: Row(products.lower_pool),
        ops.INTEGER_MATMUL: Row(integer.lower_matmul, accepts=products.is_worth_packing),
        ops.INTEGER_CONV: Row(integer.lower_conv, accepts=products.has_fixed_filters),
        ops.block_matmul: Row(blockwise.lower, accepts=has_whole_words),
        ops.attention: Row(_lower_attention, accepts=attention.has_fixed_heads),
        ops.half_matmul: Row(bfloat16.lower_matmul),
        ops.half_conv: Row(bfloat16.lower_conv),
        ops.half_attention: Row(attention.lower),
        ops.tree_ensemble: Row(trees.lower, accepts=trees.has_fixed_trees),
        ops.softmax: Row(template=rows.SOFTMAX, accepts=is_along_last_axis),
        ops.log_softmax: Row(template=rows.LOG_SOFTMAX, accepts=is_along_last_axis),
        ops.layer_norm: Row(template=rows.LAYER_NORM),
        ops.top_k: Row(tournament.lower, ranking.BY_HEAP),
        ops.ARGSORT: Row(tournament.lower, ranking.BY_HEAP),
        ops.choose_boxes: Row(suppression.lower, accepts=suppression.has_float_boxes),
        ops.REDUCE: Row(template=reductions.REDUCE),
        ops.CUMULATIVE: Row(template=reductions.CUMULATIVE),
        ops.CONCAT: Row(template=portable.CONCAT),
        ops.SCATTER: Row(template=portable.SCATTER),
        ops.scatter_extreme: Row(portable.lower_scatter_extreme),
        ops.WRITE_ROW: Row(template=portable.WRITE_ROW),
        **strings.ROWS,
    }
)


class CpuDevice:
    """See `device.Device`."""

    has_own_memory = False
    has_vectors = True

    def __init__(self, target: Any, choices: Choices, precision: Precision, sharers: Sequence[Any] = ()) -> None:
        """The `sharers` are the targets of all of a library's CPU levels, if it has several."""
        self.host = target
        self.template_of = TABLE.template_of
        self._isa = InstructionSet.of(target)
        self.address_dtype = UINT32 if self._isa.system == "wasm" else UINT64
        self._sharers = list(map(InstructionSet.of, sharers))
        self._choices = choices
        self._precision = precision

    def lower(self, graph: Graph) -> Graph:
        isa = self._isa
        readers = self._sharers or [isa]
        storage = Storage(
            is_shared=bool(self._sharers),
            # Weights may fit float16 in any model, but widening them costs a large product a few percent.
            has_float16=has_halves(graph) and any(reader.widens_halves for reader in readers),
            has_int8=any(reader.byte_factors() for reader in readers),
            is_balanced=any(reader.has_idle_adders for reader in self._sharers),
        )
        options = CpuOptions(isa, self._choices, storage)
        graph = keep_wide(graph)
        if storage.has_int8:  # without it, floats are as fast and have Winograd's method
            graph = form_integer_products(graph)
        graph = TABLE.spell_out(form_attention(absorb_padding(graph)))
        graph = planar_conv.lower_convolutions(graph, options)
        graph = fuse_expansions(graph, options)
        if self._precision == "bfloat16" and isa.microkernel(Factors.BFLOAT16):
            graph = bfloat16.round_factors(graph, isa)
        return share_tied_weights(pair_extremes(TABLE.lower(graph, options)))

    def new_code(self) -> CpuCode:
        return CpuCode(self._isa)
