"""Work on each element, which fusion gives to other kernels."""

import math

import numpy as np
from onnx import TensorProto

from tests.fuzz.draft import require
from tests.fuzz.stepwise import HALF

_ACTIVATIONS = [
    *("Relu", "Relu", "Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu", "Elu", "Selu"),
    *("Softplus", "Softsign", "Mish", "Erf", "Abs", "Neg", "Sin", "Identity"),
]


def activation(g, x):
    return g.op(g.pick(_ACTIVATIONS), x)


def clip(g, x):
    return g.op("Clip", x, g.pick([0.0, -0.7, None]), g.pick([6.0, 0.9]))


def swish(g, x):
    return g.op("Mul", *g.shuffled(x, g.op("Sigmoid", x)))


def spelled_gelu(g, x):
    """As exporters write it, or with a number that makes it something else."""
    root, one, half = (number * g.pick([1, 1, 1, 1, 1.02]) for number in (math.sqrt(2), 1.0, 0.5))
    gate = g.op("Add", *g.shuffled(g.op("Erf", g.op("Div", x, root)), one))
    first, second, third = g.shuffled(x, half, gate)
    return g.op("Mul", g.op("Mul", first, second), third)


def of_positives(g, x):
    positive = g.op("Add", g.op("Abs", x), 0.5)
    if g.chance(0.3):
        return g.op("Pow", positive, g.pick([2.0, 3.0, 0.5, -1.0, 1.3]))
    return g.op("Div", x, positive) if g.chance(0.3) else g.op(g.pick(["Sqrt", "Log", "Reciprocal"]), positive)


def exponential(g, x):
    require(x.peak < 6)
    return g.op("Exp", x)


def rounding(g, x):
    require(x.peak > 2)
    if g.chance(0.3):
        return cast_like(g, g.op("Cast", x, to=g.pick([TensorProto.INT32, TensorProto.INT64])), x)
    return g.op(g.pick(["Floor", "Round", "Sign"]), x)


def _combined(g, x, other):
    return g.op(g.pick(["Add", "Add", "Add", "Mul", "Mul", "Sub", "Max", "Min"]), *g.shuffled(x, other))


def broadcast_constant(g, x):
    """Random numbers along some of x's fixed axes."""
    shape = [x.least(axis) if x.is_fixed(axis) and g.chance(0.4) else 1 for axis in range(x.rank)]
    return g.normal(*shape[g.between(0, x.rank) if g.chance(0.4) else 0 :])


def with_constant(g, x):
    return g.op("PRelu", x, broadcast_constant(g, x)) if g.chance(0.1) else _combined(g, x, broadcast_constant(g, x))


def with_input(g, x):
    """Along an axis, the new input may be 1 always, or only in some runs."""

    def dim(sizes):
        sometimes_one = tuple(1 if g.chance(0.5) else size for size in sizes)
        return g.pick([sizes, sizes, sizes, 1, sometimes_one])

    return _combined(g, x, g.random_input([dim(sizes) for sizes in x.dims[g.between(0, x.rank - 1) :]], x.dtype))


def _broadcasts_to(x, y):
    return y.ndim <= x.ndim and all(b in (1, a) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))


def with_earlier(g, x):
    return _combined(g, x, g.partner(x, _broadcasts_to))


def with_several(g, x):
    return g.op(g.pick(["Sum", "Mean", "Max"]), x, g.partner(x, _broadcasts_to), g.partner(x, _broadcasts_to))


def select(g, x):
    condition = g.op(g.pick(["Greater", "Less"]), x, broadcast_constant(g, x))
    return g.op("Where", condition, *g.shuffled(x, g.partner(x, _broadcasts_to) if g.chance(0.6) else 0.25))


def cast_like(g, y, x):
    return g.op("Cast", y, to=TensorProto.FLOAT16 if x.dtype == HALF else TensorProto.FLOAT)


def float16_run(g, x):
    require(x.dtype == np.float32)
    y = g.op("Cast", x, to=TensorProto.FLOAT16)
    for _ in range(g.between(0, 3)):
        y = g.grow(y)
    return cast_like(g, y, x) if g.chance(0.8) else y


SHARE = 3
MOTIFS = {
    activation: 20,
    clip: 3,
    swish: 3,
    spelled_gelu: 2,
    of_positives: 2,
    exponential: 2,
    rounding: 1,
    with_constant: 12,
    with_input: 7,
    with_earlier: 20,
    with_several: 2,
    select: 3,
    float16_run: 3,
}
