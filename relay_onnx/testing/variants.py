"""Variants of a model and its inputs that differ only in rounding."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from relay_onnx.core import dtypes
from relay_onnx.importer.folder import Folder
from relay_onnx.importer.ordering import subgraphs
from relay_onnx.importer.stored import stored_tensors
from relay_onnx.importer.tensors import read_tensor

_WIDE_STEPS = 32
"""One step seldom tips a rounding to 8 bits, as a sum in another order does. These move a float32 by under 4e-6."""

_WEIGHT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
_MOST_WEIGHT_ELEMENTS = 1 << 20

_EXACT_FRACTION = 1 / 16
"""Its small multiples, such as an exponent of 2 or a scale of 0.5, are meant exactly, and are never moved."""

_EXACT_BELOW = 2**16


def nudged(value: Any, random: np.random.Generator) -> Any:
    """Floats move by a few steps of their last bit, or by one step if they have 16 bits."""
    if isinstance(value, list):
        return [nudged(item, random) for item in value]
    array = np.asarray(value)
    if not dtypes.is_float(array.dtype) or array.itemsize < 2:
        return value
    steps = _WIDE_STEPS if array.itemsize > 2 else 1
    bits = array.view(f"int{8 * array.itemsize}")
    with np.errstate(all="ignore"):
        offsets = random.integers(-steps, steps, bits.shape, bits.dtype, endpoint=True)
        moved = np.asarray(bits + offsets).view(array.dtype)
        wide = array.astype(np.float64)
        is_exact = (wide % _EXACT_FRACTION == 0) & (np.abs(wide) < _EXACT_BELOW)
        return np.where(np.isfinite(wide) & np.isfinite(moved) & ~is_exact, moved, array)


def with_nudged_weights(model: onnx.ModelProto, folder: Folder | None, random: np.random.Generator) -> onnx.ModelProto:
    """The largest weights stay as they are, to save time. Biases and scales carry the noise to each layer."""
    model = copy.deepcopy(model)
    for tensor in stored_tensors(model):
        if tensor.data_type in _WEIGHT_TYPES and math.prod(tensor.dims) <= _MOST_WEIGHT_ELEMENTS:
            tensor.CopyFrom(onnx.numpy_helper.from_array(nudged(read_tensor(tensor, folder), random), tensor.name))
    return model


def in_float64(
    model: onnx.ModelProto, feeds: Mapping[str, Any], folder: Folder | None
) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """With float64 for float32, for onnx's evaluator, which does not read the declared types."""
    model = copy.deepcopy(model)
    for tensor in stored_tensors(model):
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(onnx.numpy_helper.from_array(_widened(read_tensor(tensor, folder)), tensor.name))
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    while pending:
        for node in pending.pop().node:
            pending += subgraphs(node)
            for attribute in node.attribute:
                if (node.op_type, attribute.name, attribute.i) == ("Cast", "to", onnx.TensorProto.FLOAT):
                    attribute.i = onnx.TensorProto.DOUBLE
    return model, {name: _widened(value) for name, value in feeds.items()}


def _widened(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_widened, value))
    return value.astype(np.float64) if getattr(value, "dtype", None) == np.float32 else value
