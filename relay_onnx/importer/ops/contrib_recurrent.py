"""com.microsoft's DynamicQuantizeLSTM: 8-bit weights, times the dynamically quantised input and hidden state."""

from dataclasses import dataclass
from typing import Any

from relay_onnx.core import Value, ops
from relay_onnx.core.dtypes import INT64
from relay_onnx.errors import ModelError
from relay_onnx.importer.calling import NodeInfo
from relay_onnx.importer.ops.contrib_quantized import dynamic_quantize_matmul
from relay_onnx.importer.ops.recurrent import Attributes, Weights, lstm_cell, recur, split_weights
from relay_onnx.importer.registry import converter


@dataclass(frozen=True)
class _QuantizedWeights(Weights):
    w_scale: Value
    w_zero: Value
    r_scale: Value
    r_zero: Value

    def times_w(self, x: Value) -> Value:
        return dynamic_quantize_matmul(x, self.w, self.w_scale, self.w_zero)

    def times_r(self, h: Value) -> Value:
        return dynamic_quantize_matmul(h, self.r, self.r_scale, self.r_zero)


@converter("DynamicQuantizeLSTM", domain="com.microsoft")
def dynamic_quantize_lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    p: Value | None = None,
    *parameters: Value | None,
    input_forget: int = 0,
    node: NodeInfo,
    **given: Any,
) -> list[Value | None]:
    """W and R are transposed from LSTM's. The parameters are the scale and the zero point of W, and then of R."""
    if "layout" in given:
        raise ModelError("unknown attribute 'layout'")
    attributes = Attributes.of(given)
    directions = split_weights(4, x, w.T, r.T, b, attributes)
    checked = [_per_direction(parameter, len(directions)) for parameter in parameters if parameter is not None]
    if len(checked) != 4 or len(parameters) != 4:
        raise ModelError("it needs a scale and a zero point for each of W and R")
    weights = [
        _QuantizedWeights(plain.w, plain.r, plain.w_bias, plain.r_bias, *(parameter[k] for parameter in checked))
        for k, plain in enumerate(directions)
    ]
    if lengths is not None:  # the steps that no sequence reaches do not count towards the input's range
        x = ops.where(ops.iota(x.shape[0], 0, 3) < ops.reduce("max", lengths.astype(INT64)), x, 0)
    return recur(lstm_cell(p, input_forget, attributes), x, weights, lengths, [h, c], attributes, node)


def _per_direction(parameter: Value, count: int) -> Value:
    if parameter.rank not in (1, 2):
        raise ModelError(f"a scale or a zero point must be a vector or a matrix, but is {parameter.type}")
    return ops.with_dim(parameter, 0, count, "the rows of a scale or a zero point and the directions")
