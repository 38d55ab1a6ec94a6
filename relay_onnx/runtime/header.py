"""The part of a library that describes it, in any kind of binary. native/format.h is the same for C."""

import struct
from collections.abc import Iterator, Sequence
from mmap import mmap
from typing import NamedTuple

from relay_onnx.elements import dtype_named, storage
from relay_onnx.runtime.description import CpuLevel, Description
from relay_onnx.signature import Port

FORMAT = 2
"""Readers ignore keys of the description that they do not know, so only a change that they must notice raises it."""

ALIGNMENT = 64
"""Kernels assume that every tensor starts at a multiple of this many bytes."""

MAGIC = b"\x89relay_onnx lib\n"

_HEADER = struct.Struct("<16s5Q")


class Contents(NamedTuple):
    format: int
    description: bytes
    weights_start: int
    """In the file, if the library holds them."""


def find(image: mmap) -> Contents | None:
    start = image.find(MAGIC)
    if start < 0:
        return None
    _, version, fields_size, description_size, weights_offset, _ = _HEADER.unpack_from(image, start)
    first = start + _HEADER.size + fields_size
    description = image[first : first + description_size] if version == FORMAT else b""
    return Contents(version, description, start + weights_offset)


def encode(description: Description, gpu_kernels: Sequence[str], holds_weights: bool) -> bytes:
    """All that comes before the weights."""
    texts = (str(field).replace("\0", "") + "\0" for field in _fields(description, gpu_kernels))
    fields = "".join(texts).encode(errors="replace")
    described = description.encode()
    size = _HEADER.size + len(fields) + len(described)
    size += -size % ALIGNMENT
    header = _HEADER.pack(MAGIC, FORMAT, len(fields), len(described), size * holds_weights, description.weights.size)
    return (header + fields + described).ljust(size, b"\0")


def _fields(description: Description, gpu_kernels: Sequence[str]) -> Iterator[object]:
    """What C needs of the description, so that it needs no parser."""
    signature = description.signature
    inputs = signature.input_tensors
    outputs = signature.output_tensors
    yield description.weights.file or ""
    yield description.cpu.architecture
    yield " ".join(description.cpu.features)
    yield " ".join(gpu_kernels)
    levels = description.levels or [CpuLevel("only", description.cpu.features)]
    yield "".join(" ".join([level.name, *level.features]) + "," for level in levels)
    state = signature.state_ports
    yield from (len(inputs), len(outputs), sum(len(port.shape) for port in (*inputs, *outputs, *state)), len(state))
    for ports, marked in ((inputs, set(signature.untied)), (outputs, set(signature.squeezed))):
        for position, port in enumerate(ports):
            yield from _port_fields(port, [(position, axis) in marked for axis in range(len(port.shape))])
    for port in state:
        yield from _port_fields(port, [True] * len(port.shape))
    for feedback in signature.state:
        yield from (feedback.axis, len(feedback.initial), *(number for axis in feedback.initial for number in axis))


def _port_fields(port: Port, marks: Sequence[bool]) -> Iterator[object]:
    stored = storage(dtype_named(port.dtype))
    yield from (port.name, port.dtype, stored.name, stored.itemsize, len(port.shape))
    for dim, is_marked in zip(port.shape, marks, strict=True):
        yield from (dim, "") if isinstance(dim, int) else (-1, dim)
        yield int(is_marked)
