"""Reductions, softmax and layer norm. A warp shares a short row, and a whole block a long one."""

from collections.abc import Callable

from relay_onnx.core import Dim, Node, dims, ops
from relay_onnx.core.dtypes import DType
from relay_onnx.kernels import arithmetic, portable
from relay_onnx.kernels.cuda.grid import BLOCKS_TO_FILL, THREADS, WARP, CudaCode, on_gpu
from relay_onnx.kernels.fusion import Need, Template, estimate
from relay_onnx.kernels.reader import Reader, flatten, unflatten
from relay_onnx.kernels.terms import Term

_SHORT_ROW = 16
"""A thread reduces fewer elements than this by itself."""


def _team_size(rows: Dim, length: Dim) -> int:
    is_scarce = estimate(rows) < BLOCKS_TO_FILL * THREADS // WARP
    return THREADS if estimate(length) >= (THREADS if is_scarce else 8 * THREADS) else WARP


def _fold(
    code: CudaCode, op: str, dtype: DType, length: Dim, member: Dim, size: int, at: Callable[[Dim], Term]
) -> Term:
    """Reduce a row. Each member of the team visits the same positions in every pass, and all get the result."""
    combine = arithmetic.COMBINERS[op]
    total = code.variable(code.literal(ops.identity_element(op, dtype), dtype))
    for position in code.strided(length, member, size):
        total.set(combine(total.get(), at(position)))
    return code.across_team(combine, total.get(), size)


def _write_reduce(reader: Reader, node: Node) -> None:
    code, (x,), axes, shape = on_gpu(reader), node.inputs, node.params["axes"], node.output.shape
    extents = [x.shape[axis] for axis in axes]
    length, is_innermost = dims.product(extents), all(size == 1 for size in shape[axes[-1] :])
    # Along an outer axis, neighbouring threads read neighbouring elements if each has a result of its own.
    if dims.le(length, _SHORT_ROW) or (not is_innermost and estimate(node.output.size) >= 16 * estimate(length)):
        portable.TEMPLATES["reduce"].write(reader, node)
        return
    size = _team_size(node.output.size, length)
    with code.teams(shape, size) as (index, member):

        def element(position: Dim) -> Term:
            along = dict(zip(axes, unflatten(position, extents), strict=True))
            return reader.at(x, [along.get(axis, outer) for axis, outer in enumerate(index)])

        total = _fold(code, node.params["op"], x.dtype, length, member, size, element)
        with code.when(code.index(member).equals(0)):
            reader.finish(index, total)


class _Row:
    """One row of the output. The operand is computed once into it, and finished there."""

    def __init__(self, reader: Reader, node: Node, line: tuple[Dim, ...], member: Dim, size: int) -> None:
        self._reader, self._x, self._line, self._team = reader, node.inputs[0], line, (member, size)
        self._memory = reader.output.shifted(flatten((*line, 0), self._x.shape))

    def fold(self, op: str, at: Callable[[Dim], Term]) -> Term:
        return _fold(on_gpu(self._reader), op, self._x.dtype, self._x.shape[-1], *self._team, at)

    def fill(self, position: Dim) -> Term:
        return self.set(position, self._reader.at(self._x, (*self._line, position)))

    def set(self, position: Dim, value: Term) -> Term:
        self._memory[position] = value
        return value

    def __getitem__(self, position: Dim) -> Term:
        return self._memory[position]


def _write_softmax(reader: Reader, node: Node) -> None:
    code, (*outer, length) = on_gpu(reader), node.output.shape
    size = _team_size(dims.product(outer), length)
    with code.teams(outer, size) as (line, member):
        row = _Row(reader, node, line, member, size)
        peak = row.fold("max", row.fill)
        total = row.fold("sum", lambda position: row.set(position, arithmetic.exp_of_negative(row[position] - peak)))
        scale = code.kept(1 / total)
        for position in code.strided(length, member, size):
            row.set(position, row[position] * scale)


def _write_layer_norm(reader: Reader, node: Node) -> None:
    code, (x, scale, bias), (*outer, length) = on_gpu(reader), node.inputs, node.output.shape
    size = _team_size(dims.product(outer), length)
    with code.teams(outer, size) as (line, member):
        row, count = _Row(reader, node, line, member, size), code.index(length).astype(x.dtype)
        mean = code.kept(row.fold("sum", row.fill) / count)
        variance = row.fold("sum", lambda position: (deviation := row[position] - mean) * deviation) / count
        inverse = code.kept(1 / code.function("sqrt", variance + node.params["epsilon"]))
        for position in code.strided(length, member, size):
            normal = (row[position] - mean) * inverse
            row.set(position, arithmetic.fma(normal, reader.at(scale, (position,)), reader.at(bias, (position,))))


TEMPLATES = {
    "reduce": Template(_write_reduce, (Need.ONCE,), has_epilogue=True),
    "softmax": Template(_write_softmax, (Need.ONCE,)),
    "layer_norm": Template(_write_layer_norm, (Need.ONCE, Need.STRIDED)),
}
