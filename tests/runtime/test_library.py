"""Exporting and loading."""

import hashlib
import json
import os
import shutil
import subprocess

import numpy as np
import pytest

import relay_onnx
from relay_onnx import InputError, LibraryError, ToolchainError
from relay_onnx.codegen import artifact
from relay_onnx.runtime import cpu, header
from relay_onnx.runtime.description import Description
from relay_onnx.runtime.installed import installed_dialect
from relay_onnx.runtime.library import Library
from tests.support.checking import parse
from tests.support.deployed import WEIGHTS, assert_runs_dense, dense, dense_case, lacking, python


def edited(library, folder, old, new):
    image = library.read_bytes()
    assert image.count(old) == 1 and len(old) == len(new)
    (folder / "edited.so").write_bytes(image.replace(old, new))
    return folder / "edited.so"


def test_a_library_has_the_signature_and_the_results_of_its_model(compiled, library):
    loaded = relay_onnx.load(str(library), threads=1)
    assert (loaded.inputs, loaded.outputs) == (compiled.inputs, compiled.outputs)
    assert [(port.name, port.dtype, port.shape) for port in loaded.outputs] == [("y", "float32", ("n", 96))]
    assert_runs_dense(loaded)
    description = Library(library).description
    assert description.signature.source_sha256 == hashlib.sha256(dense().SerializeToString()).hexdigest()
    assert description.dialect == installed_dialect()
    assert description.cpu.features and set(description.cpu.features) <= cpu.host_features()


def test_a_loaded_model_can_be_exported_stripped_and_renamed(library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = 'modèle "1" $(x)'
    relay_onnx.load(library).export(name)
    subprocess.run(["strip", name], check=True)
    assert os.path.getsize(name) < library.stat().st_size
    assert_runs_dense(relay_onnx.load(name))


@pytest.mark.parametrize(
    "edit", ["--set-rpath $ORIGIN/a/long/way/from/here", "--add-needed libm.so.6 --set-soname a.so"]
)
def test_a_library_survives_patchelf(library, tmp_path, edit):
    if not shutil.which("patchelf"):
        lacking("needs patchelf")
    subprocess.run(["patchelf", *edit.split(), "--output", tmp_path / "edited.so", library], check=True)
    subprocess.run(["strip", tmp_path / "edited.so"], check=True)
    assert_runs_dense(relay_onnx.load(tmp_path / "edited.so", verify=True))


def test_tvm_loads_a_library_as_one_of_its_modules(library):
    tvm_ffi = pytest.importorskip("tvm_ffi")
    module = tvm_ffi.load_module(str(library))
    inputs, expected = dense_case(300)
    tensors = [tvm_ffi.from_dlpack(x.copy()) for x in inputs.values()]
    for function in (module["main"], module["create"](2)):
        np.testing.assert_allclose(np.from_dlpack(function(*tensors)[0]), expected, rtol=1e-5, atol=1e-5)
        with pytest.raises(ValueError, match="axis 1 of the input 'x' must have size 64"):
            function(*tensors[::-1])


def test_a_library_adds_little_to_its_weights(library):
    assert library.stat().st_size - WEIGHTS.nbytes < 150_000


def test_names_may_hold_any_characters(tmp_path):
    names = ['a"b\\n*/ %s \x1b[31m', "输入:0\n", "p0"]
    proto = parse("g (float[n] x, float[n] y) => (float[n] z) { z = Sub(x, y) }")
    graph = proto.graph
    graph.input[0].name, graph.input[1].name, graph.output[0].name = names
    graph.node[0].input[:], graph.node[0].output[:], graph.node[0].name = names[:2], names[2:], names[0]
    relay_onnx.compile(proto).export(tmp_path / "é b.so")
    model = relay_onnx.load(tmp_path / "é b.so")
    assert [port.name for port in (*model.inputs, *model.outputs)] == names
    assert model.run({names[1]: [1], names[0]: [5]})[0] == 4


def test_version_1_of_the_description_is_still_read():
    fields = """{"producer": "relay-onnx 0.1.0", "source_sha256": "ab", "dialect": "relax", "tvm_version": "0.27.0",
        "target": {"kind": "llvm"}, "cpu": {"architecture": "x86_64", "features": ["avx2"]},
        "inputs": [{"name": "x", "dtype": "bfloat16", "shape": ["n", 2], "kind": "tensor"}], "outputs": [],
        "input_tensors": [{"name": "x", "dtype": "bfloat16", "shape": ["n", 2], "storage": "uint16",
                           "element_size": 2}],
        "output_tensors": [], "details": {},
        "weights": {"size": 64, "tensors": [{"dtype": "uint8", "shape": [3], "offset": 0}], "file": null}}"""
    with_more = fields.replace('"details"', '"added later": 1, "details"')
    assert json.loads(Description.decode(with_more.encode()).encode()) == json.loads(fields)


def test_truncated_and_blanked_files_are_refused(library, tmp_path):
    python(
        """
        import sys
        import relay_onnx

        image = open(sys.argv[1], "rb").read()
        cuts = [*range(0, 700, 37), *range(700, len(image), 1021), len(image) - 1]
        blanked = [image[:cut].ljust(len(image), b"\\0") for cut in (64, 700, 5000, len(image) // 3)]
        for damaged in [image[:cut] for cut in cuts] + blanked:
            with open(sys.argv[2], "wb") as file:
                file.write(damaged)
            try:
                relay_onnx.load(sys.argv[2])
                sys.exit(f"loaded {len(damaged.rstrip(bytes(1)))} of {len(image)} bytes")
            except relay_onnx.LibraryError:
                pass
        """,
        library,
        tmp_path / "damaged.so",
    )


def test_other_files_are_refused(tmp_path):
    (tmp_path / "model.onnx").write_bytes(dense().SerializeToString())
    (tmp_path / "empty.so").touch()
    cases = {
        tmp_path / "model.onnx": "is not a compiled model",
        tmp_path / "empty.so": "is empty",
        tmp_path / "absent.so": "No such file",
        tmp_path: "is not a file",
        np.random.mtrand.__file__: "a binary that relay_onnx did not make",
    }
    for path, message in cases.items():
        with pytest.raises(LibraryError, match=message):
            relay_onnx.load(path)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True])
def test_threads_is_a_positive_integer(library, threads):
    with pytest.raises(InputError, match="`threads` must be"):
        relay_onnx.load(library, threads)


def test_a_library_for_something_else_is_refused(library, tmp_path):
    description = Library(library).description
    dialect, version = description.dialect, description.tvm_version
    other = {"relax": "relay", "relay": "relax"}[dialect]
    architecture, feature = description.cpu.architecture, description.cpu.features[0]
    cases = [
        (f'"architecture": "{architecture}"', f'"architecture": "{architecture[:-1]}Z"', "compiled for .*Z, and this"),
        (f'"features": ["{feature}"', f'"features": ["{feature[:-1]}Z"', "features that this machine lacks: .*Z"),
        ('"weights": {', '"weights": [', "damaged"),
    ]
    if Library(library).format == 1:
        cases += [
            (f'"dialect": "{dialect}"', f'"dialect": "{other}"', f"with {other.title()} .* has {dialect.title()}"),
            (f'"tvm_version": "{version}"', f'"tvm_version": "9{version[1:]}"', "built with TVM 9"),
        ]
    else:
        cases.append((header.MAGIC + b"\2", header.MAGIC + b"\3", "format version 3"))
    for old, new, message in cases:
        old, new = (text if isinstance(text, bytes) else text.encode() for text in (old, new))
        with pytest.raises(LibraryError, match=message):
            relay_onnx.load(edited(library, tmp_path, old, new))


def test_a_failed_export_leaves_the_old_file(compiled, negation, tmp_path, monkeypatch):
    path = tmp_path / "model.so"
    shutil.copy(negation, path)
    old = relay_onnx.load(path)
    with pytest.raises(ToolchainError, match="failed with status 1"):
        compiled.export(path, cc="false")

    def interrupt(descriptor):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", interrupt)
        compiled.export(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == negation.read_bytes()

    compiled.export(path)
    assert_runs_dense(relay_onnx.load(path))
    assert old.run({"x": [1, 2]})[0].tolist() == [-1, -2]


def test_export_says_what_is_wrong_with_the_path(compiled, tmp_path):
    with pytest.raises(LibraryError, match="does not exist"):
        compiled.export(tmp_path / "absent" / "model.so")
    with pytest.raises(LibraryError, match="is not a file"):
        compiled.export(tmp_path)
    with pytest.raises(InputError, match="must be a str or a Path"):
        compiled.export(None)


def test_weights_are_mapped_from_the_file(library):
    weights = np.asarray(Library(library).weights())
    with open("/proc/self/maps") as lines:
        spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines if str(library) in line]
    assert weights.nbytes >= WEIGHTS.nbytes and any(start <= weights.ctypes.data < end for start, end in spans)


def test_large_weights_lie_beside_the_library(compiled, tmp_path, monkeypatch):
    monkeypatch.setattr(artifact, "MAX_EMBEDDED_BYTES", 1000)
    path = tmp_path / "model.so"
    compiled.export(path)
    (first,) = tmp_path.glob("model.so.*.weights")
    old = relay_onnx.load(path)

    other, publish = relay_onnx.compile(dense(weights=-WEIGHTS)), os.replace

    def fail_at_the_library(source, destination):
        if destination == path:
            raise OSError(28, "No space left on device")
        publish(source, destination)

    with monkeypatch.context() as patch, pytest.raises(LibraryError, match="No space left"):
        patch.setattr(os, "replace", fail_at_the_library)
        other.export(path)
    assert set(tmp_path.iterdir()) == {path, first}

    other.export(path)
    (second,) = tmp_path.glob("*.weights")
    assert_runs_dense(old)
    (tmp_path / "copy").mkdir()
    relay_onnx.load(path).export(tmp_path / "copy" / "renamed.so")
    assert_runs_dense(relay_onnx.load(tmp_path / "copy" / "renamed.so"), weights=-WEIGHTS)

    os.truncate(second, 100)
    with pytest.raises(LibraryError, match="has 100 bytes instead of"):
        relay_onnx.load(path)
    second.unlink()
    with pytest.raises(LibraryError, match=f"{second.name}, which is missing"):
        relay_onnx.load(path)


def test_a_model_that_may_give_an_empty_matrix_loads(tmp_path):
    model = parse("""g (float[2, 7] x, int64[1] start) => (float[2, m] y) <int64[1] end = {7}, int64[1] axis = {1}>
        { y = Slice(x, start, end, axis) }""")
    relay_onnx.compile(model).export(tmp_path / "model.so")
    x = np.arange(14, dtype=np.float32).reshape(2, 7)
    (y,) = relay_onnx.load(tmp_path / "model.so").run({"x": x, "start": np.array([-3])})
    np.testing.assert_array_equal(y, x[:, -3:])
