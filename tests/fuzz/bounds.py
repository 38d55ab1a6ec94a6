"""What counts as a right answer, element by element.

An element may lie between onnxruntime's answer and one whose sums are taken in float64. It may stray further by a few
times as much as it moves in a probe: a run in which the last bits of every inexact node's operands and results are
disturbed. So an element behind a cancellation or a rounding tie gets room, and its neighbours get none.
"""

import functools

import numpy as np

from tests.fuzz.stepwise import HALF, Stepper, is_float, onnxruntime_of, released

_NOISE = {np.dtype(np.float32): 2.0**-20, HALF: 2.0**-11}
_LEAST_TOLERANCE = 1e-5
_MARGIN = 3
_PROBE_PAIRS = 16
_FAR = 0.02
"""As a share of an output's magnitude."""

_EXACT = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Concat", "Pad", "Tile"),
    *("Expand", "Gather", "GatherElements", "DepthToSpace", "SpaceToDepth", "Trilu", "Shape", "Where", "Cast"),
    *("Relu", "Abs", "Neg", "Clip", "Min", "Max", "Floor", "Round", "Sign", "Greater", "Less", "IsNaN"),
    *("MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "ArgMax", "ArgMin", "TopK"),
}
_ERRS_BESIDE_ONE = {"Sigmoid", "Tanh", "Erf", "Softplus", "Elu", "Selu", "Mish", "Gelu", "HardSigmoid", "LogSoftmax"}
"""Their error does not shrink with their result."""


class _Probe(Stepper):
    """Two with one seed and opposite signs push each value both ways, so one of them crosses any tie that is near."""

    def __init__(self, seed, sign):
        self._rng = np.random.default_rng(seed)
        self._sign = sign

    def compute(self, node, operands):
        if node.op_type in _EXACT:
            return super().compute(node, operands)
        data = 1 if node.op_type in ("Pow", "Resize") else len(operands)  # an exponent or a scale must stay as it is
        disturbed = [self._disturbed(x) if is_float(x) else x for x in operands[:data]]
        results = super().compute(node, [*disturbed, *operands[data:]])
        return [self._disturbed(y, _least_magnitude(node, operands, y)) if is_float(y) else y for y in results]

    def _disturbed(self, x, least_magnitude=0):
        if x.dtype == HALF:  # its subnormal numbers are common
            least_magnitude = max(least_magnitude, float(np.finfo(np.float16).smallest_normal))
        steps = self._sign * _NOISE[x.dtype] * np.maximum(np.abs(_finite(x)), least_magnitude)
        return np.asarray(x + steps * (2 * self._rng.integers(0, 2, x.shape, np.int8) - 1), x.dtype)


def _least_magnitude(node, operands, result):
    """An element that is smaller than this errs as much as one of this size."""
    if node.op_type in ("Conv", "ConvTranspose") and result.dtype != HALF and _may_use_winograd(operands[1]):
        return 16 * _magnitude(result)
    if node.op_type == "Resize":  # its coordinates are rounded
        return 2 * _magnitude(result)
    return 1 if node.op_type in _ERRS_BESIDE_ONE else 0


def _may_use_winograd(w):
    """That method magnifies rounding errors, and shares them among the pixels of a tile."""
    return w.ndim == 4 and min(w.shape[2:]) >= 3 and max(w.shape[:2]) >= 16


def _finite(x):
    return np.where(np.isfinite(x), x, 0)


def _magnitude(x):
    return float(np.sqrt(np.square(_finite(x), dtype=np.float64).sum() / max(x.size, 1)))


def _distance(a, b):
    """0 between equal infinities or two NaNs, and infinite between those and anything else."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.nan_to_num(np.abs(a - b), nan=np.inf))


def _excess(got, want, precise):
    """How far each element lies outside the span of the two answers."""
    is_between = (np.minimum(want, precise) <= got) & (got <= np.maximum(want, precise))
    return np.where(is_between, 0, np.minimum(_distance(got, want), _distance(got, precise)))


def _least_tolerance(y):
    """What passes without a probe: the last few bits of an element, or of a typical one if that is larger."""
    if not is_float(y) or y.size == 0:
        return np.zeros(y.shape)
    sizes = np.abs(_finite(y), dtype=np.float32)
    return max(_LEAST_TOLERANCE, np.finfo(y.dtype).eps) * np.maximum(sizes, np.median(sizes))


class Bounds:
    """Those of a model's outputs for one set of inputs."""

    def __init__(self, model, feeds, expected):
        self._graph = model.graph
        self._feeds = feeds
        self.expected = expected
        self._least_tolerances = list(map(_least_tolerance, expected))
        self._tolerances = list(self._least_tolerances)

    @staticmethod
    def of(case):
        run = onnxruntime_of(case.model.SerializeToString())
        return [Bounds(case.model, feeds, run(feeds)) for feeds in case.datasets]

    def complaint(self, actual):
        """What is wrong with these outputs, if anything. Probes are run only while something is."""
        if _types(actual) != _types(self.expected):
            return f"the outputs are {_types(actual)}, but should be {_types(self.expected)}"
        if self._is_near_onnxruntime(actual):
            return None
        for seed in range(_PROBE_PAIRS):
            if not self._first_stray(actual):
                return None
            self._widen(_Probe(seed, 1))
            self._widen(_Probe(seed, -1))
        return self._first_stray(actual)

    def hide_too_much(self, actual):
        """Whether a tenth of an output is far off. If that brings no complaint, a fault would have brought none."""
        if self._is_near_onnxruntime(actual):
            return False
        return any(
            np.count_nonzero(_excess(got, want, precise) > _FAR * _magnitude(want)) > got.size / 10
            for got, want, precise in zip(actual, self.expected, self._precise, strict=True)
        )

    def _is_near_onnxruntime(self, actual):
        outputs = zip(actual, self.expected, self._least_tolerances, strict=True)
        return all((_distance(got, want) <= tolerance).all() for got, want, tolerance in outputs)

    @functools.cached_property
    def _precise(self):
        return self._run(Stepper())

    def _run(self, stepper):
        return [released(y) for y in stepper.outputs(self._graph, self._feeds)]

    def _widen(self, probe):
        for position, (y, precise) in enumerate(zip(self._run(probe), self._precise, strict=True)):
            moved = _distance(y, precise) if y.shape == precise.shape else np.inf
            self._tolerances[position] = np.maximum(self._tolerances[position], _MARGIN * moved)

    def _first_stray(self, actual):
        outputs = zip(self._graph.output, actual, self.expected, self._precise, self._tolerances, strict=True)
        for port, got, want, precise, tolerance in outputs:
            excess = _excess(got, want, precise)
            if (is_stray := excess > tolerance).any():
                worst = np.unravel_index(np.argmax(np.where(is_stray, excess, 0)), got.shape)
                return (
                    f"{is_stray.sum()} of the {got.size} elements of {port.name} are off. "
                    f"{port.name}{list(map(int, worst))} is {got[worst]!s}, but onnxruntime has {want[worst]!s} "
                    f"(with float64 sums {precise[worst]!s}), give or take {tolerance[worst]:.2g}"
                )
        return None


def _types(arrays):
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
