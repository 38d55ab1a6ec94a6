"""Which nodes share a kernel.

Going from the last node to the first, each value collects how it is wanted. A node that is wanted by one kernel at one
position is computed there, in registers. Views cost nothing, so every kernel that wants one has its own. Any other node
becomes the root of a new kernel.
"""

from __future__ import annotations

import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from relay_onnx.core import Graph, Node, Shape, TensorType, Value, dims, ops
from relay_onnx.core.dtypes import INT32
from relay_onnx.core.graph import substituted
from relay_onnx.core.primitive import Primitive, identity_of, same_type
from relay_onnx.kernels.arithmetic import RULES

if TYPE_CHECKING:
    from relay_onnx.kernels.reader import Reader

MAX_FUSED_DEPTH = 64

COPY = Primitive("copy", same_type, is_repeatable=False)
DIMS = Primitive("dims", lambda elements, type: type, is_repeatable=False)
"""A tensor of symbolic dims, as a node."""

WORDS = Primitive(
    "words",
    lambda x: TensorType((*x.shape[:-1], x.shape[-1] * x.dtype.itemsize // 4), INT32),
    lambda x: np.ascontiguousarray(x).view(INT32),
)
"""The memory of narrow integers as int32s, along the last axis."""

ALIASES = (ops.RESHAPE, WORDS)
"""As steps, these run no code: the result shares the memory of the operand."""

VIEWS = {"reshape", "transpose", "broadcast", "slice"}
_GENERATORS = {"iota", "dims"}
_INLINED = {*RULES, *VIEWS, *_GENERATORS, "take", "pad"}


class Need(enum.Enum):
    """How a template reads an operand."""

    DENSE = "from memory, in row-major order"
    STRIDED = "from memory, through views"
    ONCE = "each element once, so it may be computed on the way"


@dataclass(frozen=True)
class Template:
    """How to write the kernel of a primitive that is more than a function of one element's index."""

    write: Callable[[Reader, Node], None]
    needs: tuple[Need, ...]
    """One for each operand; the last also serves any that follow."""
    has_epilogue: bool = False
    """It hands each result to `Reader.finish`, so that elementwise work after it can join its kernel."""


@dataclass(eq=False)
class Kernel:
    """Nodes that run as one loop nest and store one value."""

    root: Node
    anchor: Node | None = None
    """The node whose template gives the loops, if there is one."""
    members: list[Node] = field(default_factory=list)
    """Producers first."""
    is_nested: bool = False
    """It is in a loop or a branch."""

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


@functools.cache
def _placeholder(place: int) -> dims.Dim:
    return dims.Symbol(f"size{place}").dim


def is_literal(value: Value) -> bool:
    return value.const is not None and value.size == 1


@dataclass(frozen=True)
class _Access:
    """A kernel's wish to compute a value on the spot."""

    kernel: Kernel
    path: Hashable = None
    """Equal for accesses to the same flat position."""
    is_one_to_one: bool = True
    """Each element of the value leads to one element of the kernel's root."""
    is_repeated: bool = False
    depth: int = field(default=0, compare=False)


@dataclass(frozen=True)
class _Strided:
    kernel: Kernel


_Wish = _Access | _Strided | Need


def fuse(graph: Graph, templates: Mapping[str, Template]) -> list[Kernel | Node]:
    """The graph's steps in order: kernels, and the nodes that are no kernel (control flow, checks and aliases)."""
    _give_nodes_to_known_values(graph, templates)
    wishes: defaultdict[Value, list[_Wish]] = defaultdict(list)
    for value in graph.outputs:
        wishes[value].append(Need.DENSE)
    steps: list[Kernel | Node] = []
    for node in reversed(graph.nodes):
        template = templates.get(node.op.name)
        wanted = wishes.pop(node.outputs[0], []) if node.outputs else []
        is_alias = node.op is ops.RESHAPE and (Need.DENSE in wanted or _merges_strided_axes(node))
        if is_alias or not (template or node.op.name in _INLINED):
            steps.append(node)
            for value in node.operands:
                wishes[value].append(Need.DENSE)
            continue
        wanted = list(dict.fromkeys(sorted(wanted, key=lambda wish: -getattr(wish, "depth", 0))))
        if not _can_join(node, wanted, template):
            steps.append(kernel := Kernel(node))
            wanted = [_Access(kernel)]
        for wish in wanted:
            assert not isinstance(wish, Need)
            if node not in wish.kernel.members[-1:]:
                wish.kernel.members.append(node)
            if template:
                wish.kernel.anchor = node
            for position, value in enumerate(node.inputs):
                wishes[value].append(_passed_on(node, position, wish, template))
    for step in steps:
        if isinstance(step, Kernel):
            step.members.reverse()
    return steps[::-1]


def _can_join(node: Node, wishes: Sequence[_Wish], template: Template | None) -> bool:
    if Need.DENSE in wishes or any(isinstance(wish, _Access) and wish.depth > MAX_FUSED_DEPTH for wish in wishes):
        return False
    if node.op.name in VIEWS | _GENERATORS:
        return True
    match wishes:
        case [_Access(kernel=kernel, is_one_to_one=is_one_to_one)] if template:
            return template.has_epilogue and is_one_to_one and kernel.anchor is None
        case [_Access(is_repeated=is_repeated)]:
            return not is_repeated or node.op is ops.CAST or (node.op.name in RULES and node.output.dtype.kind != "f")
    return False


def _passed_on(node: Node, position: int, wish: _Access | _Strided, template: Template | None) -> _Wish:
    """How a node that is computed in a kernel wants one of its operands."""
    if isinstance(wish, _Strided):
        return wish
    if template:
        need = template.needs[min(position, len(template.needs) - 1)]
        if need is Need.ONCE:
            return _Access(wish.kernel, (node, position), is_one_to_one=False)
        return need if need is Need.DENSE else _Strided(wish.kernel)
    wish = replace(wish, depth=wish.depth + 1)
    is_whole = node.inputs[position].size == node.output.size
    if is_whole and (node.op.name in RULES or node.op is ops.RESHAPE):
        return wish
    moved = replace(wish, path=(wish.path, node, position))
    if node.op is ops.TRANSPOSE:
        return moved
    is_read_once = (
        node.op is ops.SLICE
        or (node.op is ops.PAD and position == 0)
        or (node.op is ops.TAKE and position == 0 and _picks_few(node))
    )
    return replace(moved, is_one_to_one=False, is_repeated=wish.is_repeated or not is_read_once)


def _picks_few(take: Node) -> bool:
    return estimate(take.output.size) <= estimate(take.inputs[0].size)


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


def _give_nodes_to_known_values(graph: Graph, templates: Mapping[str, Template]) -> None:
    """Symbolic dims are computed by a node. Constants are copied where control flow or the caller takes them over."""
    nodes: list[Node] = []

    def made(op: Primitive, inputs: tuple[Value, ...], result: TensorType, **params: Any) -> Value:
        nodes.append(node := Node(op, inputs, params))
        node.outputs = (Value(result, node),)
        return node.output

    def placed(value: Value, is_handed_over: bool) -> Value:
        if value.dims is not None:
            return made(DIMS, (), value.type, elements=tuple(value.dims.flat), type=value.type)
        return made(COPY, (value,), value.type) if value.const is not None and is_handed_over else value

    for node in graph.nodes:
        if not node.op.has_effect:  # those are for the host
            is_kernel = node.op.name in _INLINED or node.op.name in templates
            node.inputs = tuple(placed(value, not is_kernel or node.op is ops.WRITE_ROW) for value in node.inputs)
        nodes.append(node)
    graph.outputs = [placed(value, True) for value in graph.outputs]
    graph.nodes = nodes
