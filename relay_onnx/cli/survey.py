"""The facts about an ONNX model that `inspect` prints. Most can be had even of one that cannot be compiled."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

import onnx
import onnx_ir

from relay_onnx.cli.sources import Source
from relay_onnx.core import Dim, Graph, Node, dims
from relay_onnx.core.rewrite import decompose
from relay_onnx.elements import name_of
from relay_onnx.errors import InputError, UnsupportedError
from relay_onnx.importer import fed_inputs, import_model, load_model
from relay_onnx.importer.containers import declared_map, declared_type
from relay_onnx.importer.model import top_scope
from relay_onnx.importer.ordering import subgraphs
from relay_onnx.importer.registry import canonical_domain, qualified
from relay_onnx.importer.walk import opsets_of
from relay_onnx.signature import ANY_RANK, Port


def survey(source: Source) -> dict[str, Any]:
    model, folder = load_model(source.path)
    graphs = list(_with_subgraphs([model.graph, *model.functions]))
    nodes = [node for graph in graphs for node in graph.node]
    tensors = [tensor for graph in graphs for tensor in getattr(graph, "initializer", ())]
    tensors += [attribute.t for node in nodes for attribute in node.attribute if attribute.HasField("t")]
    operators = Counter(qualified(canonical_domain(node.domain), node.op_type) for node in nodes)
    facts: dict[str, Any] = {
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "opsets": {domain or "ai.onnx": version for domain, version in opsets_of(model.opset_import).items()},
        "operators": dict(operators.most_common()),
        "parameters": sum(math.prod(tensor.dims) for tensor in tensors),
        "parameter_bytes": sum(map(_byte_size, tensors)),
        "unsupported": {},
    }
    try:
        facts["unsupported"] = top_scope(model, folder).unsupported(
            model.graph.node, [o.name for o in model.graph.output]
        )
        imported = import_model(source.path, **source.options)
    except (InputError, UnsupportedError) as error:
        inputs = list(map(_declared_port, fed_inputs(model)))
        outputs = list(map(_declared_port, model.graph.output))
        facts |= {"flops": None, "problem": str(error)}
    else:
        inputs = list(imported.signature.inputs)
        outputs = list(imported.signature.outputs)
        facts |= {"flops": _flops(imported.graph), "problem": None}
    return facts | {"inputs": list(map(asdict, inputs)), "outputs": list(map(asdict, outputs))}


def _with_subgraphs(graphs: Iterable[Any]) -> Iterator[Any]:
    for graph in graphs:
        yield graph
        for node in graph.node:
            yield from _with_subgraphs(subgraphs(node))


def _byte_size(tensor: onnx.TensorProto) -> int:
    try:
        return math.ceil(math.prod(tensor.dims) * onnx_ir.DataType(tensor.data_type).itemsize)
    except (TypeError, ValueError):  # strings
        return sum(map(len, tensor.string_data))


def _declared_port(info: onnx.ValueInfoProto) -> Port:
    try:
        kind, tensor = declared_type(info.type, info.name)
        dtype = name_of(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        entries = declared_map(info.type)
        key_dtype = None if entries is None else name_of(onnx.helper.tensor_dtype_to_np_dtype(entries.key_type))
    except (KeyError, UnsupportedError):
        return Port(info.name, "?", ANY_RANK)
    shape = tuple(dim.dim_value if dim.HasField("dim_value") else dim.dim_param or "?" for dim in tensor.shape.dim)
    return Port(info.name, dtype, shape if tensor.HasField("shape") else ANY_RANK, kind, key_dtype)


def _multiplications(node: Node) -> Dim | None:
    match node.op.name:
        case "matmul" | "integer_matmul":
            return node.output.size * node.inputs[0].shape[-1]
        case "conv" | "integer_conv":
            return node.output.size * dims.product(node.inputs[1].shape[1:])
        case "conv_transpose":
            return node.inputs[0].size * dims.product(node.inputs[1].shape[1:])
    return None


def _flops(graph: Graph) -> int | None:
    """Two for each multiplication in a matrix product or a convolution. Each subgraph counts once."""
    nodes = decompose(graph, keeps=lambda node: _multiplications(node) is not None).walk()
    total = 2 * sum(count for count in map(_multiplications, nodes) if count is not None)
    return total if isinstance(total, int) else None
