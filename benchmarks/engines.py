"""Each engine as a function from inputs to outputs. An engine imports only what it needs, as memory is measured."""

import os
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

Run: TypeAlias = Callable[[dict[str, Any]], list[Any]]

OURS = "relay-onnx"


@dataclass(frozen=True)
class Job:
    model: Path
    library: Path
    threads: int
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The shapes that inputs are fixed to."""
    dims: dict[str, int] = field(default_factory=dict)
    """The same, as the sizes of the model's open dims."""
    precision: str = "float32"
    """onnxruntime has only float32."""


def ours(job: Job) -> Run:
    import relay_onnx

    return relay_onnx.load(job.library, threads=job.threads).run


def onnxruntime_session(job: Job) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = job.threads
    for name, size in job.dims.items():
        options.add_free_dimension_override_by_name(name, size)
    return onnxruntime.InferenceSession(job.model, options, providers=["CPUExecutionProvider"])


def onnxruntime(job: Job) -> Run:
    session = onnxruntime_session(job)
    return lambda feeds: session.run(None, feeds)


def openvino(job: Job) -> Run:
    import openvino

    core = openvino.Core()
    network = core.read_model(job.model)
    network.reshape({name: list(shape) for name, shape in job.shapes.items()})
    settings = {
        "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[job.precision],
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": job.threads,
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than the others
    }
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True).values())


def lleaves(job: Job) -> Run:
    """A compiler for LightGBM's models. It reads LightGBM's own text, which lies beside the ONNX file."""
    import lleaves

    model = lleaves.Model(str(job.model.with_suffix(".txt")))
    model.compile(use_fp64=False)
    return lambda feeds: [model.predict(*feeds.values(), n_jobs=job.threads)]


def relay_frontend(job: Job) -> Run:
    """TVM's own importer, where the installed TVM has Relay."""
    os.environ |= {"TOPHUB_LOCATION": "NONE", "TVM_NUM_THREADS": str(job.threads)}
    import onnx
    import tvm
    from tvm import relay
    from tvm.contrib import graph_executor

    mapping: Any = types.ModuleType("onnx.mapping")  # it needs this module, which onnx has dropped
    codes = onnx.helper.get_all_tensor_dtypes()
    mapping.TENSOR_TYPE_TO_NP_TYPE = {code: onnx.helper.tensor_dtype_to_np_dtype(code) for code in codes}
    sys.modules[mapping.__name__] = mapping

    mod, params = relay.frontend.from_onnx(onnx.load(job.model), job.shapes)
    with tvm.transform.PassContext(opt_level=3):
        library = relay.build(mod, f"llvm -mcpu={tvm.target.codegen.llvm_get_system_cpu()}", params=params)
    executor = graph_executor.GraphModule(library["default"](tvm.cpu()))

    def run(feeds: dict[str, Any]) -> list[Any]:
        executor.run(**feeds)
        return [executor.get_output(position).numpy() for position in range(executor.get_num_outputs())]

    return run


ENGINES = {OURS: ours, "onnxruntime": onnxruntime, "openvino": openvino, "relay-frontend": relay_frontend}
