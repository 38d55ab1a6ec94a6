import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from relay_onnx import InputError, ModelError
from relay_onnx.importer import import_model
from tests.support.checking import assert_same, cross_check, interpreter, oracle, random, runner
from tests.support.graphs import declared, graph

SUMS = {"rtol": 1e-4, "atol": 2e-5}
PADDINGS = ["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def test_conv():
    nodes = """
        plain = Conv(x, w)
        uneven = Conv<pads=[0, 2, 1, 0], strides=[2, 1], dilations=[1, 2], kernel_shape=[3, 2]>(x, w, b)
        upper = Conv<auto_pad="SAME_UPPER", strides=[2, 3]>(x, w, b)
        lower = Conv<auto_pad="SAME_LOWER">(x, w)
        valid = Conv<auto_pad="VALID", strides=[3, 3]>(x, w)
        grouped = Conv<group=2, pads=[1, 1, 1, 1]>(x, halves, b)
        depthwise = Conv<group=4>(x, singles)"""
    inputs = "float[2,4,7,8] x, float[6,4,3,2] w, float[6] b, float[6,2,3,3] halves, float[8,1,3,3] singles"
    data = [random(2, 4, 7, 8), random(6, 4, 3, 2), random(6), random(6, 2, 3, 3), random(8, 1, 3, 3)]
    cross_check(graph(inputs, nodes), data, **SUMS)


def test_conv_in_one_and_three_dimensions_and_in_half_precision():
    nodes = "a = Conv<strides=[2], pads=[2, 1]>(line, w1)  b = Conv<pads=[1, 0, 1, 0, 1, 0]>(cube, w3)"
    inputs = "float[2,3,9] line, float[4,3,3] w1, float[1,2,4,3,5] cube, float[3,2,2,2,3] w3"
    data = [random(2, 3, 9), random(4, 3, 3), random(1, 2, 4, 3, 5), random(3, 2, 2, 2, 3)]
    cross_check(graph(inputs, nodes, opset=11), data, **SUMS)
    halves = [array.astype("float16") for array in data]
    cross_check(graph(inputs.replace("float", "float16"), nodes), halves, rtol=1e-3, atol=1e-3)


def test_same_padding_follows_open_dims():
    nodes = """
        a = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(x, w)
        b = ConvTranspose<auto_pad="SAME_LOWER", strides=[2, 2]>(x, w)"""
    model, w = graph("float[n,2,h,k] x, float[2,2,3,3] w", nodes), random(2, 2, 3, 3)
    cross_check(model, [random(1, 2, 6, 7), w], [random(3, 2, 1, 4), w], **SUMS)


def test_conv_transpose():
    nodes = """
        plain = ConvTranspose(x, w)
        padded = ConvTranspose<strides=[3, 2], pads=[1, 0, 2, 1], output_padding=[2, 1]>(x, w, b)
        grouped = ConvTranspose<group=2, dilations=[2, 1], strides=[1, 2]>(x, w)
        upper = ConvTranspose<strides=[2, 2], output_shape=[6, 5], auto_pad="SAME_UPPER">(x, w)
        lower = ConvTranspose<strides=[2, 2], output_shape=[6, 5], auto_pad="SAME_LOWER">(x, w)
        unstated = ConvTranspose<strides=[2, 2], output_shape=[4, 7]>(x, w)
        longer = ConvTranspose<strides=[3, 2], output_shape=[10, 9]>(x, w, b)"""
    model = graph("float[2,4,3,4] x, float[4,3,3,2] w, float[3] b", nodes, opset=13)
    cross_check(model, [random(2, 4, 3, 4), random(4, 3, 3, 2), random(3)], **SUMS)


def test_same_conv_transpose_multiplies_the_size_by_the_stride():
    """The specification says so even of a kernel shorter than the stride, where onnxruntime stops early."""
    model = graph(
        "float[1,1,2] x", 'y = ConvTranspose<strides=[3], auto_pad="SAME_UPPER">(x, w)', "float[1,1,1] w = {2}"
    )
    cross_check(model, [np.float32([[[1, 2]]])], expected=[[np.float32([[[2, 0, 0, 4, 0, 0]]])]])


@st.composite
def convolutions(draw):
    rank = draw(st.integers(1, 3))

    def ints(low, high, count=rank):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    op, auto_pad = draw(st.sampled_from(["Conv", "ConvTranspose"])), draw(st.sampled_from(PADDINGS))
    (batch, group, inputs, outputs), kernel, strides, pads = ints(1, 3, 4), ints(1, 3), ints(1, 3), ints(0, 2, 2 * rank)
    dilations = [1] * rank if auto_pad.startswith("SAME") else ints(1, 2)  # onnxruntime cannot combine them
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, dilations, strict=True)]
    attributes = f'group={group}, strides={strides}, dilations={dilations}, auto_pad="{auto_pad}"'
    attributes += f", pads={pads}" if auto_pad == "NOTSET" else ""
    if op == "Conv":
        # onnxruntime crops the input where SAME needs less than no padding.
        assume(not auto_pad.startswith("SAME") or all(np.less_equal(strides, np.add(spans, 1))))
        sizes, weights = np.add(spans, ints(0, 4)).tolist(), (group * outputs, inputs, *kernel)
    else:
        assume(not auto_pad.startswith("SAME") or all(np.less_equal(strides, spans)))
        attributes += f", output_padding={[draw(st.integers(0, stride - 1)) for stride in strides]}"
        sizes, weights = ints(5, 6), (group * inputs, outputs, *kernel)
    data = [random(batch, group * inputs, *sizes), random(*weights), random(group * outputs)]
    signature = [
        declared(name, x.shape, is_open=name == "x" and draw(st.booleans()))
        for name, x in zip("xwb", data, strict=True)
    ]
    return graph(", ".join(signature), f"y = {op}<{attributes}>(x, w, b)"), data


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(convolutions())
def test_random_convolutions_match_onnxruntime(case):
    model, data = case
    assert_same(interpreter(model)(data), oracle(model, data), **SUMS)


def test_empty_batch():
    model = graph("float[n,2,5] x, float[2,2,3] w", "a = Conv(x, w)  b = ConvTranspose(x, w)")
    cross_check(model, [random(0, 2, 5), random(2, 2, 3)], expected=[[random(0, 2, 3), random(0, 2, 7)]])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Conv<group=2>(x, w)", "channels"),
        ("Conv<kernel_shape=[2]>(x, w)", "kernel_shape"),
        ("Conv<pads=[1]>(x, w)", "pads must have 2 elements"),
        ("Conv<pads=[-1, 0]>(x, w)", "negative"),
        ("Conv<strides=[0]>(x, w)", "positive"),
        ('Conv<auto_pad="SAME">(x, w)', "auto_pad must be one of"),
        ("Conv<stride=[2]>(x, w)", "unknown attribute 'stride'"),
        ("Conv<dilations=[4]>(x, w)", "number of windows"),
        ("Conv(x, w, x)", "bias"),
    ],
)
def test_malformed_conv(node, message):
    with pytest.raises(ModelError, match=message):
        import_model(graph("float[1,2,5] x, float[2,2,3] w", f"y = {node}"))


def test_open_channels_are_checked_at_run_time():
    run = runner(graph("float[1,c,5] x, float[2,2,3] w", "y = Conv(x, w)"))
    with pytest.raises(InputError, match="channels"):
        run([random(1, 3, 5), random(2, 2, 3)])


def test_deform_conv():
    nodes = """
        plain = DeformConv(x, w, near)
        full = DeformConv<group=2, offset_group=2, pads=[1, 0, 0, 1], strides=[2, 1], dilations=[1, 2]>
            (x, v, far, b, mask)"""
    inputs = """float[n,4,5,4] x, float[3,4,2,2] w, float[n,8,4,3] near,
        float[6,2,2,2] v, float[n,16,3,3] far, float[6] b, float[n,8,3,3] mask"""

    def data(n):
        offsets = 3 * random(n, 16, 3, 3)
        return [
            random(n, 4, 5, 4),
            random(3, 4, 2, 2),
            random(n, 8, 4, 3),
            random(6, 2, 2, 2),
            offsets,
            random(6),
            random(n, 8, 3, 3),
        ]

    cross_check(graph(inputs, nodes), data(1), data(2), **SUMS)


def test_deform_conv_by_whole_offsets_is_a_shifted_conv_in_three_dimensions():
    x, w = random(1, 2, 3, 4, 5), random(3, 2, 2, 2, 2)
    offsets = np.zeros((1, 8, 3, 2, 3, 4), "float32")
    offsets[:, :, 2] = 1
    inputs = "float[1,2,3,4,5] x, float[3,2,2,2,2] w"
    (padded,) = oracle(graph(inputs, "y = Conv<pads=[0, 0, 0, 0, 0, 1]>(x, w)"), [x, w])
    model = graph(f"{inputs}, float[1,24,2,3,4] offsets", "y = DeformConv(x, w, offsets)")
    cross_check(model, [x, w, offsets.reshape(1, 24, 2, 3, 4)], expected=[[padded[..., 1:]]], **SUMS)


def test_col2im():
    nodes = """
        a = Col2Im(x, image, block)
        b = Col2Im<pads=[1, 0, 1, 2], strides=[2, 2], dilations=[2, 1]>(x, wide, block)
        c = Col2Im(x, volume, brick)"""
    constants = "int64[2] image = {4, 6}, int64[2] wide = {5, 7}, int64[2] block = {2, 3}"
    constants += ", int64[3] volume = {2, 3, 5}, int64[3] brick = {1, 2, 3}"
    cross_check(graph("float[n,12,12] x", nodes, constants), [random(2, 12, 12)], [random(1, 12, 12)])


def test_col2im_with_run_time_shapes():
    model = graph("float[1,c,l] x, int64[2] image, int64[2] block", "y = Col2Im(x, image, block)")
    first = [random(1, 8, 6), np.array([3, 4]), np.array([2, 2])]
    cross_check(model, first, [random(1, 3, 5), np.array([5, 3]), np.array([1, 3])])
    with pytest.raises(InputError, match="blocks"):
        interpreter(model)([random(1, 8, 5), *first[1:]])


def test_causal_conv_with_state():
    nodes = """
        a, fresh = CausalConvWithState(x, w)
        b, kept = CausalConvWithState<activation="silu", dilation=2>(x, w, bias, past)"""
    model = graph("float[2,3,l] x, float[3,1,3] w, float[3] bias, float[2,3,4] past", nodes, opset=29)
    rest = [random(3, 1, 3), random(3), random(2, 3, 4)]
    cross_check(model, [random(2, 3, 6), *rest], [random(2, 3, 1), *rest], **SUMS)
    empty = random(2, 3, 0)
    assert_same(interpreter(model)([empty, *rest]), [empty, np.zeros((2, 3, 2), "float32"), empty, rest[2]])


def test_causal_conv_with_open_channels():
    model = graph("float[1,c,4] x, float[c,1,k] w", "y, state = CausalConvWithState(x, w)", opset=27)
    cross_check(model, [random(1, 3, 4), random(3, 1, 2)], [random(1, 2, 4), random(2, 1, 3)], **SUMS)
