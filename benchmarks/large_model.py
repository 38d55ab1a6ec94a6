"""Peak memory while compiling and running a generated model with gigabytes of weights."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from relay_onnx.testing.comparison import relative_error

WIDTH = 4096
TOKENS = 8
EMBEDDING_SHARE = 0.2

RUN_OURS = """
import sys, numpy, relay_onnx
numpy.save(sys.argv[3], relay_onnx.load(sys.argv[1]).run({"ids": numpy.load(sys.argv[2])})[0])
"""
RUN_THEIRS = """
import sys, numpy
from relay_onnx.testing.oracle import OnnxRuntime
numpy.save(sys.argv[3], OnnxRuntime(sys.argv[1]).run({"ids": numpy.load(sys.argv[2])})[0])
"""


def generate(folder: Path, gigabytes: float) -> int:
    """An embedding and residual layers, as MatMul and as Gemm in turn. Gives the bytes of the weights."""
    rng = np.random.default_rng(0)
    rows = round(gigabytes * 1e9 / (4 * WIDTH))
    layers = round(rows * (1 - EMBEDDING_SHARE) / WIDTH)
    vocabulary = max(rows - layers * WIDTH, 1)
    nodes = [helper.make_node("Gather", ["w0", "ids"], ["x0"])]
    weights = []
    for k in range(1, layers + 1):
        operator, attributes = ("Gemm", {"transB": 1}) if k % 2 else ("MatMul", {})
        nodes.append(helper.make_node(operator, [f"x{k - 1}", f"w{k}"], [f"product{k}"], **attributes))
        nodes.append(helper.make_node("Tanh", [f"product{k}"], [f"update{k}"]))
        nodes.append(helper.make_node("Add", [f"x{k - 1}", f"update{k}"], [f"x{k}"]))
    with (folder / "weights.bin").open("wb") as file:
        for k, height in enumerate([vocabulary, *[WIDTH] * layers]):
            tensor = TensorProto(name=f"w{k}", data_type=TensorProto.FLOAT, dims=[height, WIDTH])
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="weights.bin")
            tensor.external_data.add(key="offset", value=str(file.tell()))
            weights.append(tensor)
            for start in range(0, height, 256):  # in pieces, since a child's peak starts from its parent's
                file.write((rng.random((min(256, height - start), WIDTH), np.float32) - 0.5) / WIDTH**0.5)
        size = file.tell()
    inputs = [helper.make_tensor_value_info("ids", TensorProto.INT64, [TOKENS])]
    outputs = [helper.make_tensor_value_info(f"x{layers}", TensorProto.FLOAT, [TOKENS, WIDTH])]
    graph = helper.make_graph(nodes, "large", inputs, outputs, weights)
    onnx.save(
        helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), folder / "model.onnx"
    )
    np.save(folder / "ids.npy", rng.integers(vocabulary, size=TOKENS))
    return size


def measure(folder: Path, *arguments: str) -> tuple[int, float]:
    """The peak resident bytes of a Python process, with the pages that it maps from files, and its seconds."""
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        sys.exit(f"a step failed with status {process.returncode}")
    return usage.ru_maxrss * 1024, time.monotonic() - started


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.large_model", description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.5, help="of weights; it needs twice that on disk")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        size = generate(folder, args.gigabytes)
        print(f"{size / 1e9:.2f} GB of weights", flush=True)
        steps = {
            "compile and export": (["-m", "relay_onnx", "compile", "model.onnx"], 2.5 * size + 500e6),
            "load and run": (["-c", RUN_OURS, "model.so", "ids.npy", "ours.npy"], 1.2 * size + 100e6),
        }
        passed = []
        for name, (arguments, limit) in steps.items():
            peak, seconds = measure(folder, *arguments)
            passed.append(peak <= limit)
            print(f"{name}: peak {peak / 1e9:.2f} GB, limit {limit / 1e9:.2f} GB, {seconds:.1f} s", flush=True)
        measure(folder, "-c", RUN_THEIRS, "model.onnx", "ids.npy", "theirs.npy")
        error = relative_error(np.load(folder / "ours.npy"), np.load(folder / "theirs.npy"))
        print(f"relative error against onnxruntime: {error:.1e}")
    return 0 if all(passed) and error <= 1e-4 else 1


if __name__ == "__main__":
    sys.exit(main())
