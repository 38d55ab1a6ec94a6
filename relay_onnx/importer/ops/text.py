"""Operators that join, split, match and normalise strings."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from relay_onnx.core import Value, dims, ops
from relay_onnx.core.dtypes import INT64, STRING
from relay_onnx.errors import ModelError, UnsupportedError
from relay_onnx.importer.operands import one_of
from relay_onnx.importer.registry import converter
from relay_onnx.importer.text.automata import automaton
from relay_onnx.importer.text.casing import Case, case_table, in_case
from relay_onnx.importer.text.patterns import is_one_character, quoted

_WORD = r"[^\t-\r\x1c- \x85\xa0\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}]+"
"""What lies between the characters that Unicode counts as white space."""

_START_OF_TEXT = "\x02"
_END_OF_TEXT = "\x03"


@converter("StringConcat")
def string_concat(a: Value, b: Value) -> Value:
    shape = ops.broadcast_shapes(a.shape, b.shape)
    return ops.joined(ops.stack([ops.broadcast_to(x, shape) for x in (a, b)], -1))


@converter("RegexFullMatch")
def regex_full_match(x: Value, *, pattern: str = "") -> Value:
    return ops.has_match(x, automaton(pattern, is_whole=True))


def _as_rows(pieces: ops.Pieces, counts: Value, columns: Value, padding: str) -> Value:
    """A row for each string, with its pieces at these columns."""
    texts = ops.take(pieces.texts, pieces.firsts[:, None] + columns)
    return ops.where(columns < counts[:, None], texts, ops.text_constant(padding))


@converter("StringSplit")
def string_split(x: Value, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Value, Value]:
    """As in onnxruntime, an empty string has no pieces."""
    pieces = ops.matches(x, automaton(quoted(delimiter) or _WORD), between=bool(delimiter))
    counts = ops.where(ops.as_strings(x).lengths.reshape(x.size) > 0, pieces.counts, 0)
    has_limit = 0 <= maxsplit < dims.MAX_SIZE
    kept = ops.minimum(counts, maxsplit + 1) if has_limit else counts
    columns = ops.iota(ops.as_size(ops.greatest(kept)))
    rows = _as_rows(pieces, kept, columns, "")
    if has_limit:
        texts = pieces.texts
        start = ops.take(texts.starts, pieces.firsts + maxsplit)
        end = ops.take(texts.starts + texts.lengths, pieces.firsts + counts - 1)
        rest = ops.Strings.over(texts.data, ops.where(counts > maxsplit, ops.span_of(start, end - start), 0))
        rows = ops.where(ops.equal(columns, maxsplit), rest[:, None], rows)
    return rows.reshape(*x.shape, columns.size), kept.reshape(*x.shape)


@converter("Tokenizer", domain="com.microsoft")
def tokenizer(
    x: Value, *, mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] = (), tokenexp: str = ""
) -> Value:
    if mincharnum < 1 or not (separators or tokenexp):
        raise ModelError("it needs a positive mincharnum, and separators or a tokenexp")
    if list(separators) == [""] or (not separators and tokenexp == "."):
        if mincharnum > 1:
            raise ModelError(f"tokens of one character cannot have a mincharnum of {mincharnum}")
        pieces = ops.matches(x, automaton("(?s)."))
    elif separators:
        pieces = _separated(x, separators, mincharnum)
    else:
        pieces = ops.matches(x, automaton(tokenexp, least_length=mincharnum))
    most = ops.greatest(pieces.counts)
    columns = ops.iota(ops.as_size(ops.where(most > 0, most + 2, 0) if mark else most)) - int(bool(mark))
    rows = _as_rows(pieces, pieces.counts, columns, pad_value)
    if mark:
        rows = ops.where(ops.equal(columns, pieces.counts[:, None]), ops.text_constant(_END_OF_TEXT), rows)
        rows = ops.where(columns < 0, ops.text_constant(_START_OF_TEXT), rows)
    return rows.reshape(*x.shape, columns.size)


def _separated(x: Value, separators: Sequence[str], least_length: int) -> ops.Pieces:
    """Each separator cuts what those before it have left. Single characters may as well do so together."""
    runs = itertools.groupby(separators, is_one_character)
    separators = [pattern for is_single, run in runs for pattern in (["|".join(run)] if is_single else run)]
    pieces = ops.Pieces(ops.as_strings(x.reshape(x.size)), ops.iota(x.size + 1))
    for separator in separators:
        cutter = automaton(separator)
        if cutter.can_match_empty:
            raise UnsupportedError(f"the separator {separator!r} can match an empty string")
        finer = ops.matches(pieces.texts, cutter, between=True)
        pieces = ops.Pieces(finer.texts, ops.take(finer.bounds, pieces.bounds))
    texts = pieces.texts
    is_kept = texts.lengths > 0
    if least_length > 1:
        is_kept = ops.has_match(texts, automaton("(?s).*", is_whole=True, least_length=least_length))
    bounds = ops.take(ops.bounds_of(is_kept.astype(INT64)), pieces.bounds)
    return ops.Pieces(ops.as_strings(ops.take(texts, ops.true_positions(is_kept))), bounds)


@converter("StringNormalizer")
def string_normalizer(
    x: Value, *, case_change_action: str, is_case_sensitive: int, locale: str = "", stopwords: Sequence[str] = ()
) -> Value:
    one_of(case_change_action, "case_change_action", "LOWER", "UPPER", "NONE")
    if x.rank not in (1, 2) or x.dtype != STRING:
        raise ModelError(f"it takes strings of the shape [C] or [1, C], not {x.type}")
    if x.rank == 2:
        x = ops.with_dim(x, 0, 1, "the first dim and 1")
    texts = x.reshape(x.size)
    recased = functools.cache(lambda case: in_case(texts, case, locale))
    result = texts if case_change_action == "NONE" else recased(case_change_action.lower())
    if stopwords:
        folding: Case = "upper" if case_change_action == "UPPER" else "lower"
        words = stopwords if is_case_sensitive else [word.translate(case_table(folding, locale)) for word in stopwords]
        places = ops.place_among(texts if is_case_sensitive else recased(folding), np.array(words, STRING))
        kept = ops.take(result, ops.true_positions(places < 0))
        result = ops.pad(kept, [(0, dims.equal(kept.size, 0))], ops.text_constant(""))
    return result.reshape(*x.shape[:-1], result.size)
