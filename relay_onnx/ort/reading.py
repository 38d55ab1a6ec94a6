"""The part of a cold start that reads ONNX."""

from collections.abc import Collection
from typing import Any

import onnx

from relay_onnx.elements import name_of
from relay_onnx.errors import ModelError
from relay_onnx.importer.containers import declared_type
from relay_onnx.importer.folder import Folder
from relay_onnx.importer.loading import LoadedModel, fed_inputs, parse_model
from relay_onnx.importer.model import as_text, refuse_unsupported, top_scope
from relay_onnx.importer.stored import stored_tensors
from relay_onnx.importer.tensors import dtype_of, is_external
from relay_onnx.ort import errors
from relay_onnx.ort.declarations import Declarations, DeclaredPort, ModelMetadata
from relay_onnx.ort.source import Source
from relay_onnx.specializing import declared_input

_FIRST_IR_WITH_DEFAULTS = 4
"""Before it, every initializer had to be listed as an input."""

_NO_VERSION = 2**63 - 1


def load(source: Source, overridden: Collection[str] = (), unranked: Collection[str] = ()) -> LoadedModel:
    """Without the `overridden` initializers, and without the shapes of the `unranked` inputs."""
    data = source.read()
    try:
        model = parse_model(data, source.name)
    except ModelError as error:
        raise errors.InvalidProtobuf(str(error)) from None
    graph = model.graph
    for place, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.name in overridden:
            del graph.initializer[place]
        elif tensor.name in source.initializers:
            _replace(tensor, source.initializers[tensor.name])
    for info in graph.input:
        if info.name in unranked:
            info.type.tensor_type.ClearField("shape")
        for dim in info.type.tensor_type.shape.dim:
            size = source.sizes_by_name.get(dim.dim_param, source.sizes_by_denotation.get(dim.denotation.lower()))
            if size is not None and _dim(dim) != dim.dim_value:
                dim.dim_value = size
    return LoadedModel(model, Folder(source.path) if source.path else None)


def _replace(tensor: onnx.TensorProto, array: Any) -> None:
    given = onnx.numpy_helper.from_array(array, tensor.name)
    if (given.data_type, given.dims) != (tensor.data_type, tensor.dims):
        raise errors.InvalidArgument(
            f"the initializer {tensor.name!r} is {name_of(dtype_of(tensor.data_type))}{list(tensor.dims)}, "
            f"and the options give {name_of(array.dtype)}{list(array.shape)} for it"
        )
    tensor.CopyFrom(given)


def declarations_of(loaded: LoadedModel) -> Declarations:
    """Operators that cannot be compiled are refused here, since compiling may wait for the first run."""
    model, folder = loaded
    graph = model.graph
    refuse_unsupported(top_scope(model, folder), graph)
    inputs = fed_inputs(model)
    defaults = {tensor.name for tensor in graph.initializer} if model.ir_version >= _FIRST_IR_WITH_DEFAULTS else set()
    overridable = [info for info in graph.input if info.name in defaults]
    return Declarations(
        list(map(_port, inputs)),
        list(map(_port, overridable)),
        list(map(_port, graph.output)),
        {info.name: declared_input(info) for info in (*inputs, *overridable)},
        _metadata(model),
        _data_files(loaded),
    )


def _port(info: onnx.ValueInfoProto) -> DeclaredPort:
    kind, tensor = declared_type(info.type, repr(info.name))
    dtype = name_of(dtype_of(tensor.elem_type)) if kind == "tensor" and tensor.elem_type else None
    has_dims = kind in ("tensor", "optional") and tensor.HasField("shape")
    return DeclaredPort(info.name, _spelled(info.type), dtype, list(map(_dim, tensor.shape.dim)) if has_dims else None)


def _dim(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None


def _spelled(proto: onnx.TypeProto) -> str:
    match proto.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_spelled(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelled(proto.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element(proto.map_type.key_type)},{_spelled(proto.map_type.value_type)})"
    return f"tensor({_element(proto.tensor_type.elem_type)})" if proto.tensor_type.elem_type else ""


def _element(number: int) -> str:
    dtype_of(number)  # which refuses a number that is no type's
    return str(onnx.TensorProto.DataType.Name(number)).lower()


def _metadata(model: onnx.ModelProto) -> ModelMetadata:
    return ModelMetadata(
        {as_text(entry.key): as_text(entry.value) for entry in model.metadata_props},
        as_text(model.doc_string),
        as_text(model.domain),
        as_text(model.graph.doc_string),
        as_text(model.graph.name),
        as_text(model.producer_name),
        model.model_version if model.HasField("model_version") else _NO_VERSION,
    )


def _data_files(loaded: LoadedModel) -> list[str]:
    """Only files that the importer would read, so that no others are ever hashed."""
    tensors = filter(is_external, stored_tensors(loaded.proto))
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    locations = sorted({as_text(entry.value) for entry in entries if entry.key == "location"})
    for location in locations:
        what = f"the model keeps data in {location!r}"
        if loaded.folder is None:
            raise ModelError(f"{what}; pass the model's path, so that it can be found")
        loaded.folder.read(location, what)
    return locations
