"""Uses the installed package from an empty folder, on any system. It needs none of the tests' own packages."""

import contextlib
import gc
import io
import os
import subprocess
import sys

import numpy as np
import onnx.parser

import relay_onnx
from relay_onnx import ort
from relay_onnx.cli import main

SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
WEIGHTS = np.random.default_rng(0).standard_normal((64, 96), np.float32)
X = np.random.default_rng(1).standard_normal((300, 64), np.float32)

WARM_START = """
import sys
import relay_onnx.ort as ort
assert ort.InferenceSession("modèl.onnx").run(None, {"x": [[0] * 64]})[0].shape == (1, 96)
assert "tvm" not in sys.modules
"""


def assert_right(outputs):
    np.testing.assert_allclose(outputs[0], np.maximum(X @ WEIGHTS, 0), atol=1e-4)


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as said:
        assert main(list(arguments)) == 0
    return said.getvalue()


def use_the_package():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[n, 64] x) => (float[n, 96] y) { product = MatMul(x, w) y = Relu(product) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    onnx.save(model, "modèl.onnx")

    module, params = relay_onnx.from_onnx("modèl.onnx")
    for target in ("llvm", "portable"):
        built = relay_onnx.build(module, target, params)
        assert_right(built.run({"x": X}))
        built.export(f"exported{SUFFIX}")
        assert_right(relay_onnx.load(f"exported{SUFFIX}", verify=True).run({"x": X}))
        gc.collect()  # Windows keeps a file from being replaced while it is mapped
    built.export("libmodel.a")

    library = f"modèl{SUFFIX}"
    assert f"Wrote {library}" in command("compile", "modèl.onnx")
    assert "float32[3, 96]" in command("run", library, "--shape", "n=3")
    command("check", "modèl.onnx", "--library", library, "--shape", "n=300")
    assert "gemm" in command("bench", "modèl.onnx", "--shape", "n=30", "--profile")
    subprocess.run([sys.executable, "-m", "relay_onnx", "inspect", "--verify", library], check=True)

    os.environ["RELAY_ONNX_CACHE"] = "cache"
    assert_right(ort.InferenceSession("modèl.onnx").run(None, {"x": X}))
    subprocess.run([sys.executable, "-c", WARM_START], check=True)


if __name__ == "__main__":
    use_the_package()
