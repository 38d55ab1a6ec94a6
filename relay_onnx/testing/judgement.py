"""Whether an output is right, given how exact the oracle's own is."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from relay_onnx.core import dtypes
from relay_onnx.core.dtypes import Array
from relay_onnx.importer.folder import Folder
from relay_onnx.testing.comparison import relative_error
from relay_onnx.testing.conditioning import Conditioning, Gap, Place, tensors_of

_TOLERANCE = 1e-4
_NARROW_TOLERANCE = 1e-2

_ABSOLUTE_TOLERANCE = 1e-6
"""onnxruntime's sigmoid, tanh and erf are exact to about this much, however small their results are."""

_MARGIN = 3
"""An output may be this many times as far from onnxruntime as that is from itself."""

_STEADY = 1e-2
"""Tiny values may have meaning if rounding moves them by less than this part of their error."""

_MOST_DRIFT = 2e-2
"""A larger relative error is not put down to onnxruntime's own sums."""

_WITHIN_ABSOLUTE = "within the absolute tolerance"


@dataclass(frozen=True)
class Difference:
    """How one output compares."""

    name: str
    type: str
    matches: bool
    relative_error: float | None = None
    max_error: float | None = None
    problem: str | None = None
    """What is wrong, where the errors do not say it."""
    allowance: str | None = None
    """Why it matches, if it is beyond the relative tolerance."""

    def __str__(self) -> str:
        errors = [f"largest {self.max_error or 0:.1e}"]
        if self.relative_error is not None:
            errors.insert(0, f"relative error {self.relative_error:.1e}")
        return self.problem or ", ".join(errors) + (f" ({self.allowance})" if self.allowance else "")


class Judge:
    """Judges a model's outputs on some inputs, for which the oracle's are `expected`, in graph order.

    A `tolerance` that is given is the whole rule, together with an `absolute_tolerance` that is given.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        feeds: Mapping[str, Any],
        expected: list[Any],
        *,
        folder: Folder | None = None,
        tolerance: float | None = None,
        absolute_tolerance: float | None = None,
    ) -> None:
        self._names = [info.name for info in model.graph.output]
        self._expected = dict(zip(self._names, expected, strict=True))
        self._oracle = Conditioning(model, feeds, expected, folder)
        self._tolerance = tolerance
        self._absolute_tolerance = absolute_tolerance

    def compare_all(self, outputs: list[Any]) -> list[Difference]:
        return [self.compare(name, got) for name, got in zip(self._names, outputs, strict=True)]

    def compare(self, name: str, got: Any) -> Difference:
        kind = _type_of(got)
        want = self._expected[name]
        are_tensors = isinstance(got, np.ndarray) and isinstance(want, np.ndarray)
        if not are_tensors and kind != _type_of(want):
            return Difference(name, kind, False, problem=f"should be {_type_of(want)}")
        parts = [self._compare_tensor(place, tensor) for place, tensor in tensors_of(name, got).items()]
        worst = max(parts, key=lambda part: (not part.matches, part.relative_error or 0), default=None)
        return replace(worst, type=kind) if worst else Difference(name, kind, True, 0.0, 0.0)

    def _compare_tensor(self, place: Place, got: Array) -> Difference:
        want = self._wanted(place, got)
        kind = _type_of(got)
        if kind != _type_of(want):
            return Difference(place[0], kind, False, problem=f"should be {_type_of(want)}")
        if _holds_strings(got):
            if count := np.count_nonzero(got != want):
                return Difference(place[0], kind, False, problem=f"{count} of {got.size} strings differ")
            return Difference(place[0], kind, True, 0.0, 0.0)
        error = relative_error(got, want)
        gap = Gap.between(got, want)
        match = Difference(place[0], kind, True, error if math.isfinite(error) else None, gap.largest)
        problem: str | None
        if not dtypes.is_float(got.dtype):
            if not gap.count:
                return match
            allowance = self._allowance_for_integers(place, gap, got.itemsize)
            problem = f"{gap.count} of {got.size} values differ"
        elif error <= self._relative_limit(got):
            return match
        elif not _are_alike(got, want):
            allowance = None
            problem = "differs in where it is NaN or infinite"
        else:
            allowance = self._allowance_for_floats(place, gap) or self._allowance_for_drift(place, got, want)
            problem = None if math.isfinite(error) else f"should be zero, and is up to {gap.largest:.1e}"
        return replace(match, allowance=allowance) if allowance else replace(match, matches=False, problem=problem)

    def _wanted(self, place: Place, got: Array) -> Array:
        """onnxruntime's optimiser can make the very mistake that is looked for, such as one running total."""
        as_written = self._oracle.as_written.get(place) if self._tolerance is None else None
        return as_written if as_written is not None and _are_alike(got, as_written) else self._oracle.usual[place]

    def _relative_limit(self, got: Array) -> float:
        if self._tolerance is not None:
            return self._tolerance
        return _TOLERANCE if got.itemsize >= 4 else _NARROW_TOLERANCE

    def _allowance_for_integers(self, place: Place, gap: Gap, itemsize: int) -> str | None:
        """Narrow integers are quantised amounts. Wide ones are indices, for which it means nothing to be close."""
        if self._tolerance is not None:
            return None
        optimiser = self._optimiser_gap(place)
        for spread in map(optimiser.widened, self._oracle.growing_spread(place)):
            if gap.count <= _MARGIN * spread.count and (itemsize > 2 or gap.largest <= _MARGIN * spread.largest):
                return f"the reference differs from itself in {spread.count} values, and this in {gap.count}"
        return None

    def _allowance_for_floats(self, place: Place, gap: Gap) -> str | None:
        if self._absolute_tolerance is not None and gap.largest <= self._absolute_tolerance:
            return _WITHIN_ABSOLUTE
        if self._tolerance is not None:
            return None
        for spread in self._oracle.growing_spread(place):
            if gap.norm <= _MARGIN * spread.norm:
                return f"rounding moves the reference by up to {spread.largest:.1e}"
        is_tiny = self._absolute_tolerance is None and gap.largest <= _ABSOLUTE_TOLERANCE
        if is_tiny and not (self._is_steady(place, gap) and self._is_confirmed(place, gap)):
            return _WITHIN_ABSOLUTE
        optimiser = self._optimiser_gap(place)
        is_far_closer = _MARGIN * gap.norm <= optimiser.norm
        if is_far_closer or (gap.norm <= _MARGIN * optimiser.norm and not self._is_confirmed(place, optimiser)):
            return f"its optimiser moves the reference by up to {optimiser.largest:.1e}"
        return None

    def _allowance_for_drift(self, place: Place, got: Array, want: Array) -> str | None:
        """A long sum drifts the same way on every run, so only a wider type shows onnxruntime's error."""
        if self._tolerance is not None or got.itemsize < 4 or relative_error(got, want) > _MOST_DRIFT:
            return None
        exact = self._oracle.second_opinion.get(place)
        if exact is None or (drift := relative_error(want, exact)) > _MOST_DRIFT:
            return None
        if relative_error(got, exact) > _MARGIN * drift:
            return None
        return f"the reference is itself {drift:.1e} from onnx's evaluator"

    def _optimiser_gap(self, place: Place) -> Gap:
        return Gap.between(self._oracle.usual.get(place), self._oracle.as_written.get(place))

    def _is_steady(self, place: Place, gap: Gap) -> bool:
        """Whether tiny values follow the inputs closely, unlike those that a saturated function leaves."""
        return 0 < self._oracle.spread(place).norm < _STEADY * gap.norm

    def _is_confirmed(self, place: Place, gap: Gap) -> bool:
        """Whether onnx's evaluator is far closer than `gap` to unoptimised onnxruntime."""
        second = self._oracle.second_opinion.get(place)
        first = self._oracle.as_written.get(place)
        if second is None or first is None or not _are_alike(second, first):
            return False
        return _MARGIN * Gap.between(second, first).norm < gap.norm


def _are_alike(got: Array, want: Array) -> bool:
    """In type, and in their NaNs and infinities."""
    return _type_of(got) == _type_of(want) and np.array_equal(_not_finite(got), _not_finite(want), equal_nan=True)


def _not_finite(array: Array) -> Array:
    wide = np.zeros(array.shape) if _holds_strings(array) else array.astype(np.float64)
    return np.where(np.isfinite(wide), 0, wide)


def _holds_strings(array: Array) -> bool:
    return dtypes.name_of(array.dtype) == "string"


def _type_of(value: Any) -> str:
    if value is None:
        return "absent"
    if isinstance(value, list):
        return f"sequence of {len(value)}"
    if isinstance(value, dict):
        return f"map of {len(value)}"
    return f"{dtypes.name_of(value.dtype)}{list(value.shape)}"
