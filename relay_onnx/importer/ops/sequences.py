"""Sequences and optionals."""

import itertools

import onnx

from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.core.dtypes import INT64
from relay_onnx.errors import ModelError
from relay_onnx.importer import flow
from relay_onnx.importer.containers import Item, Maybe, declared_type, refuse_maps, unwrapped
from relay_onnx.importer.registry import converter
from relay_onnx.importer.sequences import Listed, Packed, TensorSequence, extended
from relay_onnx.importer.tensors import dtype_of
from relay_onnx.importer.walk import Subgraph

MAX_LISTED = 64
"""The most pieces that a split makes a tensor each of. More are packed, so that the graph stays small."""


def _sequence(item: Item) -> TensorSequence:
    refuse_maps(item)
    content = unwrapped(item)
    if isinstance(content, Value):
        raise ModelError(f"it takes a sequence, not the tensor {content.type}")
    return content


@converter("SequenceEmpty")
def sequence_empty(*, dtype: int = onnx.TensorProto.FLOAT) -> Listed:
    return Listed((), dtype_of(dtype))


@converter("SequenceConstruct", widen=False)
def sequence_construct(*tensors: Value) -> Listed:
    return Listed.of(tensors)


@converter("SequenceLength")
def sequence_length(sequence: Item) -> Value:
    return ops.constant(_sequence(sequence).length)


@converter("SequenceAt", widen=False)
def sequence_at(sequence: Item, position: Value) -> Value:
    return _sequence(sequence).at(position)


@converter("SequenceInsert", widen=False)
def sequence_insert(sequence: Item, tensor: Value, position: Value | None = None) -> TensorSequence:
    if position is None:
        return extended(_sequence(sequence), Listed.of([tensor]))
    return _sequence(sequence).inserted(position, tensor)


@converter("SequenceErase", widen=False)
def sequence_erase(sequence: Item, position: Value | None = None) -> TensorSequence:
    return _sequence(sequence).erased(ops.constant(-1) if position is None else position)


@converter("ConcatFromSequence", widen=False)
def concat_from_sequence(sequence: Item, *, axis: int, new_axis: int) -> Value:
    return _sequence(sequence).concatenated(axis, bool(new_axis))


@converter("SplitToSequence", widen=False)
def split_to_sequence(x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> TensorSequence:
    axis = ops.axis_of(axis, x.rank)
    if split is None and not keepdims:
        if not _is_few(x.shape[axis]):
            return Packed.unstacked(ops.moveaxis(x, axis, 0))
        return Listed.of([ops.squeeze(piece, axis) for piece in _pieces(x, axis, ops.full([x.shape[axis]], 1, INT64))])
    if split is not None and split.rank > 0:
        ops.check(split >= 0, "the sizes in `split` must not be negative")
        sizes = split.astype(INT64).reshape(split.size)
        ops.check(ops.equal(ops.reduce("sum", sizes), x.shape[axis]), "the sizes in `split` must add up to the axis")
    else:
        chunk = 1 if split is None else ops.as_size(split, "`split`")
        ops.require(dims.less(0, chunk), "a scalar `split` must be positive")
        count = dims.ceildiv(x.shape[axis], dims.maximum(chunk, 1))
        if count * chunk == x.shape[axis] and not _is_few(count):
            chunks = x.reshape(*x.shape[:axis], count, chunk, *x.shape[axis + 1 :])
            return Packed.unstacked(ops.moveaxis(chunks, axis, 0))
        sizes = ops.minimum(x.shape[axis] - ops.iota(count) * chunk, chunk)
    if sizes.is_known and _is_few(sizes.size):
        return Listed.of(_pieces(x, axis, sizes))
    return Packed.split(x, axis, sizes)


def _is_few(count: Dim) -> bool:
    return isinstance(count, int) and 0 < count <= MAX_LISTED


def _pieces(x: Value, axis: int, sizes: Value) -> list[Value]:
    ends = itertools.accumulate(map(ops.as_size, ops.entries(sizes)))
    return [ops.slice_axis(x, axis, start, end) for start, end in itertools.pairwise([0, *ends])]


@converter("SequenceMap", widen=False)
def sequence_map(first: Item, *others: Item, body: Subgraph) -> list[Item]:
    inputs = [_sequence(first), *map(unwrapped, others)]
    sequences = [item for item in inputs if not isinstance(item, Value)]
    length = ops.common_dim(sequence.length for sequence in sequences)
    for sequence in sequences:
        ops.require_equal(sequence.length, length, "the lengths of the sequences")
    declared = [info.type.tensor_type.elem_type or onnx.TensorProto.FLOAT for info in body.proto.output]
    results: list[Item] = [Listed((), dtype_of(code)) for code in declared]

    def append(index: Value, *so_far: Item) -> list[Item]:
        mapped = body(*(item if isinstance(item, Value) else item.at(index) for item in inputs))
        return [extended(_sequence(before), Listed.of([x])) for before, x in zip(so_far, mapped, strict=True)]

    if isinstance(length, int) and any(isinstance(sequence, Listed) for sequence in sequences):
        for position in range(length):  # the elements are separate tensors already, each with its own shape
            results = append(ops.constant(position), *results)
        return results
    count = ops.constant(length)

    def step(index: Value, *so_far: Item) -> tuple[bool, list[Item], list[Value]]:
        return True, append(ops.index_below(index, count), *so_far), []

    return flow.loop(count, results, step, lists=range(len(results)))[0]


@converter("Optional", widen=False)
def optional(item: Item | None = None, *, type: onnx.TypeProto | None = None) -> Maybe:
    if item is not None:
        return Maybe.of(item)
    if type is None:
        raise ModelError("it needs an input or the attribute 'type'")
    kind, tensor = declared_type(type, "the attribute 'type'")
    return Maybe.nothing(dtype_of(tensor.elem_type), kind.endswith("sequence"))


@converter("OptionalHasElement", widen=False)
def optional_has_element(item: Item | None = None) -> Value:
    return item.present if isinstance(item, Maybe) else ops.constant(item is not None)


@converter("OptionalGetElement", widen=False)
def optional_get_element(item: Item) -> Item:
    return unwrapped(item)
