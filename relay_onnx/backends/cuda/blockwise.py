"""Products with weights that are quantised in blocks, and stay so in memory. They are computed in float32.

For few rows a warp takes each result, and reads its codes a word to a thread. For more, the codes become floats on
their way into a tile's shared memory. Only one of the two launches has any blocks.
"""

from collections.abc import Sequence
from dataclasses import replace

from relay_onnx.backends.cuda.gemm import THIN, left_operand
from relay_onnx.backends.cuda.grid import WARP, on_gpu
from relay_onnx.backends.cuda.staging import Operand
from relay_onnx.backends.cuda.tiles import write_product
from relay_onnx.backends.cuda.tiling import choose_tiling
from relay_onnx.backends.narrow import at_full_width, at_own_width
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.reader import Index, Reader
from relay_onnx.codegen.terms import Term
from relay_onnx.core import Dim, Node, TensorType, Value, dims
from relay_onnx.core.dtypes import FLOAT32, INT32
from relay_onnx.schedule.templates import KernelPrimitive, Need, Template


def lower(_: None, node: Node, inputs: Sequence[Value]) -> Value:
    a, codes, scales, zeros = inputs
    a = a.reshape(dims.product(a.shape[:-1]), a.shape[-1])
    layout = {name: node.params[name] for name in ("bits", "block")}
    return BLOCK_GEMM(a, codes, at_own_width(scales, may_be_float16=True), zeros, **layout)


class _Weights:
    def __init__(self, reader: Reader, node: Node) -> None:
        self._reader = reader
        _, self._codes, self._scales, self._zeros = node.inputs
        self._bits: int = node.params["bits"]
        self._block: int = node.params["block"]
        self.per_word = 32 // self._bits
        self._words = reader.code.memory(reader.dense(self._codes).address(), INT32)

    def word(self, column: Dim, number: Dim) -> Term:
        return self._words[column * (self._codes.shape[1] // 4) + number]

    def code(self, word: Term, place: Dim) -> Term:
        shift = self._reader.code.index(place * self._bits).astype(INT32)
        code: Term = (word >> shift) & (2**self._bits - 1)
        return code.astype(FLOAT32)

    def scale(self, column: Dim, position: Dim) -> Term:
        return at_full_width(self._reader.at(self._scales, (column, position // self._block)))

    def zero(self, column: Dim, position: Dim) -> Term:
        return self._reader.at(self._zeros, (column, position // self._block)[: self._zeros.rank]).astype(FLOAT32)

    def at(self, index: Index) -> Term:
        (column, position) = index
        code = self.code(self.word(column, position // self.per_word), position % self.per_word)
        return (code - self.zero(column, position)) * self.scale(column, position)


def _write_few_rows(reader: Reader, node: Node, weights: _Weights, rows: Dim) -> None:
    code = on_gpu(reader)
    a = node.inputs[0]
    depth = a.shape[1]
    zero = code.literal(0, FLOAT32)
    with code.teams((node.output.shape[1], rows), WARP) as ((column, row), member):
        total = code.variable(zero)
        for number in code.strided(dims.ceildiv(depth, weights.per_word), member, WARP):
            first = number * weights.per_word
            word = weights.word(column, number)
            offset = code.kept(weights.zero(column, first))
            part = code.variable(zero)
            with code.unrolled(weights.per_word) as place:
                element = reader.guarded(a, (row, first + place), code.within([first + place], [depth]), zero)
                part.set(arithmetic.fma(weights.code(word, place) - offset, element, part.get()))
            total.set(arithmetic.fma(part.get(), weights.scale(column, first), total.get()))
        result = code.across_team(arithmetic.COMBINERS["sum"], total.get(), WARP)
        with code.when(code.index(member).equals(0)):
            reader.finish((row, column), result)


def _write(reader: Reader, node: Node) -> None:
    a = node.inputs[0]
    (rows, columns) = node.output.shape
    depth = a.shape[1]
    weights = _Weights(reader, node)
    has_few = dims.less(rows, THIN + 1)
    if has_few != 0:
        _write_few_rows(reader, node, weights, rows * has_few)
    if has_few != 1:
        matrix = Value(TensorType((columns, depth), FLOAT32))
        right = Operand(matrix, lambda _, column, at: (column, at), columns, depth, True, compute=weights.at)
        tiling = replace(choose_tiling(1, rows, columns, depth, FLOAT32, on_tensor_cores=False), parts=1)
        write_product(reader, tiling, [1 - has_few], left_operand(a), right, lambda _part, _batch, *index: index)


BLOCK_GEMM = KernelPrimitive(
    "block_gemm",
    lambda a, codes, *_, **_params: TensorType((a.shape[0], codes.shape[0]), FLOAT32),
    template=Template(_write, (Need.DENSE,), has_epilogue=True),
)
