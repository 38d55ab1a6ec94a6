import json

import onnx
import pytest

from relay_onnx.cli import main
from tests.support.checking import parse


@pytest.fixture
def model(tmp_path):
    text = """g(float[8,16] x, float[16,32] w) => (float[8,32] y) {
        ["/layer/product"] p = MatMul(x, w) ["/layer/relu"] y = Relu(p) }"""
    onnx.save(parse(text), tmp_path / "model.onnx")
    return str(tmp_path / "model.onnx")


def test_both_latencies_are_printed(model, capsys):
    assert main(["bench", model, "--compare", "onnxruntime", "--threads", "1"]) == 0
    assert [line.split()[::2] for line in capsys.readouterr().out.splitlines()] == [
        ["relay-onnx", "ms"],
        ["onnxruntime", "ms"],
    ]


def test_the_profile_names_each_kernel_by_its_nodes(model, capsys):
    status = main(["bench", model, "--profile", "--json"])
    printed = capsys.readouterr()
    assert status == 0
    (product,) = [kernel for kernel in json.loads(printed.out)["kernels"] if kernel["kernel"] == "gemm"]
    assert (product["nodes"], product["flops"]) == (["/layer/product", "/layer/relu"], 2 * 8 * 16 * 32)


def test_a_library_is_timed_but_not_profiled(model, tmp_path, capsys):
    library = str(tmp_path / "model.so")
    assert main(["compile", model, "-o", library]) == main(["bench", library]) == 0
    assert main(["bench", library, "--profile"]) == 2
    assert "need the ONNX model" in capsys.readouterr().err


def test_the_profile_adds_up_kernels_that_repeat(tmp_path, capsys):
    layers = " ".join(f'["layer{k}"] x{k + 1} = MatMul(x{k}, w)' for k in range(5))
    onnx.save(parse(f"g(float[8,16] x0, float[16,16] w) => (float[8,16] x5) {{ {layers} }}"), tmp_path / "layers.onnx")
    assert main(["bench", str(tmp_path / "layers.onnx"), "--profile"]) == 0
    (row,) = [line for line in capsys.readouterr().out.splitlines() if "gemm" in line]
    assert row.split()[2] == "5" and row.endswith("layer0 and 4 more like it")
