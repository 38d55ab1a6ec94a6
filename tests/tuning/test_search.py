import itertools

from relay_onnx.records import Record, Records, RecordScope, identity
from relay_onnx.tuning.search import Search

OPTIONS = {"tile": [0, 1, 2, 3], "order": ["a", "b", "c"], "threads": [True, False]}


def speedup(choice):
    """The best tile pays only in one order."""
    tile, order = choice.get("tile", 0), choice.get("order", "a")
    return (
        {1: 1.05, 3: 1.4 if order == "c" else 0.95}.get(tile, 1)
        * (1.1 if order == "c" else 1)
        * (1 if choice.get("threads", True) else 0.5)
    )


def searched(records, measure=speedup, limit=None):
    search, measured = Search(records, "k", OPTIONS, 3), []
    for choice in itertools.islice(iter(search.propose, None), limit):
        measured.append(identity(choice))
        records.add(Record("k", choice, measure(choice)))
    return measured


def test_it_finds_settings_that_pay_only_together_and_then_ends():
    records = Records(RecordScope("", ""))
    searched(records)
    assert records.chosen() == {"k": {"tile": 3, "order": "c"}}


def test_one_lucky_timing_wins_nothing():
    records, luck = Records(RecordScope("", "")), iter([3.0])
    searched(records, lambda _: next(luck, 1.0))
    assert records.chosen() == {}


def test_it_resumes_from_the_records_where_it_stopped():
    whole, records = searched(Records(RecordScope("", ""))), Records(RecordScope("", ""))
    assert searched(records, limit=9) + searched(records) == whole
