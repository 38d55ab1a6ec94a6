import numpy as np
import onnx
import pytest

import relay_onnx
from relay_onnx.testing.oracle import consult
from tests.support.caches import scattered_model
from tests.support.checking import parse

MODEL = """g (float[2] x, bool c) => (float[2] y) {
    [kept] a = Relu(x)
    y = If(c) <then_branch = t () => (float[2] b) { b = Neg(a) }, else_branch = e () => (float[2] d) { d = Abs(a) }>
}"""


def test_the_copy_names_every_node_and_the_original_is_untouched(tmp_path):
    model = parse(MODEL)
    relay_onnx.from_onnx(model, export_node_renamed_model_path=tmp_path / "new")
    (path,) = (tmp_path / "new").iterdir()
    relu, branch = onnx.load(path).graph.node
    assert [relu.name, branch.name, *(arm.g.node[0].name for arm in branch.attribute)] == ["kept", "y", "b", "d"]
    assert model == parse(MODEL)


def test_external_data_goes_with_the_copy(tmp_path):
    model, weight = parse("g (float[500] x) => (float[500] y) { y = Add(x, w) }"), np.arange(500, dtype="float32")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    for _ in range(2):
        relay_onnx.from_onnx(tmp_path / "model.onnx", export_node_renamed_model_path=tmp_path / "new/copy.onnx")
    (tmp_path / "weights").unlink()
    assert (onnx.numpy_helper.to_array(onnx.load(tmp_path / "new/copy.onnx").graph.initializer[0]) == weight).all()


def test_a_model_in_a_cache_of_links_is_copied_whole(tmp_path):
    relay_onnx.from_onnx(scattered_model(tmp_path), export_node_renamed_model_path=tmp_path / "new/copy.onnx")
    (y,) = consult(onnx.load(tmp_path / "new/copy.onnx"), {"x": np.float32([0, 1])}).outputs
    assert y.tolist() == [1111, 1112]


def test_the_model_is_never_overwritten(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(parse(MODEL), path)
    with pytest.raises(relay_onnx.InputError, match="would overwrite the model itself"):
        relay_onnx.from_onnx(path, export_node_renamed_model_path=path)
    with pytest.raises(relay_onnx.InputError, match="cannot write the renamed model"):
        relay_onnx.from_onnx(path, export_node_renamed_model_path=path / "folder")
