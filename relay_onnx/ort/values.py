"""OrtValue, for the CPU's memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from relay_onnx.elements import Array, name_of
from relay_onnx.ort import errors
from relay_onnx.ort.element_types import as_dtype, number_of, tensor_type
from relay_onnx.runtime import dlpack

_DLPACK_CPU = (1, 0)


def require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise errors.lacking(
            f"values in the memory of the device {device_type!r}",
            "pass arrays to `run`, which copies them (in optimum, use_io_binding=False)",
        )


class OrtValue:
    """An array, a list for a sequence, or None for an empty optional. It shares the array's memory."""

    def __init__(self, content: Any) -> None:
        self._content = content

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        require_cpu(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """The array's bits are read as that type."""
        return cls(np.asarray(data, order="C").view(as_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        require_cpu(device_type)
        return cls(np.zeros(tuple(shape), as_dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        require_cpu("cpu" if data.__dlpack_device__()[0] == _DLPACK_CPU[0] else "gpu")
        return cls.ortvalue_from_numpy(dlpack.read(data))

    def numpy(self) -> Array:
        if not isinstance(self._content, np.ndarray):
            raise RuntimeError("this OrtValue holds no tensor")
        return self._content

    def update_inplace(self, data: Array | OrtValue) -> None:
        array = self.numpy()
        given = np.asarray(data)
        if given.size != array.size or given.dtype != array.dtype:
            raise RuntimeError(f"the OrtValue is {described(array)}, and cannot take {described(given)}")
        array[...] = given.reshape(array.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        if self.is_tensor_sequence() and self._content:
            return f"seq({OrtValue(self._content[0]).data_type()})"
        return tensor_type(name_of(self.numpy().dtype))

    def element_type(self) -> int:
        return number_of(self.numpy().dtype)

    def data_ptr(self) -> int:
        return int(self.numpy().ctypes.data)

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list) and all(isinstance(item, np.ndarray) for item in self._content)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.numpy().astype(dtype or self.numpy().dtype, copy=bool(copy))

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


def content_of(value: Any) -> Any:
    """What an OrtValue holds. Anything else is itself."""
    return value._content if isinstance(value, OrtValue) else value


def described(array: Array) -> str:
    return f"{name_of(array.dtype)}{list(array.shape)}"
