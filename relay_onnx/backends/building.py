"""From a core graph to machine code."""

import functools
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import tvm

from relay_onnx.backends.choices import Choices
from relay_onnx.backends.cpu.device import CpuDevice
from relay_onnx.backends.cuda.device import CudaDevice
from relay_onnx.codegen import tir
from relay_onnx.codegen.artifact import Artifact
from relay_onnx.codegen.foreign import FOREIGN
from relay_onnx.codegen.functions import Functions, compile_functions
from relay_onnx.codegen.program import write_program
from relay_onnx.codegen.timing import PROGRAM
from relay_onnx.codegen.weights import WeightBlock
from relay_onnx.core import Graph
from relay_onnx.errors import UnsupportedError
from relay_onnx.passes.precision import Precision
from relay_onnx.passes.scalars import keep_scalars_on_host
from relay_onnx.passes.state import grow_in_place
from relay_onnx.runtime.description import Dialect
from relay_onnx.schedule.fusion import Kernel, Step
from relay_onnx.schedule.known import place_known_values
from relay_onnx.schedule.segments import Schedule, schedule_graph
from relay_onnx.signature import Port, Signature
from relay_onnx.targets import target_options


@dataclass(frozen=True)
class Compilation:
    artifact: Artifact
    functions: Functions
    schedule: Schedule
    timed: list[Step]
    """Of a profiling build: its last output has the nanoseconds of each of these, and then those of all the rest."""

    def listing(self, stage: str) -> str:
        """The kernels as "tir", the CPU's code as "asm", or the GPU's as "cuda"."""
        if stage == "asm":
            return str(tir.assembly(self.artifact.module))
        if stage == "cuda":
            assert isinstance(self.functions.device, CudaDevice)
            return self.functions.device.source()
        return str(tvm.IRModule(self.functions.by_name))


def _with_output(signature: Signature, port: Port) -> Signature:
    """It is the last before the state."""
    place = len(signature.outputs) - len(signature.state)
    outputs = (*signature.outputs[:place], port, *signature.outputs[place:])
    return replace(signature, outputs=outputs, state=tuple(replace(x, output=x.output + 1) for x in signature.state))


def compile_graph(
    graph: Graph,
    signature: Signature,
    dialect: Dialect,
    target: Any,
    choices: Choices,
    precision: Precision,
    *,
    profile: bool = False,
) -> Compilation:
    device = CpuDevice(target, choices, precision) if target.kind.name == "llvm" else CudaDevice(target, precision)
    if isinstance(device, CudaDevice) and (profile or any(node.op is FOREIGN for node in graph.walk())):
        what = "profiling is" if profile else "the operators and functions that a pass has added to the module are"
        raise UnsupportedError(f"{what} supported only on the CPU")
    graph, signature = grow_in_place(graph, signature)
    graph = device.lower(graph)
    graph = place_known_values(keep_scalars_on_host(graph, puts_off_checks=device.has_own_memory))
    schedule = schedule_graph(graph, device.template_of)

    timed = [step for step, _ in schedule.walk() if isinstance(step, Kernel) or step.op is FOREIGN] if profile else []
    slots: list[Hashable] = [*timed, PROGRAM] if profile else []
    if profile:
        signature = _with_output(signature, Port("nanoseconds", "int64", (len(slots),)))
    functions = Functions(device)
    weights = WeightBlock()
    write_program(schedule, functions, weights, slots, len(signature.state))

    with ThreadPoolExecutor(1) as background:
        packed = background.submit(weights.block)
        module = compile_functions(functions.by_name, device.host)
    artifact = Artifact(dialect, module, signature, target_options(target), packed.result())
    if isinstance(device, CudaDevice):
        artifact = replace(artifact, fatbin=device.fatbin(), gpu_kernels=[kernel.name for kernel in device.kernels])
    elif dialect == "relax":
        from relay_onnx.codegen.jit import JitEngine

        artifact = replace(artifact, in_memory=functools.partial(JitEngine, functions.by_name, device.host, signature))
    return Compilation(artifact, functions, schedule, timed)
