"""ONNX's tensors and element types as NumPy's."""

import math
from collections.abc import Iterable

import numpy as np
import onnx
import onnx_ir

from relay_onnx.core import dtypes
from relay_onnx.core.dtypes import Array, DType
from relay_onnx.errors import Error, ModelError, UnsupportedError
from relay_onnx.importer.folder import Folder

_LFS_POINTER = b"version https://git-lfs"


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


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def byte_size(tensor: onnx.TensorProto) -> int:
    return (math.prod(tensor.dims) * onnx_ir.DataType(tensor.data_type).bitwidth + 7) // 8


def read_tensor(tensor: onnx.TensorProto, folder: Folder | None) -> Array:
    """External data is mapped from `folder`, not copied. Strings become an object array of str."""
    dtype = dtype_of(tensor.data_type)
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("it has a negative dim")
        if dtype == dtypes.STRING:
            return np.array([item.decode() for item in tensor.string_data], object).reshape(tuple(tensor.dims))
        bits = onnx_ir.DataType(tensor.data_type).bitwidth
        size = byte_size(tensor)
        if is_external(tensor):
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


def embed(tensors: Iterable[onnx.TensorProto], folder: Folder | None) -> None:
    """Copy into these tensors whatever external data they have. onnx's own loader refuses links."""
    for tensor in filter(is_external, tensors):
        tensor.CopyFrom(onnx.numpy_helper.from_array(read_tensor(tensor, folder), tensor.name))


def _external_bytes(tensor: onnx.TensorProto, folder: Folder | None, size: int) -> memoryview:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    offset = int(entries.get("offset", 0))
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
    values = read_tensor(sparse.values, folder)
    indices = read_tensor(sparse.indices, folder)
    try:
        dense = np.full(tuple(sparse.dims), "" if values.dtype == dtypes.STRING else 0, values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    except (IndexError, MemoryError, TypeError, ValueError) as error:
        raise ModelError(f"cannot read the sparse tensor {sparse.values.name!r}: {error}") from error
    return dense
