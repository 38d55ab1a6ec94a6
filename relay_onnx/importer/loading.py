"""Reading a model from a path, bytes or a ModelProto, in ONNX's binary, JSON and two text formats."""

import codecs
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, EncodeError

from relay_onnx.errors import InputError, ModelError
from relay_onnx.importer.folder import Folder
from relay_onnx.importer.ordering import subgraphs


class LoadedModel(NamedTuple):
    proto: onnx.ModelProto
    """Its external data is left unread."""
    folder: Folder | None
    """Where that data is."""


ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto | LoadedModel

_MAX_MODEL_BYTES = 2**31

_MISTAKEN_FOR_MODELS = {
    rb"\s*\Z": "is empty",
    rb"version https://git-lfs": "is a Git LFS pointer, not the model itself; fetch that with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|\?xml)": "is a web page, not a model; download the raw file",
    rb"PK\x03\x04": "is a zip archive, such as a PyTorch .pt file; unpack it, or export it with torch.onnx.export",
    rb"\x80[\x02-\x05]": "is a Python pickle, such as a PyTorch .pt file; export it with torch.onnx.export",
    rb"....ORTM": "is in onnxruntime's .ort format; use the .onnx file that it was made from",
    rb"....TFL3": "is a TensorFlow Lite model; convert it to ONNX first",
    rb'GGUF|.{4}\0{4}\{"': "holds only weights (GGUF or safetensors); export the model to ONNX first",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": "is compressed; unpack it first",
    rb"\x7fELF": "is a compiled library, not an ONNX model; use relay_onnx.load or `relay-onnx run`",
}


def load_model(source: ModelSource) -> LoadedModel:
    if isinstance(source, LoadedModel):
        return source
    if isinstance(source, onnx.ModelProto):
        return LoadedModel(_checked(source, "the ModelProto"), None)
    if isinstance(source, bytes | bytearray | memoryview):
        return LoadedModel(parse_model(bytes(source), "the data"), None)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    path = _path(source)
    try:
        if path.stat().st_size >= _MAX_MODEL_BYTES:
            raise ModelError(f"{path} is over 2 GB, which no ONNX file can be; save its weights as external data")
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    return LoadedModel(parse_model(data, str(path)), Folder(path))


def fed_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller must give, in graph order. Old exporters list the weights as inputs too."""
    graph = model.graph
    weights = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
    names = {tensor.name for tensor in weights}
    return [info for info in graph.input if info.name not in names]


def source_sha256(source: ModelSource) -> str:
    """The hash of a model's file or bytes, without external data. Empty for a pipe, or a ModelProto of over 2 GB."""
    if isinstance(source, LoadedModel):
        source = source.proto
    if isinstance(source, onnx.ModelProto):
        try:
            source = source.SerializeToString()
        except (EncodeError, ValueError):
            return ""
    if not isinstance(source, str | os.PathLike):
        return hashlib.sha256(source).hexdigest()
    if not _path(source).is_file():
        return ""
    digest = hashlib.sha256()
    with _path(source).open("rb") as file:
        while block := file.read(1 << 24):
            digest.update(block)
    return digest.hexdigest()


def _path(source: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(os.fsdecode(source)))


def parse_model(data: bytes, what: str) -> onnx.ModelProto:
    """`what` names the data in errors."""
    try:
        model = onnx.ModelProto.FromString(data)
    except (DecodeError, UnicodeError) as error:
        if "MaxDepth" in str(error):
            raise ModelError(f"{what} nests subgraphs more deeply than protobuf can read, which is about 30") from None
        model = onnx.ModelProto()
    if not model.HasField("graph"):
        for pattern, diagnosis in _MISTAKEN_FOR_MODELS.items():
            if re.match(pattern, data, re.DOTALL):
                raise ModelError(f"{what} {diagnosis}")
        model = _parse_text(data, what)
    # The opsets come after the graph, so a file that is cut between the two still parses.
    if model.ir_version >= 3 and model.HasField("graph") and not model.opset_import:
        raise ModelError(f"{what} names no opset; is it truncated?")
    return _checked(model, what)


def _parse_text(data: bytes, what: str) -> onnx.ModelProto:
    """The contents tell the format, since bytes have no file name and file names are often wrong."""
    text = _decoded(data)
    start = re.sub(r"(?m)^\s*#.*", "", text[:100_000]).lstrip()
    try:
        if start.startswith("{"):
            kind = "JSON"
            return json_format.Parse(text, onnx.ModelProto())
        if re.match(r"[a-z_]+\s*[:{]", start):
            kind = "protobuf's text format"
            return text_format.Parse(text, onnx.ModelProto())
        if re.match(r"<\s*[a-z_]+\s*:", start):
            kind = "ONNX's text syntax"
            return onnx.parser.parse_model(text)
    except Exception as error:  # each parser has errors of its own, and lets some of Python's through
        said = error.args[0].decode(errors="replace") if error.args and isinstance(error.args[0], bytes) else error
        raise ModelError(f"{what} is not a valid ONNX model in {kind}: {' '.join(str(said).split())[:300]}") from None
    raise ModelError(f"{what} is not an ONNX model, or is truncated")


def _decoded(data: bytes) -> str:
    """Empty unless the data is text, in UTF-8 or as Windows writes it."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeError:
        return ""
    return "" if "\0" in text else re.sub("\r\n?", "\n", text)


def _checked(model: onnx.ModelProto, what: str) -> onnx.ModelProto:
    if not model.HasField("graph"):
        raise ModelError(f"{what} is not an ONNX model: it holds no graph")
    for name in _names(model):
        if isinstance(name, bytes):  # what protobuf gives for a string that it cannot decode
            raise ModelError(f"{what} is damaged: the name {name!r} is not UTF-8")
    return model


def _names(model: onnx.ModelProto) -> Iterator[str | bytes]:
    yield from (entry.domain for entry in model.opset_import)
    for info in (*model.graph.input, *model.graph.output):
        yield info.name
        yield from (dim.dim_param for dim in info.type.tensor_type.shape.dim)
    yield from (tensor.name for tensor in model.graph.initializer)
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    while pending:
        for node in pending.pop().node:
            yield from (node.name, node.op_type, node.domain, *node.output)
            yield from (attribute.name for attribute in node.attribute)
            pending += subgraphs(node)
