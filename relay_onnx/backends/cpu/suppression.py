"""Non-maximum suppression. Boxes are ranked only as far as needed, and each meets the chosen ones in vectors."""

from collections.abc import Sequence

from relay_onnx.backends.cpu.plans import CpuOptions
from relay_onnx.backends.cpu.tournament import Tournament, require_positions_fit, tree_size
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.reader import Reader, flatten
from relay_onnx.codegen.terms import Memory, Term
from relay_onnx.core import Dim, Node, TensorType, Value, dims, ops
from relay_onnx.core.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template

_MEASURES = 5
"""A box's four bounds and its area."""


def has_float_boxes(node: Node) -> bool:
    return all(operand.dtype == FLOAT32 for operand in node.inputs)


def _chosen_size(most: Dim, lanes: int) -> Dim:
    return dims.ceildiv(most, lanes) * lanes * _MEASURES


def lower(options: CpuOptions, node: Node, inputs: Sequence[Value]) -> Value:
    require_positions_fit(inputs[1])
    lanes = options.isa.lanes
    most = node.params["most"]
    room = 2 * tree_size(inputs[1].shape[-1], lanes) + _chosen_size(most, lanes)
    return ops.window(SUPPRESS(*inputs, room=room, **node.params), -1, room, most)


class _Chosen:
    """A vector of each measure for so many boxes, and then for the next. Spare lanes are empty boxes."""

    def __init__(self, code: Code, room: Memory) -> None:
        self._code = code
        self._room = room
        self.count = code.variable(code.literal(0, INT64))

    def add(self, box: Sequence[Term]) -> None:
        code = self._code
        lanes = code.vector_lanes
        place = code.opaque(self.count.get())
        block = self._room.shifted(place // lanes * lanes * _MEASURES)
        with code.when(code.index(place % lanes).equals(0)):
            block.store(0, code.literal(0, FLOAT32).widened(lanes * _MEASURES))
        for row, measure in enumerate(box):
            block[row * lanes + place % lanes] = measure
        self.count.set(self.count.get() + 1)

    def overlap(self, box: Sequence[Term], threshold: Term) -> Term:
        """Whether any does, by more than the threshold. A NaN reaches the ratio through an area."""
        code = self._code
        lanes = code.vector_lanes
        is_found = code.variable(code.literal(False, BOOL))
        done = code.variable(code.literal(0, INT64))
        searching = code.variable(self.count.get() > 0)
        with code.while_(searching):
            block = self._room.shifted(code.opaque(done.get()) * _MEASURES)
            other = [block.load(row * lanes, lanes) for row in range(_MEASURES)]
            height, width = (
                arithmetic.at_least(
                    arithmetic.at_most(other[2 + axis], box[2 + axis]) - arithmetic.at_least(other[axis], box[axis]), 0
                )
                for axis in range(2)
            )
            shared = height * width
            is_found.set(code.any_lane(shared / (box[4] + other[4] - shared) > threshold))
            done.set(done.get() + lanes)
            searching.set(~is_found.get() & (done.get() < self.count.get()))
        return is_found.get()


def _measures(numbers: Sequence[Term], is_centred: bool) -> list[Term]:
    pairs = list(zip(numbers[:2], numbers[2:], strict=True))
    low = [a - b / 2 if is_centred else arithmetic.minimum(a, b) for a, b in pairs]
    high = [a + b / 2 if is_centred else arithmetic.maximum(a, b) for a, b in pairs]
    return [*low, *high, (high[0] - low[0]) * (high[1] - low[1])]


def _write(reader: Reader, node: Node) -> None:
    code = reader.code
    (boxes, scores, overlap, *least) = node.inputs
    most = node.params["most"]
    *groups, length = scores.shape
    with code.parallel(groups, length + 100 * most) as group:
        row = reader.output.shifted(flatten((*group, 0), node.output.shape))
        picks = row.shifted(node.params["room"])
        for position in code.vectors(most):
            picks[position] = -1

        def cost(position: Dim) -> Term:
            """Negated, a NaN comes last."""
            return reader.at(scores, (*group, position)) * -1.0

        tournament = Tournament(code, cost, FLOAT32, length, False, code.memory(row.address(), FLOAT64))
        chosen = _Chosen(code, code.memory(row.address(2 * tree_size(length, code.vector_lanes)), FLOAT32))
        left = code.variable(code.index(length))
        choosing = code.variable(code.index(dims.minimum(most, length)) > 0)
        with code.while_(choosing):
            best = code.opaque(tournament.position(), length)
            if least:
                choosing.set(reader.at(scores, (*group, best)) > reader.at(least[0], ()))
            with code.when(choosing.get()):
                tournament.advance()
                box = _measures([reader.at(boxes, (group[0], best, at)) for at in range(4)], node.params["is_centred"])
                with code.when(~chosen.overlap(box, reader.at(overlap, ()))):
                    picks[code.opaque(chosen.count.get())] = code.index(best).astype(INT32)
                    chosen.add(box)
                left.set(left.get() - 1)
                choosing.set((left.get() > 0) & (chosen.count.get() < code.index(most)))


SUPPRESS = KernelPrimitive(
    "suppress",
    lambda _, scores, *__, room, most, is_centred: TensorType((*scores.shape[:2], room + most + most % 2), INT32),
    template=Template(_write, (Need.STRIDED, Need.DENSE)),
)
"""`choose_boxes`, with room to work in before each row. Rows are of even length, which aligns their float64s."""
