"""Counted loops that stack a row from each iteration, built on `while`, `allocate` and `write_row`."""

from collections.abc import Callable, Sequence

from relay_onnx.core import dims
from relay_onnx.core.dims import Dim, Shape, Symbol
from relay_onnx.core.dtypes import BOOL, INT64
from relay_onnx.core.graph import Graph, TensorType, Value
from relay_onnx.core.ops.checks import BIND_DIM, as_size, require
from relay_onnx.core.ops.control import (
    allocate,
    as_condition,
    cond,
    existing_so_far,
    repeat,
    trace_body,
    write_row,
)
from relay_onnx.core.ops.elementwise import equal, maximum, where
from relay_onnx.core.ops.random import iterating
from relay_onnx.core.ops.shape import as_value, concat, full, retyped, window
from relay_onnx.core.primitive import as_dims, known, tracing

_FIRST_CAPACITY = 16
"""The rows that a growing buffer starts with."""

_SMALL_BUFFER = 1 << 16
"""A buffer of at most this many elements is allocated whole, even if the loop may stop early."""

LoopStep = Callable[..., tuple[Value | bool, Sequence[Value], Sequence[Value]]]


def loop(
    count: Dim | Value | None, state: Sequence[Value], step: LoopStep, condition: Value | bool = True
) -> tuple[list[Value], list[Value]]:
    """At most `count` times, and while the condition holds, `condition, state, rows = step(index, *state)`.

    Gives the final state, and each of the rows stacked along a new first axis. That takes linear time, and memory
    in proportion to the iterations that ran.
    """
    limit = None if count is None else as_value(count, INT64).reshape().astype(INT64)
    zero = as_value(0, INT64)
    condition = as_condition(as_value(condition, BOOL))
    enters = enters_loop(limit, condition)
    if _is_true(enters) and limit is not None and limit.const == 1:
        _, state, rows = step(zero, *state)
        return list(state), [row[None] for row in rows]
    is_outside = existing_so_far()
    stops_early = False

    def counted(index: Value, *carried: Value) -> tuple[Value, Sequence[Value]]:
        nonlocal stops_early
        with iterating(index):
            proceed, results, rows = step(index, *carried)
        proceed = as_condition(as_value(proceed, BOOL))
        stops_early = not _is_true(proceed)
        return proceed if limit is None else _both(proceed, index + 1 < limit), [index + 1, *results, *rows]

    body = trace_body([zero, *state], counted)
    rows = body.outputs[len(body.inputs) :]
    del body.outputs[len(body.inputs) :]
    if _is_true(~enters):
        return list(state), [no_rows(row, is_outside) for row in rows]
    if not rows:
        return repeat(body, enters, [zero, *state])[1:], []

    shapes = [_outer_shape(row, is_outside) for row in rows]
    length = None if limit is None or stops_early else _iterations(condition, limit)
    buffers = _add_buffers(body, rows, shapes, _capacity(limit, rows) if length is None else length)
    steps, *results = repeat(body, enters, [zero, *state, *buffers])
    length = as_size(steps, "the number of iterations") if length is None else length
    return results[: len(state)], [window(buffer, 0, 0, length) for buffer in results[len(state) :]]


def enters_loop(limit: Value | None, condition: Value | bool) -> Value:
    condition = as_condition(as_value(condition, BOOL))
    return condition if limit is None else _both(condition, limit > 0)


def no_rows(row: Value, is_outside: Callable[[Dim], bool]) -> Value:
    """The stack of such rows after no iterations."""
    return full((0, *_outer_shape(row, is_outside)), 0, row.dtype)


def _outer_shape(row: Value, is_outside: Callable[[Dim], bool]) -> Shape:
    return tuple(size if is_outside(size) else 0 for size in row.shape)


def scan(
    state: Sequence[Value], length: Dim, step: Callable[..., tuple[Sequence[Value], Sequence[Value]]]
) -> tuple[list[Value], list[Value]]:
    """`loop` without a condition: `state, rows = step(index, *state)`, `length` times."""
    return loop(length, state, lambda *inputs: (True, *step(*inputs)))


def index_below(index: Value, count: Value) -> Value:
    """A loop's index as a dim, if its count is one. Slices at the index then have known sizes and need no checks."""
    extent = as_dims(count.reshape())
    if index.is_known or extent is None:
        return index
    below = extent.item()
    if isinstance(below, int) and not 0 < below <= dims.MAX_SIZE:
        return index
    dim = Symbol("index", below).dim
    BIND_DIM.apply([index], {"dim": dim})
    return known(dim, INT64)


def _is_true(condition: Value) -> bool:
    return condition.const is not None and bool(condition.const)


def _both(a: Value, b: Value) -> Value:
    for constant, other in ((a, b), (b, a)):
        if constant.const is not None:
            return other if constant.const else constant
    return a & b


def _iterations(condition: Value, limit: Value) -> Dim:
    return as_size(where(condition, maximum(limit, 0), 0), "the trip count of a loop with scan outputs")


def _capacity(limit: Value | None, rows: Sequence[Value]) -> int | None:
    """The most iterations that there can be, if room for them all costs little."""
    if limit is None or limit.const is None:
        return None
    size = int(limit.const) * sum(row.size for row in rows)
    return int(limit.const) if isinstance(size, int) and 0 < size <= _SMALL_BUFFER else None


def _add_buffers(body: Graph, rows: Sequence[Value], shapes: Sequence[Shape], capacity: Dim | None) -> list[Value]:
    """Extend the body's state by a buffer for each row, and give their initial values.

    A buffer starts empty and grows if the capacity is not known, or if only the body knows its row's shape.
    """
    index = body.inputs[1]
    initial = []
    with tracing(nested=True) as tail:
        for row, shape in zip(rows, shapes, strict=True):
            if capacity is not None and shape == row.shape:
                initial.append(TensorType((capacity, *shape), row.dtype))
                room = buffer = Value(initial[-1])
            else:
                initial.append(TensorType((0, *shape), row.dtype))
                sizes = [a if a == b else Symbol("size").dim for a, b in zip(shape, row.shape, strict=True)]
                buffer = Value(TensorType((Symbol("capacity").dim, *sizes), row.dtype))
                room = _with_room(buffer, index, row.shape, capacity)
            tail.inputs.append(buffer)
            tail.outputs.append(write_row(room, index, retyped(row, room.shape[1:])))
    body.inputs += tail.inputs
    body.nodes += tail.nodes
    body.outputs += tail.outputs
    return [allocate(buffer.shape, buffer.dtype) for buffer in initial]


def require_same_rows(stack: Value, shape: Shape) -> None:
    for earlier, size in zip(stack.shape[1:], shape, strict=True):
        fits = dims.maximum(dims.equal(stack.shape[0], 0), dims.equal(earlier, size))
        require(fits, "a scan output must have the same shape in every iteration")


def _with_room(buffer: Value, index: Value, shape: Shape, capacity: Dim | None) -> Value:
    """The buffer, grown if it is full: to the capacity if there is one, and otherwise to twice its length."""
    length = buffer.shape[0]
    require_same_rows(buffer, shape)

    def grown() -> list[Value]:
        extra = allocate((length + _FIRST_CAPACITY if capacity is None else capacity, *shape), buffer.dtype)
        return [concat([retyped(buffer, (length, *shape)), extra]) if capacity is None else extra]

    return cond(equal(index, length), grown, lambda: [buffer])[0]
