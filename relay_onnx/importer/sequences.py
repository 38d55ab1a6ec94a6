"""Sequences, made of tensors: `Listed` while their length is known, and `Packed` otherwise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from relay_onnx.core import Dim, Shape, Value, dims, ops
from relay_onnx.core.dtypes import INT64, DType
from relay_onnx.errors import ModelError, UnsupportedError
from relay_onnx.signature import NO_DIM

Element: TypeAlias = tuple[Dim | None, ...] | None
"""The dims that all elements share, with None for those that may differ. None as a whole if the ranks may."""


def shared(*elements: Element) -> Element:
    ranked = [element for element in elements if element is not None]
    if len(ranked) < len(elements) or len({len(element) for element in ranked}) != 1:
        return None
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*ranked, strict=True))


@dataclass(frozen=True)
class Listed:
    """An empty one takes the dtype of what is first put into it, since exporters often leave it at the default."""

    items: tuple[Value, ...]
    dtype: DType

    @staticmethod
    def of(items: Sequence[Value]) -> Listed:
        if not all(isinstance(item, Value) for item in items) or len({item.dtype for item in items}) != 1:
            raise ModelError("the elements of a sequence must be tensors of one dtype")
        return Listed(tuple(items), items[0].dtype)

    @property
    def length(self) -> int:
        return len(self.items)

    @property
    def element(self) -> Element:
        return shared(*(item.shape for item in self.items))

    def packed(self) -> Packed:
        if not self.items:
            return Packed.empty(self.dtype, None)
        rank = max(item.rank for item in self.items)
        rows = [[item.size, *item.shape, *[NO_DIM] * (rank - item.rank)] for item in self.items]
        table = ops.concat([ops.constant(np.array([row], object), INT64) for row in rows])
        return Packed(ops.concat([item.reshape(item.size) for item in self.items]), table, self.element)

    def at(self, position: Value) -> Value:
        if not self.items:
            raise ModelError("the sequence is empty")
        position = _position(position, self.length)
        return self.packed().at(position) if position.const is None else self.items[int(position.const)]

    def inserted(self, position: Value, item: Value) -> TensorSequence:
        position = _position(position, self.length, past_end=True)
        if position.const is None and self.items:
            return self.packed().inserted(position, item)
        place = 0 if position.const is None else int(position.const)
        return Listed.of([*self.items[:place], item, *self.items[place:]])

    def erased(self, position: Value) -> TensorSequence:
        position = _position(position, self.length)
        if position.const is None:
            return self.packed().erased(position)
        place = int(position.const)
        return Listed(self.items[:place] + self.items[place + 1 :], self.dtype)

    def concatenated(self, axis: int, new_axis: bool) -> Value:
        if not self.items:
            raise ModelError("the sequence is empty")
        return ops.stack(self.items, axis) if new_axis else ops.concat(self.items, axis)


class Packed:
    """The elements' `data` end to end, and a `table` with a row for each: its size, its dims, then NO_DIM."""

    def __init__(self, data: Value, table: Value, element: Element) -> None:
        self.data = data
        self.table = table
        self.element = element
        self.dtype = data.dtype
        self.length = table.shape[0]
        # Built now, so that a loop which reads the sequence does not sum the sizes in every iteration.
        self._starts = ops.bounds_of(table[:, 0])

    @staticmethod
    def empty(dtype: DType, element: Element) -> Packed:
        return Packed(ops.constant(np.empty(0, dtype)), ops.full((0, 1 + len(element or ())), 0, INT64), element)

    @staticmethod
    def unstacked(x: Value) -> Packed:
        """The rows of a tensor."""
        length, *shape = x.shape
        row = ops.constant(np.array([dims.product(shape), *shape], object), INT64)
        return Packed(x.reshape(x.size), ops.broadcast_to(row, (length, x.rank)), tuple(shape))

    @staticmethod
    def split(x: Value, axis: int, sizes: Value) -> Packed:
        """The pieces of a tensor, whose sizes along the axis are not negative and add up to it."""
        outer = dims.product(x.shape[:axis])
        inner = dims.product(x.shape[axis + 1 :])
        columns = [sizes if other == axis else ops.full(sizes.shape, size, INT64) for other, size in enumerate(x.shape)]
        table = ops.stack([sizes * (outer * inner), *columns], 1)
        data = x
        if outer != 1:
            data = x.reshape(outer, x.shape[axis], inner)
            places = _packed_places(sizes, outer, x.shape[axis])
            data = ops.index_update(data.reshape(places.size, inner), [places], data)
        element = tuple(None if other == axis else size for other, size in enumerate(x.shape))
        return Packed(data.reshape(x.size), table, element)

    def packed(self) -> Packed:
        return self

    def at(self, position: Value) -> Value:
        position = _position(position, self.length)
        shape = self._shape(position)
        size = dims.product(shape)
        return ops.take(self.data, self._start(position) + ops.iota(size)).reshape(*shape)

    def inserted(self, position: Value, item: Value) -> Packed:
        position = _position(position, self.length, past_end=True)
        longer = extended(self, Listed.of([item])).packed()
        if position.is_known and ops.entries(position) == [self.length]:
            return longer
        data = _with_last_moved(longer.data, item.size, self._start(position))
        return Packed(data, _with_last_moved(longer.table, 1, position), longer.element)

    def erased(self, position: Value) -> Packed:
        position = _position(position, self.length)
        size = ops.as_size(ops.take(self.table, position)[0])
        return Packed(_without(self.data, self._start(position), size), _without(self.table, position, 1), self.element)

    def concatenated(self, axis: int, new_axis: bool) -> Value:
        ops.require(dims.less(0, self.length), "the sequence is empty")
        element = self._ranked()
        axis = ops.axis_of(axis, len(element) + new_axis)
        is_ragged = not new_axis and element[axis] is None
        shape = self._shape(ops.constant(0))
        for other, size in enumerate(element):
            if size is None and not (is_ragged and other == axis):
                ops.check(ops.equal(self.table[:, 1 + other], shape[other]), f"the elements differ in axis {other}")
        if not is_ragged:
            stacked = ops.moveaxis(self.data.reshape(self.length, *shape), 0, axis)
            return stacked if new_axis else stacked.reshape(*ops.replaced(shape, axis, self.length * shape[axis]))
        sizes = self.table[:, 1 + axis]
        outer = dims.product(shape[:axis])
        inner = dims.product(shape[axis + 1 :])
        total = ops.as_size(ops.reduce("sum", sizes))
        data = self.data.reshape(outer * total, inner)
        if outer != 1:
            data = ops.take(data, _packed_places(sizes, outer, total))
        return data.reshape(*ops.replaced(shape, axis, total))

    def _ranked(self) -> tuple[Dim | None, ...]:
        if self.element is None:
            raise UnsupportedError(
                "the sequence's elements may differ in rank, and ranks must be known when compiling; "
                "if it comes from an input, give the shape of that input's elements with `shape`"
            )
        return self.element

    def _shape(self, position: Value) -> Shape:
        row = ops.take(self.table, position)
        return tuple(ops.as_size(row[1 + axis]) if size is None else size for axis, size in enumerate(self._ranked()))

    def _start(self, position: Value) -> Value:
        if self.element is None or None in self.element:
            return ops.take(self._starts, position)
        return position * dims.product(size for size in self.element if size is not None)


TensorSequence: TypeAlias = Listed | Packed


def extended(first: TensorSequence, second: TensorSequence) -> TensorSequence:
    if isinstance(first, Listed) and not first.items:
        return second
    if first.dtype != second.dtype:
        raise ModelError(f"cannot put {second.dtype.name} tensors into a sequence of {first.dtype.name}")
    if isinstance(first, Listed) and isinstance(second, Listed):
        return Listed(first.items + second.items, first.dtype)
    parts = first.packed(), second.packed()
    width = dims.maximum(*(part.table.shape[1] for part in parts))
    tables = [ops.pad(part.table, [(0, width - part.table.shape[1])], NO_DIM) for part in parts]
    return Packed(ops.concat([part.data for part in parts]), ops.concat(tables), shared(first.element, second.element))


def _position(position: Value, length: Dim, past_end: bool = False) -> Value:
    """A position that may count from the end, checked, as one from the start."""
    position = position.reshape().astype(INT64)
    ops.check((position >= -length) & (position < length + past_end), "the position is outside the sequence")
    return ops.where(position < 0, position + length, position)


def _packed_places(sizes: Value, outer: Dim, total: Dim) -> Value:
    """For each cell of a matrix [outer, total] that is cut into columns of the given sizes: its place when packed."""
    starts = ops.bounds_of(sizes)
    cuts = ops.index_update(ops.full([total + 1], 0, INT64), [starts[1:]], ops.constant(1), "add")
    piece = ops.cumulative("sum", cuts, 0)[:total]
    return ops.take(starts, piece) * (outer - 1) + ops.iota(outer, 0, 2) * ops.take(sizes, piece) + ops.iota(total)


def _with_last_moved(x: Value, count: Dim, start: Value) -> Value:
    """The last `count` rows moved forward to `start`."""
    rows = ops.iota(x.shape[0])
    moved = ops.where(rows < start + count, rows - start + (x.shape[0] - count), rows - count)
    return ops.take(x, ops.where(rows < start, rows, moved))


def _without(x: Value, start: Value, count: Dim) -> Value:
    rows = ops.iota(dims.maximum(x.shape[0] - count, 0))
    return ops.take(x, ops.where(rows < start, rows, rows + count))
