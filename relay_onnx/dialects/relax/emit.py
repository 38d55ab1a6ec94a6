"""A core graph as a Relax module."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from relay_onnx.core import Graph, Node, Value, dims, dtypes, ops
from relay_onnx.core.dtypes import Array
from relay_onnx.core.rewrite import decompose
from relay_onnx.dialects import composites
from relay_onnx.dialects.relax import assertions, intrinsics
from relay_onnx.dialects.relax.operators import WRITERS, is_standard
from relay_onnx.dialects.relax.sizes import SizeWriter
from relay_onnx.signature import ATTRIBUTE, Signature

LOOP_BODY = "relay_onnx.loop_body"
"""The attribute by which a loop's function names the function of its body."""

_DOUBLINGS = 62


def emit(
    graph: Graph, signature: Signature, params: Mapping[str, Array], config: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """No option of `config` concerns Relax."""
    graph = decompose(graph, lambda node: is_standard(node) or composites.travels_whole(node))
    module = _Module()
    main = _Function(module)
    body = main.block(graph, lambda results: results[0] if len(results) == 1 else relax.Tuple(results), graph.inputs)
    module.builder.add_func(
        main.close(body, graph)
        .with_attr("global_symbol", "main")
        .with_attr("num_input", len(graph.inputs) - len(params)),
        "main",
    )
    result = composites.sealed(relax.transform.ConvertToDataflow(1)(module.builder.get()))
    return result.with_attr(ATTRIBUTE, signature.to_json()), {name: _tensor(array) for name, array in params.items()}


def _tensor(array: Array) -> Any:
    return tvm.runtime.tensor(np.require(array, requirements="C").view(dtypes.storage(array.dtype)))


class _Module:
    def __init__(self) -> None:
        self.builder = relax.BlockBuilder()
        self.constants: dict[Value, Any] = {}
        self.composites: dict[Hashable, Any] = {}
        self.loops = itertools.count()


class _Function:
    """One Relax function while it is being written."""

    def __init__(self, module: _Module) -> None:
        self.module = module
        self.builder = module.builder
        self.size = SizeWriter()
        self.params: list[Any] = []
        self.variables: dict[Value, Any] = {}

    def param(self, value: Value) -> Any:
        self.params.append(relax.Var(value.name or "state", self.size.type(value.type)))
        self.variables[value] = self.params[-1]
        return self.params[-1]

    def scoped(self, write: Callable[[], Any], is_top: bool = False) -> Any:
        """The bindings that `write` emits, with its result."""
        self.builder.begin_scope(self.params if is_top else [])
        self.builder._begin_binding_block()
        result = self.builder.normalize(write())
        block = self.builder._end_block()
        sequence = self.builder.normalize(relax.SeqExpr([block], result))
        self.builder.end_scope()
        return sequence

    def block(self, graph: Graph, join: Callable[[list[Any]], Any], params: Sequence[Value] | None = None) -> Any:
        for value in params or ():
            self.param(value)

        def write() -> Any:
            for node in graph.nodes:
                self._write(node)
            return join([self.use(value) for value in graph.outputs])

        return self.scoped(write, is_top=params is not None)

    def close(self, body: Any, graph: Graph, result: Any = None) -> Any:
        return relax.Function(self.params, body, result, is_pure=_is_pure(graph))

    def use(self, value: Value) -> Any:
        if value.const is not None:
            if value not in self.module.constants:
                self.module.constants[value] = relax.const(_tensor(value.const), dtypes.storage(value.dtype).name)
            return self.module.constants[value]
        if value.dims is None:
            return self.variables[value]
        tensor = relax.op.shape_to_tensor(self.size.shape(value.dims.flat))
        tensor = tensor if value.dtype == dtypes.INT64 else relax.op.astype(tensor, value.dtype.name)
        return self.builder.emit(tensor if value.rank == 1 else relax.op.reshape(tensor, value.shape))

    def _bind(self, value: Value, expr: Any, name: str) -> None:
        """`name` is that of the ONNX node. Relax derives its own shapes, and may know less than the core graph does."""
        expr = self.builder.normalize(expr)
        if name and isinstance(expr, relax.Call):
            expr = relax.Call(expr.op, expr.args, expr.attrs, expr.ty_args, span=_span(name), ret_ty=expr.ty)
        variable = self.builder.emit(expr, name)
        expected = self.size.type(value.type)
        if not tvm_ffi.structural_equal(variable.ty, expected):
            if variable.ty.shape is not None and isinstance(expr, relax.Call):
                # CanonicalizeBindings takes a cast from [m + (n - m)] to [n] as defining n, and recurses for ever.
                variable = self.builder.emit(relax.op.reshape(variable, expected.shape), name)
            else:
                variable = self.builder.match_cast(variable, expected, name)
        self.variables[value] = variable

    def _write(self, node: Node) -> None:
        operands = [self.use(value) for value in node.inputs]
        name = node.origin
        if node.op is ops.CHECK:
            ok = operands[0]
            if node.inputs[0].rank:
                ok = relax.op.astype(relax.op.min(relax.op.astype(ok, "uint8")), "bool")
            self.builder.emit(assertions.write(ok, ops.located_message(node), self.size))
        elif node.op is ops.BIND_DIM:
            shape = relax.call_pure_packed(
                "vm.builtin.tensor_to_shape", relax.op.reshape(operands[0], [1]), ty_args=relax.ShapeType(ndim=1)
            )
            self.builder.match_cast(self.builder.emit(shape), relax.ShapeType([self.size(node.params["dim"])]))
        elif node.subgraphs:
            results = self.builder.emit(
                self._cond(node, *operands) if node.op is ops.COND else self._loop(node, operands)
            )
            for position, value in enumerate(node.outputs):
                self._bind(value, relax.TupleGetItem(results, position), name)
        elif node.op is ops.BITCAST and dtypes.storage(node.output.dtype) == dtypes.storage(node.inputs[0].dtype):
            self.variables[node.output] = operands[0]
        elif node.op.name in intrinsics.PRIMITIVES:
            function = self.builder.add_func(intrinsics.prim_func(node), node.op.name)
            self._bind(node.output, relax.call_tir(function, operands, self.size.type(node.output.type)), name)
        elif node.op.decompose and not is_standard(node):
            self._bind(node.output, self._composite(node, operands), name)
        else:
            self._bind(node.output, WRITERS[node.op.name](node, self.size, *operands), name)

    def _composite(self, node: Node, operands: Sequence[Any]) -> Any:
        description, sizes = composites.describe(node)
        types = [value.type for value in node.inputs]
        key = (description, *sizes, *types)
        if key not in self.module.composites:
            body = composites.decomposition(node, is_standard)
            function = _Function(self.module)
            if sizes:
                function.params.append(relax.Var("sizes", relax.ShapeType(list(map(function.size, sizes)))))
            closed = function.close(function.block(body, lambda results: results[0], body.inputs), body)
            self.module.composites[key] = self.builder.add_func(composites.tagged(closed, description), node.op.name)
        return relax.Call(self.module.composites[key], [*[self.size.shape(sizes)] * bool(sizes), *operands])

    def _cond(self, node: Node, condition: Any) -> Any:
        return relax.If(condition, *(self.block(node.params[arm], relax.Tuple) for arm in ("then", "otherwise")))

    def _loop(self, node: Node, state: Sequence[Any]) -> Any:
        """Relax loops by recursion, and has no tail calls. So that the stack stays shallow, a call at depth d runs the
        body once and then calls itself twice at depth d - 1. `build` turns this back into a plain loop."""
        body: Graph = node.params["body"]
        captures = body.captures()
        name = f"loop_{next(self.module.loops)}"
        outer = [symbol.dim for symbol in _free_symbols(body, node)]

        def start() -> tuple[_Function, Any, Any]:
            function = _Function(self.module)
            function.params.append(relax.Var("sizes", relax.ShapeType([function.size(dim) for dim in outer])))
            results = [_loosely_typed(function, value, outer) for value in body.inputs]
            return function, function.size.shape(outer), relax.TupleType(results)

        step, _, results = start()
        step_body = step.block(body, relax.Tuple, [*body.inputs, *captures])
        # Passes leave the signature of a function alone only if it is public.
        public = step.close(step_body, body, results).with_attr("global_symbol", f"{name}_body")
        step_name = self.builder.add_func(public, f"{name}_body")

        loop, sizes, results = start()
        own_state, own_captures = ([loop.param(value) for value in values] for values in (body.inputs, captures))
        loop.params.append(depth := relax.Var("depth", relax.TensorType((), "int64")))
        loop_name = self.builder.add_func(
            relax.Function.create_empty(loop.params, results, _is_pure(body)).with_attr("name", name), name
        )

        def call(function: Any, state: Sequence[Any], *more: Any) -> list[Any]:
            result = self.builder.emit(relax.Call(function, [sizes, *state, *own_captures, *more]))
            return [self.builder.emit(relax.TupleGetItem(result, position)) for position in range(len(state))]

        def advance() -> Any:
            deeper = self.builder.emit(relax.op.subtract(depth, relax.const(1, "int64")))
            return relax.Tuple(call(loop_name, call(loop_name, call(step_name, own_state), deeper), deeper))

        def run() -> Any:
            proceeds = self.builder.emit(
                relax.op.logical_and(own_state[0], relax.op.less(relax.const(0, "int64"), depth))
            )
            return self.builder.emit(
                relax.If(proceeds, loop.scoped(advance), loop.scoped(lambda: relax.Tuple(own_state)))
            )

        function = loop.close(loop.scoped(run, is_top=True), body, results)
        self.builder.update_func(loop_name, function.with_attr({LOOP_BODY: step_name.name_hint, "global_symbol": name}))
        arguments = [self.size.shape(outer), *state, *map(self.use, captures), relax.const(_DOUBLINGS, "int64")]
        return relax.Call(loop_name, arguments)


def _span(name: str) -> Any:
    return tvm.ir.Span(tvm.ir.SourceName(name), 0, 0, 0, 0)


def _is_pure(graph: Graph) -> bool:
    return all(node.op is not ops.CHECK for node in graph.walk())


def _loosely_typed(function: _Function, value: Value, outer: Sequence[dims.Dim]) -> Any:
    """The type of a loop's state between iterations: only its rank, if a dim varies."""
    if all(symbol.dim in outer for symbol in dims.symbols(*value.shape)):
        return function.size.type(value.type)
    return relax.TensorType(ndim=value.rank, dtype=dtypes.storage(value.dtype).name)


def _free_symbols(body: Graph, loop: Node) -> list[dims.Symbol]:
    """The symbols that a loop's body takes from around it."""
    bound: set[dims.Symbol] = set()
    for node in [*body.walk(), loop]:
        if node.op is ops.BIND_DIM:
            bound.update(dims.symbols(node.params["dim"]))
        elif node.subgraphs:
            bound.update(ops.symbols_bound_by(node))
    return [symbol for symbol in body.symbols() if symbol not in bound]
