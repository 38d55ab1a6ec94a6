"""Writing a copy of a model in which every node has the name that errors and spans know it by."""

import os
from collections.abc import Iterable
from pathlib import Path

import onnx

from relay_onnx.errors import InputError, ModelError
from relay_onnx.importer import ordering
from relay_onnx.importer.loading import ModelSource, load_model
from relay_onnx.importer.stored import stored_tensors
from relay_onnx.importer.tensors import embed, is_external

FILE_NAME = "exported_model_renamed.onnx"


def export_renamed(source: ModelSource, destination: str | os.PathLike[str]) -> None:
    """`destination` is a folder, which is made if need be, or the file itself if it ends in `.onnx`."""
    path = Path(destination).expanduser()
    path = path if path.suffix == ".onnx" else path / FILE_NAME
    if isinstance(source, str | os.PathLike) and path.exists() and path.samefile(Path(source).expanduser()):
        raise InputError(f"`export_node_renamed_model_path` would overwrite the model itself, {path}")
    original, folder = load_model(source)
    model = onnx.ModelProto()
    model.CopyFrom(original)
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        _name(nodes)

    has_external_data = folder is not None and any(map(is_external, stored_tensors(model)))
    if has_external_data:
        embed(stored_tensors(model), folder)
    data = path.with_name(f"{path.name}.data")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if has_external_data:
            data.unlink(missing_ok=True)  # onnx would append to it
        onnx.save(model, path, save_as_external_data=has_external_data, location=data.name, convert_attribute=True)
    except OSError as error:
        raise InputError(f"cannot write the renamed model to {path}: {error.strerror}") from error
    except onnx.checker.ValidationError as error:
        raise ModelError(f"cannot copy the model's external data: {error}") from error


def _name(nodes: Iterable[onnx.NodeProto]) -> None:
    for node in nodes:
        node.name = ordering.label(node)
        for graph in ordering.subgraphs(node):
            _name(graph.node)
