"""Feeds as onnxruntime takes them, turned into those that a compiled model takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from relay_onnx.elements import dtype_named, name_of
from relay_onnx.ort import errors
from relay_onnx.ort.declarations import Declarations, DeclaredPort
from relay_onnx.ort.libraries import Feeding
from relay_onnx.ort.values import content_of


def prepared(given: Mapping[str, Any], declarations: Declarations) -> tuple[dict[str, Any], Feeding]:
    """What is wrong is refused here, before anything is compiled for it."""
    if not isinstance(given, Mapping):
        raise TypeError(f"pass the inputs as a dict keyed by name, not as {type(given).__name__}")
    required = [port.name for port in declarations.inputs if not port.type.startswith("optional")]
    if missing := [name for name in required if name not in given]:
        raise ValueError(f"the inputs {missing} are missing; the feed has {list(given)}")
    ports = {port.name: port for port in (*declarations.inputs, *declarations.overridable)}
    feeds = {}
    unranked = []
    for name, value in given.items():
        if (value := content_of(value)) is None:
            if name in required:
                raise errors.InvalidArgument(f"the input {name!r} is None, and is not optional")
            continue
        if name not in ports:
            raise errors.InvalidArgument(f"there is no input named {name!r}; the model's inputs are {list(ports)}")
        if (dtype := ports[name].dtype) is not None:
            value = _tensor(value, dtype, ports[name])
            if value.ndim and ports[name].dims == []:
                unranked.append(name)
        feeds[name] = value
    overridden = tuple(port.name for port in declarations.overridable if port.name in feeds)
    return feeds, Feeding(overridden, tuple(sorted(unranked)))


def _tensor(value: Any, dtype: str, port: DeclaredPort) -> Any:
    """Python's values take the port's type, as NumPy casts them. An array must have it."""
    is_untyped = isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic)
    try:
        array = np.asarray(value, dtype_named(dtype) if is_untyped else None)
    except (OverflowError, TypeError, ValueError) as error:
        raise errors.InvalidArgument(f"the input {port.name!r} cannot be read as {dtype}: {error}") from None
    if name_of(array.dtype) != dtype:
        raise errors.InvalidArgument(f"the input {port.name!r} must be {dtype}, but is {name_of(array.dtype)}")
    if port.dims and not _fits(array.shape, port.dims):
        raise errors.InvalidArgument(
            f"the input {port.name!r} must have the shape {port.dims}, but has {list(array.shape)}"
        )
    return array


def _fits(shape: tuple[int, ...], dims: list[int | str | None]) -> bool:
    pairs = zip(shape, dims, strict=False)
    return len(shape) == len(dims) and all(size == dim for size, dim in pairs if isinstance(dim, int))
