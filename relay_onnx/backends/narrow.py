"""Weights that a narrower float holds exactly are stored in it, which halves what is read and changes no result."""

import numpy as np

from relay_onnx.codegen.terms import Term
from relay_onnx.codegen.weights import sample
from relay_onnx.core import Value, ops
from relay_onnx.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT16, UINT32, Array

_LEAST_NARROWED = 1 << 12


def at_own_width(weights: Value, may_be_float16: bool) -> Value:
    """As float16, or as the uint16 bits of bfloat16, if they were that before they were widened."""
    wide = weights.const
    if wide is None or wide.dtype != FLOAT32 or wide.size < _LEAST_NARROWED:
        return weights
    for narrowed in [_as_float16] * may_be_float16 + [_as_bfloat16]:
        if narrowed(sample(wide)) is not None and (narrow := narrowed(wide)) is not None:
            return ops.constant(narrow)
    return weights


def _as_float16(wide: Array) -> Array | None:
    with np.errstate(over="ignore"):
        narrow = wide.astype(FLOAT16)
    return narrow if np.array_equal(narrow, wide) else None


def _as_bfloat16(wide: Array) -> Array | None:
    """A view of the upper halves, which is not copied until the library's weights are."""
    halves = wide[..., None].view(UINT16)
    return None if halves[..., 0].any() else halves[..., 1]


def at_full_width(stored: Term) -> Term:
    """What `at_own_width` was given."""
    if stored.dtype == UINT16:
        return (stored.astype(UINT32) << 16).view(FLOAT32)
    return stored.astype(FLOAT32) if stored.dtype == FLOAT16 else stored


def widened_array(stored: Array) -> Array:
    """The same in NumPy."""
    halves = stored.view(BFLOAT16) if stored.dtype == UINT16 else stored
    return halves.astype(FLOAT32) if halves.dtype in (FLOAT16, BFLOAT16) else stored
