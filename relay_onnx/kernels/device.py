"""What a kind of hardware brings to the compiler."""

from collections.abc import Mapping
from typing import Any, Protocol

from relay_onnx.core import Graph
from relay_onnx.kernels.code import Code
from relay_onnx.kernels.fusion import Template


class Device(Protocol):
    host: Any
    """The LLVM target of the functions that are written: the kernels, or what launches them."""
    has_own_memory: bool
    """The host cannot touch its tensors, except through the `device_*` functions that are linked into the library."""

    @property
    def templates(self) -> Mapping[str, Template]:
        """The kernel of each primitive that `lower` leaves, beside those that fusion inlines."""

    def lower(self, graph: Graph) -> Graph:
        """Choose layouts, pack weights, and decompose whatever has no kernel."""

    def new_code(self) -> Code:
        """An empty kernel body."""
