"""Convolutions, pools and resizing: what wants its channels last."""

import math

import numpy as np

from tests.fuzz.draft import require
from tests.fuzz.motifs import elementwise


def spatial_axes(x):
    require(x.rank >= 3)
    return range(2, x.rank)


def _divisors(number):
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def geometry(g, x, is_pool=False):
    """The attributes of a window that fits x in every run."""
    sizes = [x.least(axis) for axis in spatial_axes(x)]
    kernel = [g.pick([1, 2, 3, 3, 3, 4, 5, *[7, 9] * (len(sizes) < 3)]) for _ in sizes]
    strides = [g.pick([1, 1, 2, 2, 3]) for _ in sizes] if g.chance(0.5) else [1] * len(sizes)
    if g.chance(0.15):  # onnxruntime takes no dilations with these, and crops if a stride is longer than the kernel
        strides = list(map(min, strides, kernel))
        return {"kernel_shape": kernel, "strides": strides, "auto_pad": g.pick(["SAME_UPPER", "SAME_LOWER"])}
    dilations = [g.between(1, 3) for _ in sizes] if g.chance(0.25) else [1] * len(sizes)
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, dilations, strict=True)]
    before, after = ([g.between(0, taps - is_pool) for taps in kernel] for _ in range(2))
    if g.chance(0.5):
        before = after = [g.pick([0, taps // 2, taps // 2]) for taps in kernel]
    require(all(np.add(before, after) + sizes >= spans))
    require(not is_pool or all(np.less_equal(dilations, sizes)))  # or a window might hold nothing but padding
    padding = {"auto_pad": "VALID"} if not any(before + after) and g.chance(0.3) else {"pads": before + after}
    return {"kernel_shape": kernel, "strides": strides, "dilations": dilations, **padding}


def filters(g, outputs, *per_output):
    """Weights that keep a tensor's magnitude."""
    require(outputs * math.prod(per_output) <= g.largest_size)
    return g.normal(outputs, *per_output) / math.sqrt(math.prod(per_output))


def _conv(g, x, outputs, group=1, **attributes):
    require(x.size // x.fixed(1) * outputs <= g.largest_size)
    w = filters(g, outputs, x.fixed(1) // group, *attributes["kernel_shape"])
    if g.chance(0.05):
        w = g.op("Mul", g.random_input(w.shape, x.dtype), 1 / math.sqrt(w[0].size))
    return g.op("Conv", x, w, *[g.normal(outputs)] * g.chance(0.7), group=group, **attributes)


def conv(g, x):
    return _conv(g, x, x.fixed(1) if g.chance(0.3) else g.width(x, 1), **geometry(g, x))


def grouped(g, x):
    group = g.pick(_divisors(x.fixed(1))[1:])
    return _conv(g, x, group * g.between(1, 5), group, **geometry(g, x))


def depthwise(g, x):
    return _conv(g, x, x.fixed(1), x.fixed(1), **geometry(g, x))


def pointwise(g, x, outputs=None):
    return _conv(g, x, outputs or g.pick([x.fixed(1), g.width(x, 1)]), kernel_shape=[1 for _ in spatial_axes(x)])


def same_size(g, x):
    """What a residual connection can go around."""
    rank = len(spatial_axes(x))
    return _conv(g, x, x.fixed(1), g.pick([1, x.fixed(1)]), kernel_shape=[3] * rank, pads=[1] * 2 * rank)


def winograd(g, x):
    require(x.rank == 4 and x.fixed(1) >= 32)
    pads = [g.between(0, 2) for _ in range(4)] if g.chance(0.4) else [1] * 4
    require(all(x.least(2 + axis) + pads[axis] + pads[2 + axis] >= 3 for axis in range(2)))
    return _conv(g, x, g.pick([x.fixed(1), g.between(32, 50)]), kernel_shape=[3, 3], pads=pads)


def bottleneck(g, x):
    """Widens, and then convolves each channel."""
    require(x.rank >= 3)
    wide = pointwise(g, x, g.pick([96, 96, 104, 112, 99]) if g.largest_size > 400_000 else g.pick([16, 24, 35]))
    for _ in range(g.between(0, 2)):
        wide = g.pick([elementwise.activation, elementwise.clip, elementwise.swish, batch_norm])(g, wide)
    y = depthwise(g, wide)
    return pointwise(g, y, x.fixed(1)) if g.chance(0.6) else y


def batch_norm(g, x):
    channels = x.fixed(1)
    return g.op("BatchNormalization", x, *g.normal(3, channels), g.rng.uniform(0.3, 2, channels))


def conv_and_norm(g, x):
    return batch_norm(g, g.pick([conv, depthwise, pointwise])(g, x))


def transposed(g, x):
    sizes = np.array([x.least(axis) for axis in spatial_axes(x)])
    kernel, strides = (np.array([g.between(1, most) for _ in sizes]) for most in (4, 3))
    dilations = np.array([g.pick([1, 1, 1, 1, 2]) for _ in sizes])
    before, after = (np.array([g.between(0, taps - 1) for taps in kernel]) for _ in range(2))
    extra = np.array([g.between(0, stride - 1) * g.chance(0.4) for stride in strides])
    require(all((sizes - 1) * strides + (kernel - 1) * dilations >= before + after))
    padding = {"pads": [*before.tolist(), *after.tolist()], "output_padding": extra.tolist()}
    if all(kernel >= strides) and g.chance(0.3):
        padding = {"auto_pad": g.pick(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    group = g.pick(_divisors(x.fixed(1))) if g.chance(0.3) else 1
    outputs = g.between(1, 2) if group > 4 else g.between(1, 9)
    require(x.size // x.fixed(1) * group * outputs * strides.prod() <= g.largest_size)
    w = filters(g, outputs, x.fixed(1), *kernel).swapaxes(0, 1)
    attributes = {"strides": strides.tolist(), "dilations": dilations.tolist(), "group": group, **padding}
    return g.op("ConvTranspose", x, w, *[g.normal(group * outputs)] * g.chance(0.5), **attributes)


def pool(g, x):
    attributes = geometry(g, x, is_pool=True)
    op_type = g.pick(["MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool"])
    if "pads" in attributes and op_type != "LpPool" and g.chance(0.3):
        attributes["ceil_mode"] = 1
    elif op_type == "AveragePool":  # onnxruntime's versions disagree on counting the padding that ceil_mode adds
        attributes["count_include_pad"] = g.between(0, 1)
    return g.op(op_type, x, **attributes)


def global_pool(g, x):
    require(x.rank >= 3)
    pooled = g.op(g.pick(["GlobalAveragePool", "GlobalAveragePool", "GlobalMaxPool"]), x)
    if g.chance(0.3):
        return pooled
    return g.op("Mul", x, g.op("Sigmoid", pointwise(g, pooled, x.fixed(1))))


def resize(g, x):
    require(x.rank == 4)
    attributes = {
        "mode": g.pick(["nearest", "nearest", "linear", "linear", "cubic"]),
        "coordinate_transformation_mode": g.pick(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]),
        "nearest_mode": g.pick(["floor", "round_prefer_floor"]),
    }
    if g.chance(0.4):  # as a feature pyramid does
        other = g.partner(x, lambda x, y: y.ndim == 4 and x.shape[:2] == y.shape[:2] and x.shape != y.shape)
        return g.op("Add", g.op("Resize", x, None, None, g.op("Shape", other), **attributes), other)
    scales = [g.pick([2, 2, 3, 1.5, *[0.5] * (x.least(axis) > 1)]) for axis in (2, 3)]
    require(x.size * math.prod(scales) <= g.largest_size)
    return g.op("Resize", x, None, np.float32([1, 1, *scales]), **attributes)


SHARE = 2
MOTIFS = {
    conv: 10,
    grouped: 4,
    depthwise: 5,
    pointwise: 5,
    same_size: 4,
    winograd: 3,
    bottleneck: 2,
    batch_norm: 2,
    conv_and_norm: 3,
    transposed: 5,
    pool: 9,
    global_pool: 3,
    resize: 5,
}
