"""Strings, lists, dicts and None, to and from the tensors that carry them. `Port.tensors` gives the layout."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from relay_onnx import strings
from relay_onnx.elements import STRING, Array, dtype_named, name_of
from relay_onnx.errors import InputError
from relay_onnx.signature import ANY_RANK, NO_DIM, Port


def pack(port: Port, value: Any) -> list[Any]:
    """One array for each of `port.tensors`. What is given for a tensor of numbers passes through unchecked."""
    pairs = zip(port.parts, _parts(port, value), strict=True)
    return [x for part, given in pairs for x in ([given] if part.is_plain else _checked_strings(part, given))]


def pack_strings(array: Array, name: str) -> tuple[Array, Array]:
    try:
        if array.size == 1 and type(item := array.item()) is str:  # a server's usual row, in half the time
            return np.zeros(array.shape, np.int64), np.frombuffer(f"{item}\0".encode(), np.uint8)
        offsets, data = strings.encode(array.ravel().tolist())
    except UnicodeEncodeError as error:
        raise InputError(f"the input {name!r} is not valid UTF-8: it holds {error.object[error.start]!r}") from None
    return offsets.reshape(array.shape), data


def _checked_strings(port: Port, value: Any) -> tuple[Array, Array]:
    array = np.array(value, STRING) if isinstance(value, list | tuple | str | bytes) else np.asarray(value)
    if name_of(array.dtype) != "string" or value is None:
        given = array.dtype.name if hasattr(value, "dtype") else type(value).__name__
        raise InputError(f"the input {port.name!r} must be strings, but is {given}")
    if array.size and isinstance(array.flat[0], list | tuple | np.ndarray):
        raise InputError(f"the rows of the input {port.name!r} differ in length")
    if not _fits(array, port):
        wanted = ", ".join(map(str, port.shape))
        raise InputError(f"the input {port.name!r} must have the shape [{wanted}], but has {list(array.shape)}")
    return pack_strings(array, port.name)


def _parts(port: Port, value: Any) -> list[Any]:
    if port.kind == "tensor":
        return [value]
    if port.kind == "map":
        if not isinstance(value, Mapping):
            raise InputError(f"the input {port.name!r} is a map: pass a dict, not {type(value).__name__}")
        return [list(value), list(value.values())]
    if port.kind == "sequence":
        return _pack_sequence(port, value)
    items = [] if value is None else [value] if port.kind == "optional" else value
    return [np.array(value is not None), *_pack_sequence(port, items)]


def unpack(ports: Sequence[Port], tensors: Iterable[Array]) -> list[Any]:
    """For each port an array, a dict, a list of either, or None, from the tensors of all the ports in order."""
    remaining = iter(tensors)
    return [_unpack(port, remaining) for port in ports]


def as_tables(value: Any) -> tuple[Array, Array] | None:
    """The sorted keys and the values of a dict, or of a list of dicts that have the same keys."""
    maps = value if isinstance(value, list) else [value]
    if not maps or not isinstance(maps[0], dict):
        return None
    keys = sorted(maps[0])
    values = np.array([[entries[key] for key in keys] for entries in maps])
    return np.array(keys), values if isinstance(value, list) else values[0]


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
    return [np.concatenate([np.empty(0, dtype_named(port.dtype)), *(array.ravel() for array in arrays)]), table]


def _element(port: Port, item: Any) -> Array:
    wanted = f"the input {port.name!r} takes arrays of {port.dtype}[{', '.join(map(str, port.shape))}]"
    if not isinstance(item, np.ndarray | np.generic):
        raise InputError(f"{wanted}, not {type(item).__name__}")
    array = np.asarray(item)
    if not (port.shape == ANY_RANK or _fits(array, port)) or name_of(array.dtype) != port.dtype:
        raise InputError(f"{wanted}, not {name_of(array.dtype)}{list(array.shape)}")
    return array


def _fits(array: Array, port: Port) -> bool:
    pairs = zip(port.shape, array.shape, strict=False)
    return array.ndim == len(port.shape) and all(isinstance(dim, str) or dim == size for dim, size in pairs)


def _take(dtype: str, tensors: Iterator[Array]) -> Array:
    return strings.decode(next(tensors), next(tensors)) if dtype == "string" else next(tensors)


def _as_dicts(keys: list[Any], rows: Array) -> list[dict[Any, Any]]:
    """Many rows are filled in column by column, which takes a third of the time."""
    if len(rows) <= len(keys):
        return list(map(dict, map(zip, repeat(keys), rows.tolist())))
    maps = list(map(dict.copy, repeat(dict.fromkeys(keys), len(rows))))
    for key, column in zip(keys, rows.T.tolist(), strict=True):
        for entries, value in zip(maps, column, strict=True):
            entries[key] = value
    return maps


def _unpack(port: Port, tensors: Iterator[Array]) -> Any:
    if port.kind == "tensor":
        return _take(port.dtype, tensors)
    if port.key_dtype:
        first = next(tensors)
        keys = strings.decode_items(first, next(tensors)) if port.key_dtype == "string" else first.tolist()
        values = _take(port.dtype, tensors)
        return _as_dicts(keys, values[None])[0] if port.kind == "map" else _as_dicts(keys, values)
    is_present = port.kind == "sequence" or bool(next(tensors))
    data = _take(port.dtype, tensors)
    table = next(tensors)
    if not is_present:
        return None
    items = []
    start = 0
    for size, *shape in table.tolist():
        items.append(data[start : start + size].reshape([dim for dim in shape if dim != NO_DIM]))
        start += size
    return items[0] if port.kind == "optional" else items
