"""Dims as Relax's symbolic shape expressions, and back."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import tvm
from tvm import relax, tirx

from relay_onnx.codegen.terms import int64
from relay_onnx.core import Dim, TensorType, dims, dtypes
from relay_onnx.errors import UnsupportedError


class SizeWriter:
    """The shape variables of one Relax function."""

    def __init__(self) -> None:
        self._atoms: dict[dims.Atom, Any] = {}

    def __call__(self, dim: Dim) -> Any:
        terms = []
        for monomial, coefficient in dims.ordered_terms(dim):
            factors = [*map(self._atom, monomial), *([int64(coefficient)] if coefficient != 1 or not monomial else [])]
            terms.append(functools.reduce(tirx.Mul, factors))
        return functools.reduce(tirx.Add, terms)

    def shape(self, shape: Iterable[Dim]) -> Any:
        return relax.ShapeExpr([self(dim) for dim in shape])

    def type(self, tensor: TensorType) -> Any:
        return relax.TensorType(self.shape(tensor.shape), dtypes.storage(tensor.dtype).name)

    def _atom(self, atom: dims.Atom) -> Any:
        if atom not in self._atoms:
            self._atoms[atom] = tirx.Var(atom.name, "int64") if isinstance(atom, dims.Symbol) else self._applied(atom)
        return self._atoms[atom]

    def _applied(self, atom: Any) -> Any:
        args = [self(arg) for arg in atom.args]
        if atom.op == "floordiv":
            return tirx.FloorDiv(args[0], args[1] if isinstance(atom.args[1], int) else tirx.Max(args[1], int64(1)))
        if atom.op == "equal":
            return tirx.Select(tirx.EQ(*args), int64(1), int64(0))
        if atom.op == "broadcast":
            return functools.reduce(lambda rest, size: tirx.Select(tirx.EQ(size, int64(1)), rest, size), args)
        return functools.reduce(tirx.Min if atom.op == "min" else tirx.Max, args)


_OPERATORS: dict[Any, Callable[[Dim, Dim], Dim]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Min: dims.minimum,
    tirx.Max: dims.maximum,
    tirx.FloorDiv: dims.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.EQ: dims.equal,
    tirx.NE: lambda a, b: 1 - dims.equal(a, b),
    tirx.LT: dims.less,
    tirx.GT: lambda a, b: dims.less(b, a),
    tirx.LE: lambda a, b: dims.less(a, b + 1),
    tirx.GE: lambda a, b: dims.less(b, a + 1),
    tirx.And: dims.minimum,
    tirx.Or: dims.maximum,
}


class SizeReader:
    """The dims that one call of a Relax function gives to its shape variables."""

    def __init__(self) -> None:
        self.known: dict[Any, Dim] = {}

    def __call__(self, expr: Any) -> Dim:
        if isinstance(expr, int | tirx.IntImm):
            return int(expr)
        if expr not in self.known:
            self.known[expr] = self._read(expr)
        return self.known[expr]

    def is_unbound(self, expr: Any) -> bool:
        return isinstance(expr, tvm.ir.Var) and expr not in self.known

    def _read(self, expr: Any) -> Dim:
        if (
            isinstance(expr, tirx.FloorDiv)
            and isinstance(expr.b, tirx.Max)
            and self(expr.b.b) == 1
            and dims.le(0, self(expr.b.a))
        ):
            return self(expr.a) // self(expr.b.a)  # floordiv guards against zero by itself
        if type(expr) in _OPERATORS:
            return _OPERATORS[type(expr)](self(expr.a), self(expr.b))
        if isinstance(expr, tirx.Cast):
            return self(expr.value)
        if isinstance(expr, tirx.Select):
            chosen = self(expr.true_value)
            other = self(expr.false_value)
            test = expr.condition
            if (
                isinstance(test, tirx.EQ)
                and (self(test.a), self(test.b)) == (other, 1)
                and test.a.same_as(expr.false_value)
            ):
                return dims.broadcast(chosen, other)
            return other + self(test) * (chosen - other)
        raise UnsupportedError(f"the module has a size that cannot be computed: {expr}")
