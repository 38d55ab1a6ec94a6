"""Rewrites that put composites back together from the pieces that exporters write, and fold scales into weights."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from relay_onnx.core import Shape, dtypes, ops
from relay_onnx.core.graph import Graph, Node, Value
from relay_onnx.core.rewrite import prune, rewrite, use_counts


def simplify(graph: Graph) -> Graph:
    graph = prune(graph)
    uses = use_counts(graph)

    def rule(node: Node, inputs: Sequence[Value]) -> Value | None:
        if node.op is ops.SLICE and uses[node.inputs[0]] == 1:
            return _top_k(inputs[0], **node.params)
        if node.subgraphs or len(node.outputs) != 1 or node.output.dtype.kind != "f":
            return None
        is_private = [uses[value] == 1 for value in node.inputs]
        match node.op.name:
            case "batch_norm" if is_private[0]:
                return _batch_norm_into_conv(*inputs, **node.params)
            case "div":
                return _first(_softmax(*inputs), _layer_norm(*inputs))
            case "mul":
                return _first(_gelu(*inputs), _layer_norm_affine(node, inputs, is_private))
            case "add":
                return _layer_norm_affine(node, inputs, is_private)
        return None

    return rewrite(graph, rule)


def _first(*candidates: Value | None) -> Value | None:
    return next((candidate for candidate in candidates if candidate is not None), None)


def scalar(value: Value) -> float | None:
    """The number that a one-element constant holds."""
    return float(value.const.item()) if value.const is not None and value.size == 1 else None


def _is_about(number: float | None, expected: float) -> bool:
    return number is not None and math.isclose(number, expected, rel_tol=2e-7)


def _operands(value: Value, name: str) -> tuple[Value, ...]:
    node = value.made_by(name)
    return node.inputs if node else ()


def either_order(value: Value, name: str) -> Iterator[tuple[Value, Value]]:
    """The operands of a commutative operation, both ways round."""
    if node := value.made_by(name):
        a, b = node.inputs
        yield from ((a, b), (b, a))


def _batch_norm_into_conv(x: Value, *statistics: Value, epsilon: float) -> Value | None:
    candidates = [(x, ops.constant(0, x.dtype)), *either_order(x, "add")]
    for product, bias in candidates:
        conv = product.made_by("conv")
        if not conv or product.shape != x.shape or any(v.const is None for v in (conv.inputs[1], bias, *statistics)):
            continue
        per_channel = (x.shape[1], *[1] * (x.rank - 2))
        if bias.size == 1 or bias.shape in (per_channel, (1, *per_channel)):
            scale, shift, centre, variance = (value.reshape(*per_channel) for value in statistics)
            gain = scale / ops.sqrt(variance + epsilon)
            return conv.op(conv.inputs[0], conv.inputs[1] * gain[:, None], **conv.params) + (
                (bias - centre) * gain + shift
            )
    return None


def _top_k(order: Value, starts: Shape, steps: Shape, shape: Shape) -> Value | None:
    """One end of a sorted order."""
    sort = order.made_by("argsort")
    if not sort or shape[:-1] != order.shape[:-1] or any(step != 1 for step in steps[:-1]):
        return None
    (keys,) = sort.inputs
    last = keys.shape[-1] - 1
    if (starts[-1], steps[-1]) == (0, 1):
        return ops.top_k(keys, count=shape[-1], largest=False)
    if (starts[-1], steps[-1]) == (last, -1):
        return last - ops.top_k(ops.flip(keys, -1), count=shape[-1], largest=True)
    return None


def _reduction(value: Value, op: str) -> tuple[Value, int] | None:
    """The operand and the axis, if the value reduces one axis and keeps it."""
    node = value.made_by("mean" if op == "mean" else "reduce")
    if node and node.params.get("op", "mean") == op and len(node.params["axes"]) == 1:
        return node.inputs[0], node.params["axes"][0]
    return None


def _softmax(weights: Value, total: Value) -> Value | None:
    """exp(x - max(x)) / sum(exp(x - max(x)))"""
    match _reduction(total, "sum"), [_operands(shifted, "sub") for shifted in _operands(weights, "exp")]:
        case (summed, axis), [(x, peak)] if summed is weights and _reduction(peak, "max") == (x, axis):
            return ops.softmax(x, axis=axis)
    return None


def _layer_norm(centred: Value, deviation: Value) -> Value | None:
    """(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon), over the last axis."""
    last = centred.rank - 1
    match _operands(centred, "sub"), _operands(deviation, "sqrt"):
        case (x, centre), (padded,) if _reduction(centre, "mean") == (x, last) and isinstance(
            length := x.shape[last], int
        ):
            for variance, epsilon in either_order(padded, "add"):
                squares, axis = _reduction(variance, "mean") or (variance, None)
                if axis == last and _operands(squares, "mul") == (centred, centred) and scalar(epsilon) is not None:
                    ones, zeros = (ops.constant(np.full(length, fill, x.dtype)) for fill in (1, 0))
                    return ops.layer_norm(x, ones, zeros, epsilon=scalar(epsilon))
    return None


def _layer_norm_affine(node: Node, inputs: Sequence[Value], is_private: Sequence[bool]) -> Value | None:
    """A layer norm takes in the vectors that it is multiplied by and added to."""
    for side in (0, 1):
        norm = inputs[side].made_by("layer_norm")
        vector = inputs[1 - side]
        if not (norm and is_private[side] and vector.shape[-1:] == (vector.size,) == norm.output.shape[-1:]):
            continue
        x, scale, bias = norm.inputs
        vector = vector.reshape(vector.size)
        if bias.const is not None and not bias.const.any():
            if node.op.name == "add":
                return ops.layer_norm(x, scale, vector, **norm.params)
            if scale.const is not None and (scale.const == 1).all():
                return ops.layer_norm(x, vector, bias, **norm.params)
    return None


def _factors(*values: Value, depth: int = 3) -> tuple[float, list[Value]]:
    """A product as a number and its other factors."""
    number = 1.0
    others = []
    for value in values:
        product = _operands(value, "mul")
        quotient = _operands(value, "div")
        if (constant := scalar(value)) is not None:
            number *= constant
        elif depth and (product or (quotient and scalar(quotient[1]))):
            part, rest = _factors(*(product or quotient[:1]), depth=depth - 1)
            number *= part if product else part / (scalar(quotient[1]) or 1)
            others += rest
        else:
            others.append(value)
    return number, others


def _is_multiple(value: Value, number: float, factors: list[Value]) -> bool:
    return any(_is_about(n, number) and found == factors for n, found in (_factors(value, depth=d) for d in (1, 2, 3)))


def _is_erf_gate(gate: Value, x: Value) -> bool:
    return any(_is_multiple(inner, math.sqrt(0.5), [x]) for inner in _operands(gate, "erf"))


def _is_tanh_gate(gate: Value, x: Value) -> bool:
    for inner in _operands(gate, "tanh"):
        number, factors = _factors(inner, depth=1)
        if _is_about(number, math.sqrt(2 / math.pi)) and len(factors) == 1:
            return any(a is x and _is_multiple(b, 0.044715, [x] * 3) for a, b in either_order(factors[0], "add"))
    return False


_GELUS: list[tuple[Callable[[Value, Value], bool], Callable[[Value], Value]]] = [
    (_is_erf_gate, ops.gelu),
    (_is_tanh_gate, ops.gelu_tanh),
]


def _gelu(a: Value, b: Value) -> Value | None:
    """0.5 * x * (1 + gate(x)), multiplied in any order."""
    number, factors = _factors(a, b, depth=1)
    if number != 0.5 or len(factors) != 2 or a.dtype != dtypes.FLOAT32:
        return None
    for x, bracket in (factors, factors[::-1]):
        for one, gate in either_order(bracket, "add"):
            for is_gate, gelu in _GELUS:
                if scalar(one) == 1 and is_gate(gate, x):
                    return gelu(x)
    return None
