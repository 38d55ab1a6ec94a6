"""Making a state's growing tensors grow in place.

Such a tensor is stored with the axis that grows first, so that what is added comes at the end of its memory.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from relay_onnx.core import Dim, Graph, Node, TensorType, Value, dims, ops
from relay_onnx.core.rewrite import rewrite
from relay_onnx.signature import Signature

_WHAT = "a state and what is added to it"


class _Growth(NamedTuple):
    concat: Node
    axis: int
    kept: Dim
    """How much of the old tensor the new one begins with."""


def grow_in_place(graph: Graph, signature: Signature) -> tuple[Graph, Signature]:
    """Also moves the state behind the other inputs and outputs, where the runtime wants it."""
    if not signature.state:
        return graph, signature
    inputs = list(graph.inputs)
    outputs = list(graph.outputs)
    axes = []
    nodes = list(graph.nodes)
    growing: dict[Node, tuple[Value, _Growth]] = {}
    views: dict[Value, tuple[Value, int]] = {}
    stored_as: dict[Node, Node] = {}
    facts = _checked_facts(graph)
    for feedback in signature.state:
        old = inputs[feedback.input]
        growth = _growth(old, outputs[feedback.output], facts)
        axes.append(growth.axis if growth else 0)
        if growth is None:
            continue
        stored = inputs[feedback.input] = Value(_axis_first(old.type, growth.axis), name=old.name)
        order = (*range(1, growth.axis + 1), 0, *range(growth.axis + 1, old.rank))
        nodes.insert(0, Node(ops.TRANSPOSE, (stored,), {"axes": order}, outputs=(old,)))
        views[old] = stored, growth.axis
        growing[growth.concat] = stored, growth
        outputs[feedback.output] = Value(_axis_first(growth.concat.output.type, growth.axis))
        nodes.append(Node(ops.COPY, growth.concat.outputs, {}, outputs=(outputs[feedback.output],)))
        stored_as[nodes[-1]] = growth.concat

    extended: dict[Node, Value] = {}

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if node.op is ops.RESHAPE and node.inputs[0] in views and _renames(node, facts):
            stored, axis = views[node.inputs[0]]  # a reshape of the view would have to be copied
            return ops.moveaxis(ops.with_shape(stored, _axis_first(node.output.type, axis).shape, _WHAT), 0, axis)
        if node not in growing:
            return extended[stored_as[node]] if node in stored_as else None
        stored, (_, axis, kept) = growing[node]
        tail = ops.moveaxis(ops.concat(operands[1:], axis), axis, 0)
        stored = ops.with_shape(stored, (stored.shape[0], *tail.shape[1:]), _WHAT)
        extended[node] = ops.EXTEND(stored, tail, kept=kept)
        return ops.moveaxis(extended[node], 0, axis)

    graph = rewrite(Graph(inputs, nodes, outputs), rule)
    signature, input_order, output_order = signature.with_state_last(axes)
    return Graph([inputs[i] for i in input_order], graph.nodes, [graph.outputs[i] for i in output_order]), signature


def _axis_first(tensor: TensorType, axis: int) -> TensorType:
    return TensorType((tensor.shape[axis], *tensor.shape[:axis], *tensor.shape[axis + 1 :]), tensor.dtype)


def _growth(old: Value, new: Value, facts: Collection[Dim]) -> _Growth | None:
    """If the new tensor is the old one, or the start of it, and then something else."""
    concat = _before_renaming(new, facts).made_by("concat")
    if concat is None:
        return None
    axis = concat.params["axis"]
    head = _before_renaming(concat.inputs[0], facts)
    if (prefix := head.made_by("slice")) and (set(prefix.params["starts"]), set(prefix.params["steps"])) == ({0}, {1}):
        is_along_axis = ops.replaced(prefix.inputs[0].shape, axis, 0) == ops.replaced(head.shape, axis, 0)
        head = _before_renaming(prefix.inputs[0], facts) if is_along_axis else head
    return _Growth(concat, axis, concat.inputs[0].shape[axis]) if head is old else None


def _before_renaming(x: Value, facts: Collection[Dim]) -> Value:
    """`ops.with_dim` is a reshape that only gives an open dim another name."""
    while (reshape := x.made_by("reshape")) and _renames(reshape, facts):
        x = reshape.inputs[0]
    return x


def _renames(reshape: Node, facts: Collection[Dim]) -> bool:
    """A reshape keeps the number of elements, so if all dims but one are known to stay, that one stays too."""
    old = reshape.inputs[0].shape
    new = reshape.output.shape
    if len(old) != len(new):
        return False
    changed = ((a, b) for a, b in zip(old, new, strict=True) if a != b)
    return sum(dims.equal(a, b) not in facts and dims.equal(b, a) not in facts for a, b in changed) <= 1


def _checked_facts(graph: Graph) -> set[Dim]:
    """What every run that succeeds has found to be true of its sizes."""
    truths = (node.inputs[0].dims for node in graph.nodes if node.op is ops.CHECK)
    return {fact for truth in truths if truth is not None for fact in truth.flat}
