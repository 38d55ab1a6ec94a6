"""How compiled code reaches the runtime in runtime/native/library. Every function has the context, and may fail."""

from collections.abc import Sequence
from typing import Any

from relay_onnx.codegen import tir
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.terms import Term
from relay_onnx.core import ops
from relay_onnx.core.dtypes import INT32, INT64


def runtime_call(context: Any, name: str, result: str, *arguments: Any) -> Any:
    return tir.call_extern(result, f"relay_onnx_{name}", context, *arguments)


def perform(code: Code, name: str, *arguments: Any) -> None:
    """Make a call that cannot fail."""
    code.emit(tir.Evaluate(runtime_call(code.context, name, "void", *arguments)))


def give_up() -> Any:
    """Return -1 from the function. The context holds the reason."""
    return tir.Evaluate(tir.tvm_throw_last_error())


def give_up_if(code: Code, has_failed: Term) -> None:
    with code.when(has_failed):
        code.emit(give_up())


def succeed(code: Code, call: Any) -> None:
    """Make a call that gives 0 on success."""
    give_up_if(code, ~code.let(call, INT32).equals(0))


def refusal(context: Any, pieces: Sequence[object], sizes: Any) -> Any:
    """Give up, with an error for the user. Each piece that is not text is the next of the int64s at `sizes`."""
    text = "".join(piece.replace("%", "%%") if isinstance(piece, str) else "%d" for piece in pieces)
    call = runtime_call(context, "refuse", "void", tir.StringImm(text), sizes)
    return tir.SeqStmt([tir.Evaluate(call), give_up()])


def require(code: Code, condition: Term, message: ops.Message) -> None:
    with code.when(~condition):
        dims = [piece for piece in message if not isinstance(piece, str)]
        sizes = code.local(len(dims) or 1, INT64)
        for position, dim in enumerate(dims):
            sizes[position] = code.index(dim)
        code.emit(refusal(code.context, message, sizes.address()))


def on_pool(context: Any, parallel_loop: Any) -> Any:
    """TVM gives the pool only a loop's variables, in the order of their first use. So this uses the context first."""
    body = tir.SeqStmt([tir.Evaluate(tir.as_number(context)), parallel_loop])
    return tir.AttrStmt(0, "pragma_parallel_launch_point", tir.IntImm("int32", 1), body)


def outlined(name: str, body: Any) -> Any:
    """As a function that is never inlined.

    TVM tells LLVM that different arrays never overlap, which holds within a kernel but not between kernels.
    """
    return tir.AttrStmt(0, "compute_scope", tir.StringImm(f"{name}_body"), body)


def importing(source: str, body: Any) -> Any:
    """With the functions of some LLVM code linked into the module."""
    return tir.AttrStmt(0, "pragma_import_llvm", tir.StringImm(source), body)
