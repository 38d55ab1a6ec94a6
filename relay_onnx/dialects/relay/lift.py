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
from relay_onnx.dialects.relay.session import on_deep_stack
from relay_onnx.dialects.relay.statuses import Statuses
from relay_onnx.passes.patterns import simplify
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
    module = on_deep_stack(lambda: relay.transform.ToANormalForm()(module))
    main = module["main"]
    inputs = _inputs(main, Signature.of(module))
    lifter = _Lifter(module, intact, [read_message(message, [x.shape for x in inputs]) for message in messages])
    weights = [ops.constant(params[variable.name_hint]) for variable in main.params[len(inputs) :]]
    with tracing(inputs) as graph:
        result = lifter.call(main, [*inputs, *weights])
        graph.outputs = _flat(result[0] if messages else result)
    return simplify(graph)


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
    """A tensor is a Value, a tuple is a list, and a function is itself."""

    def __init__(self, module: Any, intact: set[str], messages: Sequence[ops.Message]) -> None:
        self._module = module
        self._intact = intact
        self._messages = messages
        self._values: dict[Expr, Any] = {}
        self._constants: dict[Expr, Value] = {}
        self._depth = 0
        self._statuses: Any = ()
        if messages:
            self._statuses = Statuses(module)
            self._statuses.follow(module["main"].body)
        # Writing in place is safe only into what is known to be allocated for it.
        changed = (f for name, f in module.functions.items() if name.name_hint not in intact)
        self._writes_in_place = "allocate" not in map(composites.name_of, filter(composites.is_tagged, changed))

    def call(self, function: Expr, arguments: Sequence[Any]) -> Any:
        if not isinstance(function, relay.Function) or "Compiler" in (function.attrs or ()):
            raise NeedsTvm("a function for another code generator")
        if self._depth > MAX_CALL_DEPTH:
            raise NeedsTvm("a recursive function")
        self._bind(function, arguments)
        self._depth += 1
        try:
            return self._block(function.body)
        finally:
            self._depth -= 1

    def _bind(self, function: Expr, arguments: Sequence[Any]) -> None:
        for parameter, argument in zip(function.params, arguments, strict=True):
            self._values[parameter] = self._status(parameter) if parameter in self._statuses else argument

    def _block(self, expr: Expr, until: Expr = None) -> Any:
        """Its result, or if it calls the function `until`, the arguments of the first such call."""
        entered = []  # each exit after a check nests the rest of its block, too deep to recurse
        while True:
            if not isinstance(expr, relay.Let):
                result = self._read(expr)
                if not entered:
                    return result
                expr = entered.pop()
            elif isinstance(value := expr.value, relay.If) and (taken := self._read(value.cond).const) is not None:
                entered.append(expr)
                expr = value.true_branch if taken else value.false_branch
                continue
            elif until is not None and isinstance(value, relay.Call) and value.op.same_as(until):
                return list(map(self._read, value.args))
            else:
                result = self._status(value) if expr.var in self._statuses else self._read(value)
            self._values[expr.var] = result
            expr = expr.body

    def _read(self, expr: Expr) -> Any:
        if isinstance(expr, relay.Var):
            return self._values[expr]
        if isinstance(expr, relay.Call):
            source = getattr(expr.span, "source_name", None)
            with originating(str(source.name)) if source else contextlib.nullcontext():
                return self._call(expr)
        if isinstance(expr, relay.Constant):
            if expr not in self._constants:
                self._constants[expr] = ops.constant(expr.data.numpy())
            return self._constants[expr]
        if isinstance(expr, relay.Tuple):
            return list(map(self._read, expr.fields))
        if isinstance(expr, relay.TupleGetItem):
            return self._read(expr.tuple_value)[expr.index]
        if isinstance(expr, relay.If):
            return self._cond(expr)
        if isinstance(expr, relay.Function):
            return expr
        raise NeedsTvm(f"an expression of the kind {type(expr).__name__}")

    def _status(self, expr: Expr) -> Value:
        """A check stops the program, so what follows it finds that all have passed."""
        all_passed = ops.constant(len(self._messages), INT32)
        if operator_name(expr) == "where":
            ok, passed, number = map(self._read, expr.args)
            if passed.const != all_passed.const or number.const is None:
                raise NeedsTvm("something to the run-time checks")
            self._check(ok, number)
        elif isinstance(expr, relay.Constant):  # a pass has folded a check
            self._check(ops.equal(self._read(expr), all_passed), self._read(expr))
        return all_passed

    def _check(self, ok: Value, number: Value) -> None:
        assert number.const is not None
        if ok.const is None or not ok.const:
            with originating(""):  # the message names the node
                ops.CHECK.apply([ok], {"message": self._messages[int(number.const)]})

    def _call(self, call: Expr) -> Any:
        arguments = list(map(self._read, call.args))
        if name := operator_name(call):
            reader = readers.READERS.get(name)
            if reader is None or (result := reader(call.attrs, *arguments)) is None:
                raise NeedsTvm(name if reader is None else f"a form of {name}")
            return result
        if not isinstance(call.op, tvm.ir.GlobalVar):
            return self.call(self._read(call.op), arguments)
        function = self._module[call.op]
        if LOOP in (function.attrs or ()):
            return self._loop(call.op, arguments)
        if call.op.name_hint in self._intact and (restored := self._restored(function, arguments)) is not None:
            return restored
        return self.call(function, arguments)

    def _restored(self, function: Expr, arguments: Sequence[Value]) -> Value | None:
        count = sum(parameter.name_hint == "size" for parameter in function.params)
        params = composites.parameters_of(function, list(map(readers.dim_of, arguments[:count])))
        operands = arguments[count:]
        match composites.name_of(function):
            case "allocate":
                return ops.allocate(params["shape"], operands[0].dtype)
            case "guarded_take":
                return ops.take(*operands, **params)
            case "write_row":
                return ops.write_row(*operands) if self._writes_in_place else None
            case name:
                return COMPOSITES[name](*operands, **params)

    def _cond(self, expr: Expr) -> Any:
        results = []

        def arm(body: Expr) -> list[Value]:
            results.append(self._block(body))
            return _flat(results[-1])

        condition = self._read(expr.cond)
        values = ops.cond(condition, lambda: arm(expr.true_branch), lambda: arm(expr.false_branch))
        return _shaped_like(results[0], values)

    def _loop(self, name: Expr, arguments: Sequence[Value]) -> list[Value]:
        """The arguments are the depth, what is carried, and what is the same in each iteration."""
        function = self._module[name]
        count = int(function.attrs[LOOP])
        depth, condition, *state = arguments[: 1 + count]

        def step(*carried: Value) -> tuple[Value, Sequence[Value]]:
            given = [depth, ops.constant(True, BOOL), *carried, *arguments[1 + count :]]
            self._bind(function, given)
            _, proceeds, *following = self._block(function.body, until=name)[: 1 + count]
            return proceeds, following

        return [ops.constant(False, BOOL), *ops.while_loop(condition, state, step)]
