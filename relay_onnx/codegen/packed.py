"""Lowering a PrimFunc from a Relax module with TVM's own passes."""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from relay_onnx.codegen import calls, tir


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
    return tir.function(packed.params, calls.outlined(name, body))
