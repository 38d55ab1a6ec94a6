"""Where a compiled model spends its time."""

import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from relay_onnx.backends.building import Compilation
from relay_onnx.core import Dim, Node, dims
from relay_onnx.runtime import Model
from relay_onnx.runtime.repeating import Repetition
from relay_onnx.schedule.arena import byte_size
from relay_onnx.schedule.fusion import Kernel, Step

_SECONDS = 1.0
_LEAST_RUNS = 3


@dataclass(frozen=True)
class KernelTime:
    kernel: str
    nodes: list[str]
    """The ONNX nodes that it computes."""
    milliseconds: float
    flops: int | None = None
    """Of its products. This and `bytes` are None where sizes are open, or where it runs in a loop or a branch."""
    bytes: int | None = None
    code: int | None = None
    """A number that kernels share if they run the same code."""


def profile(compilation: Compilation, inputs: Mapping[str, Any], threads: int | None) -> list[KernelTime]:
    """The median time of each kernel of a profiling build, in the order in which they run, and then of all the rest."""
    repetition = Repetition(Model(compilation.artifact, threads), inputs)
    repetition.prepared()()
    runs: list[Any] = []
    deadline = time.monotonic() + _SECONDS
    while len(runs) < _LEAST_RUNS or time.monotonic() < deadline:
        run = repetition.prepared()
        started = time.perf_counter_ns()
        nanoseconds = run()[-1]
        elapsed = time.perf_counter_ns() - started
        runs.append(np.append(nanoseconds, elapsed - nanoseconds.sum()))
    *kernels, program, call = (np.median(runs, axis=0) / 1e6).tolist()
    are_nested = dict(compilation.schedule.walk())
    codes: dict[Hashable, int] = {}
    rows = []
    for step, elapsed in zip(compilation.timed, kernels, strict=True):
        code = codes.setdefault(step.key() if isinstance(step, Kernel) else step, len(codes))
        rows.append(replace(_describe(step, are_nested[step], elapsed), code=code))
    return [*rows, KernelTime("(program)", [], program), KernelTime("(call)", [], call)]


def _describe(step: Step, is_nested: bool, milliseconds: float) -> KernelTime:
    if not isinstance(step, Kernel):
        return KernelTime(step.op.name, [step.origin] * bool(step.origin), milliseconds)
    # A gather reads only the rows that it picks.
    picked = {node.inputs[0]: node.output for node in step.members if node.op.name == "take"}
    traffic = sum(byte_size(picked.get(value, value)) for value in (*step.inputs, step.root.output))
    work = 2 * _multiply_adds(step.anchor) if step.anchor else 0
    flops, size = (n if isinstance(n, int) and n and not is_nested else None for n in (work, traffic))
    nodes = list(dict.fromkeys(node.origin for node in step.members if node.origin))
    return KernelTime((step.anchor or step.root).op.name, nodes, milliseconds, flops, size)


def _multiply_adds(node: Node) -> Dim:
    match node.op.name:
        case "gemm" | "amx_gemm":
            return node.output.size * node.inputs[0].shape[-1] * int(node.params["plan"].tile.factors.per_word)
        case "direct_conv" | "amx_conv":
            return (
                node.output.size
                * dims.product(node.inputs[1].shape[2:-1])
                * int(node.params["plan"].tile.factors.per_word)
            )
        case "planar_conv":
            return node.output.size * dims.product(node.inputs[1].shape[1:])
        case "winograd":
            return node.output.size * node.inputs[0].shape[-1] * 9
        case "stencil" if node.inputs[1:]:
            return node.output.size * dims.product(node.inputs[1].shape[:-1])
        case "expansion":
            wide = dims.product(node.inputs[0].shape) * node.output.shape[-1]
            return wide + node.output.size * dims.product(node.params["kernel"])
        case "block_gemm":
            return node.output.size * int(node.params["depth"])
        case "cached_attention":
            (_, q, _, v, *_) = node.inputs
            return dims.product(node.output.shape[:-1]) * v.shape[-2] * (q.shape[-1] + v.shape[-1])
        case "attention":
            keys: Dim = node.params["keys"] if "keys" in node.params else node.inputs[2].shape[-2]
            return dims.product(node.output.shape[:-1]) * keys * (node.inputs[0].shape[-1] + node.output.shape[-1])
    return 0
