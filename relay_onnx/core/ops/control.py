"""Branches and loops."""

from collections.abc import Callable, Sequence

from relay_onnx.core import dims
from relay_onnx.core.dims import Dim, Symbol
from relay_onnx.core.dtypes import BOOL, UINT64, DType
from relay_onnx.core.graph import Graph, TensorType, Value
from relay_onnx.core.ops.checks import check
from relay_onnx.core.ops.shape import as_value, full, replaced
from relay_onnx.core.primitive import Primitive, same_type, tracing
from relay_onnx.errors import ModelError, UnsupportedError

COND = Primitive("cond", lambda _condition, then, otherwise, types: types, is_repeatable=False)
"""Run one of two graphs without inputs, as a boolean scalar says. A new symbol in `types` is bound by its result."""

WHILE = Primitive("while", lambda *_state, body, types: types, is_repeatable=False)
"""Replace the state by the body's outputs for as long as the first of the state, a boolean scalar, is true.

A dim that varies is a new symbol in the body's inputs, bound in each iteration, and another in `types`.
"""

ALLOCATE = Primitive("allocate", lambda shape, dtype: TensorType(shape, dtype), is_repeatable=False)
"""A tensor with arbitrary contents that shares memory with nothing, for `write_row` to fill."""

WRITE_ROW = Primitive("write_row", same_type, is_repeatable=False)
"""(buffer, position, row): the buffer with one in-range row set. The old buffer is dead, so this may work in place."""

ENTROPY = Primitive("entropy", lambda: TensorType((), UINT64), is_repeatable=False)
"""A number that differs from run to run, to seed random operators."""


def allocate(shape: Sequence[Dim], dtype: DType) -> Value:
    return ALLOCATE(shape=tuple(shape), dtype=dtype)


def write_row(buffer: Value, position: Value, row: Value) -> Value:
    """The buffer must come from `allocate`, `concat` or `write_row`, and must not be used again."""
    return buffer if buffer.size == 0 else WRITE_ROW(buffer, position, row)


def _as_condition(value: Value) -> Value:
    if value.dtype != BOOL:
        raise ModelError(f"a condition must be bool, not {value.dtype.name}")
    return value.reshape()


def _joined(a: TensorType, b: TensorType, what: str, is_outside: Callable[[Dim], bool]) -> TensorType:
    """A type that fits both, with new symbols where they may differ."""
    if a.dtype != b.dtype:
        raise ModelError(f"{what} must have one dtype, but have {a.dtype.name} and {b.dtype.name}")
    if len(a.shape) != len(b.shape):
        raise UnsupportedError(f"{what} differ in rank ({a} and {b}), and ranks must be known when compiling")
    pairs = zip(a.shape, b.shape, strict=True)
    return TensorType(tuple(m if m == n and is_outside(m) else Symbol("size").dim for m, n in pairs), a.dtype)


def _existing_so_far() -> Callable[[Dim], bool]:
    """A test for dims whose symbols were all made before now."""
    now = Symbol("now").serial
    return lambda dim: all(symbol.serial < now for symbol in dims.symbols(dim))


Branch = Callable[[], Sequence[Value]]


def _trace_branch(branch: Branch) -> Graph | ModelError:
    with tracing(nested=True) as graph:
        try:
            graph.outputs = list(branch())
        except ModelError as error:
            return error
    return graph


def _failing_like(other: Graph, error: ModelError, is_taken: Value, is_outside: Callable[[Dim], bool]) -> Graph:
    """A branch that cannot work for these shapes is an error only if it is taken, as it is in an interpreter."""
    check(~is_taken, str(error))
    with tracing(nested=True) as graph:
        for value in other.outputs:
            graph.outputs.append(full([size if is_outside(size) else 0 for size in value.shape], 0, value.dtype))
    return graph


def cond(condition: Value, then: Branch, otherwise: Branch) -> list[Value]:
    """A constant condition builds only the branch that it takes."""
    condition = _as_condition(condition)
    if condition.const is not None:
        return list(then() if condition.const else otherwise())
    is_outside = _existing_so_far()
    first, second = _trace_branch(then), _trace_branch(otherwise)
    if isinstance(first, ModelError):
        if isinstance(second, ModelError):
            raise first
        first = _failing_like(second, first, condition, is_outside)
    elif isinstance(second, ModelError):
        second = _failing_like(first, second, ~condition, is_outside)
    if len(first.outputs) != len(second.outputs):
        raise ModelError(f"the branches give {len(first.outputs)} and {len(second.outputs)} results")
    pairs = zip(first.outputs, second.outputs, strict=True)
    types = tuple(_joined(a.type, b.type, "the results of the branches", is_outside) for a, b in pairs)
    return list(COND.apply([condition], {"then": first, "otherwise": second, "types": types}))


def while_loop(
    condition: Value | bool, state: Sequence[Value], step: Callable[..., tuple[Value, Sequence[Value]]]
) -> list[Value]:
    """While the condition holds, `condition, state = step(*state)`. Dims of the state may change; ranks may not.

    `step` is traced again each time that another dim turns out to vary.
    """
    state = [_as_condition(as_value(condition, BOOL)), *state]
    types = [value.type for value in state]
    varying: set[tuple[int, int]] = set()
    while True:
        with tracing([Value(t) for t in _with_new_symbols(types, varying)], nested=True) as body:
            proceed, results = step(*body.inputs[1:])
            body.outputs = [_as_condition(proceed), *results]
        changed = set()
        for slot, (before, after) in enumerate(zip(body.inputs, body.outputs, strict=True)):
            joined = _joined(before.type, after.type, "a loop's state before and after a step", lambda _: True)
            changed |= {(slot, axis) for axis, size in enumerate(joined.shape) if size != before.shape[axis]}
        if changed <= varying:
            return list(WHILE.apply(state, {"body": body, "types": _with_new_symbols(types, varying)})[1:])
        varying |= changed


def _with_new_symbols(types: Sequence[TensorType], places: set[tuple[int, int]]) -> tuple[TensorType, ...]:
    result = list(types)
    for slot, axis in sorted(places):
        result[slot] = TensorType(replaced(result[slot].shape, axis, Symbol("size").dim), result[slot].dtype)
    return tuple(result)
