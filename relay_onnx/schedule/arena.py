"""Values that are never alive together share memory."""

from relay_onnx.core import Dim, Value, dims
from relay_onnx.runtime.header import ALIGNMENT
from relay_onnx.schedule.fusion import estimate


def byte_size(value: Value) -> Dim:
    return value.size * value.dtype.itemsize


def plan_arena(lifetimes: dict[Value, tuple[int, int]]) -> tuple[dict[Value, Dim], Dim]:
    """Offsets for values that live from one step to another, given in order of birth, and the total size.

    A value takes over the free slot that is nearest to it in size.
    """
    slots: list[list[Value]] = []
    for value, (birth, _) in lifetimes.items():
        wanted = estimate(byte_size(value))

        def misfit(slot: list[Value], wanted: int = wanted) -> tuple[bool, int]:
            size = max(estimate(byte_size(other)) for other in slot[-8:])
            return size < wanted, abs(size - wanted)

        free = [slot for slot in slots if lifetimes[slot[-1]][1] < birth]
        if not free:
            slots.append([])
        (min(free, key=misfit) if free else slots[-1]).append(value)
    offsets: dict[Value, Dim] = {}
    total: Dim = 0
    for slot in slots:
        offsets |= dict.fromkeys(slot, total)
        total += dims.ceildiv(dims.maximum(*{byte_size(value) for value in slot}), ALIGNMENT) * ALIGNMENT
    return offsets, total
