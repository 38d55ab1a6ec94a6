"""Running an automaton over strings, to find its matches from left to right, each as long as it can be."""

from collections.abc import Callable
from dataclasses import dataclass

from relay_onnx.core.dims import Dim
from relay_onnx.core.dtypes import INT64, Array
from relay_onnx.core.graph import TensorType, Value
from relay_onnx.core.ops.checks import as_size
from relay_onnx.core.ops.control import while_loop
from relay_onnx.core.ops.elementwise import equal, where
from relay_onnx.core.ops.indexing import index_update
from relay_onnx.core.ops.shape import constant, full, take, window
from relay_onnx.core.ops.strings import (
    Strings,
    as_strings,
    bounds_of,
    character_at,
    greatest,
    length_of,
    span_of,
    start_of,
)
from relay_onnx.core.primitive import composite


@dataclass(frozen=True)
class Automaton:
    """It is deterministic, and reads classes of characters. The class 0 is what lies beyond either end of a string."""

    classes: Array
    """Of each code point. There are more than 256, and the last serves all higher ones too."""
    table: Array
    """Rows with an int32 for each class, end to end. A state is the place of its row, and 0 is the one of no return.

    An entry is twice the next state, plus 1 if a match ends before the character. The first row has the state in which
    a match starts, by the class that comes before it. That is the same for all beyond ASCII, so one byte tells it.
    """

    @property
    def can_match_empty(self) -> bool:
        width = int(self.classes.max()) + 1
        return any((self.table[start : start + width] & 1).any() for start in self.table[:width])


def _scanned(
    data: Value,
    spans: Value,
    classes: Value,
    table: Value,
    between: bool,
    found: list[Value],
    record: Callable[..., list[Value]],
) -> list[Value]:
    """The counts, and `found` after each `record(is_new, count, span, *found)`. A step reads a character of each."""
    end = start_of(spans) + length_of(spans)

    def read(place: Value) -> tuple[Value, Value]:
        code_point, width = character_at(data, place)
        return where(place < end, take(classes, code_point).astype(INT64), 0), where(place < end, width, 1)

    def step(
        start: Value, place: Value, state: Value, stop: Value, gap: Value, count: Value, *found: Value
    ) -> tuple[Value, list[Value]]:
        """An attempt began at `start`, and its longest match so far ends at `stop`."""
        kind, width = read(place)
        entry = take(table, state + kind).astype(INT64)
        stop = where(equal(entry & 1, 1), place, stop)
        is_over = entry < 2
        has_match = (stop >= start) | equal(start, end) if between else stop >= start
        is_new = is_over & has_match & (start <= end)
        span = span_of(gap, start - gap) if between else span_of(start, where(has_match, stop - start, 0))
        restart = where(stop > start, stop, start + read(start)[1])
        before = take(classes, take(data, restart - 1))
        following = [
            where(is_over, restart, start),
            where(is_over, restart, place + width),
            where(is_over, take(table, before).astype(INT64), entry >> 1),
            where(is_over, -1, stop),
            where(is_new, restart, gap),
            count + is_new.astype(INT64),
        ]
        return greatest(end + 1 - following[0]) > 0, [*following, *record(is_new, count, span, *found)]

    start = start_of(spans)
    zeros = full(spans.shape, 0, INT64)
    state = [start, start, zeros + table[0].astype(INT64), zeros - 1, start, zeros]
    return while_loop(True, [*state, *found], step)[len(state) - 1 :]


@composite(lambda data, spans, classes, table, between: TensorType(spans.shape, INT64))
def count_matches(data: Value, spans: Value, classes: Value, table: Value, *, between: bool) -> Value:
    """For each of a vector of spans. What is `between` matches, which are then never empty, is one piece more."""
    return _scanned(data, spans, classes, table, between, [], lambda *_: [])[0]


@composite(lambda data, spans, classes, table, firsts, between, total: TensorType((total,), INT64))
def locate_matches(
    data: Value, spans: Value, classes: Value, table: Value, firsts: Value, *, between: bool, total: Dim
) -> Value:
    """The spans of what `count_matches` counts. Those of each string are in a run, from its place in `firsts`."""

    def record(is_new: Value, count: Value, span: Value, found: Value) -> list[Value]:
        return [index_update(found, [where(is_new, firsts + count, total)], span)]

    _, found = _scanned(data, spans, classes, table, between, [full([total + 1], 0, INT64)], record)
    return window(found, 0, 0, total)


def _operands(x: Strings, automaton: Automaton) -> list[Value]:
    return [x.data, x.spans.reshape(x.size), constant(automaton.classes), constant(automaton.table)]


def has_match(x: Value, automaton: Automaton) -> Value:
    return count_matches(*_operands(as_strings(x), automaton), between=False).reshape(*x.shape) > 0


@dataclass(frozen=True)
class Pieces:
    """Some strings for each of a vector's."""

    texts: Strings
    """Those of one after those of another."""
    bounds: Value
    """Where those of each start, and then where the last ones end."""

    @property
    def firsts(self) -> Value:
        return self.bounds[:-1]

    @property
    def counts(self) -> Value:
        return self.bounds[1:] - self.firsts


def matches(x: Value, automaton: Automaton, *, between: bool = False) -> Pieces:
    """For the elements of x in row-major order: the matches, or what is before, `between` and after them."""
    x = as_strings(x)
    operands = _operands(x, automaton)
    bounds = bounds_of(count_matches(*operands, between=between))
    spans = locate_matches(*operands, bounds[:-1], between=between, total=as_size(bounds[-1], "the number of matches"))
    return Pieces(Strings.over(x.data, spans), bounds)
