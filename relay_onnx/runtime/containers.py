"""Lists and None, to and from the tensors that carry sequences and optionals. `Port.tensors` gives the layout."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from relay_onnx.elements import Array
from relay_onnx.errors import InputError
from relay_onnx.signature import ANY_RANK, NO_DIM, Port


def pack(port: Port, value: Any) -> list[Any]:
    """One array for each of `port.tensors`. What is given for a plain tensor passes through unchecked."""
    if port.kind == "tensor":
        return [value]
    if port.kind == "sequence":
        return _pack_sequence(port, value)
    items = [] if value is None else [value] if port.kind == "optional" else value
    return [np.array(value is not None), *_pack_sequence(port, items)]


def unpack(ports: Sequence[Port], tensors: Iterable[Array]) -> list[Any]:
    """For each port an array, a list of arrays or None, from the tensors of all the ports in order."""
    remaining = iter(tensors)
    return [_unpack(port, remaining) for port in ports]


def squeeze(tensors: Iterable[Any], squeezed: Sequence[tuple[int, int]]) -> Iterator[Any]:
    """The main function's results without those axes of `Signature.squeezed` that are 1."""
    for position, x in enumerate(tensors):
        shape = [size for axis, size in enumerate(x.shape) if size != 1 or (position, axis) not in squeezed]
        yield x if len(shape) == x.ndim else x.reshape(shape)


def _pack_sequence(port: Port, items: Any) -> list[Array]:
    if not isinstance(items, list | tuple):
        raise InputError(f"the input {port.name!r} is a sequence: pass a list of arrays, not {type(items).__name__}")
    arrays = [_element(port, item) for item in items]
    rank = max((array.ndim for array in arrays), default=0) if port.shape == ANY_RANK else len(port.shape)
    table = np.full((len(arrays), 1 + rank), NO_DIM, np.int64)
    for row, array in zip(table, arrays, strict=True):
        row[: 1 + array.ndim] = (array.size, *array.shape)
    return [np.concatenate([array.ravel() for array in arrays]) if arrays else np.empty(0, port.dtype), table]


def _element(port: Port, item: Any) -> Array:
    wanted = f"the input {port.name!r} takes arrays of {port.dtype}[{', '.join(map(str, port.shape))}]"
    if not isinstance(item, np.ndarray | np.generic):
        raise InputError(f"{wanted}, not {type(item).__name__}")
    array = np.asarray(item)
    fits = port.shape == ANY_RANK or (
        array.ndim == len(port.shape)
        and all(isinstance(dim, str) or dim == size for dim, size in zip(port.shape, array.shape, strict=True))
    )
    if not fits or array.dtype.name != port.dtype:
        raise InputError(f"{wanted}, not {array.dtype.name}{list(array.shape)}")
    return array


def _unpack(port: Port, tensors: Iterator[Array]) -> Any:
    if port.kind == "tensor":
        return next(tensors)
    is_present = port.kind == "sequence" or bool(next(tensors))
    data = next(tensors)
    table = next(tensors)
    if not is_present:
        return None
    items = []
    start = 0
    for size, *shape in table.tolist():
        items.append(data[start : start + size].reshape([dim for dim in shape if dim != NO_DIM]))
        start += size
    return items[0] if port.kind == "optional" else items
