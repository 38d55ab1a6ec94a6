"""Fourier transforms, window functions and the mel filter bank."""

import numpy as np
import pytest

import relay_onnx
from relay_onnx import InputError, ModelError
from relay_onnx.importer import import_model
from relay_onnx.testing.comparison import relative_error
from tests.support.checking import assert_same, cross_check, interpreter, random
from tests.support.graphs import graph

CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def as_complex(parts):
    return parts[..., 0].astype("float64") + (1j * parts[..., 1] if parts.shape[-1] == 2 else 0)


def as_parts(z, dtype="float32"):
    return np.stack([z.real, z.imag] if np.iscomplexobj(z) else [z], -1).astype(dtype)


def test_dft():
    nodes = """
        forward = DFT(z)  backward = DFT<inverse=1>(z, "", first)  padded = DFT(z, nine)  cut = DFT(x, three)
        half = DFT<onesided=1>(x)  even = DFT<onesided=1, inverse=1>(z)  odd = DFT<onesided=1, inverse=1>(z, nine)"""
    model = graph("float[3,n,6,2] z, float[n,7,1] x", nodes, "int64 first = {0}, int64 nine = {9}, int32 three = {3}")
    data = [random(3, 2, 6, 2), random(2, 7, 1)]
    z, x = map(as_complex, data)
    fft = np.fft
    expected = [
        fft.fft(z),
        fft.ifft(z, axis=0),
        fft.fft(z, 9),
        fft.fft(x, 3),
        fft.rfft(x),
        fft.irfft(z),
        fft.irfft(z, 9),
    ]
    cross_check(model, data, expected=[list(map(as_parts, expected))], **CLOSE)


def test_the_axis_is_an_attribute_that_defaults_to_one_in_opset_17():
    model = graph("float[2,4,3,2] z", "a = DFT(z)  b = DFT<axis=-2, inverse=1>(z)", opset=17)
    cross_check(model, [random(2, 4, 3, 2)], **CLOSE)


def test_an_axis_that_is_known_only_at_run_time():
    model = graph("float[3,4,5,1] x, int64 axis", 'y = DFT<onesided=1>(x, "", axis)')
    x, axes = random(3, 4, 5, 1), [0, 1, -2]
    expected = [[as_parts(np.fft.rfft(x[..., 0], axis=axis % 4))] for axis in axes]
    cross_check(model, *([x, np.array(axis)] for axis in axes), expected=expected, **CLOSE)
    for axis, message in [(-1, "last axis"), (4, "out of range")]:
        with pytest.raises(InputError, match=message):
            interpreter(model)([x, np.array(axis)])


def test_open_and_run_time_lengths():
    model = graph("float[2,n,2] z, int64 length", "y = DFT(z, length)")
    datasets = [[random(2, size, 2), np.array(length)] for size, length in ((5, 5), (9, 1), (3, 16), (40, 31))]
    expected = [[as_parts(np.fft.fft(as_complex(z), length))] for z, length in datasets]
    cross_check(model, *datasets, expected=expected, **CLOSE)
    with pytest.raises(InputError, match="must be positive"):
        interpreter(model)([random(2, 3, 2), np.array(0)])


@pytest.mark.parametrize(("dtype", "name", "tolerance"), [("float32", "float", 2e-6), ("float64", "double", 1e-14)])
def test_open_lengths_with_and_without_factors_near_their_root(dtype, name, tolerance):
    model = relay_onnx.compile(graph(f"{name}[2,n,1] x", "y = DFT<onesided=1>(x)"))
    for length in (*range(1, 40), 2 * 31, 2 * 37, 400, 1024, 4099, 3 * 4099, 44100):
        x = random(2, length, 1, dtype=dtype)
        (y,) = model.run({"x": x})
        assert relative_error(y, as_parts(np.fft.rfft(x[..., 0].astype(np.float64)), dtype)) < tolerance


@pytest.mark.parametrize("length", [16000, 4099])
def test_long_signals_need_no_square_matrix(length):
    model = graph(f"double[1,{length},1] x", "a = DFT<onesided=1>(x)  b = DFT<inverse=1>(x)")
    operands = [value for node in import_model(model).graph.nodes for value in node.inputs]
    assert max(value.size for value in operands) < 20 * length
    x = random(1, length, 1, dtype="float64")
    expected = [as_parts(transform(x[..., 0]), "float64") for transform in (np.fft.rfft, np.fft.ifft)]
    assert_same(interpreter(model)([x]), expected, rtol=1e-9, atol=1e-10)


def test_stft():
    nodes = """
        windowed = STFT(x, step, window)  plain = STFT<onesided=0>(x, step, "", five)
        both = STFT<onesided=0>(z, step, window, eight)"""
    inputs = "float[2,n,1] x, float[1,12,2] z, float[8] window"
    model = graph(inputs, nodes, "int64 step = {3}, int64 five = {5}, int64 eight = {8}")

    def case(length):
        x, z, window = random(2, length, 1), random(1, 12, 2), random(8)

        def frames(signal, size):
            return np.lib.stride_tricks.sliding_window_view(as_complex(signal), size, 1)[:, ::3]

        spectra = [np.fft.rfft(frames(x, 8) * window), np.fft.fft(frames(x, 5)), np.fft.fft(frames(z, 8) * window)]
        return [x, z, window], list(map(as_parts, spectra))

    datasets, expected = zip(case(20), case(8), strict=True)
    cross_check(model, *datasets, expected=expected, **CLOSE)


def test_stft_with_a_run_time_step():
    model = graph("float[1,16,1] x, int64 step, float[4] window", "y = STFT(x, step, window)")
    cross_check(model, *([random(1, 16, 1), np.array(step), random(4)] for step in (1, 5)), **CLOSE)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("DFT<onesided=1>(z)", "takes a real input"),
        ('DFT(z, "", last)', "last axis"),
        ("DFT(wide)", "1 if it is real"),
        ("STFT(z, last)", "be real"),
    ],
)
def test_malformed(node, message):
    with pytest.raises(ModelError, match=message):
        import_model(graph("float[1,4,2] z, float[1,4,3] wide", f"y = {node}", "int64 last = {2}"))


def test_windows():
    nodes = """
        a = HannWindow(size)  b = HannWindow<periodic=0>(ten)  c = HammingWindow<periodic=0>(size)
        d = BlackmanWindow(size)  e = BlackmanWindow<periodic=0, output_datatype=11>(ten)"""
    cross_check(graph("int32 size", nodes, "int64 ten = {10}", opset=17), [np.int32(7)], [np.int32(16)])


def test_hamming_has_other_coefficients_from_opset_29():
    nodes = "a = HammingWindow<periodic=0>(size)  b = HammingWindow<periodic=0, alpha=0.5, beta=0.5>(size)"
    expected = [np.hamming(9).astype("float32"), np.hanning(9).astype("float32")]
    cross_check(graph("int64 size", nodes, opset=29), [np.array(9)], expected=[expected])


def test_mel_weight_matrix():
    inputs = "int64 bands, int64 length, int64 rate, float lower, float upper"
    model = graph(inputs, "y = MelWeightMatrix(bands, length, rate, lower, upper)")
    settings = [(8, 16, 8192, 0, 4096), (80, 400, 16000, 20, 7600), (13, 511, 22050, 300, 8000)]
    cross_check(model, *([*map(np.int64, row[:3]), *map(np.float32, row[3:])] for row in settings))
