"""The operators of ai.onnx.ml that take or give maps."""

from collections.abc import Sequence

import numpy as np

from relay_onnx.core import Value, ops
from relay_onnx.core.dtypes import FLOAT32, INT64, STRING
from relay_onnx.errors import ModelError
from relay_onnx.importer.containers import Maps
from relay_onnx.importer.operands import one_of
from relay_onnx.importer.ops.categories import only_list
from relay_onnx.importer.ops.generators import zero_like
from relay_onnx.importer.registry import converter
from relay_onnx.importer.text import numerals

_CAST_TO = {"TO_FLOAT": FLOAT32, "TO_INT64": INT64, "TO_STRING": STRING}


@converter("ZipMap", domain="ai.onnx.ml")
def zip_map(
    x: Value, *, classlabels_strings: Sequence[str] | None = None, classlabels_int64s: Sequence[int] | None = None
) -> Maps:
    """As in onnxruntime, the keys are in order, and the last of equal ones counts."""
    labels = only_list(classlabels_strings=classlabels_strings, classlabels_int64s=classlabels_int64s)
    if x.rank not in (1, 2) or x.dtype == STRING:
        raise ModelError(f"it takes a vector or a matrix of numbers, not {x.type}")
    rows = ops.with_dim(x if x.rank == 2 else x[None], 1, len(labels), "the columns and the labels").astype(FLOAT32)
    keys, from_end = np.unique(labels[::-1], return_index=True)
    if not np.array_equal(keys, labels):
        rows = ops.take(rows, ops.constant(len(labels) - 1 - from_end), 1)
    return Maps(ops.constant(keys), rows)


def _one_map(x: Maps) -> Maps:
    if not isinstance(x, Maps) or x.values.rank != 1:
        raise ModelError("it takes a map")
    return x


def _spread(values: Value, places: Value, size: int, fill: Value) -> Value:
    """A vector with the values at their places. Those whose place it does not have are left out."""
    places = ops.where((places >= 0) & (places < size), places, size)
    return ops.index_update(ops.broadcast_to(fill, [size + 1]), [places], values)[:size]


@converter("DictVectorizer", domain="ai.onnx.ml")
def dict_vectorizer(
    x: Maps, *, string_vocabulary: Sequence[str] | None = None, int64_vocabulary: Sequence[int] | None = None
) -> Value:
    x = _one_map(x)
    vocabulary = only_list(string_vocabulary=string_vocabulary, int64_vocabulary=int64_vocabulary)
    row = _spread(x.values, ops.place_among(x.keys, vocabulary), len(vocabulary), zero_like(x.values))
    if len(set(vocabulary)) < len(vocabulary):
        row = ops.take(row, ops.place_among(ops.constant(vocabulary), vocabulary))
    return row[None]


@converter("CastMap", domain="ai.onnx.ml")
def cast_map(x: Maps, *, cast_to: str, map_form: str, max_map: int) -> Value:
    """Floats are spelled, and gaps among strings filled, as onnxruntime does."""
    x = _one_map(x)
    if x.keys.dtype == STRING:
        raise ModelError("it takes a map whose keys are integers")
    dtype = _CAST_TO[one_of(cast_to, "cast_to", *_CAST_TO)]
    if dtype == STRING:
        values = x.values if x.values.dtype == STRING else numerals.with_decimals(x.values, 6)
    else:
        values = (numerals.parsed(x.values, dtype) if x.values.dtype == STRING else x.values).astype(dtype)
    if one_of(map_form, "map_form", "DENSE", "SPARSE") == "DENSE":
        return ops.take(values, ops.argsort(x.keys))[None]
    if max_map < 1:
        raise ModelError(f"max_map must be positive, but is {max_map}")
    ops.check(x.keys >= 0, "a key of the map is negative")
    return _spread(values, x.keys, max_map, ops.text_constant("0.f") if dtype == STRING else zero_like(values))[None]
