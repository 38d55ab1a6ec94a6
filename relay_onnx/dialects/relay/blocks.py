"""The walk over a graph: its nodes in turn, its branches and loops, and its run-time checks.

Relay has no assertion. Each check has a number, and a block computes a status: the least number among those that
failed. With static shapes every operator is safe on any input, so that is all. With open dims, a block also leaves
early, with placeholders for results, before it would use a size that a failed check was meant to rule out.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from tvm import relay

from relay_onnx.core import Graph, Node, TensorType, Value, dims, ops
from relay_onnx.core.dtypes import INT32, INT64
from relay_onnx.dialects import composites
from relay_onnx.dialects.relay.expressions import Expr, Finisher, constant, name_of, type_of, unfused
from relay_onnx.dialects.relay.formulas import stored_messages
from relay_onnx.dialects.relay.lowering import lower
from relay_onnx.dialects.relay.rules import RULES, Config, Site, has_rule, is_static
from relay_onnx.dialects.relay.sizes import Sizes, as_new_size
from relay_onnx.errors import UnsupportedError

LOOP = "relay_onnx.loop"
"""The attribute of a loop's function. It tells how many of the parameters after the depth are carried."""

_LOOP_DEPTH = 63
"""Relay's VM has no tail calls. A loop recurses as a binary tree this deep, and so holds few states at a time."""


class ModuleWriter:
    """What all the blocks of a module share."""

    def __init__(self, graph: Graph, config: Config) -> None:
        self.config = config
        self.finish = Finisher()
        checks = [node for node in graph.walk() if node.op is ops.CHECK]
        self.numbers = {node: number for number, node in enumerate(checks)}
        self.messages = stored_messages(graph, checks)
        self.all_passed = constant(len(checks), INT32)
        self.constants: dict[Value, Expr] = {}
        self.functions: dict[Expr, Expr] = {}
        self.composites: dict[Hashable, Expr] = {}
        self._openers: dict[str, Expr] = {}

    def opened(self, expr: Expr, tensor: TensorType) -> Expr:
        """Give a branch's result open dims. Relay refuses branches whose sizes differ, and has no cast for types."""
        if dims.is_static(tensor.shape):
            return expr
        x = relay.Var("x", type_of(tensor))
        if (key := str(x.type_annotation)) not in self._openers:
            self._openers[key] = relay.GlobalVar(f"open_{len(self._openers)}")
            self.functions[self._openers[key]] = relay.Function([x], x, x.type_annotation)
        return self._openers[key](expr)


def _has_checks(*graphs: Graph) -> bool:
    return any(node.op is ops.CHECK for graph in graphs for node in graph.walk())


class Block:
    def __init__(self, writer: ModuleWriter, outer: Block | None = None) -> None:
        self._writer = writer
        self._finish = writer.finish
        self._values: ChainMap[Value, Expr] = outer._values.new_child() if outer else ChainMap()
        self._sizes: Sizes = Sizes(writer.finish, outer._sizes if outer else None)
        self._status: Expr | None = None
        self._sizes_are_doubtful = False
        self._exits: list[Expr] = []
        self._size_checks: dict[Node, None] = {}

    def define(self, values: Sequence[Value], exprs: Sequence[Expr]) -> None:
        for value, expr in zip(values, exprs, strict=True):
            self._values[value] = expr
            self._sizes.learn(value.shape, expr)

    def read(self, value: Value) -> Expr:
        if value.dims is not None:
            return self._sizes.tensor(value.dims, value.dtype)
        if value.const is None:
            return self._values[value]
        if value not in self._writer.constants:
            self._writer.constants[value] = constant(value.const, value.dtype)
        return self._writer.constants[value]

    def emit(self, graph: Graph, pack: Callable[[list[Expr], Expr], Expr]) -> Expr:
        """The block's expression. `pack` makes one value of the outputs and the status."""
        self._size_checks = dict.fromkeys(node for node in graph.nodes if _is_size_check(node))
        for node in graph.nodes:
            self._finish.attribute_to(node.origin)
            self._node(node)
        status = self._writer.all_passed if self._status is None else self._status
        result = pack([self.read(value) for value in graph.outputs], status)
        for status in reversed(self._exits):
            failure = pack([self._writer.opened(_placeholder(value), value.type) for value in graph.outputs], status)
            result = relay.If(relay.equal(status, self._writer.all_passed), result, failure)
        return result

    def _node(self, node: Node) -> None:
        if _is_size_check(node):
            if node in self._size_checks:
                self._check_sizes(node)
        elif node.op is ops.CHECK:
            (ok,) = node.inputs
            self._guard(node)
            self._check(node, relay.all(self.read(ok), list(range(ok.rank))) if ok.rank else self.read(ok))
        elif node.op is ops.BIND_DIM:
            self._guard(node)
            self._sizes.bind(dims.symbols(node.params["dim"])[0], self._finish(as_new_size(self.read(node.inputs[0]))))
            self._sizes_are_doubtful = self._status is not None
        else:
            self._guard(node)
            emit = {ops.COND: self._cond, ops.WHILE: self._while}.get(node.op, self._operator)
            self.define(node.outputs, emit(node))

    def _operator(self, node: Node) -> list[Expr]:
        if node.output.size == 0:
            return [self._finish(self._sizes.zeros(node.output.shape, node.output.dtype))]
        if node.op.decompose and not has_rule(node):
            return [self._composite(node)]
        if node.op.name not in RULES:
            raise UnsupportedError(f"node {node.origin!r}: Relay has no operator for {node.op.name}")
        read = self.read if is_static(node.output) else self._read_apart
        site = Site(node, read, self._values, self._sizes, self._finish, self._writer.config)
        return [self._finish(RULES[node.op.name](site, *node.inputs, **node.params))]

    def _composite(self, node: Node) -> Expr:
        writer = self._writer
        span = self._finish.span
        description, sizes = composites.describe(node)
        key = (description, *sizes, *(value.type for value in node.inputs))
        if key not in writer.composites:
            body = lower(composites.decomposition(node, has_rule), may_call=False)
            scalars = [relay.var("size", shape=(), dtype="int64") for _ in sizes]
            operands = [relay.Var("operand", type_of(value.type)) for value in node.inputs]
            inner = Block(writer)
            for symbol, scalar in zip(map(dims.as_symbol, sizes), scalars, strict=True):
                if symbol:
                    inner._sizes.bind(symbol, scalar)
            inner.define(body.inputs, operands)
            result = inner.emit(body, lambda outputs, _: outputs[0])
            function = relay.Function([*scalars, *operands], result, type_of(node.output.type))
            name = writer.composites[key] = relay.GlobalVar(f"{node.op.name}_{len(writer.functions)}")
            writer.functions[name] = composites.tagged(function, description)
        arguments = [*map(self._sizes.scalar, sizes), *map(self.read, node.inputs)]
        return self._finish.keep(relay.Call(writer.composites[key], arguments, span=span))

    def _read_apart(self, value: Value) -> Expr:
        """Keep static work out of a dynamic kernel, where it would need shape functions, some wrong for scalars."""
        return unfused(self.read(value)) if is_static(value) else self.read(value)

    def _check(self, node: Node, ok: Expr) -> None:
        self._report(relay.where(ok, self._writer.all_passed, constant(self._writer.numbers[node], INT32)))

    def _check_sizes(self, node: Node) -> None:
        del self._size_checks[node]
        truth = dims.minimum(*_truths(node))
        self._check(node, constant(0, INT64) < self._sizes.scalar(truth))
        self._sizes_are_doubtful = True

    def _report(self, status: Expr) -> None:
        self._status = self._finish(status if self._status is None else relay.minimum(self._status, status))

    def _guard(self, node: Node) -> None:
        """Leave here if a check has failed and the node could then crash or run without end."""
        uses_sizes = bool(node.subgraphs) or not is_static(*node.inputs, *node.outputs)
        uses_sizes |= node.op is ops.SLICE and not dims.is_static(node.params["starts"])
        if self._status is None or not (node.op is ops.WHILE or (uses_sizes and self._sizes_are_doubtful)):
            return
        # Later checks on sizes that are known by now share this exit, which keeps the nesting shallow.
        for check in list(self._size_checks):
            if all(map(self._sizes.is_bound, dims.symbols(*_truths(check)))):
                self._check_sizes(check)
        self._exits.append(self._status)
        self._status = None
        self._sizes_are_doubtful = False

    def _results(self, node: Node, packed: Expr) -> list[Expr]:
        """Take apart what `_packing` made."""
        fields = [self._finish.keep(relay.TupleGetItem(packed, position)) for position in range(len(node.outputs))]
        if _has_checks(*node.subgraphs):
            self._report(self._finish.keep(relay.TupleGetItem(packed, len(fields))))
            self._sizes_are_doubtful = True
        return fields

    def _cond(self, node: Node) -> list[Expr]:
        def pack(outputs: list[Expr], status: Expr) -> Expr:
            pairs = zip(outputs, node.outputs, strict=True)
            return _packing(node)([self._writer.opened(expr, value.type) for expr, value in pairs], status)

        branches = [Block(self._writer, self).emit(graph, pack) for graph in node.subgraphs]
        return self._results(node, relay.If(self.read(node.inputs[0]), *branches))

    def _while(self, node: Node) -> list[Expr]:
        """loop(depth, state) is the state if it is final or depth is 0, else loop(loop(body(state))), a level down."""
        body: Graph = node.params["body"]
        captures = body.captures()
        symbols = list(filter(self._sizes.is_bound, body.symbols()))
        depth = relay.var("depth", shape=(), dtype="int32")
        state = [relay.Var(f"state_{slot}", type_of(value.type)) for slot, value in enumerate(body.inputs)]
        status = [relay.var("status", shape=(), dtype="int32")] if _has_checks(body) else []
        captured = [relay.Var(f"outer_{slot}", type_of(value.type)) for slot, value in enumerate(captures)]
        sizes = [relay.var(f"size_{slot}", shape=(), dtype="int64") for slot in range(len(symbols))]

        inner = Block(self._writer)
        for symbol, size in zip(symbols, sizes, strict=True):
            inner._sizes.bind(symbol, size)
        inner.define([*captures, *body.inputs], [*captured, *state])
        result = inner.emit(body, _packing(node))

        loop = relay.GlobalVar(f"loop_{len(self._writer.functions)}")
        carried = [*state, *status]
        below = depth - constant(1, INT32)
        for _ in range(2):
            fields = [relay.TupleGetItem(result, position) for position in range(len(carried))]
            result = loop(below, *fields, *captured, *sizes)
        proceeds = relay.logical_and(state[0], constant(0, INT32) < depth)
        if status:
            proceeds = relay.logical_and(proceeds, relay.equal(status[0], self._writer.all_passed))
        self._writer.functions[loop] = relay.Function(
            [depth, *carried, *captured, *sizes],
            relay.If(proceeds, result, relay.Tuple(carried)),
            relay.TupleType([variable.type_annotation for variable in carried]),
        ).with_attr(LOOP, len(carried))

        arguments = [*map(self.read, node.inputs), *[self._writer.all_passed] * len(status), *map(self.read, captures)]
        arguments += [self._sizes.scalar(symbol.dim) for symbol in symbols]
        return self._results(node, loop(constant(_LOOP_DEPTH, INT32), *arguments))


def _packing(node: Node) -> Callable[[list[Expr], Expr], Expr]:
    has_status = _has_checks(*node.subgraphs)
    return lambda outputs, status: relay.Tuple([*outputs, status] if has_status else outputs)


def _is_size_check(node: Node) -> bool:
    return node.op is ops.CHECK and node.inputs[0].dims is not None


def _truths(size_check: Node) -> list[dims.Dim]:
    elements = size_check.inputs[0].dims
    assert elements is not None
    return list(elements.flat)


def _placeholder(value: Value) -> Expr:
    shape = [size if isinstance(size, int) else 0 for size in value.shape]
    if np.prod(shape) > 4096:
        return relay.zeros(shape, name_of(value.dtype))
    return constant(np.zeros(shape, value.dtype), value.dtype)
