"""What a kind of hardware brings to the compiler."""

from typing import Any, Protocol

from relay_onnx.codegen.code import Code
from relay_onnx.core import Graph
from relay_onnx.core.dtypes import DType
from relay_onnx.core.primitive import Primitive
from relay_onnx.schedule.templates import Template


class Device(Protocol):
    host: Any
    """The LLVM target of the functions that are written: the kernels, or what launches them."""
    address_dtype: DType
    """The unsigned integer that is as wide as the host's addresses."""
    has_own_memory: bool
    """The host cannot touch its tensors, except by uploading and downloading."""
    has_vectors: bool
    """A kernel's thread handles several neighbouring elements at once."""

    def lower(self, graph: Graph) -> Graph:
        """Choose layouts, pack weights, and decompose whatever has no kernel."""

    def template_of(self, primitive: Primitive) -> Template | None:
        """The kernel of each primitive that `lower` leaves, beside those that fusion inlines."""

    def new_code(self) -> Code:
        """An empty kernel body."""
