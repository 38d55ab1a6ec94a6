"""Several CPU levels in one library."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest

import relay_onnx
from relay_onnx.cli import main
from relay_onnx.codegen.linking import NATIVE
from relay_onnx.runtime import cpu
from relay_onnx.runtime.library import Library
from relay_onnx.runtime.platforms import host_platform
from relay_onnx.testing.comparison import relative_error
from tests.support.blocks import Blocks, assert_near
from tests.support.checking import oracle, parse, random
from tests.support.deployed import assert_runs_dense, dense, dense_case
from tests.support.operands import whole_range

pytestmark = pytest.mark.skipif(host_platform().architecture != "x86_64", reason="these levels are x86-64's")

CAP = "RELAY_ONNX_CPU_LEVEL"


def with_weights(text, **weights):
    model = parse(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def at_each_level(model, folder, monkeypatch):
    """The portable library, loaded with each level as the cap. It must hold no weights twice."""
    relay_onnx.compile(model, "portable").export(folder / "model.so")
    description = Library(folder / "model.so").description
    assert description.weights.size < 1.3 * sum(len(x.raw_data) for x in model.graph.initializer)
    for level in description.levels:
        monkeypatch.setenv(CAP, level.name)
        yield level, relay_onnx.load(folder / "model.so")


def test_floats_of_every_width(tmp_path, monkeypatch):
    model = with_weights(
        """g (float[n, 700] x, float[2, 10, 9, 9] image) => (float[] a, float[] b, float[] c, float[] d) {
            a = MatMul(x, w)
            b = MatMul(x, brief)
            half_x = Cast<to = 10>(x)
            half_c = MatMul(half_x, half)
            c = Cast<to = 1>(half_c)
            d = Conv<group = 2, pads = [1, 1, 1, 1]>(image, filters)
        }""",
        w=random(700, 403),
        brief=random(700, 403, seed=1).astype(ml_dtypes.bfloat16).astype("f4"),
        half=random(700, 83, dtype="float16"),
        filters=random(70, 5, 3, 3),
    )
    for _, loaded in at_each_level(model, tmp_path, monkeypatch):
        for rows in (1, 3, 61):
            inputs = {"x": random(rows, 700), "image": random(2, 10, 9, 9)}
            errors = list(map(relative_error, loaded.run(inputs), oracle(model, list(inputs.values()))))
            np.testing.assert_array_less(errors, [1e-6, 1e-6, 1e-3, 1e-6])


def test_integers(tmp_path, monkeypatch):
    w = whole_range(301, 203)
    filters = whole_range(40, 7, 3, 3).view("i1")
    model = with_weights(
        """g (uint8[n, 301] x, uint8[1, 14, 9, 9] image) => (int32[n, 203] y, int32[] z) <uint8 zero = {9}> {
            y = MatMulInteger(x, w, zero, zero)
            z = ConvInteger<group = 2, pads = [1, 1, 1, 1]>(image, filters, zero)
        }""",
        w=w,
        filters=filters,
    )
    image = whole_range(1, 14, 9, 9)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(image[0] - np.int64(9), [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2)
    )
    z = np.einsum("gcyxij,gocij->goyx", windows.reshape(2, 7, 9, 9, 3, 3), filters.reshape(2, 20, 7, 3, 3))
    names = []
    for level, loaded in at_each_level(model, tmp_path, monkeypatch):
        names.append(level.name)
        for rows in (1, 61):
            x = whole_range(rows, 301)
            outputs = loaded.run({"x": x, "image": image})
            np.testing.assert_array_equal(outputs[0], (x.astype(int) - 9) @ (w.astype(int) - 9))
            np.testing.assert_array_equal(outputs[1], z.reshape(1, 40, 9, 9))
    assert names == ["x86-64", "x86-64-v3", "x86-64-v3+avxvnni", "x86-64-v4+avx512vnni"]


@pytest.mark.parametrize("accuracy_level", [0, 4])
def test_quantised_blocks(tmp_path, monkeypatch, accuracy_level):
    blocks = Blocks(4, block=32, depth=320, columns=203)
    for level, loaded in at_each_level(blocks.model(accuracy_level), tmp_path, monkeypatch):
        in_int8 = accuracy_level == 4 and "avx2" in cpu.host_features() & set(level.features)
        for x in (random(1, 320), random(61, 320)):
            assert_near(loaded.run({"x": x})[0], blocks.product(x, in_int8))


def test_strings_and_trees(tmp_path, monkeypatch):
    model = parse(
        """g (string[n] text, float[n, 1] x) => (string[n] twice, float[n, 1] y) {
            twice = StringConcat(text, text)
            y = ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2],
                nodes_featureids = [0, 0, 0], nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"],
                nodes_values = [0.0, 0.0, 0.0], nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0],
                target_treeids = [0, 0], target_nodeids = [1, 2], target_ids = [0, 0], target_weights = [3.0, 5.0]>(x)
        }""",
        ai_onnx_ml=3,
    )
    relay_onnx.compile(model, "portable").export(tmp_path / "model.so")
    x = random(21, 1)
    for cap in ("x86-64", "x86-64-v3", "x86-64-v4"):
        monkeypatch.setenv(CAP, cap)
        twice, y = relay_onnx.load(tmp_path / "model.so").run({"text": ["é", "", "ab"] * 7, "x": x})
        assert (twice.tolist(), y.tolist()) == (["éé", "", "abab"] * 7, np.where(x <= 0, 3, 5).tolist())


def test_listed_levels_and_their_cap(tmp_path, monkeypatch, capsys):
    path = tmp_path / "model.so"
    model = relay_onnx.compile(dense(), "llvm -mcpu=haswell, x86-64,x86-64")
    assert_runs_dense(model)
    model.export(path)
    assert main(["inspect", str(path)]) == 0
    assert re.search(r"Levels +x86-64, haswell\n", capsys.readouterr().out)

    def bits(cap):
        monkeypatch.setenv(CAP, cap)
        return relay_onnx.load(path).run(dense_case(9)[0])[0].tobytes()

    # Only the higher level fuses its multiplications and additions.
    assert bits("x86-64") == bits("x86-64-v2")
    assert bits("") == bits("haswell") == bits("x86-64-v3") == bits("x86-64-v4")
    assert (bits("") != bits("x86-64")) == ("avx2" in cpu.host_features())
    with pytest.raises(relay_onnx.LibraryError, match=f"{CAP} is 'avx', which is neither"):
        bits("avx")


def test_tvms_kernels_take_one_level():
    with pytest.raises(relay_onnx.UnsupportedError, match="several CPU levels"):
        relay_onnx.compile(dense(), "portable", kernels="tvm")


@pytest.mark.parametrize(("architecture", "file"), [("x86_64", "features_x86.h"), ("aarch64", "features_arm.h")])
def test_the_runtime_knows_every_feature(architecture, file):
    known = re.findall(r'^ +\{"(\w+)", \d', (NATIVE / "library" / file).read_text(), re.MULTILINE)
    assert sorted(known) == sorted(cpu.FEATURES[architecture].values())
