"""The block that holds every constant that a kernel reads, each of them once."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from relay_onnx.core import Value
from relay_onnx.core.dtypes import UINT8, Array
from relay_onnx.runtime.header import ALIGNMENT

_SAMPLES = 64


def sample(array: Array) -> Array:
    """A few elements from all over it, to tell arrays apart without reading them."""
    return np.asarray(array.flat[:: max(array.size // _SAMPLES, 1) | 1])


def have_same_bits(a: Array, b: Array) -> bool:
    """Unlike their values, this tells -0.0 from 0.0, and holds for NaN."""
    if (a.dtype, a.shape) != (b.dtype, b.shape) or sample(a).tobytes() != sample(b).tobytes():
        return False
    bits = f"uint{8 * a.itemsize}"
    return np.array_equal(a.view(bits), b.view(bits))


class WeightBlock:
    def __init__(self) -> None:
        self._offsets: dict[Value, int] = {}
        self._stored: defaultdict[Hashable, list[Value]] = defaultdict(list)
        self.size = 0

    def offset(self, value: Value) -> int:
        if value not in self._offsets:
            array = _elements(value)
            alike = self._stored[array.dtype, array.size, sample(array).tobytes()]
            twins = (other for other in alike if have_same_bits(_elements(other).reshape(array.shape), array))
            twin = next(twins, None)
            if twin is None:
                alike.append(value)
                self._offsets[value] = self.size
                self.size += array.nbytes + -array.nbytes % ALIGNMENT
            else:
                self._offsets[value] = self._offsets[twin]
        return self._offsets[value]

    def block(self) -> Array:
        """This empties each value as it copies it, so that packed weights are never in memory twice."""
        padded = np.zeros(self.size + 2 * ALIGNMENT, UINT8)
        block = padded[-padded.ctypes.data % ALIGNMENT :][: self.size + ALIGNMENT]
        stored = {value for alike in self._stored.values() for value in alike}
        for value, offset in self._offsets.items():
            if value in stored:
                array = _elements(value)
                block[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
            value.const = None
        return block


def _elements(value: Value) -> Array:
    assert value.const is not None
    return value.const
