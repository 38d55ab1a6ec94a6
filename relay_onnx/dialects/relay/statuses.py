"""Finding the checks of a module in A-normal form, by following its status back to them. `blocks` describes it."""

from collections import defaultdict
from typing import Any

import tvm
from tvm import relay

from relay_onnx.dialects.modules import NeedsTvm
from relay_onnx.dialects.relay.expressions import Expr, operator_name


class Statuses:
    """The variables that hold one."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._sources: defaultdict[Expr, list[Expr]] = defaultdict(list)
        """What a variable is bound to, or for a parameter, what each call passes."""
        self._seen: set[tuple[Expr, tuple[int, ...]]] = set()
        for function in module.functions.values():
            if isinstance(function, relay.Function):
                self._index(function.body)

    def __contains__(self, variable: Expr) -> bool:
        return (variable, ()) in self._seen

    def follow(self, pair: Expr) -> None:
        """From the pair of the results and the status."""
        pending: list[tuple[Expr, tuple[int, ...]]] = [(pair, (1,))]
        while pending:
            if (item := pending.pop()) not in self._seen:
                self._seen.add(item)
                pending += self._origins(*item)

    def _index(self, body: Expr) -> None:
        pending = [body]
        while pending:
            expr = pending.pop()
            if isinstance(expr, relay.Let):
                self._sources[expr.var].append(expr.value)
                pending += [expr.value, expr.body]
            elif isinstance(expr, relay.If):
                pending += [expr.true_branch, expr.false_branch]
            elif isinstance(expr, relay.Call) and isinstance(expr.op, tvm.ir.GlobalVar):
                for parameter, argument in zip(self._module[expr.op].params, expr.args, strict=False):
                    self._sources[parameter].append(argument)

    def _origins(self, expr: Expr, fields: tuple[int, ...]) -> list[tuple[Expr, tuple[int, ...]]]:
        """`fields` lead through nested tuples to the status."""
        if isinstance(expr, relay.Var):
            return [(source, fields) for source in self._sources[expr]]
        if isinstance(expr, relay.Let):
            return [(expr.body, fields)]
        if isinstance(expr, relay.If):
            return [(expr.true_branch, fields), (expr.false_branch, fields)]
        if isinstance(expr, relay.TupleGetItem):
            return [(expr.tuple_value, (expr.index, *fields))]
        if isinstance(expr, relay.Tuple):
            return [(expr.fields[fields[0]], fields[1:])]
        if isinstance(expr, relay.Call) and isinstance(expr.op, tvm.ir.GlobalVar):
            return [(self._module[expr.op].body, fields)]
        if operator_name(expr) in ("minimum", "annotation.stop_fusion"):
            return [(argument, ()) for argument in expr.args]
        if isinstance(expr, relay.Constant) or operator_name(expr) == "where":
            return []
        raise NeedsTvm("something to the run-time checks")
