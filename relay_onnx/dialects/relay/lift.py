"""A Relay module as a core graph again, so that whatever passes its user ran on it, `build` compiles what it says.

Relay's types do not relate open dims. So every operator's shape is worked out anew from those of the inputs, and the
scalars that the module computes from shapes fold into dims.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relay

from relay_onnx.backends.choices import Choices
from relay_onnx.core import Dim, Graph, TensorType, Value, dims, ops
from relay_onnx.core.dtypes import BOOL, INT32, Array
from relay_onnx.core.primitive import COMPOSITES, originating, tracing
from relay_onnx.dialects import composites
from relay_onnx.dialects.modules import MAX_CALL_DEPTH, NeedsTvm
from relay_onnx.dialects.relay import readers
from relay_onnx.dialects.relay.blocks import LOOP
from relay_onnx.dialects.relay.expressions import Expr, operator_name
from relay_onnx.dialects.relay.formulas import read_message
from relay_onnx.dialects.relay.module import check_parameters, reported_checks, typed
from relay_onnx.dialects.relay.scopes import Scope, Scopes
from relay_onnx.dialects.relay.statuses import find_statuses
from relay_onnx.passes.patterns import simplify
from relay_onnx.passes.quantized import restore_integer_products
from relay_onnx.signature import Signature


def lift(module: Any, params: Mapping[str, Array], _target: Any, _choices: Choices) -> Graph:
    """Parameters of the main function that are named in `params` become constants."""
    check_parameters(module)
    intact = {name.name_hint for name, function in module.functions.items() if composites.is_intact(function)}
    module = typed(module)
    messages = reported_checks(module)
    if messages:
        main = module["main"]
        module.update_func(module.get_global_var("main"), relay.Function(main.params, main.body.tuple_value))
    main = module["main"]
    inputs = _inputs(main, Signature.of(module))
    lifter = _Lifter(module, intact, [read_message(message, [x.shape for x in inputs]) for message in messages])
    weights = [ops.constant(params[variable.name_hint]) for variable in main.params[len(inputs) :]]
    with tracing(inputs) as graph:
        result = _Frame(lifter, main, [*inputs, *weights]).run()
        graph.outputs = _flat(result[0] if messages else result)
    return restore_integer_products(simplify(graph))


def _inputs(main: Expr, signature: Signature) -> list[Value]:
    """Open dims of one name get one symbol, where the runtime sees to it that they agree."""
    named = functools.cache(dims.Symbol)
    inputs = []
    for place, (port, variable) in enumerate(zip(signature.input_tensors, main.params, strict=False)):
        shape: list[Dim] = []
        for axis, size in enumerate(port.shape):
            new_symbol = dims.Symbol if (place, axis) in signature.untied else named
            shape.append(size if isinstance(size, int) else new_symbol(size).dim)
        inputs.append(Value(TensorType(tuple(shape), np.dtype(variable.type_annotation.dtype)), name=port.name))
    return inputs


def _flat(item: Any) -> list[Value]:
    if isinstance(item, list):
        return [value for part in item for value in _flat(part)]
    if not isinstance(item, Value):
        raise NeedsTvm("a function as a result")
    return [item]


def _shaped_like(item: Any, values: list[Value]) -> Any:
    """Takes values from the front of the list."""
    return [_shaped_like(part, values) for part in item] if isinstance(item, list) else values.pop(0)


class _Lifter:
    """What the calls of a module's functions share."""

    def __init__(self, module: Any, intact: set[str], messages: Sequence[ops.Message]) -> None:
        self.module = module
        self.intact = intact
        self.messages = messages
        self.scopes_of = functools.cache(Scopes)
        self.constant = functools.cache(lambda expr: ops.constant(expr.data.numpy()))
        self.statuses = find_statuses(module, self.scopes_of) if messages else set()
        changed = (function for name, function in module.functions.items() if name.name_hint not in intact)
        # Writing in place is safe only into what is known to be allocated for it.
        self.writes_in_place = "allocate" not in map(composites.name_of, filter(composites.is_tagged, changed))


class _Frame:
    """One call of a function. A tensor is a Value, a tuple is a list, and a function is itself."""

    def __init__(self, lifter: _Lifter, function: Expr, arguments: Sequence[Any], depth: int = 0) -> None:
        if not isinstance(function, relay.Function) or "Compiler" in (function.attrs or ()):
            raise NeedsTvm("a function for another code generator")
        if depth > MAX_CALL_DEPTH:
            raise NeedsTvm("a recursive function")
        self._lifter = lifter
        self._depth = depth
        self._scopes = lifter.scopes_of(function)
        self._values: dict[Expr, Any] = dict(zip(function.params, arguments, strict=True))

    def run(self, scope: Scope | None = None, until: Expr = None) -> Any:
        """The result, or if it calls the function `until`, the arguments of the first such call."""
        scope = scope or self._scopes.top
        pending = scope.steps[::-1]  # each exit after a check nests the rest of its block, too deep to recurse
        entered = set()
        while pending:
            expr = pending.pop()
            operands = list(map(self._values.get, self._scopes.operands[expr]))
            if isinstance(expr, relay.If) and expr not in entered and (arm := self._certain_arm(expr)):
                entered.add(expr)
                pending += [expr, *reversed(arm.steps)]
            elif until is not None and isinstance(expr, relay.Call) and expr.op.same_as(until):
                return operands
            else:
                self._values[expr] = self._evaluate(expr, operands)
        return self._values[scope.result]

    def _certain_arm(self, branch: Expr) -> Scope | None:
        holds = self._values[branch.cond].const
        return None if holds is None else self._scopes.arms[branch][0 if holds else 1]

    def _evaluate(self, expr: Expr, operands: list[Any]) -> Any:
        if isinstance(expr, relay.If):
            return self._cond(expr)
        if expr in self._lifter.statuses:
            return self._status(expr, operands)
        if isinstance(expr, relay.Call):
            source = getattr(expr.span, "source_name", None)
            with originating(str(source.name)) if source else contextlib.nullcontext():
                return self._call(expr, operands)
        if isinstance(expr, relay.Constant):
            return self._lifter.constant(expr)
        if isinstance(expr, relay.Tuple):
            return operands
        if isinstance(expr, relay.TupleGetItem):
            return operands[0][expr.index]
        if isinstance(expr, relay.Function):
            return expr
        if isinstance(expr, relay.Var | relay.Let) and (operands or expr in self._values):
            return operands[0] if operands else self._values[expr]
        raise NeedsTvm("a closure" if isinstance(expr, relay.Var) else f"a {type(expr).__name__}")

    def _status(self, expr: Expr, operands: Sequence[Value]) -> Value:
        """A check stops the program, so what follows it finds that all have passed."""
        all_passed = ops.constant(len(self._lifter.messages), INT32)
        if operator_name(expr) == "where":
            ok, passed, number = operands
        elif isinstance(expr, relay.Constant):  # a pass may have folded a check that fails
            passed = all_passed
            number = self._lifter.constant(expr)
            ok = ops.equal(number, all_passed)
        else:
            return all_passed
        if passed.const != all_passed.const or number.const is None:
            raise NeedsTvm("something to the run-time checks")
        if ok.const is None or not ok.const:
            with originating(""):  # the message names the node
                ops.CHECK.apply([ok], {"message": self._lifter.messages[int(number.const)]})
        return all_passed

    def _call(self, call: Expr, operands: list[Any]) -> Any:
        if name := operator_name(call):
            reader = readers.READERS.get(name)
            if reader is None or (result := reader(call.attrs, *operands)) is None:
                raise NeedsTvm(name if reader is None else f"a form of {name}")
            return result
        if not isinstance(call.op, tvm.ir.GlobalVar):
            return self._entered(operands[-1], operands[:-1]).run()
        function = self._lifter.module[call.op]
        if LOOP in (function.attrs or ()):
            return self._loop(call.op, operands)
        if call.op.name_hint in self._lifter.intact and (restored := self._restored(function, operands)) is not None:
            return restored
        return self._entered(function, operands).run()

    def _entered(self, function: Expr, arguments: Sequence[Any]) -> _Frame:
        return _Frame(self._lifter, function, arguments, self._depth + 1)

    def _restored(self, function: Expr, arguments: Sequence[Value]) -> Value | None:
        count = sum(parameter.name_hint == "size" for parameter in function.params)
        params = composites.parameters_of(function, list(map(readers.dim_of, arguments[:count])))
        operands = arguments[count:]
        match composites.name_of(function):
            case "allocate":
                return ops.allocate(params["shape"], operands[0].dtype)
            case "guarded_take":
                return ops.take(operands[0], operands[1], **params)
            case "write_row":
                return ops.write_row(*operands) if self._lifter.writes_in_place else None
            case name:
                return COMPOSITES[name](*operands, **params)

    def _cond(self, branch: Expr) -> Any:
        if arm := self._certain_arm(branch):
            return self._values[arm.result]
        results = []

        def trace(arm: Scope) -> list[Value]:
            results.append(self.run(arm))
            return _flat(results[-1])

        values = ops.cond(
            self._values[branch.cond], *(functools.partial(trace, arm) for arm in self._scopes.arms[branch])
        )
        return _shaped_like(results[0], values)

    def _loop(self, name: Expr, arguments: Sequence[Value]) -> list[Value]:
        """The arguments are the depth, what is carried, and what is the same in each iteration."""
        function = self._lifter.module[name]
        count = int(function.attrs[LOOP])
        depth, condition, *state = arguments[: 1 + count]

        def step(*carried: Value) -> tuple[Value, Sequence[Value]]:
            frame = self._entered(function, [depth, ops.constant(True, BOOL), *carried, *arguments[1 + count :]])
            _, proceeds, *following = frame.run(until=name)[: 1 + count]
            return proceeds, following

        return [ops.constant(False, BOOL), *ops.while_loop(condition, state, step)]
