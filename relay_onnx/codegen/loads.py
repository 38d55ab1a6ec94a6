"""What computing an element would load, which decides in which order a kernel should visit its elements."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from relay_onnx.codegen.reader import Index, Reader, broadcast_index, flatten, unflatten, viewed
from relay_onnx.codegen.terms import Memory
from relay_onnx.core import Dim, Shape, Value, dims, ops
from relay_onnx.schedule.fusion import VIEWS, is_literal


@dataclass(frozen=True)
class Load:
    value: Value
    index: Index
    memory: Memory | None
    """None unless it always happens, and at `offset`. A position that is computed with also counts as a load."""
    padded: "Load | None" = None
    """The padded value that it is for, if only that keeps it from always happening."""

    @property
    def offset(self) -> Dim:
        return flatten(self.index, self.value.shape)

    def stride(self, position: Dim, others: Sequence[Dim]) -> Dim | None:
        """Along a symbol, if that is the same wherever it and the other symbols are."""
        (symbol,) = dims.symbols(position)
        offset = self.offset
        start = dims.substitute(offset, {symbol: 0})
        stride = dims.substitute(offset, {symbol: 1}) - start
        is_even = offset == start + stride * position and set(dims.symbols(stride)).isdisjoint(dims.symbols(*others))
        return stride if is_even else None


def loads_of(reader: Reader, value: Value, index: Sequence[Dim]) -> list[Load]:
    """It follows `Reader.at`, and writes no code."""
    loads = []
    seen = set()
    pending: list[tuple[Value, Index, Load | bool]] = [(value, tuple(index), True)]
    """Each with whether it is certain to be read, or the one pad on which that depends."""
    while pending:
        visit = value, index, certainty = pending.pop()
        if visit in seen or is_literal(value):
            continue
        seen.add(visit)
        node = value.node
        is_reshaped = value not in reader.memory and node and node.op is ops.RESHAPE
        stored = node.inputs[0] if node and is_reshaped else value
        if stored in reader.memory or not (node and node.inputs):
            padded = certainty if isinstance(certainty, Load) and stored in reader.memory else None
            loads.append(Load(value, index, reader.memory.get(stored) if certainty is True else None, padded))
        elif node.op.is_elementwise:
            pending += [(x, broadcast_index(index, x.shape), certainty) for x in node.inputs]
        elif node.op.name in VIEWS or node.op is ops.REPEAT:
            pending.append((node.inputs[0], viewed(node, index), certainty))
        elif node.op is ops.TAKE:
            x, indices = node.inputs
            axis = node.params["axis"]
            after = axis + indices.rank
            pending.append((x, (*index[:axis], dims.Symbol("picked").dim, *index[after:]), False))
            pending.append((indices, index[axis:after], False))
        else:
            widths = node.params["widths"]
            for axis in (axis for axis, width in enumerate(widths) if width != (0, 0)):
                loads.append(Load(value, ops.replaced((0,) * value.rank, axis, index[axis]), None))
            source = tuple(position - before for position, (before, _) in zip(index, widths, strict=True))
            pending.append((node.inputs[0], source, certainty is True and Load(value, index, None)))
    return loads


class MergedAxes:
    """A value's axes, with neighbours taken as one wherever each load runs on from one to the next."""

    def __init__(self, reader: Reader, value: Value, apart: int | None = None) -> None:
        """The axis `apart` is not merged with any before it."""
        sizes = value.shape
        index = [0 if size == 1 else dims.Symbol("axis", size).dim for size in sizes]
        long_axes = [axis for axis, size in enumerate(sizes) if size != 1]
        self.loads = loads_of(reader, value, index)
        strides = {axis: [load.stride(index[axis], index) for load in self.loads] for axis in long_axes}
        starts = [0]
        for outer, inner in itertools.pairwise(long_axes):
            pairs = zip(strides[outer], strides[inner], strict=True)
            is_apart = apart is not None and outer < apart <= inner
            if is_apart or not all(fine is not None and coarse == fine * sizes[inner] for coarse, fine in pairs):
                starts.append(inner)
        self.groups = [range(start, stop) for start, stop in itertools.pairwise([*starts, len(sizes)])]
        self._sizes = [sizes[group.start : group.stop] for group in self.groups]
        self.shape: Shape = tuple(map(dims.product, self._sizes))
        innermost = (max(set(group) & set(long_axes), default=None) for group in self.groups)
        self.strides = [[] if axis is None else strides[axis] for axis in innermost]
        """For each merged axis, that of each load."""

    def split(self, position: Sequence[Dim]) -> Index:
        """The value's own index."""
        return tuple(at for flat, sizes in zip(position, self._sizes, strict=True) for at in unflatten(flat, sizes))
