"""register_op: converters that users write, in terms of ONNX's own operators."""

import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx

from relay_onnx.core import Value, dims, dtypes, ops
from relay_onnx.errors import Error, InputError
from relay_onnx.importer import registry
from relay_onnx.importer.assumptions import Undecided
from relay_onnx.importer.walk import Scope

F = TypeVar("F", bound=Callable[..., Any])


def register_op(
    name: str, *, domain: str = "", since: int = 1, until: int | None = None, opset: int = 21
) -> Callable[[F], F]:
    """Make the decorated function the converter of an operator, in place of any other.

    It applies to models whose version of `domain` is from `since` up to but not including `until`. It is called as
    `function(op, *inputs, **attributes)`, where `op.Name(...)` applies a standard operator as `opset` defines it.
    """
    if not isinstance(name, str) or not name or not isinstance(domain, str):
        raise InputError('register_op takes the name of an operator: @register_op("Name", domain="com.example")')
    if not isinstance(since, int) or not (until is None or (isinstance(until, int) and since < until)):
        raise InputError(f"`since` and `until` must be a range of versions, not {since!r} and {until!r}")
    if not isinstance(opset, int) or not 1 <= opset <= onnx.defs.onnx_opset_version():
        raise InputError(f"`opset` must be from 1 to {onnx.defs.onnx_opset_version()}, not {opset!r}")

    def register(function: F) -> F:
        signature = _without_first_parameter(function)

        def convert(*inputs: Any, **attributes: Any) -> list[Any]:
            try:
                return _checked(function(_Operators(opset, convert, name), *inputs, **attributes))
            except (Error, Undecided):
                raise
            except Exception as error:
                raise InputError(f"its registered converter failed: {type(error).__name__}: {error}") from error

        convert.__signature__ = signature  # type: ignore[attr-defined]
        registry.load_builtins()  # the latest registration wins, so they must come first
        registry.converter(name, since=since, until=until, domain=domain, widen=False)(convert)
        return function

    return register


def _without_first_parameter(function: Any) -> inspect.Signature:
    try:
        return inspect.signature(functools.partial(function, None))
    except (TypeError, ValueError):
        raise InputError(f"a converter is a function whose first parameter is `op`, not {function!r}") from None


def _checked(result: Any) -> list[Any]:
    results = list(result) if isinstance(result, tuple | list) else [result]
    if result is None or any(isinstance(item, np.ndarray | np.generic | int | float | str) for item in results):
        raise InputError(f"a converter must return tensors, not {result!r}; op.Constant(value=array) makes one")
    return results


@dataclass(frozen=True)
class _Operators:
    """The `op` that a converter receives. Each attribute is a function that applies the operator of that name."""

    _opset: int
    _converter: Callable[..., Any]
    _caller: str

    def __getattr__(self, name: str) -> Callable[..., Any]:
        schema = registry.find_schema("", name, self._opset)
        if schema is None:
            raise AttributeError(f"op.{name} is not a standard ONNX operator")
        return functools.partial(self._apply, schema)

    def _apply(self, schema: onnx.defs.OpSchema, /, *inputs: Any, outputs: int | None = None, **attributes: Any) -> Any:
        values = {f"input{at}": value for at, value in enumerate(_as_tensors(inputs, schema))}
        names = [f"output{at}" for at in range(outputs or max(schema.min_output, 1))]
        given = {key: _as_attribute(value) for key, value in attributes.items()}
        node = onnx.helper.make_node(schema.name, list(values), names, **given)
        scope = Scope({"": self._opset}, {}, None, ChainMap(values), caller=self._caller)
        try:
            with registry.hiding(self._converter):  # so that a replacement can build on what it replaces
                results = scope.convert([node], names)
        except Error as error:
            error.args = (f"in op.{schema.name}: {error}",)
            raise
        return results[0] if len(results) == 1 and outputs is None else results


def _as_attribute(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return onnx.numpy_helper.from_array(value)
    return onnx.helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value


def _as_tensors(inputs: Sequence[Any], schema: onnx.defs.OpSchema) -> list[Any]:
    """Python numbers take the dtype of an input that the schema ties them to, or else int64 or float32."""
    variables = [schema.inputs[min(at, len(schema.inputs) - 1)].type_str for at in range(len(inputs))]
    bound = {variable: x.dtype for variable, x in zip(variables, inputs, strict=True) if isinstance(x, Value)}

    def as_tensor(x: Any, variable: str) -> Any:
        if isinstance(x, np.ndarray | np.generic):
            return ops.constant(np.array(x))
        if not isinstance(x, int | float | dims.Expr | list | tuple):
            return x
        tensor = ops.constant(x, dtypes.INT64 if x in ([], ()) else None)
        return tensor.astype(bound.get(variable, dtypes.FLOAT32 if dtypes.is_float(tensor.dtype) else tensor.dtype))

    return list(map(as_tensor, inputs, variables))
