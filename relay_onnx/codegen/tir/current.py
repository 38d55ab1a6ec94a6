"""TIR as TVM spells it since Relay went. A type is named as in `float32x8`, and a pointer's is `handle`."""

import functools
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import tirx as nodes

StringImm = tvm.ir.StringImm

_new_buffer = tvm.get_global_func("tirx.BufferVar")


@functools.cache
def type_named(name: str) -> Any:
    return tvm.ir.PointerType(tvm.ir.PrimType("void"), "global") if name == "handle" else tvm.ir.PrimType(name)


def variable(name: str, type_name: str) -> Any:
    return tvm.ir.Var(name, type_named(type_name))


def cell(type_name: str) -> tuple[Any, Any]:
    """A local array of one scalar or vector, and the statement that allocates it."""
    buffer = _new_buffer("t", _cell_type(type_name), None)
    return buffer, nodes.AllocBuffer(buffer)


@functools.cache
def _cell_type(type_name: str) -> Any:
    return local_array(type_name, 1, "local")[0].ty


def local_array(type_name: str, size: int, scope: str) -> tuple[Any, Any]:
    buffer = nodes.decl_buffer((nodes.IntImm("int64", size),), type_named(type_name), "local", scope=scope, layout=None)
    return buffer, nodes.AllocBuffer(buffer)


def array_at(address: Any, type_name: str, alignment: int) -> tuple[Any, Any]:
    """An array of any length, and the statement that declares it."""
    element = type_named(type_name)
    length = nodes.IntImm("int64", 1 << 60)
    buffer = nodes.decl_buffer((length,), element, "array", data_alignment=alignment, layout=None)
    return buffer, nodes.DeclBuffer(buffer, data=nodes.reinterpret(tvm.ir.PointerType(element, "global"), address))


def start_of(buffer: Any) -> Any:
    return nodes.buffer_data(buffer)


def advanced(address: Any, byte_count: Any) -> Any:
    return nodes.handle_add_byte_offset(address, byte_count)


def as_number(address: Any) -> Any:
    return nodes.reinterpret("uint64", address)


def as_address(number: Any) -> Any:
    """It also takes an address of any type."""
    return nodes.reinterpret(type_named("handle"), number)


def intrinsic(type_name: str, name: str, *arguments: Any) -> Any:
    """One of LLVM's. Only those without a result may have an effect."""
    if type_name == "void":
        return nodes.call_llvm_intrin("void", name, *arguments)
    return nodes.call_llvm_pure_intrin(type_named(type_name), name, *arguments)


def function(params: Sequence[Any], body: Any) -> Any:
    """It gives an int32, which is 0 if the body runs to its end."""
    return nodes.PrimFunc(params, nodes.SeqStmt([body, nodes.Return(nodes.IntImm("int32", 0))]), type_named("int32"))


def call(callee: Any, arguments: Sequence[Any]) -> Any:
    return tvm.ir.Call(callee, arguments, ret_ty=type_named("int32"))


def without_aliasing(kernel: Any) -> Any:
    return kernel.with_attr("tirx.noalias", True)


def compiled(functions: dict[Any, Any], host: Any) -> Any:
    return tvm.get_global_func("target.build.llvm")(tvm.IRModule(functions), host)


def assembly(module: Any) -> str:
    return str(module.inspect_source("s"))


# Reading TIR back, to print it.

_KINDS = {"handle_add_byte_offset": "advanced", "buffer_data": "start_of", "call_pure_extern": "call_extern"}


def parts(node: Any) -> tuple[str, Sequence[Any]]:
    """A node's class or the function above that made it, and its operands where the two spellings keep them apart."""
    match type(node).__name__:
        case "AllocBuffer":
            array = node.buffer.ty
            return "local_array", (node.buffer, str(array.dtype.dtype), array.shape[0].value, array.storage_scope)
        case "DeclBuffer":
            return "array_at", (node.buffer, str(node.buffer.ty.dtype.dtype), node.data.args[0])
        case "TensorLoad":
            return "BufferLoad", (node.source, node.indices[0])
        case "BufferStore":
            return "BufferStore", (node.buffer, node.indices[0], node.value)
        case "Call":
            name = node.op.name.removeprefix("tirx.")
            return _KINDS.get(name, name), list(node.args)
        case kind:
            return kind, (node.a, node.b) if hasattr(node, "b") else ()


def type_name_of(expr: Any) -> str:
    return "handle" if hasattr(expr.ty, "element_type") else str(expr.ty.dtype)


def identity(node: Any) -> int:
    return int(node.__chandle__())
