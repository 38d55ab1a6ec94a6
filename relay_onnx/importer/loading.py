"""Reading a model from a path, bytes or a ModelProto."""

import os
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError

from relay_onnx.errors import InputError, ModelError

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto


def load_model(source: ModelSource) -> tuple[onnx.ModelProto, Path | None]:
    """The model, with its external data left unread, and the folder that holds that data."""
    if isinstance(source, onnx.ModelProto):
        return _with_graph(source, "the ModelProto"), None
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source), "the data"), None
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    path = Path(source).expanduser()
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    return _parse(data, str(path)), path.absolute().parent


def _parse(data: bytes, what: str) -> onnx.ModelProto:
    try:
        return _with_graph(onnx.ModelProto.FromString(data), what)
    except DecodeError:
        raise ModelError(f"{what} is not an ONNX model, or is truncated") from None


def _with_graph(model: onnx.ModelProto, what: str) -> onnx.ModelProto:
    if not model.HasField("graph"):
        raise ModelError(f"{what} is not an ONNX model: it holds no graph")
    return model
