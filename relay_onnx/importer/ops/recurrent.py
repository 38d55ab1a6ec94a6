"""RNN, GRU and LSTM, as loops. The input is projected for all steps at once, before the loop."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from relay_onnx.core import Dim, Value, ops
from relay_onnx.core.dtypes import INT64
from relay_onnx.errors import ModelError
from relay_onnx.importer.calling import NodeInfo
from relay_onnx.importer.operands import one_of
from relay_onnx.importer.ops import activations as functions
from relay_onnx.importer.ops import legacy
from relay_onnx.importer.ops.slicing import reverse_sequence
from relay_onnx.importer.registry import converter

Activation = Callable[[Value], Value]
Step = Callable[..., list[Value]]
"""From one step's projected input and the state, the next state. The hidden state comes first."""

_ACTIVATIONS: dict[str, tuple[Callable[..., Value], dict[str, float]]] = {
    "relu": (ops.relu, {}),
    "tanh": (ops.tanh, {}),
    "sigmoid": (ops.sigmoid, {}),
    "affine": (legacy.affine, {"alpha": 1.0, "beta": 0.0}),
    "leakyrelu": (functions.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (lambda x, alpha: ops.where(x >= alpha, x, 0), {"alpha": 1.0}),
    "scaledtanh": (legacy.scaled_tanh, {"alpha": 1.0, "beta": 1.0}),
    "hardsigmoid": (functions.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (functions.elu, {"alpha": 1.0}),
    "softsign": (functions.softsign, {}),
    "softplus": (functions.softplus, {}),
}


@dataclass(frozen=True)
class Attributes:
    """Those that the three operators share."""

    direction: str = "forward"
    hidden_size: int | None = None
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float | None = None
    layout: int = 0
    output_sequence: int = 0  # the first opsets' way of saying that the node names Y

    @staticmethod
    def of(given: dict[str, Any]) -> "Attributes":
        if unknown := set(given) - set(Attributes.__annotations__):
            raise ModelError(f"unknown attribute {min(unknown)!r}")
        return Attributes(**given)

    @property
    def reversals(self) -> tuple[bool, ...]:
        """For each direction, whether it runs backwards."""
        known = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
        return known[one_of(self.direction, "direction", *known)]

    def functions(self, defaults: Sequence[str]) -> list[list[Activation]]:
        """Each direction's activations. Only those that have an alpha or a beta use one up."""
        needed = len(defaults) * len(self.reversals)
        names = self.activations or [*defaults, *defaults]
        if len(names) not in (needed, 2 * len(defaults)):
            raise ModelError(f"`activations` must have {needed} entries, but has {len(names)}")
        given = {"alpha": iter(self.activation_alpha), "beta": iter(self.activation_beta)}
        found: list[Activation] = []
        for name in names:
            if name.lower() not in _ACTIVATIONS:
                raise ModelError(f"unknown activation {name!r}")
            function, parameters = _ACTIVATIONS[name.lower()]
            found.append(functools.partial(function, **{k: next(given[k], v) for k, v in parameters.items()}))
        return [found[: len(defaults)], found[len(defaults) :]]

    def clipped(self, x: Value) -> Value:
        return x if self.clip is None else ops.clip(x, low=-self.clip, high=self.clip)


@dataclass(frozen=True)
class Weights:
    """One direction's matrices, laid out to multiply from the right, and their biases."""

    w: Value
    r: Value
    w_bias: Value
    r_bias: Value

    def times_w(self, x: Value) -> Value:
        return x @ self.w

    def times_r(self, h: Value) -> Value:
        return h @ self.r


Cell = Callable[[int, Weights], tuple[Value, Step]]
"""From a direction's number and weights, the bias of its input projection, and its step."""


@converter("RNN")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    node: NodeInfo,
    **given: Any,
) -> list[Value | None]:
    attributes = Attributes.of(given)

    def cell(direction: int, weights: Weights) -> tuple[Value, Step]:
        (f,) = attributes.functions(["Tanh"])[direction]
        return weights.w_bias + weights.r_bias, lambda xw, h: [f(attributes.clipped(xw + weights.times_r(h)))]

    return recur(cell, x, split_weights(1, x, w, r, b, attributes), lengths, [h], attributes, node)


@converter("GRU")
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    node: NodeInfo,
    **given: Any,
) -> list[Value | None]:
    attributes = Attributes.of(given)

    def cell(direction: int, weights: Weights) -> tuple[Value, Step]:
        f, g = attributes.functions(["Sigmoid", "Tanh"])[direction]
        size = weights.r.shape[0]
        r_gates = weights.r[:, : 2 * size]
        r_candidate = weights.r[:, 2 * size :]
        bias = weights.r_bias
        candidate_bias = weights.r_bias[2 * size :]
        if linear_before_reset:
            bias = ops.pad(bias[: 2 * size], [(0, size)])

        def step(xw: Value, h: Value) -> list[Value]:
            hr = h @ (weights.r if linear_before_reset else r_gates)
            update, reset = (f(attributes.clipped(_gate(xw, k, size) + _gate(hr, k, size))) for k in (0, 1))
            memory = reset * (_gate(hr, 2, size) + candidate_bias) if linear_before_reset else (reset * h) @ r_candidate
            return [(1 - update) * g(attributes.clipped(_gate(xw, 2, size) + memory)) + update * h]

        return weights.w_bias + bias, step

    return recur(cell, x, split_weights(3, x, w, r, b, attributes), lengths, [h], attributes, node)


@converter("LSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    p: Value | None = None,
    *,
    input_forget: int,
    node: NodeInfo,
    **given: Any,
) -> list[Value | None]:
    attributes = Attributes.of(given)
    weights = split_weights(4, x, w, r, b, attributes)
    return recur(lstm_cell(p, input_forget, attributes), x, weights, lengths, [h, c], attributes, node)


def lstm_cell(p: Value | None, input_forget: int, attributes: Attributes) -> Cell:
    def cell(direction: int, weights: Weights) -> tuple[Value, Step]:
        f, g, squash = attributes.functions(["Sigmoid", "Tanh", "Tanh"])[direction]
        size = weights.r.shape[0]
        shape = (len(attributes.reversals), 3 * size)
        peepholes = None if p is None else ops.with_shape(p, shape, "P and what the node implies")[direction]

        def step(xw: Value, h: Value, c: Value) -> list[Value]:
            sums = xw + weights.times_r(h)

            def gate(k: int, c: Value) -> Value:
                total = _gate(sums, k, size)
                return f(attributes.clipped(total if peepholes is None else total + _gate(peepholes, k, size) * c))

            admit = gate(0, c)
            c = (1 - admit if input_forget else gate(2, c)) * c + admit * g(attributes.clipped(_gate(sums, 3, size)))
            return [gate(1, c) * squash(c), c]  # as in onnxruntime, `clip` bounds the gates and not the cell

        return weights.w_bias + weights.r_bias, step

    return cell


def _gate(x: Value, position: int, size: Dim) -> Value:
    return ops.window(x, -1, position * size, size)


def split_weights(gates: int, x: Value, w: Value, r: Value, b: Value | None, attributes: Attributes) -> list[Weights]:
    if x.rank != 3:
        raise ModelError(f"X must have rank 3, but is {x.type}")
    count = len(attributes.reversals)
    size = attributes.hidden_size or r.shape[-1]
    rows = gates * size
    w = ops.with_shape(w, (count, rows, ops.common_dim([w.shape[-1], x.shape[2]])), "W and what the node implies")
    r = ops.with_shape(r, (count, rows, size), "R and what the node implies")
    b = ops.full((count, 2 * rows), 0, x.dtype) if b is None else b
    b = ops.with_shape(b, (count, 2 * rows), "B and what the node implies")
    return [Weights(w[k].T, r[k].T, b[k, :rows], b[k, rows:]) for k in range(count)]


def recur(
    cell: Cell,
    x: Value,
    weights: Sequence[Weights],
    lengths: Value | None,
    initial: Sequence[Value | None],
    attributes: Attributes,
    node: NodeInfo,
) -> list[Value | None]:
    """Run each direction."""
    batch_axis = 0 if attributes.layout else 1
    x = ops.moveaxis(x, batch_axis, 1)
    steps, batch, _ = x.shape
    shape = (len(weights), batch, weights[0].r.shape[0])
    states = [ops.full(shape, 0, x.dtype) if state is None else ops.moveaxis(state, batch_axis, 1) for state in initial]
    states = [ops.with_shape(state, shape, "an initial state and what the node implies") for state in states]
    if lengths is not None:
        lengths = ops.with_shape(lengths.astype(INT64), [batch], "sequence_lens and the batch")
        ops.check((lengths >= 0) & (lengths <= steps), "sequence_lens must be between 0 and the length of X")
        is_active = (ops.iota(steps, 0, 2) < lengths).const
        if is_active is not None and is_active.all():
            lengths = None

    results = []
    for direction, is_reversed in enumerate(attributes.reversals):
        bias, step = cell(direction, weights[direction])
        projected = weights[direction].times_w(x) + bias
        state = [part[direction] for part in states]
        if lengths is None:
            results.append(_run(step, projected, state, is_reversed, node.wants(0)))
        else:
            results.append(_run_ragged(step, projected, state, lengths, is_reversed, node.wants(0)))
    finals = [ops.stack(parts) for parts in zip(*(final for final, _ in results), strict=True)]
    y = ops.stack([stack for _, stacks in results for stack in stacks], 1) if node.wants(0) else None
    if y is not None and attributes.layout:
        y = ops.moveaxis(y, 2, 0)
    return [y, *(ops.moveaxis(final, 1, batch_axis) for final in finals)]


def _run(
    step: Step, projected: Value, state: list[Value], is_reversed: bool, stacks: bool
) -> tuple[list[Value], list[Value]]:
    """One direction's final state and, if it `stacks` them, its hidden states."""
    steps = projected.shape[0]

    def advance(index: Value, *before: Value) -> tuple[list[Value], list[Value]]:
        after = step(ops.take(projected, steps - 1 - index if is_reversed else index), *before)
        return after, after[:1] if stacks else []

    state, hidden = ops.scan(state, steps, advance)
    return state, [ops.flip(y, 0) if is_reversed else y for y in hidden]


def _run_ragged(
    step: Step, projected: Value, state: list[Value], lengths: Value, is_reversed: bool, stacks: bool
) -> tuple[list[Value], list[Value]]:
    """`_run` for sequences of their own lengths.

    A quantised step finds one range for the whole batch, so each step sees the batch that it does in onnxruntime:
    all sequences start together, also backwards, and one that has ended is fed the zeros that it has stacked.
    """
    ends = lengths[:, None]

    def oriented(x: Value) -> Value:
        return reverse_sequence(x, lengths, batch_axis=1, time_axis=0) if is_reversed else x

    inputs = oriented(projected)

    def advance(index: Value, h: Value, *rest: Value) -> tuple[list[Value], list[Value]]:
        after = step(ops.take(inputs, index), ops.where(index <= ends, h, 0) if stacks else h, *rest)
        kept = [ops.where(index < ends, new, old) for new, old in zip(after, (h, *rest), strict=True)]
        return kept, [ops.where(index < ends, after[0], 0)] if stacks else []

    state, hidden = ops.scan(state, projected.shape[0], advance)
    finals = [ops.where(ends > 0, final, 0) for final in state]  # unspecified; onnxruntime gives zeros
    return finals, [oriented(y) for y in hidden]
