"""When each expression of a function is computed: in the innermost branch that holds all its uses, as in Relay's VM.

Relay's own normal form says the same, but loses the spans.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from tvm import relay

from relay_onnx.dialects.relay.expressions import Expr


@dataclass(eq=False)
class Scope:
    result: Expr
    outer: Scope | None = None
    steps: list[Expr] = field(default_factory=list)
    """Operands first."""

    def around(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.outer


class Scopes:
    def __init__(self, function: Expr) -> None:
        self.operands: dict[Expr, list[Expr]] = {}
        """Those of a let and of its variable are what they stand for."""
        self.top = Scope(function.body)
        self.arms: dict[Expr, list[Scope]] = {}
        order = self._post_order(function.body)
        places = {function.body: self.top}
        for expr in reversed(order):
            here = places[expr]
            users = [here] * len(self.operands[expr])
            if isinstance(expr, relay.If):
                users[1:] = self.arms[expr] = [Scope(arm, here) for arm in self.operands[expr][1:]]
            for operand, user in zip(self.operands[expr], users, strict=True):
                places[operand] = _common(places.get(operand, user), user)
        for expr in order:
            places[expr].steps.append(expr)

    def _post_order(self, body: Expr) -> list[Expr]:
        bound: dict[Expr, Expr] = {}
        order = []
        pending = [(body, False)]
        while pending:
            expr, is_ready = pending.pop()
            if is_ready:
                order.append(expr)
            elif expr not in self.operands:
                if isinstance(expr, relay.Let):
                    bound[expr.var] = expr.value
                self.operands[expr] = [bound[expr]] if expr in bound else _operands(expr)
                pending += [(expr, True), *((operand, False) for operand in reversed(self.operands[expr]))]
        return order


def _operands(expr: Expr) -> list[Expr]:
    if isinstance(expr, relay.Call):
        return [*expr.args, expr.op] if isinstance(expr.op, relay.Var | relay.Function) else list(expr.args)
    if isinstance(expr, relay.Tuple):
        return list(expr.fields)
    if isinstance(expr, relay.TupleGetItem):
        return [expr.tuple_value]
    if isinstance(expr, relay.If):
        return [expr.cond, expr.true_branch, expr.false_branch]
    return [expr.body] if isinstance(expr, relay.Let) else []


def _common(a: Scope, b: Scope) -> Scope:
    if a is b:
        return a
    around_a = set(a.around())
    return next(scope for scope in b.around() if scope in around_a)
