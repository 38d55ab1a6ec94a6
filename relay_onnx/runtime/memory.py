"""NumPy arrays and addresses."""

import math
from collections.abc import Sequence

import numpy as np

from relay_onnx.elements import Array, DType
from relay_onnx.runtime.header import ALIGNMENT

ALWAYS_COPY_BYTES = 1 << 15
"""Up to this size, copying a tensor costs less than handing its memory over."""


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


class _ArrayInterface:
    def __init__(self, address: int, shape: Sequence[int], dtype: DType, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {"data": (address, False), "shape": tuple(shape), "typestr": dtype.str, "version": 3}


def array_at(address: int, shape: Sequence[int], dtype: DType, owner: object = None) -> Array:
    """A writable array over contiguous memory, which keeps the memory's owner alive."""
    return np.asarray(_ArrayInterface(address, shape, dtype, owner))
