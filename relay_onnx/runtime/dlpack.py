"""Reading another library's CPU tensor, also of the float types that NumPy's own DLPack reader refuses."""

import ctypes
from typing import Any

import numpy as np

from relay_onnx.core.dtypes import Array

_UNSIGNED = 1

_NARROW_FLOATS = {
    (4, 16): "bfloat16",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (13, 8): "float8_e5m2fnuz",
    (14, 8): "float8_e8m0fnu",
}
"""By DLPack's type code and bits."""

_TYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
"""Where the element type is, in what each kind of capsule points to."""

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _ElementType(ctypes.Structure):
    _fields_ = (("code", ctypes.c_uint8), ("bits", ctypes.c_uint8))


class _AsBits:
    """Offers a tensor of narrow floats as unsigned integers, and notes what they were."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self.narrow_type: str | None = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        kind = _capsule_name(capsule)
        if kind in _TYPE_OFFSETS:
            element = _ElementType.from_address(capsule_pointer(capsule, kind) + _TYPE_OFFSETS[kind])
            self.narrow_type = _NARROW_FLOATS.get((element.code, element.bits))
            if self.narrow_type:
                element.code = _UNSIGNED  # the capsule is this reader's own, so the tensor keeps its type
        return capsule


def read(tensor: Any) -> Array:
    """An array over the tensor's memory."""
    bits = _AsBits(tensor)
    array = np.from_dlpack(bits)
    return array.view(bits.narrow_type) if bits.narrow_type else array
