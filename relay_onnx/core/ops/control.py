"""Branches and loops."""

from collections.abc import Callable, Sequence

from relay_onnx.core import dims
from relay_onnx.core.dims import Dim, Symbol
from relay_onnx.core.dtypes import BOOL, UINT64, DType
from relay_onnx.core.graph import Graph, Node, TensorType, Value
from relay_onnx.core.ops.checks import check
from relay_onnx.core.ops.shape import as_value, full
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

COPY = Primitive("copy", same_type, is_repeatable=False, is_elementwise=True)
"""The same elements in memory that nothing else sees."""

EXTEND = Primitive(
    "extend", lambda x, tail, kept: TensorType((kept + tail.shape[0], *x.shape[1:]), x.dtype), is_repeatable=False
)
"""The first `kept` rows of x, and then the tail. If x is dead afterwards and its block has room, they stay there."""

ENTROPY = Primitive("entropy", lambda: TensorType((), UINT64), is_repeatable=False)
"""A number that differs from run to run, to seed random operators."""


def symbols_bound_by(node: Node) -> list[Symbol]:
    """The new symbols of a `cond` or a `while`: those of its results, and of its body's inputs."""
    if node.op is COND:
        pairs = [pair for arm in node.subgraphs for pair in zip(arm.outputs, node.outputs, strict=True)]
    else:
        pairs = list(zip(2 * node.inputs, [*node.params["body"].inputs, *node.outputs], strict=True))
    changed = (new for a, b in pairs for old, new in zip(a.shape, b.shape, strict=True) if new != old)
    return [symbol for symbol in map(dims.as_symbol, dict.fromkeys(changed)) if symbol]


def allocate(shape: Sequence[Dim], dtype: DType) -> Value:
    return ALLOCATE(shape=tuple(shape), dtype=dtype)


def write_row(buffer: Value, position: Value, row: Value) -> Value:
    """The buffer must come from `allocate`, `concat` or `write_row`, and must not be used again."""
    return buffer if buffer.size == 0 else WRITE_ROW(buffer, position, row)


def as_condition(value: Value) -> Value:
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


def existing_so_far() -> Callable[[Dim], bool]:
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
    condition = as_condition(condition)
    if condition.const is not None:
        return list(then() if condition.const else otherwise())
    is_outside = existing_so_far()
    first = _trace_branch(then)
    second = _trace_branch(otherwise)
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


Step = Callable[..., tuple[Value, Sequence[Value]]]


def while_loop(condition: Value | bool, state: Sequence[Value], step: Step) -> list[Value]:
    """While the condition holds, `condition, state = step(*state)`. Dims of the state may change; ranks may not."""
    return repeat(trace_body(state, step), condition, state)


def trace_body(state: Sequence[Value], step: Step) -> Graph:
    """A loop's body, traced again each time that another dim turns out to vary.

    Results past the length of the state are left among the graph's outputs, for the caller to take away.
    """
    types = [TensorType((), BOOL), *(value.type for value in state)]
    while True:
        with tracing([Value(t) for t in types], nested=True) as body:
            proceed, results = step(*body.inputs[1:])
            body.outputs = [as_condition(proceed), *results]
        widened = [
            _widened(start.type, before, after.type)
            for start, before, after in zip(state, types[1:], results[: len(state)], strict=True)
        ]
        if widened == types[1:]:
            return body
        types[1:] = widened


def _widened(start: TensorType, before: TensorType, after: TensorType) -> TensorType:
    """`before`, with a symbol for each dim that is still as it started and that the step changes."""
    joined = _joined(before, after, "a loop's state before and after a step", lambda _: True)
    columns = zip(start.shape, before.shape, joined.shape, strict=True)
    return TensorType(tuple(new if old == first else old for first, old, new in columns), start.dtype)


def repeat(body: Graph, condition: Value | bool, state: Sequence[Value]) -> list[Value]:
    """The final state of a loop over a body from `trace_body`."""
    state = [as_condition(as_value(condition, BOOL)), *state]
    pairs = zip(state, body.inputs, strict=True)
    types = tuple(_joined(start.type, inner.type, "a loop's state", lambda _: True) for start, inner in pairs)
    return list(WHILE.apply(state, {"body": body, "types": types})[1:])
