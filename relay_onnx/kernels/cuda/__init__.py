"""Kernels for NVIDIA's GPUs, through nvcc. runtime/native/cuda.c launches them."""

from collections.abc import Mapping
from typing import Any

import tvm

from relay_onnx.core import Graph
from relay_onnx.kernels import portable
from relay_onnx.kernels.cuda import attention, gemm, nvcc, ordered, rows, windows
from relay_onnx.kernels.cuda.grid import CudaCode
from relay_onnx.kernels.cuda.lower import lower
from relay_onnx.kernels.cuda.source import KernelSource, translation_unit
from relay_onnx.kernels.fusion import Template


class Cuda:
    """See `device.Device`."""

    templates: Mapping[str, Template] = {
        name: template
        for family in (portable, attention, gemm, ordered, rows, windows)
        for name, template in family.TEMPLATES.items()
    }
    has_own_memory = True

    def __init__(self, target: Any) -> None:
        self.host = target.host or tvm.target.Target("llvm")
        self.architectures = nvcc.architectures(str(target.attrs["arch"]))
        self.kernels: dict[KernelSource, int] = {}

    def lower(self, graph: Graph) -> Graph:
        return lower(graph, has_tensor_cores=nvcc.generation(self.architectures[0]) >= 80)

    def new_code(self) -> CudaCode:
        return CudaCode(self.kernels)

    def fatbin(self) -> bytes:
        """The device's side."""
        return nvcc.fatbin(translation_unit(self.kernels), self.architectures)
