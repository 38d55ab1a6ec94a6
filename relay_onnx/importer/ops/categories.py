"""The operators of ai.onnx.ml that look up categories."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from relay_onnx.core import Value, dtypes, ops
from relay_onnx.core.dtypes import FLOAT32, INT64, STRING, Array
from relay_onnx.errors import ModelError
from relay_onnx.importer.registry import converter


def only_list(**attributes: Sequence[Any] | Array | None) -> Array:
    """The one of these attributes that is given, as a vector of the type that its name says."""
    given = {name: items for name, items in attributes.items() if items is not None}
    given = {name: items for name, items in given.items() if len(items)} or given
    if len(given) != 1:
        raise ModelError(f"it must have exactly one of the attributes {', '.join(attributes)}")
    ((name, items),) = given.items()
    if isinstance(items, np.ndarray):
        return items.ravel()
    return np.array(items, STRING if "string" in name else FLOAT32 if "float" in name else INT64)


def _mapped(x: Value, keys: Array, values: Array, default: Any) -> Value:
    if len(keys) != len(values):
        raise ModelError(f"it has {len(keys)} keys and {len(values)} values")
    table = np.concatenate([np.array([default], values.dtype), values])
    return ops.take(ops.constant(table), ops.place_among(x, keys) + 1)


@converter("LabelEncoder", domain="ai.onnx.ml", since=2, widen=False)
def label_encoder(
    x: Value,
    *,
    keys_strings: Sequence[str] | None = None,
    keys_int64s: Sequence[int] | None = None,
    keys_floats: Sequence[float] | None = None,
    keys_tensor: Array | None = None,
    values_strings: Sequence[str] | None = None,
    values_int64s: Sequence[int] | None = None,
    values_floats: Sequence[float] | None = None,
    values_tensor: Array | None = None,
    default_string: str,
    default_int64: int,
    default_float: float,
    default_tensor: Array | None = None,
) -> Value:
    keys = only_list(
        keys_strings=keys_strings, keys_int64s=keys_int64s, keys_floats=keys_floats, keys_tensor=keys_tensor
    )
    values = only_list(
        values_strings=values_strings,
        values_int64s=values_int64s,
        values_floats=values_floats,
        values_tensor=values_tensor,
    )
    if default_tensor is not None:
        if default_tensor.size != 1 or (default_tensor.dtype == STRING) != (values.dtype == STRING):
            raise ModelError("default_tensor must be one element of the values' type")
        return _mapped(x, keys, values, default_tensor.item())
    number = default_float if dtypes.is_float(values.dtype) else default_int64
    return _mapped(x, keys, values, default_string if values.dtype == STRING else number)


@converter("LabelEncoder", domain="ai.onnx.ml", until=2)
def label_encoder_by_position(
    x: Value, *, classes_strings: Sequence[str], default_string: str, default_int64: int
) -> Value:
    return category_mapper(
        x,
        cats_strings=classes_strings,
        cats_int64s=range(len(classes_strings)),
        default_string=default_string,
        default_int64=default_int64,
    )


@converter("CategoryMapper", domain="ai.onnx.ml")
def category_mapper(
    x: Value, *, cats_strings: Sequence[str], cats_int64s: Sequence[int], default_string: str, default_int64: int
) -> Value:
    names = np.array(cats_strings, STRING)
    numbers = np.array(cats_int64s, INT64)
    if x.dtype == STRING:
        return _mapped(x, names, numbers, default_int64)
    return _mapped(x, numbers, names, default_string)


@converter("OneHotEncoder", domain="ai.onnx.ml")
def one_hot_encoder(
    x: Value, *, cats_strings: Sequence[str] | None = None, cats_int64s: Sequence[int] | None = None, zeros: int
) -> Value:
    categories = only_list(cats_strings=cats_strings, cats_int64s=cats_int64s)
    places = ops.place_among(x if x.dtype == STRING else x.astype(INT64), categories)
    if not zeros:
        ops.check(places >= 0, "a value is not among the categories")
    columns = ops.constant(np.arange(len(categories), dtype=dtypes.INT32))
    return ops.equal(places.astype(dtypes.INT32)[..., None], columns).astype(FLOAT32)
