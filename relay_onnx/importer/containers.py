"""Optionals and maps, and how any ONNX value is spelled as plain tensors to cross a branch, a loop or a port."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import onnx

from relay_onnx.core import Dim, Value, ops
from relay_onnx.core.dtypes import STRING, DType, name_of
from relay_onnx.errors import UnsupportedError
from relay_onnx.importer.sequences import Element, Listed, Packed, TensorSequence, shared
from relay_onnx.signature import Kind

_KINDS: dict[tuple[bool, bool], Kind] = {
    (False, False): "tensor",
    (False, True): "sequence",
    (True, False): "optional",
    (True, True): "optional_sequence",
}
"""By whether it is an optional, and whether it is or holds a sequence."""


@dataclass(frozen=True)
class Maybe:
    """An optional. An optional tensor is held as a sequence of at most one, so absence needs no placeholder."""

    present: Value
    content: TensorSequence
    is_sequence: bool

    @staticmethod
    def of(item: Item) -> Maybe:
        refuse_maps(item)
        if isinstance(item, Maybe):
            return item
        if isinstance(item, Value):
            return Maybe(ops.constant(True), Listed.of([item]), False)
        return Maybe(ops.constant(True), item, True)

    @staticmethod
    def nothing(dtype: DType, is_sequence: bool) -> Maybe:
        return Maybe(ops.constant(False), Listed((), dtype), is_sequence)


@dataclass(frozen=True)
class Maps:
    """A map, if the values are a vector. If they are a matrix, a sequence of maps that share their keys."""

    keys: Value
    values: Value


Item: TypeAlias = Value | TensorSequence | Maybe
"""Whatever an ONNX name may stand for, except `Maps`, which go straight from a port or to one."""


def refuse_maps(item: Item | Maps) -> None:
    if isinstance(item, Maps):
        raise UnsupportedError("maps are supported only as ports, and for DictVectorizer, CastMap and ZipMap")


def as_numbers(*tensors: Value) -> list[Value]:
    """With the offsets and the bytes in place of each tensor of strings."""
    return [part for x in tensors for part in (ops.to_offsets(x) if x.dtype == STRING else [x])]


def unwrapped(item: Item) -> Value | TensorSequence:
    """What an optional holds, which must be something. Anything else is itself."""
    if not isinstance(item, Maybe):
        return item
    ops.check(item.present, "the optional is empty")
    return item.content if item.is_sequence else item.content.at(ops.constant(0))


def declared_type(proto: onnx.TypeProto, what: str) -> tuple[Kind, onnx.TypeProto.Tensor]:
    """A type's kind, and the type of the tensors within. The values of maps count as one tensor."""
    if (entries := declared_map(proto)) is not None:
        kind: Kind = "map" if proto.HasField("map_type") else "map_sequence"
        shape = [None] if kind == "map" else [None, None]
        return kind, onnx.helper.make_tensor_type_proto(entries.value_type.tensor_type.elem_type, shape).tensor_type
    is_optional = proto.HasField("optional_type")
    proto = proto.optional_type.elem_type if is_optional else proto
    is_sequence = proto.HasField("sequence_type")
    proto = proto.sequence_type.elem_type if is_sequence else proto
    if (found := proto.WhichOneof("value")) not in ("tensor_type", None):
        verb = "holds" if is_optional or is_sequence else "is"
        raise UnsupportedError(
            f"{what} {verb} a {found.removesuffix('_type').replace('_', ' ')}, which is not supported"
        )
    return _KINDS[is_optional, is_sequence], proto.tensor_type


def declared_map(proto: onnx.TypeProto) -> onnx.TypeProto.Map | None:
    """Of a map of tensors, or of a sequence of such."""
    proto = proto.sequence_type.elem_type if proto.HasField("sequence_type") else proto
    return proto.map_type if proto.map_type.value_type.HasField("tensor_type") else None


@dataclass(frozen=True)
class ItemLayout:
    """A way to spell items as tensors. It fits an item if joining the item's own layout leaves it as it is."""

    is_optional: bool
    is_sequence: bool
    dtype: DType
    ranks: tuple[int, ...] | None
    """Those of the tensors, which then travel one by one. None if they travel packed."""
    element: Element

    @staticmethod
    def of(item: Item, is_outside: Callable[[Dim], bool] = lambda _: True) -> ItemLayout:
        """Only dims that pass `is_outside` have a meaning where the item is going."""
        if isinstance(item, Value):
            return ItemLayout(False, False, item.dtype, (item.rank,), (None,) * item.rank)
        maybe = Maybe.of(item)
        content = maybe.content
        element = maybe.content.element
        ranks = tuple(tensor.rank for tensor in content.items) if isinstance(content, Listed) else None
        if element is not None:
            element = tuple(size if size is not None and is_outside(size) else None for size in element)
        return ItemLayout(isinstance(item, Maybe), maybe.is_sequence, content.dtype, ranks, element)

    @property
    def kind(self) -> Kind:
        return _KINDS[self.is_optional, self.is_sequence]

    def __str__(self) -> str:
        return f"{name_of(self.dtype)} {self.kind.replace('_', ' ')}"

    def joined(self, other: ItemLayout) -> ItemLayout:
        filled = [layout for layout in (self, other) if layout.ranks != ()] or [self]
        return ItemLayout(
            self.is_optional or other.is_optional,
            self.is_sequence,
            filled[0].dtype,
            self.ranks if self.ranks == other.ranks else None,
            shared(*(layout.element for layout in filled)),
        )

    def flatten(self, item: Item) -> list[Value]:
        maybe = Maybe.of(item)
        content = maybe.content
        flag = [maybe.present] if self.is_optional else []
        if isinstance(content, Listed) and self.ranks is not None:
            return as_numbers(*flag, *content.items)
        is_empty = isinstance(content, Listed) and not content.items
        packed = Packed.empty(self.dtype, self.element) if is_empty else content.packed()
        return as_numbers(*flag, packed.data, packed.table)

    def unflatten(self, tensors: Iterator[Value]) -> Item:
        """Take this layout's share of the tensors."""

        def take() -> Value:
            return ops.from_offsets(next(tensors), next(tensors)) if self.dtype == STRING else next(tensors)

        if self.kind == "tensor":
            return take()
        present = next(tensors) if self.is_optional else None
        content: TensorSequence
        if self.ranks is None:
            content = Packed(take(), next(tensors), self.element)
        else:
            content = Listed(tuple(take() for _ in self.ranks), self.dtype)
        return content if present is None else Maybe(present, content, self.is_sequence)
