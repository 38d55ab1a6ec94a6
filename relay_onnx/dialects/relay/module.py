"""A core graph as an IRModule."""

import json
import warnings
from typing import Any

import tvm
from tvm import relay

from relay_onnx.core import Graph, dtypes, ops
from relay_onnx.core.dtypes import Array
from relay_onnx.dialects.composites import sealed

# Importing these fills the table of rules.
from relay_onnx.dialects.relay import elementwise, layers, movement, quantized, reductions  # noqa: F401
from relay_onnx.dialects.relay.blocks import Block, ModuleWriter
from relay_onnx.dialects.relay.expressions import Expr, type_of
from relay_onnx.dialects.relay.lowering import lower
from relay_onnx.dialects.relay.rules import Config
from relay_onnx.dialects.relay.session import on_deep_stack
from relay_onnx.errors import InputError, UnsupportedError
from relay_onnx.runtime.format1.messages import StoredMessage
from relay_onnx.signature import ATTRIBUTE, Signature

CHECKS_ATTRIBUTE = "relay_onnx.checks"
"""The module attribute that holds the messages of the run-time checks, as a JSON list; see `formulas`.

If there are any, main's body is field 0 of a pair whose field 1 is the position of the first failed check, or the
length of the list. Other builds drop or ignore that field.
"""

_STATUS = relay.TensorType((), "int32")


def emit(
    graph: Graph, signature: Signature, params: dict[str, Array], config: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The module, and the params as TVM's arrays."""
    options = Config.parse(config)
    needs_vm = bool(graph.symbols()) or any(node.subgraphs for node in graph.nodes)
    has_blocks = any(node.op is ops.block_matmul for node in graph.nodes)  # spelled out, they would become floats
    graph = lower(graph, may_call=needs_vm or has_blocks)  # the graph executor has no calls
    writer = ModuleWriter(graph, options)
    ports = (*signature.input_tensors, *signature.params)
    parameters = [relay.Var(port.name, type_of(value.type)) for port, value in zip(ports, graph.inputs, strict=True)]

    def pack(outputs: list[Expr], status: Expr) -> Expr:
        result = outputs[0] if len(outputs) == 1 else relay.Tuple(outputs)
        return relay.Tuple([result, status]) if writer.messages else result

    block = Block(writer)
    block.define(graph.inputs, parameters)
    body = block.emit(graph, pack)
    main = relay.Function(parameters, relay.TupleGetItem(body, 0) if writer.messages else body)
    module = tvm.IRModule({relay.GlobalVar("main"): main, **writer.functions})
    module = module.with_attr(ATTRIBUTE, signature.to_json()).with_attr(CHECKS_ATTRIBUTE, json.dumps(writer.messages))
    arrays = {name: tvm.nd.array(array.view(dtypes.storage(array.dtype))) for name, array in params.items()}
    return sealed(typed(module)), arrays


def typed(module: Any) -> Any:
    try:
        return on_deep_stack(lambda: relay.transform.InferType()(module))
    except tvm.TVMError as error:
        raise UnsupportedError("Relay's type checker refuses this model, for the reason printed above") from error


def check_parameters(module: Any) -> None:
    signature = Signature.of(module)
    expected = [port.name for port in signature.input_tensors]
    names = [variable.name_hint for variable in module["main"].params]
    weights = names[len(expected) :]
    if names[: len(expected)] != expected or not set(weights) <= {port.name for port in signature.params}:
        raise InputError(f"main must take the inputs {expected}, then weights, but a pass has made it take {names}")


def reported_checks(module: Any) -> list[StoredMessage]:
    """The messages, if the typed module still computes their status."""
    messages: list[StoredMessage] = json.loads(str(module.attrs[CHECKS_ATTRIBUTE]))
    body = module["main"].body
    is_first_field = isinstance(body, relay.TupleGetItem) and body.index == 0
    if not messages or (is_first_field and list(body.tuple_value.checked_type.fields)[1:] == [_STATUS]):
        return messages
    warnings.warn("a pass has removed the module's run-time checks, so bad inputs go unreported", stacklevel=5)
    return []
