"""Finding the checks of a module, by following its status back to them. `blocks` describes it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

import tvm
from tvm import relay

from relay_onnx.dialects.modules import NeedsTvm
from relay_onnx.dialects.relay.expressions import Expr, operator_name
from relay_onnx.dialects.relay.scopes import Scopes

_Place: TypeAlias = tuple[Expr, tuple[int, ...]]
"""An expression, and the fields that lead through its nested tuples to a status."""


def find_statuses(module: Any, scopes_of: Callable[[Expr], Scopes]) -> set[Expr]:
    """The expressions that are one. Main gives a pair of its results and its status."""
    operands: dict[Expr, list[Expr]] = {}
    for function in module.functions.values():
        operands |= scopes_of(function).operands
    passed: defaultdict[Expr, list[Expr]] = defaultdict(list)
    for call in filter(_calls_function, operands):
        for parameter, argument in zip(module[call.op].params, call.args, strict=True):
            passed[parameter].append(argument)

    def origins(expr: Expr, fields: tuple[int, ...]) -> list[_Place]:
        if isinstance(expr, relay.Var | relay.Let) or operator_name(expr) in ("minimum", "annotation.stop_fusion"):
            return [(source, fields) for source in (*operands[expr], *passed[expr])]
        if isinstance(expr, relay.If):
            return [(expr.true_branch, fields), (expr.false_branch, fields)]
        if isinstance(expr, relay.TupleGetItem):
            return [(expr.tuple_value, (expr.index, *fields))]
        if isinstance(expr, relay.Tuple):
            return [(expr.fields[fields[0]], fields[1:])]
        if _calls_function(expr):
            return [(module[expr.op].body, fields)]
        if isinstance(expr, relay.Constant) or operator_name(expr) == "where":
            return []
        raise NeedsTvm("something to the run-time checks")

    seen: set[_Place] = set()
    pending: list[_Place] = [(module["main"].body, (1,))]
    while pending:
        if (place := pending.pop()) not in seen:
            seen.add(place)
            pending += origins(*place)
    return {expr for expr, fields in seen if not fields}


def _calls_function(expr: Expr) -> bool:
    return isinstance(expr, relay.Call) and isinstance(expr.op, tvm.ir.GlobalVar)
