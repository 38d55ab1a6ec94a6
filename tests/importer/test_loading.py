"""Files that are models in some format, files that are not, and external data."""

import gzip
import io
import os
import pickle
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest

from relay_onnx import InputError, ModelError, UnsupportedError
from relay_onnx.importer import import_model, load_model
from tests.support.caches import cached
from tests.support.checking import interpreter, parse, random

MODEL = parse("g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }")
BINARY = MODEL.SerializeToString()
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def checkpoint():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    return buffer.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["json", "textproto", "onnxtxt"])
@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
def test_text_formats_whatever_the_file_is_called(tmp_path, form, encoding):
    text = onnx.serialization.registry.get(form).serialize_proto(MODEL).decode()
    heading = "\n" if form == "json" else "# a comment\n"
    path = tmp_path / "mon modèle.onnx"
    path.write_bytes((heading + text).replace("\n", "\r\n").encode(encoding))
    for source in (path, path.read_bytes()):
        assert interpreter(source)([np.float32([10, 20])])[0].tolist() == [11, 22]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"\n<!DOCTYPE html>\n<html lang='en'>", "web page"),
        (checkpoint(), "PyTorch"),
        (pickle.dumps({"weights": 1}), "PyTorch"),
        (b"\x14\0\0\0ORTM\0\0\x0a\0", r"\.ort format"),
        (b'\x02\0\0\0\0\0\0\0{"": 1}', "safetensors"),
        (gzip.compress(BINARY, mtime=0), "compressed"),
        (b'{"architectures": ["Bert"]}', "not a valid ONNX model in JSON: .*architectures"),
        (b"{}", "holds no graph"),
        (b"ir_version: 10 graph { node {", "protobuf's text format"),
        (b"<ir_version: 10> g (float[2] x) =>", "ONNX's text syntax"),
        (BINARY.replace(b"Add", b"A\xffd"), "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_model_is_named(tmp_path, data, message):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(ModelError, match=f"model.onnx .*{message}"):
        load_model(tmp_path / "model.onnx")


def test_subgraphs_nested_beyond_protobufs_limit():
    model = onnx.ModelProto()
    graph = model.graph
    for _ in range(40):
        graph = graph.node.add().attribute.add().g
    with pytest.raises(ModelError, match="nests subgraphs more deeply"):
        load_model(model.SerializeToString())


def test_an_integer_attribute_that_is_stored_as_a_float():
    graph = "g (float[2, 3] x) => (float[2, 3] y) {{ y = Softmax<axis = {}>(x) }}"
    (node,) = import_model(parse(graph.format(0.0))).graph.nodes
    assert repr(node.params["axis"]) == "0"
    with pytest.raises(ModelError, match="'axis' must be an integer"):
        import_model(parse(graph.format(0.5)))


def test_every_truncation_is_noticed():
    for size in range(1, len(BINARY)):
        with pytest.raises(ModelError, match="truncated"):
            load_model(BINARY[:size])


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (None, InputError, "not NoneType"),
        ("nul\0.onnx", ModelError, "cannot read"),
        (parse("g (float[2] x) => (float[2] y) { a = Add(x, y) y = Neg(a) }"), ModelError, "has a cycle"),
        (parse("g (float[2] x) => (float[2] y) { y = Add(x, ghost) }"), ModelError, "'ghost' is used but never"),
        (parse("g (float[2] x) => (float[2] y) { y = Neg(x) }", opset=999), UnsupportedError, "opset 999"),
        (parse("g (float[2] x) => (float[2] y) { y = Neg(x) }", my=2**40), ModelError, "not a version of the opset"),
    ],
)
def test_broken_sources(source, error, message):
    with pytest.raises(error, match=message):
        import_model(source)


def with_external(folder, array, location="w.bin", **entries):
    """Save a model that gives back `array`, which is at offset 3 of the file w.bin."""
    tensor = onnx.numpy_helper.from_array(array, "w")
    folder.mkdir(exist_ok=True)
    (folder / "w.bin").write_bytes(b"pad" + tensor.raw_data)
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in ({"location": location, "offset": 3} | entries).items():
        tensor.external_data.add(key=key, value=str(value))
    graph = onnx.helper.make_graph([], "g", [], [onnx.ValueInfoProto(name="w")], [tensor])
    (folder / "model.onnx").write_bytes(onnx.helper.make_model(graph).SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("array", [random(2, 3), random(600, 500), np.array([1, -2, 3], ml_dtypes.int4), random(0, 2)])
def test_external_data(tmp_path, array):
    path = with_external(tmp_path / "é b", array)
    (got,) = interpreter(path)([])
    assert (got.dtype, got.shape, got.tobytes()) == (array.dtype, array.shape, array.tobytes())
    with pytest.raises(ModelError, match="pass the model's path"):
        import_model(path.read_bytes())


def test_external_data_in_a_cache_of_links(tmp_path):
    with_external(tmp_path / "blobs", random(4))
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "w.bin"):
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}")
    os.link(tmp_path / "blobs" / "w.bin", tmp_path / "deduplicated")
    np.testing.assert_array_equal(interpreter(tmp_path / "snapshot" / "model.onnx")([])[0], random(4))


@pytest.mark.parametrize("shared", [(), ("w.bin",), ("model.onnx",), ("model.onnx", "w.bin")])
def test_external_data_in_hugging_faces_cache(tmp_path, shared):
    with_external(tmp_path / "files", random(4))
    path = cached(tmp_path / "hub", tmp_path / "files", shared) / "model.onnx"
    (tmp_path / "elsewhere").symlink_to(path.parent)
    for model in (path, tmp_path / "elsewhere" / "model.onnx"):
        np.testing.assert_array_equal(interpreter(model)([])[0], random(4))


@pytest.mark.parametrize("escape", ["location", "neighbour", "unmarked", "link out", "link in"])
def test_the_shared_store_opens_nothing_else(tmp_path, escape):
    with_external(tmp_path / "private", random(4))
    secret = (cached(tmp_path / "hub", tmp_path / "private", ["w.bin"], "other") / "w.bin").resolve()
    location = f"../../../blobs/{secret.parent.name}/{secret.name}" if escape in ("location", "neighbour") else "w.bin"
    path = with_external(tmp_path / "files", random(4, seed=1), location)
    if escape == "link in":
        (tmp_path / "files" / "w.bin").unlink()
        (tmp_path / "files" / "w.bin").symlink_to(secret)
    else:
        path = cached(tmp_path / "hub", tmp_path / "files", ["model.onnx", "w.bin"]) / "model.onnx"
    if escape == "neighbour":
        beside = path.resolve().rename(secret.with_name(secret.name[:2] + "0" * 62))
        (blob,) = (blob for blob in (path.parents[2] / "blobs").iterdir() if not blob.exists())
        blob.unlink()
        blob.symlink_to(beside)
    if escape == "unmarked":
        (tmp_path / "hub" / "blobs" / ".huggingface-shared-blobs").unlink()
    if escape == "link out":
        stored = path.with_name("w.bin").resolve()
        stored.unlink()
        stored.symlink_to(tmp_path / "private" / "w.bin")
    with pytest.raises(ModelError, match="outside the model's folder"):
        import_model(path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "absent.bin"}, "'absent.bin', which is missing"),
        ({"location": "../other/w.bin"}, "outside the model's folder"),
        ({"location": "link/w.bin"}, "outside the model's folder"),
        ({"location": "{root}/other/w.bin"}, "outside the model's folder"),
        ({"location": "pointer.bin"}, "Git LFS pointer"),
        ({"offset": 4}, "too short: it has 19 bytes, and needs 20"),
        ({"offset": -1}, "does not fit"),
        ({"length": 8}, "does not fit its 16 bytes"),
        ({"offset": "three"}, "cannot read the tensor 'w'"),
    ],
)
def test_wrong_external_data(tmp_path, entries, message):
    with_external(tmp_path / "other", random(4))
    path = with_external(tmp_path / "own", random(4), **{k: str(v).format(root=tmp_path) for k, v in entries.items()})
    (tmp_path / "own" / "link").symlink_to("../other")
    (tmp_path / "own" / "pointer.bin").write_bytes(LFS_POINTER)
    with pytest.raises(ModelError, match=message):
        import_model(path)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.int4])
def test_a_tensor_with_too_little_data(dtype):
    tensor = onnx.numpy_helper.from_array(np.ones(4, dtype), "w")
    tensor.dims[0] = 6
    graph = onnx.helper.make_graph([], "g", [], [onnx.ValueInfoProto(name="w")], [tensor])
    with pytest.raises(ModelError, match="cannot read the tensor 'w'"):
        import_model(onnx.helper.make_model(graph))
