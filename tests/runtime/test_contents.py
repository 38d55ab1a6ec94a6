"""What a library keeps besides its code: the model's metadata, and a checksum of the weights."""

import onnx
import pytest

import relay_onnx
from relay_onnx import LibraryError
from relay_onnx.cli import main
from relay_onnx.codegen import artifact
from tests.support.deployed import WEIGHTS, assert_runs_dense, dense


def test_metadata_is_kept(tmp_path):
    model = dense()
    metadata = {"character": '疗\n"\\\0', "": "unnamed"}
    onnx.helper.set_model_props(model, metadata)
    compiled = relay_onnx.compile(model)
    compiled.export(tmp_path / "model.so")
    assert compiled.metadata == relay_onnx.load(tmp_path / "model.so").metadata == metadata


@pytest.mark.parametrize("embedded_bytes", [1000, artifact.MAX_EMBEDDED_BYTES], ids=["beside", "within"])
def test_a_changed_byte_is_found(tmp_path, monkeypatch, capsys, embedded_bytes):
    monkeypatch.setattr(artifact, "MAX_EMBEDDED_BYTES", embedded_bytes)
    library = tmp_path / "model.so"
    relay_onnx.compile(dense()).export(library)
    assert_runs_dense(relay_onnx.load(library, verify=True))
    assert main(["inspect", "--verify", str(library)]) == 0
    assert "verified" in capsys.readouterr().out

    weights_file = next(tmp_path.glob("*.weights"), library)
    contents = bytearray(weights_file.read_bytes())
    contents[contents.index(WEIGHTS[5, :4].tobytes())] ^= 1
    weights_file.unlink()
    weights_file.write_bytes(contents)
    with pytest.raises(LibraryError, match=r"the weights of .* are damaged"):
        relay_onnx.load(library, verify=True)
    assert main(["inspect", "--verify", str(library)]) == 2


def test_a_library_without_a_checksum_cannot_be_verified(tmp_path):
    library = tmp_path / "model.so"
    relay_onnx.compile(dense()).export(library)
    library.write_bytes(library.read_bytes().replace(b"weights_sha256", b"some_other_key"))
    assert_runs_dense(relay_onnx.load(library))
    with pytest.raises(LibraryError, match="has no checksum"):
        relay_onnx.load(library, verify=True)
