"""Softmaxes and layer norm over the last axis. A row is computed once, and finished while it is in the cache."""

from collections.abc import Callable

from relay_onnx.backends.portable import fold_row
from relay_onnx.codegen import arithmetic
from relay_onnx.codegen.code import Code
from relay_onnx.codegen.reader import Index, Reader, flatten
from relay_onnx.codegen.terms import Memory, Term
from relay_onnx.core import Dim, Node
from relay_onnx.core.dtypes import INT32
from relay_onnx.schedule.templates import Need, Template

_LONGEST_ON_STACK = 16384


def _stored(row: Memory, index: Index, value: Term) -> Term:
    row[index[0]] = value
    return value


def _output_row(reader: Reader, node: Node, line: Index) -> Memory:
    return reader.output.shifted(flatten((*line, 0), node.output.shape))


def store_and_find_peak(code: Code, row: Memory, length: Dim, score: Callable[[Dim], Term]) -> Term:
    """The maximum may skip a NaN, which reaches a softmax's sum anyway."""
    return fold_row(code, "max", row.dtype, (), length, lambda at: _stored(row, at, score(at[0])), arithmetic.at_least)


def _write_softmax(reader: Reader, node: Node) -> None:
    code = reader.code
    (x,) = node.inputs
    length = x.shape[-1]
    with code.parallel(x.shape[:-1], 4 * length) as line:
        row = _output_row(reader, node, line)
        peak = store_and_find_peak(code, row, length, lambda position: reader.at(x, (*line, position)))

        def weight(at: Index) -> Term:
            return _stored(row, at, arithmetic.exp_of_negative(row[at[0]] - peak, keeps_subnormals=True))

        scale = 1 / fold_row(code, "sum", x.dtype, (), length, weight)
        for position in code.vectors(length):
            row[position] *= scale


def _write_log_softmax(reader: Reader, node: Node) -> None:
    """As in the decomposition, the peak's own weight of 1 stays out of the sum."""
    code = reader.code
    (x,) = node.inputs
    length = x.shape[-1]
    with code.parallel(x.shape[:-1], 4 * length) as line:
        row = _output_row(reader, node, line)
        peak = store_and_find_peak(code, row, length, lambda position: reader.at(x, (*line, position)))

        def weight(at: Index) -> Term:
            shifted = row[at[0]] - peak
            return shifted.equals(0).select(0, arithmetic.exp_of_negative(shifted, keeps_subnormals=True))

        peaks = fold_row(code, "sum", INT32, (), length, lambda at: row[at[0]].equals(peak).astype(INT32))
        rest = fold_row(code, "sum", x.dtype, (), length, weight) + (peaks - 1).astype(x.dtype)
        total = rest + 1
        logarithm = code.function("log", total) + (rest - (total - 1)) / total  # with what adding 1 rounded away
        for position in code.vectors(length):
            row[position] = row[position] - peak - logarithm


def _has_short_rows(node: Node) -> bool:
    length = node.output.shape[-1]
    return isinstance(length, int) and length <= _LONGEST_ON_STACK


def _write_layer_norm(reader: Reader, node: Node) -> None:
    code = reader.code
    (x, scale, bias) = node.inputs
    length = x.shape[-1]
    with code.parallel(x.shape[:-1], 2 * length) as line:
        if reader.kernel.root is node:
            row = _output_row(reader, node, line)
        else:  # an epilogue may give the output another type or order
            assert isinstance(length, int)
            row = code.scratch(length, x.dtype)
        count = code.index(length).astype(x.dtype)
        mean = (
            fold_row(code, "sum", x.dtype, (), length, lambda at: _stored(row, at, reader.at(x, (*line, *at)))) / count
        )
        variance = fold_row(code, "sum", x.dtype, (), length, lambda at: _squared(row[at[0]] - mean)) / count
        inverse = 1 / code.function("sqrt", variance + node.params["epsilon"])
        for position in code.vectors(length):
            normal = (row[position] - mean) * inverse
            result = arithmetic.fma(normal, reader.at(scale, (position,)), reader.at(bias, (position,)))
            reader.finish((*line, position), result)


def _squared(x: Term) -> Term:
    return x * x


SOFTMAX = Template(_write_softmax, (Need.ONCE,))
LOG_SOFTMAX = Template(_write_log_softmax, (Need.ONCE,))
LAYER_NORM = Template(_write_layer_norm, (Need.ONCE, Need.STRIDED), has_epilogue=True, suits_epilogue=_has_short_rows)
