"""Seeded inputs, for when there are no real ones."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from relay_onnx.elements import STRING, Array, dtype_named, extremes, is_float
from relay_onnx.signature import ANY_RANK, Port


def random_array(shape: Sequence[int], dtype: Any = "float32", seed: int = 0) -> Array:
    """Normal floats, integers from -7 to 7, or booleans."""
    rng = np.random.default_rng([seed, *shape])
    dtype = np.dtype(dtype)
    if is_float(dtype):
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    least, greatest = extremes(dtype)
    return np.asarray(rng.integers(max(int(least), -7), min(int(greatest), 7) + 1, shape)).astype(dtype)


def seeded_inputs(ports: Iterable[Port], sizes: Mapping[str, int] | None = None, seed: int = 0) -> dict[str, Any]:
    """A value for each of a model's inputs. An open dim has its size in `sizes`, or else 1.

    An integer input may be an index, a mask or a token type, and only 0 and 1 are valid as all of those. Strings
    spell those two, and the keys of a map count from 0.
    """
    feeds: dict[str, Any] = {}
    for position, port in enumerate(ports):
        dims = (1,) if port.shape == ANY_RANK else port.shape
        shape = [dim if isinstance(dim, int) else (sizes or {}).get(dim, 1) for dim in dims]
        holds_floats = is_float(dtype_named(port.dtype))
        array = random_array(shape, port.dtype if holds_floats else bool, seed + position)
        if not holds_floats and array.size:
            array.flat[0] = 1  # a mask must let something through
        array = _as_dtype(array, port.dtype)
        if port.key_dtype:
            feeds[port.name] = dict(
                zip(_as_dtype(np.arange(array.size), port.key_dtype).tolist(), array.tolist(), strict=True)
            )
        else:
            feeds[port.name] = [array] if "sequence" in port.kind else array
    return feeds


def _as_dtype(array: Array, dtype: str) -> Array:
    return array.astype(int).astype(str).astype(STRING) if dtype == "string" else array.astype(dtype)
