"""Symbolic dims as run-time scalars, and the operations whose result shapes depend on them.

Relay's types say only `Any` for an open dim. Everything here keeps the other dims static, as kernels need them.
"""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from tvm import relay

from relay_onnx.core import Dim, Shape, dims
from relay_onnx.core.dims import Apply, Atom, Symbol
from relay_onnx.core.dtypes import INT64, Array, DType
from relay_onnx.dialects.relay.expressions import Expr, Finisher, constant, name_of, unfused


class Sizes:
    def __init__(self, finish: Finisher, outer: Sizes | None = None) -> None:
        self._finish = finish
        self._built: ChainMap[Hashable, Expr] = outer._built.new_child() if outer else ChainMap()

    def is_bound(self, symbol: Symbol) -> bool:
        return symbol in self._built

    def bind(self, symbol: Symbol, scalar: Expr) -> None:
        self._built[symbol] = scalar

    def learn(self, shape: Shape, tensor: Expr) -> None:
        """Bind the new symbols of a shape to the dims of a tensor that has it."""
        actual = functools.cache(lambda: relay.shape_of(tensor, "int64"))
        for axis, dim in enumerate(shape):
            if (symbol := dims.as_symbol(dim)) and not self.is_bound(symbol):
                self.bind(symbol, self._finish(relay.take(actual(), constant(axis, INT64), axis=0)))

    def scalar(self, dim: Dim) -> Expr:
        def term(monomial: Sequence[Atom], coefficient: int) -> Expr:
            factors = [self._atom(atom) for atom in monomial]
            if coefficient != 1 or not factors:
                factors.append(constant(coefficient, INT64))
            return functools.reduce(relay.multiply, factors)

        return self._once(dim, lambda: functools.reduce(relay.add, [term(*item) for item in dims.ordered_terms(dim)]))

    def tensor(self, elements: Array, dtype: DType) -> Expr:
        """An object array of dims."""

        def build() -> Expr:
            scalars = [self.scalar(dim) for dim in elements.flat]
            result = relay.stack(scalars, 0) if elements.ndim else scalars[0]
            result = relay.reshape(result, elements.shape) if elements.ndim > 1 else result
            return result if dtype == INT64 else relay.cast(result, name_of(dtype))

        return self._once((elements.shape, tuple(elements.flat), dtype), build)

    def iota(self, size: Dim) -> Expr:
        if isinstance(size, int):
            return constant(np.arange(size), INT64)

        def build() -> Expr:
            # The attributes repeat the operands, and would drag the graph that computes them into the kernel.
            start = constant(0, INT64)
            step = constant(1, INT64)
            template = relay.arange(start, relay.Tuple([]), step, "int64")
            return relay.Call(template.op, [start, self.scalar(size), step], template.attrs)

        return self._once(("iota", size), build)

    def reshape(self, x: Expr, source: Shape, target: Shape) -> Expr:
        if source == target:
            return x
        if dims.is_static(target):
            return relay.reshape(x, target)
        if [size for size in source if size != 1] == [size for size in target if size != 1]:
            return _with_other_ones(x, source, target)
        if not source:  # TVM's shape function cannot take a scalar
            return self.reshape(relay.reshape(x, (1,)), (1,), target)
        open_axes = [axis for axis, size in enumerate(target) if not isinstance(size, int)]
        copying = [size if isinstance(size, int) else 0 for size in target]
        if all(source[axis : axis + 1] == (target[axis],) for axis in open_axes):
            return _view(x, copying)
        rest = dims.product(size or 1 for size in copying)
        if len(open_axes) == 1 and dims.product(source) // rest == target[open_axes[0]]:
            return _view(x, [size or -1 for size in copying])
        return with_fixed_dims(relay.reshape(x, self.tensor(np.array(target, object), INT64), allowzero=True), target)

    def broadcast(self, x: Expr, source: Shape, target: Shape) -> Expr:
        if dims.is_static(target):
            return relay.broadcast_to(x, target)
        padded = (1,) * (len(target) - len(source)) + source
        x = self.reshape(x, source, padded)
        for axis, (size, wanted) in enumerate(zip(padded, target, strict=True)):
            if size != wanted and isinstance(wanted, int):
                x = relay.repeat(x, wanted, axis)
            elif size != wanted:
                x = relay.take(x, self.iota(wanted), axis=axis, mode="clip")
        return x

    def zeros(self, shape: Shape, dtype: DType) -> Expr:
        seed = tuple(size if size == 0 else 1 for size in shape)
        return self.broadcast(constant(np.zeros(seed, dtype), dtype), seed, shape)

    def _atom(self, atom: Atom) -> Expr:
        if not isinstance(atom, Apply):
            return self._built[atom]
        return self._once(atom, lambda: functools.reduce(_APPLY[atom.op], map(self.scalar, atom.args)))

    def _once(self, key: Hashable, build: Callable[[], Expr]) -> Expr:
        if key not in self._built:
            self._built[key] = self._finish(build())
        return self._built[key]


def as_new_size(scalar: Expr) -> Expr:
    """This changes no valid size. It tells `lift` where a number becomes one."""
    return relay.clip(scalar, 0, dims.MAX_SIZE)


def with_fixed_dims(x: Expr, shape: Shape) -> Expr:
    """Relay's `dyn` operators leave every dim of their result open. This gives back those that are known."""
    copying = [size if isinstance(size, int) else 0 for size in shape]
    return _view(x, copying) if any(copying) else x


def _view(x: Expr, pattern: Sequence[int]) -> Expr:
    """Alone, a reshape copies nothing. Fused, it divides by open dims, which TVM can take minutes to simplify."""
    return unfused(relay.reshape(unfused(x), pattern))


def _quotient(a: Expr, b: Expr) -> Expr:
    """An open divisor may be 0. A constant one is not, and Relay would compile a kernel to fold its guard."""
    return relay.floor_divide(a, b if isinstance(b, relay.Constant) else relay.maximum(b, constant(1, INT64)))


_APPLY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "floordiv": _quotient,
    "min": relay.minimum,
    "max": relay.maximum,
    "equal": lambda a, b: relay.cast(relay.equal(a, b), "int64"),
    "broadcast": lambda a, b: relay.where(relay.equal(a, constant(1, INT64)), b, a),
}


def _with_other_ones(x: Expr, source: Shape, target: Shape) -> Expr:
    """A reshape that only drops and inserts axes of size 1."""
    dropped = []
    inserted = []
    axis = 0
    for position, size in enumerate(target):
        while size != 1 and source[axis] == 1:
            dropped.append(axis)
            axis += 1
        if source[axis : axis + 1] == (size,):
            axis += 1
        else:
            inserted.append(position)
    if dropped := [*dropped, *range(axis, len(source))]:
        x = relay.squeeze(x, dropped)
    return functools.reduce(relay.expand_dims, inserted, x)
