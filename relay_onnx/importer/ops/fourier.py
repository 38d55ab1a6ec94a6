"""Fourier transforms, as matrix products.

A signal is [..., samples, parts], with one part if it is real and two if it is complex. `sign` is that of the exponent:
-1 forwards and 1 backwards.
"""

import math

from relay_onnx.core import Dim, Value, dims, ops
from relay_onnx.core.dtypes import FLOAT64, INT64
from relay_onnx.core.primitive import folding_everything
from relay_onnx.errors import ModelError
from relay_onnx.importer.operands import static_dim
from relay_onnx.importer.ops.axes import known_axes
from relay_onnx.importer.registry import converter

_DIRECT_LENGTH = 1024
"""The longest transform that may be one constant matrix."""

_STAGE_COST = 150
"""Of twiddling and moving a sample, in multiply-adds."""

_MOST_OBLONG = 16
"""If an open length's two factors are further apart, the larger one's matrix costs more than chirps do."""


def _cosine(quarters: Value, n: Dim) -> Value:
    """cos(2 pi * quarters / 4n) for whole numbers. The angle is reduced exactly, so that its zeros are exact."""
    phase = quarters - ops.floor(quarters / (4 * n)) * (4 * n)
    return ops.sin((n - ops.minimum(phase, 4 * n - phase)) / n * (math.pi / 2))


def _count(size: Dim, axis: int = 0, rank: int = 1) -> Value:
    return ops.iota(size, axis, rank).astype(FLOAT64)


def _phasors(steps: Value, n: Dim) -> Value:
    """exp(2 pi i * steps / n), with its parts along a new last axis."""
    return _cosine(4 * steps[..., None] - _count(2) * n, n)


def _times(z: Value, w: Value) -> Value:
    """The product of a real or complex tensor and a complex one."""
    w = w.astype(z.dtype)
    return (
        z * w if z.shape[-1] == 1 else z[..., :1] * w + z[..., 1:] * (ops.flip(w, -1) * ops.constant([-1, 1], z.dtype))
    )


def _direct(z: Value, n: Dim, bins: Dim, sign: int) -> Value:
    *batch, length, parts = z.shape
    with folding_everything():
        quarters = 4 * sign * _count(length, 0, 4) * _count(bins, 2, 4) + (_count(parts, 1, 4) - _count(2)) * n
        matrix = _cosine(quarters, n).astype(z.dtype).reshape(length * parts, bins * 2)
    return (z.reshape(dims.product(batch), length * parts) @ matrix).reshape(*batch, bins, 2)


def _two_stage(z: Value, rows: Dim, columns: Dim, sign: int) -> Value:
    """A Cooley-Tukey step for a length of rows * columns: transform down the columns, twiddle, then along the rows."""
    batch = z.shape[:-2]
    n = rows * columns
    grid = ops.shifted(z, z.rank - 2, 0, n).reshape(*batch, rows, columns, z.shape[-1])
    partial = _by_factors(ops.moveaxis(grid, -3, -2), rows, sign)
    with folding_everything():
        twiddles = _phasors(sign * _count(columns, 0, 2) * _count(rows), n).astype(z.dtype)
    spectrum = _by_factors(ops.moveaxis(_times(partial, twiddles), -3, -2), columns, sign)
    return ops.moveaxis(spectrum, -3, -2).reshape(*batch, n, 2)


def _squarest_factors(n: int) -> tuple[int, int]:
    rows = next(factor for factor in range(math.isqrt(n), 0, -1) if n % factor == 0)
    return rows, n // rows


def _squarest_open_factor(n: Dim) -> Dim:
    candidates = 1 + ops.iota(ops.as_size(ops.floor(ops.sqrt(ops.as_value(n, FLOAT64)))))
    divides = ops.equal(ops.rem(ops.as_value(n, INT64), candidates), 0)
    return ops.as_size(ops.reduce("max", ops.where(divides, candidates, 1), 0))


def _largest_prime_factor(n: int) -> int:
    rows, columns = _squarest_factors(n)
    return n if rows == 1 else max(_largest_prime_factor(rows), _largest_prime_factor(columns))


def _by_factors(z: Value, bins: Dim, sign: int) -> Value:
    """One matrix, or two stages if those take less work."""
    *_, n, parts = z.shape
    if isinstance(n, int):
        rows, columns = _squarest_factors(n)
        if rows > 1 and not dims.le(2 * parts * bins, 2 * parts * rows + 4 * columns + _STAGE_COST):
            return ops.window(_two_stage(z, rows, columns, sign), -2, 0, bins)
    return _direct(z, n, bins, sign)


def _bluestein(z: Value, n: Dim, sign: int) -> Value:
    """Any length, even an open one: the transform is a convolution with a chirp, done at a length that is a square."""
    side = ops.as_size(ops.ceil(ops.sqrt(ops.as_value(2 * n, FLOAT64))))
    period = side * side

    def chirp(positions: Value, sign: int) -> Value:
        return _phasors(sign * positions * positions, 2 * n)

    signal = _two_stage(_times(z.astype(FLOAT64), chirp(_count(z.shape[-2]), sign)), side, side, -1)
    kernel = _two_stage(chirp(ops.minimum(_count(period), period - _count(period)), -sign), side, side, -1)
    convolved = ops.window(_two_stage(_times(signal, kernel), side, side, 1), -2, 0, n)
    return (_times(convolved, chirp(_count(n), sign)) / period).astype(z.dtype)


def _transform(z: Value, n: Dim, bins: Dim, sign: int) -> Value:
    """The first bins of the unscaled transform of a signal that is cut, or padded with zeros, to n samples."""
    ops.require(dims.less(0, n), "the length of a Fourier transform must be positive")
    z = ops.window(z, -2, 0, dims.minimum(z.shape[-2], n))
    if isinstance(n, int) and _largest_prime_factor(n) <= _DIRECT_LENGTH:
        return _by_factors(ops.shifted(z, z.rank - 2, 0, n), bins, sign)

    def by_chirps() -> list[Value]:
        return [ops.window(_bluestein(z, n, sign), -2, 0, bins)]

    if isinstance(n, int):
        return by_chirps()[0]
    rows = _squarest_open_factor(n)
    columns = ops.as_size(n // rows)

    def by_stages() -> list[Value]:
        return [ops.window(_two_stage(z, rows, columns, sign), -2, 0, bins)]

    return ops.cond(ops.as_value(columns, INT64) <= _MOST_OBLONG * rows, by_stages, by_chirps)[0]


def _check_signal(x: Value) -> None:
    if x.rank < 2 or static_dim(x.shape[-1], "whether the signal is real or complex") not in (1, 2):
        raise ModelError(f"a signal's last dim must be 1 if it is real and 2 if it is complex, but it is {x.type}")


@converter("DFT")
def dft(x: Value, dft_length: Value | None = None, axis: Value | None = None, *, inverse: int, onesided: int) -> Value:
    _check_signal(x)
    if onesided and x.shape[-1] != (2 if inverse else 1):
        raise ModelError(f"a one-sided transform takes a {'complex' if inverse else 'real'} input, not {x.type}")
    axis = ops.constant(-2) if axis is None else axis.reshape()
    along = ops.position(ops.constant(known[0]) if (known := known_axes(axis)) else axis, x.rank)
    ops.check(along < x.rank - 1, "the last axis holds the real and imaginary parts, and cannot be transformed")

    def from_axis(first: int) -> list[Value]:
        """An axis that is known only at run time chooses among a transform for each."""

        def transformed() -> list[Value]:
            return [_along(x, first, dft_length, inverse, onesided)]

        if first == x.rank - 2:
            return transformed()
        return ops.cond(ops.equal(along, first), transformed, lambda: from_axis(first + 1))

    return from_axis(0)[0]


def _along(x: Value, axis: int, dft_length: Value | None, inverse: int, onesided: int) -> Value:
    z = ops.moveaxis(x, axis, -2)
    length = x.shape[axis]
    default = 2 * (length - 1) if onesided and inverse else length
    n = ops.as_size(default if dft_length is None else dft_length, "dft_length")
    if not inverse:
        y = _transform(z, n, n // 2 + 1 if onesided else n, -1)
    elif not onesided:
        y = _transform(z, n, n, 1) / n
    else:
        # Each bin also stands for its mirror image, except for the two that are their own.
        z = ops.window(z, -2, 0, dims.minimum(length, n // 2 + 1))
        bins = ops.iota(z.shape[-2])[:, None]
        y = _transform(ops.where(ops.equal(bins, 0) | ops.equal(2 * bins, n), z, 2 * z), n, n, 1)[..., :1] / n
    return ops.moveaxis(y, -2, axis)


@converter("STFT")
def stft(
    signal: Value, frame_step: Value, window: Value | None = None, frame_length: Value | None = None, *, onesided: int
) -> Value:
    if signal.rank == 2:
        signal = signal[..., None]  # PyTorch exports a real signal without its last axis
    _check_signal(signal)
    if signal.rank != 3 or (onesided and signal.shape[2] == 2):
        raise ModelError(f"the signal must have rank 3, and be real for a one-sided transform, but is {signal.type}")
    step = ops.as_size(frame_step, "frame_step")
    length = signal.shape[1]
    ops.require(dims.less(0, step), "frame_step must be positive")
    n = ops.as_size(frame_length if frame_length is not None else length, "frame_length")
    if window is not None:
        if frame_length is not None:
            ops.require_equal(n, window.size, "frame_length and the length of the window")
        n = window.size if frame_length is None else ops.common_dim([window.size, n])
    count = ops.as_size((length - n) // step + 1, "the number of frames that fit the signal")
    frames = ops.take(signal, ops.iota(count)[:, None] * step + ops.iota(n), 1)
    return _transform(frames if window is None else frames * window.reshape(n, 1), n, n // 2 + 1 if onesided else n, -1)
