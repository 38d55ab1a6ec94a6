"""A device's table, which says for each primitive and composite how it runs there."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from relay_onnx.core import Graph, Node, Value, dims, ops
from relay_onnx.core.primitive import Primitive
from relay_onnx.core.rewrite import decompose, rewrite
from relay_onnx.passes.layout import sink_transpose
from relay_onnx.passes.tidying import tidy
from relay_onnx.schedule.templates import KernelPrimitive, Template

Options = TypeVar("Options")

_ALONG_AXES = (ops.MEAN, ops.softmax, ops.log_softmax)


def _always(_: Node) -> bool:
    return True


@dataclass(frozen=True)
class Row(Generic[Options]):
    """A composite without a row is decomposed, and so is a node that its row does not accept."""

    lower: Callable[[Options, Node, Sequence[Value]], Value] | None = None
    """From the node's new operands, the same result by the device's own `KernelPrimitive`s."""
    template: Template | None = None
    """The kernel of a node that stays as it is."""
    accepts: Callable[[Node], bool] = _always


class Table(Generic[Options]):
    def __init__(self, rows: Mapping[Primitive, Row[Options]]) -> None:
        self._rows = rows

    def template_of(self, primitive: Primitive) -> Template | None:
        if isinstance(primitive, KernelPrimitive):
            return primitive.template
        return self._rows[primitive].template if primitive in self._rows else None

    def spell_out(self, graph: Graph) -> Graph:
        """Decompose what has no kernel. Means and softmaxes wait, since the layout decides along which axis they go."""
        return decompose(graph, lambda node: node.op in _ALONG_AXES or self._stays_whole(node))

    def lower(self, graph: Graph, options: Options) -> Graph:
        """For a graph that has been spelled out. Its kernels choose layouts, which then spread to the other nodes."""

        def rule(node: Node, inputs: Sequence[Value]) -> Value | None:
            row = self._rows.get(node.op)
            if row and row.lower and row.accepts(node):
                return row.lower(options, node, inputs)
            return sink_transpose(node, inputs)

        return tidy(decompose(rewrite(graph, rule), self._stays_whole))

    def _stays_whole(self, node: Node) -> bool:
        is_inlined = node.op.is_elementwise or node.op is ops.PAD
        return is_inlined or (node.op in self._rows and self._rows[node.op].accepts(node))


def has_whole_words(product: Node) -> bool:
    """Whether each block of a `block_matmul` fills words of 32 bits, whatever its codes' width."""
    a, codes, *_ = product.inputs
    return product.params["block"] % 16 == 0 and dims.is_static((a.shape[-1], *codes.shape))


def is_along_last_axis(node: Node) -> bool:
    return bool(node.params["axis"] == node.output.rank - 1)
