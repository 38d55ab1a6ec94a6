"""The kernels that go through the bytes of strings. They serve every target, with a task for each string."""

from collections.abc import Callable, Iterator
from typing import Any

from relay_onnx.backends.table import Row
from relay_onnx.codegen.arithmetic import at_least, at_most
from relay_onnx.codegen.reader import Reader
from relay_onnx.codegen.terms import Term
from relay_onnx.core import Dim, Node, Value, dims, ops
from relay_onnx.core.dtypes import BOOL, INT64, UINT64
from relay_onnx.core.primitive import Primitive
from relay_onnx.schedule.templates import Need, Template

_WORK_PER_STRING = 50
_WORK_PER_SCAN = 500


def _element(reader: Reader, vector: Value, place: Term) -> Term:
    return reader.at(vector, (reader.code.opaque(place),)).astype(INT64)


class _String:
    """Whatever its span says, it lies within its data."""

    def __init__(self, reader: Reader, data: Value, span: Term) -> None:
        code = reader.code
        size = code.index(data.size)
        self._reader = reader
        self._data = data
        self.start = code.let(at_most(at_least(ops.start_of(span), 0), size).expr, INT64)
        self.length = code.let(at_most(ops.length_of(span), size - self.start).expr, INT64)

    def __getitem__(self, place: Term | Dim) -> Term:
        offset = place if isinstance(place, Term) else self._reader.code.index(place)
        return _element(self._reader, self._data, self.start + offset)

    def words(self) -> Iterator[Term]:
        """A loop over the places of its words."""
        code = self._reader.code
        with code.loop(dims.ceildiv(code.opaque(self.length), ops.WORD_BYTES)) as number:
            yield code.index(number * ops.WORD_BYTES)

    def word(self, place: Term) -> Term:
        """See `ops.word_at`. A CPU loads it at once wherever the data goes on far enough, which spares it a branch."""
        code = self._reader.code
        count = at_most(self.length - place, ops.WORD_BYTES)
        word = code.variable(code.literal(0, INT64))
        is_at_once = code.literal(False, BOOL)
        if code.vector_lanes > 1:
            is_at_once = self.start + place + ops.WORD_BYTES <= code.index(self._data.size)
            with code.when(is_at_once):
                loaded = self._reader.dense(self._data).load(code.opaque(self.start + place), ops.WORD_BYTES)
                unwanted = (64 - count * 8).astype(UINT64)
                word.set(((loaded.view(UINT64) << unwanted) >> unwanted).astype(INT64))
        with code.when(~is_at_once), code.loop(code.opaque(count)) as byte:
            word.set(word.get() | (self[place + code.index(byte)] << code.index(byte * 8)))
        return word.get()

    def character(self, place: Term) -> tuple[Term, Term]:
        """The code point that starts at a place, and its number of bytes."""
        code = self._reader.code
        first = self[place]
        code_point = code.variable(first)
        width = code.variable(code.literal(1, INT64))
        with code.when(first >= 0xC0):
            width.set(at_most((first >= 0xE0).astype(INT64) + (first >= 0xF0).astype(INT64) + 2, self.length - place))
            code_point.set(first & (code.literal(0x7F, INT64) >> width.get()))
            with code.loop(code.opaque(width.get() - 1)) as later:
                code_point.set((code_point.get() << 6) | (self[place + code.index(later + 1)] & 0x3F))
        return code_point.get(), width.get()


def _write_join(reader: Reader, node: Node) -> None:
    code = reader.code
    (data, spans, offsets) = node.inputs
    size = code.index(node.output.size)
    with code.parallel(offsets.shape, _WORK_PER_STRING) as (row,):
        end = code.variable(at_most(at_least(reader.at(offsets, (row,)), 0), size))
        with code.loop(spans.shape[1]) as column:
            piece = _String(reader, data, reader.at(spans, (row, column)))
            start = end.get()
            end.set(at_most(start + piece.length, size))
            with code.loop(code.opaque(end.get() - start)) as place:
                reader.output[code.opaque(start) + place] = piece[place].astype(data.dtype)
        with code.when(end.get() < size):
            reader.output[code.opaque(end.get())] = 0


def _write_equal(reader: Reader, node: Node) -> None:
    code = reader.code
    (a_data, a_spans, b_data, b_spans) = node.inputs
    with code.parallel(a_spans.shape, _WORK_PER_STRING) as index:
        a = _String(reader, a_data, reader.at(a_spans, index))
        b = _String(reader, b_data, reader.at(b_spans, index))
        is_equal = code.variable(a.length.equals(b.length))
        with code.when(is_equal.get()):
            for place in a.words():
                is_equal.set(is_equal.get() & a.word(place).equals(b.word(place)))
        reader.output[index[0]] = is_equal.get()


def _write_hash(reader: Reader, node: Node) -> None:
    code = reader.code
    (data, spans) = node.inputs
    with code.parallel(spans.shape, _WORK_PER_STRING) as index:
        text = _String(reader, data, reader.at(spans, index))
        state = code.variable(ops.hash_step(text.length, node.params["seed"]))
        for place in text.words():
            state.set(ops.hash_step(state.get(), text.word(place)))
        reader.output[index[0]] = state.get()


class _Scanner:
    """An `ops.Automaton` on one string."""

    def __init__(self, reader: Reader, node: Node, row: Dim) -> None:
        data, spans, self._classes, self._table = node.inputs[:4]
        self._reader = reader
        self._text = _String(reader, data, reader.at(spans, (row,)))
        self._between: bool = node.params["between"]

    def scan(self, record: Callable[[Term, Term], None]) -> Term:
        """Gives the number of pieces, after passing each one's own number and its span to `record`."""
        code = self._reader.code
        text = self._text
        start, gap, count = (code.variable(code.literal(0, INT64)) for _ in range(3))
        goes_on = code.variable(code.literal(True, BOOL))
        with code.while_(goes_on):
            first = start.get()
            stop = self._longest_match(first)
            with code.when((stop >= first) | (first.equals(text.length) & self._between)):
                begin, end = (gap.get(), first) if self._between else (first, stop)
                record(count.get(), ops.span_of(text.start + begin, end - begin))
                count.set(count.get() + 1)
                gap.set(stop)
            start.set(at_least(stop, first + 1))
            with code.when((stop <= first) & (first < text.length)):
                start.set(first + text.character(first)[1])
            goes_on.set(start.get() <= text.length)
        return count.get()

    def _longest_match(self, start: Term) -> Term:
        """Where it ends, or -1."""
        code = self._reader.code
        text = self._text
        before = code.variable(code.literal(0, INT64))
        with code.when(start > 0):
            before.set(self._class_of(text[start - 1]))
        state = code.variable(_element(self._reader, self._table, before.get()))
        place = code.variable(start)
        stop = code.variable(code.literal(-1, INT64))

        def advance(kind: Term | int) -> None:
            entry = _element(self._reader, self._table, state.get() + kind)
            stop.set((entry & 1).astype(BOOL).select(place.get(), stop.get()))
            state.set(entry >> 1)

        goes_on = code.variable((state.get() > 0) & (start < text.length))
        with code.while_(goes_on):
            code_point, width = text.character(place.get())
            advance(self._class_of(code_point))
            place.set(place.get() + width)
            goes_on.set((state.get() > 0) & (place.get() < text.length))
        with code.when(state.get() > 0):
            advance(0)
        return stop.get()

    def _class_of(self, code_point: Term) -> Term:
        last = self._reader.code.index(self._classes.size - 1)
        return _element(self._reader, self._classes, at_most(code_point, last))


def _write_count(reader: Reader, node: Node) -> None:
    with reader.code.parallel(node.output.shape, _WORK_PER_SCAN) as (row,):
        reader.output[row] = _Scanner(reader, node, row).scan(lambda _number, _span: None)


def _write_locate(reader: Reader, node: Node) -> None:
    code = reader.code
    firsts = node.inputs[-1]
    with code.parallel(firsts.shape, _WORK_PER_SCAN) as (row,):
        first = reader.at(firsts, (row,))

        def record(number: Term, span: Term) -> None:
            with code.when((first >= 0) & (first + number < code.index(node.output.size))):
                reader.output[code.opaque(first + number)] = span

        _Scanner(reader, node, row).scan(record)


ROWS: dict[Primitive, Row[Any]] = {
    ops.join_spans: Row(template=Template(_write_join, (Need.DENSE, Need.ONCE))),
    ops.equal_spans: Row(template=Template(_write_equal, (Need.DENSE, Need.ONCE, Need.DENSE, Need.ONCE))),
    ops.hash_spans: Row(template=Template(_write_hash, (Need.DENSE, Need.ONCE))),
    ops.count_matches: Row(template=Template(_write_count, (Need.DENSE, Need.ONCE, Need.DENSE))),
    ops.locate_matches: Row(template=Template(_write_locate, (Need.DENSE, Need.ONCE, Need.DENSE))),
}
