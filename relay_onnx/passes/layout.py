"""Carrying a layout through a graph.

A kernel that wants channels last transposes its operand and its result. Other nodes then move in front of the
transposes that feed them, until those meet their inverses and vanish.
"""

from collections.abc import Sequence

from relay_onnx.core import Node, Shape, Value, ops


def channels_last(x: Value) -> Value:
    return ops.moveaxis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return ops.moveaxis(x, -1, 1)


def channels_last_shape(shape: Shape) -> Shape:
    return (shape[0], *shape[2:], shape[1])


def sink_transpose(node: Node, inputs: Sequence[Value]) -> Value | None:
    """A rewrite rule: f(transpose(x)) becomes transpose(f(x))."""
    name = node.op.name
    params = dict(node.params)
    if not inputs or len(node.outputs) != 1:
        return None
    rank = node.output.rank
    if name == "transpose":
        return ops.transpose(inputs[0], params["axes"])
    if name == "reshape":
        return _through_reshape(inputs[0], node.output)
    leaders = (
        [value for value in inputs if value.shape == node.output.shape]
        if node.op.is_elementwise
        else inputs[: None if name == "concat" else 1]
    )
    transposed = next((value.node for value in leaders if value.made_by("transpose") and value.rank == rank), None)
    if transposed is None:
        return None
    axes = transposed.params["axes"]
    inverse = [axes.index(axis) for axis in range(rank)]
    moved = len(inputs) if node.op.is_elementwise or name == "concat" else 1
    if name in ("concat", "softmax", "log_softmax", "cumulative") or (name == "take" and inputs[1].rank == 1):
        if name.endswith("softmax") and params["axis"] == rank - 1:
            return None
        params["axis"] = axes[params["axis"]]
    elif name in ("reduce", "mean"):
        params["axes"] = tuple(sorted(axes[axis] for axis in params["axes"]))
    elif name in ("pad", "slice"):
        params = {key: tuple(per_axis[axis] for axis in inverse) for key, per_axis in params.items()}
    elif not node.op.is_elementwise:
        return None

    def untransposed(value: Value) -> Value:
        return (
            value
            if value.size == 1 and node.op.is_elementwise and value.rank < rank
            else ops.transpose(value.reshape(*[1] * (rank - value.rank), *value.shape), inverse)
        )

    return ops.transpose(node.op(*map(untransposed, inputs[:moved]), *inputs[moved:], **params), axes)


def _through_reshape(x: Value, result: Value) -> Value | None:
    """A reshape of a channels-first view that leaves the batch and the channels alone."""
    transposed = x.made_by("transpose")
    if (
        transposed
        and transposed.params["axes"] == (0, x.rank - 1, *range(1, x.rank - 1))
        and result.rank > 2
        and result.shape[:2] == x.shape[:2]
    ):
        return channels_first(transposed.inputs[0].reshape(x.shape[0], *result.shape[2:], x.shape[1]))
    return None
