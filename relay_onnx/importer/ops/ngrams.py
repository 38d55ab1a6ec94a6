"""Counting n-grams of integer tokens."""

from collections.abc import Sequence

import numpy as np

from relay_onnx.core import Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32, INT64, Array
from relay_onnx.errors import ModelError, UnsupportedError
from relay_onnx.importer.registry import converter


@converter("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Value,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Value:
    if pool_strings:
        raise UnsupportedError("strings are supported only as constants, not at run time")
    if x.rank not in (1, 2) or mode not in ("TF", "IDF", "TFIDF"):
        raise ModelError(f"it needs rank 1 or 2 and the mode TF, IDF or TFIDF, not {x.type} and {mode}")
    rows = x.astype(INT64).reshape(dims.product(x.shape[:-1]), x.shape[-1])
    counts = []
    for length, pool in enumerate(np.split(np.array(pool_int64s, INT64), ngram_counts)[1:], 1):
        grams = pool.reshape(-1, length)
        total = ops.full((rows.shape[0], len(grams)), 0, FLOAT32)
        if min_gram_length <= length <= max_gram_length:
            for step in range(1, 2 if length == 1 else max_skip_count + 2):
                total += _occurrences(rows, grams, step)
        counts.append(total)
    found = ops.concat(counts, 1).T
    found = ops.minimum(found, 1) if mode == "IDF" else found
    if weights and mode != "TF":
        found *= np.array(weights, FLOAT32)[:, None]
    size = max(ngram_indexes) + 1
    places = ops.position(ops.constant(ngram_indexes, INT64), size)
    result = ops.index_update(ops.full((size, rows.shape[0]), 0, FLOAT32), [places], found, "add")
    return result.T.reshape(*x.shape[:-1], size)


def _occurrences(rows: Value, grams: Array, step: int) -> Value:
    """How often each row holds each n-gram with its tokens `step` apart."""
    starts = dims.maximum(rows.shape[1] - (grams.shape[1] - 1) * step, 0)
    matches = ops.constant(True)
    for place, tokens in enumerate(grams.T):
        matches &= ops.equal(ops.window(rows, 1, place * step, starts)[..., None], tokens)
    return ops.reduce("sum", matches.astype(FLOAT32), 1)
