"""Importing a whole model."""

import contextlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import onnx

from relay_onnx.core import Graph, Value, dims, dtypes, ops
from relay_onnx.core.dtypes import Array
from relay_onnx.core.examples import example_sizes
from relay_onnx.core.primitive import SYMBOLIC_ELEMENTS, tracing
from relay_onnx.core.rewrite import ancestry
from relay_onnx.errors import InputError, ModelError, UnsupportedError
from relay_onnx.importer.folder import Folder
from relay_onnx.importer.forks import taking_usual_answers, warning_of_refusals
from relay_onnx.importer.loading import ModelSource, load_model, source_sha256
from relay_onnx.importer.operands import ConstantRequired
from relay_onnx.importer.ports import Inputs, declare_output
from relay_onnx.importer.registry import canonical_domain
from relay_onnx.importer.squeezing import SqueezedOutput
from relay_onnx.importer.walk import Scope, declared_ranks, opsets_of
from relay_onnx.passes.blockwise import keep_blocks_packed
from relay_onnx.passes.namesakes import equal_axes, tie_namesakes
from relay_onnx.passes.patterns import simplify
from relay_onnx.passes.trees import merge_trees
from relay_onnx.signature import Port, Signature

MAX_EXPANDED_NODES = 1_000_000
"""How many nodes a model's functions may expand to. A few lines of nested calls can stand for billions."""


@dataclass(frozen=True)
class Imported:
    graph: Graph
    """Its inputs are the signature's inputs, then its params."""
    signature: Signature
    params: dict[str, Array]


def import_model(
    source: ModelSource,
    shape: Mapping[str, Any] | None = None,
    dtype: Any = None,
    opset: int | None = None,
    freeze_params: bool = True,
    constants: Mapping[str, Any] | None = None,
) -> Imported:
    model, folder = load_model(source)
    if not model.graph.output:
        raise ModelError("the graph has no outputs")
    _refuse_unsupported(top_scope(model, folder, opset), model.graph)

    @warning_of_refusals()
    def attempt(trusts_names: bool) -> Imported:
        frozen: set[str] = set()
        while True:
            scope = top_scope(model, folder, opset)
            weights = scope.initializers(model.graph)
            free = set() if freeze_params else {name for name, value in weights.items() if _is_weight(value)} - frozen
            inputs = Inputs(model.graph.input, shape, dtype, constants, trusts_names)
            try:
                imported = _convert(model.graph, scope, weights, free, inputs)
                structural = _sizing_params(imported)
            except ConstantRequired as error:
                if not (structural := free.intersection(error.inputs)):
                    raise
            if not structural:
                return imported
            frozen |= structural

    with ThreadPoolExecutor(1) as background:
        checksum = background.submit(source_sha256, source)
        imported = _assuming_least(attempt)
    metadata = tuple((_text(entry.key), _text(entry.value)) for entry in model.metadata_props)
    signature = replace(imported.signature, source_sha256=checksum.result(), metadata=metadata)
    return replace(imported, signature=signature)


def _assuming_least(attempt: Callable[[bool], Imported]) -> Imported:
    """A converter may have to know what only trusting the dims' names tells, or only the usual case of each fork."""
    try:
        return attempt(False)
    except (ModelError, UnsupportedError):
        for assumption in (contextlib.nullcontext, taking_usual_answers):
            with contextlib.suppress(ModelError, UnsupportedError), assumption():
                return attempt(True)
        raise


def _text(field: str | bytes) -> str:
    """protobuf gives bytes for a string that is not UTF-8."""
    return field.decode(errors="replace") if isinstance(field, bytes) else field


def _sizing_params(imported: Imported) -> set[str]:
    """The params that decide a size with no help from an input's elements, as the scales of a Resize do."""
    if not imported.params:
        return set()
    sizes = (node.inputs[0] for node in imported.graph.walk() if node.op is ops.BIND_DIM)
    sources = ({source.name for source in ancestry(size)[1]} for size in sizes)
    return {name for names in sources if names <= imported.params.keys() for name in names}


def top_scope(model: onnx.ModelProto, folder: Folder | None, opset: int | None = None) -> Scope:
    opsets = {"": 1} | opsets_of(model.opset_import)
    if opset is not None:
        if not isinstance(opset, int) or opset < 1:
            raise InputError(f"`opset` must be a positive integer, not {opset!r}")
        opsets[""] = opset
    if opsets[""] > (newest := onnx.defs.onnx_opset_version()):
        raise UnsupportedError(f"the model uses opset {opsets['']}, and the installed onnx knows those up to {newest}")
    functions = {(canonical_domain(f.domain), f.name, f.overload): f for f in model.functions}
    return Scope(opsets, functions, folder)


def _refuse_unsupported(scope: Scope, graph: onnx.GraphProto) -> None:
    missing = scope.unsupported(graph.node, [info.name for info in graph.output])
    if missing:
        lines = [
            f"\n  {operator}: node {nodes[0]!r}" + (f" and {len(nodes) - 1} more" if nodes[1:] else "")
            for operator, nodes in sorted(missing.items())
        ]
        if any(operator.startswith("com.microsoft.nchwc.") for operator in missing):
            lines.append("\nonnxruntime writes com.microsoft.nchwc for one processor; use the model that it optimised")
        raise UnsupportedError(f"these operators are not supported (register_op can add them):{''.join(lines)}")
    if (count := scope.expanded_nodes(graph.node)) > MAX_EXPANDED_NODES:
        raise UnsupportedError(f"the model's functions expand to {count:,} nodes; the limit is {MAX_EXPANDED_NODES:,}")


def _is_weight(value: Value) -> bool:
    """Scalars and small integer tensors are part of the graph's structure, so they are always frozen."""
    assert value.const is not None
    return value.dtype != dtypes.STRING and value.const.size > (
        1 if dtypes.is_float(value.dtype) else SYMBOLIC_ELEMENTS
    )


def _convert(proto: onnx.GraphProto, scope: Scope, weights: dict[str, Any], free: set[str], inputs: Inputs) -> Imported:
    free = free - inputs.constants.keys()
    params = {name: Value(weight.type, name=name) for name, weight in weights.items() if name in free}
    scope.values.update(weights | params)
    with tracing() as graph:
        for info in proto.input:
            if info.name not in weights or info.name in inputs.constants:
                scope.values[info.name] = inputs.declare(info)
        results = scope.convert(proto.node, [info.name for info in proto.output], declared_ranks(proto), are_ports=True)
        outputs = [declare_output(info, result, inputs) for info, result in zip(proto.output, results, strict=True)]
    graph.inputs = [*inputs.values, *params.values()]
    graph.outputs = [value for _, values in outputs for value in values]
    graph = tie_namesakes(graph, inputs.namesakes)
    signature = Signature(
        tuple(inputs.ports),
        tuple(port for port, _ in outputs),
        tuple(Port.of(name, value.type) for name, value in params.items()),
        untied=tuple(
            (position, axis)
            for position, value in enumerate(graph.inputs)
            for axis, size in enumerate(value.shape)
            if dims.as_symbol(size) in inputs.namesakes
        ),
        squeezed=tuple(
            (sum(len(tensors) for _, tensors in outputs[:position]), axis)
            for position, result in enumerate(results)
            for axis in (result.axes if isinstance(result, SqueezedOutput) else ())
        ),
        example_sizes=tuple(example_sizes(graph).items()),
        equal_axes=equal_axes(graph),
    )
    return Imported(
        merge_trees(simplify(keep_blocks_packed(graph))), signature, {name: weights[name].const for name in params}
    )
