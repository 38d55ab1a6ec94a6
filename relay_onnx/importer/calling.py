"""Calling a converter for a node: matching inputs and attributes to its parameters, and widening half floats."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from relay_onnx.core import Value, dtypes, ops
from relay_onnx.errors import ModelError
from relay_onnx.importer.registry import Converter

_IGNORED_ATTRIBUTES = {"consumed_inputs"}  # a memory hint of the first opsets


@dataclass(frozen=True)
class NodeInfo:
    """What a converter that has a keyword `node` learns about the node that it converts."""

    op_type: str
    opset: int
    outputs: tuple[bool, ...]
    """For each output position, whether the node names it."""

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and self.outputs[output]


def call(
    converter: Converter,
    schema: onnx.defs.OpSchema | None,
    node: NodeInfo,
    inputs: Sequence[Any],
    attributes: dict[str, Any],
    defaults: dict[str, Any],
) -> list[Any]:
    parameters = converter.parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    keywords = {name: value for name, value in defaults.items() if name in parameters}
    for name, value in attributes.items():
        if takes_any or (name in parameters and name != "node"):
            keywords[name] = _integral(name, value) if _takes_integers(schema, name) else value
        elif name not in _IGNORED_ATTRIBUTES:
            raise ModelError(f"unknown attribute {name!r}")
    positional = [name for name, parameter in parameters.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    for name in set(positional) & set(keywords):
        is_float = np.asarray(keywords[name]).dtype == dtypes.FLOAT64 and np.size(keywords[name]) > 0
        is_empty = np.size(keywords[name]) == 0
        keywords[name] = ops.constant(
            keywords[name], dtypes.FLOAT32 if is_float else dtypes.INT64 if is_empty else None
        )
    if "node" in parameters:
        keywords["node"] = node

    arguments = list(inputs)
    while arguments and arguments[-1] is None:
        arguments.pop()
    _check_arguments(parameters, positional, arguments, keywords)
    widened = [_widened(argument) for argument in arguments] if converter.widen else arguments
    results = converter.function(*widened, **keywords)
    results = list(results) if isinstance(results, list | tuple) else [results]
    if not converter.widen:
        return results
    return [_narrowed(result, position, arguments, schema) for position, result in enumerate(results)]


def _takes_integers(schema: onnx.defs.OpSchema | None, name: str) -> bool:
    spec = schema.attributes.get(name) if schema else None
    return spec is not None and spec.type in (onnx.defs.OpSchema.AttrType.INT, onnx.defs.OpSchema.AttrType.INTS)


def _integral(name: str, value: Any) -> Any:
    """A whole number that was stored as a float is unambiguous. Anything else would fail only within TVM."""
    if isinstance(value, list | tuple) and set(map(type, value)) != {int}:
        return type(value)(_integral(name, item) for item in value)
    if isinstance(value, float) and not value.is_integer():
        raise ModelError(f"the attribute {name!r} must be an integer, not {value}")
    return int(value) if isinstance(value, float) else value


def _check_arguments(
    parameters: dict[str, inspect.Parameter], positional: list[str], arguments: list[Any], keywords: dict[str, Any]
) -> None:
    is_variadic = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values())
    if len(arguments) > len(positional) and not is_variadic:
        raise ModelError(f"it has {len(arguments)} inputs, but takes at most {len(positional)}")
    given = dict(zip(positional, arguments, strict=False))
    for name, parameter in parameters.items():
        if name in given and name in keywords:
            raise ModelError(f"{name!r} is given both as an input and as an attribute")
        is_required = parameter.default is parameter.empty and (
            name in positional or parameter.kind is parameter.KEYWORD_ONLY
        )
        if is_required and given.get(name) is None and name not in keywords:
            raise ModelError(f"the {'input' if name in positional else 'attribute'} {name!r} is missing")


def _is_half(value: Any) -> bool:
    return isinstance(value, Value) and dtypes.is_half(value.dtype)


def _widened(value: Any) -> Any:
    return value.astype(dtypes.FLOAT32) if _is_half(value) else value


def _narrowed(result: Any, position: int, inputs: list[Any], schema: onnx.defs.OpSchema | None) -> Any:
    """Round a float32 result to the type of the first input that shares its type variable, if that is a half."""
    if not isinstance(result, Value) or result.dtype != dtypes.FLOAT32 or not any(map(_is_half, inputs)):
        return result

    def variable(formals: Sequence[Any], index: int) -> str:
        return str(formals[min(index, len(formals) - 1)].type_str)

    for index, value in enumerate(inputs):
        is_alike = schema is None or variable(schema.inputs, index) == variable(schema.outputs, position)
        if is_alike and isinstance(value, Value) and dtypes.is_float(value.dtype):
            return ops.narrowed(result, value.dtype) if _is_half(value) else result
    return result
