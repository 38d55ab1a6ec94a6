"""ONNX's tensors and element types as NumPy's."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir

from relay_onnx.core import dtypes
from relay_onnx.core.dtypes import Array, DType
from relay_onnx.errors import Error, ModelError, UnsupportedError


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


def read_tensor(tensor: onnx.TensorProto, folder: Path | None) -> Array:
    """External data is mapped from `folder`, not copied. Strings become an object array of str."""
    dtype = dtype_of(tensor.data_type)
    try:
        if dtype == dtypes.STRING:
            return np.array([item.decode() for item in tensor.string_data], object).reshape(tuple(tensor.dims))
        if min(tensor.dims, default=0) < 0:
            raise ValueError("it has a negative dim")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            _check_external(tensor, folder)
        return np.asarray(onnx_ir.serde.deserialize_tensor(tensor, folder or "").numpy())
    except Error:
        raise
    except Exception as error:  # a corrupt tensor fails in many ways, from NumPy, mmap or onnx_ir
        raise ModelError(f"cannot read the tensor {tensor.name!r}: {error.__cause__ or error}") from error


def _check_external(tensor: onnx.TensorProto, folder: Path | None) -> None:
    location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
    what = f"the tensor {tensor.name!r} is stored in the file {location!r}"
    if folder is None:
        raise ModelError(f"{what}; pass the model's path, so that the file can be found")
    if Path(location).is_absolute() or ".." in Path(location).parts:
        raise ModelError(f"{what}, which is outside the model's folder")
    if not (folder / location).is_file():
        raise ModelError(f"{what}, which is missing from {folder}")


def read_sparse(sparse: onnx.SparseTensorProto, folder: Path | None) -> Array:
    values, indices = read_tensor(sparse.values, folder), read_tensor(sparse.indices, folder)
    try:
        dense = np.full(tuple(sparse.dims), "" if values.dtype == dtypes.STRING else 0, values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    except (IndexError, MemoryError, TypeError, ValueError) as error:
        raise ModelError(f"cannot read the sparse tensor {sparse.values.name!r}: {error}") from error
    return dense
