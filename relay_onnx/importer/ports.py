"""The graph's inputs and outputs: what the model declares, what the caller overrides, and what is computed."""

import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from relay_onnx import strings
from relay_onnx.core import Dim, Shape, TensorType, Value, dims, dtypes, ops
from relay_onnx.core.dims import Symbol
from relay_onnx.core.dtypes import DType, name_of
from relay_onnx.errors import InputError, UnsupportedError
from relay_onnx.importer.containers import (
    Item,
    ItemLayout,
    Maps,
    Maybe,
    as_numbers,
    declared_map,
    declared_type,
    unwrapped,
)
from relay_onnx.importer.operands import InputPart
from relay_onnx.importer.sequences import Listed, Packed
from relay_onnx.importer.squeezing import SqueezedOutput
from relay_onnx.importer.tensors import dtype_of
from relay_onnx.signature import ANY_RANK, UNNAMED, Kind, Port


def _listing(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _is_size(size: Any) -> bool:
    return isinstance(size, numbers.Integral) and not isinstance(size, bool) and 0 <= int(size) <= dims.MAX_SIZE


def _parse_dtype(dtype: Any, what: str) -> DType:
    try:
        is_text = str(dtype) in ("string", "object")
        parsed: DType = (
            dtypes.STRING if is_text else np.dtype(dtype if isinstance(dtype, type | np.dtype) else str(dtype))
        )
    except TypeError:
        raise InputError(f"{dtype!r}, given for {what}, is not a dtype") from None
    if not (dtypes.is_float(parsed) or dtypes.is_integer(parsed) or parsed == dtypes.BOOL or is_text):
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
        trusts_names: bool = False,
    ) -> None:
        for argument, given in (("shape", shape), ("constants", constants)):
            if given is not None and not isinstance(given, Mapping):
                raise InputError(f"`{argument}` must be a dict keyed by name, not {type(given).__name__}")
        self.shapes = {name: size for name, size in (shape or {}).items() if not isinstance(size, numbers.Number)}
        self.dtypes = dict(dtype) if isinstance(dtype, Mapping) else {}
        self.default_dtype = _parse_dtype("float32" if isinstance(dtype, Mapping | None) else dtype, "`dtype`")
        self.constants = dict(constants or {})
        self.named_dims: dict[str, Dim] = {}
        self.namesakes: dict[Symbol, Symbol] = {}
        """For each later use that the model makes of a dim's name, the symbol of the first."""
        self._trusts_names = trusts_names
        shapes = (given for given in self.shapes.values() if isinstance(given, list | tuple))
        self._given_names = {size for given in shapes for size in given if isinstance(size, str)}
        self.values: list[Value] = []
        self.ports: list[Port] = []

        names = [info.name for info in declared]
        tensors = [declared_type(info.type, f"the input {info.name!r}")[1] for info in declared]
        dim_names = dict.fromkeys(dim.dim_param for tensor in tensors for dim in tensor.shape.dim)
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

    def declare(self, info: onnx.ValueInfoProto) -> Item | Maps:
        """What the graph computes with."""
        name = info.name
        kind, tensor = declared_type(info.type, f"the input {name!r}")
        declared = dtype_of(tensor.elem_type) if tensor.elem_type else None
        if kind == "map_sequence":
            raise UnsupportedError(f"the input {name!r} is a sequence of maps, which is not supported")
        if kind == "map" and name in self.constants:
            raise InputError(f"the input {name!r} is a map, which cannot be among the `constants`")
        if name in self.constants:
            return self._frozen(name, kind, tensor, declared)
        fed = _parse_dtype(self.dtypes[name], repr(name)) if name in self.dtypes else declared or self.default_dtype
        if declared is not None and (fed == dtypes.STRING) != (declared == dtypes.STRING):
            raise InputError(f"the input {name!r} holds {name_of(declared)}, and cannot be fed as {name_of(fed)}")
        if (entries := declared_map(info.type)) is not None:
            return self._map(name, dtype_of(entries.key_type), fed, declared or fed)
        if kind != "tensor":
            return self._container(Port(name, name_of(fed), ANY_RANK, kind), tensor, declared or fed)
        shape = self._shape(name, tensor)
        self.ports.append(Port.of(name, TensorType(shape, fed)))
        return self._part(self.ports[-1], shape, name).astype(declared or fed)

    def _part(self, part: Port, shape: Shape, port: str) -> Value:
        """One of the `Port.parts`, from new inputs of the graph."""
        first, *rest = part.tensors
        self.values.append(InputPart(TensorType(shape, np.dtype(first.dtype)), name=first.name, port=port))
        if not rest:
            return self.values[-1]
        offsets = self.values[-1]
        data = self._part(rest[0], _own_dims(rest[0]), port)
        ops.check_offsets(offsets, data, f"the input {port!r}")
        return ops.from_offsets(offsets, data)

    def _map(self, name: str, key_dtype: DType, fed: DType, dtype: DType) -> Maps:
        port = Port(name, name_of(fed), (f"{name}.length",), "map", name_of(key_dtype))
        self.ports.append(port)
        shape = _own_dims(port)
        keys, values = (self._part(part, shape, name) for part in port.parts)
        return Maps(keys, values.astype(dtype))

    def describe(self, size: Dim | None, name: str, axis: int) -> int | str:
        """An output's dim in terms of the inputs' dims or, if they do not decide it, under a name of its own."""
        if isinstance(size, int):
            return size
        if size is not None:
            named = dims.substitute(size, {symbol: first.dim for symbol, first in self.namesakes.items()})
            size = None if isinstance(named, int) else named
        is_derived = size is not None and all(symbol.dim in self.named_dims.values() for symbol in dims.symbols(size))
        return str(size) if is_derived else f"{name}[{axis}]"

    def _container(self, port: Port, tensor: onnx.TypeProto.Tensor, dtype: DType) -> Item:
        """An open dim of the elements may differ from one element to the next, so it is tied to no other."""
        element = None
        if tensor.HasField("shape") or port.name in self.shapes:
            shape = self._shape(port.name, tensor)
            element = tuple(size if isinstance(size, int) else None for size in shape)
            port = replace(port, shape=Port.of(port.name, TensorType(shape, dtype)).shape)
        self.ports.append(port)
        *flag, data, table = (self._part(part, _own_dims(part), port.name) for part in port.parts)
        content = Packed(data.astype(dtype), table, element)
        return Maybe(flag[0], content, port.kind == "optional_sequence") if flag else content

    def _frozen(self, name: str, kind: Kind, tensor: onnx.TypeProto.Tensor, dtype: DType | None) -> Item:
        given = self.constants[name]
        is_optional = kind.startswith("optional")
        is_sequence = kind.endswith("sequence")
        item: Item
        if is_optional and given is None:
            return Maybe.nothing(dtype or self.default_dtype, is_sequence)
        if not is_sequence:
            item = _constant(name, given, tensor, dtype)
        elif isinstance(given, list | tuple):
            dtype = dtype or self.default_dtype
            item = Listed(tuple(_constant(name, element, tensor, dtype) for element in given), dtype)
        else:
            raise InputError(f"the constant for the sequence {name!r} must be a list, not {type(given).__name__}")
        return Maybe.of(item) if is_optional else item

    def _shape(self, name: str, tensor: onnx.TypeProto.Tensor) -> Shape:
        if name not in self.shapes:
            if not tensor.HasField("shape"):
                raise InputError(f"the model gives no shape for the input {name!r}; pass shape={{{name!r}: (...)}}")
            return tuple(self._declared_dim(size, name, axis) for axis, size in enumerate(_declared(tensor)))
        given = self.shapes[name]
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise InputError(f"the shape of {name!r} must be a sequence of sizes, not {given!r}")
        shape = tuple(self._dim(size, name, axis) for axis, size in enumerate(given))
        if tensor.HasField("shape") and len(shape) != len(tensor.shape.dim):
            raise InputError(f"the shape of {name!r} must have the rank of {_declared(tensor)}, but is {list(shape)}")
        if not _fits(shape, tensor):
            warnings.warn(f"the input {name!r} is declared as {_declared(tensor)}; using {list(shape)}", stacklevel=2)
        return shape

    def _declared_dim(self, size: int | str, name: str, axis: int) -> Dim:
        """Exporters give one name to dims that differ, so only the graph can tell whether they must be equal."""
        first = dims.as_symbol(self.named_dims.get(str(size), 0))
        if first is None or self._trusts_names or size in self._given_names:
            return self._dim(size, name, axis)
        namesake = Symbol(first.name)
        self.namesakes[namesake] = namesake if size in UNNAMED else first
        return namesake.dim

    def _dim(self, size: Any, name: str, axis: int) -> Dim:
        size = getattr(size, "value", size)  # TVM's IntImm
        if _is_size(size):
            return int(size)
        if size is None or type(size).__name__ == "Any" or size in (-1, "", "?", "-1"):  # Any is Relay's open dim
            size = f"{name}[{axis}]"
        if not isinstance(size, str):
            raise InputError(f"{size!r} in the shape of {name!r} is not a size, a dim's name, or None for an open dim")
        return self.named_dims.setdefault(size, dims.Symbol(size).dim)


def _own_dims(port: Port) -> Shape:
    return tuple(size if isinstance(size, int) else dims.Symbol(size).dim for size in port.shape)


def _constant(name: str, given: Any, tensor: onnx.TypeProto.Tensor, dtype: DType | None) -> Value:
    try:
        array = strings.as_text(np.array(given, dtype)) if dtype == dtypes.STRING else np.array(given)
        with np.errstate(invalid="ignore"):
            converted = array.astype(dtype or array.dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"the constant for {name!r} is not an array of {dtype}: {error}") from None
    if given is None or (converted.dtype.kind in "iub" and not np.array_equal(converted, array)):
        raise InputError(f"the constant for {name!r} has values that {converted.dtype.name} cannot hold")
    if not _fits(array.shape, tensor):
        raise InputError(f"the constant for {name!r} has the shape {list(array.shape)}, not {_declared(tensor)}")
    return ops.constant(converted)


def _declared(tensor: onnx.TypeProto.Tensor) -> list[int | str]:
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor.shape.dim
    ]


def is_fixed(tensor: onnx.TypeProto.Tensor) -> bool:
    """Whether a declaration gives the rank and every dim."""
    return tensor.HasField("shape") and all(isinstance(size, int) for size in _declared(tensor))


def _fits(shape: Sequence[Dim | str], tensor: onnx.TypeProto.Tensor) -> bool:
    declared = _declared(tensor)
    return not tensor.HasField("shape") or (
        len(shape) == len(declared)
        and all(a == b for a, b in zip(shape, declared, strict=True) if isinstance(a, int) and isinstance(b, int))
    )


def declare_output(
    info: onnx.ValueInfoProto, item: Item | Maps | SqueezedOutput, inputs: Inputs
) -> tuple[Port, list[Value]]:
    """The port of an output, and the tensors that carry it. The computed type overrules the declared one."""
    name = info.name
    if isinstance(item, Maps):
        values = item.values
        shape = tuple(inputs.describe(size, name, axis) for axis, size in enumerate(values.shape))
        kind: Kind = "map" if values.rank == 1 else "map_sequence"
        return Port(name, name_of(values.dtype), shape, kind, name_of(item.keys.dtype)), as_numbers(item.keys, values)
    kind, tensor = declared_type(info.type, f"the output {name!r}")
    if isinstance(item, SqueezedOutput):  # what it declares is right for some sizes only
        item = item.tensor
        tensor = onnx.TypeProto.Tensor(elem_type=tensor.elem_type)
    if info.type.WhichOneof("value"):
        item = Maybe.of(item) if kind.startswith("optional") else unwrapped(item)
    layout = ItemLayout.of(item)
    sizes = item.shape if isinstance(item, Value) else layout.element
    shape = ANY_RANK if sizes is None else tuple(inputs.describe(size, name, axis) for axis, size in enumerate(sizes))
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else layout.dtype
    is_other_kind = bool(info.type.WhichOneof("value")) and kind != layout.kind
    if is_other_kind or dtype != layout.dtype or not (sizes is None or _fits(shape, tensor)):
        declared = _spelled(kind, dtype, _declared(tensor))
        computed = _spelled(layout.kind, layout.dtype, shape)
        warnings.warn(f"the output {name!r} is declared as {declared}, but is {computed}", stacklevel=2)
    tensors = as_numbers(item) if isinstance(item, Value) else replace(layout, ranks=None).flatten(item)
    return Port(name, name_of(layout.dtype), shape, layout.kind), tensors


def _spelled(kind: Kind, dtype: DType, shape: Sequence[int | str]) -> str:
    tensor = f"{name_of(dtype)}[{', '.join(map(str, shape))}]"
    return tensor if kind == "tensor" else f"{kind.replace('_', ' ')} of {tensor}"
