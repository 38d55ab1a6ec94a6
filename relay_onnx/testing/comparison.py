"""Comparing outputs with an oracle's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from relay_onnx.core import dtypes
from relay_onnx.core.dtypes import Array


def assert_same(actual: Sequence[Any], expected: Sequence[Any], rtol: float = 1e-5, atol: float = 1e-6) -> None:
    """Shapes, dtypes, integers, strings, keys, NaNs and infinities must be equal, and other floats close."""
    _compare(list(actual), list(expected), rtol, atol, "outputs")


def _compare(got: Any, want: Any, rtol: float, atol: float, where: str) -> None:
    if not isinstance(want, list | dict | None):
        want = np.asarray(want)
    if _describe(got) != _describe(want):
        raise AssertionError(f"{where} is {_describe(got)}, but should be {_describe(want)}")
    if isinstance(want, list):
        for position, pair in enumerate(zip(got, want, strict=True)):
            _compare(*pair, rtol, atol, f"{where}[{position}]")
    elif isinstance(want, dict):
        _compare(np.array([got[key] for key in want]), np.array(list(want.values())), rtol, atol, where)
    elif want is not None and dtypes.is_float(want.dtype):
        np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, atol, err_msg=where)
    elif want is not None:
        np.testing.assert_array_equal(got, want, err_msg=where)


def _describe(value: Any) -> str:
    if value is None:
        return "absent"
    if isinstance(value, dict):
        return f"a map with the keys {sorted(value)}"
    return f"a list of {len(value)}" if isinstance(value, list) else f"{dtypes.name_of(value.dtype)}{list(value.shape)}"


def relative_error(actual: Array, expected: Array) -> float:
    """The L2 norm of the difference over that of `expected`. Infinite where shapes, NaNs or infinities differ."""
    got = np.asarray(actual).astype(np.float64)
    want = np.asarray(expected).astype(np.float64)
    finite = np.isfinite(want)
    if not np.array_equal(np.isfinite(got), finite) or not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return float("inf")
    scale = max(np.abs(got[finite]).max(initial=0), np.abs(want[finite]).max(initial=0)) or 1  # or squares overflow
    got = got[finite] / scale
    want = want[finite] / scale
    difference = float(np.linalg.norm(got - want))
    norm = float(np.linalg.norm(want))
    return difference / norm if norm else float("inf") if difference else 0.0
