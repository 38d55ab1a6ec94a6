"""FusedConv and FusedGemm: a product and its activation, which onnxruntime's optimiser makes one node of."""

from collections.abc import Callable
from typing import Any

from relay_onnx.core import Value, ops
from relay_onnx.errors import ModelError, UnsupportedError
from relay_onnx.importer.ops import activations, legacy
from relay_onnx.importer.ops.convolution import conv
from relay_onnx.importer.ops.linalg import gemm
from relay_onnx.importer.registry import converter

_DOMAIN = "com.microsoft"


def _clip(x: Value, *, min: float, max: float) -> Value:
    return activations.clip(x, ops.constant(min), ops.constant(max))


_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    "Celu": (activations.celu, ("alpha",)),
    "Clip": (_clip, ("min", "max")),
    "Elu": (activations.elu, ("alpha",)),
    "HardSigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (activations.hard_swish, ()),
    "LeakyRelu": (activations.leaky_relu, ("alpha",)),
    "ParametricSoftplus": (legacy.parametric_softplus, ("alpha", "beta")),
    "Relu": (activations.relu, ()),
    "ScaledTanh": (legacy.scaled_tanh, ("alpha", "beta")),
    "Selu": (activations.selu, ("alpha", "gamma")),
    "Sigmoid": (activations.sigmoid, ()),
    "Softplus": (activations.softplus, ()),
    "Softsign": (activations.softsign, ()),
    "Tanh": (ops.tanh, ()),
    "ThresholdedRelu": (activations.thresholded_relu, ("alpha",)),
}
"""Each one's function and the names of its parameters, in the order of `activation_params`."""


def _activation(name: str) -> tuple[Callable[..., Value], tuple[str, ...]]:
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {name!r} is not supported")
    return _ACTIVATIONS[name]


@converter("FusedConv", domain=_DOMAIN)
def fused_conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    z: Value | None = None,
    *,
    activation: str = "",
    activation_params: list[float] | None = None,
    group: int = 1,
    **placement: Any,
) -> Value:
    function, names = _activation(activation)
    parameters = dict(zip(names, activation_params or (), strict=False))
    if len(parameters) < len(names):
        raise ModelError(f"{activation} needs activation_params to give its {' and '.join(names)}")
    y = conv(x, w, b, group=group, **placement)
    if z is not None:
        y += ops.with_shape(z, y.shape, "Z and the convolution's result")
    return function(y, **parameters)


@converter("FusedGemm", domain=_DOMAIN)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    function, names = _activation(activation)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    if missing := [name for name in names if given.get(name) is None]:
        raise ModelError(f"{activation} needs the attribute 'activation_{missing[0]}'")
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return function(y, **{name: given[name] for name in names})
