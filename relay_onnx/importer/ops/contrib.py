"""The fused activations, products and normalisations that onnxruntime's optimisers write.

The normalisations widen half floats themselves: their outputs differ in type, and no schema says which to round back.
"""

from relay_onnx.core import Value, ops
from relay_onnx.importer.registry import converter
from relay_onnx.importer.tensors import dtype_of

_DOMAIN = "com.microsoft"


def _plus(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + ops.conform(bias, x.shape).astype(x.dtype)


@converter("Gelu", domain=_DOMAIN)
def gelu(x: Value) -> Value:
    return ops.gelu(x)


@converter("BiasGelu", domain=_DOMAIN)
def bias_gelu(x: Value, bias: Value) -> Value:
    return ops.gelu(_plus(x, bias))


@converter("FastGelu", domain=_DOMAIN)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu_tanh(_plus(x, bias))


@converter("QuickGelu", domain=_DOMAIN)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return x * ops.sigmoid(alpha * x)


@converter("MemcpyFromHost", "MemcpyToHost", widen=False)  # a model that was optimised for a GPU has these
def memcpy(x: Value) -> Value:
    return x


@converter("FusedMatMul", "TransposeMatMul", domain=_DOMAIN)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, has_rows_first: int, is_transposed: int) -> Value:
        x = ops.moveaxis(x, 0, -2) if has_rows_first else x
        return x.T if is_transposed and x.rank > 1 else x

    return alpha * (arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB))


def layer_norm(x: Value, scale: Value, bias: Value | None, epsilon: float) -> Value:
    vectors = (
        ops.broadcast_to(v.astype(x.dtype), x.shape[-1:]) for v in (scale, ops.constant(0) if bias is None else bias)
    )
    return ops.layer_norm(x, *vectors, epsilon=epsilon)


def _inverse_rms(x: Value, epsilon: float, axis: int = -1) -> Value:
    return 1 / ops.sqrt(ops.mean(x * x, range(ops.axis_of(axis, x.rank), x.rank), keepdims=True) + epsilon)


@converter("SimplifiedLayerNormalization", widen=False)  # onnxruntime puts this one in the default domain
def simplified_layer_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value]:
    wide = ops.widened(x)
    gain = _inverse_rms(wide, epsilon, axis)
    y = wide * gain * ops.conform(scale, x.shape).astype(wide.dtype)
    return y.astype(scale.dtype), gain.astype(dtype_of(stash_type))


@converter("SkipLayerNormalization", domain=_DOMAIN, widen=False)
def skip_layer_norm(
    x: Value, skip: Value, gamma: Value, beta: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = _plus(_plus(ops.widened(x), skip), bias)
    centre = ops.mean(total, -1, keepdims=True)
    y = layer_norm(total, gamma, beta, epsilon)
    return y.astype(x.dtype), centre, _inverse_rms(total - centre, epsilon), ops.narrowed(total, x.dtype)


@converter("SkipSimplifiedLayerNormalization", domain=_DOMAIN, widen=False)
def skip_simplified_layer_norm(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = _plus(_plus(ops.widened(x), skip), bias)
    y, gain = simplified_layer_norm(total, gamma, epsilon=epsilon)
    return y.astype(x.dtype), ops.full(gain.shape, 0, gain.dtype), gain, ops.narrowed(total, x.dtype)
