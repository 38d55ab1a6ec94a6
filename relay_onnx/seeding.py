"""Seeded inputs, for when there are no real ones."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from relay_onnx.elements import Array, extremes, is_float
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

    An integer input may be an index, a mask or a token type, and only 0 and 1 are valid as all of those.
    """
    feeds: dict[str, Any] = {}
    for position, port in enumerate(ports):
        dims = (1,) if port.shape == ANY_RANK else port.shape
        shape = [dim if isinstance(dim, int) else (sizes or {}).get(dim, 1) for dim in dims]
        holds_floats = is_float(np.dtype(port.dtype))
        array = random_array(shape, port.dtype if holds_floats else bool, seed + position).astype(port.dtype)
        if not holds_floats and array.size:
            array.flat[0] = 1  # a mask must let something through
        feeds[port.name] = [array] if "sequence" in port.kind else array
    return feeds
