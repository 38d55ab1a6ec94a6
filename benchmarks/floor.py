"""The least time that a model could take: its multiply-adds, and the rate at which this CPU does them."""

import ctypes
import json
import math
import os
import subprocess
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from relay_onnx.core.dtypes import Array
from relay_onnx.testing.oracle import onnxruntime

# Twelve independent chains hide the latency of two FMA units, and fit in sixteen registers.
_MULTIPLY_ADDS = """
#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
typedef float vector __attribute__((vector_size(BYTES)));
volatile vector sink;

double multiply_add(long steps, float a, float b) {
    vector sums[12];
    for (int i = 0; i < 12; i++) sums[i] = sink + (float)i;
    for (long step = 0; step < steps; step++)
        #pragma GCC unroll 12
        for (int i = 0; i < 12; i++) sums[i] = sums[i] * a + b;
    for (int i = 0; i < 12; i++) sink = sums[i];
    return 2.0 * 12 * steps * (sizeof(vector) / sizeof(float));
}
"""


def peak_flops(threads: int) -> float:
    """The best rate of float32 arithmetic in registers, over a few short runs."""
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/peak.so"
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-xc", "-", "-o", library]
        subprocess.run([os.environ.get("CC", "cc"), *flags], input=_MULTIPLY_ADDS, text=True, check=True)
        kernel = ctypes.CDLL(library).multiply_add
    kernel.argtypes = [ctypes.c_long, ctypes.c_float, ctypes.c_float]
    kernel.restype = ctypes.c_double
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(10):
            start = time.perf_counter()
            flops = sum(pool.map(lambda _: kernel(30_000_000, 0.5, 1.0), range(threads)))
            rates.append(flops / (time.perf_counter() - start))
    return float(max(rates))


def model_flops(model: Path, feeds: Mapping[str, Array]) -> int:
    """Twice the multiply-adds of the float matrix products, convolutions and recurrent layers, done directly.

    The shapes come from onnxruntime's profile of the unoptimised graph, so the count owes nothing to our compiler.
    """
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")  # the profile leaves out packed weights
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling = True
        options.profile_file_prefix = f"{folder}/profile"
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        session.run(None, dict(feeds))
        events = json.loads(Path(session.end_profiling()).read_text())
    total = 0
    for node in (event["args"] for event in events if event["name"].endswith("_kernel_time")):
        inputs, outputs = (
            [shape for tensor in node[key] for shape in tensor.values()]
            for key in ("input_type_shape", "output_type_shape")
        )
        total += 2 * _multiply_adds(node["op_name"], inputs, outputs)
    return total


def _multiply_adds(operator: str, inputs: list[list[int]], outputs: list[list[int]]) -> int:
    match operator:
        case "Conv":
            return math.prod(outputs[0]) * math.prod(inputs[1][1:])
        case "MatMul":
            return math.prod(outputs[0]) * inputs[0][-1]
        case "Gemm":
            return math.prod(inputs[0]) * outputs[0][-1]
        case "LSTM" | "GRU" | "RNN":
            return math.prod(inputs[0][:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))
    return 0
