"""From a core graph to machine code."""

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tvm

from relay_onnx.backends.choices import Choices
from relay_onnx.backends.cpu.device import CpuDevice
from relay_onnx.backends.cpu.products import gains_by_crossing
from relay_onnx.backends.cuda.device import CudaDevice
from relay_onnx.codegen import tir
from relay_onnx.codegen.artifact import Artifact
from relay_onnx.codegen.device import Device
from relay_onnx.codegen.foreign import FOREIGN, with_aligned_operands
from relay_onnx.codegen.functions import Functions, compile_functions
from relay_onnx.codegen.objects import object_files
from relay_onnx.codegen.program import MAIN, dispatcher, write_program
from relay_onnx.codegen.timing import PROGRAM
from relay_onnx.codegen.weights import WeightBlock
from relay_onnx.core import Graph, dims, ops
from relay_onnx.core.dtypes import UINT32
from relay_onnx.errors import UnsupportedError
from relay_onnx.passes.precision import Precision
from relay_onnx.passes.quantized import form_integer_products
from relay_onnx.passes.scalars import keep_scalars_on_host
from relay_onnx.passes.state import grow_in_place
from relay_onnx.runtime import cpu
from relay_onnx.runtime.description import CpuLevel, Dialect
from relay_onnx.runtime.platforms import Platform
from relay_onnx.schedule.arena import byte_size
from relay_onnx.schedule.fusion import Kernel, Step
from relay_onnx.schedule.known import place_known_values
from relay_onnx.schedule.segments import Schedule, schedule_graph
from relay_onnx.signature import Port, Signature
from relay_onnx.targets import Products, level_name, target_options


@dataclass(frozen=True)
class Compilation:
    """Where there are several CPU levels, all but the artifact is the highest one's."""

    artifact: Artifact
    functions: Functions
    schedule: Schedule
    timed: list[Step]
    """Of a profiling build: its last output has the nanoseconds of each of these, and then those of all the rest."""

    def listing(self, stage: str) -> str:
        """The kernels as "tir", the CPU's code as "asm", or the GPU's as "cuda"."""
        if stage == "asm":
            return str(tir.assembly(compile_functions(self.functions.by_name, self.functions.device.host)))
        if stage == "cuda":
            assert isinstance(self.functions.device, CudaDevice)
            return self.functions.device.source()
        return str(tvm.IRModule(self.functions.by_name))


def _with_output(signature: Signature, port: Port) -> Signature:
    """It is the last before the state."""
    place = len(signature.outputs) - len(signature.state)
    outputs = (*signature.outputs[:place], port, *signature.outputs[place:])
    return replace(signature, outputs=outputs, state=tuple(replace(x, output=x.output + 1) for x in signature.state))


class Level(NamedTuple):
    """What one of a library's programs is compiled for."""

    target: Any
    choices: Choices


class _Written(NamedTuple):
    name: str
    functions: Functions
    schedule: Schedule
    timed: list[Step]


def products_in(graph: Graph, precision: Precision) -> set[Products]:
    """Those for which some CPUs have instructions of their own."""
    integers = (ops.INTEGER_MATMUL, ops.INTEGER_CONV)
    has_int8 = any(node.op in integers or node.params.get("in_int8") for node in form_integer_products(graph).walk())
    rounded: set[Products] = {"bfloat16"} if precision == "bfloat16" else set()
    crossed: set[Products] = {"crossed"} if any(map(gains_by_crossing, graph.walk())) else set()
    return rounded | crossed | {"int8" if has_int8 else "float32"}


def compile_graph(
    graph: Graph,
    signature: Signature,
    dialect: Dialect,
    levels: Sequence[Level],
    precision: Precision,
    *,
    profile: bool = False,
) -> Compilation:
    """There is a program for each level, and they share the weights."""
    target = target_options(levels[0].target)
    devices = _devices(levels, precision)
    if (target["kind"] == "cuda" or Platform.of(target).system == "wasm") and (
        profile or any(node.op is FOREIGN for node in graph.walk())
    ):
        what = "profiling is" if profile else "the operators and functions that a pass has added to the module are"
        raise UnsupportedError(f"{what} supported only on the CPU")
    graph, signature = grow_in_place(graph, signature)
    weights = WeightBlock()
    names = [MAIN] if len(levels) == 1 else [f"{MAIN}_{place}" for place in range(len(levels))]
    write = functools.partial(_write, graph, weights, itertools.count(), len(signature.state), profile)

    programs = []
    level_objects = []
    with ThreadPoolExecutor(len(levels)) as background:  # LLVM compiles one level while the next is written
        for name, device in zip(names, devices, strict=True):
            programs.append(write(name, device))
            if len(levels) > 1:
                level_objects.append(background.submit(_objects_of, programs[-1]))
        packed = background.submit(weights.block)
        lowest = programs[0].functions
        entry = lowest.by_name if len(levels) == 1 else {tvm.ir.GlobalVar(MAIN): dispatcher(names)}
        module = compile_functions(entry, lowest.device.host)

    _, functions, schedule, timed = programs[-1]
    if profile:
        signature = _with_output(signature, Port("nanoseconds", "int64", (len(timed) + 1,)))
    artifact = Artifact(dialect, module, signature, target, packed.result())
    if level_objects:
        objects = {name: contents for future in level_objects for name, contents in future.result().items()}
        artifact = replace(artifact, levels=tuple(map(_described, levels)), level_objects=objects)
    if isinstance(device := functions.device, CudaDevice):
        artifact = replace(artifact, fatbin=device.fatbin(), gpu_kernels=[kernel.name for kernel in device.kernels])
    elif dialect == "relax":
        from relay_onnx.codegen.jit import JitEngine

        in_memory = functools.partial(JitEngine, lowest.by_name, names[0], lowest.device.host, signature)
        artifact = replace(artifact, in_memory=in_memory)
    return Compilation(artifact, functions, schedule, timed)


def _devices(levels: Sequence[Level], precision: Precision) -> list[Device]:
    if levels[0].target.kind.name == "cuda":
        return [CudaDevice(levels[0].target, precision)]
    targets = [level.target for level in levels]
    return [CpuDevice(*level, precision, sharers=targets if len(targets) > 1 else ()) for level in levels]


def _write(
    graph: Graph,
    weights: WeightBlock,
    numbers: Iterator[int],
    state_count: int,
    profile: bool,
    name: str,
    device: Device,
) -> _Written:
    graph = with_aligned_operands(device.lower(graph))
    graph = place_known_values(keep_scalars_on_host(graph, puts_off_checks=device.has_own_memory))
    schedule = schedule_graph(graph, device.template_of, device.has_vectors)
    timed = [step for step, _ in schedule.walk() if isinstance(step, Kernel) or step.op is FOREIGN] if profile else []
    slots: list[Hashable] = [*timed, PROGRAM] if profile else []
    functions = Functions(device, numbers)
    write_program(name, schedule, functions, weights, slots, state_count)
    if device.address_dtype == UINT32:
        _require_32_bits(schedule, weights)
    return _Written(name, functions, schedule, timed)


def _require_32_bits(schedule: Schedule, weights: WeightBlock) -> None:
    """Of what is known by now. A run checks the sizes that are open."""
    ports = [byte_size(x) for x in schedule.graph.inputs]
    for segment in schedule.segments:
        blocks = [*ports, segment.arena_bytes, *map(byte_size, segment.kept)]
        sizes = [weights.size, *(int(dims.bounds(size)[0]) for size in blocks)]
        if max(sizes) >= 2**31 or sum(sizes) >= 2**32:
            raise UnsupportedError(
                f"the model is too large for addresses of 32 bits: it has {weights.size / 2**30:.1f} GiB of weights, "
                f"and needs {sum(sizes[1:]) / 2**30:.1f} GiB more to run. WebAssembly has 4 GiB, and 2 in one piece"
            )


def _objects_of(program: _Written) -> dict[str, bytes]:
    module = compile_functions(program.functions.by_name, program.functions.device.host)
    return {f"{program.name}_{name}": contents for name, contents in object_files(module).items()}


def _described(level: Level) -> CpuLevel:
    options = target_options(level.target)
    return CpuLevel(level_name(options), cpu.required_by(options).features)
