"""Values, nodes and graphs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from relay_onnx.core import dims
from relay_onnx.core.dims import Dim, Expr, Shape, Symbol
from relay_onnx.core.dtypes import Array, DType, name_of

if TYPE_CHECKING:
    from relay_onnx.core.primitive import Primitive

OPERATIONS: dict[str, Callable[..., Value]] = {}
"""What a Value's methods call. `ops` builds on Value, so it fills this in."""


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        return f"{name_of(self.dtype)}[{', '.join(map(str, self.shape))}]"


def substituted(item: Any, sizes: Mapping[Symbol, Dim]) -> Any:
    """A dim, a type or nested tuples, such as a node's parameter, with symbols replaced."""
    if type(item) is tuple:
        return tuple(substituted(part, sizes) for part in item)
    if isinstance(item, TensorType):
        return TensorType(substituted(item.shape, sizes), item.dtype)
    return dims.substitute(item, sizes) if isinstance(item, Expr) else item


@dataclass(eq=False, repr=False)
class Value:
    """A tensor: a graph's input, a node's output, or known at import. Known values belong to no graph.

    Arithmetic and ordering operators build nodes. `==` is identity; use `ops.equal` to compare elements.
    """

    type: TensorType
    node: Node | None = None
    name: str = ""
    const: Array | None = None
    """The elements, if all are known."""
    dims: Array | None = None
    """The elements as an object array of dims, if all are known and some are symbolic."""

    __array_ufunc__ = None  # makes `array * value` reach __rmul__

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def is_known(self) -> bool:
        return self.const is not None or self.dims is not None

    @property
    def T(self) -> Value:
        """The last two axes swapped."""
        return OPERATIONS["moveaxis"](self, -1, -2)

    def made_by(self, *names: str) -> Node | None:
        """The producing node, if its primitive is one of those named."""
        return self.node if self.node and self.node.op.name in names else None

    def reshape(self, *shape: Dim) -> Value:
        return OPERATIONS["reshape"](self, shape)

    def transpose(self, *axes: int) -> Value:
        return OPERATIONS["transpose"](self, axes)

    def astype(self, dtype: DType) -> Value:
        return OPERATIONS["cast"](self, dtype)

    def __getitem__(self, key: Any) -> Value:
        return OPERATIONS["subscript"](self, key if isinstance(key, tuple) else (key,))

    def __iter__(self) -> Iterator[Value]:
        length = self.shape[0]
        if not isinstance(length, int):
            raise TypeError(f"cannot iterate over {self.type}")
        return (self[position] for position in range(length))

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth value; test `is None`, or use ops.where")

    def __repr__(self) -> str:
        return f"<{self.name or (self.node.op.name if self.node else 'known')}: {self.type}>"

    # fmt: off
    def __add__(self, other: Operand) -> Value: return OPERATIONS["add"](self, other)
    def __radd__(self, other: Operand) -> Value: return OPERATIONS["add"](other, self)
    def __sub__(self, other: Operand) -> Value: return OPERATIONS["sub"](self, other)
    def __rsub__(self, other: Operand) -> Value: return OPERATIONS["sub"](other, self)
    def __mul__(self, other: Operand) -> Value: return OPERATIONS["mul"](self, other)
    def __rmul__(self, other: Operand) -> Value: return OPERATIONS["mul"](other, self)
    def __truediv__(self, other: Operand) -> Value: return OPERATIONS["div"](self, other)
    def __rtruediv__(self, other: Operand) -> Value: return OPERATIONS["div"](other, self)
    def __pow__(self, other: Operand) -> Value: return OPERATIONS["power"](self, other)
    def __matmul__(self, other: Value) -> Value: return OPERATIONS["matmul"](self, other)
    def __neg__(self) -> Value: return OPERATIONS["neg"](self)
    def __abs__(self) -> Value: return OPERATIONS["absolute"](self)
    def __lt__(self, other: Operand) -> Value: return OPERATIONS["less"](self, other)
    def __le__(self, other: Operand) -> Value: return OPERATIONS["less_equal"](self, other)
    def __gt__(self, other: Operand) -> Value: return OPERATIONS["less"](other, self)
    def __ge__(self, other: Operand) -> Value: return OPERATIONS["less_equal"](other, self)
    def __and__(self, other: Operand) -> Value: return OPERATIONS["bit_and"](self, other)
    def __or__(self, other: Operand) -> Value: return OPERATIONS["bit_or"](self, other)
    def __xor__(self, other: Operand) -> Value: return OPERATIONS["bit_xor"](self, other)
    def __invert__(self) -> Value: return OPERATIONS["bit_not"](self)
    def __lshift__(self, other: Operand) -> Value: return OPERATIONS["shift_left"](self, other)
    def __rshift__(self, other: Operand) -> Value: return OPERATIONS["shift_right"](self, other)
    # fmt: on


Operand: TypeAlias = Value | Expr | bool | int | float | np.generic | Array
"""What elementwise operations accept. Anything but a Value takes the dtype of the Value beside it."""


@dataclass(eq=False, repr=False)
class Node:
    op: Primitive
    inputs: tuple[Value, ...]
    params: dict[str, Any]
    origin: str = ""
    """The name of the ONNX node that this came from."""
    outputs: tuple[Value, ...] = ()

    @property
    def output(self) -> Value:
        (value,) = self.outputs
        return value

    @property
    def subgraphs(self) -> list[Graph]:
        return [param for param in self.params.values() if isinstance(param, Graph)]

    @property
    def operands(self) -> list[Value]:
        """The inputs, and what the subgraphs capture."""
        return [*self.inputs, *(value for graph in self.subgraphs for value in graph.captures())]

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.origin}>"


@dataclass(eq=False, repr=False)
class Graph:
    """Nodes in the order in which they run. A subgraph may use any value or symbol of the graphs around it."""

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def captures(self) -> list[Value]:
        """The run-time values that this graph takes from those around it."""
        own = {*self.inputs, *(value for node in self.nodes for value in node.outputs)}
        used = [*(value for node in self.nodes for value in node.operands), *self.outputs]
        return [value for value in dict.fromkeys(used) if value not in own and not value.is_known]

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs included."""
        for node in self.nodes:
            for graph in node.subgraphs:
                yield from graph.walk()
            yield node

    def symbols(self) -> list[Symbol]:
        """Every symbol that is mentioned here or in a subgraph, wherever it is bound."""
        nodes = list(self.walk())
        graphs = [self, *(graph for node in nodes for graph in node.subgraphs)]
        values = [value for node in nodes for value in (*node.inputs, *node.outputs)]
        values += [value for graph in graphs for value in (*graph.inputs, *graph.outputs)]
        found = [dim for value in values for dim in (*value.shape, *(() if value.dims is None else value.dims.flat))]
        found += [dim for node in nodes for dim in dims.within(tuple(node.params.values()))]
        return dims.symbols(*set(found))

    def __str__(self) -> str:
        return "\n".join(_Printer().lines(self))


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.numbers = itertools.count()

    def declare(self, value: Value) -> str:
        self.names[value] = f"%{value.name or next(self.numbers)}"
        return f"{self.names[value]}: {value.type}"

    def use(self, value: Value) -> str:
        elements = value.const if value.dims is None else value.dims
        if elements is None:
            return self.names.get(value, "%outer")
        return str(elements.tolist()) if elements.size <= 8 else f"const {value.type}"

    def lines(self, graph: Graph) -> Iterator[str]:
        yield f"graph({', '.join(map(self.declare, graph.inputs))}):"
        for node in graph.nodes:
            params = [f"{name}={param}" for name, param in node.params.items() if not isinstance(param, Graph)]
            call = f"{node.op.name}({', '.join([*map(self.use, node.inputs), *params])})"
            results = ", ".join(map(self.declare, node.outputs))
            yield f"  {results}{' = ' if results else ''}{call}{'  # ' if node.origin else ''}{node.origin}"
            yield from (f"    {line}" for subgraph in node.subgraphs for line in self.lines(subgraph))
        yield f"  return {', '.join(map(self.use, graph.outputs))}"
