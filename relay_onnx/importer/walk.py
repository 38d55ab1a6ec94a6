"""The walk over a graph's nodes, into its subgraphs and into functions."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto

from relay_onnx.core import Value, ops
from relay_onnx.core.primitive import originating
from relay_onnx.errors import Error, ModelError, UnsupportedError
from relay_onnx.importer import calling, ordering
from relay_onnx.importer.folder import Folder
from relay_onnx.importer.forks import convert_in_order
from relay_onnx.importer.registry import canonical_domain, find_converter, find_schema, qualified
from relay_onnx.importer.tensors import code_of, read_sparse, read_tensor

MAX_NESTING = 48
"""How deep subgraphs and function calls may nest."""

FunctionKey: TypeAlias = tuple[str, str, str]
"""The domain, the name and the overload."""


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {canonical_domain(entry.domain): entry.version for entry in imports}
    for domain, version in opsets.items():
        if not 0 <= version < 2**31:
            raise ModelError(f"{version} is not a version of the opset {domain or 'ai.onnx'!r}")
    return opsets


def declared_ranks(graph: onnx.GraphProto) -> dict[str, int]:
    tensors = {info.name: info.type.tensor_type for info in (*graph.value_info, *graph.output)}
    return {name: len(tensor.shape.dim) for name, tensor in tensors.items() if tensor.HasField("shape")}


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute. Calling it converts its nodes in the current core graph, and gives its outputs."""

    proto: onnx.GraphProto
    scope: Scope

    @functools.cached_property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        """Up to IR version 3, a graph lists its initializers among them too."""
        weights = {tensor.name for tensor in self.proto.initializer}
        return [info for info in self.proto.input if info.name not in weights]

    def __call__(self, *inputs: Any) -> list[Any]:
        if len(inputs) != len(self.inputs):
            raise ModelError(f"the subgraph {self.proto.name!r} takes {len(self.inputs)} inputs, not {len(inputs)}")
        values = self.scope.initializers(self.proto)
        values.update(zip((info.name for info in self.inputs), inputs, strict=True))
        inner = self.scope.nested(values=self.scope.values.new_child(values))
        return inner.convert(self.proto.node, [info.name for info in self.proto.output], declared_ranks(self.proto))


@dataclass(frozen=True)
class Scope:
    """Where nodes are converted: the values in sight by their ONNX names, and what operator names mean."""

    opsets: Mapping[str, int]
    functions: Mapping[FunctionKey, onnx.FunctionProto]
    folder: Folder | None
    values: ChainMap[str, Any] = field(default_factory=ChainMap)
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The attributes that the function being expanded was called with."""
    caller: str = ""
    depth: int = 0

    def nested(self, **changes: Any) -> Scope:
        if self.depth >= MAX_NESTING:
            raise ModelError(f"subgraphs and functions nest more than {MAX_NESTING} deep; is a function recursive?")
        return replace(self, depth=self.depth + 1, **changes)

    def initializers(self, graph: onnx.GraphProto) -> dict[str, Any]:
        dense = {tensor.name: read_tensor(tensor, self.folder) for tensor in graph.initializer}
        sparse = {tensor.values.name: read_sparse(tensor, self.folder) for tensor in graph.sparse_initializer}
        return {name: ops.constant(array) for name, array in (dense | sparse).items()}

    def convert(
        self,
        nodes: Sequence[onnx.NodeProto],
        outputs: Sequence[str],
        ranks: Mapping[str, int] | None = None,
        are_ports: bool = False,
    ) -> list[Any]:
        """See `convert_in_order`."""
        convert_in_order(self, ordering.needed_in_order(nodes, outputs), outputs, ranks or {}, are_ports)
        return [self._lookup(name) for name in outputs]

    def child(self) -> Scope:
        """One in which further values can be defined, and forgotten again."""
        return replace(self, values=self.values.new_child())

    def origin(self, node: onnx.NodeProto) -> str:
        return self.caller or ordering.label(node)

    def define(self, node: onnx.NodeProto) -> None:
        """Convert one node, and name its results."""
        try:
            with originating(self.origin(node)):
                results = [ops.abbreviated(x) if isinstance(x, Value) else x for x in self._convert_node(node)]
            for position, output in enumerate(node.output):
                if output and (position >= len(results) or results[position] is None):
                    raise ModelError(f"it names an output at position {position}, which it does not produce")
        except Error as error:
            raise self.located(error, node) from error.__cause__
        except (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError) as error:
            cause = ModelError(f"its inputs or attributes are malformed ({type(error).__name__}: {error})")
            raise self.located(cause, node) from error
        self.values.update((output, result) for output, result in zip(node.output, results, strict=False) if output)

    def located(self, error: Error, node: onnx.NodeProto) -> Error:
        """Name the innermost node that the model itself holds, once."""
        if not hasattr(error, "node") and not self.caller:
            domain = canonical_domain(node.domain)
            operator = f"{qualified(domain, node.op_type)}, opset {self.opsets.get(domain, 1)}"
            error.args = (f"node {ordering.label(node)!r} ({operator}): {error}",)
            error.node = ordering.label(node)  # type: ignore[attr-defined]
        return error

    def _lookup(self, name: str) -> Any:
        if name not in self.values:
            raise ModelError(f"the value {name!r} is used but never defined")
        return self.values[name]

    def _convert_node(self, node: onnx.NodeProto) -> list[Any]:
        domain = canonical_domain(node.domain)
        opset = self.opsets.get(domain, 1)
        inputs = [self._lookup(name) if name else None for name in node.input]
        attributes = self._attributes(node.attribute)
        converter = find_converter(domain, node.op_type, opset)
        function = self.functions.get(_function_key(node))
        if function is not None:
            return self._expand(function, inputs, attributes, self.caller)

        schema = find_schema(domain, node.op_type, opset)
        specs = schema.attributes.values() if schema else ()
        defaults = self._attributes(spec.default_value for spec in specs if spec.default_value.name)
        if converter:
            info = calling.NodeInfo(node.op_type, opset, tuple(map(bool, node.output)))
            return calling.call(converter, schema, info, inputs, attributes, defaults)
        if not schema or not _has_body(schema):
            raise UnsupportedError(f"{qualified(domain, node.op_type)} is not supported")
        if unknown := set(attributes) - set(schema.attributes):
            raise ModelError(f"unknown attribute {min(unknown)!r}")
        body = _body(schema, opset, self._resolved(node), inputs)
        return self._expand(body, inputs, defaults | attributes, self.origin(node))

    def _expand(self, function: onnx.FunctionProto, inputs: list[Any], given: dict[str, Any], caller: str) -> list[Any]:
        if len(inputs) > len(function.input):
            raise ModelError(f"it has {len(inputs)} inputs, but takes at most {len(function.input)}")
        inner = self.nested(
            opsets={**self.opsets, **opsets_of(function.opset_import)},
            values=ChainMap(dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))),
            arguments=self._attributes(function.attribute_proto) | given,
            caller=caller,
        )
        return inner.convert(function.node, function.output)

    def _resolved(self, node: onnx.NodeProto) -> onnx.NodeProto:
        """The node with references to a function's attributes replaced by what they refer to."""
        resolved = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=node.input, output=node.output)
        for attribute in filter(_is_meant, node.attribute):
            if not attribute.ref_attr_name:
                resolved.attribute.append(attribute)
            elif attribute.ref_attr_name in self.arguments:
                resolved.attribute.append(
                    onnx.helper.make_attribute(attribute.name, self.arguments[attribute.ref_attr_name])
                )
        return resolved

    def _attributes(self, attributes: Iterable[AttributeProto]) -> dict[str, Any]:
        found = {}
        for attribute in filter(_is_meant, attributes):
            if not attribute.ref_attr_name:
                found[attribute.name] = self._decoded(onnx.helper.get_attribute_value(attribute))
            elif attribute.ref_attr_name in self.arguments:
                found[attribute.name] = self.arguments[attribute.ref_attr_name]
        return found

    def _decoded(self, value: Any) -> Any:
        match value:
            case bytes():
                return value.decode(errors="replace")
            case [int() | float(), *_]:  # a forest has millions
                return value
            case list():
                return [self._decoded(item) for item in value]
            case onnx.TensorProto():
                return read_tensor(value, self.folder)
            case onnx.SparseTensorProto():
                return read_sparse(value, self.folder)
            case onnx.GraphProto():
                return Subgraph(value, self)
        return value

    def unsupported(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> dict[str, list[str]]:
        """Each operator that cannot be converted, with the nodes that use it."""
        missing: dict[str, list[str]] = {}
        for operator, node in self._unsupported(nodes, outputs, set()):
            missing.setdefault(operator, []).append(node)
        return missing

    def _unsupported(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], visited: set[FunctionKey]
    ) -> Iterator[tuple[str, str]]:
        for node in ordering.needed_in_order(nodes, outputs):
            domain = canonical_domain(node.domain)
            opset = self.opsets.get(domain, 1)
            key = _function_key(node)
            if (function := self.functions.get(key)) is not None:
                if key not in visited:
                    visited.add(key)
                    inner = self.nested(opsets={**self.opsets, **opsets_of(function.opset_import)})
                    yield from inner._unsupported(function.node, function.output, visited)
            elif not find_converter(domain, node.op_type, opset) and not _has_body(
                find_schema(domain, node.op_type, opset)
            ):
                yield f"{qualified(domain, node.op_type)} (opset {opset})", ordering.label(node)
            for graph in ordering.subgraphs(node):
                yield from self.nested()._unsupported(graph.node, [info.name for info in graph.output], visited)

    def expanded_nodes(self, nodes: Iterable[onnx.NodeProto], sizes: dict[FunctionKey, int] | None = None) -> int:
        """How many nodes the calls of the model's own functions stand for. Each function is counted through once."""
        sizes = {} if sizes is None else sizes
        total = 0
        for node in nodes:
            key = _function_key(node)
            if key in self.functions and key not in sizes:
                sizes[key] = 0  # recursion is reported when it is converted
                body = self.functions[key].node
                sizes[key] = ordering.count(body) + self.nested().expanded_nodes(body, sizes)
            total += sizes.get(key, 0)
            total += sum(self.nested().expanded_nodes(graph.node, sizes) for graph in ordering.subgraphs(node))
        return total


def _is_meant(attribute: AttributeProto) -> bool:
    """ONNX reserves names that start with two underscores for tools' own notes."""
    return not attribute.name.startswith("__")


def _function_key(node: onnx.NodeProto) -> FunctionKey:
    return canonical_domain(node.domain), node.op_type, node.overload


def _has_body(schema: Any) -> bool:
    return schema is not None and bool(schema.has_function or schema.has_context_dependent_function)


def _body(schema: Any, opset: int, node: onnx.NodeProto, inputs: Sequence[Any]) -> onnx.FunctionProto:
    """The function that the schema defines the operator by."""
    versions = schema.all_function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if version in schema.function_opset_versions:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    types = [_type_proto(value).SerializeToString() for value in inputs]
    body = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    function = onnx.FunctionProto.FromString(body)
    if not function.output:
        raise UnsupportedError("its definition in onnx does not cover these inputs and attributes")
    return function


def _type_proto(value: Any) -> onnx.TypeProto:
    if not isinstance(value, Value):
        return onnx.TypeProto()
    shape = [dim if isinstance(dim, int) else str(dim) for dim in value.shape]
    return onnx.helper.make_tensor_type_proto(code_of(value.dtype), shape)
