"""A Relax module as a core graph again, so that whatever passes its user ran on it, `build` compiles what it says."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from relay_onnx.backends.choices import Choices
from relay_onnx.core import Dim, Graph, Shape, TensorType, Value, dims, ops
from relay_onnx.core.dtypes import INT64, Array
from relay_onnx.core.primitive import COMPOSITES, Primitive, originating, tracing
from relay_onnx.core.rewrite import prune
from relay_onnx.dialects import composites
from relay_onnx.dialects.modules import MAX_CALL_DEPTH, NeedsTvm
from relay_onnx.dialects.relax import assertions, intrinsics
from relay_onnx.dialects.relax.emit import LOOP_BODY
from relay_onnx.dialects.relax.foreign import ForeignKernels
from relay_onnx.dialects.relax.operators import READERS
from relay_onnx.dialects.relax.sizes import SizeReader
from relay_onnx.errors import UnsupportedError


def lift(module: Any, params: Mapping[str, Array], target: Any, choices: Choices) -> Graph:
    """Parameters of the main function that are named in `params` become constants."""
    function = module["main"]
    frame = _Frame(module, ForeignKernels(target, choices), 0)
    with tracing() as graph:
        for variable in function.params:
            if variable.name in params:
                frame.values[variable] = ops.constant(params[variable.name])
            else:
                graph.inputs.append(frame.declare(variable))
        graph.outputs = _flat(frame.read(function.body))
    return prune(graph)


def _flat(item: Any) -> list[Value]:
    if isinstance(item, list):
        return [value for part in item for value in _flat(part)]
    if not isinstance(item, Value):
        raise UnsupportedError("the module passes something other than tensors in or out of a function or a branch")
    return [item]


def _shaped_like(ty: Any, values: list[Value]) -> Any:
    """Takes values from the front of the list."""
    return [_shaped_like(field, values) for field in ty.fields] if isinstance(ty, relax.TupleType) else values.pop(0)


def _extents(ty: Any) -> Any:
    if isinstance(ty, relax.ShapeType):
        return ty.values
    return ty.shape.values if isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr) else None


class _Frame:
    """One call of a function. A tensor is a Value, a tuple is a list, and a shape is a tuple of dims."""

    def __init__(self, module: Any, foreign: ForeignKernels, depth: int, *, is_legalized: bool = False) -> None:
        if depth > MAX_CALL_DEPTH:
            raise UnsupportedError("the module has a recursive function")
        self.module = module
        self.foreign = foreign
        self.depth = depth
        self.is_legalized = is_legalized
        self.values: dict[Any, Any] = {}
        self.size = SizeReader()

    def tensor_type(self, ty: Any) -> TensorType:
        if not isinstance(ty, relax.TensorType) or _extents(ty) is None:
            raise UnsupportedError(f"the module has a value of type {ty}, where a tensor with a shape is needed")
        return TensorType(tuple(map(self.size, _extents(ty))), np.dtype(str(ty.dtype)))

    def declare(self, variable: Any) -> Value:
        """A graph input for a parameter. Its unbound shape variables become new symbols."""
        for extent in _extents(variable.ty) or ():
            if self.size.is_unbound(extent):
                self.size.known[extent] = dims.Symbol(extent.name).dim
        self.values[variable] = value = Value(self.tensor_type(variable.ty), name=variable.name)
        return value

    def match(self, item: Any, ty: Any) -> Any:
        """Bind the unbound shape variables of a type to an item's dims. The bound ones restate them."""
        extents = _extents(ty)
        if extents is None:
            return item
        shape: Shape = item.shape if isinstance(item, Value) else item
        for extent, size in zip(extents, shape, strict=True):
            if self.size.is_unbound(extent):
                self.size.known[extent] = size
        if isinstance(item, Value):
            for axis, extent in enumerate(extents):
                item = ops.with_dim(item, axis, self.size(extent), "the sizes in a match_cast")
        return item

    def read(self, expr: Any) -> Any:
        if isinstance(expr, tvm.ir.Var) and expr in self.values:
            return self.values[expr]
        if isinstance(expr, relax.Call):
            return self._call(expr)
        if isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType):
            if expr not in self.values:
                self.values[expr] = ops.constant(np.from_dlpack(expr.value))
            return self.values[expr]
        if isinstance(expr, relax.Tuple):
            return [self.read(field) for field in expr.fields]
        if isinstance(expr, relax.TupleGetItem):
            return self.read(expr.tuple_value)[expr.index]
        if isinstance(expr, relax.ShapeExpr):
            return tuple(map(self.size, expr.values))
        if isinstance(expr, relax.SeqExpr):
            for binding in (binding for block in expr.blocks for binding in block.bindings):
                span = binding.value.span
                with originating(str(span.source_name.name)) if span else contextlib.nullcontext():
                    item = self.read(binding.value)
                    self.values[binding.var] = (
                        self.match(item, binding.ty) if isinstance(binding, relax.MatchCast) else item
                    )
            return self.read(expr.body)
        if isinstance(expr, relax.If):
            arms = (lambda arm=arm: _flat(self.read(arm)) for arm in (expr.true_branch, expr.false_branch))
            return _shaped_like(expr.ty, ops.cond(self.read(expr.cond), *arms))
        return None

    def _call(self, call: Any) -> Any:
        if isinstance(call.op, tvm.ir.GlobalVar) and _is_plain_function(function := self.module[call.op]):
            arguments = [self.read(argument) for argument in call.args]
            if LOOP_BODY in function.attrs:
                return self._loop(self.module[str(function.attrs[LOOP_BODY])], arguments)
            if composites.is_intact(function):
                sizes = arguments.pop(0) if arguments and isinstance(arguments[0], tuple) else ()
                return COMPOSITES[composites.name_of(function)](*arguments, **composites.parameters_of(function, sizes))
            return self._entered(function, arguments).read(function.body)
        name = call.op.name if isinstance(call.op, tvm.ir.Op) else ""
        items = [self.read(argument) for argument in call.args]
        operands = [
            part for item in items for part in (item if isinstance(item, list) else [item]) if isinstance(part, Value)
        ]
        if name == "relax.assert_op" or getattr(call.op, "global_symbol", "") == "relax.run.assert_op":
            if operands[0].const is None or not operands[0].const:
                ops.CHECK.apply(operands[:1], {"message": assertions.read_message(call, self.size)})
            return []
        if name == "relax.call_pure_packed" and call.args[0].global_symbol == "vm.builtin.tensor_to_shape":
            sizes = ops.entries(operands[0])
            return tuple(size if isinstance(size, int) else ops.bind_size(ops.as_value(size, INT64)) for size in sizes)
        if name == "relax.call_tir":
            return self._call_tir(call)
        if name in READERS and (value := READERS[name](call, self.size, *operands)) is not None:
            return value
        if not name or name.startswith("relax.call_") or self.is_legalized:
            callee = call.args[0] if name.startswith("relax.call_") else call.op
            raise NeedsTvm(str(getattr(callee, "global_symbol", None) or getattr(callee, "name_hint", None) or name))
        return self._legalized(call)

    def _entered(self, function: Any, arguments: Sequence[Any]) -> _Frame:
        frame = _Frame(self.module, self.foreign, self.depth + 1, is_legalized=self.is_legalized)
        for variable, item in zip(function.params, arguments, strict=False):
            for extent, size in zip(_extents(variable.ty) or (), getattr(item, "shape", item), strict=False):
                if frame.size.is_unbound(extent):
                    frame.size.known[extent] = size
            frame.values[variable] = item
        return frame

    def _loop(self, step: Any, arguments: Sequence[Any]) -> list[Value]:
        """The body's parameters are the outer sizes, the state and the captured values."""
        count = len(step.ret_ty.fields)
        frame = self._entered(step, arguments[:1])
        state = arguments[1 : 1 + count]
        frame.values |= zip(step.params[1 + count :], arguments[1 + count :], strict=False)
        outer = dims.symbols(*arguments[0])
        with tracing([frame.declare(variable) for variable in step.params[1 : 1 + count]], nested=True) as body:
            body.outputs = _flat(frame.read(step.body))
        mentioned = dims.symbols(*(size for value in body.inputs for size in value.shape))
        after = {symbol: dims.Symbol("size").dim for symbol in mentioned if symbol not in outer}
        types = tuple(TensorType(tuple(dims.substitute(size, after) for size in v.shape), v.dtype) for v in body.inputs)
        return list(ops.WHILE.apply(state, {"body": body, "types": types}))

    def _call_tir(self, call: Any) -> Any:
        function = self.module[call.args[0]]
        arguments = [self._argument(field) for field in call.args[1].fields]
        if intrinsics.ATTRIBUTE in function.attrs:
            primitive = intrinsics.PRIMITIVES[str(function.attrs[intrinsics.ATTRIBUTE])]
            result = self.tensor_type(call.ty)
            params: dict[Primitive, dict[str, Any]] = {
                ops.BITCAST: {"dtype": result.dtype},
                ops.ALLOCATE: {"shape": result.shape, "dtype": result.dtype},
            }
            return primitive(*_flat(arguments), **params.get(primitive, {}))
        fields = list(call.ty.fields) if isinstance(call.ty, relax.TupleType) else [call.ty]
        types = list(map(self.tensor_type, fields))
        return _shaped_like(call.ty, self.foreign.call(call.args[0].name_hint, function, arguments, types))

    def _argument(self, expr: Any) -> Value | Dim:
        argument: Value | Dim = self.size(expr) if isinstance(expr.ty, tvm.ir.PrimType) else self.read(expr)
        return argument

    def _legalized(self, call: Any) -> Any:
        """The result of an operator that has no reader, by the PrimFuncs that TVM has for it."""
        variables = [variable for variable in relax.analysis.free_vars(call) if variable in self.values]
        known = [variable for variable in self.size.known if isinstance(variable, tvm.ir.Var)]
        params = [relax.Var("sizes", relax.ShapeType(known)), *variables]
        result = relax.Var("result", call.ty)
        body = relax.SeqExpr([relax.DataflowBlock([relax.VarBinding(result, call)])], result)
        function = relax.utils.copy_with_new_vars(relax.Function(params, body, call.ty))
        module = self.foreign.legalized(tvm.IRModule({"main": function.with_attr("global_symbol", "main")}))
        arguments = [tuple(map(self.size, known)), *(self.values[variable] for variable in variables)]
        frame = _Frame(module, self.foreign, self.depth, is_legalized=True)._entered(module["main"], arguments)
        return frame.read(module["main"].body)


def _is_plain_function(function: Any) -> bool:
    """Functions that an outside code generator has claimed are left to it."""
    return isinstance(function, relax.Function) and "Codegen" not in function.attrs
