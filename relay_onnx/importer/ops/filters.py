"""Window functions and the mel filter bank."""

import math

from relay_onnx.core import Value, ops
from relay_onnx.core.dtypes import FLOAT64
from relay_onnx.importer.registry import converter
from relay_onnx.importer.tensors import dtype_of


def _cosine_window(size: Value, periodic: int, output_datatype: int, *coefficients: float) -> Value:
    length = ops.as_size(size, "the size of a window")
    angles = ops.iota(length).astype(FLOAT64) * (2 * math.pi) / (length if periodic else length - 1)
    constant, *harmonics = coefficients
    first, *others = (weight * ops.cos(order * angles) for order, weight in enumerate(harmonics, 1))
    return sum(others, constant + first).astype(dtype_of(output_datatype))


@converter("HannWindow")
def hann_window(size: Value, *, periodic: int, output_datatype: int) -> Value:
    return _cosine_window(size, periodic, output_datatype, 0.5, -0.5)


@converter("HammingWindow")
def hamming_window(
    size: Value, *, periodic: int, output_datatype: int, alpha: float = 25 / 46, beta: float = 21 / 46
) -> Value:
    """The coefficients became attributes, with other defaults, in opset 29."""
    return _cosine_window(size, periodic, output_datatype, alpha, -beta)


@converter("BlackmanWindow")
def blackman_window(size: Value, *, periodic: int, output_datatype: int) -> Value:
    return _cosine_window(size, periodic, output_datatype, 0.42, -0.5, 0.08)


@converter("MelWeightMatrix", widen=False)
def mel_weight_matrix(
    num_mel_bins: Value, dft_length: Value, sample_rate: Value, lower: Value, upper: Value, *, output_datatype: int
) -> Value:
    bands = ops.as_size(num_mel_bins, "num_mel_bins")
    length = ops.as_size(dft_length, "dft_length")
    rate, lower, upper = (value.reshape().astype(FLOAT64) for value in (sample_rate, lower, upper))
    ops.check((rate > 0) & (lower >= 0) & (lower <= upper), "the sample rate must be positive, and the edges in order")
    # Steps that are even in mels are even in log(1 + hertz / 700).
    growth = ops.log((700 + upper) / (700 + lower)) / (bands + 2)
    hertz = lower + (700 + lower) * (ops.exp(ops.iota(bands + 2).astype(FLOAT64) * growth) - 1)
    edges = ops.floor((length + 1) * hertz / rate)
    left, peak, right = (ops.window(edges, 0, start, bands) for start in range(3))
    bins = ops.iota(length // 2 + 1).astype(FLOAT64)[:, None]
    slopes = ops.where(
        bins < peak, (bins - left) / ops.maximum(peak - left, 1), (right - bins) / ops.maximum(right - peak, 1)
    )
    return ops.where(ops.equal(bins, peak), 1, ops.maximum(slopes, 0)).astype(dtype_of(output_datatype))
