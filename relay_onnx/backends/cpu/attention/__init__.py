"""Attention over keys that are packed for it: how its queries and keys are cut up."""

import math
from collections.abc import Sequence

from relay_onnx.backends.choices import Knobs
from relay_onnx.backends.cpu.attention.kernels import ATTENTION, Blocking
from relay_onnx.backends.cpu.isa import CACHE_BYTES
from relay_onnx.backends.cpu.microkernels import Factors
from relay_onnx.backends.cpu.plans import AMX_TILE, CpuOptions, Planner
from relay_onnx.backends.cpu.tiles import as_words, lies_by_columns, pack, paired_rows
from relay_onnx.core import Dim, Node, Value, dims, ops
from relay_onnx.core.dtypes import UINT16
from relay_onnx.core.primitive import folding_everything

_MAX_HEAD = 1024
"""Wider queries or values would leave too few of them in the cache."""


def has_fixed_heads(node: Node) -> bool:
    queries, width = node.output.shape[-2:]
    depth, keys = node.inputs[1].shape[-2:]
    is_fixed = isinstance(depth, int) and isinstance(width, int) and max(depth, width) <= _MAX_HEAD
    return is_fixed and 0 not in (queries, keys, depth, width)


def lower(options: CpuOptions, node: Node, inputs: Sequence[Value]) -> Value:
    q, k, v, *others = inputs
    queries, width = node.output.shape[-2:]
    depth, keys = k.shape[-2:]
    assert isinstance(depth, int) and isinstance(width, int)
    factors = Factors.BFLOAT16 if node.op is ops.half_attention else Factors.FLOAT32
    with options.planning(node.op.name, q, k, v) as planner, folding_everything():
        plan = _plan(planner, factors, queries, keys, depth, width)
        if factors is Factors.BFLOAT16:
            k, v = (_in_words(ops.pad(x, [(0, -x.shape[-2] % plan.step), (0, 0)])) for x in (k, v))
        packed = pack(k, plan.score_tile.columns), pack(v, plan.value_tile.columns)
        return ATTENTION(q, *packed, *others, shape=node.output.shape, keys=keys, plan=plan, **node.params)


def _in_words(x: Value) -> Value:
    """Pairs of rows. Those of a transposed matrix are neighbours in memory already."""
    return as_words(x, -2, UINT16) if lies_by_columns(x) else paired_rows(x)


def _plan(planner: Planner, factors: Factors, queries: Dim, keys: Dim, depth: int, width: int) -> Blocking:
    is_rounded = factors is Factors.BFLOAT16
    fitting = 512 if is_rounded and not planner.isa.has_amx else 256
    spans = (n for n in (512, 256, 128, 1024) if not dims.le(keys, min(n, fitting)))
    longest = planner.knobs.choose("keys", fitting, spans)
    span = math.ceil(keys / math.ceil(keys / longest)) if isinstance(keys, int) else longest
    usual = AMX_TILE.rows if is_rounded and planner.isa.has_amx else 96
    tallest = planner.knobs.choose("queries", usual, (n for n in (48, 192, 24) if not dims.le(queries, min(n, usual))))
    tallest = min(tallest, CACHE_BYTES // (4 * (span + depth + 2 * width)))

    def cost(block: int) -> float:
        first, second = (Planner(planner.isa, Knobs()).tile(block, n, factors).cost(block, n) for n in (span, width))
        return (math.ceil(queries / block) if isinstance(queries, int) else 1 / block) * (first * depth + second * span)

    most = min(queries, tallest) if isinstance(queries, int) else tallest
    block = min(range(most, most // 3, -1), key=cost)
    score_tile = planner.tile(block, span, factors, knob="score_tile")
    value_tile = planner.tile(block, width, factors, knob="value_tile")
    return Blocking(block, span + -span % score_tile.columns, score_tile, value_tile)
