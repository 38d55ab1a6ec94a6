"""Calling a PrimFunc that is not ours, such as one that a user's pass has added. TVM's own passes lower it."""

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from relay_onnx.codegen import calls
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.terms import Memory, Term, int32, pointer_type, prim_type
from relay_onnx.core import Dim, Node, Value
from relay_onnx.core.dtypes import INT32, INT64, UINT64
from relay_onnx.core.primitive import Primitive

FOREIGN = Primitive("foreign", lambda *_, function, arguments, types: types, is_repeatable=False)
"""The function takes the `arguments`, each a dim or None for the next operand, and then the results."""

# From TVM's FFI, and from DLPack.
_INTEGER = 1
_TENSOR = 7
_CPU = 1


def needs_tvm_runtime(function: Any) -> bool:
    """Whether it calls a packed function or another function of its module."""
    callees: list[Any] = []
    tvm_ffi.structural_walk(function.body, (tvm.ir.Call, lambda call: callees.append(call.op)))
    return any(isinstance(callee, tvm.ir.GlobalVar) or "packed" in callee.name for callee in callees)


def lowered(function: Any, name: str, host: Any) -> Any:
    """With TVM's packed signature. The context takes the place of `self`."""
    target = host.with_host(host)
    module = tvm.IRModule({name: function.with_attr("global_symbol", name).without_attr("tirx.is_entry_func")})
    pipeline, finalize, _ = tirx.get_default_tir_pipeline(target)
    with target:
        packed = finalize()(pipeline(tirx.transform.BindTarget(target)(module)))[name]
    context = packed.params[0]

    def on_our_pool(loop: Any) -> Any:
        return calls.on_pool(context, loop) if loop.kind == tirx.ForKind.PARALLEL else loop

    def as_refusal(assertion: Any) -> Any:
        text = "".join(str(part.value) for part in assertion.message_parts)
        return tirx.IfThenElse(tirx.Not(assertion.condition), calls.refusal(context, [text], context), None)

    body = tvm_ffi.structural_map(packed.body, [(tirx.For, on_our_pool), (tirx.AssertStmt, as_refusal)])
    return tirx.PrimFunc(
        packed.params, tirx.SeqStmt([calls.outlined(name, body), tirx.Return(int32(0))]), prim_type(INT32)
    )


def write_call(code: Code, function: Any, node: Node, addresses: Sequence[Any]) -> None:
    """`addresses` are those of the node's operands and results."""
    tensors = iter(zip((*node.inputs, *node.outputs), addresses, strict=True))
    arguments: list[Dim | None] = [*node.params["arguments"], *[None] * len(node.outputs)]
    packed = code.local(2 * len(arguments) + 2, INT64)
    for position, dim in enumerate(arguments):
        packed[2 * position] = _TENSOR if dim is None else _INTEGER
        packed[2 * position + 1] = (
            _word(code, _tensor(code, *next(tensors)).address()) if dim is None else code.index(dim)
        )
    pointers = [tirx.reinterpret(pointer_type(None), packed.address(at)) for at in (0, 2 * len(arguments))]
    call = tvm.ir.Call(
        function, [code.context, pointers[0], int32(len(arguments)), pointers[1]], ret_ty=prim_type(INT32)
    )
    calls.succeed(code, call)


def _word(code: Code, address: Any) -> Term:
    return Term(code, tirx.reinterpret("uint64", address), UINT64).astype(INT64)


def _tensor(code: Code, value: Value, address: Any) -> Memory:
    """A DLTensor, with its shape after it."""
    element = tvm_ffi.dtype(value.dtype.name)
    rank_and_type = value.rank | element.type_code << 32 | element.bits << 40 | 1 << 48
    head_words = 6
    tensor = code.local(head_words + value.rank, INT64)
    words = [_word(code, address), _CPU, rank_and_type, _word(code, tensor.address(head_words)), 0, 0]
    for position, word in enumerate([*words, *map(code.index, value.shape)]):
        tensor[position] = word  # type: ignore[assignment]
    return tensor
