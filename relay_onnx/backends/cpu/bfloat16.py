"""Products of bfloat16s, two to a word, with float32 sums."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from relay_onnx.backends.choices import Knobs
from relay_onnx.backends.cpu import amx, amx_conv, attention, cached, conv, products, winograd
from relay_onnx.backends.cpu.gemm import gemm
from relay_onnx.backends.cpu.isa import InstructionSet
from relay_onnx.backends.cpu.microkernels import Factors
from relay_onnx.backends.cpu.plans import CpuOptions
from relay_onnx.backends.cpu.tiles import as_words, paired_rows
from relay_onnx.core import Dim, Graph, Node, Value, dims, ops
from relay_onnx.core.dtypes import UINT16
from relay_onnx.core.primitive import folding_everything
from relay_onnx.core.rewrite import rewrite, use_counts
from relay_onnx.passes.layout import channels_first, channels_last, channels_last_shape
from relay_onnx.passes.precision import round_products

_LEAST_PRODUCT = 1 << 16
"""With fewer multiply-adds, the rounding costs more than it saves."""

_DEPTHS = range(8, 1 << 16)
"""The matrix unit keeps one running total, which must not grow too long."""


def round_factors(graph: Graph, isa: InstructionSet) -> Graph:
    graph = round_products(graph, "bfloat16", partial(_gains, isa))
    uses = use_counts(graph)

    def coarsened(node: Node, inputs: Sequence[Value]) -> Value | None:
        gelu = inputs[0].made_by("gelu") if node.op is ops.to_bfloat16 and uses[node.inputs[0]] == 1 else None
        return ops.to_bfloat16(ops.coarse_gelu(*gelu.inputs)) if gelu else None

    return rewrite(graph, coarsened)


def _gains(isa: InstructionSet, node: Node) -> bool:
    """Whether a float32 product, convolution or attention is faster in bfloat16."""
    if node.op is ops.attention:
        return attention.has_fixed_heads(node) and not cached.is_over_cache(node)
    x, w = node.inputs
    depth = x.shape[-1] if node.op is ops.MATMUL else dims.product(w.shape[1:])
    if not (isinstance(depth, int) and depth in _DEPTHS) or dims.le(node.output.size * depth, _LEAST_PRODUCT):
        return False
    if node.op is ops.MATMUL:
        return True
    if not products.has_fixed_filters(node) or node.params["groups"] != 1:
        return False
    return not _suits_winograd(isa, w, node) or winograd.gains_by_bfloat16(w, channels_last_shape(node.output.shape))


def _suits_winograd(isa: InstructionSet, w: Value, node: Node) -> bool:
    shape = channels_last_shape(node.output.shape)
    return not isa.has_amx and bool(winograd.tile_size(w, shape, Knobs(), **node.params))


def lower_matmul(options: CpuOptions, _node: Node, inputs: Sequence[Value]) -> Value:
    with options.planning("half_matmul", *inputs) as planner:
        a = _in_whole_steps(options.isa, inputs[0], -1)
        b = _in_whole_steps(options.isa, inputs[1], -2)
        return gemm(as_words(a, -1, UINT16), paired_rows(b), planner, Factors.BFLOAT16)


def lower_conv(options: CpuOptions, node: Node, inputs: Sequence[Value]) -> Value:
    shape = channels_last_shape(node.output.shape)
    geometry = {name: node.params[name] for name in ("strides", "pads", "dilations")}
    with options.planning("half_conv", *inputs, **node.params) as planner:
        x, w = channels_last(inputs[0]), inputs[1]
        if not options.isa.has_amx and _gains_by_pairing_pixels(w, **geometry):
            x, w, geometry = _with_paired_pixels(x, w, shape[-2], **geometry)
        x = _in_whole_steps(options.isa, x, -1)
        w = _in_whole_steps(options.isa, w, 1)
        if _suits_winograd(options.isa, w, node):
            return channels_first(winograd.convolve_bfloat16(x, w, shape, planner, **geometry))
        w = as_words(w, 1, UINT16)
        if set(w.shape[2:]) == {1} and set(geometry["pads"]) == {(0, 0)}:
            for axis, stride in enumerate(geometry["strides"], 1):
                x = ops.window(x, axis, 0, shape[axis], stride)
            result = gemm(as_words(x, -1, UINT16), w.reshape(*w.shape[:2]).T, planner, Factors.BFLOAT16)
        elif options.isa.has_amx:
            result = amx_conv.conv(x, w, shape, planner, **geometry)
        else:
            result = conv.conv(as_words(x, -1, UINT16), w, shape, planner, Factors.BFLOAT16, groups=1, **geometry)
        return channels_first(result)


def _gains_by_pairing_pixels(w: Value, *, strides: Any, dilations: Any, **_: Any) -> bool:
    """Whether half a word for each pixel wastes more than one more pixel for each row of the window does."""
    channels, width = w.shape[1], w.shape[-1]
    is_wasteful = channels % 2 == 1 and dims.le(channels * (width % 2) + 1, width)
    return is_wasteful and strides[-1] % 2 == 0 and dilations[-1] == 1


def _with_paired_pixels(
    x: Value, w: Value, results: Dim, *, strides: Any, pads: Any, dilations: Any
) -> tuple[Value, Value, dict[str, Any]]:
    """The same convolution, with two neighbours in a row as one pixel. A row has so many `results`."""
    taps = dims.ceildiv(w.shape[-1], 2)
    stride = strides[-1] // 2
    pairs = dims.maximum(results - 1, 0) * stride + taps
    x = ops.shifted(x, x.rank - 2, -pads[-1][0], 2 * pairs).reshape(*x.shape[:-2], pairs, 2 * x.shape[-1])
    with folding_everything():
        w = ops.pad(w, [(0, w.shape[-1] % 2)]).reshape(*w.shape[:-1], taps, 2)
        w = ops.moveaxis(w, -1, 1).reshape(w.shape[0], 2 * w.shape[1], *w.shape[2:-1])
    return x, w, {"strides": (*strides[:-1], stride), "pads": (*pads[:-1], (0, 0)), "dilations": dilations}


def _in_whole_steps(isa: InstructionSet, x: Value, axis: int) -> Value:
    """The depth is filled up with zeros: to whole words, and for the matrix unit to the fewest equal steps."""
    words = dims.ceildiv(x.shape[axis], 2)
    steps = dims.ceildiv(words, amx.EDGE) if isa.has_amx else 1
    spare = 2 * steps * dims.ceildiv(words, steps) - x.shape[axis]
    with folding_everything():
        return ops.pad(x, [(0, spare), *[(0, 0)] * (x.rank - 1 - axis % x.rank)])
