"""Python's strings, to and from the two tensors that carry them. `Port.tensors` gives the layout."""

from itertools import pairwise
from typing import Any

import numpy as np

from relay_onnx.elements import Array


def encode(items: list[Any]) -> tuple[Array, Array]:
    """The flat offsets and the bytes. An item that is neither str nor bytes is what `str` makes of it."""
    try:
        framed = np.frombuffer("\0".join(["", *items, ""]).encode(), np.uint8)
    except TypeError:
        return _encode_each(items)
    offsets = np.logical_not(framed).nonzero()[0]
    return (offsets[:-1], framed[1:]) if len(offsets) == len(items) + 1 else _encode_each(items)


def _encode_each(items: list[Any]) -> tuple[Array, Array]:
    encoded = [item if isinstance(item, bytes) else str(item).encode() for item in items]
    offsets = np.cumsum([0, *(len(item) + 1 for item in encoded)], dtype=np.int64)
    return offsets[:-1], np.frombuffer(b"\0".join([*encoded, b""]), np.uint8)


def decode_items(offsets: Array, data: Array) -> list[str]:
    whole = data.tobytes()
    items = whole.decode().split("\0")
    del items[-1]
    if len(items) == offsets.size:  # or some hold a NUL of their own
        return items
    return [whole[start : end - 1].decode() for start, end in pairwise([*offsets.ravel().tolist(), len(whole)])]


def decode(offsets: Array, data: Array) -> Array:
    """An object array of str, in the shape of the offsets."""
    texts = np.fromiter(decode_items(offsets, data), object, offsets.size)
    return texts if offsets.ndim == 1 else texts.reshape(offsets.shape)


def as_text(array: Array) -> Array:
    """With each item as the str that a model sees. Raises UnicodeError."""
    offsets, data = encode(array.ravel().tolist())
    return decode(offsets.reshape(array.shape), data)
