"""Counting n-grams of tokens, which are integers or strings."""

from collections.abc import Iterator, Sequence

import numpy as np

from relay_onnx.core import Value, dims, ops
from relay_onnx.core.dtypes import FLOAT32, INT64, STRING, Array
from relay_onnx.errors import ModelError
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
    if x.rank not in (1, 2) or mode not in ("TF", "IDF", "TFIDF"):
        raise ModelError(f"it needs rank 1 or 2 and the mode TF, IDF or TFIDF, not {x.type} and {mode}")
    pool = np.array(pool_strings, STRING) if pool_strings else np.array(pool_int64s, INT64)
    vocabulary, numbers = np.unique(pool, return_inverse=True)
    groups = [group.reshape(-1, length) for length, group in enumerate(np.split(numbers, ngram_counts)[1:], 1)]
    columns = np.array(ngram_indexes, INT64)
    factors = np.array(weights if weights and mode != "TF" else [1] * len(columns), FLOAT32)
    if not sum(map(len, groups)) == len(columns) == len(factors) or columns.min() < 0:
        raise ModelError("each n-gram of the pool needs a weight, if any has one, and an index that is not negative")
    size = int(columns.max()) + 1
    tokens = ops.place_among(x.reshape(dims.product(x.shape[:-1]), x.shape[-1]), vocabulary)
    is_one_to_one = len(set(ngram_indexes)) == len(columns) and all(len(np.unique(g, axis=0)) == len(g) for g in groups)
    slots = columns if is_one_to_one else np.arange(len(columns))

    counts = ops.full((tokens.shape[0], size if is_one_to_one else len(slots)), 0, FLOAT32)
    own_slots = np.split(slots, np.cumsum(list(map(len, groups))))
    counted_in = []
    for length, (grams, own) in enumerate(zip(groups, own_slots, strict=False), 1):
        counted_in.append(own[_last_equal(grams)])
        if min_gram_length <= length <= max_gram_length and len(grams):
            for found in _occurrences(tokens, grams, len(vocabulary), max_skip_count):
                positions = [ops.iota(tokens.shape[0], 0, 2), ops.take(ops.constant(own), found)]
                counts = ops.index_update(counts, positions, (found >= 0).astype(FLOAT32), "add")
    counts = ops.minimum(counts, 1) if mode == "IDF" else counts
    if not is_one_to_one:
        weighted = ops.take(counts, ops.constant(np.concatenate(counted_in)), 1) * factors
        zeros = ops.full((size, tokens.shape[0]), 0, FLOAT32)
        counts = ops.index_update(zeros, [ops.constant(columns)], weighted.T, "add").T
    elif (factors != 1).any():
        counts *= np.bincount(columns, factors, size).astype(FLOAT32)
    return counts.reshape(*x.shape[:-1], size)


def _last_equal(grams: Array) -> Array:
    """For each n-gram, the place of the last that is the same."""
    _, from_end, kinds = np.unique(grams[::-1], axis=0, return_index=True, return_inverse=True)
    places: Array = len(grams) - 1 - from_end[kinds.ravel()[::-1]]
    return places


def _occurrences(tokens: Value, grams: Array, vocabulary_size: int, max_skip_count: int) -> Iterator[Value]:
    """For each distance between tokens, the place of the n-gram that starts at each of them, or -1."""
    length = grams.shape[1]
    for step in range(1, 2 if length == 1 else max_skip_count + 2):
        if dims.le(tokens.shape[1], (length - 1) * step):
            return
        starts = dims.maximum(tokens.shape[1] - (length - 1) * step, 0)
        places = np.full(vocabulary_size + 1, -1)
        places[grams[:, 0] + 1] = np.arange(len(grams))
        found = ops.take(ops.constant(places), ops.window(tokens, 1, 0, starts) + 1)
        for known in range(1, length):  # each prefix goes by the place of the last n-gram that has it
            keys = _last_equal(grams[:, :known]) * vocabulary_size + grams[:, known]
            following = ops.window(tokens, 1, known * step, starts)
            found = ops.place_among(ops.where(following < 0, -1, found * vocabulary_size + following), keys)
        yield found
