"""A core graph as an IRModule."""

import json
from typing import Any

import tvm
from tvm import relay

from relay_onnx.core import Graph, dtypes
from relay_onnx.core.dtypes import Array

# Importing these fills the table of rules.
from relay_onnx.dialects.relay import elementwise, layers, movement, quantized, reductions  # noqa: F401
from relay_onnx.dialects.relay.blocks import Block, ModuleWriter
from relay_onnx.dialects.relay.expressions import Expr, type_of
from relay_onnx.dialects.relay.lowering import lower
from relay_onnx.dialects.relay.rules import Config
from relay_onnx.dialects.relay.session import on_deep_stack
from relay_onnx.errors import UnsupportedError
from relay_onnx.signature import ATTRIBUTE, Signature

CHECKS_ATTRIBUTE = "relay_onnx.checks"
"""The module attribute that holds the messages of the run-time checks, as a JSON list; see `formulas`.

If there are any, main's body is field 0 of a pair whose field 1 is the position of the first failed check, or the
length of the list. Other builds drop or ignore that field.
"""


def emit(
    graph: Graph, signature: Signature, params: dict[str, Array], config: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The module, and the params as TVM's arrays."""
    options = Config.parse(config)
    graph = lower(graph)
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
    return typed(module), arrays


def typed(module: Any) -> Any:
    try:
        return on_deep_stack(lambda: relay.transform.InferType()(module))
    except tvm.TVMError as error:
        raise UnsupportedError("Relay's type checker refuses this model, for the reason printed above") from error
