"""The graph's inputs and outputs: what the model declares, what the caller overrides, and what is computed."""

import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from relay_onnx.core import Dim, Shape, TensorType, Value, dims, dtypes, ops
from relay_onnx.core.dtypes import DType
from relay_onnx.core.signature import Port
from relay_onnx.errors import InputError, ModelError, UnsupportedError
from relay_onnx.importer.tensors import dtype_of


def _listing(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _is_size(size: Any) -> bool:
    return isinstance(size, numbers.Integral) and not isinstance(size, bool) and 0 <= int(size) <= dims.MAX_SIZE


def _parse_dtype(dtype: Any, what: str) -> DType:
    try:
        parsed: DType = np.dtype(dtype if isinstance(dtype, type | np.dtype) else str(dtype))
    except TypeError:
        raise InputError(f"{dtype!r}, given for {what}, is not a dtype") from None
    if not (dtypes.is_float(parsed) or dtypes.is_integer(parsed) or parsed == dtypes.BOOL):
        raise InputError(f"{dtype!r}, given for {what}, is not a numeric dtype")
    return parsed


class Inputs:
    """Declares the graph's inputs, with the caller's `shape`, `dtype` and `constants` applied."""

    def __init__(
        self,
        declared: Sequence[onnx.ValueInfoProto],
        shape: Mapping[str, Any] | None,
        dtype: Any,
        constants: Mapping[str, Any] | None,
    ) -> None:
        for argument, given in (("shape", shape), ("constants", constants)):
            if given is not None and not isinstance(given, Mapping):
                raise InputError(f"`{argument}` must be a dict keyed by name, not {type(given).__name__}")
        self.shapes = {name: size for name, size in (shape or {}).items() if not isinstance(size, numbers.Number)}
        self.dtypes = dict(dtype) if isinstance(dtype, Mapping) else {}
        self.default_dtype = _parse_dtype("float32" if isinstance(dtype, Mapping | None) else dtype, "`dtype`")
        self.constants = dict(constants or {})
        self.named_dims: dict[str, Dim] = {}
        self.values: list[Value] = []
        self.ports: list[Port] = []

        names = [info.name for info in declared]
        dim_names = dict.fromkeys(dim.dim_param for info in declared for dim in info.type.tensor_type.shape.dim)
        for argument, given in (("shape", self.shapes), ("dtype", self.dtypes), ("constants", self.constants)):
            for name in set(given) - set(names):
                raise InputError(
                    f"`{argument}` names {name!r}, which is not an input; the inputs are {_listing(names)}"
                )
        for name, size in (shape or {}).items():
            if name in self.shapes:
                continue
            if not name or name not in dim_names:
                open_dims = _listing(filter(None, dim_names))
                raise InputError(f"`shape` gives a size to {name!r}, which is not an open dim; those are {open_dims}")
            if not _is_size(size):
                raise InputError(f"the size of the dim {name!r} must be a non-negative integer, not {size!r}")
            self.named_dims[name] = int(size)

    def declare(self, info: onnx.ValueInfoProto) -> Any:
        """The value that the graph computes with."""
        name, tensor = info.name, info.type.tensor_type
        if info.type.WhichOneof("value") not in ("tensor_type", None):
            raise UnsupportedError(f"the input {name!r} is a {info.type.WhichOneof('value')}, which is not supported")
        declared = dtype_of(tensor.elem_type) if tensor.elem_type else None
        if name in self.constants:
            return self._frozen(name, tensor, declared)
        fed = _parse_dtype(self.dtypes[name], repr(name)) if name in self.dtypes else declared or self.default_dtype
        if fed == dtypes.STRING:
            raise UnsupportedError(f"the input {name!r} holds strings, which are not supported at run time")
        value = Value(TensorType(self._shape(name, tensor), fed), name=name)
        self.values.append(value)
        self.ports.append(Port.of(name, value.type))
        return value.astype(declared or fed)

    def _frozen(self, name: str, tensor: onnx.TypeProto.Tensor, declared: DType | None) -> Value:
        try:
            array = np.array(self.constants[name])
            converted = array.astype(declared or array.dtype)
        except (TypeError, ValueError) as error:
            raise InputError(f"the constant for {name!r} is not an array of {declared}: {error}") from None
        if converted.dtype.kind in "iub" and not np.array_equal(converted, array):
            raise InputError(f"the constant for {name!r} has values that {converted.dtype.name} cannot hold")
        if not _fits(array.shape, tensor):
            raise InputError(f"the constant for {name!r} has the shape {list(array.shape)}, not {_declared(tensor)}")
        return ops.constant(converted)

    def _shape(self, name: str, tensor: onnx.TypeProto.Tensor) -> Shape:
        if name not in self.shapes:
            if not tensor.HasField("shape"):
                raise InputError(f"the model gives no shape for the input {name!r}; pass shape={{{name!r}: (...)}}")
            return tuple(self._dim(size, name, axis) for axis, size in enumerate(_declared(tensor)))
        given = self.shapes[name]
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise InputError(f"the shape of {name!r} must be a sequence of sizes, not {given!r}")
        shape = tuple(self._dim(size, name, axis) for axis, size in enumerate(given))
        if tensor.HasField("shape") and len(shape) != len(tensor.shape.dim):
            raise InputError(f"the shape of {name!r} must have the rank of {_declared(tensor)}, but is {list(shape)}")
        if not _fits(shape, tensor):
            warnings.warn(f"the input {name!r} is declared as {_declared(tensor)}; using {list(shape)}", stacklevel=2)
        return shape

    def _dim(self, size: Any, name: str, axis: int) -> Dim:
        size = getattr(size, "value", size)  # TVM's IntImm
        if _is_size(size):
            return int(size)
        if size is None or type(size).__name__ == "Any" or size in (-1, "", "?", "-1"):  # Any is Relay's open dim
            size = f"{name}[{axis}]"
        if not isinstance(size, str):
            raise InputError(f"{size!r} in the shape of {name!r} is not a size, a dim's name, or None for an open dim")
        return self.named_dims.setdefault(size, dims.Symbol(size).dim)


def _declared(tensor: onnx.TypeProto.Tensor) -> list[int | str]:
    is_fixed = [dim.HasField("dim_value") and dim.dim_value >= 0 for dim in tensor.shape.dim]
    return [
        dim.dim_value if fixed else dim.dim_param or "?" for dim, fixed in zip(tensor.shape.dim, is_fixed, strict=True)
    ]


def _fits(shape: Sequence[Dim], tensor: onnx.TypeProto.Tensor) -> bool:
    declared = _declared(tensor)
    return not tensor.HasField("shape") or (
        len(shape) == len(declared)
        and all(a == b for a, b in zip(shape, declared, strict=True) if isinstance(a, int) and isinstance(b, int))
    )


def declare_output(info: onnx.ValueInfoProto, value: Any) -> tuple[Port, list[Value]]:
    """The port of an output, and the tensors that carry it. The computed type overrules the declared one."""
    if not isinstance(value, Value):
        raise ModelError(f"the output {info.name!r} is not a tensor")
    if value.dtype == dtypes.STRING:
        raise UnsupportedError(f"the output {info.name!r} holds strings, which are not supported at run time")
    tensor = info.type.tensor_type
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else value.dtype
    if dtype != value.dtype or not _fits(value.shape, tensor):
        declared = f"{dtype.name}{_declared(tensor)}"
        warnings.warn(f"the output {info.name!r} is declared as {declared}, but is {value.type}", stacklevel=2)
    return Port.of(info.name, value.type), [value]
