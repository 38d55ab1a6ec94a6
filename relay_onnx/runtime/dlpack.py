"""DLPack, through NumPy. What NumPy refuses, a GPU or a narrow float, is disguised in the capsule on the way."""

import ctypes
from typing import Any

import numpy as np

from relay_onnx.elements import Array, DType, dtype_named

CPU = (1, 0)
"""The kind of a device, and its number."""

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

_TYPE_CODES = {name: code for (code, _), name in _NARROW_FLOATS.items()}

_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
"""Where the tensor is, in what each kind of capsule points to."""

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DlTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


def _tensor_in(capsule: Any) -> _DlTensor:
    """A capsule belongs to its reader, so changing it leaves the tensor that it came from as it was."""
    kind = _capsule_name(capsule)
    if kind not in _TENSOR_OFFSETS:
        raise BufferError("its capsule has been used, or is not one of DLPack's")
    return _DlTensor.from_address(capsule_pointer(capsule, kind) + _TENSOR_OFFSETS[kind])


class _Disguised:
    """Offers a tensor as one in the CPU's memory, with narrow floats as unsigned integers."""

    def __init__(self, tensor: Any, options: dict[str, Any]) -> None:
        self._tensor = tensor
        self._options = options
        self.narrow_type: str | None = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**self._options or options)
        tensor = _tensor_in(capsule)
        if tensor.bits < 8:
            raise BufferError(f"its elements have {tensor.bits} bits, and such a tensor must come as a NumPy array")
        if self._options:  # only a GPU takes any
            tensor.device[:] = CPU
        self.narrow_type = _NARROW_FLOATS.get((tensor.code, tensor.bits))
        if self.narrow_type:
            tensor.code = _UNSIGNED
        return capsule


def read(tensor: Any, **options: Any) -> Array:
    """An array over the tensor's memory, wherever that is. Any options are for its `__dlpack__`."""
    disguised = _Disguised(tensor, options)
    array = np.from_dlpack(disguised)
    return array.view(dtype_named(disguised.narrow_type)) if disguised.narrow_type else array


def capsule_of(bits: Array, dtype: DType, device: tuple[int, int]) -> Any:
    """A capsule of an array that holds the dtype's storage, and whose memory is on that device."""
    capsule = bits.__dlpack__()
    tensor = _tensor_in(capsule)
    tensor.device[:] = device
    tensor.code = _TYPE_CODES.get(dtype.name, tensor.code)
    return capsule
