"""Which nodes share a kernel.

Going from the last node to the first, each value collects how it is wanted. A node that is wanted by one kernel at one
position is computed there, in registers. Views cost nothing, so every kernel that wants one has its own. Any other node
becomes the root of a new kernel.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from relay_onnx.core import Graph, Node, Shape, TensorType, Value, dims, ops
from relay_onnx.core.dtypes import INT32, UINT8
from relay_onnx.core.graph import substituted
from relay_onnx.core.primitive import Primitive, identity_of
from relay_onnx.schedule.templates import Need, Template, TemplateOf

MAX_FUSED_DEPTH = 64

_MOST_GATHERING = 8
"""A view that has to be read an element at a time is stored, if more kernels than this would each do that."""

WORDS = Primitive(
    "words",
    lambda x: TensorType((*x.shape[:-1], x.shape[-1] * x.dtype.itemsize // 4), INT32),
    lambda x: np.ascontiguousarray(x).view(INT32),
)
"""The memory of narrow integers as int32s, along the last axis."""

BYTES = Primitive("bytes", lambda x: TensorType((*x.shape[:-1], 4 * x.shape[-1]), UINT8))
"""The inverse, for uint8s."""

LEAST_TILE_SIDE = 4
"""Where a device has vectors, a transpose of axes that are at least this long goes by tiles."""

_LEAST_TILED = 4096

ALIASES = (ops.RESHAPE, WORDS, BYTES)
"""As steps, these run no code: the result shares the memory of the operand."""

VIEWS = {"reshape", "transpose", "broadcast", "slice"}
_GENERATORS = {"iota", "dims"}
_INLINED = {*VIEWS, *_GENERATORS, "take", "pad", "repeat"}


@dataclass(eq=False)
class Kernel:
    """Nodes that run as one loop nest and store one value."""

    root: Node
    anchor: Node | None = None
    """The node whose template gives the loops, if there is one."""
    members: list[Node] = field(default_factory=list)
    """Producers first."""

    @property
    def inputs(self) -> list[Value]:
        """What it reads from memory."""
        own = {node.output for node in self.members}
        operands = (value for node in self.members for value in node.inputs)
        return [value for value in dict.fromkeys(operands) if value not in own and not is_literal(value)]

    @property
    def symbols(self) -> list[dims.Symbol]:
        return Graph(nodes=self.members).symbols()

    def key(self) -> Hashable:
        """Equal for kernels whose code is the same, whatever their symbols are called."""
        places: dict[Value, Hashable] = {value: (place, value.type) for place, value in enumerate(self.inputs)}
        places |= {node.output: (place,) for place, node in enumerate(self.members)}
        nodes = tuple(
            (node.op, *(places.get(value) or identity_of(value) for value in node.inputs), *node.params.items())
            for node in self.members
        )
        symbols = self.symbols
        renaming = {symbol: _placeholder(place) for place, symbol in enumerate(symbols) if symbol.below is None}
        key: Hashable = substituted((nodes, tuple(symbol.dim for symbol in symbols)), renaming) if symbols else nodes
        return key


Step: TypeAlias = Kernel | Node
"""A node is a step if it is no kernel: control flow, a check or an alias."""


@functools.cache
def _placeholder(place: int) -> dims.Dim:
    return dims.Symbol(f"size{place}").dim


def is_literal(value: Value) -> bool:
    return value.const is not None and value.size == 1


@dataclass(frozen=True)
class _Access:
    """A kernel's demand to compute a value on the spot."""

    kernel: Kernel
    path: Hashable = None
    """Equal for accesses to the same flat position."""
    is_one_to_one: bool = True
    """Each element of the value leads to one element of the kernel's root."""
    is_repeated: bool = False
    is_turned: bool = False
    """A transpose on the way to the root goes by tiles. After a template, it would store element by element."""
    depth: int = field(default=0, compare=False)


@dataclass(frozen=True)
class _Strided:
    kernel: Kernel


_Demand = _Access | _Strided | Need


def fuse(graph: Graph, template_of: TemplateOf, has_vectors: bool = False) -> list[Step]:
    """The graph's steps in order."""
    demands: defaultdict[Value, list[_Demand]] = defaultdict(list)
    for value in graph.outputs:
        demands[value].append(Need.DENSE)
    steps: list[Step] = []
    for node in reversed(graph.nodes):
        template = template_of(node.op)
        wanted = demands.pop(node.outputs[0], []) if node.outputs else []
        is_alias = node.op is ops.RESHAPE and (Need.DENSE in wanted or _merges_strided_axes(node))
        if is_alias or not (template or node.op.is_elementwise or node.op.name in _INLINED):
            steps.append(node)
            for value in node.operands:
                demands[value].append(Need.DENSE)
            continue
        wanted = list(dict.fromkeys(sorted(wanted, key=lambda demand: -getattr(demand, "depth", 0))))
        if not _can_join(node, wanted, template):
            steps.append(kernel := Kernel(node))
            wanted = [_Access(kernel)]
        for demand in wanted:
            assert not isinstance(demand, Need)
            if node not in demand.kernel.members[-1:]:
                demand.kernel.members.append(node)
            if template:
                demand.kernel.anchor = node
            for position, value in enumerate(node.inputs):
                demands[value].append(_passed_on(node, position, demand, template, has_vectors))
    for step in steps:
        if isinstance(step, Kernel):
            step.members = _in_order_of_use(step.root, step.members)
    return steps[::-1]


def _in_order_of_use(root: Node, members: Collection[Node]) -> list[Node]:
    """Producers first, and whatever their order in the graph, so that layers which are alike share their kernels."""
    by_output = {node.output: node for node in members}
    ordered: dict[Node, None] = {}
    pending = [(root, False)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            ordered[node] = None
        elif node not in ordered:
            producers = (producer for x in reversed(node.inputs) if (producer := by_output.get(x)))
            pending += [(node, True), *((producer, False) for producer in producers)]
    return list(ordered)


def _can_join(node: Node, demands: Sequence[_Demand], template: Template | None) -> bool:
    if Need.DENSE in demands or any(
        isinstance(demand, _Access) and demand.depth > MAX_FUSED_DEPTH for demand in demands
    ):
        return False
    if node.op is ops.TRANSPOSE and node.params["axes"][-1] != node.output.rank - 1:
        return len({demand.kernel for demand in demands if not isinstance(demand, Need)}) <= _MOST_GATHERING
    if node.op.name in VIEWS | _GENERATORS:
        return True
    match demands:
        case [_Access(kernel=kernel, is_one_to_one=is_one_to_one, is_turned=is_turned)] if template:
            has_epilogue = template.has_epilogue and template.suits_epilogue(node)
            return has_epilogue and is_one_to_one and not is_turned and kernel.anchor is None
        case [_Access(is_repeated=is_repeated)]:
            return not is_repeated or _is_cheap(node)
    return False


def _is_cheap(node: Node) -> bool:
    if node.op is ops.TAKE:  # of whole rows, by fixed indices
        return node.inputs[1].const is not None and node.params["axis"] < node.inputs[0].rank - 1
    return node.op in (ops.CAST, ops.REPEAT) or (node.op.is_elementwise and node.output.dtype.kind != "f")


def _goes_by_tiles(transpose: Node) -> bool:
    sizes = list(map(estimate, transpose.inputs[0].shape))
    order = [axis for axis in transpose.params["axes"] if sizes[axis] != 1]
    if estimate(transpose.output.size) < _LEAST_TILED or order[-1] == max(order):
        return False
    return all(sizes[axis] >= LEAST_TILE_SIDE for axis in (order[-1], max(order)))


def _passed_on(
    node: Node, position: int, demand: _Access | _Strided, template: Template | None, has_vectors: bool
) -> _Demand:
    """How a node that is computed in a kernel wants one of its operands."""
    if isinstance(demand, _Strided):
        return demand
    if template:
        need = template.needs[min(position, len(template.needs) - 1)]
        if need is Need.ONCE:
            return _Access(demand.kernel, (node, position), is_one_to_one=False)
        return need if need is Need.DENSE else _Strided(demand.kernel)
    demand = replace(demand, depth=demand.depth + 1)
    is_whole = node.inputs[position].size == node.output.size
    if is_whole and (node.op.is_elementwise or node.op is ops.RESHAPE):
        return demand
    moved = replace(demand, path=(demand.path, node, position))
    if node.op is ops.TRANSPOSE:
        return replace(moved, is_turned=moved.is_turned or (has_vectors and _goes_by_tiles(node)))
    if has_vectors and _flips_rows(node):
        return moved
    is_read_once = (
        node.op is ops.SLICE
        or (node.op is ops.PAD and position == 0)
        or (node.op is ops.TAKE and position == 0 and _picks_few(node))
    )
    return replace(moved, is_one_to_one=False, is_repeated=demand.is_repeated or not is_read_once)


def _flips_rows(node: Node) -> bool:
    """Whether it reverses some axes, and leaves the vectors along the last as they are."""
    if node.op is not ops.SLICE or node.output.shape != node.inputs[0].shape:
        return False
    return bool(node.params["steps"][-1] == 1 and node.output.shape[-1] != 1)


def _picks_few(take: Node) -> bool:
    return estimate(take.output.size) <= estimate(take.inputs[0].size)


@functools.lru_cache(maxsize=1 << 12)
def estimate(dim: dims.Dim) -> int:
    """A dim's value if every open dim had a typical size, for choices that only affect speed."""
    size = dims.substitute(dim, dict.fromkeys(dims.symbols(dim), 64))
    assert isinstance(size, int)
    return size


def _merges_strided_axes(reshape: Node) -> bool:
    """Reading through such a reshape would take a division for each element, so its operand is stored instead."""
    source = reshape.inputs[0]
    if not source.made_by("transpose", "slice", "broadcast"):
        return False
    return not _boundaries(source.shape) <= _boundaries(reshape.output.shape)


def _boundaries(shape: Shape) -> set[dims.Dim]:
    return {dims.product(shape[:axis]) for axis in range(len(shape) + 1)}
