"""Primitives, and the tracing that records them in a graph or folds them on the spot."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from relay_onnx.core import dims, dtypes
from relay_onnx.core.dtypes import Array, DType
from relay_onnx.core.graph import OPERATIONS, Graph, Node, TensorType, Value

FOLD_ELEMENTS = 4096
"""Folding may grow its operands to this many elements. A larger result, such as a broadcast, stays a node."""

SYMBOLIC_ELEMENTS = 64
"""The most elements that a tensor of symbolic dims may have."""

_MOST_COMPLEX_ELEMENT = 400
"""Arithmetic that would make a dim more complex than this is left for when the model runs."""

T = TypeVar("T")


@dataclass
class _Trace:
    graph: Graph
    outer: _Trace | None
    built: dict[Hashable, Any] = field(default_factory=dict)


_scope: ContextVar[_Trace] = ContextVar("scope")
_origin: ContextVar[str] = ContextVar("origin", default="")
_eager: ContextVar[bool] = ContextVar("eager", default=False)


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def tracing(inputs: Sequence[Value] = (), *, nested: bool = False) -> Iterator[Graph]:
    """Collect the nodes built within into a new graph. A nested graph may capture values of the current one."""
    graph = Graph(list(inputs))
    with setting(_scope, _Trace(graph, _scope.get(None) if nested else None)):
        yield graph


def checkpoint() -> Callable[[], None]:
    """Gives a function that takes back all that the current graph has gained since."""
    scope = _scope.get()
    nodes = len(scope.graph.nodes)
    built = len(scope.built)

    def take_back() -> None:
        del scope.graph.nodes[nodes:]
        while len(scope.built) > built:
            scope.built.popitem()

    return take_back


def originating(name: str) -> contextlib.AbstractContextManager[None]:
    """Attribute the nodes built within to the named ONNX node."""
    return setting(_origin, name)


def folding_everything() -> contextlib.AbstractContextManager[None]:
    """Within this, operations on constants give constants however large."""
    return setting(_eager, True)


def once(key: Hashable, build: Callable[[], T]) -> T:
    """Build something unless this graph, or one around it, already has."""
    scope = _scope_with(key)
    if scope is None:
        scope = _scope.get()
        scope.built[key] = build()
    result: T = scope.built[key]
    return result


def is_built(key: Hashable) -> bool:
    return _scope_with(key) is not None


def _scope_with(key: Hashable) -> _Trace | None:
    scope: _Trace | None = _scope.get()
    while scope and key not in scope.built:
        scope = scope.outer
    return scope


def known(elements: Any, dtype: DType) -> Value:
    """A value from numbers, or from dims of which some may be symbolic."""
    array = np.asarray(elements)
    tensor_type = TensorType(array.shape, dtype)
    if array.dtype == object and any(isinstance(item, dims.Expr) for item in array.flat):
        return Value(tensor_type, dims=array)
    with np.errstate(all="ignore"):
        return Value(tensor_type, const=array.astype(dtype, copy=False))


def as_dims(value: Value) -> Array | None:
    """The elements of a small, known, integer or boolean value as an object array of dims."""
    if value.const is None:
        return value.dims
    if value.dtype.kind not in "iub" or value.const.size > SYMBOLIC_ELEMENTS:
        return None
    return (value.const.astype(np.int64) if value.dtype == dtypes.BOOL else value.const).astype(object)


def identity_of(value: Value) -> Hashable:
    """Equal for values that are certainly the same."""
    if value.dims is not None:
        return value.type, tuple(value.dims.flat)
    if value.const is not None and value.const.size <= SYMBOLIC_ELEMENTS and value.dtype != dtypes.STRING:
        return value.type, value.const.tobytes()
    return value


@dataclass(frozen=True, eq=False)
class Primitive:
    """One kind of node. Operands are positional; parameters are keywords, and hashable."""

    name: str
    infer: Callable[..., TensorType | Sequence[TensorType]]
    """The result types, from the operand Values. It trusts that symbolic dims fit: callers add the checks."""
    evaluate: Callable[..., Any] | None = None
    """The result, from NumPy operands."""
    evaluate_dims: Callable[..., Any] | None = None
    """The same from object arrays of dims, or None where the result is no dim."""
    decompose: Callable[..., Value] | None = None
    """For a composite: the same result from simpler primitives."""
    folds: bool = True
    """False keeps the node even on constants, because a backend wants to see it."""
    has_effect: bool = False
    """It runs even if nothing uses its results."""
    is_repeatable: bool = True
    """Two equal nodes give the same result, so one will do."""
    is_elementwise: bool = False
    """Each result depends only on the operands' elements at its own place."""

    def __call__(self, *inputs: Value, **params: Any) -> Value:
        (output,) = self.apply(inputs, params)
        return output

    def result_type(self, *inputs: Value, **params: Any) -> TensorType:
        result = self.infer(*inputs, **params)
        assert isinstance(result, TensorType)
        return result

    def apply(self, inputs: Sequence[Value], params: dict[str, Any]) -> tuple[Value, ...]:
        inferred = self.infer(*inputs, **params)
        if isinstance(inferred, TensorType) and (folded := self._fold(inputs, params, inferred)) is not None:
            return (folded,)
        if any(value.dtype == dtypes.STRING for value in inputs):
            return (OPERATIONS["apply_to_strings"](self, inputs, params),)

        def record() -> tuple[Value, ...]:
            node = Node(self, tuple(inputs), params, _origin.get())
            node.outputs = tuple(Value(t, node) for t in ([inferred] if isinstance(inferred, TensorType) else inferred))
            _scope.get().graph.nodes.append(node)
            return node.outputs

        if not self.is_repeatable:
            return record()
        return once((self, *map(identity_of, inputs), *sorted(params.items())), record)

    def _fold(self, inputs: Sequence[Value], params: dict[str, Any], result: TensorType) -> Value | None:
        size = dims.product(result.shape)
        if not self.is_repeatable or not isinstance(size, int) or not dims.is_static(result.shape):
            return None
        if size == 0:
            return known(np.empty(result.shape, result.dtype), result.dtype)
        if not all(value.is_known for value in inputs) or dims.within(tuple(params.values())):
            return None
        arrays = [value.const for value in inputs if value.const is not None]
        if len(arrays) < len(inputs):
            return self._fold_dims(inputs, params, result) if size <= SYMBOLIC_ELEMENTS else None
        limit = math.inf if _eager.get() else max(FOLD_ELEMENTS, sum(array.size for array in arrays))
        if size > limit or not (self.folds or _eager.get()):
            return None
        if self.decompose:
            with tracing(), folding_everything():
                value = self.decompose(*inputs, **params)
            return value if value.is_known else None
        if self.evaluate is None:
            return None
        with np.errstate(all="ignore"):
            return known(self.evaluate(*arrays, **params), result.dtype)

    def _fold_dims(self, inputs: Sequence[Value], params: dict[str, Any], result: TensorType) -> Value | None:
        operands = [as_dims(value) for value in inputs]
        if not self.evaluate_dims or result.dtype.kind not in "iub" or any(operand is None for operand in operands):
            return None
        elements = self.evaluate_dims(*operands, **params)
        if elements is None:
            return None
        elements = np.asarray(elements, object)
        low, high = dtypes.extremes(result.dtype)
        for item in elements.flat:
            # Dims never wrap around. Products of sizes are taken to fit int64, as any real tensor's size does.
            may_wrap = isinstance(item, int) or result.dtype != dtypes.INT64
            if item is None or dims.complexity(item) > _MOST_COMPLEX_ELEMENT:
                return None
            if may_wrap and not (dims.le(int(low), item) and dims.le(item, int(high))):
                return None
        return known(elements, result.dtype)


COMPOSITES: dict[str, Primitive] = {}
"""By name."""


def composite(
    infer: Callable[..., TensorType] | None = None, *, folds: bool = True, is_elementwise: bool = False
) -> Callable[[Callable[..., Value]], Primitive]:
    """Make a primitive that stays whole for backends that know it, and is the decorated function for the others.

    Without `infer`, the type is that of the decomposition. Run-time checks and new symbols belong in the caller,
    since a backend that keeps the node whole never sees the decomposition.
    """

    def define(decompose: Callable[..., Value]) -> Primitive:
        def trace(*inputs: Value, **params: Any) -> TensorType:
            with tracing():
                return decompose(*(Value(value.type) for value in inputs), **params).type

        name = decompose.__name__.lstrip("_")
        COMPOSITES[name] = Primitive(name, infer or trace, None, None, decompose, folds, is_elementwise=is_elementwise)
        return COMPOSITES[name]

    return define


def same_type(x: Value, *_operands: Value, **_params: Any) -> TensorType:
    return x.type
