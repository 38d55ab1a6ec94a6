"""FusedConv and FusedGemm, beside onnxruntime, which defines them."""

import pytest

from relay_onnx import ModelError, UnsupportedError
from tests.support.checking import cross_check, interpreter, random
from tests.support.graphs import graph


def fused(inputs, nodes):
    return graph(inputs, nodes.replace("Fused", "com.microsoft.Fused"), opset=17, com_microsoft=1)


def test_fused_conv():
    nodes = """
        relu = FusedConv<activation="Relu", pads=[1, 1, 1, 1]>(x, w, b)
        hard = FusedConv<activation="HardSigmoid", activation_params=[0.25, 0.375]>(relu, point)
        leaky = FusedConv<activation="LeakyRelu", activation_params=[0.2]>(relu, point, b, hard)
        clipped = FusedConv<activation="Clip", activation_params=[-1.0, 2.0], group=2, strides=[2, 1]>(hard, w, b)
        tanh = FusedConv<activation="Tanh">(hard, point, "", relu)
        sigmoid = FusedConv<activation="Sigmoid", auto_pad="SAME_LOWER", kernel_shape=[3, 3]>(x, w)
        plain = FusedConv(hard, point, b, relu)
        line = FusedConv<activation="Relu", dilations=[2]>(signal, taps, b)"""
    images = "float[n, 2, 6, 6] x, float[4, 2, 3, 3] w, float[4, 4, 1, 1] point, float[4] b"
    model = fused(f"{images}, float[1, 2, 7] signal, float[4, 2, 2] taps", nodes)
    rest = [random(4, 2, 3, 3), random(4, 4, 1, 1), random(4), random(1, 2, 7), random(4, 2, 2)]
    cross_check(model, [random(1, 2, 6, 6), *rest], [random(3, 2, 6, 6), *rest], atol=1e-5)


def test_fused_conv_with_hard_swish():
    """Older releases of onnxruntime do not fuse it, so the two operators are the oracle."""
    inputs, data = "float[1, 2, 4] x, float[3, 2, 2] w", [random(1, 2, 4), random(3, 2, 2)]
    expected = interpreter(fused(inputs, "_sums = Conv(x, w)  y = HardSwish(_sums)"))(data)
    cross_check(fused(inputs, 'y = FusedConv<activation="HardSwish">(x, w)'), data, expected=[expected])


def test_fused_gemm():
    one = "activation_alpha=0.75"
    two = f"{one}, activation_beta=0.25"
    activations = dict.fromkeys(["Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"], "beta=0.5")
    activations |= dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], one)
    activations |= dict.fromkeys(["HardSigmoid", "ScaledTanh", "ParametricSoftplus"], two)
    activations["Selu"] = f"{one}, activation_gamma=1.5"
    nodes = "".join(f'{name} = FusedGemm<activation="{name}", {rest}>(a, b, c)\n' for name, rest in activations.items())
    nodes += 'turned = FusedGemm<activation="Relu", transA=1, transB=1, alpha=0.5>(b, a)'
    model = fused("float[n, 4] a, float[4, 5] b, float[5] c", nodes)
    cross_check(model, [random(3, 4), random(4, 5), random(5)], [random(1, 4), random(4, 5), random(5)], atol=1e-5)


@pytest.mark.parametrize(
    ("node", "error", "message"),
    [
        ('FusedConv<activation="Sparkle">(x, x)', UnsupportedError, "the activation 'Sparkle'"),
        ('FusedConv<activation="Clip", activation_params=[0.0]>(x, x)', ModelError, "its min and max"),
        ('FusedConv(x, x, "", x)', ModelError, "Z and the convolution's result"),
        ('FusedGemm<activation="Selu", activation_alpha=1.0>(a, a)', ModelError, "activation_gamma"),
    ],
)
def test_nodes_that_cannot_be_converted(node, error, message):
    with pytest.raises(error, match=message):
        interpreter(fused("float[2, 2, 3] x, float[2, 2] a", f"y = {node}"))
