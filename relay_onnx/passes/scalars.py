"""Keeping counters and conditions on the host, in registers.

A kernel costs a call, and reading a GPU's memory waits for all its work. So an integer or a boolean of one element is
computed by the host whenever the host has its operands. It then becomes a known value that holds a symbol, and
kernels take it as they take sizes. Such a symbol may be any int64, so this comes after every rewrite that reasons
about dims.

For the same reason, checks of what is on a GPU are put off and then read together. Kernels stay within their
memory whatever the elements are, so only sizes, control flow and `write_row` have to wait for the checks.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from relay_onnx.core import Graph, Node, Value, dims, ops
from relay_onnx.core.dtypes import BOOL, INT64
from relay_onnx.core.primitive import Primitive, tracing
from relay_onnx.core.rewrite import clone

SET_SYMBOL = Primitive("set_symbol", lambda *_, rule, params, symbol: (), has_effect=True)
"""The host applies an elementwise rule to scalars, and the symbol has the result from here on."""

_VIEWS = {"reshape", "transpose", "broadcast"}
_RULES = {"add", "sub", "mul", "div", "rem", "neg", "abs", "min", "max", "equal", "less", "less_equal", "where"}
_RULES |= {"and", "or", "xor", "not", "shift_left", "shift_right", "cast"}


def keep_scalars_on_host(graph: Graph, *, puts_off_checks: bool) -> Graph:
    """Each `cond` and `while` loses its condition operand, and has a symbol as its `condition` instead.

    A `while` also gets `counters`, for the state that has left it: a symbol, its first value, and its next value.
    """
    graph = clone(graph)
    _Placer({}, puts_off_checks).place(graph)
    return graph


def _is_scalar(value: Value) -> bool:
    return value.size == 1 and value.dtype.kind in "iub"


def _suits_host(node: Node) -> bool:
    return node.op.name in _RULES | _VIEWS and all(map(_is_scalar, (*node.inputs, node.output)))


def _holding(symbol: dims.Symbol, like: Value) -> Value:
    return Value(like.type, dims=np.array(symbol.dim, object).reshape([1] * like.rank))


def _counted(body: Graph) -> list[int]:
    """The places in a loop's state that the host can advance without reading the device."""
    places = [place for place, value in enumerate(body.inputs) if _is_scalar(value)]
    given = [body.inputs[0], *filter(_is_scalar, body.captures())]
    while True:
        held = {*given, *(body.inputs[place] for place in places)}
        for node in body.nodes:
            if _suits_host(node) and all(value.is_known or value in held for value in node.inputs):
                held.add(node.output)
        kept = [place for place in places if body.outputs[place].is_known or body.outputs[place] in held]
        if kept == places:
            return places
        places = kept


def _trusts_device(node: Node) -> bool:
    reads_back = node.op.has_effect and not all(value.is_known for value in node.inputs)
    return reads_back or bool(node.subgraphs) or node.op is ops.WRITE_ROW


class _Placer:
    """Goes through one graph."""

    def __init__(self, held: dict[Value, Value], puts_off_checks: bool) -> None:
        self._puts_off_checks = puts_off_checks
        self._held = dict(held)
        """The known value that stands for each one that the host has."""
        self._nodes: list[Node] = []
        self._put_off: list[Node] = []

    def place(self, graph: Graph) -> None:
        for node in graph.nodes:
            node.inputs = tuple(self._held.get(value, value) for value in node.inputs)
            if _suits_host(node) and all(value.is_known for value in node.inputs):
                rule, params = ("copy", {}) if node.op.name in _VIEWS else (node.op.name, node.params)
                self._held[node.output] = _holding(self._set(rule, node.inputs, params), node.output)
                continue
            if node.op is ops.CHECK and self._puts_off_checks and not node.inputs[0].is_known:
                self._put_off.append(node)
                continue
            if _trusts_device(node):
                self._settle_checks()
            if node.op is ops.COND:
                self._place_cond(node)
            elif node.op is ops.WHILE:
                self._place_loop(node)
            self._nodes.append(node)
        self._settle_checks()
        graph.nodes = self._nodes
        graph.outputs = [self._held.get(value, value) for value in graph.outputs]

    def _settle_checks(self) -> None:
        checks = self._put_off
        self._put_off = []
        if len(checks) < 2:
            self._nodes += checks
            return
        with tracing() as combining:
            first_failed = ops.constant(-1, INT64)
            for number, check in reversed(list(enumerate(checks))):
                first_failed = ops.where(check.inputs[0], first_failed, number)
        self._nodes += combining.nodes
        failed = _holding(self._fetch(first_failed), first_failed)
        for number, check in enumerate(checks):
            difference = _holding(self._set("sub", [failed, ops.constant(number, INT64)], {}), failed)
            holds = _holding(self._set("cast", [difference], {"dtype": BOOL}), check.inputs[0])
            self._nodes.append(replace(check, inputs=(holds,)))

    def _set(self, rule: str, inputs: Iterable[Value], params: Mapping[str, Any]) -> dims.Symbol:
        symbol = dims.Symbol("scalar")
        self._nodes.append(Node(SET_SYMBOL, tuple(inputs), {"rule": rule, "params": params, "symbol": symbol}))
        return symbol

    def _fetch(self, value: Value) -> dims.Symbol:
        """A symbol with a scalar's value. It is read from the device if the host does not have it."""
        symbol = self._set("copy", [self._held.get(value, value)], {})
        if not value.is_known:
            self._held.setdefault(value, _holding(symbol, value))
        return symbol

    def _place_cond(self, node: Node) -> None:
        node.params["condition"] = self._fetch(node.inputs[0])
        node.inputs = ()
        for arm in node.subgraphs:
            _Placer(self._held, self._puts_off_checks).place(arm)

    def _place_loop(self, node: Node) -> None:
        body = node.params["body"]
        for value in filter(_is_scalar, body.captures()):  # once, rather than in each iteration
            self._fetch(value)
        counters = {place: dims.Symbol("counter") for place in (0, *_counted(body))}
        firsts = [self._fetch(node.inputs[place]) for place in counters]
        for place, symbol in counters.items():
            self._held[body.inputs[place]] = self._held[node.outputs[place]] = _holding(symbol, body.inputs[place])
        inner = _Placer(self._held, self._puts_off_checks)
        inner.place(body)
        nexts = [inner._fetch(body.outputs[place]) for place in counters]

        def rest(state: Sequence[Value]) -> list[Value]:
            return [value for place, value in enumerate(state) if place not in counters]

        node.inputs = tuple(rest(node.inputs))
        node.outputs = tuple(rest(node.outputs))
        body.inputs = rest(body.inputs)
        body.outputs = rest(body.outputs)
        node.params |= {"condition": counters[0], "counters": tuple(zip(counters.values(), firsts, nexts, strict=True))}
