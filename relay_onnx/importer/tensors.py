"""ONNX's tensors and element types as NumPy's."""

import math
import mmap
import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir

from relay_onnx.core import dtypes
from relay_onnx.core.dtypes import Array, DType
from relay_onnx.errors import Error, ModelError, UnsupportedError

_LFS_POINTER = b"version https://git-lfs"

_MAP_FROM_BYTES = 1 << 20
"""Smaller files are read. A mapping keeps a descriptor open, and some exporters write a file for each tensor."""


def dtype_of(code: int | str) -> DType:
    """The dtype for a TensorProto.DataType, given by number or, as in the first opsets, by name."""
    try:
        number = onnx.TensorProto.DataType.Value(code.upper()) if isinstance(code, str) else code
        dtype: DType = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(number))
    except (KeyError, ValueError):
        raise ModelError(f"{code!r} is not an ONNX element type") from None
    if dtype.kind == "c":
        raise UnsupportedError("complex numbers are not supported")
    return dtype


def code_of(dtype: DType) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))


class Folder:
    """The folder of a model's file, where its external data is."""

    def __init__(self, model: Path) -> None:
        self._path = model.absolute().parent
        # A download cache such as Hugging Face's links the model and its data to files in one other folder.
        self._allowed = {self._path.resolve(), model.resolve().parent}
        self._contents: dict[Path, memoryview] = {}

    def __str__(self) -> str:
        return str(self._path)

    def read(self, location: str, what: str) -> memoryview:
        path = Path(os.path.realpath(self._path / location))
        if os.path.isabs(location) or not any(map(path.is_relative_to, self._allowed)):
            raise ModelError(f"{what}, which is outside the model's folder")
        if not path.is_file():
            raise ModelError(f"{what}, which is missing from {self._path}")
        if path not in self._contents:
            with path.open("rb") as file:
                is_large = path.stat().st_size >= _MAP_FROM_BYTES
                contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_large else file.read()
            self._contents[path] = memoryview(contents)
        return self._contents[path]


def read_tensor(tensor: onnx.TensorProto, folder: Folder | None) -> Array:
    """External data is mapped from `folder`, not copied. Strings become an object array of str."""
    dtype = dtype_of(tensor.data_type)
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("it has a negative dim")
        if dtype == dtypes.STRING:
            return np.array([item.decode() for item in tensor.string_data], object).reshape(tuple(tensor.dims))
        bits = onnx_ir.DataType(tensor.data_type).bitwidth
        size = (math.prod(tensor.dims) * bits + 7) // 8
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = _external_bytes(tensor, folder, size)
            if bits >= 8:
                return np.frombuffer(data, dtype).reshape(tuple(tensor.dims))
            tensor = onnx.TensorProto(
                name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=bytes(data)
            )
        if bits < 8 and (stored := len(tensor.raw_data) or len(tensor.int32_data)) < size:  # unpacking would pad it
            raise ValueError(f"it has {stored} bytes, and its shape needs {size}")
        return np.asarray(onnx_ir.serde.deserialize_tensor(tensor).numpy())
    except Error:
        raise
    except Exception as error:  # a corrupt tensor fails in many ways, from NumPy, mmap or onnx_ir
        raise ModelError(f"cannot read the tensor {tensor.name!r}: {error.__cause__ or error}") from error


def _external_bytes(tensor: onnx.TensorProto, folder: Folder | None, size: int) -> memoryview:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), int(entries.get("offset", 0))
    what = f"the tensor {tensor.name!r} is stored in the file {location!r}"
    if folder is None:
        raise ModelError(f"{what}; pass the model's path, so that the file can be found")
    if offset < 0 or int(entries.get("length", 0)) not in (0, size):
        raise ModelError(f"{what}, with an offset or a length that does not fit its {size} bytes")
    contents = folder.read(location, what)
    if contents[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise ModelError(f"{what}, which is a Git LFS pointer; fetch the data with `git lfs pull`")
    if offset + size > len(contents):
        raise ModelError(f"{what}, which is too short: it has {len(contents)} bytes, and needs {offset + size}")
    return contents[offset : offset + size]


def read_sparse(sparse: onnx.SparseTensorProto, folder: Folder | None) -> Array:
    values, indices = read_tensor(sparse.values, folder), read_tensor(sparse.indices, folder)
    try:
        dense = np.full(tuple(sparse.dims), "" if values.dtype == dtypes.STRING else 0, values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    except (IndexError, MemoryError, TypeError, ValueError) as error:
        raise ModelError(f"cannot read the sparse tensor {sparse.values.name!r}: {error}") from error
    return dense
