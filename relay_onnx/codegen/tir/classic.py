"""TIR as the TVMs that have Relay spell it. `current` says what each function is for.

There a declaration holds its scope as a body, which would nest thousands deep. But the code generator never forgets a
variable, so here the bodies are empty, and the uses follow.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import tir as nodes

_NOTHING = nodes.Evaluate(0)
_TRUE = nodes.const(True, "bool")

_POINTER_ARITHMETIC = """
define linkonce_odr hidden i8* @advanced(i8* %0, i64 %1) {
  %result = getelementptr i8, i8* %0, i64 %1
  ret i8* %result
}
define linkonce_odr hidden i64 @as_number(i8* %0) {
  %result = ptrtoint i8* %0 to i64
  ret i64 %result
}
define linkonce_odr hidden i8* @as_address(i64 %0) {
  %result = inttoptr i64 %0 to i8*
  ret i8* %result
}
"""
"""This TIR has none."""

_OPERATORS = {
    "shift_left": "LShift",
    "shift_right": "RShift",
    "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr",
    "bitwise_xor": "BitwiseXor",
}


def _operator(name: str) -> Callable[[Any, Any], Any]:
    operator = tvm.ir.Op.get(f"tir.{name}")
    return lambda a, b: nodes.Call(a.dtype, operator, [a, b])


LShift, RShift, BitwiseAnd, BitwiseOr, BitwiseXor = map(_operator, _OPERATORS)


def reinterpret(type_name: str, value: Any) -> Any:
    """TVM's own function refuses to change the number of lanes."""
    return nodes.Call(type_name, "tir.reinterpret", [value])


def type_named(name: str) -> str:
    return name


def variable(name: str, type_name: str) -> Any:
    return nodes.Var(name, type_name)


@functools.cache
def _pointer_to(type_name: str, scope: str) -> Any:
    return tvm.ir.PointerType(tvm.ir.PrimType(type_name), scope)


@functools.cache
def _shape(size: int) -> Any:
    return tvm.runtime.convert([nodes.IntImm("int64", size)])


def _buffer(type_name: str, size: int, scope: str, alignment: int = -1) -> Any:
    start = nodes.Var("t", _pointer_to(type_name, scope))
    return nodes.decl_buffer(_shape(size), type_name, "t", start, data_alignment=alignment)


def cell(type_name: str) -> tuple[Any, Any]:
    return local_array(type_name, 1, "local")


def local_array(type_name: str, size: int, scope: str) -> tuple[Any, Any]:
    buffer = _buffer(type_name, size, scope)
    return buffer, nodes.Allocate(buffer.data, type_name, _shape(size), _TRUE, _NOTHING)


def array_at(address: Any, type_name: str, alignment: int) -> tuple[Any, Any]:
    buffer = _buffer(type_name, 1 << 60, "global", alignment)
    return buffer, nodes.LetStmt(buffer.data, address, _NOTHING)


def start_of(buffer: Any) -> Any:
    return buffer.data


def advanced(address: Any, byte_count: Any) -> Any:
    return nodes.call_pure_extern("handle", "advanced", address, byte_count)


def as_number(address: Any) -> Any:
    return nodes.call_pure_extern("uint64", "as_number", address)


def as_address(number: Any) -> Any:
    return number if number.dtype == "handle" else nodes.call_pure_extern("handle", "as_address", number)


def intrinsic(type_name: str, name: str, *arguments: Any) -> Any:
    write = nodes.call_llvm_intrin if type_name == "void" else nodes.call_llvm_pure_intrin
    return write(type_name, name, nodes.IntImm("uint32", len(arguments)), *arguments)


def function(params: Sequence[Any], body: Any) -> Any:
    return nodes.PrimFunc(params, body, tvm.ir.PrimType("int32"))


def call(callee: Any, arguments: Sequence[Any]) -> Any:
    return nodes.Call("int32", callee, arguments)


def without_aliasing(kernel: Any) -> Any:
    return kernel.with_attr("tir.noalias", True)


def compiled(functions: dict[Any, Any], host: Any) -> Any:
    # TVM marks even a private function for export, on which LLVM aborts. So all are public, and hidden afterwards.
    symbols = {name: "relay_onnx_" + name.name_hint.removeprefix("relay_onnx_") for name in functions}
    importer = tvm.ir.GlobalVar(f"{min(symbols.values())}_helpers")
    symbols[importer] = importer.name_hint
    triple = str(host.attrs.get("mtriple", "linux"))
    hiding = (f'module asm ".hidden {symbol}"\n' for symbol in symbols.values() if "linux" in triple)
    source = nodes.StringImm(_POINTER_ARITHMETIC + "".join(hiding))
    helpers = function([], nodes.AttrStmt(0, "pragma_import_llvm", source, _NOTHING))
    functions = {**functions, importer: helpers.with_attr("target", host)}
    public = {name: function.with_attr("global_symbol", symbols[name]) for name, function in functions.items()}
    return tvm.get_global_func("target.build.llvm")(tvm.IRModule(public), host)


def assembly(module: Any) -> str:
    return str(module.get_source("s"))


_HELPERS = {"advanced": "advanced", "as_number": "reinterpret", "as_address": "reinterpret"}


def parts(node: Any) -> tuple[str, Sequence[Any]]:
    match type(node).__name__:
        case "Allocate":
            scope = node.buffer_var.type_annotation.storage_scope
            return "local_array", (node.buffer_var, str(node.dtype), node.extents[0].value, scope)
        case "LetStmt":
            return "array_at", (node.var, str(node.var.type_annotation.element_type.dtype), node.value)
        case "BufferLoad":
            return "BufferLoad", (node.buffer.data, node.indices[0])
        case "BufferStore":
            return "BufferStore", (node.buffer.data, node.indices[0], node.value)
        case "Var" if isinstance(node.type_annotation, tvm.ir.PointerType) and node.name == "t":
            return "start_of", (node,)
        case "Call":
            name = node.op.name.removeprefix("tir.").replace("_pure", "")
            arguments = list(node.args)
            if name == "call_extern" and arguments[0].value in _HELPERS:
                return _HELPERS[arguments[0].value], arguments[1:]
            return _OPERATORS.get(name, name), arguments
        case kind:
            return kind, (node.a, node.b) if hasattr(node, "b") else ()


def type_name_of(expr: Any) -> str:
    return str(expr.dtype)


def identity(node: Any) -> int:
    return int(node.handle.value)
