"""Where a compiled model spends its time."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from relay_onnx.core import Dim, Node, dims
from relay_onnx.core.signature import Port
from relay_onnx.kernels.choices import Choice, Choices
from relay_onnx.kernels.fusion import Kernel
from relay_onnx.kernels.segment import byte_size
from relay_onnx.relax.build import compile_module
from relay_onnx.runtime import Model

_SECONDS, _LEAST_RUNS = 1.0, 3


@dataclass(frozen=True)
class KernelTime:
    kernel: str
    nodes: list[str]
    """The ONNX nodes that it computes."""
    milliseconds: float
    flops: int | None
    """Of its products. This and `bytes` are None where sizes are open, or where it runs in a loop or a branch."""
    bytes: int | None


def profile(
    module: Any, target: Any, tuned: Mapping[str, Choice], inputs: Mapping[str, Any], threads: int | None
) -> list[KernelTime]:
    """The median time of each kernel, in the order in which they run."""
    artifact, library = compile_module(module, target, {}, Choices(tuned), profile=True)
    assert library.timed is not None
    outputs = (*artifact.signature.outputs, Port("nanoseconds", "int64", (len(library.timed),)))
    model = Model(replace(artifact, signature=replace(artifact.signature, outputs=outputs)), threads)
    model.run(inputs)
    runs: list[Any] = []
    started = time.monotonic()
    while len(runs) < _LEAST_RUNS or time.monotonic() - started < _SECONDS:
        runs.append(model.run(inputs)[-1])
    times = (np.median(runs, axis=0) / 1e6).tolist()
    return [_describe(kernel, elapsed) for kernel, elapsed in zip(library.timed, times, strict=True)]


def _describe(kernel: Kernel, milliseconds: float) -> KernelTime:
    # A gather reads only the rows that it picks.
    picked = {node.inputs[0]: node.output for node in kernel.members if node.op.name == "take"}
    traffic = sum(byte_size(picked.get(value, value)) for value in (*kernel.inputs, kernel.root.output))
    work = 2 * _multiply_adds(kernel.anchor) if kernel.anchor else 0
    flops, size = (n if isinstance(n, int) and n and not kernel.is_nested else None for n in (work, traffic))
    nodes = list(dict.fromkeys(node.origin for node in kernel.members if node.origin))
    return KernelTime((kernel.anchor or kernel.root).op.name, nodes, milliseconds, flops, size)


def _multiply_adds(node: Node) -> Dim:
    match node.op.name:
        case "gemm":
            return node.output.size * node.inputs[0].shape[-1] * int(node.params["plan"].tile.group)
        case "direct_conv":
            return node.output.size * dims.product(node.inputs[1].shape[2:-1]) * int(node.params["plan"].tile.group)
        case "stencil" if node.inputs[1:]:
            return node.output.size * dims.product(node.params["kernel"])
        case "expansion":
            wide = dims.product(node.inputs[0].shape) * node.output.shape[-1]
            return wide + node.output.size * dims.product(node.params["kernel"])
        case "attention":
            q, _, v, *_ = node.inputs
            return dims.product(node.output.shape[:-1]) * v.shape[-2] * (q.shape[-1] + node.output.shape[-1])
    return 0
