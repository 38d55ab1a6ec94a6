"""What the kernels compute, in plain NumPy."""

import numpy as np


def windows(x, kernel_shape, strides=None, dilations=None, pads=None, fill=0):
    """[batch, channels, *positions, *taps]"""
    rank = len(kernel_shape)
    strides = strides or [1] * rank
    dilations = dilations or [1] * rank
    pads = pads or [0] * 2 * rank
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)], constant_values=fill)
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel_shape, dilations, strict=True)]
    every = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(2, x.ndim)))
    return every[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]


def conv(x, w, group=1, **geometry):
    patches = windows(x, **{"kernel_shape": w.shape[2:]} | geometry)
    positions = patches.shape[2 : x.ndim]
    patches = patches.reshape(len(x), group, w.shape[1], np.prod(positions), -1)
    filters = w.reshape(group, len(w) // group, w.shape[1], -1)
    return np.einsum("ngcpt,goct->ngop", patches, filters, optimize=True).reshape(len(x), len(w), *positions)


def conv_transpose(x, w, strides, pads):
    """Each tap adds a copy of the image, spread out by the strides."""
    reach = [(size - 1) * stride + 1 for size, stride in zip(x.shape[2:], strides, strict=True)]
    y = np.zeros((len(x), w.shape[1], *np.add(reach, w.shape[2:]) - 1))
    for tap in np.ndindex(w.shape[2:]):
        places = map(slice, tap, np.add(tap, reach), strides)
        y[(..., *places)] += np.einsum("nc...,co->no...", x, w[(..., *tap)])
    return y[(..., *map(slice, pads[: len(strides)], np.subtract(y.shape[2:], pads[len(strides) :])))]


def pool(x, reduction, fill, **geometry):
    return reduction(windows(x, fill=fill, **geometry), axis=tuple(range(x.ndim, 2 * x.ndim - 2)))


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def layer_norm(x, scale, bias):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + bias


def scatter(x, rows, updates, combine):
    y = x.copy()
    combine.at(y, rows, updates)
    return y
