"""A pointwise convolution, its activation and a depthwise convolution in one kernel.

Mobile networks widen an image several times over between the two, and storing it costs more than computing it. So a
band of its rows is computed for a few channels, into the cache, and the windows go over that.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from relay_onnx.backends.cpu.isa import CACHE_BYTES, CACHE_LINE, CpuCode, InstructionSet
from relay_onnx.backends.cpu.plans import CpuOptions, Planner
from relay_onnx.backends.cpu.stencil import Windows, choose_pixels, taps_of
from relay_onnx.backends.cpu.tiles import Product, Steps, depth_loop, pack
from relay_onnx.codegen.arithmetic import LONG_CHAINS, RULES
from relay_onnx.codegen.reader import Reader, broadcast_index
from relay_onnx.codegen.terms import Term
from relay_onnx.core import Dim, Graph, Node, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32
from relay_onnx.core.primitive import folding_everything
from relay_onnx.core.rewrite import rewrite, use_counts
from relay_onnx.passes.layout import channels_first, channels_last, channels_last_shape
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

LEAST_BYTES = 4 * CACHE_BYTES
"""A smaller image stays in the caches anyway."""

_MAX_STEPS = 16


class _Step(NamedTuple):
    """An elementwise node. Operands are places in a list of the pointwise result, the constants and earlier steps."""

    rule: str
    operands: tuple[int, ...]
    params: tuple[tuple[str, Any], ...]


class _Bottleneck(NamedTuple):
    pointwise: Node
    between: list[Node]


def fuse_expansions(graph: Graph, options: CpuOptions) -> Graph:
    uses = use_counts(graph)
    blocks = {node: block for node in graph.walk() if (block := _bottleneck_before(node, uses, options.isa))}
    operands: dict[Node, Sequence[Value]] = {}

    def rule(node: Node, inputs: Sequence[Value]) -> Value | None:
        operands[node] = inputs
        if node not in blocks:
            return None
        x, w = operands[blocks[node].pointwise]
        with options.planning("expansion", x, w, inputs[1], **node.params) as planner:
            return _fused(planner, x, w, blocks[node], node)

    return rewrite(graph, rule) if blocks else graph


def _band_bytes(isa: InstructionSet) -> int:
    """CPUs with wider vectors have larger caches."""
    return max(isa.lanes, 8) * CACHE_BYTES // 16


def _is_convolution(node: Node | None) -> bool:
    return (
        node is not None and node.op is ops.CONV and node.output.dtype == FLOAT32 and node.inputs[1].const is not None
    )


def _bottleneck_before(depthwise: Node, uses: Counter[Value], isa: InstructionSet) -> _Bottleneck | None:
    if not _is_convolution(depthwise) or depthwise.inputs[1].shape[:2] != (depthwise.params["groups"], 1):
        return None
    wide = depthwise.inputs[0]
    if (
        wide.rank != 4
        or not dims.is_static((*wide.shape[1:], *depthwise.output.shape[1:]))
        or 0 in depthwise.output.shape
    ):
        return None
    _, channels, height, width = wide.shape
    rows = 4 * ops.window_span(depthwise.inputs[1].shape[2], depthwise.params["dilations"][0])
    if channels % isa.lanes != 0 or not dims.le(LEAST_BYTES, 4 * channels * height * width):
        return None
    if not dims.le(4 * rows * width * 2 * isa.lanes, _band_bytes(isa)):  # a band would be mostly overlap
        return None

    nodes: dict[Node, None] = {}

    def collect(value: Value, depth: int) -> bool:
        """Whether all that leads to it is one convolution, and work on each element with constants of its channel."""
        if value.const is not None:
            return value.size == 1 or (1, *value.shape)[-4:] == (1, channels, 1, 1)
        node = value.node
        if node is None or value.shape != wide.shape or depth > _MAX_STEPS:
            return False
        is_step = node.op.is_elementwise and (node in nodes or all(collect(x, depth + 1) for x in node.inputs))
        nodes[node] = None
        return is_step or _is_convolution(node)

    if not collect(wide, 0):
        return None
    pointwise, *between = nodes
    inner = Counter(value for node in (*between, depthwise) for value in node.inputs)
    if any(map(_is_convolution, between)) or any(uses[node.output] != inner[node.output] for node in nodes):
        return None
    params = pointwise.params
    is_plain = {params["groups"], *params["strides"], *pointwise.inputs[1].shape[2:]} == {1}
    return _Bottleneck(pointwise, between) if is_plain and set(params["pads"]) == {(0, 0)} else None


def _fused(planner: Planner, x: Value, w: Value, block: _Bottleneck, depthwise: Node) -> Value:
    geometry = {name: depthwise.params[name] for name in ("strides", "pads", "dilations")}
    geometry["kernel"] = depthwise.inputs[1].shape[2:]
    shape = channels_last_shape(depthwise.output.shape)
    width = x.shape[3]
    stride = geometry["strides"][0]
    span = ops.window_span(geometry["kernel"][0], geometry["dilations"][0])
    assert isinstance(shape[1], int) and isinstance(width, int) and isinstance(span, int)
    # Each panel stores its own channels of every pixel, which is quicker if they fill whole cache lines.
    tile = planner.tile(width * dims.minimum(span, x.shape[2]), w.shape[0], multiple=CACHE_LINE // 4)
    most = max((_band_bytes(planner.isa) // (4 * width * tile.columns) - span) // stride + 1, 1)
    usual = 2 * math.ceil(shape[1] / most / 2)
    bands = planner.knobs.choose(
        "bands", usual, (n for n in (2 * usual, usual + 2, usual - 2) if n >= max(usual // 2, 2))
    )

    constants = list(dict.fromkeys(value for node in block.between for value in node.inputs if value.const is not None))
    places = [block.pointwise.output, *constants, *(node.output for node in block.between)]
    steps = (_Step(n.op.name, tuple(map(places.index, n.inputs)), tuple(n.params.items())) for n in block.between)
    with folding_everything():
        weights = pack(w.reshape(*w.shape[:2]).T, tile.columns), taps_of(depthwise.inputs[1])
    result = EXPANSION(
        channels_last(x),
        *weights,
        *(value.reshape(value.size) for value in constants),
        op="sum",
        shape=shape,
        steps=tuple(steps),
        tile=tile,
        band=math.ceil(shape[1] / bands),
        pixels=choose_pixels(planner, "sum", shape[2]),
        **geometry,
    )
    return channels_first(result)


def _write(reader: Reader, node: Node) -> None:
    code = reader.code
    (x, panels, taps, *constants) = node.inputs
    params = node.params
    assert isinstance(code, CpuCode)
    (_, height, width, depth) = x.shape
    (batch, result_height, _, channels) = node.output.shape
    tile = params["tile"]
    band = params["band"]
    stride = params["strides"][0]
    rows = dims.minimum((band - 1) * stride + ops.window_span(params["kernel"][0], params["dilations"][0]), height)

    with code.tasks((batch, dims.ceildiv(result_height, band), panels.shape[0]), True) as (image, number, panel):
        top = code.opaque(dims.minimum(dims.maximum(number * band * stride - params["pads"][0][0], 0), height - rows))
        source = reader.dense(x).shifted((image * height + top) * width * depth)
        wide = code.scratch(rows * width * tile.columns, FLOAT32)
        first = panel * tile.columns
        vectors = tile.vectors
        if channels % tile.columns != 0:
            vectors = code.opaque(dims.minimum(vectors, channels // tile.lanes - panel * vectors), vectors + 1)

        def steps(_: Sequence[Dim], pixels: Sequence[Dim]) -> Steps:
            with depth_loop(code, tile, depth) as position:
                yield position, [partial(source.load, pixel * depth + position) for pixel in pixels]

        def keep(_: Sequence[Dim], pixel: Dim, column: Dim, result: Term) -> None:
            terms = [result, *(reader.at(value, broadcast_index([first + column], value.shape)) for value in constants)]
            for step in params["steps"]:
                terms.append(RULES[step.rule](*(terms[place] for place in step.operands), **dict(step.params)))
            wide[pixel * tile.columns + column] = terms[-1]

        def read(index: Sequence[Dim]) -> Term:
            _, row, column, channel = index
            return wide[((row - top) * width + column) * tile.columns + channel - first]

        def own_channels() -> Iterator[Dim]:
            with code.loop(vectors) as vector, code.vector(tile.lanes) as lane:
                yield first + vector * tile.lanes + lane

        packed = reader.dense(panels).shifted(first * depth)
        is_wide = any(step.rule in LONG_CHAINS for step in params["steps"])
        sizes = (rows * width, vectors * tile.lanes, depth)
        Product(code, tile, *sizes, packed, lambda _: 0, keep, steps, is_wide=is_wide).write_serially(())
        windows = Windows(reader, node, (height, width), read, own_channels, taps)
        with code.loop(dims.minimum((number + 1) * band, result_height), number * band, below=result_height) as row:
            windows.write_row((image, row))


EXPANSION = KernelPrimitive("expansion", ops.shaped_type, template=Template(_write, (Need.DENSE,), has_epilogue=True))
"""(image, packed pointwise weights, depthwise weights, *constants), with STENCIL's parameters and `steps`."""
