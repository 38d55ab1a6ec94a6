"""Kernels for CPUs, through LLVM."""

from collections.abc import Mapping
from typing import Any

from relay_onnx.core import Graph
from relay_onnx.kernels import portable
from relay_onnx.kernels.choices import Choices
from relay_onnx.kernels.cpu import attention, conv, expansion, gemm, rows, stencil, tied, winograd
from relay_onnx.kernels.cpu.lower import lower
from relay_onnx.kernels.cpu.machine import CpuCode, Machine
from relay_onnx.kernels.fusion import Template


class Cpu:
    """See `device.Device`."""

    templates: Mapping[str, Template] = {
        name: template
        for family in (portable, attention, conv, expansion, gemm, rows, stencil, tied, winograd)
        for name, template in family.TEMPLATES.items()
    }
    has_own_memory = False

    def __init__(self, target: Any, choices: Choices | None = None) -> None:
        self.host, self.machine, self.choices = target, Machine.of(target), choices or Choices()

    def lower(self, graph: Graph) -> Graph:
        return lower(graph, self.machine, self.choices)

    def new_code(self) -> CpuCode:
        return CpuCode(self.machine)
