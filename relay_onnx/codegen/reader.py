"""Computing one element, or one vector, of a value inside a kernel."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.terms import Memory, Term
from relay_onnx.core import Dim, Node, Value, dims, ops
from relay_onnx.schedule.fusion import VIEWS, Kernel, is_literal

Index: TypeAlias = tuple[Dim, ...]


def flatten(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    offset: Dim = 0
    for position, size in zip(index, shape, strict=True):
        offset = offset * size + position
    return offset


def unflatten(offset: Dim, shape: Sequence[Dim]) -> Index:
    index: list[Dim] = []
    for axis in reversed(range(len(shape))):
        outer = 0 if all(size == 1 for size in shape[:axis]) or shape[axis] == 0 else offset // shape[axis]
        index.append(offset - outer * shape[axis])
        offset = outer
    return tuple(index[::-1])


def reindex(index: Sequence[Dim], old: Sequence[Dim], new: Sequence[Dim]) -> Index:
    """Where an element is after a reshape. Axes that the reshape leaves alone take no arithmetic."""
    if old and new and old[0] == new[0]:
        return (index[0], *reindex(index[1:], old[1:], new[1:]))
    if old and new and old[-1] == new[-1]:
        return (*reindex(index[:-1], old[:-1], new[:-1]), index[-1])
    return unflatten(flatten(index, old), new)


def broadcast_index(index: Sequence[Dim], shape: Sequence[Dim]) -> Index:
    """Where an operand of the given shape is read for an index of the result."""
    return tuple(
        0 if size == 1 else position for position, size in zip(index[len(index) - len(shape) :], shape, strict=True)
    )


def viewed(view: Node, index: Sequence[Dim]) -> Index:
    """The index in its operand of an element of a view."""
    x = view.inputs[0]
    params = view.params
    match view.op.name:
        case "reshape":
            return reindex(index, view.output.shape, x.shape)
        case "broadcast":
            return broadcast_index(index, x.shape)
        case "repeat":
            return ops.replaced(index, params["axis"], index[params["axis"]] // params["count"])
        case "transpose":
            return tuple(index[params["axes"].index(axis)] for axis in range(x.rank))
    window = zip(params["starts"], params["steps"], index, strict=True)
    return tuple(start + step * position for start, step, position in window)


class Reader:
    """A kernel's view of its values: those in memory are loaded, and its members are computed."""

    def __init__(self, code: Code, kernel: Kernel, memory: dict[Value, Memory], output: Memory) -> None:
        self.code = code
        self.kernel = kernel
        self.memory = memory
        self.output = output
        self._anchor_result: Callable[[], Term] | None = None

    @property
    def gains_by_wide_vectors(self) -> bool:
        """Whether there is a long chain of steps to compute, and nothing that would break a wide vector up."""
        names = {node.op.name for node in self.kernel.members if node is not self.kernel.anchor}
        return not names.isdisjoint(arithmetic.LONG_CHAINS) and names.isdisjoint({"transpose", "take", "pad"})

    @property
    def residuals(self) -> list[Memory]:
        """The arrays that `finish` reads in the order of the anchor's results."""
        assert self.kernel.anchor
        results = self.kernel.anchor.output
        following = {results}
        operands: list[Value] = []
        for node in self.kernel.members:
            if (node.op.is_elementwise or node.op is ops.RESHAPE) and not following.isdisjoint(node.inputs):
                following.add(node.output)
                operands += [x for x in node.inputs if x.size == results.size]
        reshaped = [view.inputs[0] for x in operands if x not in self.memory and (view := x.made_by("reshape"))]
        return [self.memory[x] for x in dict.fromkeys(operands + reshaped) if x in self.memory]

    def dense(self, value: Value) -> Memory:
        """The memory of an operand that its template needs `DENSE`."""
        if is_literal(value):
            return self.code.spill(self.at(value, (0,) * value.rank))
        return self.memory[value]

    def at(self, value: Value, index: Sequence[Dim]) -> Term:
        if is_literal(value):
            assert value.const is not None
            return self.code.literal(value.const.item(), value.dtype)
        key = (value, *index)
        if key not in self.code.computed:
            if value in self.memory:
                term = self.memory[value][flatten(index, value.shape)]
            elif value.node is self.kernel.anchor:
                assert self._anchor_result
                return self._anchor_result()
            else:
                assert value.node
                term = self._compute(value.node, tuple(index))
            self.code.computed[key] = term
        return self.code.computed[key]

    def locate(self, value: Value, index: Sequence[Dim]) -> Memory | None:
        """The memory that starts at an element, if there are only views between it and memory."""
        while value not in self.memory:
            view = None if is_literal(value) else value.made_by(*VIEWS)
            if view is None:
                return None
            if view.op is ops.RESHAPE and view.inputs[0] in self.memory:
                return self.memory[view.inputs[0]].shifted(flatten(index, value.shape))
            value = view.inputs[0]
            index = viewed(view, index)
        return self.memory[value].shifted(flatten(index, value.shape))

    def finish(self, index: Sequence[Dim], result: Term) -> None:
        """Given the anchor's result at an index, compute and store what follows from it."""
        self.output[self.destination(index)] = self.finished(index, result)

    def finished(self, index: Sequence[Dim], result: Term) -> Term:
        """What `finish` stores."""
        spilled = self.code.spill(result)
        self._anchor_result = lambda: spilled[self.code.lane]
        return self.at(self.kernel.root.output, self._root_index(index))

    def destination(self, index: Sequence[Dim]) -> Dim:
        """Where in the output `finish` stores it."""
        return flatten(self._root_index(index), self.kernel.root.output.shape)

    def _root_index(self, index: Sequence[Dim]) -> Sequence[Dim]:
        assert self.kernel.anchor
        value = self.kernel.anchor.output
        while value is not self.kernel.root.output:
            user = next(node for node in self.kernel.members if value in node.inputs)
            if user.op is ops.TRANSPOSE:
                index = [index[axis] for axis in user.params["axes"]]
            elif user.op is ops.SLICE:  # a flip, which is its own inverse
                index = viewed(user, index)
            else:
                index = reindex(index, value.shape, user.output.shape)
            value = user.output
        return index

    def _compute(self, node: Node, index: Index) -> Term:
        code = self.code
        params = node.params
        name = node.op.name
        if node.op.is_elementwise:
            operands = [self.at(value, broadcast_index(index, value.shape)) for value in node.inputs]
            return arithmetic.RULES[name](*operands, **params)
        if name == "iota":
            return code.index(index[0])
        if name == "dims":
            position = code.index(flatten(index, node.output.shape))
            result = code.index(params["elements"][0])
            for place, element in enumerate(params["elements"][1:], 1):
                result = position.equals(place).select(code.index(element), result)
            return result.astype(node.output.dtype)
        x = node.inputs[0]
        if name == "reshape" and x in self.memory:
            return self.memory[x][flatten(index, node.output.shape)]
        if name in VIEWS or node.op is ops.REPEAT:
            return self.at(x, viewed(node, index))
        return self._take(node, index) if name == "take" else self._pad(node, index)

    def _take(self, node: Node, index: Index) -> Term:
        code = self.code
        (x, indices) = node.inputs
        axis = node.params["axis"]
        before = index[:axis]
        picked = index[axis : axis + indices.rank]
        after = index[axis + indices.rank :]
        size = x.shape[axis]
        if code.varies(*picked) and ops.is_open_broadcast(node):
            is_repeated = code.index(size) < code.index(indices.size)
            return self._either(is_repeated, lambda: code.per_lane(lambda: self._take(node, index)), x, index)
        if code.varies(*picked):
            return code.per_lane(lambda: self._take(node, index))
        position = arithmetic.at_least(arithmetic.at_most(self.at(indices, picked), code.index(size - 1)), 0)
        source = (*before, code.opaque(position, size), *after)
        return self.guarded(x, source, dims.le(1, size) or code.index(size) > 0, code.literal(0, x.dtype))

    def _pad(self, node: Node, index: Index) -> Term:
        code = self.code
        (x, fill) = node.inputs
        source = [position - before for position, (before, _) in zip(index, node.params["widths"], strict=True)]
        padded = [axis for axis, width in enumerate(node.params["widths"]) if width != (0, 0)]
        positions = [source[axis] for axis in padded]
        sizes = [x.shape[axis] for axis in padded]
        if not code.varies(*positions):
            return self.guarded(x, source, code.within(positions, sizes), self.at(fill, ()))
        is_inside = code.within(positions, sizes)
        if not isinstance(is_inside, Term):
            return self.at(x, source)
        is_at_edge = code.any_lane(~is_inside)
        return self._either(is_at_edge, lambda: code.per_lane(lambda: self._pad(node, index)), x, source)

    def _either(self, is_special: Term, special: Callable[[], Term], x: Value, index: Sequence[Dim]) -> Term:
        """A vector that is usually just `at` an index."""
        code = self.code
        result = code.variable(code.literal(0, x.dtype), code.lanes)
        with code.when(~is_special):
            result.set(self.at(x, index))
        with code.when(is_special):
            result.set(special())
        return result.get()

    def guarded(self, x: Value, index: Sequence[Dim], exists: Term | bool, otherwise: Term) -> Term:
        """`at`, for an index that is read only if it exists."""
        if exists is True:
            return self.at(x, index)
        result = self.code.variable(otherwise, self.code.lanes if self.code.varies(*index) else 1)
        with self.code.when(exists):
            result.set(self.at(x, index))
        return result.get()
