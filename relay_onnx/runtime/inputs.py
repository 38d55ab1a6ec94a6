"""Checking what a caller feeds. Kernels trust their arguments, so nothing wrong may get past here."""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from relay_onnx.elements import STRING, STRING_KINDS, Array, DType, dtype_named, is_emulated, is_float, storage
from relay_onnx.errors import InputError
from relay_onnx.runtime import containers, dlpack
from relay_onnx.runtime.gpu import GpuTensor
from relay_onnx.signature import MAX_SIZE, Port, Signature

_DLPACK_HOST = (1, 3)  # ordinary memory, and that which is pinned for CUDA


class InputChecker:
    """Turns a dict of inputs into the flat arrays that an engine takes."""

    def __init__(self, signature: Signature, *, on_gpu: bool = False) -> None:
        """With `on_gpu`, what is in the GPU's memory passes as a `GpuTensor`."""
        self._ports = ports = signature.inputs
        self._tensors = signature.input_tensors
        self._untied = signature.untied
        self._on_gpu = on_gpu
        dtypes = [dtype_named(port.dtype) for port in ports]
        self._are_arrays = all(port.kind == "tensor" for port in ports) and not any(map(is_emulated, dtypes))
        self._dtypes = [None if dtype is STRING else dtype for dtype in dtypes]
        self._accepted: list[tuple[str, DType | None, tuple[int, ...]]] | None = None
        """Strings have no one dtype."""

    def __call__(self, inputs: Mapping[str, Any]) -> list[Array]:
        """Arrays like those of the last call, which is the usual case, need no second look."""
        accepted = self._accepted
        if accepted is None or type(inputs) is not dict or len(inputs) != len(accepted):
            return self._check(inputs)
        arrays: list[Array] = []
        for name, dtype, shape in accepted:
            array = inputs.get(name)
            if type(array) is not np.ndarray or array.shape != shape:
                return self._check(inputs)
            if array.dtype is dtype or (dtype is not None and array.dtype == dtype):  # unpickling copies a dtype
                arrays.append(array)
            elif dtype is None and array.dtype.kind in STRING_KINDS:
                arrays += containers.pack_strings(array, name)
            else:
                return self._check(inputs)
        return arrays

    def _check(self, inputs: Mapping[str, Any]) -> list[Array]:
        _check_names(inputs, self._ports)
        values = [value for port in self._ports for value in containers.pack(port, inputs.get(port.name))]
        arrays = [_as_array(value, port, self._on_gpu) for value, port in zip(values, self._tensors, strict=True)]
        check_shapes(arrays, self._tensors, self._untied)
        if self._are_arrays:
            places = accumulate((len(port.tensors) for port in self._ports), initial=0)
            shapes = (arrays[place].shape for place in places)
            self._accepted = list(zip((port.name for port in self._ports), self._dtypes, shapes, strict=False))
            return arrays
        return [array.view(storage(array.dtype)) for array in arrays]


def checked_array(value: Any, port: Port) -> Array:
    """One tensor in the host's memory, whose open dims are tied to nothing, in its storage dtype."""
    array: Array = _as_array(value, port, on_gpu=False)
    check_shapes([array], [port], [(0, axis) for axis in range(array.ndim)])
    return array.view(storage(array.dtype))


def _check_names(inputs: Any, ports: Sequence[Port]) -> None:
    names = [port.name for port in ports]
    if type(inputs) is dict and inputs.keys() == set(names):
        return
    known = f"the model's inputs are {', '.join(map(repr, names))}" if names else "the model has no inputs"
    if not isinstance(inputs, Mapping):
        raise InputError(f"pass the inputs as a dict keyed by name, not as {type(inputs).__name__}; {known}")
    for name in inputs:
        if name not in names:
            import difflib

            close = difflib.get_close_matches(str(name), [other for other in names if other not in inputs], 1)
            hint = f" (did you mean {close[0]!r}?)" if close else ""
            raise InputError(f"there is no input named {name!r}{hint}; {known}")
    for port in ports:
        if port.name not in inputs and not port.kind.startswith("optional"):
            raise InputError(f"the input {port.name!r} is missing; {known}")


def _as_array(value: Any, port: Port, on_gpu: bool) -> Any:
    """Arrays must have the right dtype. Python's numbers have none of their own, so they take the port's."""
    dtype = np.dtype(port.dtype)
    if type(value) is np.ndarray and value.dtype is dtype:
        return value
    if isinstance(value, list | tuple | range | int | float):
        return from_numbers(value, dtype, port.name)
    array = _foreign(value, port.name, on_gpu)
    if array.dtype is not dtype and array.dtype.name != dtype.name:
        raise InputError(
            f"the input {port.name!r} must be {dtype.name}, but is {array.dtype.name}; "
            f"convert it with .astype({dtype.name!r})"
        )
    return array if isinstance(array, GpuTensor) else array.astype(dtype, copy=False)


def _foreign(value: Any, name: str, on_gpu: bool) -> Array | GpuTensor:
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    try:
        if hasattr(value, "__dlpack__"):
            if hasattr(value, "__dlpack_device__") and (device := value.__dlpack_device__())[0] not in _DLPACK_HOST:
                if on_gpu:
                    return GpuTensor.borrowed(value, device, name)
                raise InputError(f"the input {name!r} is not in the CPU's memory; copy it there first")
            return dlpack.read(value)
        array = np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the input {name!r} cannot be read as an array: {error}") from None
    if array.dtype.kind in "OSU":
        raise InputError(f"the input {name!r} must be an array, a list or a number, not {type(value).__name__}")
    return array


def from_numbers(value: Any, dtype: DType, name: str) -> Array:
    try:
        given = np.array(value)
    except ValueError:
        raise InputError(f"the rows of the input {name!r} differ in length") from None
    if given.dtype.kind in "OSUcMm":
        raise InputError(f"the input {name!r} holds something that is not a real number of at most 64 bits")
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
    if not is_float(dtype) and not np.array_equal(array, given):
        raise InputError(f"the input {name!r} has values that {dtype.name} cannot hold")
    return array


def check_shapes(arrays: Sequence[Array], ports: Sequence[Port], untied: Collection[tuple[int, int]]) -> None:
    bound: dict[str, tuple[int, str]] = {}
    for position, (array, port) in enumerate(zip(arrays, ports, strict=True)):
        if array.ndim != len(port.shape) or any(
            isinstance(dim, int) and dim != size for dim, size in zip(port.shape, array.shape, strict=True)
        ):
            wanted = ", ".join(map(str, port.shape))
            raise InputError(f"the input {port.name!r} must have the shape [{wanted}], but has {list(array.shape)}")
        for axis, (dim, size) in enumerate(zip(port.shape, array.shape, strict=True)):
            if isinstance(dim, int):
                continue
            if size > MAX_SIZE:
                raise InputError(f"the dim {dim!r} of the input {port.name!r} is {size}; the limit is {MAX_SIZE}")
            if (position, axis) in untied:
                continue
            first, source = bound.setdefault(dim, (size, port.name))
            if size != first:
                raise InputError(
                    f"the dim {dim!r} is {first} in the input {source!r}, but {size} in the input {port.name!r}"
                )
