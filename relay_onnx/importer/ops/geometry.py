"""The attributes that place a sliding window. Convolutions and pools take them as `**placement`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.errors import ModelError
from relay_onnx.importer.operands import one_of

Widths: TypeAlias = list[tuple[Dim, Dim]]


class Placement(NamedTuple):
    """In the order in which `ops.conv` and the pools take them."""

    strides: list[int]
    pads: Widths
    dilations: list[int]


def spatial_sizes(x: Value) -> tuple[Dim, ...]:
    if x.rank < 3:
        raise ModelError(f"the input must have a batch, a channel and a spatial axis, but is {x.type}")
    return x.shape[2:]


def per_axis(values: Sequence[int] | None, default: int, count: int, name: str) -> list[int]:
    if values and len(values) != count:
        raise ModelError(f"{name} must have {count} elements, but is {list(values)}")
    return list(values or [default] * count)


def halves(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    """Padding as (before, after). An odd element goes last for SAME_UPPER, and otherwise first."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def is_same(auto_pad: str) -> bool:
    return one_of(auto_pad or "NOTSET", "auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER").startswith("SAME")


def place(
    sizes: Sequence[Dim],
    kernel: Sequence[Dim],
    /,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    **unknown: Any,
) -> Placement:
    """Where a kernel goes over spatial axes of the given sizes."""
    if unknown:
        raise ModelError(f"unknown attribute {min(unknown)!r}")
    rank = len(sizes)
    if len(kernel) != rank:
        raise ModelError(f"the kernel {list(kernel)} must cover the input's {rank} spatial axes")
    for declared, taps in zip(
        per_axis(kernel_shape, 0, rank, "kernel_shape") if kernel_shape else (), kernel, strict=False
    ):
        ops.require_equal(declared, taps, "kernel_shape and the size of the weights")
    strides = per_axis(strides, 1, rank, "strides")
    dilations = per_axis(dilations, 1, rank, "dilations")
    if min(strides + dilations) < 1:
        raise ModelError("strides and dilations must be positive")
    if not is_same(auto_pad):
        pads = per_axis(None if auto_pad == "VALID" else pads, 0, 2 * rank, "pads")
        return Placement(strides, list(zip(pads[:rank], pads[rank:], strict=True)), dilations)
    totals = (
        (dims.ceildiv(size, stride) - 1) * stride + ops.window_span(taps, dilation) - size
        for size, taps, stride, dilation in zip(sizes, kernel, strides, dilations, strict=True)
    )
    return Placement(strides, [halves(dims.maximum(total, 0), auto_pad) for total in totals], dilations)


def rounded_up(sizes: Sequence[Dim], kernel: Sequence[int], placement: Placement) -> Placement:
    """`ceil_mode` as more padding at the end: room for one partial window, unless it would start in the padding."""
    pads: Widths = []
    for size, taps, stride, (before, after), dilation in zip(sizes, kernel, *placement, strict=True):
        span = ops.window_span(taps, dilation)
        room = dims.minimum(after + stride - 1, span - 1)
        if isinstance(size, int):
            unused = (before + size + room - span) % stride
            room = dims.maximum(room - unused, dims.minimum(after, room))
        pads.append((before, room))
    return placement._replace(pads=pads)


def per_channel(vector: Value, x: Value, what: str) -> Value:
    """A vector with an element for each channel of x, shaped to broadcast with it."""
    ops.require_equal(vector.size, x.shape[1], f"the length of {what} and the number of channels")
    return vector.reshape(x.shape[1], *[1] * (x.rank - 2))
